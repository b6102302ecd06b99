"""Warns of an update that can't be what its author meant, judged by what becomes of `param` and of the states.

Most of this follows bounds through the first step, with the default options. So each warning is of a certain result.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from optdsl.check import ranges
from optdsl.check.ranges import ANY, COUNT, Range, exactly
from optdsl.diagnostics import Log
from optdsl.diagnostics.source import Span
from optdsl.ir import (
    Assign,
    Broadcast,
    Const,
    Expr,
    Given,
    IsNew,
    Level,
    Load,
    Op,
    OptionIs,
    OptionValue,
    Program,
    Reduce,
    Select,
    Var,
    Variant,
    assigned,
    needed,
    walk,
)
from optdsl.ir.program import reads_grad, work_of

_ZERO, _POSITIVE, _NEGATIVE = exactly(0), Range(1, 2), Range(-2, -1)
_FIRST, _LATE = exactly(1), exactly(2**30)  # Values of `step`.
# A rule that sets the weights' norm makes some of these larger, and others smaller. The last is only a test of growth.
_WEIGHTS = (2.0**-12, 1.0, 2.0**12)
_PARAM = Load("param", Level.ELEMENT)
# The range of a value, or the statement whose division by zero it comes from.
_Value = Range | Assign


def warn_of_wrong_outcomes(program: Program, update: Span, last_change: Span, log: Log) -> None:
    """`update` is the header of an update that assigns `param`, and `last_change` the last line that does."""
    defaults = _defaults_of(program)
    uses_grad = any(each.value == Load("grad", Level.ELEMENT) for x in program.variants for each in work_of(x))
    if not uses_grad and not any(map(reads_grad, program.methods)):
        log.warn(update, "this update never uses 'grad'", "is 'param' or a state written in its place?")
    for variant in program.variants:
        if "param" not in assigned(variant):
            message = f"this update never changes a parameter of rank {variant.ranks[0]}"
            log.warn(update, message, "add an 'else' for it, or refuse it with a 'require' on param.ndim")
        else:
            _Judge(variant, defaults, update, last_change, log).run()


def broken_requirements(program: Program) -> list[str]:
    """Those that the defaults fail. An option whose default is None may be meant to be given."""
    defaults = _defaults_of(program)
    rules = (each for each in program.requirements if None not in (defaults.get(name) for name in each.fields))
    values = ((each.text, _Bounds(each.holds.body, defaults, {}).of(each.holds.result)) for each in rules)
    return [text for text, value in values if value == _ZERO]


def _defaults_of(program: Program) -> dict[str, object]:
    """Modes are left open, since a method may change them before the first step."""
    options = (option for option in program.options if not option.is_mode)
    return {name: each for option in options for name, each in option.settings(option.default).items()}


class _Judge:
    def __init__(self, variant: Variant, defaults: Mapping[str, object], update: Span, last: Span, log: Log) -> None:
        self._variant, self._defaults, self._update, self._last, self._log = variant, defaults, update, last, log
        self._statements = {each.var: each for each in variant.body}
        self._stores = {each.slot: each.var for each in variant.stores}

    def run(self) -> None:
        for state in self._variant.states:
            self._judge_state(state.name)
        if found := self._fault():
            self._log.warn(*found)

    def _fault(self) -> tuple[Span, str, str] | None:
        param = self._stores["param"]
        if isinstance(origin := self._at_first.of(param), Assign):
            advice = "'step' is 1 there, and each state has its first value"
            return self._own_line(param, origin), "with the defaults, this divides by zero in the first update", advice
        if self._chosen(param).value == _PARAM:
            return self._update, "with the defaults, this update never changes 'param'", "is a line indented too far?"
        if not self._keeps_weights() and not self._sums_gradients:
            return self._last, "the new 'param' is not made from the old one", "to take a step, write 'param -= ...'"
        if self._after(_ZERO, _POSITIVE).low > 0 > self._after(_ZERO, _NEGATIVE).high:
            advice = "to descend, subtract the step; for ascent, every optimizer takes maximize=True"
            return self._last, "this update moves the weights up the gradient", advice
        kept = [ranges.apply("div", self._after(exactly(x), _ZERO), exactly(x)) for x in _WEIGHTS]
        grows, collapses = all(each.low > 1 + 1e-12 for each in kept), all(each.high < 0.1 for each in kept[:-1])
        if grows or (collapses and not self._sums_gradients):
            message = f"with a gradient of zero, this update {'grows' if grows else 'all but erases'} the weights"
            return self._update, message, "weight decay is 'param *= 1 - lr * weight_decay'"
        return None

    def _judge_state(self, name: str) -> None:
        statement = self._chosen(self._stores[name])
        span = statement.span
        if span is None or span.source != self._update.source:
            return
        match statement.value:
            case Op("div", (Var(name=old), divisor)) if old == name and self._is_bias_correction(divisor):
                advice = f"the next step would correct it again: give it a name of its own, such as {name}_hat"
                self._log.warn(span, f"this stores the value that is corrected for bias in state '{name}'", advice)
            case Op("lerp", (Var(name=old), _, OptionValue(name=weight) as option)) if old == name:
                if 0.9 <= (share := self._at_first.range_of(option)).low < 1:
                    message = f"with the default '{weight}', this keeps only {1 - share.low:.2g} of '{name}'"
                    self._log.warn(span, message, f"the weight is that of the new value: write 1 - {weight}")

    def _is_bias_correction(self, divisor: Expr) -> bool:
        """Whether it is a number that is made from `1 - beta ** step`."""
        return divisor.level.is_scalar and not self._corrections.isdisjoint(walk(divisor))

    @cached_property
    def _corrections(self) -> set[Expr]:
        counts, found = self._with_dependents({Given("step")}), set[Expr]()
        for node in (node for each in self._variant.body for node in walk(each.value)):
            match node:
                case Op("sub", (Const(1.0), Op("pow", (_, power)))) if not counts.isdisjoint(walk(power)):
                    found.add(node)
        return self._with_dependents(found)

    def _with_dependents(self, values: set[Expr]) -> set[Expr]:
        """Adds each variable that is made from one of the values."""
        for each in self._variant.body:
            if not values.isdisjoint(walk(each.value)):
                values.add(each.var)
        return values

    @cached_property
    def _sums_gradients(self) -> bool:
        """Whether the weights are made from a sum or a mean of all gradients so far, as in dual averaging."""
        held = {state.name: exactly(1) for state in self._variant.states}
        late = _Bounds(self._variant.body, self._defaults, {**held, "param": _ZERO, "grad": _ZERO, "step": _LATE})
        up, down = (self._first_step(_ZERO, grad, _FIRST) for grad in (_POSITIVE, _NEGATIVE))
        read = needed(self._variant.body, [self._stores["param"]])
        return any(
            late.range_of(new).low > 1 - 1e-6 and ranges.apply("mul", up.range_of(new), down.range_of(new)).high < 0
            for each in read
            if isinstance(each.value, Load) and each.value.slot in held and (new := self._stores.get(each.value.slot))
        )

    def _keeps_weights(self) -> bool:
        """Whether the old weights reach the new ones, or a state or a total, which may pass them on."""
        firsts = (each.first for each in self._variant.states if isinstance(each.first, Var))
        wanted = (*self._stores.values(), *firsts, *(each.var for each in self._variant.terms))
        return any(each.value == _PARAM for each in needed(self._variant.body, wanted))

    def _chosen(self, var: Var) -> Assign:
        """The statement that gives a variable its value, past copies and the conditions that the defaults settle."""
        while True:
            match self._statements[var].value:
                case Var() as copied:
                    var = copied
                case Select(test, Var() as then, Var() as otherwise) if test.level is Level.GROUP:
                    if (truth := self._at_first.range_of(test).truth) is None:
                        return self._statements[var]
                    var = then if truth else otherwise
                case _:
                    return self._statements[var]

    def _own_line(self, param: Var, origin: Assign) -> Span:
        """The first line of the spec's own file that a division by zero reaches."""
        spans = (x.span for x in needed(self._variant.body, [param]) if self._at_first.of(x.var) is origin)
        return next((each for each in spans if each and each.source == self._update.source), self._last)

    @cached_property
    def _at_first(self) -> "_Bounds":
        """What holds in the first step, whatever the weights and the gradient are."""
        return self._first_step(ANY, ANY, _FIRST)

    def _after(self, param: Range, grad: Range) -> Range:
        """The new weights. `step` is left open, since a rule may well treat some steps otherwise."""
        return self._first_step(param, grad, COUNT).range_of(self._stores["param"])

    def _first_step(self, param: Range, grad: Range, step: Range) -> "_Bounds":
        firsts = {state.name: state.first for state in self._variant.states}
        return _Bounds(self._variant.body, self._defaults, {"param": param, "grad": grad, "step": step, **firsts})


