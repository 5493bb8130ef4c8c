"""Stages for several cores, many at once.

A stage is fixed by where it ends and by how its results are shared out. Each core computes its share, and from there
backwards all that the share needs, so what two cores need is computed twice. A storage that two would both touch
becomes *private*: each has its own, and copies its share out if a later stage needs that.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.views import Storage
from pydelegate.compiler.passes.schedule.footprints import NOWHERE, Boxes, Loops, footprint, overlap, units
from pydelegate.compiler.passes.schedule.pieces import Grid, Piece
from pydelegate.compiler.passes.schedule.shares import shares, sharings
from pydelegate.compiler.passes.schedule.storages import Written
from pydelegate.compiler.passes.schedule.timing import Timing, copy_ms, stage_ms, upload_ms
from pydelegate.compiler.target import Target

# For each sharing: how many stages are tried at once, and how many of the newest stay whatever they cost so far.
_TRIED, _NEWEST = 12, 6
_NO_TABLE = -1
_AGES_MS = 1e6

Flags = NDArray[np.bool_]


class Stage(NamedTuple):
    layers: range
    pieces: list[dict[int, Piece]]  # for each core, by layer; no core at all if one runs the layers whole
    private: set[Storage]
    shares: dict[Storage, list[Piece]]  # of the private storages that later stages need: surfaces and pixels by core
    shared_by: str = ""
    ms: float = 0  # with its barrier

    @classmethod
    def on_one_core(cls, layers: range) -> "Stage":
        return cls(layers, [], set(), {})


class _Writes(NamedTuple):
    """For each candidate."""

    is_written: Flags
    is_private: Flags
    owner: NDArray[np.intp]  # the core that computes it, where it is not divided


@dataclass
class _Use:
    """A storage's part in the candidates."""

    touched: Boxes
    since: int  # the layer that last changed this; a candidate that ends there or before is newer
    writes: _Writes | None = None


