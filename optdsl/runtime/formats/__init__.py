"""How a slot's values are stored, loaded and rounded."""

from optdsl.runtime.formats.base import Format
from optdsl.runtime.formats.choice import format_of, slots_for, weight_keys, weights_format
from optdsl.runtime.formats.slots import Slot, Slots

__all__ = ["Format", "Slot", "Slots", "format_of", "slots_for", "weight_keys", "weights_format"]
