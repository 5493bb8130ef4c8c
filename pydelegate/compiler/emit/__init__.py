"""Emission: writes each task's commands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.emit.constants import Constants
from pydelegate.compiler.emit.convolution import emit_convolution
from pydelegate.compiler.emit.dpu import emit_elementwise, emit_table_upload, emit_transpose, emit_unpool
from pydelegate.compiler.emit.pooling import emit_max_pool
from pydelegate.compiler.emit.rk3576 import convolution as rk3576_convolution
from pydelegate.compiler.emit.rk3576 import dpu as rk3576_dpu
from pydelegate.compiler.emit.rk3576 import pooling as rk3576_pooling
from pydelegate.compiler.emit.task import TaskWriter
from pydelegate.compiler.ir.access import table_of
from pydelegate.compiler.ir.layers import BlockTranspose, Conv, Elementwise, Layer, MaxPool, ScheduledTask, Slot, Unpool
from pydelegate.compiler.ir.views import Storage, View
from pydelegate.compiler.passes.allocate import MemoryMap
from pydelegate.compiler.refusals import Blame
from pydelegate.compiler.target import Chip, Target
from pydelegate.npu.elements import INT8
from pydelegate.program import TOKEN_BYTES, Region


class _Emitter(NamedTuple):
    """How one chip's registers are written, for each kind of task."""

    convolution: Callable[[Conv, Constants, Chip], TaskWriter]
    elementwise: Callable[[Elementwise, Constants], TaskWriter]
    max_pool: Callable[[MaxPool, MemoryMap], TaskWriter]
    table_upload: Callable[[View, NDArray[np.int16], Constants], TaskWriter]


_EMITTERS = {
    "rk3588": _Emitter(emit_convolution, emit_elementwise, emit_max_pool, emit_table_upload),
    "rk3576": _Emitter(
        rk3576_convolution.emit_convolution,
        rk3576_dpu.emit_elementwise,
        rk3576_pooling.emit_max_pool,
        rk3576_dpu.emit_table_upload,
    ),
}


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
    token, idle_atoms = _atom(memory, Region.INPUT), dict[tuple[int, int], View]()
    for job in jobs:
        written, loaded = [], None  # another process may have used the core since the last job
        slot = job[0].slot if job else Slot()
        owner = slot.core, slot.file
        idle = idle_atoms[owner] = idle_atoms.get(owner) or _atom(memory, Region.SCRATCH)
        for task in job:
            with blame.on(task.nodes):
                table = table_of(task.layer)
                if table is not None and (loaded is None or not np.array_equal(table, loaded)):
                    written.append((_EMITTERS[target.chip.name].table_upload(idle, loaded := table, constants), task))
                written.append((_emit_task(task.layer, constants, target.chip), task))
        receipt = Elementwise.copy(token, _atom(memory, Region.OUTPUT))
        written.append((_emit_task(receipt, constants, target.chip), ScheduledTask(receipt, (), frozenset(), -1)))
        emitted.append(EmittedJob(written, memory.address(receipt.output).offset, slot))
    blame.settle()
    return Emitted(emitted, memory.address(token).offset)


def _atom(memory: MemoryMap, region: Region) -> View:
    storage = Storage(TOKEN_BYTES, region)
    memory.places[storage] = memory.reserve(region, TOKEN_BYTES)
    return View(storage, 0, 1, 1, TOKEN_BYTES, 1, 1, INT8)


def _emit_task(layer: Layer, constants: Constants, chip: Chip) -> TaskWriter:
    emitter = _EMITTERS[chip.name]
    if isinstance(layer, Conv):
        return emitter.convolution(layer, constants, chip)
    if isinstance(layer, BlockTranspose):  # only the RK3588 has evidence for the strategies that make these two
        return emit_transpose(layer, constants)
    if isinstance(layer, Unpool):
        return emit_unpool(layer, constants)
    if isinstance(layer, MaxPool):
        return emitter.max_pool(layer, constants.memory)
    return emitter.elementwise(layer, constants)
