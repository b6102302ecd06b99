"""Joins the plans of a combined optimizer's parts into one, in which all parts are checked before any writes."""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from torch import Tensor

from optdsl.runtime.backends.torch import ops
from optdsl.runtime.distributed import exchange
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.model.settings import defaults_for, one_limit
from optdsl.runtime.plan.apply import Apply
from optdsl.runtime.plan.call import Call, Command, Plan, Stage, autograd_if
from optdsl.runtime.steps.clipping import Clip


class Share(NamedTuple):
    """One part's share of a call. The stages of its plan get its own call, whatever the joined plan is run on."""

    number: int
    rule: Rule
    plan: Plan
    call: Call

    def stage(self, stages: Sequence[Stage]) -> Stage:
        return partial(self._run, stages)

    def _run(self, stages: Sequence[Stage], _: Call) -> list[Command]:
        try:
            return [command for stage in stages for command in stage(self.call) or ()]
        except Exception as error:
            name_part(error, self.number, self.rule)
            raise


def name_part(error: Exception, number: int, rule: Rule) -> None:
    """Adds a note to an error that one part has raised."""
    error.add_note(f"This is about part {number} of a combined optimizer, {rule.name}, whose parameters count from 0.")


def method(shares: Sequence[Share]) -> Plan:
    return [[each.stage(each.plan[0]) for each in shares]]


def step(shares: Sequence[Share]) -> Plan:
    """The parts' steps side by side, with one stage in place of their `Clip`s."""
    starts, clips, updates = list[Stage](), list[tuple[Share, Any]](), list[Stage]()
    for share in shares:
        stages = share.plan[-1]
        at = list(map(type, stages)).index(Clip)
        starts.append(share.stage(stages[:at]))
        clips.append((share, stages[at]))
        updates.append(share.stage(stages[at + 1 :]))
    openings = [
        [share.stage(stages) for share, stages in zip(shares, layer, strict=True) if stages]
        for layer in zip_longest(*(each.plan[:-1] for each in shares))
    ]
    if openings:  # No part opens with a method until the others' requirements have been checked.
        openings[0][:0] = (start for start, share in zip(starts, shares, strict=True) if len(share.plan) == 1)
    return [*openings, [*starts, partial(_clip, clips), *updates, partial(_compare_ranks, shares[1:])]]


def _compare_ranks(shares: Sequence[Share], _: Call) -> None:
    """Refuses ranks that hold different gradients, which a later part would notice only after the first has written.

    On a GPU that fault stops the device, so nothing is gained by asking early.
    """
    for share in shares:
        if share.rule.needs_whole_tensors and not share.call.is_skipped:
            update = next(each for each in share.plan[-1] if isinstance(each, Apply))
            if agreement := update.arrangement and update.arrangement.agreement:
                openings = agreement.openings(share.call.given).items()
                exchange.complete([], {key: x._replace(room=0) for key, x in openings if key[1].type == "cpu"})


def _clip(clips: Sequence[tuple[Share, Clip]], _: Call) -> list[Command]:
    """The stage that measures each part's gradients, and gives all parts the scale and the skip of the whole norm."""
    inputs = [share.call.given for share, _ in clips]
    # A spec may hide the setting. Its gradients are then clipped by the other parts' limit.
    having = (share.call.given for share, _ in clips if "max_grad_norm" in defaults_for(share.rule))
    if not (limit := one_limit(given.resolved.max_grad_norm for given in having)):
        return []
    for given in inputs:
        given.waits = True
    measures = [clip.measure(share.call) for share, clip in clips]
    # The sum takes the form of the part that can least do with a plain number.
    lead = max(range(len(clips)), key=lambda at: (measures[at].values.differentiable, not measures[at].values.on_host))
    values = measures[lead].values
    with autograd_if(values.differentiable):
        norms = [values.read(x.norm) if isinstance(x.norm, Tensor) else x.norm for x in measures]
        norm = ops.sqrt(sum(each * each for each in norms))
    commands = clips[lead][1].limit(inputs[lead], limit, measures[lead]._replace(norm=norm))
    for given in inputs:
        given.grad_scale, given.skip = inputs[lead].grad_scale, inputs[lead].skip
    return commands
