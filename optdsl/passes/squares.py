"""Finds the states that hold squares. float16 has too little range for those."""

from optdsl.ir import Const, Expr, Op, Select, Var, Variant, children


def holding_squares(variant: Variant) -> set[str]:
    """Those that are made from a power or a product of arrays, with no root taken afterwards."""
    squares: set[Var] = set()

    def is_square(expr: Expr) -> bool:
        match expr:
            case Var():
                return expr in squares
            case _ if expr.level.is_scalar:
                return False
            case Op("sqrt" | "rsqrt" | "sign" | "real") | Op("pow", (_, Const(0.5))):
                return False
            case Op("pow" | "square"):
                return True
            case Op("mul", operands) if not any(each.level.is_scalar for each in operands):
                return True
            case Select(_, then, otherwise):
                return is_square(then) or is_square(otherwise)
        return any(map(is_square, children(expr)))

    for statement in variant.body:
        if is_square(statement.value):
            squares.add(statement.var)
    return {store.slot for store in variant.stores if store.var in squares}
