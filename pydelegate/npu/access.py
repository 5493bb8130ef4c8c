"""Exactly which bytes a task reads and writes, and what follows for the order in which tasks may run."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.description import OPERAND_BLOCK, Convolution, Cube, Description, DpuTask, Fetch, PerChannel

Addresses = NDArray[np.int64]

_MOST_UNMERGED = 1 << 20  # bounds memory when many tasks each touch many separate atoms; 16 MiB of ranges


def cubes_read(task: Description) -> list[Cube]:
    """Return the features, and then the element-wise operand if there is one."""
    operand = task.elementwise.operand if isinstance(task, DpuTask) and task.elementwise else None
    return [task.features, operand] if isinstance(operand, Cube) else [task.features]


def cubes_written(task: Description) -> list[Cube]:
    return [task.output, task.spare] if isinstance(task, DpuTask) and task.spare else [task.output]


def constants_read(task: Description) -> list[Cube]:
    """Return all that the task reads besides its features and its element-wise operand."""
    return [*arrays_read(task), *task.scalars] if isinstance(task, DpuTask) else []


def arrays_read(task: Description) -> list[Cube]:
    """Return the weights and each per-channel operand."""
    if not isinstance(task, DpuTask):
        return []
    cubes = []
    operands = [value for stage in (task.bs, task.bn) if stage for value in (stage.addend, stage.multiplier)]
    if isinstance(task.source, Convolution):
        cubes.append(Cube.of_bytes(task.source.weights_address, task.source.weight_bytes))
        operands.append(task.source.weight_offset)
    for operand in operands:
        if isinstance(operand, PerChannel):
            blocks, size = ceil_div(task.channels, OPERAND_BLOCK), OPERAND_BLOCK * operand.item_bytes
            cubes.append(Cube((operand.address,), blocks, 1, operand.block_stride, size, size))
    return cubes


@dataclass(frozen=True, eq=False)
class ByteSet:
    ranges: Addresses  # a start and a stop in each row; in order, and with a gap between any two

    @classmethod
    def of(cls, cubes: Iterable[Cube]) -> "ByteSet":
        return cls(_fold(map(_ranges, cubes), _merge).reshape(-1, 2))

    def __or__(self, other: "ByteSet") -> "ByteSet":
        return ByteSet(_merge(np.concatenate([self.ranges, other.ranges])))

    def __and__(self, other: "ByteSet") -> "ByteSet":
        return self._where(other, holds=True)

    def __sub__(self, other: "ByteSet") -> "ByteSet":
        return self._where(other, holds=False)

    def _where(self, other: "ByteSet", holds: bool) -> "ByteSet":
        """Return the bytes that the other set holds too, or those that it does not."""
        if not (self.ranges.size and other.ranges.size):
            return ByteSet(self.ranges[:0]) if holds else self
        cuts = np.union1d(self.ranges, other.ranges)
        # A piece lies in a set if an odd number of that set's starts and stops come before it.
        ours, theirs = (each.ranges.ravel().searchsorted(cuts[:-1], "right") % 2 == 1 for each in (self, other))
        return ByteSet(_merge(np.column_stack([cuts[:-1], cuts[1:]])[ours & (theirs == holds)]))

    @property
    def size(self) -> int:
        return int((self.ranges[:, 1] - self.ranges[:, 0]).sum())

    def first_shared(self, other: "ByteSet") -> int | None:
        """Return the lowest address that both sets hold."""
        few, many = sorted((self.ranges, other.ranges), key=len)
        following = np.searchsorted(many[:, 1], few[:, 0], "right")  # the first of many that ends past each start
        inside = following < len(many)
        few, starts = few[inside], many[following[inside], 0]
        shared = np.maximum(few[:, 0], starts)[starts < few[:, 1]]
        return int(shared[0]) if shared.size else None

    def meets(self, other: "ByteSet") -> bool:
        return self.first_shared(other) is not None


def bytes_read(tasks: Iterable[Description]) -> ByteSet:
    return ByteSet.of(cube for task in tasks for cube in cubes_read(task) + constants_read(task))


def bytes_written(tasks: Iterable[Description]) -> ByteSet:
    return ByteSet.of(cube for task in tasks for cube in cubes_written(task))


class Conflict(NamedTuple):
    left: int  # each an index into its list
    right: int
    address: int
    left_writes: bool
    right_writes: bool


def find_conflict(left: Sequence[Description], right: Sequence[Description]) -> Conflict | None:
    """Return a byte that a task of one list writes and a task of the other reads or writes, if there is any.

    It takes about as long as sorting the lists' ranges: no task is compared with another.
    """
    written = bytes_written(left), bytes_written(right)
    for writes in ((True, True), (True, False), (False, True)):
        sets = written[0] if writes[0] else bytes_read(left), written[1] if writes[1] else bytes_read(right)
        if (address := sets[0].first_shared(sets[1])) is not None:
            return Conflict(_first_at(left, address, writes[0]), _first_at(right, address, writes[1]), address, *writes)
    return None


def waves(tasks: Sequence[Description]) -> list[list[Description]]:
    """Group the tasks that may run at once. Each joins the first group after all those that it conflicts with."""
    # Memory is cut at both ends of every range, and each piece remembers how many waves precede its next use.
    cubes = (cube for task in tasks for cube in cubes_read(task) + constants_read(task) + cubes_written(task))
    cuts = _fold((_ranges(cube).ravel() for cube in cubes), np.unique)
    readable, writable = np.zeros((2, cuts.size), np.intp)
    result: list[list[Description]] = []
    for task in tasks:
        read, written = (_pieces(cuts, accessed([task])) for accessed in (bytes_read, bytes_written))
        wave = max(readable[read].max(), writable[written].max())
        writable[read] = np.maximum(writable[read], wave + 1)
        readable[written] = writable[written] = wave + 1
        if wave == len(result):
            result.append([])
        result[wave].append(task)
    return result


def writes_twice(task: Description) -> bool:
    """Tell whether two of the task's atoms share an address, so that the order of its writes matters."""
    cubes = cubes_written(task)
    if len(cubes) == 1 and _ascends(cubes[0]):
        return False
    return ByteSet.of(cubes).size < sum(cube.atoms * cube.pixel_bytes for cube in cubes)


