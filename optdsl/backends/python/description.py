"""Prints `rule.py`: what the host computes from the options, and the rule as the runtime needs to know it."""

from collections.abc import Sequence

from optdsl.backends.flow import indented
from optdsl.backends.names import Namespace, names_read
from optdsl.backends.python.host import HostCode
from optdsl.backends.python.module import RESERVED, routine_names
from optdsl.backends.render import render
from optdsl.backends.text import literal
from optdsl.backends.unit import Unit
from optdsl.backends.wrap import wrap
from optdsl.ir import (
    Assign,
    Const,
    Formula,
    Given,
    Level,
    Option,
    OptionIs,
    OptionValue,
    Program,
    State,
    Var,
    needed,
    static_part,
    walk,
)
from optdsl.passes.divisors import zero_divisors
from optdsl.passes.first_values import tracker_name
from optdsl.passes.none_uses import none_misuses
from optdsl.passes.sparsity import only_named_rows_change
from optdsl.passes.split import RoutineCall
from optdsl.schedule import is_flag
from optdsl.schedule.exchange import phases_by_round, reduced_axes


def group_type(unit: Unit) -> str:
    return f"{unit.whole.name.title().replace('_', '')}Group"


def print_rule(program: Program, units: Sequence[Unit]) -> str:
    return _Description(program).print(units)


def _call(function: str, *arguments: str, **keywords: object) -> str:
    """A call that leaves out the keywords whose value is None."""
    named = (f"{name}={value}" for name, value in keywords.items() if value is not None)
    return f"{function}({', '.join([*arguments, *named])})"


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def _unless(default: object, value: object) -> str | None:
    return None if literal(value) == literal(default) else literal(value)


class _Description:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._namespace = Namespace({*RESERVED, "model"})
        self._definitions: list[list[str]] = []

    def print(self, units: Sequence[Unit]) -> str:
        program = self._program
        requirements = [
            _call(
                "model.Requirement",
                self._function("meets_requirement", each.holds),
                literal(each.text),
                literal(each.fields),
                on_rank=_unless(False, each.on_rank),
                binds_groups=_unless(True, each.binds_groups),
            )
            for each in program.requirements
        ]
        reports = [
            f"{literal(each.name)}: {self._function(f'report_{each.name}', each.value)}" for each in program.reports
        ]
        aliases = [
            _call("model.Alias", literal(each.key), literal(each.option), self._function("has_alias", each.applies))
            for each in program.aliases
        ]
        pinned = [f"{literal(each.name)}: {literal(each.default)}" for each in program.options if each.pinned]
        rule = _call(
            "model.Rule",
            name=literal(program.name),
            package="str(__package__)",
            c_source='model.read_beside(__file__, "kernels.c")',
            options=_tuple([_option(option) for option in program.options]),
            requirements=_tuple(requirements),
            variants=_tuple([self._variant(unit) for unit in units]),
            aliases=_tuple(aliases) if aliases else None,
            peer=program.peer and literal(program.peer.name),
            pinned=f"{{{', '.join(pinned)}}}" if pinned else None,
            reports=f"{{{', '.join(reports)}}}" if reports else None,
        )
        code = "\n\n\n".join("\n".join(wrap(lines)) for lines in [*self._definitions, [f"RULE = {rule}"]])
        return render("package/rule.py", name=program.name, code=code, uses=names_read([code]))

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
            f"{literal(name)}: {self._function(f'{unit.name}_needs_{name}', formula)}"
            for name, formula in none_misuses(unit.checked, optional).items()
        ]
        divisors = [
            _call(
                "model.Divisor", literal(names), self._function("divides_by_zero", test), literal(_fields_in(test.body))
            )
            for names, test in zero_divisors(unit.checked).items()
        ]
        reads_step = any(Given("step") in walk(each.value) for each in unit.checked.body if not static_part(each.guard))
        sparse = self._program.accepts_sparse
        reads_ndim = any(Given("ndim") in walk(statement.value) for statement in unit.checked.body)
        return _call(
            "model.Variant",
            name=literal(unit.name),
            ranks=literal(unit.variant.ranks),
            and_above=unit.variant.and_above,
            states=_tuple([_state(unit, state) for state in unit.whole.states]),
            group_values=self._group_values(unit),
            flags=literal(tuple(unit.group_values[flag] for flag in unit.flags)),
            number_count=len(unit.numbers),
            last=_part(unit),
            none_misuses=f"{{{', '.join(misuses)}}}" if misuses else None,
            divisors=_tuple(divisors) if divisors else None,
            reads_step=_unless(False, reads_step),
            only_named_rows_change=(
                self._function(f"{unit.name}_spares_rows", only_named_rows_change(unit.checked)) if sparse else None
            ),
            is_elementwise=_unless(False, unit.is_elementwise),
            reads_ndim=_unless(False, reads_ndim),
            calls=_tuple([self._routine_call(*each) for each in unit.calls]) if unit.calls else None,
        )

    def _routine_call(self, call: RoutineCall, before: Unit) -> str:
        return _call(
            "model.RoutineCall",
            before=_part(before),
            slot=literal(call.scratch.name),
            routine=literal(routine_names(self._program)[call.call.routine]),
            arguments=literal(tuple(before.group_values[var] for var in call.call.operands[1:])),
            guard=_guard(before, call.scratch),
        )


def _part(unit: Unit) -> str:
    return _call(
        "model.Part",
        literal(unit.name),
        is_last=_unless(True, unit.is_last),
        has_axes=_unless(False, unit.has_axes),
        shape_axes=_unless((), tuple(unit.shape_axes)),
        rounds=None if unit.is_elementwise else _rounds(unit),
    )


def _guard(unit: Unit, state: State) -> str | None:
    return _unless((), tuple((unit.group_values[test.var], test.holds) for test in state.guard))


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
                guard=_unless((), tuple((unit.group_values[test.var], test.holds) for test in reduction.guard)),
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
        )
        for field in option.fields
    ]
    arguments = literal(option.name), _tuple(fields), literal(option.default)
    return _call("model.Option", *arguments, is_tuple=_unless(False, option.is_tuple))


def _fields_in(body: Sequence[Assign]) -> tuple[str, ...]:
    nodes = (node for statement in body for node in walk(statement.value))
    return tuple(dict.fromkeys(node.name for node in nodes if isinstance(node, OptionValue | OptionIs)))


def _state(unit: Unit, state: State) -> str:
    fields = _fields_in(needed(unit.whole.body, (test.var for test in state.guard)))
    tracked = (other.name for other in unit.checked.states if tracker_name(other.name) == state.name)
    return _call(
        "model.State",
        literal(state.name),
        literal(str(state.level)),
        fill=_unless(0.0, state.first.value if isinstance(state.first, Const) else 0.0),
        starts_late=_unless(False, isinstance(state.first, Var)),
        first=_unless(None, unit.group_values.get(state.first) if isinstance(state.first, Var) else None),
        is_read=_unless(True, state.name in unit.loaded),
        asked_if_new=_unless(False, state.name in unit.asked_if_new),
        holds_squares=_unless(False, state.level is Level.ELEMENT and state.name in unit.holding_squares),
        squeezed=_unless(False, state.squeezed),
        guard=_guard(unit, state),
        guard_fields=_unless((), fields),
        tracks=_unless(None, next(tracked, None)),
    )
