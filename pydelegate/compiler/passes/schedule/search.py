"""Chooses where the barriers go, by dynamic programming.

The search walks the layers from the last to the first. For each it notes the quickest *route*: the stages from that
layer to the end. A route is a first stage, on one core or one of the candidates for several, followed by the route
already noted for the layer at which that stage stops. A long network is searched a *window* of layers at a time, from
its end, which bounds the memory.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from pydelegate.compiler import cost
from pydelegate.compiler.ir.access import table_of
from pydelegate.compiler.ir.layers import Elementwise
from pydelegate.compiler.ir.views import Storage
from pydelegate.compiler.passes.schedule.candidates import Candidates, PricedLayer, Stage
from pydelegate.compiler.passes.schedule.grids import Grid
from pydelegate.compiler.passes.schedule.storages import Usage
from pydelegate.compiler.target import Target
from pydelegate.program import Region

_TINY = 0.15  # of a barrier; shorter work gets no stage of its own to try, which halves the search for a transformer
# Layers that are searched together: more than most networks have, and three of DeiT's blocks. Each takes some 5 kB.
_WINDOW, _LONGEST_WINDOW = 288, 2048


class _Route(NamedTuple):
    """The stages from some layer to the end of the window, known by the first of them."""

    ms: float  # of them all
    stop: int  # the layer at which the second begins
    candidate: int | None = None  # None if the first runs on one core
    table: int | None = None  # in that case, the first table that it uploads


def find_stages(grids: Sequence[Grid], usage: Mapping[Storage, Usage], cores: int, target: Target) -> list[Stage]:
    """Split the layers into stages for several cores. Returns no stages if one core is about as quick."""
    layers, one_core = _priced(grids, usage, cores, target), _Route(cost.stage_ms(target, 1), len(grids))
    for layer in reversed(layers):
        one_core = _extended(one_core, layer, target)
    if one_core.ms <= 2 * cost.shared_stage_ms(target, 2):  # too short to repay a barrier
        return []

    stages: list[Stage] = []
    stop, size = len(layers), _WINDOW
    while stop:
        window = range(max(stop - size, 0), stop)
        found = _search(layers, window, Candidates(usage, cores, target), target)
        if window.start and len(found) == 1 and size < _LONGEST_WINDOW:
            size *= 2  # one stage fills the window, and might be longer still
            continue
        # A window's first stage starts only where the window happens to, so its layers are left to the next window.
        stages[:0] = found[1:] if window.start and len(found) > 1 else found
        stop, size = stages[0].layers.start, _WINDOW
    gains = sum(stage.ms for stage in stages) < one_core.ms * (1 - cost.LEAST_GAIN_FROM_CORES)
    return _joined(stages) if gains else []


def _priced(grids: Sequence[Grid], usage: Mapping[Storage, Usage], cores: int, target: Target) -> list[PricedLayer]:
    tables: dict[bytes, int] = {}
    priced = []
    for index, grid in enumerate(grids):
        layer, table = grid.layer, table_of(grid.layer)
        is_dropped = isinstance(layer, Elementwise) and layer.merge is not None  # most likely, by allocation
        number = None if table is None else tables.setdefault(table.tobytes(), len(tables))
        whole_ms, result = 0 if is_dropped else float(cost.layer_ms(layer, target)), usage[grid.result]
        # The host fetches an output however the stages fall.
        may_cross = index == result.last_write and grid.result.region is Region.SCRATCH
        crossing_ms = cost.crossing_stages_ms(grid.result.size, target, cores) if may_cross else 0
        priced.append(PricedLayer(grid, whole_ms, number, result.last_use, crossing_ms))
    return priced


def _search(layers: Sequence[PricedLayer], window: range, candidates: Candidates, target: Target) -> list[Stage]:
    """Return the quickest stages for the layers of one window."""
    starts, by_time = _possible_starts(layers, window, target), attrgetter("ms")
    routes = {window.stop: _Route(0, window.stop)}
    on_one_core = _Route(math.inf, window.stop)  # the quickest of the routes whose first stage has one core
    for index in reversed(window):
        if following := routes.get(index + 1):  # a stage may end after this layer
            candidates.open(index + 1, following.ms)
            new_stage = _Route(following.ms + cost.shared_stage_ms(target, 1), index + 1)
            on_one_core = min(on_one_core, new_stage, key=by_time)
        candidates.prepend(index, layers[index], index in starts)
        on_one_core = _extended(on_one_core, layers[index], target)
        if index in starts:
            routes[index] = min(on_one_core, _Route(*candidates.quickest(index)), key=by_time)

    stages, start = [], window.start
    while start < window.stop:
        route = routes[start]
        own = range(start, route.stop)
        stage = Stage.on_one_core(own) if route.candidate is None else candidates.stage(own, route.candidate)
        stages.append(stage._replace(ms=route.ms - routes[route.stop].ms))
        start = route.stop
    return stages


def _possible_starts(layers: Sequence[PricedLayer], window: range, target: Target) -> set[int]:
    """Return the layers at which a stage may start: not between two writers of one storage, nor after tiny work."""
    starts, since_ms = {window.start}, 0.0
    for index, following in itertools.pairwise(window):
        since_ms += layers[index].whole_ms
        is_new_result = layers[index].grid.result is not layers[following].grid.result
        if is_new_result and since_ms >= _TINY * cost.stage_ms(target, 1):
            starts.add(following)
            since_ms = 0
    return starts


def _extended(route: _Route, layer: PricedLayer, target: Target) -> _Route:
    """Extend a route whose first stage runs on one core backwards, by one more layer on that core."""
    ms = route.ms + layer.whole_ms
    if route.stop <= layer.last_reader:
        ms += layer.crossing_ms
    if layer.table in (None, route.table):
        return route._replace(ms=ms)
    return route._replace(ms=ms + cost.upload_ms(target), table=layer.table)


def _joined(stages: Sequence[Stage]) -> list[Stage]:
    """Join neighbouring stages that both run on one core, which needs no barrier between them."""
    joined: list[Stage] = []
    for stage in stages:
        if joined and not (stage.pieces or joined[-1].pieces):
            previous = joined.pop()
            stage = Stage.on_one_core(range(previous.layers.start, stage.layers.stop), previous.ms + stage.ms)
        joined.append(stage)
    return joined