def overwrites_input(task: Description, index: int) -> bool:
    """Tell whether writing one pixel may spoil `cubes_read(task)[index]` for another."""
    cube, written = cubes_read(task)[index], cubes_written(task)
    pixel_by_pixel = isinstance(task, DpuTask) and (index > 0 or isinstance(task.source, Fetch))
    if pixel_by_pixel and cube == task.output:
        written = written[1:]  # a pixel that is read only for its own result may be replaced by that result
    near = [other for other in written if other.start < cube.stop and cube.start < other.stop]
    return bool(near) and ByteSet.of([cube]).meets(ByteSet.of(near))


def is_order_free(task: Description) -> bool:
    """Tell whether the task's pixels may be computed in any order, each stored as soon as it is known."""
    return not (writes_twice(task) or any(overwrites_input(task, index) for index in range(len(cubes_read(task)))))


def _ascends(cube: Cube) -> bool:
    """Tell whether each pixel lies past the one before. That is the usual case, and needs no arrays."""
    span = cube.surface_span
    in_rows = cube.pixel_stride >= cube.pixel_bytes and cube.line_stride >= cube.width * cube.pixel_stride
    return in_rows and all(following - start >= span for start, following in itertools.pairwise(cube.surfaces))


def _ranges(cube: Cube) -> Addresses:
    """Return a cube's address ranges. Pixels or rows that touch make one, so a dense cube has one a surface."""
    starts, size = np.array(cube.surfaces, np.int64), cube.pixel_bytes
    for stride, count in sorted([(cube.pixel_stride, cube.width), (cube.line_stride, cube.height)]):
        if stride <= size or count == 1:
            size += (count - 1) * stride
        else:
            starts = np.add.outer(starts, np.arange(count) * stride).ravel()
    ranges: Addresses = np.add.outer(starts, (0, size))
    return ranges


def _merge(ranges: Addresses) -> Addresses:
    # With each end sorted on its own, a gap lies wherever a start is past the stop before it.
    starts, stops = np.sort(ranges.reshape(-1, 2).T, kind="stable")
    gaps = starts[1:] > stops[:-1]
    return np.column_stack([np.append(starts[:1], starts[1:][gaps]), np.append(stops[:-1][gaps], stops[-1:])])


def _fold(parts: Iterable[Addresses], reduce: Callable[[Addresses], Addresses]) -> Addresses:
    """Apply `reduce` to all the parts together, without ever holding very many."""
    held: list[Addresses] = []
    room = _MOST_UNMERGED
    for part in parts:
        held.append(part)
        room -= len(part)
        if room < 0:
            held = [reduce(np.concatenate(held))]
            room = max(_MOST_UNMERGED, len(held[0]))
    return reduce(np.concatenate(held)) if held else np.empty(0, np.int64)


def _pieces(cuts: Addresses, accessed: ByteSet) -> NDArray[np.intp]:
    """Return the index of each cut that starts a piece of the set."""
    first, end = cuts.searchsorted(accessed.ranges).T
    counts = end - first
    pieces: NDArray[np.intp] = np.repeat(end - counts.cumsum(), counts) + np.arange(counts.sum())
    return pieces


def _first_at(tasks: Sequence[Description], address: int, writes: bool) -> int:
    byte = ByteSet.of([Cube.of_bytes(address, 1)])
    return next(
        index
        for index, task in enumerate(tasks)
        for cube in (cubes_written(task) if writes else cubes_read(task) + constants_read(task))
        if cube.start <= address < cube.stop and ByteSet.of([cube]).meets(byte)
    )
