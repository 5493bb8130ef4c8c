"""Scheduling: shares the layers among the cores, with a barrier wherever one needs what another has made.

Each layer's arithmetic stays as it is, so the results are the same on any number of cores.
See docs/internals/scheduler.md.
"""

from collections.abc import Iterator, Sequence

from pydelegate.compiler.ir.layers import Elementwise, ScheduledTask, Slot
from pydelegate.compiler.ir.views import Storage, View
from pydelegate.compiler.lower.basics import COPY
from pydelegate.compiler.passes.schedule.pieces import Grid, Piece, grid_of, layer_of
from pydelegate.compiler.passes.schedule.search import find_stages
from pydelegate.compiler.passes.schedule.stages import Stage
from pydelegate.compiler.passes.schedule.storages import Written, written_storages
from pydelegate.compiler.strategy import Proof, Strategy, joined
from pydelegate.compiler.target import Target
from pydelegate.npu.elements import ATOM_BYTES, INT8

SEVERAL_CORES = Strategy(
    "several-cores",
    "Cores that start together each take a band of rows, some of the kernels, or a branch.",
    Proof.COMBINED,
    "Published board results for element-wise tasks and a matrix product on three cores. All tasks are ordinary.",
    otherwise="One core",
)
STRATEGIES = (SEVERAL_CORES,)


def schedule(work: Sequence[ScheduledTask], cores: int, target: Target) -> list[ScheduledTask] | None:
    """In the order of stages, and within each in that of cores. None where one core is to do it all."""
    if cores == 1 or not target.allows(SEVERAL_CORES):
        return None
    grids = [grid_of(each.layer, target) for each in work]
    written = written_storages(grids)
    stages = find_stages(grids, written, cores, target)
    scheduled = []
    for number, stage in enumerate(stages):
        if not stage.pieces:
            scheduled += [work[index]._replace(slot=Slot(number, 0)) for index in stage.layers]
        for core in range(len(stage.pieces)):
            scheduled += _on_core(Slot(number, core, stage.shared_by), stage, work, grids, written)
    return scheduled or None


def _on_core(
    slot: Slot, stage: Stage, work: Sequence[ScheduledTask], grids: Sequence[Grid], written: dict[Storage, Written]
) -> Iterator[ScheduledTask]:
    own = {storage: Storage(storage.size) for storage in stage.private}
    last_writers = {grids[index].result: index for index in stage.pieces[slot.core]}
    for index, piece in stage.pieces[slot.core].items():
        _, nodes, strategies, *_ = work[index]
        yield ScheduledTask(layer_of(grids[index], piece, own), nodes, joined(strategies, SEVERAL_CORES), slot=slot)
        result = grids[index].result
        if (
            result in stage.shares
            and last_writers[result] == index
            and (share := stage.shares[result][slot.core]).groups
        ):
            copy = _copy_out(own[result], result, share, written[result].pitch)
            yield ScheduledTask(copy, nodes, frozenset({SEVERAL_CORES, COPY}), slot=slot)


def _copy_out(private: Storage, shared: Storage, share: Piece, pitch: int) -> Elementwise:
    surfaces, pixels = share
    offset = (surfaces.start * pitch + pixels.start) * ATOM_BYTES
    source = View(private, offset, 1, len(pixels), len(surfaces) * INT8.lanes, len(pixels), pitch, INT8)
    return Elementwise.copy(source, source._replace(storage=shared))
