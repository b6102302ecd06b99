"""The tensors that a rule reads and writes for one parameter, and how each is stored."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.model import blocks
from optdsl.runtime.model.formats import Blocks, Format, Split
from optdsl.runtime.model.rule import Level, State, Variant
from optdsl.runtime.model.settings import REAL_DTYPES, Settings
from optdsl.runtime.model.view import Shape, level_shape

REMAINDER = "param:remainder"
FLOAT32_EPS, FLOAT64_EPS = 2.0**-23, 2.0**-52


@dataclass(frozen=True)
class Slot:
    """The step count, the parameter, the gradient, a state, or an input or an output of the matrix stage."""

    state: State
    format: Format
    # Among the parameter and its full-size states, for stochastic rounding.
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
    def extra(self) -> "Slot | None":
        """That of its format's second tensor. No spec can spell the name."""
        if self.format.extra is None:
            return None
        name, dtype = self.format.extra
        return Slot(State(f"{self.name}:{name}", "element"), Format(dtype))

    @cached_property
    def is_coded(self) -> bool:
        return isinstance(self.format, Blocks)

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
    owned: tuple[Slot, ...]  # The states that only the matrix stage sees.
    work: torch.dtype  # What arrays are computed in.

    @cached_property
    def all(self) -> tuple[Slot, ...]:
        """In the order in which every back end takes them."""
        return self.step, self.param, self.grad, *self.states, *self.matrices

    @cached_property
    def all_states(self) -> tuple[Slot, ...]:
        """A hidden state comes after the one that it tracks."""
        return *self.owned, *self.states

    @cached_property
    def extras(self) -> tuple[Slot, ...]:
        return tuple(slot.extra for slot in self.all if slot.extra)

    @cached_property
    def remainders(self) -> tuple[Slot, ...]:
        """The parameter's extra, if it has one. It is kept among the states."""
        return (self.param.extra,) if self.param.extra else ()

    @cached_property
    def has_blocks(self) -> bool:
        return any(slot.is_coded for slot in self.states)

    @cached_property
    def stochastic(self) -> bool:
        """Whether an update draws random bits to store something."""
        return any(slot.format.stochastic for slot in self.all)

    @property
    def machine_eps(self) -> float:
        return FLOAT64_EPS if self.param.format.dtype == torch.float64 else FLOAT32_EPS


def slots_for(variant: Variant, param: Tensor, grad: Tensor, label: str, settings: Settings) -> Slots:
    if param.dtype.to_real() not in REAL_DTYPES:
        raise TypeError(f"{label} has dtype {param.dtype}; optimizers take 16-, 32- and 64-bit floats, real or complex")
    if grad.dtype.to_real() not in REAL_DTYPES or grad.dtype.is_complex != param.dtype.is_complex:
        raise TypeError(f"{label} has dtype {param.dtype}, which a gradient of dtype {grad.dtype} doesn't fit")
    if param.dtype.is_complex and settings.state_dtype == torch.bfloat16:
        raise TypeError(f"{label} is complex, and there is no complex bfloat16 for state_dtype to mean")
    is_coded = settings.state_dtype == torch.int8 and blocks.suits(param.shape) and not param.dtype.is_complex
    return _slots(variant, param.dtype, grad.dtype, is_coded, replace(settings, **_NOT_OF_FORMATS))


_NOT_OF_FORMATS: dict[str, Any] = {
    "fixed": (),
    "backend": "",
    "capturable": False,
    "differentiable": False,
    "rounding_seed": 0,
}


@cache
def _slots(variant: Variant, param: torch.dtype, grad: torch.dtype, is_coded: bool, settings: Settings) -> Slots:
    """The one place where formats are chosen."""
    real, is_complex = param.to_real(), param.is_complex
    is_split = settings.exact_weights and real.itemsize == 2 and not is_complex
    # float16 can't hold the square of a gradient.
    usual = torch.float32 if real == torch.float16 or is_split else real
    state = settings.state_dtype if settings.state_dtype in REAL_DTYPES else usual
    work = torch.float64 if torch.float64 in (real, state) else torch.float32

    def floats(dtype: torch.dtype) -> Format:
        return Format(dtype, is_complex, settings.stochastic and dtype.itemsize == 2)

    def format_of(each: State) -> Format:
        if each.level != "element" or each.source:
            return Format(torch.float64 if each.level == "tensor" else work)
        if is_coded and not (each.is_precise or each.is_wide or each.name in settings.precise):
            return Blocks(torch.uint8, stochastic=settings.stochastic or variant.last.advances)
        narrow = torch.float32 if each.holds_squares and state == torch.float16 else state
        return floats(work if each.is_wide else narrow)

    numbers = {each: at for at, each in enumerate((each for each in variant.states if each.level == "element"), 1)}
    passages = (*variant.stage.inputs, *variant.stage.outputs) if variant.stage else ()
    return Slots(
        step=Slot(State("step", "tensor"), Format(torch.float64)),
        param=Slot(State("param", "element"), Split(real) if is_split else floats(real)),
        grad=Slot(State("grad", "element"), Format(grad.to_real(), is_complex)),
        states=tuple(Slot(each, format_of(each), numbers.get(each, 0)) for each in variant.states if not each.is_owned),
        matrices=tuple(Slot(State(name, "element"), Format(work)) for name in passages),
        owned=tuple(Slot(each, Format(work)) for each in variant.states if each.is_owned),
        work=work,
    )
