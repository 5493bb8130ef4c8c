"""Keeps the stages that the search is trying, and works out each core's pieces and time in them.

A *candidate* is a stage for several cores, with a fixed end and a fixed sharing. It grows backwards, a layer at a time,
since what a core must compute of a layer follows from what its later pieces read. All candidates grow together, as
columns of arrays. Their number is fixed, so a new one takes the column of a slow one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler import cost
from pydelegate.compiler.ir.views import Storage
from pydelegate.compiler.passes.schedule.boxes import NOWHERE, Boxes, Flags, Rectangle, cores_overlap, rectangles, sizes
from pydelegate.compiler.passes.schedule.footprints import IS_EMPTY, Pattern, footprint, writers
from pydelegate.compiler.passes.schedule.grids import Grid
from pydelegate.compiler.passes.schedule.sharings import shares, sharings
from pydelegate.compiler.passes.schedule.storages import Usage, copy_of_share
from pydelegate.compiler.target import Target

_TRIED = 12  # candidates for each sharing
_NEWEST = 6  # of those, so many stay whatever their time, since a stage repays its barrier only as it grows
_NO_TABLE = -1
_LAST_RESORT = 1e6  # more than any core's time


class Stage(NamedTuple):
    layers: range
    pieces: list[dict[int, Rectangle]]  # for each core, by layer; empty if one core runs the layers whole
    private: set[Storage]
    copied_out: dict[Storage, list[Rectangle]]  # each core's share of the private storages that later stages need
    shared_by: str = ""
    ms: float = 0  # with its barrier

    @classmethod
    def on_one_core(cls, layers: range, ms: float = 0) -> "Stage":
        return cls(layers, [], set(), {}, ms=ms)


class PricedLayer(NamedTuple):
    grid: Grid
    whole_ms: float  # on one core
    table: int | None  # the same number for equal lookup tables
    last_reader: int  # the last layer that uses its result
    crossing_ms: float  # what the host adds if that layer is in a later stage


class _Writes(NamedTuple):
    """How each candidate writes a storage."""

    is_written: Flags
    is_private: Flags
    owner: NDArray[np.intp]  # the core that computes it, where the sharing does not divide it


@dataclass
class _Demand:
    """What the candidates' layers so far do with one storage."""

    touched: Boxes  # by each core of each candidate; the storage's earlier writers must compute this
    since: int  # the layer that last changed this
    writes: _Writes | None = None  # None until one of its writers is added


