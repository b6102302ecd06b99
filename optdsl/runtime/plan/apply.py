"""The stage that runs one rule on a selection of the parameters."""

from collections.abc import Callable, Hashable
from copy import copy

from torch import Tensor

from optdsl.runtime.model import memory
from optdsl.runtime.model.errors import BuildError
from optdsl.runtime.model.options import is_capturing
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan import routing
from optdsl.runtime.plan.call import Call, Command
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.plan.planner import Arrangement, new_members
from optdsl.runtime.plan.tasks import Job, Progress

# A check refuses parameters that the rule can't serve as a whole. It is called whenever their buckets change.
Check = Callable[[Rule, Inputs], None]
_ATTEMPTS = 5
# For each rule, the last arrangement that an optimizer has dropped. The next one may be for the same shapes, as in an
# inner loop or after loading a checkpoint, and then takes over the buckets and their kernels.
SPARES: dict[Rule, Arrangement] = {}


class Apply:
    """Keeps an arrangement for one update, method or measure from call to call, and gives its tasks' commands."""

    def __init__(self, rule: Rule, check: Check, failures: set[Hashable]) -> None:
        self.rule, self._check, self._failures = rule, check, failures  # The failures are builds to avoid.
        self.arrangement: Arrangement | None = None

    def __del__(self, spares: dict[Rule, Arrangement] = SPARES) -> None:  # At exit, the global may be gone.
        if self.arrangement and self.arrangement.is_light:
            spares[self.rule] = self.arrangement

    def __call__(self, call: Call) -> list[Command]:
        if (inputs := call.selected) is None:
            return []
        if (bound := self.bind(inputs)) is None:
            call.selected, call.is_skipped = None, True
            return []
        call.held = call.held, bound
        return bound[0]

    def bind(self, inputs: Inputs) -> tuple[list[Command], Progress] | None:
        """Checks the selected tensors, and gives the commands for them, or None if the host finds the step skipped."""
        arrangement = self.arrangement
        while True:
            try:
                progress = self._gather(arrangement, inputs)
            except ValueError:  # A flat partition may also have a rank, or a state, that doesn't fit.
                self._check(self.rule, inputs)
                raise
            arrangement = progress.arrangement
            if inputs.skip is not None and _must_read(inputs.skip, progress) and inputs.skip.item():
                return None
            commands: list[Command] = [inputs.commit, *inputs.additions] if inputs.uncommitted else [*inputs.additions]
            try:
                for task in arrangement.tasks:
                    commands += task(progress)
                break
            except BuildError as error:
                if not isinstance(task, Job) or (key := task.bucket.key).settings.backend != "auto":
                    raise
                routing.warn_once(str(error))
                self._failures.add(key.build)
                others = {at: each for at, each in arrangement.members.items() if each.key.build != key.build}
                arrangement = Arrangement(self.rule, inputs, others, arrangement)
        if arrangement is not self.arrangement:
            self._check(self.rule, inputs)
            self.arrangement = arrangement if arrangement.is_reusable else self.arrangement
        return commands, progress

    def _gather(self, arrangement: Arrangement | None, inputs: Inputs) -> Progress:
        """Gathers each bucket's batch. Where tensors have changed, it makes a new arrangement for them first."""
        if arrangement is None:
            members = new_members(self.rule, inputs, inputs.positions, self._failures)
            if spare := SPARES.pop(self.rule, None):
                spare.hand_over(members)
            arrangement = Arrangement(self.rule, inputs, members, spare)
        elif not arrangement.serves(inputs):
            arrangement = Arrangement(self.rule, inputs, arrangement.unmoved(inputs), arrangement)
        for _ in range(_ATTEMPTS):  # Another thread may be changing the tensors.
            batches, stale = arrangement.gather(inputs)
            if not stale:
                break
            members = {**arrangement.members, **new_members(self.rule, inputs, stale, self._failures)}
            arrangement = Arrangement(self.rule, inputs, members, arrangement)
        else:
            raise RuntimeError(f"{inputs.label(stale[0])} or its group changed while its step was being planned")
        if is_capturing() and not all(bucket.key.capturable for bucket in batches):
            raise RuntimeError("a CUDA graph can capture step() only with capturable=True, and on a GPU")
        if (copies := inputs.copies) is not None:  # The tasks see only the copies.
            inputs = copy(inputs)
            inputs.params = copies
            batches = {bucket: bucket.moved_to(copies, batch) for bucket, batch in batches.items()}
        return Progress(inputs, batches, arrangement)


def _must_read(skip: Tensor, progress: Progress) -> bool:
    """Whether the host reads `skip`: because some bucket can't, or because that is free and saves creating state."""
    inputs, arrangement = progress.inputs, progress.arrangement
    if skip.is_cpu and (inputs.creates_state or arrangement.communicates):
        return memory.has_values(skip)
    if arrangement.communicates and not progress.batches:
        return not (inputs.waits or all(group.get("capturable") for group in inputs.groups))
    return not all(bucket.key.skips_on_device for bucket in progress.batches)
