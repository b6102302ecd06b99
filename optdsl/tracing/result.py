"""What `trace` returns: the values under their names, and their table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optdsl import ir
from optdsl.common.tables import table
from optdsl.common.views import Seen
from optdsl.diagnostics import did_you_mean, listing
from optdsl.interpret import Array, Fault, Observation, Record


@dataclass(frozen=True, eq=False)
class Row:
    """One value that one name gets.

    `scope` is the function, the method or else the rule that has the name. `rounds` has the counters of any loops.
    """

    name: str
    scope: str
    file: str
    line: int
    rounds: tuple[int, ...]
    value: Any = field(repr=False)


class Trace(Mapping[str, Any]):
    """The value of each name of a spec in one step, for one parameter. Arrays are float64 tensors on the CPU.

    `param` and the states have the values that the step would store. Any other name has the last value that it gets
    in the outermost code that has it. `trace["f.x"]` is the last `x` of the function or the rule `f`. `rows` has every
    value in order, and `first_not_finite` is the row that is marked in the table, if any.
    """

    def __init__(
        self,
        program: ir.Program,
        label: str,
        param: Tensor,
        records: Sequence[Record],
        given: Mapping[str, Any],
        stored: Mapping[str, Any],
        scale: float,
        skipped: str,
    ) -> None:
        self._program, self._records, self._scale, self._skipped = program, records, scale, skipped
        self._label, self._shape, self._step = label, tuple(param.shape), given["step"]
        self._is_complex = param.is_complex()
        self._rows = {each: self._row(each, record) for record in records for each in _shown(record)}
        faults = [record.fault for record in records if record.fault]
        self._fault = max(faults, key=lambda fault: bool(fault.reaches), default=None)
        self.rows = tuple(self._rows.values())
        self.first_not_finite = self._rows[self._fault.observation] if self._fault else None

        self._values: dict[str, Any] = {}
        depths: dict[str, tuple[bool, int]] = {}
        for record in records:
            for each in _shown(record):
                name, binding = each.binding.name, each.binding
                depth = record.method is not None, 0 if binding.is_slot else len(binding.calls)
                is_unwritten = skipped and binding.is_slot and binding.kind != "input" and name != "grad"
                if depth <= depths.setdefault(name, depth) and not is_unwritten:
                    depths[name], self._values[name] = depth, self._rows[each].value
        self._values |= {name: value for name, value in given.items() if depths.get(name) != (False, 0)}
        scalars = {x.binding.name for x in self._rows if x.binding.kind == "input" and x.binding.level.is_scalar}
        for name, value in stored.items():
            is_array = name == "param" or (isinstance(value, np.ndarray) and name not in scalars)
            self._values[name] = self._tensor(value) if is_array else np.asarray(value).item()

    def __getitem__(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        if values := self.history(name):
            return values[-1]
        if any(each.name == name for x in self._program.variants for own in x.bindings.values() for each in own):
            raise KeyError(f"'{name}' gets no value in this step: its lines are on a side that is not taken")
        raise KeyError(f"the spec has no name {name!r}" + (f": {x}" if (x := did_you_mean(str(name), self)) else ""))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def history(self, name: str) -> list[Any]:
        """Every value that a name gets, in order. `"f.x"` gives only those in the function or the rule `f`."""
        return [row.value for row in self.rows if name in (row.name, f"{row.scope}.{row.name}")]

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("line", "name", "shape", "rms", "range", "")]
        for record in self._records:
            if len(self._records) > 1:
                rows.append(("", f"{record.method}():" if record.method else "update:", "", "", "", ""))
            rows += (self._cells(each) for each in _shown(record))
        return "\n".join([*self._heading(), *table(rows, "><<><<"), *self._ending()])

    def _row(self, observation: Observation, record: Record) -> Row:
        binding, span = observation.binding, observation.binding.value_span
        scope = binding.calls[-1].function if binding.calls else record.method or binding.rule
        value = self._converted(observation, record.seen)
        return Row(binding.name, scope, PurePath(span.source.path).name, span.line, observation.rounds, value)

    def _converted(self, observation: Observation, seen: Seen) -> Any:
        value, level = observation.value, observation.binding.level
        if not isinstance(value, np.ndarray):
            return value
        if level.is_scalar:
            return value.tolist()
        return self._tensor(seen.undo(value) if level is ir.Level.ELEMENT else value)

    def _tensor(self, array: Array) -> Tensor:
        """Copies only if torch needs it, since many names have one value."""
        tensor = torch.from_numpy(np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
        return torch.view_as_complex(tensor) if self._is_complex and tensor.is_floating_point() else tensor

    def _heading(self) -> Iterator[str]:
        seen = self._records[-1].seen
        view = f", seen as {seen.shape}" * (len(seen.shapes) > 1 and seen.shape != self._shape)
        yield f"{self._program.name}, step {self._step} of {self._label}, of shape {self._shape}{view}"
        if self._skipped:
            yield f"This step would be skipped, and store none of these values: {self._skipped}."
        if self._scale != 1:
            yield f"Clipping has multiplied the gradient by {self._scale:.4g}."

    def _ending(self) -> Iterator[str]:
        if (fault := self._fault) is None or (row := self.first_not_finite) is None:
            return
        place = "before the step" if fault.is_given else f"on {fault.place}"
        source = " It comes from another parameter, through a total." * fault.is_foreign
        reaches = listing([f"'{each}'" for each in fault.reaches] or ["neither the parameter nor a state"])
        yield f"The first value that is not finite is '{row.name}', {place}.{source} It reaches {reaches}."

    def _cells(self, observation: Observation) -> tuple[str, ...]:
        row, binding = self._rows[observation], observation.binding
        is_given = binding.kind == "input" and row.name in ("param", "grad")
        is_own = binding.value_span.source == self._program.sources[0]
        line = "" if is_given else str(row.line) if is_own else f"{row.file}:{row.line}"
        is_local = binding.calls and not binding.is_slot and not row.name.startswith(f"{row.scope}()")
        name = "  " * (len(binding.calls) * (binding.kind != "input")) + f"{row.scope}." * bool(is_local) + row.name
        notes = list(self._notes(observation, self._fault))
        if not isinstance(row.value, Tensor):
            return line, name, "", "", _spelled(row.value), "; ".join(notes)
        return line, name, str(tuple(row.value.shape)), *_statistics(observation.counted), "; ".join(notes)

    def _notes(self, observation: Observation, fault: Fault | None) -> Iterator[str]:
        if fault and fault.observation is observation:
            yield "<-- first not finite"
        if observation.binding.kind == "input":
            yield "before"
        if observation.binding.kind == "merged":
            yield "after the if"
        if not isinstance(observation.value, np.ndarray) or observation.binding.level is ir.Level.GROUP:
            return
        values = observation.counted
        if values.size < observation.value.size:
            yield f"for {values.size:,} of {observation.value.size:,} elements"
        for word, found in (("NaN", np.isnan(values)), ("infinite", np.isinf(values))) if values.ndim else ():
            if found.any():
                yield f"{found.sum():,} {word}"


def _shown(record: Record) -> list[Observation]:
    """Without the later uses of each named condition."""
    firsts = {each.binding.name: each for each in reversed(record.observations) if each.binding.kind == "condition"}
    return [x for x in record.observations if x.binding.kind != "condition" or x is firsts[x.binding.name]]


def _statistics(values: Array) -> tuple[str, str]:
    """The root mean square and the range of the finite values."""
    is_finite = np.isfinite(values)
    if not (values := values if is_finite.all() else values[is_finite]).size:
        return "", ""
    low, high = float(values.min()), float(values.max())
    peak = max(-low, high) or 1.0  # The squares themselves may overflow.
    return f"{peak * (np.linalg.norm(np.ravel(values / peak)) / values.size**0.5):.4g}", f"{low:.4g} to {high:.4g}"


def _spelled(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a table of {len(value)} row{'s' * (len(value) != 1)}"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)
