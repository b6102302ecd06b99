"""A spec's `view` statements, and what they make of a shape. The interpreter and the runtime both follow them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

Shape = tuple[int, ...]
# Something that can be evaluated for a shape: IR in the compiler, and a function in generated code.
Formula = TypeVar("Formula")


@dataclass(frozen=True)
class Reshape(Generic[Formula]):
    sizes: tuple[Formula | None, ...]  # None is the size that the others leave.
    text: str


@dataclass(frozen=True)
class Transpose:
    pass


@dataclass(frozen=True)
class When(Generic[Formula]):
    test: Formula
    then: tuple[View[Formula], ...]
    otherwise: tuple[View[Formula], ...] = ()


View = Reshape[Formula] | Transpose | When[Formula]


class Seen(NamedTuple):
    """A parameter's own shape and then the result of each view, with whether that one was a transpose."""

    shapes: tuple[Shape, ...]
    transposes: tuple[bool, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.shapes[-1]

    def of(self, array: Any) -> Any:
        """An array of NumPy or of torch, as the rule sees it. Leading axes beyond the parameter's stay."""
        return _follow(array, self.shapes, self.transposes)

    def undo(self, array: Any) -> Any:
        return _follow(array, self.shapes[::-1], self.transposes[::-1])

    @property
    def keeps_first_axis(self) -> bool:
        """Whether each slice along the parameter's first axis is whole matrices, which follow one another."""
        swaps_it = any(len(shape) == 2 for shape, swaps in zip(self.shapes, self.transposes, strict=False) if swaps)
        return (
            len(self.shape) > 2
            and not swaps_it
            and all(each and each[0] % self.shapes[0][0] == 0 for each in self.shapes)
        )

    def of_slices(self, count: int) -> Seen:
        """For some of those slices."""
        return self._replace(shapes=tuple((each[0] // self.shapes[0][0] * count, *each[1:]) for each in self.shapes))

    def axes_along(self, axis: int) -> list[int] | None:
        """For each shape, the axis that holds all of the parameter's `axis`. None if a view cuts that one in two."""
        size, inside, found = self.shapes[0][axis], 1, [axis]  # `inside` is its stride within the axis that holds it.
        for old, new, swaps in zip(self.shapes, self.shapes[1:], self.transposes, strict=False):
            if swaps:
                found.append({len(new) - 1: len(new) - 2, len(new) - 2: len(new) - 1}.get(found[-1], found[-1]))
                continue
            stride, strides = (
                inside * math.prod(old[found[-1] + 1 :]),
                [math.prod(new[at:]) for at in range(len(new) + 1)],
            )
            fits = (
                at for at in range(len(new)) if stride % strides[at + 1] == 0 and strides[at] % (stride * size) == 0
            )
            if (at := next(fits, None)) is None:
                return None
            inside = stride // strides[at + 1]
            found.append(at)
        return found

    def of_box(self, box: Shape, axes: Sequence[int]) -> Seen | None:
        """The same views of a box that is cut along these axes of the parameter, if that is a box in each of them."""
        shapes = list(map(list, self.shapes))
        for axis in set(axes):
            if (along := self.axes_along(axis)) is None:
                return None
            for shape, at in zip(shapes, along, strict=True):
                shape[at] = shape[at] // self.shapes[0][axis] * box[axis]
        return self._replace(shapes=tuple(map(tuple, shapes)))


def by_neuron(shape: Shape) -> Seen:
    """A tensor as one matrix, with a row for each neuron. A scalar is one neuron."""
    return Seen((shape, (math.prod(shape[:1]), math.prod(shape[1:]))), (False,))


def neuron_shape(shape: Shape) -> Shape:
    """The shape of a value for each neuron."""
    return (*shape[:1], *(1 for _ in shape[1:]))


def _follow(array: Any, shapes: Sequence[Shape], transposes: Sequence[bool]) -> Any:
    leading = array.shape[: array.ndim - len(shapes[0])]
    for shape, swaps in zip(shapes[1:], transposes, strict=True):
        array = array.swapaxes(-1, -2) if swaps else array.reshape((*leading, *shape))
    return array


def see(views: Sequence[View[Formula]], shape: Shape, evaluate: Callable[[Formula, Seen], Any]) -> Seen:
    """Raises a ValueError whose text can follow the parameter's name."""
    shapes, transposes = [shape], []

    def chosen(views: Sequence[View[Formula]]) -> Iterator[Reshape[Formula] | Transpose]:
        for view in views:
            if isinstance(view, When):
                yield from chosen(view.then if evaluate(view.test, Seen(tuple(shapes))) else view.otherwise)
            else:
                yield view

    for view in chosen(views):
        old = shapes[-1]
        if isinstance(view, Transpose):
            if len(old) < 2:
                raise ValueError(f"has shape {shape}, and 'view param.T' needs two axes")
            shapes.append((*old[:-2], old[-1], old[-2]))
        else:
            sizes = [None if size is None else float(evaluate(size, Seen(tuple(shapes)))) for size in view.sizes]
            if (new := _filled(sizes, math.prod(old))) is None:
                spelled = ", ".join("-1" if size is None else f"{size:.12g}" for size in sizes)
                raise ValueError(f"has shape {shape}, which doesn't divide into ({spelled}) for 'view {view.text}'")
            shapes.append(new)
        transposes.append(isinstance(view, Transpose))
    return Seen(tuple(shapes), tuple(transposes))


def _filled(sizes: Sequence[float | None], numel: int) -> Shape | None:
    given = [size for size in sizes if size is not None]
    if not all(size >= 0 and size.is_integer() for size in given):
        return None
    rest = numel // max(1, math.prod(map(int, given)))
    shape = tuple(rest if size is None else int(size) for size in sizes)
    return shape if math.prod(shape) == numel else None


def size_of(shape: Shape, which: str | int) -> float:
    """The size of an axis, or NaN if there is none. `which` may also name one, as the IR's `Given` does: "rows"."""
    if isinstance(which, int):
        return float(shape[which]) if -len(shape) <= which < len(shape) else math.nan
    if which in ("neurons", "own_ndim"):
        return float(math.prod(shape[:1]) if which == "neurons" else len(shape))
    *batch, rows, columns = (1, 1, *shape)
    return float({"batch": math.prod(batch), "rows": rows, "columns": columns, "numel": math.prod(shape)}[which])
