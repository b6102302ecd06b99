"""The stages that guard the training weights while a method has set them aside."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optdsl.runtime.interrupts import Native, Repeatable
from optdsl.runtime.model.options import Group, unread_options
from optdsl.runtime.model.rule import Rule
from optdsl.runtime.plan.call import Call, Command
from optdsl.runtime.plan.checksums import Checksums
from optdsl.runtime.plan.inputs import Inputs
from optdsl.runtime.steps import nesting
from optdsl.runtime.steps.edits import Edits, warn_if_edited
from optdsl.runtime.steps.methods import modes_after
from optdsl.runtime.steps.nesting import Modes, Move


class SetAside:
    """Remembers which of an optimizer's layers have set the weights aside, and what they left in the model."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._checksums = rule, Checksums()
        self._left: Modes = ()
        self._edits: Edits | None = None

    def guard(self, name: str, call: Call) -> None:
        """Refuses a method while another layer has set the weights aside, and tells it whether it undoes a move."""
        if call.selected:
            call.selected.undoes = self._move(name, call)[0] is Move.BACK

    def watch(self, name: str, call: Call) -> list[Command]:
        """Records a method's move, and respects the user's edits if it puts the training weights back."""
        move, left = self._move(name, call)
        if move is None:
            return []
        # An open autocast block keeps its casts of the old weights.
        commands: list[Command] = [Native(torch.clear_autocast_cache), Native(setattr, self, "_left", left)]
        if move is Move.BACK:
            commands.append(Native(setattr, self, "_edits", None))
        elif move is Move.AWAY and self._rule.has_method_that_copies:
            commands.append(Repeatable(self._note_weights, name, call.given))
        if move is Move.BACK and self._rule.methods[name].copies_to_weights:
            if self._edits and self._edits.apply_to(call.given):
                commands += self._edits.respect(name, call.given)
            else:
                warn_if_edited(self._rule, name, call.given)
        return commands

    def spared_by(self, name: str, call: Call, real: Inputs) -> list[Tensor]:
        """For a call on copies: the `real` parameters in which `watch` would keep what the user has loaded."""
        is_overwriting = self._move(name, call)[0] is Move.BACK and self._rule.methods[name].copies_to_weights
        return self._edits.loaded(real) if is_overwriting and self._edits and self._edits.apply_to(real) else []

    def _note_weights(self, name: str, inputs: Inputs) -> None:
        """Notes the weights that a method has put in the model, which a later one may overwrite."""
        # A checksum takes a pass over the weights, which is too much for a method that is called in every step.
        self._edits = Edits(name, inputs, None if name in self._rule.probe else self._checksums)

    def way_back(self, inputs: Inputs, loaded: Sequence[Group]) -> str | None:
        """Finds a method that takes the live modes to those of `loaded`, provided that no weight has been edited."""
        for name, rule in self._rule.methods.items():
            if self._edits and rule.copies_to_weights:
                new = modes_after(rule, options := unread_options(rule, inputs.groups[0])).items()
                if new <= loaded[0].items() and not new <= options.items() and self._edits.are_ruled_out(inputs):
                    return name
        return None

    def _move(self, name: str, call: Call) -> tuple[Move | None, Modes]:
        return call.given.resolved.remembered(nesting.checked_move, self._rule, name, self._left)
