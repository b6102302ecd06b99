"""The steps of checking, in order."""

from dataclasses import replace
from typing import NamedTuple

from optdsl.check import usage
from optdsl.check.context import Context
from optdsl.check.counting import warn_of_settled_conditions
from optdsl.check.expansion import expand
from optdsl.check.formulas import (
    aliases_of,
    checks_of,
    defaults_of,
    precise_if,
    reports_of,
    requirements_of,
    shared_states_of,
    unless,
)
from optdsl.check.layers import in_order
from optdsl.check.modules import Module, load, sources_of
from optdsl.check.names import Resolution, resolve
from optdsl.check.outline import Outline, outline_of
from optdsl.check.parts import Functions
from optdsl.check.pitfalls import warn_of_pitfalls
from optdsl.check.variants import variants_of
from optdsl.check.views import views_of
from optdsl.common.interface import IDLE
from optdsl.diagnostics import Log, whole_file
from optdsl.diagnostics.source import Finder, Source
from optdsl.ir import (
    Expr,
    Field,
    Layer,
    Level,
    Loop,
    Matrix,
    Option,
    Program,
    Reduce,
    Select,
    Variant,
    assigned,
    children,
    draws_noise,
    static_part,
)
from optdsl.syntax import tree


class Draft(NamedTuple):
    """What checking has made of a spec. If the log has errors, `program` lacks all that depends on them."""

    own: Module
    outline: Outline | None
    resolution: Resolution
    program: Program | None


def check(source: Source, find: Finder, log: Log) -> Program | None:
    """Raises a SpecError with every error, and leaves the warnings in `log`. None for a file of functions."""
    return finish(draft(source, find, log), log)


def draft(source: Source, find: Finder, log: Log, with_reads: bool = False) -> Draft:
    """Raises only for bad syntax, or beyond a limit. `with_reads` adds each use of a name to the variants' bindings."""
    modules = load(source, find, log)
    own, outline, program = modules[0], None, None
    if not own.body:
        log.error(whole_file(source.path), "this file has no optimizer", "start one with 'optimizer Name:'")
    if expand(modules, functions := Functions(modules), log) and own.optimizer:
        with log.catching():
            outline = outline_of(own.optimizer, own, log)
    resolution = resolve(modules, functions, outline, log)
    if outline:
        usage.refuse_pinned_settings(outline, resolution, log)
        program = _program(context := Context(outline, resolution, log, with_reads), sources_of(modules))
        usage.warn_of_unspoken_axes(context)
    return Draft(own, outline, resolution, program)


def finish(made: Draft, log: Log) -> Program | None:
    """Raises the errors that were found. A spec that has none gets the rest of its warnings."""
    own, outline, resolution, program = made
    log.raise_errors()
    usage.warn_of_unused_code(own, resolution, log)
    if outline and program:
        usage.warn_of_unused_declarations(outline, program, resolution, log)
        usage.warn_of_outcomes(outline, program, log)
    usage.warn_of_unused_values(own, outline, resolution, log)
    warn_of_settled_conditions(own.body, log)
    warn_of_pitfalls(own.body, log)
    return program


