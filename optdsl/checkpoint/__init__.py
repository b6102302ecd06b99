"""Saves a run in a folder, and resumes it on any number of ranks. The folder is a `torch.distributed.checkpoint`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from optdsl.checkpoint import extras, groups, optimizers, restoring, schedulers, writing
from optdsl.checkpoint.files import Files
from optdsl.checkpoint.layout import NOTE, Layout, Note
from optdsl.checkpoint.ranks import Ranks
from optdsl.checkpoint.weights import Weights

__all__ = ["load", "save"]


def save(
    folder: str | os.PathLike[str],
    model: Module,
    optimizer: Optimizer | None = None,
    *,
    process_group: Any = None,
    **others: Any,
) -> None:
    """Replaces the checkpoint in `folder`. If that is interrupted, the last one stays whole.

    Every rank of `process_group` must call it, and by default that is all ranks. Other keywords are saved too: objects
    that have a `state_dict()`, such as a scheduler, and plain values, such as the count of steps.
    """
    with Ranks(process_group, "optdsl.checkpoint.save()") as ranks:
        path, weights = _path_of(folder), Weights(model)
        sections, note = extras.sections_of(others, ranks), Note(ranks.size, extras.objects_in(others))
        sections["model"] = weights.named()
        if optimizer is not None:
            sections |= optimizers.sections_of(optimizer := optimizers.unwrapped(optimizer), weights, ranks)
            note = note._replace(optimizer=optimizers.class_name(optimizer), frozen=sorted(ranks.union(weights.frozen)))
        writing.write(path, sections | {NOTE: note._asdict()}, ranks)


def load(
    folder: str | os.PathLike[str],
    model: Module | None = None,
    optimizer: Optimizer | None = None,
    *,
    process_group: Any = None,
    **objects: Any,
) -> dict[str, Any]:
    """Restores the model, the optimizer and the `objects`, such as a scheduler, and returns the saved plain values.

    Every rank of `process_group` must call it, and by default that is all ranks. It also reads a checkpoint that
    torch's own functions wrote. One that doesn't fit is refused on all ranks, and nothing changes.
    """
    with Ranks(process_group, "optdsl.checkpoint.load()") as ranks, ExitStack() as undo:
        if model is None and optimizer is not None:
            raise TypeError("pass the model too, since the checkpoint knows the optimizer's parameters by their names")
        optimizer = None if optimizer is None else optimizers.unwrapped(optimizer)
        files, weights = Files(_path_of(folder)), None if model is None else Weights(model)
        layout = Layout(files, weights.keys if weights else (), ranks)
        writes = extras.read_modules(objects, layout)
        if weights:
            writes.append(weights.read(files, layout.model, ranks))
        values = extras.read_values(layout, objects)
        if weights and optimizer is not None:
            matches = groups.regroup(optimizer, weights, layout, undo)
            schedulers.expect(optimizer, files, matches, undo)
        extras.restore_objects(objects, layout, undo)
        if weights and optimizer is not None:  # This comes last of all that can be refused, since it can't be undone.
            restoring.restore(optimizer, matches, weights, layout, undo)
        ranks.meet()
        undo.pop_all()
        # The weights come last, because loading an optimizer may put back those that `eval()` had set aside.
        for write in writes:
            write()
    return values


def _path_of(folder: str | os.PathLike[str]) -> Path:
    if "://" in str(folder):
        raise ValueError(f"a checkpoint's folder must be on a file system that all ranks share, and {folder} is a URL")
    return Path(folder).expanduser().resolve()  # A link may be moved, or lead to a folder that is yet to be made.
