"""Finds where the barriers go.

The layers keep their order, and are cut into stages, each for one core or for several. The search walks the layers
from the last, a window at a time, and notes for each the quickest way from there to the window's end.
"""

import itertools
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.ir.views import Storage
from pydelegate.compiler.passes.schedule.pieces import Grid
from pydelegate.compiler.passes.schedule.repeats import repeated
from pydelegate.compiler.passes.schedule.stages import Candidates, Stage
from pydelegate.compiler.passes.schedule.storages import Written
from pydelegate.compiler.passes.schedule.timing import Timing, stage_ms, timings, upload_ms
from pydelegate.compiler.target import Target

# Tiling and allocation come later, so times here are a few percent off. A smaller gain might turn out a loss.
_LEAST_GAIN = 0.05
_TINY = 0.15  # of a barrier; shorter work gets no stage of its own to try, which halves the search for a transformer
# Layers that are searched together: more than most networks have, and three of DeiT's blocks. Each takes some 5 kB.
_WINDOW, _LONGEST_WINDOW = 288, 2048


class _Way(NamedTuple):
    """From some layer to the end, by its first stage."""

    ms: float
    stop: int
    candidate: int | None = None  # None: on one core
    table: int | None = None  # on one core, the first that it loads


def find_stages(grids: Sequence[Grid], written: Mapping[Storage, Written], cores: int, target: Target) -> list[Stage]:
    """None at all, where one core is about as quick."""
    times, unshared = timings(grids, target), _Way(stage_ms(target, 1), len(grids))
    for timing in reversed(times):
        unshared = _preceded(unshared, timing, target)
    if unshared.ms <= stage_ms(target, 2) * 2:
        return []

    def searched(stop: int, count: int) -> list[Stage]:
        """The first stage of a window starts where the window happens to, so it is left to the next."""
        layers, candidates = range(max(stop - count, 0), stop), Candidates(written, cores, target)
        found = _stages(
            _quickest_ways(grids, {index: times[index] for index in layers}, candidates, target), candidates
        )
        if not layers.start:
            return found
        return found[1:] or (found if count >= _LONGEST_WINDOW else searched(stop, 2 * count))

    stages: list[Stage] = []
    while stop := stages[0].layers.start if stages else len(grids):
        stages[:0] = repeated(stages, grids, written) or searched(stop, _WINDOW)
    return _joined(stages) if sum(stage.ms for stage in stages) < unshared.ms * (1 - _LEAST_GAIN) else []


def _stages(best: Mapping[int, _Way], candidates: Candidates) -> list[Stage]:
    stages, start = [], min(best)
    while (way := best[start]).stop > start:
        layers = range(start, way.stop)
        stage = Stage.on_one_core(layers) if way.candidate is None else candidates.recall(layers, way.candidate)
        stages.append(stage._replace(ms=way.ms - best[way.stop].ms))
        start = way.stop
    return stages


def _joined(stages: Sequence[Stage]) -> list[Stage]:
    """One core needs no barrier between two of its own stages."""
    joined: list[Stage] = []
    for stage in stages:
        if joined and not (stage.pieces or joined[-1].pieces):
            stage = Stage.on_one_core(range(joined.pop().layers.start, stage.layers.stop))
        joined.append(stage)
    return joined


def _quickest_ways(
    grids: Sequence[Grid], times: dict[int, Timing], candidates: Candidates, target: Target
) -> dict[int, _Way]:
    starts, stop, by_time = _starts(grids, times, target), max(times) + 1, attrgetter("ms")
    best, alone = {stop: _Way(0, stop)}, _Way(np.inf, stop)
    for index, timing in reversed(times.items()):
        if after := best.get(index + 1):
            candidates.open(index + 1, after.ms)
            alone = min(alone, _Way(after.ms + stage_ms(target, 1), index + 1), key=by_time)
        candidates.prepend(index, grids[index], timing, index in starts)
        alone = _preceded(alone, timing, target)
        if index in starts:
            best[index] = min(alone, _Way(*candidates.quickest(index)), key=by_time)
    return best


def _starts(grids: Sequence[Grid], times: dict[int, Timing], target: Target) -> set[int]:
    """Where a stage may start. It takes in all the writers of a storage, and any tiny layers that come before it."""
    starts, since = {min(times)}, 0.0
    for index, following in itertools.pairwise(times):
        since += times[index].whole_ms
        if since >= _TINY * stage_ms(target, 1) and grids[index].result is not grids[following].result:
            starts.add(following)
            since = 0
    return starts


def _preceded(way: _Way, timing: Timing, target: Target) -> _Way:
    """By one more layer on its one core."""
    if timing.table in (None, way.table):
        return _Way(way.ms + timing.whole_ms, way.stop, None, way.table)
    return _Way(way.ms + timing.whole_ms + upload_ms(target), way.stop, None, timing.table)
