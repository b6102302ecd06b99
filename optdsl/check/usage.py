"""Warns of what a spec declares or computes to no effect, which is how most misspelt targets show."""

from itertools import islice

from optdsl.check.context import Context
from optdsl.check.liveness import warn_of_lost_values
from optdsl.check.modules import Module
from optdsl.check.names import Resolution, assigned
from optdsl.check.outcome import broken_requirements, warn_of_wrong_outcomes
from optdsl.check.outline import Outline
from optdsl.check.parts import Copy, name_at
from optdsl.common.settings import SETTINGS
from optdsl.diagnostics import Log, did_you_mean, limits
from optdsl.ir import Const, Program
from optdsl.ir.program import fields_of
from optdsl.syntax import tree


def warn_of_unused_code(module: Module, resolution: Resolution, log: Log) -> None:
    called = {
        x.callee.text for x in tree.walk(module.body) if isinstance(x, tree.Call) and isinstance(x.callee, tree.Name)
    }
    bases = tree.walk(module.optimizer.base if module.optimizer else ())
    called |= {base.text for base in bases if isinstance(base, tree.Base)}
    for statement in module.body:
        if isinstance(statement, tree.Import):
            for name in statement.aliases:
                if name.text not in called:
                    advice = "remove it"
                    if (wrapper := module.optimizer) and wrapper.inner and wrapper.inner.text == name.text:
                        advice = f"here it stands for any rule; another spec can derive from {wrapper.name.text}[...]"
                    log.warn(name.span, f"'{name.text}' is imported but never used", advice)
        elif isinstance(statement, tree.Function):
            stored = {each.name.text for each in tree.flatten(statement.declarations) if isinstance(each, tree.State)}
            _unused_locals(statement.body, resolution.reads[statement], stored, log)
            code = tree.walk(statement.declarations + statement.body)
            read = {each.text for each in code if isinstance(each, tree.Name)}
            for name in (each for each in statement.parameters if each.text not in read and each.text[0] != "_"):
                log.warn(name.span, f"the argument '{name.text}' is never used", "use it, or remove it")


def warn_of_unused_values(module: Module, outline: Outline | None, resolution: Resolution, log: Log) -> None:
    for each in module.body:
        if isinstance(each, tree.Function):
            warn_of_lost_values(each, resolution.reads[each], (), log)
        elif isinstance(each, tree.Optimizer) and outline:
            reads = resolution.reads[outline.lineage[-1].optimizer] | ({"grad"} if each.inner else set())
            warn_of_lost_values(each, reads, outline.option_names, log)


def warn_of_outcomes(outline: Outline, program: Program, log: Log) -> None:
    own, update = outline.lineage[-1].optimizer, outline.layers[0].update
    for text in broken_requirements(program):
        span = next(rule.span for rule in outline.rules if rule.text == text)
        span = span if span.source == own.span.source else own.name.span
        log.warn(span, f"the defaults break the requirement '{text}'", "so the constructor would refuse them")
    changes = [name.span for name in assigned(update.body) if name.text == "param"] if update else []
    if update and changes and len(outline.lineage) == 1 and not program.is_wrapper:
        warn_of_wrong_outcomes(program, update.span, changes[-1], log)


def warn_of_unused_declarations(outline: Outline, program: Program, resolution: Resolution, log: Log) -> None:
    optimizer, layer = outline.lineage[0].optimizer, outline.layers[0]
    if len(outline.lineage) > 1 or layer.update is None:  # A base's warnings are given when its own file is checked.
        return
    reads = resolution.reads[optimizer]
    bodies = tuple(statement for block in layer.blocks for statement in block.body)
    copies = tuple(statement for each in resolution.reads if isinstance(each, Copy) for statement in each.body)
    targets = {name.text for name in assigned(bodies)} | {
        name_at(x.text) for x in assigned(copies) if x.text != name_at(x.text)
    }
    for field in fields_of(program.arguments):
        if field.name not in reads:
            log.warn(outline.option_names[field.name].span, f"option '{field.name}' is never used", "remove it")
    constant = {s.name for variant in program.variants for s in variant.states if isinstance(s.first, Const)}
    for name, state in outline.states.items():
        if name not in reads:
            log.warn(state.name.span, f"state '{name}' is never used", "remove it, or make it a plain name")
        elif name not in targets and name in constant:
            log.warn(state.name.span, f"state '{name}' is never assigned", "so it keeps its first value")
    for name, state in outline.shared.items():
        if name not in targets:
            log.warn(state.name.span, f"state '{name}' is never assigned", "so it keeps its first value")
    if targets.isdisjoint(("param", *outline.shared)) and not program.is_wrapper:
        log.warn(layer.update.span, "this update never changes 'param'", "end it with 'param = param - ...'")
    stored = {"param", *outline.states, *outline.shared, *outline.modes}
    _unused_locals(bodies, reads | ({"grad"} if program.is_wrapper else set()), stored, log)


def warn_of_unspoken_axes(context: Context) -> None:
    """Warns of each reduction that a routine makes one for each matrix, if a parameter could hold several."""
    batched = min(3, context.top_rank)  # The top rank stands for all that are higher.
    calls = {span: called_from for span, rank, called_from in reversed(context.unspoken_axes) if rank >= batched}
    for span, called_from in calls.items():
        message = "in a matrix routine this gives one value for each matrix, and elsewhere one for the whole tensor"
        context.log.warn(span, message, "say which: add axis=(-2, -1), or per=tensor", called_from)


def refuse_pinned_settings(outline: Outline, resolution: Resolution, log: Log) -> None:
    """Refuses a line such as `pin maximize = True` that nothing reads. It would hide the setting, and not set it."""
    reads = {name for each in outline.lineage for name in resolution.reads.get(each.optimizer, ())}
    for name, option in outline.options.items():
        turns_it_on = name in SETTINGS and option.pinned and option.default and option.default != SETTINGS[name].default
        if turns_it_on and name not in reads:
            advice = "pass it to the constructor: here it would only hide the setting"
            log.error(outline.option_names[name].span, f"'{name}' is a setting, which a spec can't pin", advice)


def _unused_locals(block: tree.Block, reads: set[str], stored: set[str], log: Log) -> None:
    unused: dict[str, tree.Name] = {}
    for name in assigned(block):
        if name.text not in reads and name.text not in stored and not name.text.startswith("_"):
            unused.setdefault(name.text, name)
    keeps = {each.names[0] for each in block if isinstance(each, tree.Invoke) and each.names}
    for text, name in islice(unused.items(), limits.ERRORS):
        lost = f"so the inner rule's weight decay is lost: write 'param *= {text}', or call it '_{text}'"
        advice = lost if name in keeps else did_you_mean(text, stored, "remove it")
        log.warn(name.span, f"'{text}' is assigned but never used", advice)
