"""Takes the parameters out of a graph that does nothing but step.

An operator declares what it writes so that the compiler can order the work around it. That is most of the time that
torch's compiler spends on each parameter, and the part that grows faster than their number. Where the finished graph
has no other work there is nothing to order, and an operator that takes no parameters does the same.
"""

import contextlib

import torch
from torch import fx


def simplify_when_traced() -> None:
    """Has `simplify` see the graph that Dynamo is tracing, once that is whole."""
    # torch has no public way to ask for this. Without it, the step is the same and compiles more slowly.
    with contextlib.suppress(ImportError, AttributeError):
        from torch._dynamo.symbolic_convert import InstructionTranslator

        InstructionTranslator.current_tx().output.add_graph_finalizer(simplify)


def simplify(module: fx.GraphModule) -> None:
    graph = module.graph
    work = [node for node in graph.nodes if _is_work(node)]
    if [node.target for node in work] != [torch.ops.optdsl.step]:
        return
    [step] = work
    step.target, step.args = torch.ops.optdsl.lone_step.default, step.args[1:]
    # The module's parameters would still be inputs to the back end, used or not.
    attributes = graph.find_nodes(op="get_attr")
    for node in attributes:
        if not node.users:
            graph.erase_node(node)
    for name in {node.target for node in attributes} - {node.target for node in graph.find_nodes(op="get_attr")}:
        delattr(module, name)
    module.recompile()


def _is_work(node: fx.Node) -> bool:
    if node.op == "output":
        return bool(node.all_input_nodes)
    return node.op not in ("placeholder", "get_attr") and node.target is not torch._C._set_grad_enabled
