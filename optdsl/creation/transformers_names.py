"""The values of transformers' `optim`: what `Trainer` means by each, or why we can't serve it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from optdsl import bnb
from optdsl.runtime.model.options import OptionTypeError
from optdsl.runtime.model.rule import Field

Options = Mapping[str, Any]


class Argument(NamedTuple):
    """A field of `TrainingArguments`."""

    name: str
    default: Any


# By the option that each one fills.
TRAINER_ARGUMENTS = {
    "lr": Argument("learning_rate", 5e-5),
    "weight_decay": Argument("weight_decay", 0.0),
    "beta1": Argument("adam_beta1", 0.9),
    "beta2": Argument("adam_beta2", 0.999),
    "eps": Argument("adam_epsilon", 1e-8),
    "warmup_steps": Argument("warmup_steps", 0),
}
TARGETS = "optim_target_modules"


@dataclass(frozen=True)
class Row:
    """How `Trainer` builds one name."""

    optimizer: str  # A class of `optdsl.optim`.
    takes: tuple[str, ...]  # The options that it fills from `TRAINER_ARGUMENTS`. It ignores the other arguments.
    options: Options = field(default_factory=dict)  # What else differs from the defaults of our class.
    extras: tuple[Field, ...] = ()  # The keys of its `optim_args` that our class lacks.
    translate: Callable[..., Options] = dict  # Takes those that were given, as keywords, and gives our options.
    projected: Options = field(default_factory=dict)  # The options that only `optim_target_modules` get.
    in_backward: bool = False  # Whether it steps during the backward pass, and so neither clips nor accumulates.

    @property
    def keeps_embeddings(self) -> bool:
        """Whether embeddings get 32-bit state, as `Trainer` arranges for bitsandbytes' 8-bit classes."""
        return self.optimizer in bnb.MEMBERS and bnb.MEMBERS[self.optimizer].bits == 8


class Refusal(NamedTuple):
    reason: str
    nearest: str


def _from_any_precision(
    momentum_dtype: Any = "float32",
    variance_dtype: Any = "float32",
    use_kahan_summation: bool = False,
    compensation_buffer_dtype: Any = None,  # Exact weights lose nothing, whichever dtype this asks for.
) -> Options:
    if str(momentum_dtype).removeprefix("torch.") != str(variance_dtype).removeprefix("torch."):
        raise OptionTypeError(f"both moments have one dtype, so they can't be {momentum_dtype} and {variance_dtype}")
    return {"state_dtype": momentum_dtype, "exact_weights": use_kahan_summation}


def _from_torchao(block_size: int = 256, bf16_stochastic_round: bool | None = None) -> Options:
    if block_size != 256:
        raise OptionTypeError(f"8-bit state has blocks of a fixed size, so block_size can't be {block_size}")
    if bf16_stochastic_round is None:
        return {}
    return {"rounding": "stochastic" if bf16_stochastic_round else "nearest"}


def _from_optimi(decouple_lr: bool = False, max_lr: float | None = None, kahan_sum: bool | None = None) -> Options:
    if decouple_lr:  # Nothing else reads max_lr.
        raise OptionTypeError("decouple_lr is not supported: leave it out, and divide weight_decay by the peak rate")
    return {} if kahan_sum is None else {"exact_weights": kahan_sum}


_PLAIN = ("lr", "weight_decay")
_LION = (*_PLAIN, "beta1", "beta2")
_ADAM = (*_LION, "eps")
_FLOATS = ("float32", "float64", "bfloat16", "float16")
_LOW_RANK = {"rank": 128, "update_proj_gap": 200, "proj_type": "std"}

_GALORE = Row("GaLore", ("lr",), projected={**_LOW_RANK, "scale": 0.25})
# `Trainer` passes it no decay, so it has the default of its class.
_GALORE_8BIT = replace(_GALORE, options={"state_dtype": "int8", "like_adamw": True, "eps": 1e-8, "weight_decay": 0.01})
_APOLLO = Row(
    "APOLLO",
    ("lr", "beta1", "beta2", "eps"),
    projected={
        **_LOW_RANK,
        "scale": 1.0,
        "proj": "random",
        "scale_type": "channel",
        "betas": (0.9, 0.999),
        "eps": 1e-8,
    },
)

