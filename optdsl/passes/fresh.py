"""New variables for a pass."""

from collections.abc import Iterable

from optdsl.ir import Assign, Expr, Var, with_loops


class Fresh:
    """Makes variables that differ from every one in `body`. Versions count per name."""

    def __init__(self, body: Iterable[Assign]) -> None:
        self._latest: dict[str, int] = {}
        for statement in with_loops(body):
            var = statement.var
            self._latest[var.name] = max(var.version, self._latest.get(var.name, 0))

    def __call__(self, name: str, value: Expr) -> Var:
        self._latest[name] = self._latest.get(name, -1) + 1
        return Var(name, self._latest[name], value.level, value.type)
