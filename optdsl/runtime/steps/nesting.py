"""Keeps the methods of nested wrappers from moving the weights in an order that loses them.

Between `eval()` and `train()`, or `first_step()` and `restore()`, one layer has set the training weights aside and put
others in the model. A second layer that saved those would later write them back as if they were the training weights.
No spec declares that weights are set aside: it shows in a mode whose value the update doesn't allow.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import product

from optdsl.runtime.model.rule import Options, Rule
from optdsl.runtime.steps.methods import has_work, modes_after

# The modes that have left their usual values, the latest last.
Modes = tuple[str, ...]


class Move(Enum):
    """What a method that writes the weights does with them."""

    AWAY = auto()  # It sets them aside, which shows in a mode that it takes from its value in training.
    BACK = auto()  # It puts them back, and returns a mode to that value.
    ONWARD = auto()  # It changes no mode, so what it writes is there to stay.


class SetAsideError(RuntimeError):
    """Refuses a method while another layer has set the weights aside. The method `way_back` returns them."""

    def __init__(self, message: str, way_back: str = "") -> None:
        super().__init__(message)
        self.way_back = way_back


def checked_move(groups: Sequence[Options], rule: Rule, name: str, left: Modes) -> tuple[Move | None, Modes]:
    """What a method would do with the weights, if anything, and which modes would then have `left` their usual values.

    It refuses the method while another layer has set the weights aside.
    """
    method, moves = rule.methods[name], set[Move]()
    if not (method.writes_weights and has_work(groups, method)):
        return None, left
    for options in {tuple(each[mode] for mode in rule.switches): each for each in groups}.values():
        needed = _modes_in_training(rule, options)
        usual = rule.switches | needed
        changed = {mode: new for mode, new in modes_after(method, options).items() if new != options[mode]}
        back = [mode for mode, new in changed.items() if new == usual[mode]]
        if needed.keys().isdisjoint(back):
            # A mode that the update leaves free is in the way only of a copy that was made before it changed.
            places = [left.index(mode) for mode in back if mode in left and method.copies_to_weights]
            later = left[min(places, default=len(left)) :]
            _refuse_if_set_aside(rule, name, options, needed | {mode: usual[mode] for mode in later})
        left = *(mode for mode in left if mode not in changed), *sorted(changed.keys() - back)
        moves.update(Move.BACK if mode in back else Move.AWAY for mode in changed)
    return Move.BACK if Move.BACK in moves else Move.AWAY if moves else Move.ONWARD, left


def _modes_in_training(rule: Rule, options: Options) -> dict[str, bool]:
    """The modes that can have only one value when the update reads the weights, with those values."""
    allowed = []
    for values in product((False, True), repeat=len(rule.switches)):
        tried = {**options, **dict(zip(rule.switches, values, strict=True))}
        if all(check.holds(tried) is not False for check in rule.checks):
            for name in rule.opening:
                tried |= modes_after(rule.methods[name], tried)
            allowed.append(tried)
    return {mode: allowed[0][mode] for mode in rule.switches if len({each[mode] for each in allowed}) == 1}


def _refuse_if_set_aside(rule: Rule, name: str, options: Options, needed: Mapping[str, bool]) -> None:
    for layer in (each for each in rule.layers if name not in each.methods):
        for mode in (each for each in layer.keys if each in needed and options[each] != needed[each]):
            for other in (each for each in layer.methods if rule.methods[each].writes_weights):
                if modes_after(rule.methods[other], options).get(mode) == needed[mode]:
                    raise SetAsideError(
                        f"{name}() would lose the training weights, which {layer.name} has taken out of the model "
                        f"({mode} is {options[mode]}): call {other}() first",
                        way_back=other,
                    )
