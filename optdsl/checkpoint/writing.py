"""Replaces the checkpoint in a folder, so that at every moment either the old one or the new one is whole.

torch finds the data through one index, `.metadata`. Each save writes its data under new names, renames its index over
the old one, and only then deletes the files that the index no longer names.
"""

import os
import re
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.utils._pytree import tree_leaves

from optdsl.checkpoint.files import INDEX, check_sizes, read_index, sizes_of
from optdsl.checkpoint.ranks import Ranks
from optdsl.runtime.placements import any_on_a_mesh

_OUR_FILE = re.compile(r"optdsl-[0-9a-f]{32}__\d+_\d+\.distcp")
_TORCHS_FILE = re.compile(r"__\d+_\d+\.distcp")


def write(folder: Path, sections: dict[str, Any], ranks: Ranks) -> None:
    """Saves nested dicts. A tensor on the meta device stands for one that another rank writes."""
    elsewhere: list[str] = []
    prepared = {name: _prepared(each, name, elsewhere) for name, each in sections.items()}
    with ExitStack() as stack:
        if ranks.rank == 0:
            stack.enter_context(_tended(folder))
        writer = _Writer(folder, ranks.union(elsewhere))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "torch.distributed is disabled|TypedStorage is deprecated")
        # Under DDP the ranks' buffers differ, and rank 0's are those that the next forward pass uses.
        planner = _Planner(dedup_save_to_lowest_rank=True)
        try:
            state_dict_saver.save(
                prepared, storage_writer=writer, planner=planner, process_group=ranks.group, no_dist=ranks.size == 1
            )
        except CheckpointException as failure:  # `except Exception` would not catch torch's class.
            rank, (error, _) = min(failure.failures.items())
            error.add_note(f"This happened on rank {rank}, while it was saving in {folder}.")
            raise error from failure


@dataclass
class _Unsplit:
    """A value that is saved as one pickle, because torch would not give it back as it is."""

    value: Any


def _prepared(value: Any, key: str, elsewhere: list[str]) -> Any:
    """The value in a form that torch flattens without loss. It makes strings of keys, and drops empty dicts."""
    if isinstance(value, Tensor):
        if value.is_meta:
            elsewhere.append(key)
            return {}
        return value if value.layout == torch.strided else _Unsplit(value)
    if type(value) in (dict, OrderedDict) and value and all(isinstance(each, str) for each in value):
        return {name: _prepared(each, f"{key}.{name}", elsewhere) for name, each in value.items()}
    if type(value) is list:
        items = [_prepared(each, f"{key}.{at}", elsewhere) for at, each in enumerate(value)]
        if not all(isinstance(each, _Unsplit) for each in items):
            return items
    if any_on_a_mesh(tree_leaves(value)):
        raise TypeError(f"'{key}' holds DTensors, which can be saved only in lists and in dicts whose keys are strings")
    return _Unsplit(value)


class _Planner(DefaultSavePlanner):
    def transform_object(self, write_item: Any, object: Any) -> Any:
        return super().transform_object(write_item, object.value if isinstance(object, _Unsplit) else object)


class _Writer(FileSystemWriter):
    """Writes under names of its own, and puts the index in place only if all that it names is there."""

    def __init__(self, folder: Path, awaited: set[str]) -> None:
        super().__init__(folder)
        self.fs, self._folder, self._awaited = _Replacing(), folder, awaited

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        plans, name = super().prepare_global_plan(plans), f"optdsl-{uuid.uuid4().hex}"
        return [replace(x, storage_data=replace(x.storage_data, prefix=name + x.storage_data.prefix)) for x in plans]

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # torch.save reports a full disk as an unexpected position.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        if lacking := sorted(self._awaited - metadata.state_dict_metadata.keys()):
            raise ValueError(
                f"no rank that is saving has the values of '{lacking[0]}': "
                "it is on the meta device, or with a rank that process_group leaves out"
            )
        places = (result.storage_data for each in results for result in each)
        check_sizes(self._folder, sizes_of(places), "All ranks must save in one folder, on a shared file system")
        super().finish(metadata, results)


class _Replacing(FileSystem):
    """Replaces the index in one step. torch would delete the old one first, and warn that it exists."""

    def exists(self, path: Any) -> bool:
        return False

    def rename(self, path: Any, new_path: Any) -> None:
        _flush(Path(path).parent)
        os.replace(path, new_path)
        _flush(Path(path).parent)


@contextmanager
def _tended(folder: Path) -> Iterator[None]:
    """Keeps other saves out of the folder, and clears it before and after. Clearing first frees a full disk."""
    folder.mkdir(parents=True, exist_ok=True)
    _flush(folder.parent)
    with ExitStack() as stack:
        with suppress(OSError, ImportError):  # Not every file system has locks.
            import fcntl

            fcntl.flock(descriptor := stack.enter_context(_opened(folder)), fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A process that was forked meanwhile would keep it.
        stack.callback(_clear, folder, _clear(folder, set()))
        yield


def _clear(folder: Path, replaced: set[str]) -> set[str]:
    """Deletes what earlier saves have left, and returns the files that are in use.

    A file with one of torch's own names may be the user's, so it goes only if it belonged to the `replaced` checkpoint.
    """
    try:
        used = set(sizes_of(read_index(folder).storage_data.values()))
    except FileNotFoundError:
        used = set()
    except (OSError, ValueError):  # Any file may be in use.
        return set()
    with suppress(OSError):  # The next save tries again.
        for name in set(os.listdir(folder)) - used:
            if (
                _OUR_FILE.fullmatch(name)
                or name == f"{INDEX}.tmp"
                or (name in replaced and _TORCHS_FILE.fullmatch(name))
            ):
                (folder / name).unlink(missing_ok=True)
    return used


def _flush(folder: Path) -> None:
    """Has the folder's list of files outlast a loss of power, on file systems that can."""
    with suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
