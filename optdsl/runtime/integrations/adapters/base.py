"""The interface of an adapter for a library that has taken an optimizer's parameters over."""

import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optdsl.runtime.model.options import Group
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.call import Partition

Run = Callable[[], object]
# Gives the value that `eval()` would leave in each parameter of these groups.
Rehearse = Callable[[Sequence[Group]], dict[Tensor, Tensor]]


class Adapter:
    """Wraps steps and methods in what one library needs. Of the optimizer it uses `param_groups` and `state` alone."""

    partition: Partition | None = None
    updates_model = False  # Whether `method` copies the new weights to the model.
    needs_one_rule = ""  # The library's name, if its adapter does anything after calling `run`.

    def step(self, optimizer: Optimizer, run: Run) -> None:
        """Calls `run`, or refuses the step."""
        self.drop_gathered_weights(optimizer)
        run()

    def method(self, optimizer: Optimizer, name: str, moves_weights: bool, run: Run) -> None:
        """Calls `run` and has the model use the weights that it leaves, or refuses the method."""
        if moves_weights:
            self.drop_gathered_weights(optimizer)
        run()

    def eval_weights(self, optimizer: Optimizer, rehearse: Rehearse) -> dict[Tensor, Tensor]:
        """Calls `rehearse`, or refuses. It changes nothing of the library's, since a backward pass may be pending."""
        return rehearse(optimizer.param_groups)

    def drop_gathered_weights(self, optimizer: Optimizer) -> None:
        """Frees any copies of the parameters that a write would leave stale, without waiting for another rank."""

    def finish_groups(self, saved: list[dict[str, Any]]) -> None:
        """Changes the groups of a checkpoint of flat partitions, if the library's own loader needs that."""

    def holds_gradients(self, optimizer: Optimizer) -> bool:
        """Whether the library has accumulated gradients that `.grad` doesn't show, and `zero_grad()` doesn't clear."""
        return False


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def instances_of(module: str, name: str) -> list[Any]:
    """Every live instance of a class. This slow search finds a library that leaves no way back to itself."""
    cls = getattr(sys.modules.get(module), name, None)
    # `isinstance` would wake lazy modules and proxies.
    return [each for each in gc.get_objects() if issubclass(type(each), cls)] if cls else []


def refuse_if_reads_gradients(rule: Rule, name: str, library: str) -> None:
    """Refuses a method that needs gradients, under a library that supplies them only in its own step."""
    if rule.methods[name].reads_grad:
        raise RuntimeError(
            f"{name}() needs the whole model's gradients, which {library} doesn't give the optimizer: "
            "use DDP or FSDP2 (fully_shard)"
        )
