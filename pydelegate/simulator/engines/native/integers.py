"""Lowers the tasks that work on 8-bit integers."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.description import Convolution, Cube, DpuTask, PerChannel, Pooling, PoolTask
from pydelegate.npu.elements import ATOM_BYTES, INT8, Element
from pydelegate.simulator.constants import read_weights
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.builder import OperationBuilder
from pydelegate.simulator.engines.native.computed import repack_bytes
from pydelegate.simulator.engines.native.fields import Declined, StructFields, aligned
from pydelegate.simulator.engines.native.scaling import find_scaling
from pydelegate.simulator.engines.native.stepwise import average_stages, channel_values, dpu_stages
from pydelegate.simulator.engines.native.tiling import QUAD, PixelCost, RowsColumns, Tiling
from pydelegate.simulator.engines.native.weights import RepackedWeights, pack_dense, pack_depthwise, weights_key
from pydelegate.simulator.engines.native.window import InputWindow, converter_table

STEP_BYTES = 4 * ATOM_BYTES
_WIDEST_BLOCK = 3  # BLOCK_SURFACES of c/avx512.c; the other sets take one
_MATRIX_GAIN = 4  # the matrix unit takes about this many steps in the time of one dot product


def fetch(builder: OperationBuilder, task: DpuTask) -> StructFields:
    if task.computed_constants:
        raise Declined
    surfaces = _surfaces(task.output, task.types.output)
    starts, sum_bound = np.zeros(surfaces * ATOM_BYTES, np.int64), np.full(surfaces * ATOM_BYTES, 128, np.int64)
    tiling = builder.tiling(task.output, surfaces)
    fields = _operation(builder, lib.FETCH, task.features, task.output, task.types.output, tiling)
    return fields | _finish(builder, task, starts, sum_bound)


def convolve(builder: OperationBuilder, task: DpuTask, conv: Convolution) -> list[StructFields]:
    window = InputWindow(conv.kernel, conv.stride, conv.padding, conv.pad_values, conv.dilation, conv.upsampling)
    before = []
    if task.computed_constants:
        weights, repacking = repack_bytes(builder, task, conv)
        before.append(repacking)
    else:
        sharing = _sharing(builder, window, task.output) if conv.depthwise else 1
        key = weights_key(task, conv), conv.weights_address, conv.weight_offset, sharing
        weights = builder.once(key, lambda: _pack(builder, task, conv, sharing))
    kernel = _depthwise if conv.depthwise else _dense
    fields = kernel(builder, conv.features, task.output, task.types.output, window, weights)
    if conv.converter:
        fields["window"]["converter"] = converter_table(conv.converter)
    fields |= _finish(builder, task, weights.starts, weights.sum_bound)
    for repacking in before:
        repacking |= {"fixed_starts": aligned(fields["starts"], np.int32), "starts": fields["starts"]}
        repacking["addend_limit"] = fields.get("addend_limit", 0)
    return [*before, fields]


def pool(builder: OperationBuilder, task: PoolTask) -> StructFields:
    pad = {Pooling.AVERAGE: task.pad_value, Pooling.MAX: -128, Pooling.MIN: 127}[task.method]
    window, surfaces = InputWindow(task.kernel, task.stride, task.padding, (pad, pad)), len(task.output.surfaces)
    if task.method == Pooling.AVERAGE:
        channels = surfaces * ATOM_BYTES
        stored, offsets = np.ones((*task.kernel, channels), np.int8), np.zeros(channels, np.int32)
        ones = pack_depthwise(stored, offsets, _sharing(builder, window, task.output), builder.isa)
        fields = _depthwise(builder, task.features, task.output, INT8, window, ones)
        return fields | average_stages(task) | {"starts": aligned(ones.starts, np.int32)}
    cost = PixelCost(math.prod(task.kernel), ATOM_BYTES * math.prod(task.stride), window.halo)
    tiling = builder.tiling(task.output, surfaces, cost)
    layout = window.fields(task.features, tiling, ATOM_BYTES)
    kind = lib.MAX_POOL if task.method == Pooling.MAX else lib.MIN_POOL
    fields = _operation(builder, kind, task.features, task.output, INT8, tiling)
    return fields | {"window": layout, "scratch_bytes": layout["surface_stride"]}


def _surfaces(output: Cube, element: Element) -> int:
    """Count a task's surfaces as the kernels do: in sixteens of channels, however wide the results."""
    return ceil_div(len(output.surfaces) * element.lanes, ATOM_BYTES)


def _operation(
    builder: OperationBuilder, kind: int, features: Cube, output: Cube, element: Element, tiling: Tiling
) -> StructFields:
    return {"kind": kind, "input": builder.cube(features), "output": builder.cube(output, element), **tiling.fields}


