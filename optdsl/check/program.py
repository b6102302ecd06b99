"""The steps of checking, in order."""

from optdsl.check import usage
from optdsl.check.context import Context
from optdsl.check.formulas import aliases_of, reports_of, requirements_of
from optdsl.check.modules import Finder, load
from optdsl.check.names import resolve
from optdsl.check.outline import outline_of
from optdsl.check.routines import routines_of
from optdsl.check.variants import variants_of
from optdsl.diagnostics import Log, whole_file
from optdsl.diagnostics.source import Source
from optdsl.ir import Call, Program, Reduce, Variant, walk


def check(source: Source, find: Finder, log: Log) -> Program | None:
    """Raises a SpecError with every error, and leaves the warnings in `log`. None for a file of functions."""
    modules = load(source, find, log)
    own, outline, program = modules[0], None, None
    if not own.body:
        log.error(whole_file(source.path), "this file has no optimizer", "start one with 'optimizer Name:'")
    if own.optimizer:
        with log.catching():
            outline = outline_of(own.optimizer, own, log)
    resolution = resolve(modules, outline, log)
    routines = routines_of(resolution, log)
    if outline:
        program = _program(Context(outline, resolution, routines, log), tuple(module.source for module in modules))
    log.raise_errors()
    usage.warn_of_unused_code(own, resolution, log)
    if outline and program:
        usage.warn_of_unused_declarations(outline, program, resolution, log)
    return program


def _program(context: Context, sources: tuple[Source, ...]) -> Program:
    outline = context.outline
    optimizer, _ = outline.lineage[-1]
    requirements = requirements_of(context)
    variants = variants_of(context, [rule for rule in requirements if requirements[rule].on_rank])
    if not variants:
        context.log.error(optimizer.name.span, "the requirements rule out every rank", "loosen one on param.ndim")
    if outline.sparse:
        _refuse_reductions(variants, context.log)
    return Program(
        name=optimizer.name.text,
        doc=next((ancestor.doc for ancestor, _ in reversed(outline.lineage) if ancestor.doc), ""),
        options=tuple(outline.options.values()),
        requirements=tuple(requirements.values()),
        variants=variants,
        reports=reports_of(context, variants),
        accepts_sparse=outline.sparse is not None,
        aliases=aliases_of(context),
        peer=outline.peer,
        sources=sources,
    )


def _refuse_reductions(variants: tuple[Variant, ...], log: Log) -> None:
    for variant in variants:
        for statement in variant.body:
            if statement.span and any(isinstance(node, Reduce | Call) for node in walk(statement.value)):
                log.error(
                    statement.span,
                    "a rule that accepts sparse gradients can't reduce",
                    "remove 'accept sparse'",
                )
