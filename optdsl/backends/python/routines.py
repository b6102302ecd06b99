"""Prints `routines.py`: each matrix routine as one function of torch, which serves every back end."""

from collections.abc import Iterator, Sequence

from optdsl.backends.flow import indented
from optdsl.backends.names import Namespace, names_read
from optdsl.backends.python.function import Function
from optdsl.backends.python.infix import ATOM, CONDITIONAL, Infix, Spelling
from optdsl.backends.python.module import routine_names, routine_namespace
from optdsl.backends.render import render
from optdsl.backends.text import python_comment
from optdsl.backends.wrap import wrap
from optdsl.ir import Const, Expr, Level, Op, Program, Select, Type, Var, routines
from optdsl.ir.routines import Apply, Let, Local, Number, Repeat, Routine, Size, Sort, Step, Term, Total, When

_TYPES = {Sort.MATRIX: "Tensor", Sort.NUMBER: "float", Sort.TRUTH: "bool"}


def print_routines(program: Program) -> str:
    names = routine_names(program)
    functions = [_Printer(routine, routine_namespace()).print(name) for routine, name in names.items()]
    uses = names_read(line for function in functions for line in function.body)
    return render("torch/routines.py", name=program.name, functions=functions, uses=uses)


class _Printer:
    """What the update has too is spelled as it is there, with a placeholder for each other part."""

    def __init__(self, routine: Routine, namespace: Namespace) -> None:
        self._routine = routine
        assigned = (step.name for step in routines.steps_in(routine.body) if isinstance(step, Let))
        names = dict.fromkeys((*(parameter.name for parameter in routine.parameters), *assigned))
        self._names = {name: namespace.fresh(name) for name in names}
        self._parts: dict[Expr, Spelling] = {}
        self._infix = Infix(self._parts.__getitem__, lambda expr: expr.type is Type.BOOL)

    def print(self, name: str) -> Function:
        routine = self._routine
        parameters = ", ".join(f"{self._names[each.name]}: {_TYPES[each.sort]}" for each in routine.parameters)
        body = [*self._block(routine.body), *python_comment(routine.comment), f"return {self._spell(routine.result)}"]
        return Function(wrap([f"def {name}({parameters}) -> Tensor:"]), "", wrap(body, indent=4))

    def _block(self, steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            yield from python_comment(step.comment)
            match step:
                case Let(name, value):
                    yield f"{self._names[name]} = {self._spell(value)}"
                case When(test, then, otherwise):
                    yield from self._under(f"if {self._spell(test)}:", then)
                    yield from self._under("else:", otherwise) if otherwise else ()
                case Repeat(count, body):
                    times = int(count.value) if isinstance(count, Number) else f"int({self._spell(count)})"
                    yield from self._under(f"for _ in range({times}):", body)

    def _under(self, header: str, steps: Sequence[Step]) -> list[str]:
        return [header, *indented(list(self._block(steps)) or ["pass"])]

    def _spell(self, term: Term, at_least: int = CONDITIONAL) -> str:
        return self._infix(self._expr(term), at_least)

    def _expr(self, term: Term) -> Expr:
        match term:
            case Number(value):
                return Const(value)
            case Local(name):
                text = self._names[name]
            case Size(operand, axis):
                text = f"{self._spell(operand, ATOM)}.shape[{axis}]"
            case Total(name, operand, axis):
                text = f"matrices.{name}({self._spell(operand)}{'' if axis is None else f', {axis}'})"
            case Apply("transpose", (operand,)):
                text = f"{self._spell(operand, ATOM)}.mT"
            case Apply("bfloat16", (operand,)):
                text = f"{self._spell(operand, ATOM)}.bfloat16()"
            case Apply("matmul", operands):
                text = f"matrices.product({', '.join(map(self._spell, operands))})"
            case Apply("add_product", (beta, base, alpha, left, right)):
                factors = {"beta": beta, "alpha": alpha}
                named = (f"{key}={self._spell(value)}" for key, value in factors.items() if value != Number(1.0))
                text = f"matrices.add_product({', '.join([*map(self._spell, (base, left, right)), *named])})"
            case Apply("select", operands):
                return Select(*map(self._expr, operands))
            case Apply(name, operands):
                return Op(name, tuple(map(self._expr, operands)))
        part = Var("part", len(self._parts), Level.GROUP, Type.BOOL if term.sort is Sort.TRUTH else Type.REAL)
        self._parts[part] = text, ATOM
        return part