class Candidates:
    """Stages that all start at one layer. Boxes have a column for each core of each: [side, core · candidate]."""

    def __init__(self, written: Mapping[Storage, Written], cores: int, target: Target) -> None:
        self._written, self._cores, self._target = written, cores, target
        takes_part = np.repeat([sharing.parts for sharing in sharings(cores)], _TRIED, axis=0).T > 0
        self._count, active = takes_part.shape[1], takes_part.sum(axis=0).tolist()
        self._idle = np.where(takes_part, 0, np.inf)
        self._rates = np.tile([target.timing.bytes_per_ms(count) for count in active], cores)
        self._barriers = np.array([stage_ms(target, count) for count in active])
        self._firsts, self._core_numbers = np.arange(0, self._count, _TRIED), np.arange(cores)[:, None]
        self._all, self._none = np.ones(self._count, bool), np.zeros(self._count, bool)
        self._nowhere = np.full((4, takes_part.size), NOWHERE)

        self._loads = np.zeros(takes_part.shape)
        self._tables = np.full(takes_part.shape, _NO_TABLE)  # the first that each core loads
        self._stops = np.zeros(self._count, np.intp)
        self._rest = np.full(self._count, np.inf)  # its barrier, and all that follows
        self._latest_start = np.zeros(self._count, np.intp)
        self._opened: list[int] = []
        self._uses: dict[Storage, _Use] = {}
        self._changed: dict[Storage, _Use] = {}  # since the last layer at which a stage may start
        self._history: dict[int, tuple[NDArray[np.int32], dict[Storage, _Writes]]] = {}

    def open(self, stop: int, rest_ms: float) -> None:
        """For each sharing, a stage that ends here takes the place of the slowest."""
        self._opened.append(stop)
        times = self._times()
        if len(self._opened) > _NEWEST:
            times[(self._stops < self._opened[-_NEWEST]) & (times < np.inf)] = -1
        chosen = self._firsts + times.reshape(-1, _TRIED).argmax(axis=1)
        self._stops[chosen] = self._latest_start[chosen] = stop
        self._rest[chosen] = self._barriers[chosen] + rest_ms
        self._loads[:, chosen], self._tables[:, chosen] = 0, _NO_TABLE

    def quickest(self, start: int) -> tuple[float, int, int]:
        """Its time to the end of all layers, where it stops, and its number."""
        times = np.where(self._latest_start >= start, self._times(), np.inf)
        candidate = int(times.argmin())
        return float(times[candidate]), int(self._stops[candidate]), candidate

    def _times(self) -> Boxes:
        times: Boxes = self._loads.max(axis=0) + self._rest
        return times

    def prepend(self, index: int, grid: Grid, timing: Timing, may_start: bool) -> None:
        """Puts a layer at the start of each. Only where one may start need it be known which storages are private."""
        facts, use = self._written[grid.result], self._use(grid.result, index)
        self._share_out(facts, use)
        loops = Loops.of(grid.output, grid.by_columns)
        pieces = units(loops, facts.pitch, grid.groups, grid.lines).pieces(use.touched)
        self._touch(grid.result, use, footprint(loops, facts.pitch).boxes(pieces))
        for access in grid.inputs:
            if read := self._written.get(storage := access.view.storage):
                boxes = footprint(Loops.of(access, grid.by_columns), read.pitch).boxes(pieces)
                self._touch(storage, self._use(storage, index), boxes)
        present = 1 - pieces[4]
        boxes = pieces[:4] * present
        self._history[index] = (boxes.astype(np.int32), self._settle(index) if may_start else {})
        self._charge(timing, boxes, present)

    def _touch(self, storage: Storage, use: _Use, boxes: Boxes) -> None:
        use.touched = np.minimum(use.touched, boxes)
        self._changed[storage] = use

    def _settle(self, start: int) -> dict[Storage, _Writes]:
        writes = {}
        for storage, use in self._changed.items():
            if use.writes:
                writes[storage] = use.writes = self._parted(self._written[storage], use.touched, use.writes)
            if self._written[storage].first_use >= start:
                del self._uses[storage]
        self._changed = {}
        return writes

    def _charge(self, timing: Timing, boxes: Boxes, present: Boxes) -> None:
        if timing.whole_ms <= 2 * timing.cost.task_ms:  # most of it is the task's start, which any piece takes too
            self._loads += present.reshape(self._loads.shape) * timing.whole_ms
        else:
            groups, lines = -(boxes[:2] + boxes[2:])
            self._loads += (timing.cost.ms(groups, lines, self._rates) * present).reshape(self._loads.shape)
        if timing.table is not None:
            uploads = (present.reshape(self._loads.shape) > 0) & (self._tables != timing.table)
            self._tables[uploads] = timing.table
            self._loads += uploads * upload_ms(self._target)

    def _use(self, storage: Storage, index: int) -> _Use:
        """With nothing left in it of the candidates that others have replaced."""
        use = self._uses.get(storage) or self._uses.setdefault(storage, _Use(self._nowhere, index))
        if self._opened[-1] <= use.since:
            kept = self._stops > use.since
            use.touched = np.where(kept, self._by_core(use.touched), NOWHERE).reshape(4, -1)
            if writes := use.writes:
                use.writes = _Writes(writes.is_written & kept, writes.is_private & kept, writes.owner)
        use.since = index
        return use

    def _by_core(self, boxes: Boxes) -> Boxes:
        return boxes.reshape(4, self._cores, -1)

    def _share_out(self, facts: Written, use: _Use) -> None:
        """In a stage that ends before a storage's last use, every part of it must be some core's."""
        is_written, is_private, owner = use.writes or (self._none, self._none, self._stops)
        if self._opened[-1] <= facts.last_use and (new := (self._stops <= facts.last_use) > is_written).any():
            touched = self._by_core(use.touched)
            # A core that needs the storage anyway comes first.
            least_busy = (self._loads + self._idle + _AGES_MS * (touched[0] >= NOWHERE)).argmin(axis=0)
            owner = np.where(new, least_busy, owner)
            use.touched = np.minimum(touched, self._shares(facts, owner, new)).reshape(4, -1)
        use.writes = _Writes(self._all, is_private, owner)

    def _shares(self, facts: Written, owner: NDArray[np.intp], wanted: Flags) -> Boxes:
        boxes, is_divided = shares(self._cores, facts.steps, facts.stops, _TRIED)
        return np.where(((self._core_numbers == owner) | is_divided) & wanted, boxes, NOWHERE)

    def _parted(self, facts: Written, touched: Boxes, writes: _Writes) -> _Writes:
        """Makes a storage private where cores meet in it. The stage must then hold all of its writers."""
        new = (overlap(self._by_core(touched)) & writes.is_written) > writes.is_private
        if not new.any():
            return writes
        latest = np.where(self._stops > facts.last_write, facts.first_write, -1)
        np.minimum(self._latest_start, latest, out=self._latest_start, where=new)
        atoms = facts.stops[0] * facts.stops[1] / self._cores
        self._loads += (new & (self._stops <= facts.last_use)) * copy_ms(atoms, self._target, self._cores)
        return writes._replace(is_private=writes.is_private | new)

    def recall(self, layers: range, candidate: int) -> Stage:
        """The stage that a candidate was when it held these layers."""
        sharing = sharings(self._cores)[candidate // _TRIED]
        stage = Stage(layers, [{} for _ in range(self._cores)], set(), {}, sharing.name)
        for index in layers:
            boxes, writes = self._history[index]
            for own, piece in zip(stage.pieces, _rectangles(boxes[:, candidate :: self._count]), strict=True):
                if piece.groups:
                    own[index] = piece
            for storage, (_, is_private, owner) in writes.items():
                if is_private[candidate] and storage not in stage.private:
                    stage.private.add(storage)
                    if (facts := self._written[storage]).last_use >= layers.stop:
                        stage.shares[storage] = _rectangles(self._shares(facts, owner, self._all)[:, :, candidate])
        return stage


def _rectangles(boxes: NDArray[Any]) -> list[Piece]:
    sides = boxes.T.astype(np.int64).tolist()
    return [Piece(range(left, -right), range(top, -bottom)) for left, top, right, bottom in sides]
