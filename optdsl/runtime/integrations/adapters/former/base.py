"""What an adapter is: all that optdsl must do differently because another library holds the parameters."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from optdsl.runtime.execute import Partition


class Adapter:
    """This one is for parameters that are the model's own, and that no library has taken over."""

    partition: Partition | None = None

    def holds_gradients(self, optimizer: Any) -> bool:
        """Whether the library has accumulated gradients that `.grad` doesn't show, and `zero_grad()` doesn't clear."""
        return False

    def around_step(self, optimizer: Any) -> AbstractContextManager[object]:
        """It may refuse the step."""
        return nullcontext()

    def around_method(self, optimizer: Any, name: str, moves_weights: bool) -> AbstractContextManager[object]:
        """It must see that the model has the weights that the method leaves, or refuse the call."""
        has_effect = moves_weights and (
            optimizer._optdsl.rule.methods[name].reads_grad or any(optimizer.state.values())
        )
        if has_effect and optimizer._optdsl.shapes.are_replaced_by_copies(optimizer.param_groups):
            raise RuntimeError(
                f"{name}() would not reach the model: another library has replaced the optimizer's parameters with "
                "master copies. Use bfloat16 weights with exact_weights=True in place of that library's copies"
            )
        return nullcontext()


def refuse_if_reads_gradients(optimizer: Any, name: str, library: str) -> None:
    """For a library that hands the optimizer its gradients, or clears them, only as part of its own step."""
    if optimizer._optdsl.rule.methods[name].reads_grad:
        raise RuntimeError(
            f"{name}() needs the whole model's gradients, which {library} doesn't give the optimizer: "
            "use DDP or FSDP2 (fully_shard)"
        )
