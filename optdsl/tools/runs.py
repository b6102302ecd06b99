"""What a trial is: its options, its shapes, its inputs, and the calls that it makes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from optdsl.interpret import Shape
from optdsl.ir import Program
from optdsl.tools.console import counted
from optdsl.tools.trials import Options, calls_of, spelled

STEPS = 10
# A trial that skips steps takes this many first, so that its states have values.
_BEFORE_SKIPPING = 3


class Inputs(NamedTuple):
    """How a trial departs from values of size 1 and from a plain training loop. `text` says so in words."""

    text: str = ""
    grad_scale: float = 1
    param_scale: float = 1
    zeroes_lines: bool = False
    drops_grads: bool = False
    repeats_methods: bool = False
    halves_lr: bool = False
    has_two_groups: bool = False

    @property
    def is_ordinary(self) -> bool:
        """Whether a rule has no excuse for NaN."""
        return self.grad_scale == self.param_scale == 1 and not self.zeroes_lines


ORDINARY = Inputs()
SMALL, LARGE = Inputs("gradients near 1e-6", grad_scale=1e-6), Inputs("gradients near 1e4", grad_scale=1e4)
SMALL_PARAMS = Inputs("parameters near 1e-6", param_scale=1e-6)
# Training meets these sooner or later, and papers leave them out.
ZEROS = (
    Inputs("a gradient of zeros", grad_scale=0),
    Inputs("a parameter of zeros", param_scale=0),
    Inputs("a gradient with a row and a column of zeros", zeroes_lines=True),
)
SOME_IDLE = Inputs("a gradient missing in every third step", drops_grads=True)
SCHEDULED = Inputs("lr halved in every third step", halves_lr=True)
TWO_GROUPS = Inputs("two parameter groups", has_two_groups=True)
# Each is tried where it takes a branch that ordinary inputs don't.
UNUSUAL = (
    SMALL,
    LARGE,
    *ZEROS,
    Inputs("each method called twice", repeats_methods=True),
    Inputs("gradients near 1e-2", grad_scale=1e-2),
    Inputs("gradients near 1e-12", grad_scale=1e-12),
    Inputs("gradients near 1e10", grad_scale=1e10),
    SMALL_PARAMS,
    Inputs("parameters near 1e4", param_scale=1e4),
)


@dataclass(frozen=True)
class Trial:
    """`steps` is the number of its last step. Its step counts jump over `skipped` of the earlier ones."""

    options: Options = field(default_factory=dict)
    shapes: tuple[Shape, ...] = ()
    steps: int = STEPS
    skipped: int = 0
    inputs: Inputs = ORDINARY

    def calls(self, program: Program) -> Iterator[tuple[int, str | None]]:
        """The number of each step, and a method or None for the step itself."""
        for step, method in calls_of(program, self.steps - self.skipped):
            repeats = method and self.inputs.repeats_methods and method not in program.probe
            yield from [(step + self.skipped * (step > _BEFORE_SKIPPING), method)] * (2 if repeats else 1)

    def described(self, usual: "Trial") -> str:
        """Its options, and whatever else sets it apart from a usual trial."""
        parts = [spelled(self.options)]
        if not set(self.shapes) <= set(usual.shapes):
            parts.append(f"shape{'s' * (len(self.shapes) > 1)} {' '.join(map(spelled_shape, self.shapes))}")
        if self.skipped:
            parts.append(f"steps 1 to {_BEFORE_SKIPPING} and {_BEFORE_SKIPPING + self.skipped + 1:,} to {self.steps:,}")
        elif self.steps != usual.steps:
            parts.append(counted(self.steps, "step"))
        return "; ".join(filter(None, [*parts, self.inputs.text]))


def spelled_shape(shape: Shape) -> str:
    """As `--shape` takes it."""
    return "x".join(map(str, shape)) or "''"
