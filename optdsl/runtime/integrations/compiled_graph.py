"""Inspects and edits the graph around a step. That takes Dynamo's private hooks, since torch has no public ones."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, fx

# For each optimizer, the last compilation that had to start again because of what followed its step.
_Restarts = weakref.WeakKeyDictionary[Any, object]
_used_state: _Restarts = weakref.WeakKeyDictionary()
_had_company: _Restarts = weakref.WeakKeyDictionary()


def _traced_output() -> tuple[Any, Any]:
    """Dynamo's graph so far, and its log, which is what one compilation keeps when it starts again."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return tracer.output, tracer.speculation_log


def _assume_not(is_so: Callable[[fx.GraphModule], bool], optimizer: Any, restarts: _Restarts, reason: str) -> bool:
    """Whether this compilation may assume that `is_so` fails. If its finished graph shows otherwise, it restarts."""
    from torch._dynamo.exc import RestartAnalysis

    output, compilation = _traced_output()
    if restarts.get(optimizer) is compilation:
        return False

    def check(module: fx.GraphModule) -> None:
        if is_so(module):
            restarts[optimizer] = compilation
            compilation.clear()
            raise RestartAnalysis(restart_reason=reason)

    output.add_graph_finalizer(check)
    return True


def is_alone(optimizer: Any) -> bool:
    """Whether the graph that Dynamo is tracing need hold nothing but a call of the eager step.

    The traced code must have no other work on tensors, and no pending changes. If work follows, the tracing restarts.
    """
    output, _ = _traced_output()
    if any(map(_is_work, output.graph.nodes)) or _has_pending_changes(output.side_effects, optimizer):
        return False

    def has_company(module: fx.GraphModule) -> bool:
        return sum(map(_is_work, module.graph.nodes)) > 1 or _uses_state(output, optimizer)

    return _assume_not(has_company, optimizer, _had_company, "compiled code does other work after an optimizer's step")


def _has_pending_changes(effects: Any, optimizer: Any) -> bool:
    """Whether traced code has changed an object, which takes effect only after the graph has run."""
    for each in effects.id_to_variable.values():
        if each is effects.id_to_variable.get(id(optimizer)):
            # A scheduler's private mark on the optimizer can wait.
            if not all(name.startswith("_") for name in effects.store_attr_mutations.get(each, ())):
                return True
        elif each.source is not None and effects.is_modified(each):
            return True
    return False


def watch(optimizer: Any) -> bool:
    """Whether the graph may hold the step, which changes the state unseen. If so, has the finished graph edited."""
    output, _ = _traced_output()
    if _uses_state(output, optimizer):
        return False
    reason = "compiled code uses an optimizer's state after its step"
    if not _assume_not(lambda _: _uses_state(output, optimizer), optimizer, _used_state, reason):
        return False
    if _edit not in output.register_finalizer_fns:
        output.add_graph_finalizer(_edit)
    return True


def _uses_state(output: Any, optimizer: Any) -> bool:
    tables = [optimizer.state, *(part.state for part in optimizer._optdsl_parts)]
    states = list(optimizer.state.values())
    tensors = (value for state in states for value in state.values() if isinstance(value, Tensor))
    shared = (group.get(each.name) for group, rule in optimizer._optdsl_groups_with_rules() for each in rule.shared)
    traced = output.side_effects.id_to_variable
    # Dynamo makes an input of every tensor in a group, used or not.
    is_read = any(
        traced[id(each)].as_proxy().node.users for each in shared if isinstance(each, Tensor) and id(each) in traced
    )
    return is_read or not traced.keys().isdisjoint(map(id, (*tables, *states, *tensors)))


def _edit(module: fx.GraphModule) -> None:
    work = list(filter(_is_work, module.graph.nodes))
    for position, node in enumerate(work):
        if node.target is torch.ops.optdsl.step:
            _keep_copies_apart(module.graph, node, work[position + 1 :])
    module.recompile()


def _is_work(node: fx.Node) -> bool:
    """Whether a node may touch a tensor."""
    if node.op == "output":
        return bool(node.all_input_nodes)
    return node.op not in ("placeholder", "get_attr") and node.target is not torch._C._set_grad_enabled


def _keep_copies_apart(graph: fx.Graph, step: fx.Node, later: list[fx.Node]) -> None:
    """Writes each parameter whose copy may be an output once more, from a copy that Inductor can't see through.

    Inductor would drop a copy of what an operator wrote, and return the parameter itself, which the next step changes.
    """
    params: Any = step.args[0]
    returned = _copied_to_outputs(params, later)
    with graph.inserting_before(step.next):
        for param in params:
            if _storages(param) & returned:
                copy = graph.call_function(torch.ops.optdsl.opaque_copy.default, (param,))
                write = graph.call_method("copy_", (param, copy))
                copy.meta["example_value"] = torch.empty_like(param.meta["example_value"])
                write.meta["example_value"] = param.meta["example_value"]


def _copied_to_outputs(params: list[fx.Node], later: list[fx.Node]) -> set[UntypedStorage]:
    """The parameters' storages that an output may be a copy of. Any work may copy between tensors of one size."""
    own = _storages(*params)
    origins = defaultdict(set, {storage: {storage} for storage in own})
    for node in later:
        if node.op == "output":
            return set().union(*(origins[storage] for storage in _storages(*node.all_input_nodes) - own))
        alike = defaultdict(set)
        for each in (node, *node.all_input_nodes):
            for storage, size in _tensors(each):
                alike[size].add(storage)
        for storages in alike.values():
            merged = set().union(*(origins[storage] for storage in storages))
            origins.update(dict.fromkeys(storages, merged))
    return set()


def _tensors(node: fx.Node) -> Iterator[tuple[UntypedStorage, str]]:
    """Each result's storage and size. The size is text, since comparing symbolic ones would add guards."""
    value = node.meta.get("example_value")
    for each in value if isinstance(value, tuple | list) else [value]:
        if isinstance(each, Tensor):
            # Sparse tensors have no storage, and nor have the wrappers of torch.func.
            with contextlib.suppress(RuntimeError):
                yield each.untyped_storage(), str(each.numel())


def _storages(*nodes: fx.Node) -> set[UntypedStorage]:
    return {storage for node in nodes for storage, _ in _tensors(node)}
