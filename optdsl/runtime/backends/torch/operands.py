"""A stack's whole tensors in one step, as the generated code of a matrix stage sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optdsl.common.views import Seen, by_neuron, neuron_shape
from optdsl.runtime.backends.torch import matrices, ops
from optdsl.runtime.model.rounding import Draws
from optdsl.runtime.model.view import as_matrices, level_shape


@dataclass
class Operands:
    count: int
    seen: Seen
    like: Tensor  # It has the working dtype and the device.
    inputs: Mapping[str, Tensor]  # Each has the parameters' own shape, after an axis that counts them.
    states: Mapping[str, Sequence[Tensor]]
    scalars: Mapping[str, ops.Value]
    differentiable: bool
    skip: Tensor | None  # If it is nonzero, no state may change.
    streams: Sequence[int]  # Each parameter's stream of random bits.
    _loaded: dict[str, Tensor] = field(default_factory=dict)
    _stored: dict[str, Tensor] = field(default_factory=dict)

    def load(self, name: str) -> Any:
        """A slot's values for the whole stack, or None if it is not in use."""
        if name in self.inputs:
            value = self.seen.of(self.inputs[name])
        elif name in self.states:
            value = stacked(self.states[name])
        else:
            return self.scalars.get(name)
        value = value.reshape(self.count, *as_matrices(value.shape[1:]))
        self._loaded[name] = value.clone() if self.differentiable else value
        return self._loaded[name]

    def store(self, name: str, value: Tensor) -> None:
        self._stored[name] = value

    def add_gram(self, name: str, left: Tensor, right: Tensor, beta: ops.Value, alpha: ops.Value) -> Tensor:
        """Adds a Gram matrix to a state, in place if it can, since a large temporary costs much in page faults."""
        is_free = self.count == 1 and self.skip is None and not self.differentiable
        return (matrices.add_gram_ if is_free else matrices.add_product)(self._loaded[name], left, right, beta, alpha)

    def operand(self, value: ops.Value) -> ops.Value:
        return value.to(self.like.dtype) if isinstance(value, Tensor) else value

    def spread(self, value: ops.Value, level: str) -> Tensor:
        sizes = (1, self._neurons, 1) if level == "neuron" else level_shape(as_matrices(self.seen.shape), level)
        return ops.tensor(value, self.like).expand(self.count, *sizes)

    @property
    def _neurons(self) -> int:
        return by_neuron(self.seen.shapes[0]).shape[0]

    def by_neuron(self, value: Tensor) -> Tensor:
        """Each parameter's values as one matrix, with a row for each neuron. Under views they are full-size."""
        own = self.seen.undo(value.reshape(self.count, *self.seen.shape)) if self.seen.transposes else value
        return own.reshape(self.count, 1, self._neurons, -1)

    def of_neurons(self, value: Tensor, level: str) -> Tensor:
        """A value for each neuron, repeated for each of its elements or of its matrices."""
        own = self.seen.shapes[0]
        full = self.seen.of(value.reshape(self.count, *neuron_shape(own)).expand(self.count, *own))
        kept: Tensor = full[..., :1, :1] if level == "matrix" else full
        return kept.reshape(self.count, *as_matrices(kept.shape[1:]))

    def expand(self, value: ops.Value, rows: float, columns: float) -> Tensor:
        tensor = value if isinstance(value, Tensor) else ops.tensor(value, self.like)
        return tensor.expand(self.count, as_matrices(self.seen.shape)[0], int(rows), int(columns))

    def eye(self, size: float) -> Tensor:
        return self.expand(torch.eye(int(size), dtype=self.like.dtype, device=self.like.device), size, size)

    def randn(self, number: int, step: ops.Value, rows: float, columns: float) -> Tensor:
        """Each parameter's own noise. `step` is one number for the whole stack, or a tensor with one for each."""
        like = self.expand(0.0, rows, columns)[0]
        steps = step.flatten() if isinstance(step, Tensor) else [step] * self.count
        return stacked([Draws(*each).normal(number, like) for each in zip(self.streams, steps, strict=True)])

    def finish(self, outputs: Sequence[str]) -> dict[str, Tensor]:
        """Writes the states, and gives the outputs. One that was not computed is zeros."""
        changed = [name for name, x in self._stored.items() if name in self.states and x is not self._loaded.get(name)]
        old = [self.states[name][0].untyped_storage() for name in changed]
        for name, value in self._stored.items():
            if any(value.untyped_storage() is each for each in old):  # It is a view of what is about to be written.
                self._stored[name] = value.clone()
        for name in changed:
            for at, state in enumerate(self.states[name]):
                new = self._stored[name][at].reshape(state.shape)
                if self.skip is not None:
                    new = torch.where(self.skip.to(state.device).reshape(()) != 0, state, new)
                state.copy_(new)
        values = {name: self._stored[name] if name in self._stored else self.spread(0.0, "element") for name in outputs}
        return {name: self.seen.undo(value.reshape(self.count, *self.seen.shape)) for name, value in values.items()}


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(list(tensors))