class _Bounds:
    """The bounds of each variable in the first step. `slots` has what each holds then, or its first value."""

    def __init__(
        self, body: Sequence[Assign], options: Mapping[str, object], slots: Mapping[str, Range | Expr]
    ) -> None:
        self._options, self._slots = options, slots
        self._values: dict[Expr, _Value] = {}
        self._undefined: _Value = ANY  # What a division by zero gives.
        for statement in body:
            self._undefined = statement
            self._values[statement.var] = self.of(statement.value)

    def range_of(self, expr: Expr) -> Range:
        return value if isinstance(value := self.of(expr), Range) else ANY

    def of(self, expr: Expr) -> _Value:
        match expr:
            case Var():
                return self._values.get(expr, ANY)
            case Op(name, operands):
                return self._operator(name, map(self.of, operands))
            case Const(value):
                return exactly(value)
            case OptionValue(name) if isinstance(setting := self._options.get(name), int | float):
                return exactly(setting)
            case OptionIs(name, choice) if name in self._options:
                return exactly(self._options[name] == choice)
            case Load(slot) | Given("step" as slot):
                return held if isinstance(held := self._slots.get(slot, ANY), Range) else self.of(held)
            case IsNew():
                return exactly(1)
            case Given("machine_eps"):
                return Range(2.0**-52, 2.0**-23)
            case Given("numel" | "shape"):
                return COUNT
            case Broadcast(operand) | Reduce("mean" | "amax" | "amin", operand):
                return self.of(operand)
            case Reduce(name, operand):
                term = self.of(operand) if name == "sum" else self._operator("abs", [self.of(operand)])
                return term if name == "rms" else self._operator("mul", [term, Range(1, COUNT.high)])
            case Select(test, then, otherwise):
                known, first, second = self.of(test), self.of(then), self.of(otherwise)
                if isinstance(known, Range) and known.truth is not None:
                    return first if known.truth else second
                return ranges.either(first, second) if isinstance(first, Range) and isinstance(second, Range) else ANY
        return ANY

    def _operator(self, name: str, values: Iterable[_Value]) -> _Value:
        operands = list(values)
        known = [each for each in operands if isinstance(each, Range)]
        if len(known) < len(operands):  # An infinity stays one in a sum or a product, or turns into NaN.
            spreads = operands if name in ("add", "sub", "mul", "neg", "abs", "sqrt") else operands[: name == "div"]
            return next((each for each in spreads if isinstance(each, Assign)), ANY)
        if name in ("div", "rsqrt") and known[-1].truth is False:
            return self._undefined
        return ranges.apply(name, *known)
