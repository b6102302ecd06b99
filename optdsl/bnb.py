"""bitsandbytes' classes. Each is a generated class under that library's constructor, so it has no kernels of its own.

`optdsl.optim` makes each from the tables here when it is first asked for. bitsandbytes is never imported.
"""

import inspect
from collections.abc import Mapping
from functools import cache, partial
from inspect import Parameter
from typing import Any, NamedTuple

import torch  # noqa: F401  `typing.get_type_hints` looks for it here, to read a constructor's annotations.


class _Family(NamedTuple):
    """What the classes of one update have in common."""

    rule: str  # The class of `optdsl.optim` that has the update.
    positional: tuple[str, ...]  # The arguments after `params`, in bitsandbytes' order.
    defaults: Mapping[str, Any] = {}  # Those that differ from the rule's.
    ignored: tuple[str, ...] = ()  # Options that bitsandbytes takes but never applies, so that they must stay off.
    has_paged: bool = True


class Member(NamedTuple):
    family: _Family
    bits: int | None  # None leaves them to `optim_bits`.
    is_paged: bool


_ADAM = ("lr", "betas", "eps", "weight_decay", "amsgrad", "optim_bits", "args", "min_8bit_size", "is_paged")
_FAMILIES = {
    "Adam": _Family("Adam", _ADAM, {"decoupled_weight_decay": True}, ignored=("amsgrad",)),
    "AdamW": _Family("AdamW", _ADAM, ignored=("amsgrad",)),
    "Lion": _Family("Lion", ("lr", "betas", "weight_decay", "optim_bits", "args", "min_8bit_size", "is_paged")),
    "AdEMAMix": _Family(
        "AdEMAMix",
        (
            "lr",
            "betas",
            "alpha",
            "t_alpha",
            "t_beta3",
            "eps",
            "weight_decay",
            "optim_bits",
            "min_8bit_size",
            "is_paged",
        ),
        {"weight_decay": 0.01},
    ),
    "RMSprop": _Family(
        "RMSprop",
        ("lr", "alpha", "eps", "weight_decay", "momentum", "centered", "args", "min_8bit_size"),
        ignored=("momentum",),
        has_paged=False,
    ),
    "SGD": _Family(
        "SGD",
        ("lr", "momentum", "dampening", "weight_decay", "nesterov", "args", "min_8bit_size"),
        ignored=("dampening", "nesterov"),
        has_paged=False,
    ),
}
# A name with neither "Paged" nor bits is the rule's own, and keeps its meaning.
MEMBERS = {
    "Paged" * is_paged + name + (f"{bits}bit" if bits else ""): Member(family, bits, is_paged)
    for name, family in _FAMILIES.items()
    for is_paged in (False, True)
    for bits in (8, 32, None)
    if (family.has_paged if is_paged else bits)
}
_STATE_DTYPES = {8: "int8", 32: "float32"}


class _Extra(NamedTuple):
    """An argument of bitsandbytes' that no rule has."""

    annotation: Any
    allowed: tuple[Any, ...]  # The first is the default.
    advice: str


_EXTRAS = {
    "optim_bits": _Extra(int, (32, 8), "choose another format with state_dtype"),
    "args": _Extra(Any, (None,), "pass optim_bits and min_8bit_size themselves"),
    "is_paged": _Extra(bool, (False, True), "offload=True keeps the state in the host's memory"),
    # Older releases had these two.
    "percentile_clipping": _Extra(int, (100,), "clip with max_grad_norm, or with the wrapper AdaptiveClip"),
    "block_wise": _Extra(bool, (True,), "8-bit state always has a scale for each block"),
}


@cache
def derived(name: str, base: type) -> type:
    """The class of this name, on `base`: its rule's class, or that inside wrappers. Pickles call it by this name."""
    member = MEMBERS[name]
    signature = _signature(member, inspect.signature(base.__init__))  # type: ignore[misc]
    full_name = base.__name__.removesuffix(member.family.rule) + name

    def __init__(self: Any, /, *positional: Any, **named: Any) -> None:
        try:
            given = signature.bind(self, *positional, **named)
        except TypeError as error:
            raise TypeError(f"{full_name}() {error}") from None
        given.apply_defaults()
        _, (_, params), *options = given.arguments.items()
        super(cls, self).__init__(params, **_translated(full_name, member, dict(options)))

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    __init__.__qualname__ = f"{full_name}.__init__"
    __init__.__annotations__ = {
        x.name: x.annotation for x in signature.parameters.values() if x.annotation is not x.empty
    }
    members = {"__init__": __init__, "__module__": "optdsl.optim", "__doc__": _doc(name, member, base)}
    cls: Any = type(base)(full_name, (base,), members | {"_optdsl_derive": partial(derived, name)})
    return cls  # type: ignore[no-any-return]


def _signature(member: Member, of_base: inspect.Signature) -> inspect.Signature:
    """bitsandbytes' arguments in its order, and then all others of the base by keyword."""
    family = member.family
    this, params, *others = of_base.parameters.values()
    arguments = {each.name: each for each in others} | {
        name: Parameter(name, Parameter.KEYWORD_ONLY, default=extra.allowed[0], annotation=extra.annotation)
        for name, extra in _EXTRAS.items()
    }
    defaults = {**family.defaults, "min_8bit_size": 4096, "state_dtype": _STATE_DTYPES.get(member.bits or 0)}
    arguments |= {name: arguments[name].replace(default=value) for name, value in defaults.items()}
    # Of the classes whose name has the bits, only Adam's take `optim_bits` by position.
    order = [
        name for name in family.positional if name != "optim_bits" or not member.bits or family.positional is _ADAM
    ]
    leading = [arguments.pop(name).replace(kind=Parameter.POSITIONAL_OR_KEYWORD) for name in order]
    trailing = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in arguments.values()]
    return of_base.replace(parameters=[this, params, *leading, *trailing])


def _translated(name: str, member: Member, options: dict[str, Any]) -> dict[str, Any]:
    """The base's arguments. One that would not mean here what it means to bitsandbytes is refused."""
    for key, extra in _EXTRAS.items():
        if options[key] not in extra.allowed:
            allowed = " or ".join(map(repr, extra.allowed))
            raise ValueError(f"{name}: {key} must be {allowed}, not {options[key]!r}: {extra.advice}")
    if member.bits == 32 != options["optim_bits"]:
        raise ValueError(f"{name} has 32-bit state, so optim_bits can't be {options['optim_bits']}")
    state_dtype = options["state_dtype"] or _STATE_DTYPES[member.bits or options["optim_bits"]]
    for key in filter(options.get, member.family.ignored):
        raise ValueError(
            f"{name} can't take {key}={options[key]!r}, which bitsandbytes never applies. Leave it out for the same "
            f"run, or have it applied by {member.family.rule}(..., state_dtype={state_dtype!r})"
        )
    return {key: value for key, value in options.items() if key not in _EXTRAS} | {"state_dtype": state_dtype}


def _doc(name: str, member: Member, base: type) -> str:
    state = f"{member.bits}-bit state" if member.bits else "the state that `optim_bits` chooses"
    paging = " The state stays with its parameter, unless `offload=True`." * member.is_paged
    return f"{base.__name__} with {state}, and the arguments of bitsandbytes' {name}.{paging}"
