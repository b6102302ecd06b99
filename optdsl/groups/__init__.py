"""`muon_groups`: which of a model's parameters are hidden matrices, and how each is to be seen."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from optdsl.groups.choices import ATTENTION_HEADS, UNKNOWN_HEADS, Choice, Options, choice_for
from optdsl.groups.heads import heads_of
from optdsl.groups.keys import check_keys
from optdsl.groups.layers import layers_of

Patterns = Mapping[str, Mapping[str, Any]]

_RULE_KEYS = {"algorithm", "use_muon"}


class MuonGroups(list[Options]):
    """A list of parameter groups that prints as a table, with a line for each parameter."""

    def __init__(self, params: Mapping[str, Tensor], choices: Mapping[str, tuple[str, Options]]) -> None:
        self._rows = [("parameter", "shape", "taken for", "options")]
        groups: dict[str, Options] = {}
        for name, (kind, options) in choices.items():
            spelled = ", ".join(f"{key}={value!r}" for key, value in sorted(options.items()))
            group = groups.setdefault(spelled, {"params": [], "param_names": [], **options})
            group["params"].append(params[name])
            group["param_names"].append(name)
            self._rows.append((name, str(tuple(params[name].shape)), kind, spelled))
        super().__init__(sorted(groups.values(), key=_follows_adamw))

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in self._rows)


def muon_groups(
    model: nn.Module,
    patterns: Patterns | None = None,
    *,
    adamw: Mapping[str, Any] | None = None,
    by_head: bool = False,
    own_keys: Collection[str] = (),
) -> MuonGroups:
    """Parameter groups for `Muon` and the other matrix optimizers. Print them to see what was chosen.

    Args:
        model: Wrapped or sharded, or neither. Make the groups after `fully_shard`, which replaces the parameters.
        patterns: Options for the parameters whose names match, as in `{"*embed*": {"lr": 0.05}}`. They are added to
            what is chosen. Where two patterns set the same option, the first counts.
        adamw: More options for the parameters that follow AdamW, such as their `lr`.
        by_head: Makes each attention head's queries, keys and values a matrix of their own.
        own_keys: Keys of your own that `patterns` or `adamw` set. Any other key that is no option is refused.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not {type(model).__name__}")
    params, patterns, adamw = dict(model.named_parameters()), patterns or {}, adamw or {}
    check_keys(adamw, "adamw=", own_keys)
    for pattern, options in patterns.items():
        check_keys(options, f"the pattern {pattern!r}", own_keys)
    found, names = _survey(model, by_head)
    matches = {
        name: [each for each in patterns if any(fnmatchcase(alias, each) for alias in (name, *names[param]))]
        for name, param in params.items()
    }
    _check_effective(patterns, matches)
    choices = {}
    for name, matching in matches.items():
        asked = {key: value for pattern in reversed(matching) for key, value in patterns[pattern].items()}
        choice = found[params[name]]
        choices[name] = ", ".join([choice.kind, *matching]), _options(choice, asked, adamw)
        if choice.kind == UNKNOWN_HEADS and "parts" not in asked and not _follows_adamw(asked):
            raise ValueError(
                f"by_head=True can't tell how many heads '{name}' has: give its attention module a `head_dim`, "
                f"or add the pattern {{{name!r}: {{'parts': ...}}}}"
            )
    if by_head and not any(each.kind in (ATTENTION_HEADS, UNKNOWN_HEADS) for each in found.values()):
        raise ValueError("by_head=True found no attention in this model: set 'parts' for its projections by a pattern")
    return MuonGroups(params, choices)


def _survey(model: nn.Module, by_head: bool) -> tuple[dict[Tensor, Choice], dict[Tensor, list[str]]]:
    """Each parameter's choice, and the names that it has, with and without the model's wrappers."""
    layers = layers_of(model)
    heads, found, names = heads_of(layers), dict[Tensor, Choice](), dict[Tensor, list[str]]()
    for layer in layers:
        for name, own_name, param in layer.parameters():
            if nn.parameter.is_lazy(param):
                raise ValueError(f"'{name}' has no shape yet: run the model once first")
            bare = [] if layer.adapter else [".".join([*layer.path, name.removeprefix(f"{layer.name}.")])]
            names.setdefault(param, []).extend([name, *bare])
            choice = choice_for(layer, own_name, param, is_head=layer.path in heads, by_head=by_head)
            if param not in found or (found[param].is_hidden and not choice.is_hidden):
                found[param] = choice  # A tied parameter follows AdamW if any of its uses does.
    return found, names


def _check_effective(patterns: Patterns, matches: Mapping[str, Sequence[str]]) -> None:
    for pattern, options in patterns.items():
        earlier = [each[: each.index(pattern)] for each in matches.values() if pattern in each]
        if not earlier:
            raise ValueError(f"no parameter's name matches {pattern!r}. One is {next(iter(matches), None)!r}")
        if options and all(set(options) <= {key for other in each for key in patterns[other]} for each in earlier):
            raise ValueError(
                f"the pattern {pattern!r} has no effect, because {earlier[0][0]!r} comes first and sets the same "
                "options: put the narrower pattern first"
            )


def _options(choice: Choice, asked: Options, adamw: Mapping[str, Any]) -> Options:
    if asked.keys() & _RULE_KEYS:
        return {**adamw, **asked} if _follows_adamw(asked) else choice.layout | asked
    # A tensor of many axes is left to AdamW only until a pattern says where its matrices are.
    if choice.is_hidden or (choice.kind == "unknown" and (asked.get("flatten") or asked.get("batched"))):
        return choice.layout | asked
    return {**adamw, "algorithm": "adamw", **asked}


def _follows_adamw(options: Options) -> bool:
    return options.get("algorithm") == "adamw" or not options.get("use_muon", True)
