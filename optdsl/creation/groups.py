"""Makes the parameter groups that a rule needs, from a model or from what a framework has made of one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from optdsl.creation.decay import decays_of, exempt_in, is_exempt, refuse_flat_parameters
from optdsl.creation.layouts import ADAMW_LR, blocks_of_adapters, matrix_layouts
from optdsl.creation.targets import targets_in
from optdsl.creation.transformers_names import TARGETS, Row
from optdsl.runtime.model.grouping import grouped
from optdsl.runtime.model.rule import Rule

Options = dict[str, Any]
Named = list[tuple[str | None, Tensor]]


def groups_for(
    source: nn.Module | Iterable[Any], model: nn.Module | None, rule: Rule, row: Row | None, options: Options
) -> list[Options]:
    """The groups for `source`. Each holds only the options in which it differs from the constructor's."""
    items = list[Any](source.named_parameters() if isinstance(source, nn.Module) else source)
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()} if model is not None else {}
    undecayed = dict.fromkeys(decays_of(rule, options), 0.0)
    if items and all(isinstance(each, Mapping) for each in items):
        given = [(_own_options(each, rule), _members_of(each, names)) for each in items]
        given = _with_all_decays(given, undecayed)
    else:
        named = _named(items, names)
        refuse_flat_parameters((name or "" for name, _ in named), rule, options)
        given = _by_decay(named, model, undecayed)
    needs = _needs([each for _, named in given for each in named], model, rule, row, options)
    groups = [group for own, named in given for group in _split(own, named, needs)]
    if any(None in group["param_names"] for group in groups):  # torch takes names for all parameters, or for none.
        for group in groups:
            del group["param_names"]
    return groups


def embeddings_in(groups: Iterable[Options], model: nn.Module | None) -> tuple[str, ...]:
    """The names that these groups have for the tables of the model's `nn.Embedding` layers."""
    layers = (each for each in (model.modules() if model is not None else ()) if isinstance(each, nn.Embedding))
    tables = {param for layer in layers for param in layer.parameters(recurse=False)}
    named = (pair for group in groups for pair in zip(group.get("param_names", ()), group["params"], strict=False))
    return tuple(name for name, param in named if param in tables)


def _named(params: Iterable[Any], names: Mapping[Tensor, str]) -> Named:
    """Each parameter once, under its first name."""
    found: dict[Tensor, str | None] = {}
    for each in params:
        name, param = each if isinstance(each, tuple) else (names.get(each), each)
        found.setdefault(param, name)
    return [(name, param) for param, name in found.items()]


def _members_of(group: Mapping[str, Any], names: Mapping[Tensor, str]) -> Named:
    params = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
    return _named(zip(group["param_names"], params, strict=True) if "param_names" in group else params, names)


def _own_options(group: Mapping[str, Any], rule: Rule) -> Options:
    own = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    if own.get("weight_decay") and "weight_decay" not in {*rule.own_keys, *(each.key for each in rule.aliases)}:
        raise ValueError(f"{rule.name} has no weight_decay, so a group can't have {own['weight_decay']!r}: set it to 0")
    return own


def _with_all_decays(given: list[tuple[Options, Named]], undecayed: Options) -> list[tuple[Options, Named]]:
    """Spares a group the rule's other decays too, if its `weight_decay=0` marks it as the one for biases and norms."""
    others_decay = any(own.get("weight_decay") for own, _ in given)

    def is_spared(own: Options, named: Named) -> bool:
        return own.get("weight_decay") == 0 and (others_decay or all(is_exempt(name or "", x) for name, x in named))

    return [(undecayed | own if is_spared(own, named) else own, named) for own, named in given]


def _by_decay(named: Named, model: nn.Module | None, undecayed: Options) -> list[tuple[Options, Named]]:
    """The parameters that train: those that decay, and then those that don't."""
    if not (named := [(name, param) for name, param in named if param.requires_grad]):
        raise ValueError("no parameter has requires_grad=True, so there is nothing to optimize")
    if not undecayed:
        return [({}, named)]
    exempt = {x for name, x in named if is_exempt(name or "", x)} if model is None else exempt_in(model)
    parts = grouped((param in exempt, (name, param)) for name, param in named)
    return [(undecayed if is_spared else {}, parts[is_spared]) for is_spared in sorted(parts)]


def _needs(
    named: Named, model: nn.Module | None, rule: Rule, row: Row | None, options: Options
) -> dict[Tensor, Options]:
    """The options that some parameters need beside their group's."""
    if row is None:
        return matrix_layouts(named, model, rule, options.get(ADAMW_LR)) | blocks_of_adapters(model, rule, options)
    if not row.projected:
        return {}
    projected = {name: options[name] for name in row.projected}
    return dict.fromkeys(targets_in(model, options.get(TARGETS)), projected)


def _split(own: Options, named: Named, needs: Mapping[Tensor, Options]) -> Iterator[Options]:
    """A group for each set of needs, after one for those that have none. An empty group stays, for checkpoints."""
    in_order = sorted(named, key=lambda each: bool(needs.get(each[1])))
    parts = grouped((repr(needs.get(param, {})), (name, param)) for name, param in in_order)
    for members in parts.values() or [[]]:
        need = needs.get(members[0][1], {}) if members else {}
        yield {"params": [x for _, x in members], "param_names": [name for name, _ in members], **need, **own}
