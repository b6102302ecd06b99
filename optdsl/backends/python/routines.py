"""Prints `routines.py`: each variant's matrix stage as one function of torch, which serves every back end."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from optdsl.backends import flow
from optdsl.backends.names import Namespace, names_read
from optdsl.backends.python.function import Function
from optdsl.backends.python.host import HostCode, may_be_tensors
from optdsl.backends.python.infix import ATOM, COMPARISON, CONDITIONAL, Infix, Spelling
from optdsl.backends.python.module import RESERVED
from optdsl.backends.render import render
from optdsl.backends.text import literal, python_comment
from optdsl.backends.unit import Unit
from optdsl.backends.wrap import wrap
from optdsl.ir import (
    DECOMPOSITIONS,
    REDUCTIONS,
    Assign,
    Broadcast,
    Const,
    Expr,
    Given,
    Guard,
    Level,
    Load,
    Loop,
    Matrix,
    Op,
    Program,
    Reduce,
    Select,
    Store,
    Type,
    Var,
    children,
    map_children,
    rewrite,
    with_loops,
)
from optdsl.passes.split import MatrixStage
from optdsl.schedule import Statement

_HOMES = {"expand": "stack", "eye": "stack", **dict.fromkeys((*DECOMPOSITIONS, "order"), "decompositions")}
_METHODS = {"transpose": "mT", "bfloat16": "bfloat16()", "float16": "half()"}


def print_routines(program: Program, units: Sequence[Unit]) -> str:
    forms = ((unit, is_general) for unit in units for is_general in (False, True))
    functions = [
        _Printer(program, unit.stage, is_general).print(unit.name + "_general" * is_general)
        for unit, is_general in forms
        if unit.stage and (unit.stage.flags or not is_general)
    ]
    uses = names_read(line for function in functions for line in function.body)
    modules = sorted(uses & {"decompositions", "matrices", "ops"})
    return render("torch/routines.py", name=program.name, functions=functions, uses=uses, modules=modules)


def _states_used_up(statements: Sequence[Statement]) -> dict[Var, str]:
    """Each sum of a state and a Gram matrix that is the only use of the state's old value, with that state."""
    assigns = [each for each in statements if isinstance(each, Assign)]
    states = {each.var: each.value.slot for each in assigns if isinstance(each.value, Load)}
    found = {}
    for each in assigns:
        match each.value:
            case Matrix("add_product", (_, Var(level=Level.SHAPED) as old, _, left, right)) if old in states:
                is_gram = Matrix("transpose", (left,)) == right or Matrix("transpose", (right,)) == left
                others = (x for x in statements if x is not each and old in x.reads)
                if is_gram and each.reads.count(old) == 1 and all(flow.exclusive(each.guard, x.guard) for x in others):
                    found[each.var] = states[old]
    return found


def _last(carried: Var) -> Var:
    """Stands for what a variable that a loop carries holds at the end of a round. No other has a negative version."""
    return replace(carried, version=-1 - carried.version)


