"""Lays emitted jobs, constants and bindings out as a Program."""

from array import array
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pydelegate.binding import NO_TENSOR, Binding, Features, Piece
from pydelegate.compiler.cost import workload_of
from pydelegate.compiler.emit import Emitted, EmittedJob
from pydelegate.compiler.lower.boundary import Crossing
from pydelegate.compiler.passes.allocate import ALIGNMENT, MemoryMap
from pydelegate.compiler.passes.lowering import Lowered
from pydelegate.compiler.refusals import MAX_PROGRAM_BYTES, PROGRAM_FITS, PartitionError
from pydelegate.compiler.strategy import Strategy
from pydelegate.compiler.target import Target
from pydelegate.graph import Tensor
from pydelegate.npu.alignment import round_up
from pydelegate.npu.commands import TASK_ALIGNMENT, TRAILER_WORDS, WORD_BYTES, Stream, trailer
from pydelegate.npu.timing import Workload
from pydelegate.program import Job, Program, Region, Task


def link(emitted: Emitted, lowered: Lowered, memory: MemoryMap, target: Target) -> Program:
    words = array("Q")
    relocations: dict[Region, list[int]] = {region: [] for region in Region}
    linked = [
        Job(_append(job, words, relocations, target), job.receipt_offset, job.slot.core, job.slot.shared_by)
        for job in emitted.jobs
    ]
    sizes = {region: max(size, ALIGNMENT) for region, size in memory.sizes.items()}
    sizes[Region.COMMANDS] = len(words) * WORD_BYTES
    if (total := sum(sizes.values())) > MAX_PROGRAM_BYTES:
        raise PartitionError(PROGRAM_FITS.refusal(f"it needs {total >> 20} MiB"))
    constants = np.zeros(sizes[Region.CONSTANTS], np.uint8)
    for offset, data in memory.constants:
        constants[offset : offset + data.size] = data
    return Program(
        target=target.kernel,
        commands=np.array(words, np.uint64),
        relocations={region: np.array(indices, np.intp) for region, indices in relocations.items()},
        constants=constants,
        sizes=sizes,
        jobs=tuple(linked),
        inputs=_bind(lowered.inputs, memory),
        outputs=_bind(lowered.outputs, memory),
        token_offset=emitted.token_offset,
        alarms=_bind(lowered.alarms, memory),
    )


def _append(
    job: EmittedJob, words: "array[int]", relocations: dict[Region, list[int]], target: Target
) -> tuple[Task, ...]:
    # PC fetches pairs of words, so a no-op evens out an odd task.
    lengths = [round_up(len(writer.words), 2) + TRAILER_WORDS for writer, _ in job.tasks]
    tasks = []
    for index, (writer, work) in enumerate(job.tasks):
        start, length = len(words), lengths[index]
        end = round_up(start + length, TASK_ALIGNMENT // WORD_BYTES)
        chained = target.kernel.chains_tasks and index + 1 < len(lengths)
        following = Stream(end * WORD_BYTES, lengths[index + 1]) if chained else None
        words += writer.words
        words.extend([0] * (len(writer.words) % 2) + trailer(writer.enable, following) + [0] * (end - start - length))
        for position, region in writer.relocations:
            relocations[region].append(start + position)
        if chained:
            relocations[Region.COMMANDS].append(start + length - TRAILER_WORDS)
        origin = (work.nodes, writer.table, _names(work.strategies), work.number, writer.loads_table)
        workload = Workload(0, length * WORD_BYTES, True) if writer.loads_table else workload_of(work.layer, length)
        tasks.append(Task(start * WORD_BYTES, length, writer.enable, *origin, workload))
    return tuple(tasks)


@lru_cache(1024)
def _names(strategies: frozenset[Strategy]) -> frozenset[str]:
    return frozenset(strategy.name for strategy in strategies)


def _bind(crossings: Sequence[Crossing], memory: MemoryMap) -> tuple[Binding, ...]:
    found: dict[Tensor, tuple[list[Piece], list[Features]]] = {}
    for value, view, own, box in crossings:
        tensor = value.tensor or Tensor(NO_TENSOR, "alarm", value.shape, "float32")
        offset, (pieces, features) = memory.address(view).offset, found.setdefault(tensor, ([], []))
        pieces += [piece._replace(offset=offset + piece.offset) for piece in own]
        features.append(box._replace(offset=offset + box.offset))
    return tuple(
        Binding(tensor.index, tensor.dtype, tensor.shape, tuple(pieces), tuple(dict.fromkeys(features)))
        for tensor, (pieces, features) in found.items()
    )
