"""Lays emitted jobs, constants and bindings out as a Program."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from pydelegate.binding import NO_TENSOR, Binding, Features, Piece
from pydelegate.compiler import cost, host_cost
from pydelegate.compiler.emit import Emitted, EmittedJob
from pydelegate.compiler.emit.head import HeadWriter
from pydelegate.compiler.ir.access import reads
from pydelegate.compiler.ir.layers import ScheduledTask
from pydelegate.compiler.ir.spans import Part
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.lower.boundary import Crossing, cross_out
from pydelegate.compiler.passes.allocate import ALIGNMENT, MemoryMap
from pydelegate.compiler.passes.lowering import Lowered
from pydelegate.compiler.refusals import MAX_PROGRAM_BYTES, PROGRAM_FITS, PartitionError
from pydelegate.compiler.rewrites.edges import is_light
from pydelegate.compiler.strategy import Strategy
from pydelegate.compiler.target import Target
from pydelegate.graph import Tensor
from pydelegate.head import HostHead
from pydelegate.linker import Linker
from pydelegate.program import Job, Program, Region, Task, TaskBody


def link(emitted: Emitted, lowered: Lowered, memory: MemoryMap, target: Target) -> Program:
    linker = Linker(target.kernel)
    linked = [
        Job(_add_job(job, linker), job.receipt_offset, job.slot.core, job.slot.shared_by, job.slot.file)
        for job in emitted.jobs
    ]
    commands, relocations = linker.finish()
    sizes = {region: max(size, ALIGNMENT) for region, size in memory.sizes.items()}
    sizes[Region.COMMANDS] = commands.nbytes
    if (total := sum(sizes.values())) > MAX_PROGRAM_BYTES:
        raise PartitionError(PROGRAM_FITS.refusal(f"it needs {total >> 20} MiB"))
    constants = np.zeros(sizes[Region.CONSTANTS], np.uint8)
    for offset, data in memory.constants:
        constants[offset : offset + data.size] = data
    outputs, head = _outputs_and_head(lowered, memory)
    return Program(
        target=target.kernel,
        commands=commands,
        relocations=relocations,
        constants=constants,
        sizes=sizes,
        jobs=tuple(linked),
        inputs=_bind(lowered.inputs, memory),
        outputs=outputs,
        token_offset=emitted.token_offset,
        alarms=_bind(lowered.alarms, memory),
        chip=target.chip,
        head=head,
    )


def _outputs_and_head(lowered: Lowered, memory: MemoryMap) -> tuple[tuple[Binding, ...], HostHead | None]:
    edges = lowered.edges
    outputs = {binding.tensor: binding for binding in _bind(lowered.outputs, memory)}
    copied_bytes = host_cost.head_bytes(edges.head, [part for parts in edges.outputs.values() for part in parts])
    if not copied_bytes:
        return tuple(outputs.values()), None
    writer = HeadWriter(lowered, memory)
    for value, parts in edges.outputs.items():
        empty = _binding(_tensor_of(value), (), ())
        outputs[empty.tensor] = replace(outputs.get(empty.tensor, empty), computed=tuple(writer.computed_pieces(parts)))
    sources = _bind([cross_out(value, Part.whole(value), placed) for value, placed in lowered.places.items()], memory)
    nodes = tuple(index for node in edges.last_nodes if not is_light(node) for index in node.origins)
    head = HostHead(tuple(writer.tasks), writer.size, tuple(writer.constants), sources, nodes, copied_bytes)
    return tuple(outputs.values()), head


def _add_job(job: EmittedJob, linker: Linker) -> tuple[Task, ...]:
    bodies = [TaskBody(writer.words, writer.relocations, writer.enable) for writer, _ in job.tasks]
    tasks, siblings = [], _first_siblings([task for _, task in job.tasks])
    for (writer, task), body, (offset, length) in zip(job.tasks, bodies, linker.add_job(bodies), strict=True):
        origin = (task.nodes, writer.table, _names(task.strategies), task.number, writer.loads_table)
        workload = cost.UPLOAD if writer.loads_table else cost.workload(task.layer)
        tasks.append(Task(offset, length, body, *origin, workload, siblings[task.number]))
    return tuple(tasks)


def _first_siblings(tasks: Sequence[ScheduledTask]) -> dict[int, int]:
    """Map each layer's number to that of its first sibling. No sibling reads the tensor that they all write."""
    firsts, previous = dict[int, int](), None
    for task in tasks:
        if task.number not in firsts:
            storage = task.layer.output.storage
            is_apart = all(view.storage is not storage for view in reads(task.layer))
            kind = (storage, task.nodes, task.strategies) if is_apart else None
            firsts[task.number] = next(reversed(firsts.values())) if kind and kind == previous else task.number
            previous = kind
    return firsts


@lru_cache(1024)
def _names(strategies: frozenset[Strategy]) -> frozenset[str]:
    return frozenset(strategy.name for strategy in strategies)


def _bind(crossings: Sequence[Crossing], memory: MemoryMap) -> tuple[Binding, ...]:
    found: dict[Tensor, tuple[list[Piece], list[Features]]] = {}
    for crossing in crossings:
        offset, box = memory.address(crossing.view).offset, crossing.features
        pieces, features = found.setdefault(_tensor_of(crossing.tensor), ([], []))
        pieces += crossing.pieces_at(offset)
        features.append(box._replace(offset=offset + box.offset))
    return tuple(_binding(tensor, pieces, features) for tensor, (pieces, features) in found.items())


def _tensor_of(value: Value) -> Tensor:
    tensor = value.tensor or Tensor(NO_TENSOR, "alarm", value.shape, "float32")
    return tensor.stands_for or tensor


def _binding(tensor: Tensor, pieces: Sequence[Piece], features: Sequence[Features]) -> Binding:
    scale = float(tensor.scales[0]) if tensor.dtype == "int16" else 1.0
    return Binding(tensor.index, tensor.dtype, tensor.shape, tuple(pieces), tuple(dict.fromkeys(features)), scale)
