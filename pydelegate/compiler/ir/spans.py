"""Which values of one tensor go where in another: what is left of a chain of reshapes, transposes, slices and
concatenations. Both tensors are counted through in TFLite's order, so a reshape changes nothing."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydelegate.axes import Axis, merged_axes
from pydelegate.binding import Conversion
from pydelegate.compiler.ir.values import Shape, Value


class Along(NamedTuple):
    """A span along one axis of its destination. The loops' destinations count that axis's indices."""

    first: int
    loops: list[Axis]

    @property
    def last(self) -> int:
        return self.first + sum((loop.size - 1) * loop.destination for loop in self.loops)


class TangledError(Exception):
    """The span does not come apart by the axes of that shape."""


@dataclass(frozen=True)
class Span:
    source: int  # where it starts
    destination: int
    loops: tuple[Axis, ...]  # the destination's outermost first

    @classmethod
    def whole(cls, size: int) -> "Span":
        return cls.of(0, 0, [Axis(size, 1, 1)])

    @classmethod
    def of(cls, source: int, destination: int, loops: Iterable[Axis]) -> "Span":
        return cls(source, destination, tuple(merged_axes(loops)))

    @classmethod
    def joined(cls, source: int, axes: Sequence[Along], strides: Sequence[int], destination: int = 0) -> "Span":
        """Put a span together from its axes, in a destination with these strides. It undoes `by_axis`."""
        pairs = list(zip(axes, strides, strict=True))
        loops = [
            loop._replace(destination=loop.destination * stride) for along, stride in pairs for loop in along.loops
        ]
        return cls.of(source, destination + sum(along.first * stride for along, stride in pairs), loops)

    @property
    def size(self) -> int:
        return math.prod(loop.size for loop in self.loops)

    @property
    def run_length(self) -> int:
        """How many values in a row are neighbours on both sides."""
        return next((loop.size for loop in self.loops if loop.source == loop.destination == 1), 1)

    @property
    def reversed(self) -> "Span":
        return Span.of(
            self.destination, self.source, (Axis(size, destination, source) for size, source, destination in self.loops)
        )

    def by_axis(self, shape: Shape) -> list[Along]:
        units = strides_of(shape)
        axes = [Along(self.destination // unit % size, []) for unit, size in zip(units, shape, strict=True)]
        pending = list(self.loops)
        while pending:
            size, source, destination = pending.pop()
            axis = next(axis for axis, unit in enumerate(units) if unit <= destination)
            stride, off_the_axis = divmod(destination, units[axis])
            if off_the_axis:
                raise TangledError
            if (size - 1) * stride >= shape[axis]:
                inner, left = divmod(shape[axis], stride)
                if left or size % inner:
                    raise TangledError
                pending.append(Axis(size // inner, source * inner, destination * inner))
                size = inner
            axes[axis].loops.append(Axis(size, source, stride))
        if any(along.last >= size for along, size in zip(axes, shape, strict=True)):
            raise TangledError
        return axes

    def untangled(self, shape: Shape) -> Iterator[tuple[int, list[Along]]]:
        """Take a span apart as `by_axis` does, in as many smaller spans as it takes, each with its source's start."""
        try:
            yield self.source, self.by_axis(shape)
        except TangledError:
            (size, source, destination), *rest = self.loops
            for first, count in ((0, size // 2), (size // 2, size - size // 2)):
                loops = [Axis(count, source, destination), *rest]
                yield from Span.of(
                    self.source + first * source, self.destination + first * destination, loops
                ).untangled(shape)

    def transposed(self, shape: Shape, permutation: Sequence[int]) -> "Span":
        axes, strides = self.by_axis(shape), strides_of([shape[axis] for axis in permutation])
        return Span.joined(self.source, [axes[axis] for axis in permutation], strides)

    def placed(self, rows: int, row: int, longer_row: int, first: int) -> "Span":
        """Return the span with each of the destination's rows put at `first` in a longer one."""
        return Span.joined(self.source, self.by_axis((rows, row)), (longer_row, 1), first)

    def sliced(self, shape: Shape, axis: int, kept: range) -> "Span | None":
        """Return what a slice of the destination keeps of the span, if anything."""
        inner = math.prod(shape[axis + 1 :])
        before, along, after = self.by_axis((math.prod(shape[:axis]), shape[axis], inner))
        inside = range(
            len(range(kept.start, along.first, kept.step)),
            min(len(kept), len(range(kept.start, along.last + 1, kept.step))),
        )
        if not inside:
            return None
        source = self.source
        if len(inside) == along.last + 1 - along.first:
            along = Along(inside.start, along.loops)
        elif len(along.loops) == 1 and along.loops[0].destination == 1:
            source += (kept[inside.start] - along.first) * along.loops[0].source
            along = Along(inside.start, [Axis(len(inside), along.loops[0].source * kept.step, 1)])
        else:
            raise TangledError
        return Span.joined(source, (before, along, after), (len(kept) * inner, inner, 1))


class Part(NamedTuple):
    """Some of a value, as the host can make it from `source` while it copies."""

    source: Value
    span: Span
    conversion: Conversion = Conversion()

    @classmethod
    def whole(cls, value: Value) -> "Part":
        return cls(value, Span.whole(value.size))


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