SERVED: dict[str, Row] = {
    "adamw_torch": Row("AdamW", _ADAM),
    "adamw_torch_fused": Row("AdamW", _ADAM),  # The default back end is already the fused one, wherever that can run.
    "adamw_torch_8bit": Row(
        "AdamW",
        _ADAM,
        {"state_dtype": "int8"},
        (Field("block_size", "int"), Field("bf16_stochastic_round", "bool")),
        _from_torchao,
    ),
    "adamw_anyprecision": Row(
        "AdamW",
        _ADAM,
        {"state_dtype": "float32"},
        (
            Field("use_kahan_summation", "bool"),
            *(Field(f"{x}_dtype", "choice", choices=_FLOATS) for x in ("momentum", "variance", "compensation_buffer")),
        ),
        _from_any_precision,
    ),
    "adamw_8bit": Row("AdamW8bit", _ADAM),
    "adamw_bnb_8bit": Row("AdamW8bit", _ADAM),
    "paged_adamw_8bit": Row("PagedAdamW8bit", _ADAM),
    "paged_adamw_32bit": Row("PagedAdamW32bit", _ADAM),
    "lion_8bit": Row("Lion8bit", _LION),
    "lion_32bit": Row("Lion32bit", _LION),
    "paged_lion_8bit": Row("PagedLion8bit", _LION),
    "paged_lion_32bit": Row("PagedLion32bit", _LION),
    "ademamix": Row("AdEMAMix32bit", _ADAM),
    "ademamix_8bit": Row("AdEMAMix8bit", _ADAM),
    "paged_ademamix_8bit": Row("PagedAdEMAMix8bit", _ADAM),
    "paged_ademamix_32bit": Row("PagedAdEMAMix32bit", _ADAM),
    "rmsprop_bnb": Row("RMSprop32bit", _PLAIN),
    "rmsprop_bnb_8bit": Row("RMSprop8bit", _PLAIN),
    "rmsprop_bnb_32bit": Row("RMSprop32bit", _PLAIN),
    "adafactor": Row("HFAdafactor", _PLAIN, {"scale_parameter": False, "relative_step": False}),
    "sgd": Row("SGD", _PLAIN),
    "adagrad": Row("Adagrad", _PLAIN),
    "rmsprop": Row("RMSprop", _PLAIN),
    "stable_adamw": Row(
        "StableAdamW",
        _ADAM,
        {"exact_weights": True},
        (Field("decouple_lr", "bool"), Field("max_lr", "float", True), Field("kahan_sum", "bool", True)),
        _from_optimi,
    ),
    "schedule_free_adamw": Row("AdamWScheduleFree", (*_ADAM, "warmup_steps")),
    "schedule_free_radam": Row("RAdamScheduleFree", _ADAM),
    "schedule_free_sgd": Row("SGDScheduleFree", (*_PLAIN, "warmup_steps")),
    "galore_adamw": _GALORE,
    "galore_adamw_layerwise": replace(_GALORE, in_backward=True),
    "galore_adamw_8bit": _GALORE_8BIT,
    "galore_adamw_8bit_layerwise": replace(_GALORE_8BIT, in_backward=True),
    "apollo_adamw": _APOLLO,
    "apollo_adamw_layerwise": replace(_APOLLO, in_backward=True),
}

_NO_GALORE_ADAFACTOR = "no bundled rule applies Adafactor to projected gradients"

REFUSED: dict[str, Refusal] = {
    "adamw_torch_xla": Refusal("there is no back end for XLA devices", "'adamw_torch' on a CPU or a GPU"),
    "adamw_torch_npu_fused": Refusal("there are no kernels for Ascend NPUs", "'adamw_torch'"),
    "adamw_torch_4bit": Refusal("there is no 4-bit state", "'adamw_torch_8bit'"),
    "galore_adafactor": Refusal(_NO_GALORE_ADAFACTOR, "'galore_adamw'"),
    "galore_adafactor_layerwise": Refusal(_NO_GALORE_ADAFACTOR, "'galore_adamw_layerwise'"),
    "lomo": Refusal("it replaces the backward pass with its own", "'sgd' with optdsl.step_in_backward"),
    "adalomo": Refusal("it replaces the backward pass with its own", "'hf_adafactor' with optdsl.step_in_backward"),
    "grokadamw": Refusal("no bundled rule has its filter of the gradient, or its momentum by depth", "'ademamix'"),
}
