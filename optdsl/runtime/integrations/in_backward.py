"""Steps each parameter during the backward pass, so that the gradients never all exist at once."""

import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.integrations.adapters import autograd, gradient_users
from optdsl.runtime.model.settings import max_grad_norm_of
from optdsl.runtime.plan.call import Call
from optdsl.runtime.plan.inputs import Inputs


def step_in_backward(optimizer: torch.optim.Optimizer) -> "StepInBackward":
    """Has `backward()` update each parameter as soon as its gradient is complete, and free that gradient.

    The result is that of `backward()` and then `step()`. Each backward pass is one step, and nothing can come
    between the gradient and the update: no clipping, accumulation, loss scaling or averaging over ranks.
    """
    if not hasattr(optimizer, "_optdsl_parts"):
        raise TypeError(f"step_in_backward takes an optimizer that optdsl built, not {type(optimizer).__name__}")
    _check_independent(optimizer)
    return StepInBackward(optimizer)


def _check_independent(optimizer: Any) -> None:
    for part in optimizer._optdsl_parts:
        rule = part._optdsl.rule
        if max_grad_norm_of(rule, part.param_groups[:1]):
            raise RuntimeError("max_grad_norm needs all the gradients at once, which step_in_backward never has")
        if not rule.steps_each_alone:
            raise RuntimeError(
                f"{rule.name}'s parameters share state or totals, so step_in_backward can't step them apart"
            )


# A listing of a parameter: the part that has it, the number of its group there, and its index in that group.
_Place = tuple[Any, int, int]


@dataclass
class _Progress:
    """How far one backward pass has got with one optimizer's parameters, which are known by their ids."""

    updated: set[int] = field(default_factory=set)
    waiting: dict[int, Tensor] = field(default_factory=dict)  # The parameters whose gradients may still grow.


class StepInBackward(ExitStack):
    """Keeps a hook on each parameter that trains. `remove()`, or leaving its `with` block, restores ordinary steps."""

    remove = ExitStack.close

    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._hooked: dict[int, Tensor] = {}
        self._places: dict[int, list[_Place]] = {}
        self._progress: dict[autograd.BackwardPass, _Progress] = {}
        self._updates: Counter[int] = Counter()  # How often each parameter was updated since the last `step()`.
        # Libraries are looked for at the first gradient, by when they have taken the model over.
        self._is_checked, self._factors = False, list[Tensor]()
        # A backward pass or a step inside compiled code would have Dynamo trace the hooks.
        self._on_gradient = torch.compiler.disable(self._take_gradient)
        for part in optimizer._optdsl_parts:
            self.callback(part._optdsl.plans.clear)
        self.enter_context(autograd.watching(self))
        self.enter_context(optimizer.register_step_pre_hook(torch.compiler.disable(self._refuse_accumulation)))
        self.enter_context(optimizer.register_step_post_hook(torch.compiler.disable(self._end_step)))
        self._follow_parameters()

    def begin(self, backward: autograd.BackwardPass) -> None:
        self._follow_parameters()
        if not self._is_checked:
            self._factors = gradient_users.loss_factors(backward.roots)
        self._progress[backward] = _Progress()
        backward.at_its_end.push(partial(self._end_pass, backward))

    def _follow_parameters(self) -> None:
        """Hooks the parameters that have been added or unfrozen since the last pass, and notes where each is."""
        places: dict[int, list[_Place]] = {}
        owners = [(part, at) for part in self._optimizer._optdsl_parts for at in range(len(part.param_groups))]
        for (part, number), group in zip(owners, self._optimizer.param_groups, strict=True):
            for index, param in enumerate(group["params"]):
                places.setdefault(id(param), []).append((part, number, index))
                if param.requires_grad and id(param) not in self._hooked:
                    self.enter_context(param.register_post_accumulate_grad_hook(self._on_gradient))
                    self._hooked[id(param)] = param
        self._places = places

    def _take_gradient(self, param: Tensor) -> None:
        try:
            self._check(param)
        except RuntimeError:
            param.grad = None
            raise
        backward = autograd.current_pass(param)
        progress = self._progress.get(backward) if backward else None
        if backward is None or progress is None:
            self._update(param)
        elif id(param) in progress.updated:
            raise RuntimeError(
                "a parameter got a second gradient in one backward pass, after step_in_backward had used the first. "
                "If you checkpoint activations, use torch.utils.checkpoint with use_reentrant=False"
            )
        elif backward.is_reentrant:
            progress.waiting[id(param)] = param
        else:
            self._update(param)
            progress.updated.add(id(param))

    def _check(self, param: Tensor) -> None:
        if not self._is_checked:
            if work := list(gradient_users.work_on_gradients(self._optimizer, self._factors)):
                raise RuntimeError(f"step_in_backward would use each gradient before {'; and before '.join(work)}")
            self._is_checked, self._factors = True, []
        _check_independent(self._optimizer)
        if id(param) not in self._places:
            raise RuntimeError("the optimizer's parameters have changed: remove step_in_backward, and call it again")

    def _end_pass(self, backward: autograd.BackwardPass, _: Any, error: BaseException | None, __: Any) -> None:
        progress = self._progress.pop(backward)
        try:
            if error is not None and progress.updated:
                error.add_note(f"step_in_backward had already updated {len(progress.updated)} of the parameters")
            if error is None and progress.waiting:
                warnings.warn(
                    "step_in_backward saves no memory here: under reentrant checkpointing, no gradient is known to be "
                    "complete until the backward pass ends. Pass use_reentrant=False",
                    stacklevel=2,
                )
                for param in progress.waiting.values():
                    self._update(param)
        finally:
            # The loop need not call zero_grad(), so a partial gradient would be added to the next pass's.
            for param in progress.waiting.values():
                param.grad = None

    def _update(self, param: Tensor) -> None:
        """Updates one parameter, as a whole step would."""
        part = self._places[id(param)][0][0]
        executor, groups = part._optdsl, part.param_groups
        with executor.lock, executor.interrupts:
            executor.aliases.follow(groups)
            grad = param.grad  # The first listing's step frees it.
            for _, number, index in self._places[id(param)]:
                group, position = groups[number], sum(map(len, map(itemgetter("params"), groups[:number]))) + index
                own = {key: group[key][index : index + 1] for key in ("params", "param_names") if key in group}
                inputs = Inputs([group | own], executor.store(part.state), [grad], position)
                inputs.are_all = False
                executor.step(Call(inputs, [group]), position)
        self._updates[id(param)] += 1
        # torch's schedulers look for this, and warn that step() was not called if it is missing.
        self._optimizer._opt_called = part._opt_called = True

    def before_clipping(self, params: list[Tensor]) -> None:
        if any(id(param) in self._updates for param in params):
            raise RuntimeError(
                "these gradients can't be clipped, because step_in_backward has already used and freed them: "
                "remove the clipping, or call optimizer.step() after the backward pass"
            )

    def _refuse_accumulation(self, *_: Any) -> None:
        if (passes := max(self._updates.values(), default=0)) > 1:
            self._updates.clear()
            raise RuntimeError(
                f"step() was called after {passes} backward passes, but step_in_backward has made an update in each: "
                "it can't do gradient accumulation. Remove step_in_backward, or make one backward pass for each step"
            )

    def _end_step(self, *_: Any) -> None:
        """Checks the backward passes that a closure has made inside `step()`, and starts the count again."""
        self._refuse_accumulation()
        self._updates.clear()
