"""Emission: writes each task's commands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.emit.constants import Constants
from pydelegate.compiler.emit.convolution import emit_convolution
from pydelegate.compiler.emit.dpu import append_table, emit_elementwise, emit_transpose, emit_unpool
from pydelegate.compiler.emit.pooling import emit_max_pool
from pydelegate.compiler.emit.task import TaskWriter
from pydelegate.compiler.ir.access import table_of
from pydelegate.compiler.ir.layers import BlockTranspose, Conv, Elementwise, Layer, MaxPool, ScheduledTask, Slot, Unpool
from pydelegate.compiler.ir.views import Storage, View
from pydelegate.compiler.passes.allocate import MemoryMap
from pydelegate.compiler.refusals import Blame
from pydelegate.compiler.target import Target
from pydelegate.npu.elements import INT8
from pydelegate.program import TOKEN_BYTES, Region


class EmittedJob(NamedTuple):
    tasks: list[tuple[TaskWriter, ScheduledTask]]
    receipt_offset: int
    slot: Slot


@dataclass(frozen=True)
class Emitted:
    jobs: list[EmittedJob]
    token_offset: int  # of what each job's last task copies


def emit(jobs: Sequence[Sequence[ScheduledTask]], memory: MemoryMap, target: Target) -> Emitted:
    """Write each job's tasks, with a task before them that uploads a table where needed, and one for the receipt."""
    constants, blame, emitted = Constants(memory), Blame(), []
    token, idle_atoms = _atom(memory, Region.INPUT), dict[int, View]()
    for job in jobs:
        written, loaded = [], None  # another process may have used the core since the last job
        slot = job[0].slot if job else Slot()
        idle = idle_atoms[slot.core] = idle_atoms.get(slot.core) or _atom(memory, Region.SCRATCH)  # each core's own
        for task in job:
            with blame.on(task.nodes):
                table = table_of(task.layer)
                if table is not None and (loaded is None or not np.array_equal(table, loaded)):
                    # As the vendor does: a task that copies an atom onto itself carries the table.
                    written.append((emit_elementwise(Elementwise.copy(idle, idle), constants), task))
                    append_table(written[-1][0], loaded := table)
                written.append((_emit_task(task.layer, constants, target), task))
        receipt = Elementwise.copy(token, _atom(memory, Region.OUTPUT))
        written.append((emit_elementwise(receipt, constants), ScheduledTask(receipt, (), frozenset(), -1)))
        emitted.append(EmittedJob(written, memory.address(receipt.output).offset, slot))
    blame.settle()
    return Emitted(emitted, memory.address(token).offset)


def _atom(memory: MemoryMap, region: Region) -> View:
    storage = Storage(TOKEN_BYTES, region)
    memory.places[storage] = memory.reserve(region, TOKEN_BYTES)
    return View(storage, 0, 1, 1, TOKEN_BYTES, 1, 1, INT8)


def _emit_task(layer: Layer, constants: Constants, target: Target) -> TaskWriter:
    if isinstance(layer, Conv):
        return emit_convolution(layer, constants, target.chip)
    if isinstance(layer, BlockTranspose):
        return emit_transpose(layer, constants)
    if isinstance(layer, Unpool):
        return emit_unpool(layer, constants)
    if isinstance(layer, MaxPool):
        return emit_max_pool(layer, constants.memory)
    return emit_elementwise(layer, constants)
