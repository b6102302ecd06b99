"""How a stage tells the runner of each result as soon as it has one: by a marked line in its output."""

import json
from typing import Literal, NamedTuple

_MARK = "gpu-check result: "

# A check is announced as "waiting", and then as "running", so that a stage that is cut short shows what it left.
Outcome = Literal["waiting", "running", "passed", "timed", "failed", "skipped"]


class Result(NamedTuple):
    check: str
    outcome: Outcome
    detail: str


def tell(check: str, outcome: Outcome, detail: str = "") -> None:
    # The line before may be unfinished, as pytest's line of dots is.
    print(f"\n{_MARK}{json.dumps([check, outcome, detail])}\n", end="", flush=True)


def parsed(line: str) -> Result | None:
    """The result in a whole line of output, or None if the line is other output."""
    return Result(*json.loads(line.removeprefix(_MARK))) if line.startswith(_MARK) else None
