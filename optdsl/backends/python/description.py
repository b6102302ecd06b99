"""Prints `rule.py`: what the host computes from the options, and the rule as the runtime needs to know it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple

from optdsl.backends.flow import indented
from optdsl.backends.names import Namespace, names_read
from optdsl.backends.python.host import HostCode
from optdsl.backends.python.module import RESERVED
from optdsl.backends.render import render
from optdsl.backends.text import literal
from optdsl.backends.unit import Unit
from optdsl.backends.wrap import wrap
from optdsl.common.views import Reshape, View, When
from optdsl.ir import (
    OF_MATRICES,
    Assign,
    Const,
    Expr,
    Formula,
    Given,
    Guard,
    Level,
    Load,
    Option,
    OptionIs,
    OptionValue,
    Program,
    Reduce,
    Requirement,
    Scope,
    State,
    Type,
    Var,
    assigned,
    is_random_matrix,
    needed,
    op,
    reads_grad,
    rows,
    shared_in,
    walk,
    with_loops,
)
from optdsl.passes.copies import COMPUTED, copied_slots
from optdsl.passes.divisors import zero_divisors
from optdsl.passes.family import Family
from optdsl.passes.first_values import tracker_name
from optdsl.passes.idleness import changes_nothing
from optdsl.passes.none_uses import none_misuses
from optdsl.passes.sparsity import first_values, only_named_rows_change
from optdsl.passes.split import MatrixStage
from optdsl.schedule import is_flag
from optdsl.schedule.exchange import phases_by_round, reduced_axes


def group_type(unit: Unit) -> str:
    return f"{unit.whole.name.title().replace('_', '')}Group"


def print_rule(family: Family, units: Sequence[Unit]) -> str:
    return _Description(family).print(units)


def folders_of(family: Family) -> dict[str, Family]:
    """Each measure and each method has a package of its own, inside that of its family."""
    namespace = Namespace(())
    measures = {f"measure_{number}": each for number, each in enumerate(family.measures, 1)}
    return measures | {
        namespace.fresh(f"method_{str(each.program.method).strip('<>')}"): each for each in family.methods
    }


def _call(function: str, *arguments: str, **keywords: object) -> str:
    """A call that leaves out the keywords whose value is None."""
    named = (f"{name}={value}" for name, value in keywords.items() if value is not None)
    return f"{function}({', '.join([*arguments, *named])})"


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def _unless(default: object, value: object) -> str | None:
    return None if literal(value) == literal(default) else literal(value)


def _dict(items: Iterable[tuple[str, str]]) -> str | None:
    entries = [f"{literal(key)}: {value}" for key, value in items]
    return f"{{{', '.join(entries)}}}" if entries else None


def _listed(items: Iterable[str]) -> str | None:
    return _tuple(found) if (found := list(items)) else None


class _Description:
    def __init__(self, family: Family) -> None:
        self._family, self._program = family, family.program
        self._namespace = Namespace({*RESERVED, "model"})
        self._definitions: list[list[str]] = []

    def print(self, units: Sequence[Unit]) -> str:
        program, folders = self._program, folders_of(self._family)
        requirements = list(map(self._requirement, program.requirements))
        reports = [(each.name, self._function(f"report_{each.name}", each.value)) for each in program.reports]
        aliases = [
            _call("model.Alias", literal(each.key), literal(each.option), self._function("has_alias", each.applies))
            for each in program.aliases
        ]
        defaults = [
            _call(
                "model.Default",
                literal(each.option),
                f"lambda options: {literal(each.value)}"
                if isinstance(each.value, str)
                else self._function(f"default_{each.option}", each.value),
                self._function(f"defaults_{each.option}", each.applies),
                words=_unless((), each.words),
            )
            for each in program.defaults
        ]
        rule = _call(
            "model.Rule",
            name=literal(program.name),
            package="str(__package__)",
            c_source='model.read_beside(__file__, "kernels.c")',
            options=_tuple([_option(option) for option in program.options]),
            requirements=_tuple(requirements),
            variants=_tuple([self._variant(unit) for unit in units]),
            views=self._views(program.views) if program.views else None,
            fixed=_unless((), _fixed(program)),
            aliases=_tuple(aliases) if aliases else None,
            defaults=_listed(defaults),
            formerly=_listed(str(_dict((name, literal(x)) for name, x in each)) for each in program.formerly),
            calls_key=program.calls_key and literal(program.calls_key),
            peer=program.peer and literal(program.peer.name),
            pinned=_dict((each.name, literal(each.default)) for each in program.options if each.pinned),
            reports=_dict(reports),
            checks=_listed(map(self._requirement, program.checks)),
            **self._sharing(),
            measures=_listed(folder for folder, each in folders.items() if each.totals),
            methods=_dict((str(each.program.method), name) for name, each in folders.items() if not each.totals),
            opening=_unless((), program.opening),
            probe=_unless((), program.probe),
            strides=_unless((), program.strides),
            reads_grad=_unless(True, reads_grad(self._family.checked)),
            layers=_listed(_call("model.Layer", *map(literal, astuple(each))) for each in program.layers),
            prefers_exact_weights=_unless(False, program.prefers_exact_weights),
        )
        code = "\n\n\n".join("\n".join(wrap(lines)) for lines in [*self._definitions, [f"RULE = {rule}"]])
        return render("package/rule.py", name=program.name, code=code, uses=names_read([code]), folders=sorted(folders))

    def _requirement(self, requirement: Requirement) -> str:
        return _call(
            "model.Requirement",
            self._function("meets_requirement", requirement.holds),
            literal(requirement.text),
            literal(requirement.fields),
            on_rank=_unless(False, requirement.on_rank),
            binds_groups=_unless(True, requirement.binds_groups),
            advice=_unless("", requirement.advice),
            before_views=_unless(False, requirement.before_views and requirement.on_rank),
        )

    def _sharing(self) -> dict[str, str | None]:
        family, program = self._family, self._program
        scopes, host = {state.name: state.scope for state in program.shared}, family.host
        results = {name: var for name, var in family.results.items() if name in scopes}
        common = needed(host, (var for name, var in results.items() if scopes[name] is Scope.OPTIMIZER))
        firsts = [state.first for state in program.shared if state.scope is Scope.OPTIMIZER and state.name in results]
        equal = _fields_in([*common, *(each for first in firsts for each in first.body)], [x.result for x in firsts])
        of_groups = {total.name for total in program.totals if total.scope is Scope.GROUP}
        read = family.reads
        states = [
            _call(
                "model.SharedState",
                *(literal(each.name), literal(str(each.scope)), self._function(f"first_{each.name}", each.first)),
                is_read=_unless(True, each.name in read),
                needs_gradients=_unless(
                    False, each.name in results and bool(shared_in(host, [results[each.name]]) & of_groups)
                ),
            )
            for each in program.shared
        ]
        totals = (_call("model.Total", *map(literal, (x.name, x.operator, str(x.scope)))) for x in family.totals)
        return {
            "shared": _listed(states),
            "totals": _listed(totals),
            "given": self._values("given", family.given),
            "given_names": _unless((), tuple(family.given)),
            "results": self._values("results", results),
            "modes": self._values("modes", {name: var for name, var in family.results.items() if name not in scopes}),
            "equal": _unless((), equal),
            "partitions": self._function("takes_partitions", program.partitions) if program.partitions else None,
            "precise_if": _dict((name, self._function(f"{name}_is_precise", x)) for name, x in program.precise_if),
        }

    def _values(self, name: str, values: Mapping[str, Var]) -> str | None:
        if not values:
            return None
        code, name = HostCode(self._program, needed(self._family.host, values.values())), f"_{name}"
        numbers = {
            key: op("real", var) if var.type is Type.BOOL and name == "_given" else var for key, var in values.items()
        }
        body = [*code.lines, f"return {_dict((key, code.spell(each)) for key, each in numbers.items())}"]
        self._definitions.append([f"def {name}(options: model.Options) -> dict[str, Any]:", *indented(body)])
        return name

    def _function(self, name: str, formula: Formula) -> str:
        code = HostCode(self._program, formula.body)
        if not code.lines:
            return f"lambda options: {code.spell(formula.result)}"
        name = "_" + self._namespace.fresh(name)
        body = indented([*code.lines, f"return {code.spell(formula.result)}"])
        self._definitions.append([f"def {name}(options: model.Options) -> Any:", *body])
        return name

    def _group_values(self, unit: Unit) -> str:
        values, kind, name = unit.group_values, group_type(unit), f"{unit.name}_group"
        fields = [f"{field}: {'bool' if is_flag(var) else 'float'}" for var, field in values.items()]
        doc = '"""What depends on the options alone. Under capture or autograd, these may be 0-d tensors."""'
        self._definitions.append([f"class {kind}(NamedTuple):", *indented([doc, "", *fields])])
        code = HostCode(self._program, needed(unit.whole.body, values))
        result = f"return {_call(kind, *map(code.spell, values))}"
        self._definitions.append([f"def {name}(options: model.Options) -> {kind}:", *indented([*code.lines, result])])
        return name

    def _variant(self, unit: Unit) -> str:
        optional = {field.name for field in self._program.fields if field.optional}
        misuses = [
            (name, self._function(f"{unit.name}_needs_{name}", formula))
            for name, formula in none_misuses(unit.checked, optional).items()
        ]
        divisors = [
            _call(
                "model.Divisor", literal(names), self._function("divides_by_zero", test), literal(_fields_in(test.body))
            )
            for names, test in zero_divisors(unit.checked).items()
        ]
        reads_step = any(Given("step") in walk(each.value) for each in with_loops(unit.checked.body))
        program = self._program
        spares = only_named_rows_change(program, unit.checked) if program.accepts_sparse else None
        beyond = dict.fromkeys(_flags(unit, guard) for guard in unit.looks_beyond)
        idle = [
            changes_nothing(unit.checked, each) for each in (False, True) if program.method and not self._family.totals
        ]
        roots = [*(statement.value for statement in unit.checked.body), *([spares.result] if spares else [])]
        reads_ndim = any(Given("ndim") in walk(each) for each in roots)
        return _call(
            "model.Variant",
            name=literal(unit.name),
            ranks=literal(unit.variant.ranks),
            and_above=unit.variant.and_above,
            states=_tuple([_state(self._program, unit, state) for state in unit.whole.states]),
            group_values=self._group_values(unit),
            flags=literal(tuple(unit.group_values[flag] for flag in unit.flags)),
            number_count=len(unit.numbers),
            last=_part(unit),
            none_misuses=_dict(misuses),
            divisors=_listed(divisors),
            reads_step=_unless(False, reads_step),
            sparse=spares and self._sparse(unit, spares),
            looks_beyond=None if () in beyond else literal(tuple(beyond)),
            changes_nothing=_listed(self._function(f"{unit.name}_changes_nothing", each) for each in idle),
            reads_ndim=_unless(False, reads_ndim),
            reads_shape=_unless(False, unit.reads_shape or any(part.frame == "views" for part in unit.parts)),
            stage=_stage(unit.stage, unit.before) if unit.stage and unit.before else None,
            copies=_unless((), _copies(unit)) if program.method else None,
            viewed=unit.viewed and self._variant(unit.viewed),
            notices=_dict((each.text, self._function("warns", each.applies)) for each in unit.checked.notices),
        )

    def _sparse(self, unit: Unit, spares: Formula) -> str:
        firsts = first_values(unit.checked) if self._program.advances else {}
        return _call(
            "model.Sparse",
            spares_rows=self._function(f"{unit.name}_spares_rows", spares),
            is_lazy=_unless(False, self._program.is_lazy),
            takes_whole_rows=_unless(False, rows.takes_whole_rows(unit.checked)),
            firsts=_dict((name, self._function(f"first_{name}", x) if x else "None") for name, x in firsts.items()),
        )

    def _views(self, views: Sequence[View[Formula]]) -> str:
        def spelled(view: View[Formula]) -> str:
            if isinstance(view, When):
                return _call(
                    "views.When", self._function("", view.test), *map(self._views, (view.then, view.otherwise))
                )
            if isinstance(view, Reshape):
                sizes = [self._function("", size) if size else "None" for size in view.sizes]
                return _call("views.Reshape", _tuple(sizes), literal(view.text))
            return "views.Transpose()"

        return _tuple(list(map(spelled, views)))


def _copies(unit: Unit) -> tuple[str, ...]:
    return tuple(sorted(copied_slots(unit.checked)["param"] - assigned(unit.checked) - {"param", "grad", COMPUTED}))


def _fixed(program: Program) -> tuple[str, ...]:
    def roots(views: Iterable[View[Formula]]) -> Iterator[Expr]:
        for view in views:
            if isinstance(view, When):
                yield from (view.test.result, *roots(view.then + view.otherwise))
            elif isinstance(view, Reshape):
                yield from (size.result for size in view.sizes if size)

    sides = (side for variant in program.variants for state in variant.states for side in state.sides or ())
    return _fields_in((), [*roots(program.views), *sides])


def _stage(stage: MatrixStage, before: Unit) -> str:
    nodes = [node for statement in with_loops(stage.body) for node in walk(statement.value)]
    passages = ({each.name: _flags(before, each.guard) for each in side} for side in (stage.inputs, stage.outputs))
    inputs, outputs = (_dict((name, literal(guard)) for name, guard in each.items()) or "{}" for each in passages)
    trackers = (node.slot for node in nodes if isinstance(node, Load) and node.level is Level.TENSOR)
    return _call(
        "model.MatrixStage",
        before=_part(before),
        inputs=inputs,
        outputs=outputs,
        writes=_unless((), tuple(each.slot for each in stage.stores if each.slot not in before.slots)),
        scalars=_unless((), (*["step"] * (Given("step") in nodes), *trackers)),
        guard=_guard(before, stage),
        flags=_unless((), tuple(map(before.group_values.__getitem__, stage.flags))),
        reads_host=_unless(False, stage.reads_host),
        is_relay=_unless(False, stage.is_relay),
        spans_batch=_unless(False, any(is_random_matrix(x) or (isinstance(x, Reduce) and not x.axis) for x in nodes)),
    )


def _part(unit: Unit) -> str:
    return _call(
        "model.Part",
        literal(unit.name),
        writes=literal(tuple(unit.writes)),
        advances=_unless(True, unit.advances),
        has_axes=_unless(False, unit.has_axes),
        frame=_unless(None, unit.frame),
        keeps_columns=_unless(False, unit.frame == "views" and Level.COLUMN in unit.slots.values()),
        shape_axes=_unless((), tuple(unit.shape_axes)),
        rounds=None if unit.is_elementwise else _rounds(unit),
    )


def _guard(unit: Unit, state: State | MatrixStage) -> str | None:
    return _unless((), _flags(unit, state.guard))


def _flags(unit: Unit, guard: Guard) -> tuple[tuple[str, bool], ...]:
    return tuple((unit.group_values[test.var], test.holds) for test in guard)


def _rounds(unit: Unit) -> str:
    names, rounds = unit.kept_names, []
    for each, phases in zip(unit.rounds, phases_by_round(unit.schedule), strict=True):
        reductions = [
            _call(
                "model.Reduction",
                *map(
                    literal,
                    (names[reduction.var], reduction.operator, str(reduction.var.level), reduced_axes(reduction)),
                ),
                guard=_unless((), _flags(unit, reduction.guard)),
            )
            for reduction in each.reductions
        ]
        listed = _tuple(reductions) if reductions else None
        rounds.append(_call("model.Round", loops=len(each.loops), reductions=listed, phases=phases or None))
    return _tuple(rounds)


def _option(option: Option) -> str:
    fields = [
        _call(
            "model.Field",
            literal(field.name),
            literal(field.kind),
            optional=_unless(False, field.optional),
            choices=_unless((), field.choices),
            columns=_unless((), field.columns),
        )
        for field in option.fields
    ]
    arguments = literal(option.name), _tuple(fields), literal(option.default)
    return _call(
        "model.Option",
        *arguments,
        is_tuple=_unless(False, option.is_tuple),
        is_mode=_unless(False, option.is_mode),
        presets=option.preset and literal(option.preset.choices),
    )


def _fields_in(body: Sequence[Assign], more: Sequence[Expr] = ()) -> tuple[str, ...]:
    nodes = (node for root in (*(statement.value for statement in body), *more) for node in walk(root))
    return tuple(dict.fromkeys(node.name for node in nodes if isinstance(node, OptionValue | OptionIs)))


def _state(program: Program, unit: Unit, state: State) -> str:
    sides = state.sides and _tuple(list(map(HostCode(program, ()).spell, state.sides)))
    fields = _fields_in(needed(unit.whole.body, (test.var for test in state.guard)))
    tracked = (other.name for other in unit.checked.states if tracker_name(other.name) == state.name)
    return _call(
        "model.State",
        literal(state.name),
        literal(str(state.level)),
        fill=_unless(0.0, state.first.value if isinstance(state.first, Const) else 0.0),
        starts_late=_unless(False, isinstance(state.first, Var)),
        first=_unless(None, unit.group_values.get(state.first) if isinstance(state.first, Var) else None),
        is_read=_unless(True, state.name in unit.loaded or state.is_owned),
        asked_if_new=_unless(False, state.asked_if_new),
        holds_squares=_unless(False, state.level is Level.ELEMENT and state.holds_squares),
        squeezed=_unless(False, state.squeezed),
        **{f"is_{word}": True for word in sorted(state.words)},
        follows_mode=_unless(False, state.follows_mode),
        is_term=_unless(False, state.is_term),
        source=state.source and literal((state.source.kind, state.source.number)),
        is_owned=_unless(False, state.is_owned),
        follows_views=_unless(False, bool(program.views) and state.level in OF_MATRICES and not state.is_owned),
        sides=sides and f"lambda options: {sides}",
        guard=_guard(unit, state),
        guard_fields=_unless((), fields),
        tracks=_unless(None, next(tracked, None)),
    )
