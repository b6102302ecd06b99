"""Marks the products whose result is symmetric, of which half need be computed.

`x @ x.T` is symmetric, and so is any polynomial in it, since two polynomials in one matrix commute.
"""

from collections.abc import Iterable
from dataclasses import replace

from optdsl.ir import PRECISIONS, Assign, Expr, Loop, Matrix, Op, Select, Var, Variant, map_children

# What a value is a polynomial in: an object that stands for one symmetric matrix, or None if nothing is known.
Root = object
_ANY = object()  # For a multiple of the identity.


def mark_symmetric_products(variant: Variant) -> Variant:
    return replace(variant, body=_Prover().body(variant.body))


def _common(*roots: Root) -> Root:
    found = set(roots) - {_ANY}
    return _ANY if not found else found.pop() if len(found) == 1 else None


class _Prover:
    def __init__(self) -> None:
        self._roots: dict[Var, Root] = {}
        self._values: dict[Expr, Expr] = {}

    def body(self, body: Iterable[Assign]) -> tuple[Assign, ...]:
        marked = []
        for statement in body:
            self._values[statement.var] = statement.value
            value, self._roots[statement.var] = self._marked(statement.value)
            marked.append(replace(statement, value=value))
        return tuple(marked)

    def _marked(self, expr: Expr) -> tuple[Expr, Root]:
        if isinstance(expr, Loop):
            return self._loop(expr), None
        roots: list[Root] = []

        def child(node: Expr) -> Expr:
            node, root = self._marked(node)
            roots.append(root)
            return node

        node = map_children(expr, child)
        root = self._root(expr, roots)
        if isinstance(node, Matrix) and node.name in ("product", "add_product") and root:
            node = replace(node, is_symmetric=True)
        return node, root

    def _root(self, expr: Expr, roots: list[Root]) -> Root:
        match expr:
            case Var():
                return self._roots.get(expr)
            case Matrix("eye"):
                return _ANY
            case Matrix("product", (left, right)):
                return object() if self._are_transposes(left, right) else _common(*roots)
            case Matrix("add_product"):
                return _common(roots[1], *roots[3:])
            case Matrix("item", (results,), int(number)) if isinstance(loop := self._values.get(results), Loop):
                return self._roots[loop.carried[number].var]
            case Matrix(name) if name in ("at_level", "transpose", *PRECISIONS):
                return roots[0]
            case Select(test) if test.level.is_scalar:
                return _common(*roots[1:])
            case Op("add" | "sub" | "neg"):
                return _common(*roots)
            case Op("mul" | "div", (_, factor)) if factor.level.is_scalar:
                return roots[0]
            case Op("mul", (factor, _)) if factor.level.is_scalar:
                return roots[1]
        return None

    def _are_transposes(self, left: Expr, right: Expr) -> bool:
        pairs = ((left, right), (right, left))
        return any(Matrix("transpose", (a,)) in (b, self._values.get(b)) for a, b in pairs)

    def _loop(self, loop: Loop) -> Loop:
        """What holds of the first values is assumed of each round, and given up where a round doesn't keep it."""
        assumed = {each.var: self._roots.get(each.first) for each in loop.carried}
        while True:
            self._roots |= assumed
            body = self.body(loop.body)
            kept = {each.var: _common(assumed[each.var], self._roots.get(each.next)) for each in loop.carried}
            if kept == assumed:
                return replace(loop, body=body)
            assumed = kept
