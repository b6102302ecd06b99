"""The tensors that a rule reads and writes for one parameter, and how each is stored."""

from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from optdsl.runtime.model.rounding import Noise, round_stochastically
from optdsl.runtime.model.rule import Level, State, Variant
from optdsl.runtime.model.settings import REAL_DTYPES, Settings
from optdsl.runtime.model.view import Shape, level_shape


@dataclass(frozen=True)
class Format:
    """How a slot's values are stored. A complex tensor counts as pairs of reals of `dtype`."""

    dtype: torch.dtype
    is_complex: bool = False

    @property
    def tensor_dtype(self) -> torch.dtype:
        return self.dtype.to_complex() if self.is_complex else self.dtype

    def load(self, stored: Tensor, work: torch.dtype) -> Tensor:
        """The tensor itself if it has the working dtype, so that generated code updates it in place."""
        return stored if stored.dtype == work else stored.to(work)

    def store(self, stored: Tensor, value: Tensor, noise: Noise | None, number: int) -> None:
        """`number` chooses the slot's own random bits."""
        if noise is not None and self.dtype == torch.bfloat16:
            if value.requires_grad:
                stored = stored.copy_(value).detach()  # Autograd sees a plain cast.
            value = round_stochastically(value, noise.bits(number, value))
        stored.copy_(value)


@dataclass(frozen=True)
class Slot:
    """The step count, the parameter, the gradient, a state, or the matrix of a routine's call."""

    state: State
    format: Format
    # Among the parameter and its full-size states, for stochastic rounding. Checkpoints resume by it.
    number: int = 0

    @cached_property
    def name(self) -> str:
        return self.state.name

    @cached_property
    def level(self) -> Level:
        return self.state.level

    @cached_property
    def is_hidden(self) -> bool:
        return self.state.tracks is not None

    @cached_property
    def squeezed_axis(self) -> int | None:
        return (-1 if self.level == "row" else -2) if self.state.squeezed else None

    def shape(self, param: Shape) -> Shape:
        shape = list(level_shape(param, self.level))
        if self.squeezed_axis is not None:
            del shape[self.squeezed_axis]
        return tuple(shape)

    def as_argument(self, tensor: Tensor) -> Tensor:
        """The memory of an array, in the shape that generated code expects."""
        if self.format.is_complex:
            return torch.view_as_real(tensor.resolve_conj())
        if self.squeezed_axis is not None:
            return tensor.unsqueeze(self.squeezed_axis)
        # Against a 0-d tensor, a float64 scalar would decide the dtype of the result.
        return tensor if tensor.ndim else tensor.unsqueeze(0)


@dataclass(frozen=True, eq=False)
class Slots:
    """A variant's slots. Equal ones are one object, which `slots_for` makes."""

    step: Slot
    param: Slot
    grad: Slot
    states: tuple[Slot, ...]
    matrices: tuple[Slot, ...]
    work: torch.dtype  # What arrays are computed in.
    stochastic: bool  # Whether something is stored as bfloat16, and rounded stochastically.

    @cached_property
    def all(self) -> tuple[Slot, ...]:
        """In the order in which every back end takes them."""
        return self.step, self.param, self.grad, *self.states, *self.matrices

    @property
    def machine_eps(self) -> float:
        return 2.0**-52 if self.param.format.dtype == torch.float64 else 2.0**-23


def slots_for(variant: Variant, param: Tensor, grad: Tensor, label: str, settings: Settings) -> Slots:
    if param.dtype.to_real() not in REAL_DTYPES:
        raise TypeError(f"{label} has dtype {param.dtype}; optimizers take 16-, 32- and 64-bit floats, real or complex")
    if grad.dtype.to_real() not in REAL_DTYPES or grad.dtype.is_complex != param.dtype.is_complex:
        raise TypeError(f"{label} has dtype {param.dtype}, which a gradient of dtype {grad.dtype} doesn't fit")
    if param.dtype.is_complex and settings.state_dtype == torch.bfloat16:
        raise TypeError(f"{label} is complex, and there is no complex bfloat16 for state_dtype to mean")
    return _slots(variant, param.dtype, grad.dtype, settings.state_dtype, settings.stochastic)


@cache
def _slots(
    variant: Variant, param: torch.dtype, grad: torch.dtype, state: torch.dtype | None, stochastic: bool
) -> Slots:
    """The one place where formats are chosen."""
    real, is_complex = param.to_real(), param.is_complex
    # float16 can't hold the square of a gradient.
    state = state or (torch.float32 if real == torch.float16 else real)
    work = torch.float64 if torch.float64 in (real, state) else torch.float32

    def format_of(each: State) -> Format:
        if each.level != "element" or each.source:
            return Format(torch.float64 if each.level == "tensor" else work)
        narrow = torch.float32 if each.holds_squares and state == torch.float16 else state
        return Format(work if each.is_wide else narrow, is_complex)

    numbers = {each: at for at, each in enumerate((each for each in variant.states if each.level == "element"), 1)}
    return Slots(
        step=Slot(State("step", "tensor"), Format(torch.float64)),
        param=Slot(State("param", "element"), Format(real, is_complex)),
        grad=Slot(State("grad", "element"), Format(grad.to_real(), is_complex)),
        states=tuple(Slot(each, format_of(each), numbers.get(each, 0)) for each in variant.states),
        matrices=tuple(Slot(State(call.slot, "element"), Format(work)) for call in variant.calls),
        work=work,
        stochastic=stochastic and torch.bfloat16 in (real, state),
    )