class Candidates:
    """The candidates, which all start at the layer that was added last.

    Arrays are indexed by candidate, or by core and candidate. Boxes have those two flattened into their second axis.
    """

    def __init__(self, usage: Mapping[Storage, Usage], cores: int, target: Target) -> None:
        self._usage, self._cores, self._target = usage, cores, target
        takes_part = np.repeat([sharing.fractions for sharing in sharings(cores)], _TRIED, axis=0).T > 0
        self._count, running = takes_part.shape[1], takes_part.sum(axis=0)
        self._left_out = np.where(takes_part, 0, np.inf)
        self._running = np.tile(running, cores)  # how many cores share the memory
        self._barrier_ms = np.array([cost.shared_stage_ms(target, count) for count in running])
        self._upload_ms = cost.upload_ms(target)
        self._all, self._none = np.ones(self._count, bool), np.zeros(self._count, bool)
        self._nowhere = np.full((4, takes_part.size), NOWHERE)

        self._stops = np.zeros(self._count, np.intp)  # past each one's last layer
        self._latest_start = np.zeros(self._count, np.intp)  # it is valid only once it has grown back to here
        self._core_ms = np.zeros(takes_part.shape)  # of each core's pieces
        self._rest_ms = np.full(self._count, np.inf)  # of its barrier, and of all the stages after it
        self._tables = np.full(takes_part.shape, _NO_TABLE)  # the first that each core uploads
        self._opened: list[int] = []  # every stop so far, the latest layer first
        self._demands: dict[Storage, _Demand] = {}
        self._unsettled: dict[Storage, _Demand] = {}  # touched since the last layer at which a stage may start
        self._history: dict[int, tuple[NDArray[np.int32], dict[Storage, _Writes]]] = {}  # by layer, for `stage`

    def open(self, stop: int, rest_ms: float) -> None:
        """Begin an empty candidate that ends here for each sharing, in place of that sharing's slowest."""
        self._opened.append(stop)
        times = self._total_ms()
        if len(self._opened) > _NEWEST:
            times[(self._stops < self._opened[-_NEWEST]) & (times < np.inf)] = -1
        chosen = np.arange(0, self._count, _TRIED) + times.reshape(-1, _TRIED).argmax(axis=1)
        self._stops[chosen] = self._latest_start[chosen] = stop
        self._rest_ms[chosen] = self._barrier_ms[chosen] + rest_ms
        self._core_ms[:, chosen], self._tables[:, chosen] = 0, _NO_TABLE

    def prepend(self, index: int, layer: PricedLayer, may_start: bool) -> None:
        """Add a layer to the start of every candidate. Each core gets the piece that writes what it needs."""
        grid = layer.grid
        usage, demand = self._usage[grid.result], self._demand(grid.result, index)
        self._add_shares(usage, demand)
        output = Pattern.of(grid.output, grid.axis)
        pieces = writers(output, usage.pitch, grid.groups, grid.lines).of(demand.touched)
        self._touch(grid.result, index, output, pieces)
        for access in grid.inputs:
            if access.view.storage in self._usage:
                self._touch(access.view.storage, index, Pattern.of(access, grid.axis), pieces)
        has_piece = 1 - pieces[IS_EMPTY]
        boxes = pieces[:IS_EMPTY] * has_piece
        self._history[index] = (boxes.astype(np.int32), self._settle(index) if may_start else {})
        self._charge(layer, boxes, has_piece.reshape(self._core_ms.shape))

    def quickest(self, start: int) -> tuple[float, int, int]:
        """Return the quickest valid candidate's time with all that follows it, its stop, and its number."""
        times = np.where(self._latest_start >= start, self._total_ms(), np.inf)
        candidate = int(times.argmin())
        return float(times[candidate]), int(self._stops[candidate]), candidate

    def stage(self, layers: range, candidate: int) -> Stage:
        """Return the stage that a candidate was when it held these layers."""
        sharing = sharings(self._cores)[candidate // _TRIED]
        stage = Stage(layers, [{} for _ in range(self._cores)], set(), {}, sharing.name)
        for index in layers:
            boxes, settled = self._history[index]
            for own, piece in zip(stage.pieces, rectangles(boxes[:, candidate :: self._count]), strict=True):
                if piece.groups:
                    own[index] = piece
            for storage, writes in settled.items():
                if writes.is_private[candidate] and storage not in stage.private:
                    stage.private.add(storage)
                    if (usage := self._usage[storage]).last_use >= layers.stop:
                        own_shares = self._shares(usage, writes.owner, self._all)[:, :, candidate]
                        stage.copied_out[storage] = rectangles(own_shares)
        return stage

    def _total_ms(self) -> NDArray[np.float64]:
        times: NDArray[np.float64] = self._core_ms.max(axis=0) + self._rest_ms
        return times

    def _by_core(self, boxes: Boxes) -> Boxes:
        return boxes.reshape(4, self._cores, -1)

    def _demand(self, storage: Storage, index: int) -> _Demand:
        """Look a storage up, and clear the columns that new candidates have taken since it was last touched."""
        demand = self._demands.get(storage) or self._demands.setdefault(storage, _Demand(self._nowhere, index))
        if self._opened[-1] <= demand.since:
            kept = self._stops > demand.since
            demand.touched = np.where(kept, self._by_core(demand.touched), NOWHERE).reshape(4, -1)
            if writes := demand.writes:
                demand.writes = _Writes(writes.is_written & kept, writes.is_private & kept, writes.owner)
        demand.since = index
        return demand

    def _touch(self, storage: Storage, index: int, pattern: Pattern, pieces: Boxes) -> None:
        demand = self._unsettled[storage] = self._demand(storage, index)
        demand.touched = np.minimum(demand.touched, footprint(pattern, self._usage[storage].pitch).of(pieces))

    def _add_shares(self, usage: Usage, demand: _Demand) -> None:
        """Give each core its share of a storage, in the candidates that end before it is last used."""
        is_written, is_private, owner = demand.writes or (self._none, self._none, np.zeros_like(self._stops))
        if self._opened[-1] <= usage.last_use and (new := (self._stops <= usage.last_use) & ~is_written).any():
            touched = self._by_core(demand.touched)
            # An undivided storage goes to a core that needs it anyway, or else to the one with the least to do.
            is_unneeded = touched[0] >= NOWHERE
            owner = np.where(new, (self._core_ms + self._left_out + _LAST_RESORT * is_unneeded).argmin(axis=0), owner)
            demand.touched = np.minimum(touched, self._shares(usage, owner, new)).reshape(4, -1)
        demand.writes = _Writes(self._all, is_private, owner)

    def _shares(self, usage: Usage, owner: NDArray[np.intp], wanted: Flags) -> Boxes:
        boxes, is_divided = shares(self._cores, usage.unit, usage.size, _TRIED)
        is_owner = np.arange(self._cores)[:, None] == owner
        return np.where((is_owner | is_divided) & wanted, boxes, NOWHERE)

    def _settle(self, start: int) -> dict[Storage, _Writes]:
        """Decide which of the storages touched lately are private. That matters only where a stage may start."""
        settled = {}
        for storage, demand in self._unsettled.items():
            if demand.writes:
                settled[storage] = demand.writes = self._with_privacy(storage, demand.touched, demand.writes)
            if self._usage[storage].first_use >= start:
                del self._demands[storage]
        self._unsettled = {}
        return settled

    def _with_privacy(self, storage: Storage, touched: Boxes, writes: _Writes) -> _Writes:
        """Make a storage private in the candidates that write it and whose cores meet in it."""
        new = cores_overlap(self._by_core(touched)) & writes.is_written & ~writes.is_private
        if not new.any():
            return writes
        # A private storage starts empty, so the stage must hold all of its writers. A start of -1 rules it out.
        usage = self._usage[storage]
        latest = np.where(self._stops > usage.last_write, usage.first_write, -1)
        np.minimum(self._latest_start, latest, out=self._latest_start, where=new)
        if (copies_out := new & (self._stops <= usage.last_use)).any():
            share = Rectangle(range(usage.size[0]), range(usage.size[1] // self._cores))
            copy = copy_of_share(storage, storage, share, usage.pitch)
            self._core_ms += copies_out * cost.layer_ms(copy, self._target, cores=self._cores)
        return writes._replace(is_private=writes.is_private | new)

    def _charge(self, layer: PricedLayer, pieces: Boxes, has_piece: Boxes) -> None:
        """Add the time of each core's piece, of uploading its table, and of handing its result to a later stage."""
        if layer.crossing_ms:
            self._rest_ms += (self._stops <= layer.last_reader) * layer.crossing_ms
        if cost.is_mostly_overhead(layer.whole_ms, self._target):
            self._core_ms += has_piece * layer.whole_ms
        else:
            portion = layer.grid.portion(*sizes(pieces).astype(np.int64))
            ms = cost.layer_ms(layer.grid.layer, self._target, portion, self._running)
            self._core_ms += has_piece * ms.reshape(has_piece.shape)
        if layer.table is not None:
            uploads = (has_piece > 0) & (self._tables != layer.table)
            self._tables[uploads] = layer.table
            self._core_ms += uploads * self._upload_ms
