"""Warns of what a spec declares or computes to no effect, which is how most misspelt targets show."""

from itertools import islice

from optdsl.check.modules import Module
from optdsl.check.names import Resolution, assigned
from optdsl.check.outline import Outline
from optdsl.diagnostics import Log, did_you_mean, limits
from optdsl.ir import Const, Program
from optdsl.syntax import tree


def warn_of_unused_code(module: Module, resolution: Resolution, log: Log) -> None:
    called = {
        call.callee.text for call in resolution.calls if _is_in(module, call) and isinstance(call.callee, tree.Name)
    }
    base = module.optimizer and module.optimizer.base
    for statement in module.body:
        if isinstance(statement, tree.Import):
            for name in statement.names:
                if name.text not in called and not (base and base.text == name.text):
                    log.warn(name.span, f"'{name.text}' is imported but never used", "remove it")
        elif isinstance(statement, tree.Function):
            _unused_locals(statement.body, resolution.reads[statement], set(), log)


def warn_of_unused_declarations(outline: Outline, program: Program, resolution: Resolution, log: Log) -> None:
    (optimizer, _), *derived = outline.lineage
    if derived or outline.update is None:  # A base's warnings are given when its own file is checked.
        return
    reads = resolution.reads[optimizer]
    targets = {name.text for name in assigned(outline.update.body)}
    for field in program.fields:
        if field.name not in reads:
            log.warn(outline.option_names[field.name].span, f"option '{field.name}' is never used", "remove it")
    constant = {s.name for variant in program.variants for s in variant.states if isinstance(s.first, Const)}
    for name, state in outline.states.items():
        if name not in reads:
            log.warn(state.name.span, f"state '{name}' is never used", "remove it, or make it a plain name")
        elif name not in targets and name in constant:
            log.warn(state.name.span, f"state '{name}' is never assigned", "so it keeps its first value")
    if "param" not in targets:
        log.warn(outline.update.span, "this update never changes 'param'", "end it with 'param = param - ...'")
    _unused_locals(outline.update.body, reads, {"param", *outline.states}, log)


def _unused_locals(block: tree.Block, reads: set[str], stored: set[str], log: Log) -> None:
    unused: dict[str, tree.Name] = {}
    for name in assigned(block):
        if name.text not in reads and name.text not in stored and not name.text.startswith("_"):
            unused.setdefault(name.text, name)
    for text, name in islice(unused.items(), limits.ERRORS):
        log.warn(name.span, f"'{text}' is assigned but never used", did_you_mean(text, stored, "remove it"))


def _is_in(module: Module, node: tree.Expression) -> bool:
    return node.span.source is module.source