def _program(context: Context, sources: tuple[Source, ...]) -> Program:
    outline, optimizer = context.outline, context.outline.lineage[-1].optimizer
    requirements = requirements_of(context)
    on_rank = [rule for rule in requirements if requirements[rule].on_rank]
    views, variants = views_of(context), variants_of(context, on_rank)
    if not variants:
        context.log.error(optimizer.name.span, "the requirements rule out every rank", "loosen one on param.ndim")
    if accepts_sparse := all(layer.accepts_sparse for layer in outline.layers):
        _refuse_reductions(variants, context.log)
    names = dict.fromkeys(name for layer in outline.layers for name in layer.methods)
    method_variants = {name: variants_of(context, on_rank, name) for name in names}
    counts = {name: _count_of_calls(name) for name, each in method_variants.items() if _draws_bits(name, each)}
    openings = [each for layer in outline.layers[::-1] if layer.update for each in layer.opening(layer.update)]
    partitions = None
    with context.log.catching():
        partitions = unless(context, outline.partitions) if outline.partitions else None
    common = Program(
        name=optimizer.name.text,
        doc=next((each.optimizer.doc for each in reversed(outline.lineage) if each.optimizer.doc), ""),
        options=(*outline.options.values(), *counts.values()),
        requirements=(),
        variants=variants,
        views=views,
        accepts_sparse=accepts_sparse or outline.lazy_layer is not None,
        is_lazy=outline.layers[-1].is_lazy,
        shared=shared_states_of(context),
        totals=tuple(context.totals.values()),
        partitions=partitions,
        precise_if=precise_if(context),
        prefers_exact_weights=outline.prefers_exact_weights,
    )
    return replace(
        common,
        requirements=tuple(requirements.values()),
        reports=reports_of(context, variants),
        aliases=aliases_of(context),
        defaults=defaults_of(context),
        formerly=tuple(outline.formerly),
        peer=outline.peer,
        checks=checks_of(context, openings),
        opening=tuple(each.name.text for each in openings if isinstance(each, tree.Invoke)),
        probe=tuple(outline.probe),
        strides=tuple(context.strides),
        methods=tuple(_method(context, common, name, each, counts.get(name)) for name, each in method_variants.items()),
        is_wrapper=optimizer.inner is not None,
        layers=_layers(outline),
        sources=sources,
    )


def _layers(outline: Outline) -> tuple[Layer, ...]:
    return tuple(
        Layer(
            layer.optimizer.name.text,
            tuple(name for name in (*outline.options, *outline.shared) if name in layer.names),
            tuple(name for name in outline.states if name in layer.names),
            tuple(layer.methods),
        )
        for layer in outline.layers
    )


def _draws_bits(method: str, variants: tuple[Variant, ...]) -> bool:
    """Whether its calls are counted, so that each draws other random bits.

    Rounding counts only in `idle`, which all replicas run. One of them may well call `eval` alone.
    """

    def rounds(variant: Variant) -> bool:
        narrow = {each.name for each in variant.states if each.level is Level.ELEMENT and "wide" not in each.words}
        return not assigned(variant).isdisjoint({"param", *narrow})

    return any(draws_noise(each) or (method == IDLE and rounds(each)) for each in variants)


def _count_of_calls(method: str) -> Option:
    """A key of each group that no spec can spell. As with a mode, no argument sets it, and checkpoints hold it."""
    key = f"{method.strip('<>')}:{'steps' if method == IDLE else 'calls'}"
    return Option(key, (Field(key, "int"),), is_tuple=False, default=0, is_mode=True)


def _method(
    context: Context, common: Program, name: str, variants: tuple[Variant, ...], count: Option | None
) -> Program:
    layers = in_order(context.outline.layers, name)
    doc = "\n\n".join(filter(None, (layer.methods[name].doc for layer in layers)))
    checks = checks_of(context, [each for layer in layers for each in layer.opening(layer.methods[name])])
    common = replace(common, calls_key=count.name if count else None)
    return replace(common, doc=doc, variants=variants, checks=checks, method=name, advances=False, is_lazy=False)


def _refuse_reductions(variants: tuple[Variant, ...], log: Log) -> None:
    """Under a condition on options there may be one, and the gradient is then made dense."""
    for statement in (each for variant in variants for each in variant.body if not static_part(each.guard)):
        if statement.span and _always_reduces(statement.value):
            log.error(statement.span, "a rule that accepts sparse gradients can't reduce", "remove 'accept sparse'")


def _always_reduces(expr: Expr) -> bool:
    if isinstance(expr, Select) and expr.test.level is Level.GROUP:
        return _always_reduces(expr.then) and _always_reduces(expr.otherwise)
    return isinstance(expr, Reduce | Matrix | Loop) or any(map(_always_reduces, children(expr)))
