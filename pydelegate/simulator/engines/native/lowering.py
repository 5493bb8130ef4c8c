"""Turns task descriptions into the operations that the kernels run."""

from dataclasses import replace

import numpy as np

from pydelegate.npu.access import ByteSet, bytes_written, constants_read, is_order_free
from pydelegate.npu.description import (
    SPARE_BYTE,
    ChannelMaxTask,
    Combine,
    Cube,
    Description,
    DpuTask,
    Fetch,
    LaneFill,
    Move,
    MoveTask,
    PoolTask,
    is_unusual,
)
from pydelegate.npu.elements import ATOM_BYTES, BFLOAT16, FLOAT16, INT8, INT16, Element
from pydelegate.simulator.engines.native import floats, integers
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.builder import OperationBuilder
from pydelegate.simulator.engines.native.fields import Declined, StructFields, aligned
from pydelegate.simulator.engines.native.tables import EVERY_BYTE, is_uniform, whole_table
from pydelegate.simulator.engines.native.tiling import atoms_per_item

MAX_SCRATCH_BYTES = 16 << 20  # a bound for each thread, far past what fits the NPU's 384 KiB buffer

_MOVES = {
    (Move.TRANSPOSE, INT8): lib.TRANSPOSE_BYTES,
    (Move.TRANSPOSE, INT16): lib.TRANSPOSE_16_BITS,
    (Move.EXTRACT, INT8): lib.EXTRACT_BYTES,
    (Move.EXTRACT, INT16): lib.EXTRACT_16_BITS,
}


def accepts(task: Description) -> bool:
    """Tell whether the kernels take a task.

    They store each pixel at once, so it must not spoil what it has yet to read.
    """
    if is_unusual(task):
        return False
    if not isinstance(task, DpuTask):
        return is_order_free(task)
    if task.computed_constants and ByteSet.of(constants_read(task)).meets(bytes_written([task])):
        return False
    return _has_kernel(task) and is_order_free(task)


def _has_kernel(task: DpuTask) -> bool:
    types, source, step = task.types, task.source, task.elementwise
    if types.working.is_float:
        if task.table and step and (step.combine, step.operand) != (Combine.MAX, 0):
            return False
        return isinstance(source, Fetch) or types.input in (FLOAT16, BFLOAT16)
    if isinstance(source, Fetch) and is_uniform(task):
        return True
    signed_converter = not isinstance(source, Fetch) and source.converter and source.converter.signed
    return types.input is INT8 and not (task.minus_exp or signed_converter)


def lower(builder: OperationBuilder, task: Description) -> list[StructFields]:
    """Lower a task that `accepts` has passed. Raises Declined if it needs too much memory, or has odd weights."""
    if isinstance(task, MoveTask | ChannelMaxTask):
        return [_move(builder, task)]
    element = task.element if isinstance(task, PoolTask) else task.types.output
    if isinstance(task, PoolTask):
        operations = [(floats if element.is_float else integers).pool(builder, task)]
    elif isinstance(task.source, Fetch):
        repeat = task.source.repeat
        operations = [_fetch(builder, _every_nth_column(task, column, repeat)) for column in range(repeat)]
    else:
        operations = (floats if task.types.working.is_float else integers).convolve(builder, task, task.source)
    if task.fill:
        operations.append(_fill_lanes(builder, task.output, task.fill, element))
    if isinstance(task, DpuTask) and task.spare:
        operations.append(_fill(builder, task.spare, SPARE_BYTE))
    if any(operation.get("scratch_bytes", 0) > MAX_SCRATCH_BYTES for operation in operations):
        raise Declined
    return operations


def _fetch(builder: OperationBuilder, task: DpuTask) -> StructFields:
    types = task.types
    if types.input is types.output and _is_idle(task):
        return builder.bytewise(lib.COPY, task.features, task.output)
    if types.working.is_float:
        return floats.fetch(builder, task)
    if not is_uniform(task):
        return integers.fetch(builder, task)
    table = whole_table(task)
    if types.output.is_float:
        return floats.from_bytes(builder, task, table)
    if types.output is INT16:
        return builder.bytewise(lib.LOOK_UP_HALVES, task.features, task.output) | {"table": table}
    if (table == table[0]).all():
        return _fill(builder, task.output, table[0])
    kind = lib.COPY if (table == EVERY_BYTE).all() else lib.LOOK_UP
    return builder.bytewise(kind, task.features, task.output) | {"table": aligned(table, np.int8)}


def _is_idle(task: DpuTask) -> bool:
    stages = task.bs or task.bn or task.table or task.relu or task.elementwise
    return not stages and (task.out_scale, task.out_shift, task.out_offset) == (1, 0, 0)


def _fill(builder: OperationBuilder, cube: Cube, value: int) -> StructFields:
    return builder.bytewise(lib.FILL, None, cube) | {"table": np.array([value], np.int8)}


def _fill_lanes(builder: OperationBuilder, output: Cube, fill: LaneFill, element: Element) -> StructFields:
    surface, lane = divmod(fill.first, element.lanes)
    kept = np.arange(ATOM_BYTES) < lane * element.bytes
    atom = np.full(element.lanes, fill.bits, f"u{element.bytes}").view(np.int8)
    fields = builder.bytewise(lib.FILL_LANES, None, replace(output, surfaces=output.surfaces[surface:]))
    return fields | {"table": np.array([atom, -kept.astype(np.int8)])}


def _move(builder: OperationBuilder, task: MoveTask | ChannelMaxTask) -> StructFields:
    kind = _MOVES.get((task.move, task.element), lib.STREAM) if isinstance(task, MoveTask) else lib.CHANNEL_MAXIMA
    return {
        "kind": kind,
        "input": builder.cube(task.features, FLOAT16),
        "output": builder.cube(task.output),
        "item_atoms": atoms_per_item(task.features.atoms, task.output.atoms, builder.threads),
    }


def _every_nth_column(task: DpuTask, first: int, step: int) -> DpuTask:
    """Select the columns that one of a pixel's `step` copies goes to."""
    if step == 1:
        return task

    def thinned(cube: Cube) -> Cube:
        surfaces = tuple(address + first * cube.pixel_stride for address in cube.surfaces)
        return replace(cube, surfaces=surfaces, width=cube.width // step, pixel_stride=cube.pixel_stride * step)

    elementwise = task.elementwise
    if elementwise and isinstance(elementwise.operand, Cube):
        elementwise = replace(elementwise, operand=thinned(elementwise.operand))
    return replace(task, source=Fetch(task.features), output=thinned(task.output), elementwise=elementwise)
