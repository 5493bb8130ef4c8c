"""Allocation: gives every storage a place, reusing scratch memory once its last reader has run."""

import bisect
import graphlib
import heapq
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.access import reads, with_views, writes
from pydelegate.compiler.ir.layers import Elementwise, Layer, Merge, ScheduledTask, Slot
from pydelegate.compiler.ir.views import Storage, View
from pydelegate.compiler.strategy import Proof, Strategy, joined
from pydelegate.compiler.target import Target
from pydelegate.npu.alignment import round_up
from pydelegate.program import Region, Section

ALIGNMENT = 64  # a cache line, and what both other compilers keep

Lifetimes = dict[Storage, list[int]]  # the indices of the first and last task that touch each
_Offsets = tuple[dict[Storage, int], int]  # each one's offset, and the bytes that all take


IN_PLACE = Strategy(
    "in-place-concatenation",
    "A task writes its result straight into the concatenation that it is a part of.",
    Proof.COMBINED,
    "Ordinary tasks. It relies on a convolution writing no further than its last group of surfaces.",
    otherwise="copy",
)
STRATEGIES = (IN_PLACE,)


class Address(NamedTuple):
    region: Region
    offset: int


@dataclass
class MemoryMap:
    sizes: dict[Region, int] = field(default_factory=lambda: dict.fromkeys(Region, 0))
    places: dict[Storage, Address] = field(default_factory=dict)
    constants: list[tuple[int, NDArray[np.uint8]]] = field(default_factory=list)
    # Only where each core has a file:
    zone_ends: list[int] = field(default_factory=list)  # in the scratch region
    mapped: list[Section] = field(default_factory=list)  # what each view of each task needs in one piece

    def address(self, view: View) -> Address:
        region, offset = self.places[view.storage]
        return Address(region, offset + view.offset)

    def reserve(self, region: Region, size: int, data: NDArray[np.uint8] | None = None) -> Address:
        """Reserve memory that is never reused."""
        address = Address(region, self.sizes[region])
        self.sizes[region] += round_up(size, ALIGNMENT)
        if data is not None:
            self.constants.append((address.offset, data))
        return address


def allocate(
    tasks: Sequence[ScheduledTask], boundary: Iterable[View], target: Target, in_files: bool = False
) -> tuple[list[ScheduledTask], MemoryMap]:
    """Place every storage, and drop the copies that this makes needless. The host reads and writes `boundary`.

    With `in_files`, the places are for cores that each have a file of their own.
    """
    sizes = {view.storage: view.storage.size for view in boundary}
    accesses = [list(_accesses(task.layer)) for task in tasks]
    for own in accesses:
        for view, end in own:
            sizes[view.storage] = max(sizes.get(view.storage, view.storage.size), end)

    merges: dict[Storage, Merge] = {}
    needed = [True] * len(tasks)
    for index in _innermost_first(tasks) if target.allows(IN_PLACE) else ():
        needed[index] = not _is_merged_away(tasks[index].layer, merges, sizes)
    for task in tasks:
        _back_spare_reads(task.layer, merges, sizes)
    kept: list[ScheduledTask] = []
    lifetimes: Lifetimes = {}
    for task, own in itertools.compress(zip(tasks, accesses, strict=True), needed):
        for view, _ in own:
            lifetimes.setdefault(_outermost(view.storage, merges)[0], [len(kept), 0])[1] = len(kept)
        in_place = task.layer.output.storage in merges
        kept.append(task._replace(strategies=joined(task.strategies, IN_PLACE)) if in_place else task)

    memory = MemoryMap()
    for storage, size in sizes.items():
        if storage.region != Region.SCRATCH:
            memory.places[storage] = memory.reserve(storage.region, size, storage.data)
    if in_files:
        kept = _place_in_files(kept, merges, sizes, memory)
    else:
        scratch = {storage: life for storage, life in lifetimes.items() if storage.region == Region.SCRATCH}
        offsets, memory.sizes[Region.SCRATCH] = _place_scratch([task.slot for task in kept], scratch, sizes)
        memory.places |= {storage: Address(Region.SCRATCH, offset) for storage, offset in offsets.items()}
    for merge in reversed(merges.values()):
        if place := memory.places.get(merge.whole):  # or no task is left that touches either
            memory.places[merge.part] = Address(place.region, place.offset + merge.offset)
    if in_files:
        memory.mapped = [
            Section(task.slot.file, *memory.address(view), end - view.offset)
            for task in kept
            for view, end in _accesses(task.layer, with_spare_reads=True)
        ]
    return kept, memory


