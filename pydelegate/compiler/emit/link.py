"""Lays emitted jobs, constants and bindings out as a Program."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pydelegate.binding import NO_TENSOR, Binding, Features, Piece
from pydelegate.compiler import cost
from pydelegate.compiler.emit import Emitted, EmittedJob
from pydelegate.compiler.lower.boundary import Crossing
from pydelegate.compiler.passes.allocate import ALIGNMENT, MemoryMap
from pydelegate.compiler.passes.lowering import Lowered
from pydelegate.compiler.refusals import MAX_PROGRAM_BYTES, PROGRAM_FITS, PartitionError
from pydelegate.compiler.strategy import Strategy
from pydelegate.compiler.target import Target
from pydelegate.graph import Tensor
from pydelegate.linker import Linker
from pydelegate.program import Job, Program, Region, Task, TaskBody


def link(emitted: Emitted, lowered: Lowered, memory: MemoryMap, target: Target) -> Program:
    linker = Linker(target.kernel)
    linked = [Job(_add_job(job, linker), job.receipt_offset, job.slot.core, job.slot.shared_by) for job in emitted.jobs]
    commands, relocations = linker.finish()
    sizes = {region: max(size, ALIGNMENT) for region, size in memory.sizes.items()}
    sizes[Region.COMMANDS] = commands.nbytes
    if (total := sum(sizes.values())) > MAX_PROGRAM_BYTES:
        raise PartitionError(PROGRAM_FITS.refusal(f"it needs {total >> 20} MiB"))
    constants = np.zeros(sizes[Region.CONSTANTS], np.uint8)
    for offset, data in memory.constants:
        constants[offset : offset + data.size] = data
    return Program(
        target=target.kernel,
        commands=commands,
        relocations=relocations,
        constants=constants,
        sizes=sizes,
        jobs=tuple(linked),
        inputs=_bind(lowered.inputs, memory),
        outputs=_bind(lowered.outputs, memory),
        token_offset=emitted.token_offset,
        alarms=_bind(lowered.alarms, memory),
        chip=target.chip,
    )


def _add_job(job: EmittedJob, linker: Linker) -> tuple[Task, ...]:
    bodies = [TaskBody(writer.words, writer.relocations, writer.enable) for writer, _ in job.tasks]
    tasks = []
    for (writer, task), body, (offset, length) in zip(job.tasks, bodies, linker.add_job(bodies), strict=True):
        origin = (task.nodes, writer.table, _names(task.strategies), task.number, writer.loads_table)
        workload = cost.UPLOAD if writer.loads_table else cost.workload(task.layer)
        tasks.append(Task(offset, length, body, *origin, workload))
    return tuple(tasks)


@lru_cache(1024)
def _names(strategies: frozenset[Strategy]) -> frozenset[str]:
    return frozenset(strategy.name for strategy in strategies)


def _bind(crossings: Sequence[Crossing], memory: MemoryMap) -> tuple[Binding, ...]:
    found: dict[Tensor, tuple[list[Piece], list[Features]]] = {}
    for value, view, own, box in crossings:
        tensor = value.tensor or Tensor(NO_TENSOR, "alarm", value.shape, "float32")
        tensor = tensor.stands_for or tensor
        offset, (pieces, features) = memory.address(view).offset, found.setdefault(tensor, ([], []))
        pieces += [piece._replace(offset=offset + piece.offset) for piece in own]
        features.append(box._replace(offset=offset + box.offset))
    return tuple(
        Binding(
            tensor.index,
            tensor.dtype,
            tensor.shape,
            tuple(pieces),
            tuple(dict.fromkeys(features)),
            _int16_scale(tensor),
        )
        for tensor, (pieces, features) in found.items()
    )


def _int16_scale(tensor: Tensor) -> float:
    return float(tensor.scales[0]) if tensor.dtype == "int16" else 1.0