def _finish(
    builder: OperationBuilder, task: DpuTask, starts: NDArray[np.int64], sum_bound: NDArray[np.int64]
) -> StructFields:
    if scaling := find_scaling(builder.memory, task, sum_bound, builder.isa.interpolates):
        fields, starts = scaling.fields, starts + scaling.addends
    elif task.computed_constants and task.bs and isinstance(task.bs.addend, PerChannel):
        raise Declined
    else:
        fields = dpu_stages(builder.memory, task)
    if step := task.elementwise:
        fields["combine"] = getattr(lib, step.combine.name)
        if isinstance(step.operand, Cube):
            fields["operand"] = builder.cube(step.operand)
    return fields | {"starts": aligned(starts, np.int32)}


def _sharing(builder: OperationBuilder, window: InputWindow, output: Cube) -> int:
    """Choose how many neighbouring outputs share their depthwise features: two if a dot product has room."""
    neighbours = window.stride[1] == window.dilation[1] == 1 and output.width % 2 == 0
    return 2 if neighbours and window.kernel[1] % builder.isa.step_items else 1


def _pack(builder: OperationBuilder, task: DpuTask, conv: Convolution, sharing: int) -> RepackedWeights:
    stored, offsets = read_weights(builder.memory, task), channel_values(builder.memory, conv.weight_offset, task)
    if conv.depthwise:
        return pack_depthwise(stored, offsets, sharing, builder.isa)
    return pack_dense(stored, offsets, conv, builder.isa)


def _dense(
    builder: OperationBuilder,
    features: Cube,
    output: Cube,
    element: Element,
    window: InputWindow,
    weights: RepackedWeights,
) -> StructFields:
    item, surfaces = builder.isa.item_bytes, len(features.surfaces)
    pixel_bytes = features.pixel_bytes * item
    cached = surfaces * pixel_bytes * math.prod(window.stride)
    steps, matrices = len(weights.steps), weights.for_matrix_unit
    cost = PixelCost(steps, cached, window.halo, surface_block=_WIDEST_BLOCK)
    if matrices:  # its window may lie in the second cache, since each part is gathered only once
        cost = PixelCost(steps // _MATRIX_GAIN, cached // _MATRIX_GAIN, window.halo, surface_block=2)
    tiling = builder.tiling(output, _surfaces(output, element), cost)
    layout = window.fields(features, tiling, pixel_bytes, builder.isa.feature_bias)
    rows, columns = layout["line_stride"] * window.dilation[0], pixel_bytes * window.dilation[1]
    window_bytes = surfaces * layout["surface_stride"]
    return _operation(builder, lib.MATRIX_DENSE if matrices else lib.DENSE, features, output, element, tiling) | {
        **weights.fields,
        "window": layout,
        "steps": aligned(weights.steps @ [layout["surface_stride"], rows, columns, item], np.int32),
        "planes_offset": window_bytes,
        "scratch_bytes": window_bytes + matrices * 2 * steps * STEP_BYTES,
    }


def _depthwise(
    builder: OperationBuilder,
    features: Cube,
    output: Cube,
    element: Element,
    window: InputWindow,
    weights: RepackedWeights,
) -> StructFields:
    window = replace(window, kernel=(window.kernel[0], round_up(window.kernel[1], builder.isa.step_items)))
    # Kernel rows that are a whole number of strides apart read one plane.
    shifts, phases = np.divmod(weights.steps[:, 0] * window.dilation[0], window.stride[0])
    starts = list(zip(phases.tolist(), (weights.steps[:, 1] * window.dilation[1]).tolist(), strict=True))
    extra_rows: dict[RowsColumns, int] = {}
    for start, shift in zip(starts, shifts.tolist(), strict=True):
        extra_rows[start] = max(extra_rows.get(start, 0), shift)

    pixel_bytes = STEP_BYTES // weights.fields["sharing"]
    cached = len(extra_rows) * pixel_bytes + ATOM_BYTES * math.prod(window.stride)
    tiling = builder.tiling(output, _surfaces(output, element), PixelCost(len(starts), cached, window.halo))
    layout = window.fields(features, tiling, ATOM_BYTES, builder.isa.feature_bias)
    # A tile's last quad may reach past its end.
    plane_stride = ((tiling.rows + max(extra_rows.values())) * tiling.columns + QUAD) * pixel_bytes
    plane_offsets = {start: index * plane_stride for index, start in enumerate(extra_rows)}
    planes = [(row * layout["line_stride"] + column * ATOM_BYTES, extra) for (row, column), extra in extra_rows.items()]
    return _operation(builder, lib.DEPTHWISE, features, output, element, tiling) | {
        **weights.fields,
        "window": layout,
        "taps": aligned(np.column_stack([[plane_offsets[start] for start in starts], shifts]), np.int32),
        "planes": aligned(planes, np.int32),
        "plane_count": len(planes),
        "column_dilation": window.dilation[1],
        "planes_offset": layout["surface_stride"],
        "plane_stride": plane_stride,
        "scratch_bytes": layout["surface_stride"] + len(planes) * plane_stride,
    }
