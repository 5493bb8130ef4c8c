"""Scheduling: shares one inference among several cores.

The only barrier between cores is the end of a submit. So the layers, in their order, are cut into *stages* of one
submit each, and within a stage no core may touch a byte that another writes.

Each core is given a *share* of the results that later stages need, such as a band of their rows. It computes that
share and, going backwards, the *piece* of each earlier layer in the stage that the share depends on. Where two cores'
pieces overlap, as at the edge of a band under a 3x3 kernel, both compute the overlap. That layer's *storage*,
the block of memory that holds its result, then becomes *private*: each core has its own, and copies its share out if a
later stage needs it. A longer stage saves barriers and computes more twice, and the search weighs one against the
other. No layer's arithmetic changes, so the results are the same on any number of cores.

    grids.py       how each layer may be cut, and the layer for one piece
    storages.py    which layers write and read each storage
    sharings.py    the ways to divide a result into shares
    boxes.py       rectangles, many at once
    footprints.py  from a piece to the memory that it touches, and back
    candidates.py  the stages that are being tried, with each core's pieces and time
    search.py      chooses the stages

This file writes the chosen stages out as layers. They are not yet tiled or placed, and later passes finish the job:
`allocate` keeps the cores' memory apart, `jobs` cuts long stages and numbers stages and cores afresh, and
`emit/races.py` checks the result. On rocket, `emit/exchange.py` then lists what the host copies at each barrier.
"""

from collections.abc import Iterator, Mapping, Sequence

from pydelegate.compiler.ir.layers import ScheduledTask, Slot
from pydelegate.compiler.ir.views import Storage
from pydelegate.compiler.lower.basics import COPY
from pydelegate.compiler.passes.schedule.candidates import Stage
from pydelegate.compiler.passes.schedule.grids import Grid, grid_of, layer_of
from pydelegate.compiler.passes.schedule.search import find_stages
from pydelegate.compiler.passes.schedule.storages import Usage, copy_of_share, storage_usage
from pydelegate.compiler.strategy import Proof, Strategy, joined
from pydelegate.compiler.target import Target

SEVERAL_CORES = Strategy(
    "several-cores",
    "Cores that start together each take a band of rows, some of the kernels, or a branch.",
    Proof.COMBINED,
    "Published board results for element-wise tasks and a matrix product on three cores, and on rocket for three "
    "files at once. All tasks are ordinary.",
    otherwise="One core",
)
STRATEGIES = (SEVERAL_CORES,)


def schedule(layers: Sequence[ScheduledTask], cores: int, target: Target) -> list[ScheduledTask]:
    """Return every core's pieces of the layers, by stage and then by core. Returns none if one core is to do it all."""
    if cores == 1 or not target.allows(SEVERAL_CORES):
        return []
    grids = [grid_of(each.layer, target) for each in layers]
    usage = storage_usage(grids)
    scheduled = []
    for number, stage in enumerate(find_stages(grids, usage, cores, target)):
        if not stage.pieces:
            scheduled += [layers[index]._replace(slot=Slot(number, 0)) for index in stage.layers]
        for core in range(len(stage.pieces)):
            scheduled += _on_core(Slot(number, core, stage.shared_by), stage, layers, grids, usage)
    return scheduled


def _on_core(
    slot: Slot, stage: Stage, layers: Sequence[ScheduledTask], grids: Sequence[Grid], usage: Mapping[Storage, Usage]
) -> Iterator[ScheduledTask]:
    """Yield one core's pieces of a stage. After the last that writes a private storage, its share is copied out."""
    pieces = stage.pieces[slot.core]
    own = {storage: Storage(storage.size) for storage in stage.private}
    last_writers = {grids[index].result: index for index in pieces}
    for index, piece in pieces.items():
        nodes, result = layers[index].nodes, grids[index].result
        strategies = joined(layers[index].strategies, SEVERAL_CORES)
        yield ScheduledTask(layer_of(grids[index], piece, own), nodes, strategies, slot=slot)
        share = stage.copied_out[result][slot.core] if result in stage.copied_out else None
        if share and share.groups and last_writers[result] == index:
            copy = copy_of_share(own[result], result, share, usage[result].pitch)
            yield ScheduledTask(copy, nodes, frozenset({SEVERAL_CORES, COPY}), slot=slot)