class _Printer:
    """What the update has too is spelled as it is there, with a placeholder for each other part."""

    def __init__(self, program: Program, stage: MatrixStage, is_general: bool) -> None:
        """The general form selects on every condition that could be a tensor."""
        self._tensors = may_be_tensors(program, list(with_loops(stage.body))) if is_general else set()
        self._stage, self._namespace = (
            stage,
            Namespace({*RESERVED, "decompositions", "int", "matrices", "range", "stack"}),
        )
        self._host = HostCode(program, [each for each in stage.body if each.var.level is Level.GROUP], self._namespace)
        self._names: dict[Var, str] = {}
        self._loops: dict[Expr, Loop] = {}
        self._carried: dict[Var, Var] = {}
        self._parts: dict[Expr, Spelling] = {}
        self._numbers: set[Expr] = set(stage.readable)
        self._used_up: dict[Var, str] = {}
        # The coarsest level that a neuron's value fills. A view may cut across neurons.
        self._beside_neurons = Level.ELEMENT if program.views else Level.MATRIX
        self._infix = Infix(self._parts.__getitem__, self._is_number)

    def print(self, name: str) -> Function:
        work = [each for each in self._stage.body if each.var.level is not Level.GROUP]
        statements: list[Statement] = [*work, *self._stage.stores]
        self._names = flow.name_variables(
            list(self._one_round(statements, ())), self._namespace, given=self._host.names, carried=self._carried
        )
        body = [*self._host.lines, *self._block(statements)]
        return Function([f"def update_{name}(options: Options, stack: Operands) -> None:"], "", wrap(body, indent=4))

    def _is_number(self, expr: Expr) -> bool:
        if isinstance(expr, Var):
            return (expr.level is Level.GROUP or expr in self._numbers) and expr not in self._tensors
        return (
            expr.level.is_scalar and isinstance(expr, Const | Op | Select) and all(map(self._is_number, children(expr)))
        )

    def _one_round(self, statements: Sequence[Statement], around: Guard) -> Iterator[Statement]:
        """The statements as naming sees them, with one round of each loop in the loop's place."""
        for statement in flow.branch(statements, self._is_number):
            guard = (*around, *statement.guard)
            if not isinstance(statement, Assign):
                yield statement
            elif not isinstance(loop := statement.value, Loop):
                yield Assign(statement.var, rewrite(loop, self._with_result), guard)
            else:
                self._loops[statement.var] = loop
                self._carried |= {_last(each.var): each.var for each in loop.carried}
                yield from (Assign(each.var, each.first, guard) for each in loop.carried)
                yield from (Store("", var, guard) for var in (loop.start, loop.stop))
                yield Assign(loop.counter, Load("", loop.counter.level), guard)
                # A loop with no rounds ends with its first values, so they are needed even if no round reads them.
                yield from (Store("", each.var, guard) for each in loop.carried)
                yield from self._one_round(loop.body, guard)
                yield from (Assign(_last(each.var), each.next, guard) for each in loop.carried)
                # What the next round reads must outlast this one.
                reads = {var for each in loop.body for var in each.reads} | {each.next for each in loop.carried}
                needed = [*reads.intersection(loop.operands), *(_last(each.var) for each in loop.carried)]
                yield from (Store("", var, guard) for var in needed)

    def _with_result(self, node: Expr) -> Expr:
        match node:
            case Matrix("item", (Var() as results,), int(number)) if results in self._loops:
                return _last(self._loops[results].carried[number].var)
        return node

    def _block(self, statements: Sequence[Statement], kept: Sequence[Var] = ()) -> Iterator[str]:
        """`kept` are read after the block."""
        statements = flow.branch(statements, self._is_number)
        self._used_up |= _states_used_up(statements)
        inline = flow.inline_tests([*statements, *(Store("", var) for var in kept)])
        tests = {var: self._spell(value, COMPARISON) for var, value in inline.items()}
        blocks = flow.nest([each for each in statements if not (isinstance(each, Assign) and each.var in tests)])
        return flow.python_lines(blocks, (self._names | tests).__getitem__, self._lines)

    def _lines(self, statement: Statement) -> list[str]:
        if isinstance(statement, Store):
            return [f"stack.store({literal(statement.slot)}, {self._names[statement.var]})"]
        assert isinstance(statement, Assign)
        var, value, comment = statement.var, statement.value, python_comment(statement.comment)
        if isinstance(value, Loop):
            return [*comment, *self._loop(value)]
        if isinstance(value, Matrix) and var in self._used_up:
            beta, _, alpha, left, right = (self._infix(self._operand(each)) for each in value.operands)
            call = f"stack.add_gram({literal(self._used_up[var])}, {left}, {right}, {beta}, {alpha})"
            return [*comment, f"{self._names[var]} = {call}"]
        if value.level is not var.level and var.level is not Level.SHAPED:
            value = Broadcast(value, var.level)
        name, text = self._names[var], self._spell(rewrite(value, self._with_neurons_spread))
        return [] if text == name else [*comment, f"{name} = {text}"]

    def _with_neurons_spread(self, node: Expr) -> Expr:
        """Neurons lie along another axis than the stack's other values, so they don't broadcast by themselves."""

        def spread(child: Expr) -> Expr:
            is_neuron = child.level is Level.NEURON
            return Matrix("of_neurons", (child,), level=self._beside_neurons, type=child.type) if is_neuron else child

        return node if Level.NEURON.covers(node.level) else map_children(node, spread)

    def _loop(self, loop: Loop) -> Iterator[str]:
        if not loop.carried:
            return
        nexts = [each.next for each in loop.carried]
        is_read = loop.counter in nexts or any(loop.counter in each.reads for each in loop.body)
        counter = self._names[loop.counter] if is_read else "_"
        body = [*self._block(loop.body, nexts), *self._copies((each.var, each.next) for each in loop.carried)]
        yield from self._copies((each.var, each.first) for each in loop.carried)
        if body:
            yield f"for {counter} in range(int({self._names[loop.start]}), int({self._names[loop.stop]})):"
            yield from flow.indented(body)

    def _copies(self, pairs: Iterable[tuple[Var, Var]]) -> list[str]:
        """Assigns each pair's second variable to its first, all at once."""
        moves = {self._names[to]: self._names[source] for to, source in pairs if self._names[to] != self._names[source]}
        return [f"{', '.join(moves)} = {', '.join(moves.values())}"] if moves else []

    def _spell(self, expr: Expr, at_least: int = CONDITIONAL) -> str:
        return self._infix(self._prepared(expr), at_least)

    def _part(self, text: str, like: Expr) -> Expr:
        part = Var("part", len(self._parts), Level.GROUP if self._is_number(like) else Level.SHAPED, like.type)
        self._parts[part] = text, ATOM
        return part

    def _operand(self, expr: Expr) -> Expr:
        """Beside an array, a scalar that is a tensor must not widen it to float64."""
        if expr.level is Level.TENSOR and expr.type is Type.REAL and not self._is_number(expr):
            return self._part(f"stack.operand({self._spell(expr)})", expr)
        return self._prepared(expr)

    def _prepared(self, expr: Expr) -> Expr:
        match expr:
            case Const():
                return expr
            case Op() | Select() if expr.level.is_scalar:
                return map_children(expr, self._prepared)
            case Op() | Select():
                node = map_children(expr, self._operand)
                arrays = [each for each in children(expr) if each.type is Type.REAL and not each.level.is_scalar]
                if isinstance(expr, Select) and expr.level is not Level.SHAPED:
                    return self._part(f'stack.spread({self._infix(node)}, "{expr.level}")', expr)
                is_of_truths = expr.type is Type.REAL and not arrays
                return self._part(f"stack.operand({self._infix(node)})", expr) if is_of_truths else node
        return self._part(self._text(expr), expr)

    def _text(self, expr: Expr) -> str:
        match expr:
            case Var():
                return self._names[expr]
            case Load(name) | Given(name):
                return f"stack.load({literal(name)})"
            case Broadcast(operand, level) | Matrix("at_level", (operand,), level=level):
                is_same = level.is_scalar or level is Level.SHAPED
                return self._spell(operand, ATOM) if is_same else f'stack.spread({self._spell(operand)}, "{level}")'
            case Reduce(name, operand, None):
                return f"matrices.widened(matrices.{name}({self._spell(operand)}, (1, 2, 3)))"
            case Reduce(name, operand) if expr.level is Level.NEURON:
                return f"matrices.{name}(stack.by_neuron({self._spell(operand)}), -1)"
            case Matrix("of_neurons", (operand,), level=level):
                return f'stack.of_neurons({self._spell(operand)}, "{level}")'
            case Reduce(name, operand, axis) | Matrix(name, (operand,), axis) if name in REDUCTIONS:
                return f"matrices.{name}({self._spell(operand)}{'' if axis is None else f', {axis}'})"
            case Matrix("item", (results,), int(number)):
                loop = self._loops.get(results)
                return self._names[loop.carried[number].var] if loop else f"{self._spell(results)}[{number}]"
            case Matrix("randn", operands, number):  # The step must not be narrowed to the working dtype.
                return f"stack.randn({number}, {', '.join(map(self._spell, operands))})"
            case Matrix(name, (operand,)) if name in _METHODS:
                return f"{self._spell(operand, ATOM)}.{_METHODS[name]}"
        assert isinstance(expr, Matrix)
        texts = [self._infix(self._operand(each)) for each in expr.operands]
        if expr.name == "add_product":
            factors = {"beta": texts.pop(0), "alpha": texts.pop(1)}
            texts += [f"{key}={text}" for key, text in factors.items() if text != "1.0"]
        texts += [str(expr.number)] * (expr.number is not None) + ["symmetric=True"] * expr.is_symmetric
        return f"{_HOMES.get(expr.name, 'matrices')}.{expr.name}({', '.join(texts)})"