def _accesses(task: Layer, with_spare_reads: bool = False) -> Iterator[tuple[View, int]]:
    """Yield each view that a task touches, and how far into its storage."""
    (source, *others), output = reads(task, with_spare_reads), writes(task)
    # The vendor reserves four times the output after a table that runs alone. Nobody knows why, so we do too.
    lone_table = isinstance(task, Elementwise) and task.post.table is not None
    yield source, source.end(source.atoms)
    yield output, output.end(4 * output.atoms if lone_table else output.atoms)
    yield from ((view, view.end(view.atoms)) for view in others)


def _outermost(storage: Storage, merges: dict[Storage, Merge]) -> tuple[Storage, int]:
    """Return the storage that this one lies in, which may be itself, and how far in."""
    offset = 0
    while merge := merges.get(storage):
        storage, offset = merge.whole, offset + merge.offset
    return storage, offset


def _back_spare_reads(task: Layer, merges: dict[Storage, Merge], sizes: dict[Storage, int]) -> None:
    """Make sure of memory under the spare surfaces of a second input. They may lie in a concatenation's next part."""
    for view in reads(task)[1:]:
        whole, offset = _outermost(view.storage, merges)
        sizes[whole] = max(sizes[whole], offset + view.end(view.atoms))


def _innermost_first(tasks: Sequence[ScheduledTask]) -> list[int]:
    """Order the copies into concatenations, inner ones first. A core may copy one on before another fills it."""
    copies = {
        n: task.layer.merge for n, task in enumerate(tasks) if isinstance(task.layer, Elementwise) and task.layer.merge
    }
    nesting: graphlib.TopologicalSorter[Storage] = graphlib.TopologicalSorter()
    for merge in copies.values():
        nesting.add(merge.whole, merge.part)
    ranks = {storage: rank for rank, storage in enumerate(nesting.static_order())}
    return sorted(copies, key=lambda index: ranks[copies[index].part])


def _is_merged_away(task: Layer, merges: dict[Storage, Merge], sizes: dict[Storage, int]) -> bool:
    """Let a concatenation's part be written in place, unless its spare surfaces would spill into the next."""
    merge = task.merge if isinstance(task, Elementwise) else None
    if merge is None:
        return False
    fits = merge.room is None or sizes[merge.part] <= merge.room
    if fits and merge.part.region == Region.SCRATCH and merge.part not in merges:
        merges[merge.part] = merge
        sizes[merge.whole] = max(sizes[merge.whole], merge.offset + sizes[merge.part])
    return merges.get(merge.part) is merge


def _place_scratch(slots: Sequence[Slot], lifetimes: Lifetimes, sizes: dict[Storage, int]) -> _Offsets:
    """Place the scratch storages, given that only a barrier orders the tasks of different cores.

    So in a stage for several, whatever one core alone uses lies in an arena of its own, where it is reused as usual.
    The arenas and all other storages are held from the stage's first task to its last.
    """
    spans: dict[int, list[int]] = {}
    for index, slot in enumerate(slots):
        spans.setdefault(slot.stage, [index, index])[1] = index
    shared = {stage: span for stage, span in spans.items() if slots[span[0]] != slots[span[1]]}
    outer: Lifetimes = {}
    inner: dict[Slot, Lifetimes] = {}
    for storage, (first, last) in lifetimes.items():
        if slots[first] == slots[last] and slots[first].stage in shared:
            inner.setdefault(slots[first], {})[storage] = [first, last]
        else:
            outer[storage] = [shared.get(slots[first].stage, [first])[0], shared.get(slots[last].stage, [last])[-1]]
    arenas = {}
    for slot, own in inner.items():
        offsets, size = _first_fit(own, sizes)
        arena = Storage(size)
        arenas[arena], sizes[arena], outer[arena] = offsets, size, shared[slot.stage]
    offsets, size = _first_fit(outer, sizes)
    for arena, within in arenas.items():
        start = offsets.pop(arena)
        offsets |= {storage: start + offset for storage, offset in within.items()}
    return offsets, size


