"""The one place where the torch back ends load and store, and so where dtypes and rounding apply."""

from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.launch.work import Work
from optdsl.runtime.rounding import Noise, round_stochastically


class Storage:
    """Tensors are known by their position: the parameter, the gradient, and then the states."""

    def __init__(self, work: Work) -> None:
        self._work = work
        states = list(enumerate(work.variant.states, 2))
        self.scalars = [position for position, state in states if state.level == "tensor"]
        self._dropped = {at: -1 if state.level == "row" else -2 for at, state in states if state.squeezed}
        precision = work.precision
        # Whether generated code can take every array just as it is stored, which saves a pass over small tensors.
        self.is_direct = (
            precision.param == precision.grad == precision.state == precision.work
            and not (precision.is_complex or self._dropped)
            and all(work.shapes)
        )

    def view(self, position: int, tensor: Tensor) -> Tensor:
        """The stored tensor in the shape that generated code expects."""
        if self._work.precision.is_complex:
            return torch.view_as_real(tensor.resolve_conj() if position == 1 else tensor)
        if position in self._dropped:
            return tensor.unsqueeze(self._dropped[position])
        # Against a 0-d tensor, a float64 scalar would decide the dtype of the result.
        return tensor if tensor.ndim else tensor.unsqueeze(0)

    def load(self, view: Tensor) -> Tensor:
        """The view itself if it has the working dtype, so that generated code updates it in place."""
        return view if view.dtype == self._work.precision.work else view.to(self._work.precision.work)

    def store(self, position: int, view: Tensor, value: Tensor, noise: Noise | None) -> None:
        if value is view:
            return
        if noise is None or view.dtype != torch.bfloat16:
            view.copy_(value)
            return
        rounded = round_stochastically(value, noise.bits(self._work.rounding_slots[position], value))
        if value.requires_grad:
            # Autograd sees a plain cast.
            view = view.copy_(value).detach()
        view.copy_(rounded)


def store_scalar(state: Tensor, value: Any) -> None:
    if isinstance(value, Tensor):
        state.copy_(value)
    else:
        state.fill_(value)
