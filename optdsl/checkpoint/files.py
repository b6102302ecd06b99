"""Reads a checkpoint by its own list of keys, into new tensors on the CPU. No rank needs another for that."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, create_default_local_load_plan
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.utils._pytree import tree_map_only

from optdsl.runtime.distributed import dtensors
from optdsl.runtime.integrations.dcp.reading import blank_like, by_prefix, path_of
from optdsl.runtime.model.view import Shape

INDEX = ".metadata"
_aten = torch.ops.aten


def read_index(folder: Path) -> Any:
    """torch's `Metadata` of the checkpoint in a folder."""
    try:
        return FileSystemReader(folder).read_metadata()
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no checkpoint in {folder}: it has no file {INDEX}") from None
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"the checkpoint's index {folder / INDEX} is truncated or damaged: {error!r}") from error


def sizes_of(places: Iterable[Any]) -> dict[str, int]:
    """The bytes that each file must have, to hold values at these places of torch's."""
    sizes: dict[str, int] = {}
    for each in places:
        sizes[each.relative_path] = max(sizes.get(each.relative_path, 0), each.offset + each.length)
    return sizes


def check_sizes(folder: Path, sizes: Mapping[str, int], advice: str) -> None:
    for name, size in sizes.items():
        if not (file := folder / name).exists():
            raise FileNotFoundError(f"the checkpoint's file {file} is missing. {advice}")
        if (found := file.stat().st_size) < size:
            raise ValueError(f"the checkpoint's file {file} is truncated: it has {found} of {size} bytes. {advice}")


def joined(*keys: str) -> str:
    return ".".join(filter(None, keys))


class Files:
    """The values in a checkpoint, each under a key such as "optimizer.state.head.weight.exp_avg"."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._index, self._reader = folder, read_index(folder), FileSystemReader(folder)
        check_sizes(folder, sizes_of(self._index.storage_data.values()), "Copy the whole folder, or load an older one")
        self._reader.set_up_storage_reader(self._index, is_coordinator=False)
        self.identity = folder, self._index.storage_meta.save_id  # Each save has its own.
        self._stored = self._index.state_dict_metadata
        self._paths = self._index.planner_data if isinstance(self._index.planner_data, Mapping) else {}
        self._rests = by_prefix(self._stored) | {"": list(self._stored)}

    def __contains__(self, key: str) -> bool:
        """Whether there is a value under this key, or under keys that go on from it."""
        return key in self._stored or key in self._rests

    def under(self, prefix: str) -> list[str]:
        """The rest of each key that goes on from `prefix`."""
        return self._rests.get(prefix, [])

    def path(self, prefix: str, rest: str) -> tuple[Any, ...]:
        """The keys and indices that lead from `prefix` to a value."""
        return path_of(self._paths.get(joined(prefix, rest), ()), rest)

    def shape(self, key: str) -> Shape | None:
        """The shape of a tensor, or None for anything else."""
        stored = self._stored.get(key)
        return tuple(stored.size) if isinstance(stored, TensorStorageMetadata) else None

    def dtype(self, key: str) -> torch.dtype:
        dtype: torch.dtype = self._stored[key].properties.dtype
        return dtype

    def tree(self, prefix: str, read: Callable[[str], Any] | None = None) -> Any:
        """All that is under a key, nested as it was saved. `read` gives the value of one key."""
        read = read or self.read
        if prefix in self._stored:
            return read(prefix)
        values = {rest: read(joined(prefix, rest)) for rest in self.under(prefix)}
        return unflatten_state_dict(values, {rest: ("", *self.path(prefix, rest)) for rest in values}).get("", {})

    def read(self, key: str, like: Any = None) -> Any:
        """One value. If `like` is a DTensor of the same leading sizes, only this rank's shard is read."""
        target, shape = None, self.shape(key)
        if shape is not None:
            is_sharded = dtensors.is_dtensor(like) and like.shape == shape[: like.ndim]
            target = blank_like(like if is_sharded else None, shape, self.dtype(key), "cpu")
        return self.read_into(key, target)

    def read_into(self, key: str, target: Tensor | None) -> Any:
        return self._run(key, create_default_local_load_plan({key: target}, self._index), target)

    def read_box(self, key: str, offsets: Shape, shape: Shape) -> Any:
        """A box within a tensor."""
        box = ChunkStorageMetadata(torch.Size(offsets), torch.Size(shape))
        items = create_read_items_for_chunk_list(key, self._stored[key], [box])
        return self._run(key, LoadPlan(items), torch.empty(shape, dtype=self.dtype(key), device="cpu"))

    def unread(self, key: str) -> Any:
        """One value, of which a tensor stays in its files until it is used."""
        shape = self.shape(key)
        return Unread(self, key, (0,) * len(shape), shape) if shape else self.read(key)

    def _run(self, key: str, plan: LoadPlan, target: Tensor | None) -> Any:
        try:
            self._reader.read_data(plan, planner := _Into(target)).wait()
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(f"'{key}' can't be read from {self.folder}, which may be damaged: {error}") from error
        return planner.value


class _Into(DefaultLoadPlanner):
    """Has torch's reader fill one tensor, or give one other value."""

    def __init__(self, target: Tensor | None) -> None:
        super().__init__()
        self.value: Any = target

    def lookup_tensor(self, index: Any) -> Any:
        return dtensors.local(self.value)

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.value = torch.load(value, map_location="cpu", weights_only=False)


class Unread(Tensor):
    """A box within a saved tensor. Slicing makes a smaller box, and any other operation works on a copy that it reads.

    So an optimizer's placements cut their parts from whole states as usual, and no rank holds more than one at a time.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _files: Files
    _key: str
    _offsets: Shape

    @staticmethod
    def __new__(cls: Any, files: Files, key: str, offsets: Shape, shape: Shape) -> Unread:
        new: Unread = Tensor._make_wrapper_subclass(cls, shape, dtype=files.dtype(key), device=torch.device("cpu"))
        new._files, new._key, new._offsets = files, key, offsets
        return new

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if function is _aten.slice.Tensor and len(args) > 3 and args[4:] in ((), (1,)):
            return first._narrowed(args[1], slice(*args[2:4]))
        if function is _aten.new_empty.default:  # A rank that doesn't own a matrix need not read its state.
            return function(torch.empty(0, dtype=first.dtype, device="cpu"), *args[1:], **kwargs)
        args, kwargs = tree_map_only(Unread, Unread._read, (args, kwargs))
        return function(*args, **kwargs)

    def _narrowed(self, axis: int, part: slice) -> Unread:
        offsets, shape, span = list(self._offsets), list(self.shape), range(self.shape[axis])[part]
        offsets[axis], shape[axis] = offsets[axis] + span.start, len(span)
        return Unread(self._files, self._key, tuple(offsets), tuple(shape))

    def _read(self) -> Any:
        return self._files.read_box(self._key, self._offsets, tuple(self.shape))