def _place_in_files(
    tasks: Sequence[ScheduledTask], merges: dict[Storage, Merge], sizes: dict[Storage, int], memory: MemoryMap
) -> list[ScheduledTask]:
    """Place the scratch storages in zones, and return the tasks with their views moved there.

    The host copies a storage between files if it outlasts a stage and several cores use it. The kernel then syncs a
    whole buffer, so it shares a zone only with those that last for the same stages, and its memory is not reused.
    Of any other storage, each core has a copy in a zone of its own, where memory is reused as usual.
    """
    lifetimes: dict[Storage, dict[int, list[int]]] = {}  # by core
    for index, task in enumerate(tasks):
        for view, _ in _accesses(task.layer):
            if (whole := _outermost(view.storage, merges)[0]).region == Region.SCRATCH:
                lifetimes.setdefault(whole, {}).setdefault(task.slot.core, [index, 0])[1] = index
    contents: dict[tuple[tuple[int, ...], tuple[int, ...]], Lifetimes] = {}  # of each zone, by cores and stages
    for storage, by_core in lifetimes.items():
        stages = sorted(tasks[index].slot.stage for life in by_core.values() for index in life)
        if len(by_core) > 1 and stages[0] != stages[-1]:
            contents.setdefault((tuple(sorted(by_core)), (stages[0], stages[-1])), {})[storage] = [0, len(tasks)]
        else:
            for core, life in by_core.items():
                contents.setdefault(((core,), ()), {})[storage] = life

    homes: dict[tuple[Storage, int], tuple[Storage, int]] = {}  # for a storage and a core: the zone, and how far in
    for (cores, _), own in contents.items():
        offsets, size = _first_fit(own, sizes)
        memory.places[zone := Storage(size)] = memory.reserve(Region.SCRATCH, size)
        memory.zone_ends.append(memory.sizes[Region.SCRATCH])
        homes |= {(storage, core): (zone, offset) for storage, offset in offsets.items() for core in cores}

    def moved(core: int, view: View) -> View:
        whole, within = _outermost(view.storage, merges)
        if whole.region != Region.SCRATCH:
            return view
        zone, offset = homes[whole, core]
        return view._replace(storage=zone, offset=offset + within + view.offset)

    return [
        task._replace(
            layer=with_views(task.layer, partial(moved, task.slot.core)), slot=task.slot._replace(file=task.slot.core)
        )
        for task in tasks
    ]


def _first_fit(lifetimes: Lifetimes, sizes: dict[Storage, int]) -> _Offsets:
    """Put each storage in the first gap that holds it, in the order of first use."""
    live: list[tuple[int, int, int]] = []  # a heap of last use, offset and end
    gaps = [(0, sys.maxsize)]  # searched in place of the blocks, of which a batch of products keeps thousands alive
    offsets, total = {}, 0
    for storage, (first, last) in sorted(lifetimes.items(), key=lambda item: item[1][0]):
        while live and live[0][0] < first:
            _release(gaps, *heapq.heappop(live)[1:])
        size = round_up(sizes[storage], ALIGNMENT)
        place, (offset, end) = next((place, gap) for place, gap in enumerate(gaps) if gap[0] + size <= gap[1])
        gaps[place : place + 1] = [(offset + size, end)] if offset + size < end else []
        heapq.heappush(live, (last, offset, offset + size))
        offsets[storage], total = offset, max(total, offset + size)
    return offsets, total


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    """Join the block to the gaps beside it."""
    place = bisect.bisect(gaps, (start, end))
    if gaps[place][0] == end:
        end = gaps.pop(place)[1]
    if place and gaps[place - 1][1] == start:
        gaps[place - 1] = gaps[place - 1][0], end
    else:
        gaps.insert(place, (start, end))
