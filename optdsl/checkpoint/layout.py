"""Finds the model, the optimizer and the rest in a checkpoint, whether `save` wrote it or one of torch's recipes."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from optdsl.checkpoint.files import Files, joined
from optdsl.checkpoint.ranks import Ranks

NOTE = "optdsl"
# Under this key and its number, a rank has those extras in which it differs from rank 0.
OF_RANKS = "optdsl_ranks"
# What a wrapped model's own `state_dict()` puts in front of its names.
_IN_FRONT = ("", "module", "_orig_mod", "module._orig_mod", "_orig_mod.module")
_GROUPS = re.compile(r"(?:(.*?)\.)?param_groups(?:\..*)?")


class Note(NamedTuple):
    """What `save` records beside the run."""

    ranks: int
    objects: Sequence[str]  # The extras that came from a `state_dict()`.
    optimizer: str = ""  # Its class, unless it is optdsl's.
    frozen: Sequence[str] = ()


class Layout:
    """The keys under which a checkpoint has each part of a run."""

    def __init__(self, files: Files, names: Collection[str], ranks: Ranks) -> None:
        """`names` are those of the model's weights."""
        self.files, self.ranks = files, ranks
        self.note = Note(*(files.tree(joined(NOTE, each)) for each in Note._fields)) if NOTE in files else None
        self._section, self.model = ("model", "model") if self.note else _model_in(files, set(names))
        self.home = self._section.rpartition(".")[0]
        found = {match[1] or "" for key in files.under("") if (match := _GROUPS.fullmatch(key))}
        self.optimizers = sorted(found & {"optimizer"} if self.note else found)

    @property
    def optimizer(self) -> str:
        usual = [each for each in self.optimizers if each.rpartition(".")[2] in ("optimizer", "optim")]
        if len(found := usual or self.optimizers) != 1:
            has = f"several optimizers, under {listed(found)}" if found else "no optimizer"
            raise ValueError(f"the checkpoint in {self.files.folder} has {has}. To load only the weights, pass none")
        return found[0]

    def extras(self) -> list[str]:
        """The names of what lies beside the model and the optimizer."""
        beside = {str(self.files.path(self.home, rest)[0]) for rest in self.files.under(self.home)}
        sections = (joined(each, part) for each in self.optimizers for part in ("", "state", "param_groups"))
        taken = {NOTE, OF_RANKS, self._section, *sections}
        # A dot marks a key of a model or a flattened optimizer that has no section of its own.
        return sorted(name for name in beside if joined(self.home, name) not in taken and "." not in name)

    def key_of(self, name: str) -> str:
        """The key of this rank's copy of an extra. On another number of ranks, all get rank 0's."""
        own = joined(OF_RANKS, str(self.ranks.rank), name)
        if self.note and self.note.ranks == self.ranks.size and own in self.files:
            return own
        return next((key for key in (joined(self.home, name), name) if key in self.files), name)

    def loses_copies_of(self, name: str) -> bool:
        """Whether the ranks saved different copies of an extra, and are now of another number."""
        saved = range(self.note.ranks if self.note and self.note.ranks != self.ranks.size else 0)
        return any(joined(OF_RANKS, str(rank), name) in self.files for rank in saved)


def _model_in(files: Files, names: set[str]) -> tuple[str, str]:
    """The dict that has some of these names, and the prefix that they have there. One called "model" comes first."""

    def merit(found: tuple[str, str]) -> tuple[bool, bool, int]:
        count = len(names.intersection(files.under(found[1])))
        return count > 0, found[0].rpartition(".")[2] == "model", count

    sections = {".".join(map(str, files.path("", key)[:-1])) for key in files.under("")}
    sections |= {"", "model"} if "model" in files else {""}
    return max(((each, joined(each, start)) for each in sorted(sections) for start in _IN_FRONT), key=merit)


def listed(names: Collection[str]) -> str:
    """A few of these names, for a message."""
    return ", ".join(map(repr, sorted(names)[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
