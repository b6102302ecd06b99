"""All that a step knows of the libraries that call it or take its parameters over. None of them is imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from optdsl.runtime.distributed import uneven
from optdsl.runtime.integrations import dcp
from optdsl.runtime.integrations.adapters import deepspeed, fsdp, grad_scaler, trainers, zero_redundancy
from optdsl.runtime.integrations.adapters.base import Adapter, Rehearse, Run, params_of
from optdsl.runtime.integrations.adapters.shapes import GivenShapes
from optdsl.runtime.integrations.dcp.template import Template
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import setting_of

_has_ranks: Callable[[], bool] = dist.is_initialized if dist.is_available() else lambda: False


class Adapters:
    """Stands between one optimizer and other libraries: each step and each method passes through it."""

    def __init__(self, optimizer: Any, rule: Rule) -> None:
        self.shapes, self.template = GivenShapes(), Template()
        # A library may take the parameters over at any time until the first step in a process group.
        self._rule, self._is_settled = rule, False
        self._library: Adapter | None = None
        dcp.install()
        uneven.watch_joins()
        if _has_ranks():
            zero_redundancy.watch(optimizer, self._adopt)

    def step(self, optimizer: Any, groups: Any, grads: list[Any] | None, run: Callable[..., object]) -> None:
        """Calls `run(groups, grads, grad_scale, skip)`, unless the step is only a request for the state."""
        if not self._is_settled and _has_ranks():
            self._find_library(optimizer)
            self._is_settled = True
        if not any(optimizer.state.values()) and self.template.allocate_if_asked(optimizer, groups, grads):
            return
        grad_scale, skip = grad_scaler.scale_and_skip(optimizer)
        if self._library is None:
            run(groups, grads, grad_scale, skip)
        else:
            self._library.step(optimizer, partial(run, groups, grads, grad_scale, skip))

    def method(self, optimizer: Any, name: str, moves_weights: Callable[[], bool], run: Run) -> None:
        """Calls `run`, and sees that the model gets the weights that it leaves. Refuses if the model would not."""
        library = self._find_library(optimizer)
        is_cut_off = not (library and library.updates_model) and self.shapes.are_replaced(optimizer.param_groups)
        if is_cut_off and moves_weights() and (self._rule.methods[name].reads_grad or any(optimizer.state.values())):
            raise RuntimeError(
                f"{name}() would not reach the model: another library has replaced the optimizer's parameters with "
                "master copies. Use bfloat16 weights with exact_weights=True in place of that library's copies"
            )
        if library is None:
            run()
        else:
            library.method(optimizer, name, moves_weights(), run)

    def eval_weights(self, optimizer: Any, rehearse: Rehearse) -> dict[Tensor, Tensor]:
        """Calls `rehearse`, unless the values that it gives would not be those of the model's parameters."""
        if self.shapes.are_replaced(optimizer.param_groups):
            raise RuntimeError(
                "eval_weights() can't see the model's parameters: another library, such as DeepSpeed, has replaced "
                "them in the optimizer with master copies. Under DeepSpeed, read the model between eval() and train()"
            )
        return (self._find_library(optimizer) or Adapter()).eval_weights(optimizer, rehearse)

    def check_as_part(self, part: Any, combined: Any) -> None:
        """Refuses a library that needs the call to run inside its adapter, as a combined optimizer's can't."""
        library = self._library
        if not self._is_settled and _has_ranks() and self.shapes.are_replaced(part.param_groups):
            library = deepspeed.find(combined, self._rule)
        if library is not None and library.needs_one_rule:
            raise RuntimeError(
                f"{library.needs_one_rule} can't take a combined optimizer: use DDP or FSDP2 (fully_shard)"
            )

    def allocate_template(self, optimizer: Any) -> None:
        """Allocates the state that a distributed checkpoint is read into, unless only a library's step can do that."""
        if not ((library := self._find_library(optimizer)) and library.partition):
            optimizer.preinitialize()
            self.template.hold(optimizer, optimizer.param_groups)

    def before_placing(self, optimizer: Any) -> None:
        """Looks for a library before state is made outside a step, since its partitions must not be sharded again."""
        if any(setting_of(self._rule, group, "shard_state") for group in optimizer.param_groups):
            self._find_library(optimizer)

    def finish_checkpoint(self, optimizer: Any, saved: dict[str, Any]) -> None:
        """Leaves each state as one tensor for a library that cuts and joins flat state, and would not open a dict."""
        if (library := self._find_library(optimizer)) and library.partition and library.partition.is_flat:
            library.finish_groups(saved["param_groups"])
            keys = (key for group in saved["param_groups"] for key in group["params"])
            for key, param in zip(keys, params_of(optimizer), strict=True):
                state = saved["state"].get(key, {})
                state |= {name: optimizer.state[param][name] for name, x in state.items() if isinstance(x, dict)}

    def holds_gradients(self, optimizer: Any) -> bool:
        library = self._find_library(optimizer)
        return library is not None and library.holds_gradients(optimizer)

    def has_partition(self, optimizer: Any) -> bool:
        """Whether a library has left the rest of the model with other ranks' optimizers."""
        library = self._find_library(optimizer)
        return library is not None and library.partition is not None

    def _find_library(self, optimizer: Any) -> Adapter | None:
        if not self._is_settled and _has_ranks():
            trainers.consolidate_in_transformers()
            has_copies = self.shapes.are_replaced(optimizer.param_groups)
            if found := (has_copies and deepspeed.find(optimizer, self._rule)) or fsdp.find(optimizer):
                self._adopt(optimizer, found)
        return self._library

    def _adopt(self, optimizer: Any, library: Adapter) -> None:
        self._library, self._is_settled, optimizer._optdsl.partition = library, True, library.partition
        optimizer._optdsl.owners.sharding.is_off = library.partition is not None
