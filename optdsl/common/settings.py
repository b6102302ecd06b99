"""The table of settings: the arguments that every optimizer has beside its spec's options.

A spec's option, mode or shared state hides the setting of the same name, which then keeps its default behaviour.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    # The values that it takes. A "choice" takes one of `choices`, and a "dtype" a torch dtype that is named there.
    kind: Literal["flag", "choice", "dtype", "int", "limit", "names", "ranks"]
    doc: str
    choices: tuple[str, ...] = ()
    # "saved" and "live" ones are keys of each group. A checkpoint holds the default in place of a live one, and loading
    # leaves the optimizer's own value. An "argument" goes to the constructor alone.
    kept: Literal["saved", "live", "argument"] = "live"
    # Whether generated code reads it as it reads a spec's options, so that a change needs no new plan.
    is_option: bool = False
    # Why no spec may hide it, if that is so.
    reserved: str = ""

    @property
    def annotation(self) -> str:
        """Its type in a generated constructor."""
        if self.kind == "ranks":  # A build of torch may lack the class.
            return '"torch.distributed.ProcessGroup | None"'
        if self.kind == "names":
            return "tuple[str, ...] | list[str]"
        choices = ", ".join(f'"{each}"' for each in self.choices)
        types = {"flag": "bool", "choice": f"Literal[{choices}]", "dtype": "torch.dtype | str", "limit": "float"}
        return types.get(self.kind, self.kind) + " | None" * (self.default is None)


# In the order of a constructor's signature, and of a group's keys.
_TABLE = (
    Setting("maximize", False, "flag", "Climb the gradient, in place of descending it.", kept="saved", is_option=True),
    Setting("foreach", None, "flag", 'True is `backend="foreach"`, and False alone is `backend="single"`.'),
    Setting("fused", None, "flag", "True chooses the kernels: C on a CPU, and Triton on a GPU."),
    Setting(
        "capturable",
        False,
        "flag",
        "Make the step safe to capture in a CUDA graph.",
        reserved="torch.compile overwrites that key with True in every group",
    ),
    Setting(
        "differentiable",
        False,
        "flag",
        "Let autograd pass through the step.",
        reserved="torch's base class reads that key, and if it is true accepts parameters that get no gradient",
    ),
    Setting(
        "backend",
        "auto",
        "choice",
        'Which code runs. "auto" takes the fastest that can serve each tensor.',
        choices=("auto", "single", "foreach", "c", "triton"),
    ),
    Setting(
        "state_dtype",
        None,
        "dtype",
        "How full-size state is stored, which may be torch.int8. By default it follows the parameter.",
        choices=("float32", "float64", "bfloat16", "float16", "int8"),
    ),
    Setting("min_8bit_size", 0, "int", "A smaller parameter has float32 state in place of 8-bit state."),
    Setting("keep_32bit", (), "names", "The names of parameters that have float32 state in place of 8-bit state."),
    Setting(
        "rounding",
        "auto",
        "choice",
        'How values are rounded to bfloat16 and float16. "auto" is stochastic, unless differentiable.',
        choices=("auto", "stochastic", "nearest"),
        kept="saved",
    ),
    Setting(
        "rounding_seed", 0, "int", "Seeds stochastic rounding, which leaves torch's generator alone.", kept="saved"
    ),
    Setting(
        "max_grad_norm",
        None,
        "limit",
        "Scales the gradients down to this norm, over all groups, as the step reads them.",
        kept="saved",
    ),
    Setting(
        "exact_weights",
        None,
        "flag",
        "Keep 16 more bits of each 16-bit parameter, so that it is trained as a float32 one. "
        "None keeps them if a loaded checkpoint has them, or if the spec asks for them.",
    ),
    Setting("offload", False, "flag", "Keep the full-size state of a GPU's parameters in pinned host memory."),
    Setting("shard_state", False, "flag", "Under DDP, have each rank keep and update only its own part of the state."),
    Setting(
        "process_group",
        None,
        "ranks",
        "The replicas of plain parameters, as under DDP, which share the work on whole matrices, and sharded state.",
        kept="argument",
    ),
)
SETTINGS = {setting.name: setting for setting in _TABLE}


def settings_beside(own_keys: Container[str]) -> list[Setting]:
    """The settings that are left to a spec which declares these keys of a group."""
    return [setting for setting in _TABLE if setting.name not in own_keys]
