"""Lowers the tasks that work in floats. Their kernels take channels in groups, as many as a vector holds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.description import Convolution, Cube, DpuTask, Pooling, PoolTask
from pydelegate.npu.elements import ATOM_BYTES, FLOAT16, FLOAT32, Element
from pydelegate.npu.groups import DEPTHWISE_GROUP_ATOMS
from pydelegate.simulator.constants import read_weights
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.builder import OperationBuilder
from pydelegate.simulator.engines.native.computed import repack_floats
from pydelegate.simulator.engines.native.fields import StructFields, aligned
from pydelegate.simulator.engines.native.passes import average_passes, dpu_passes, plain_ending
from pydelegate.simulator.engines.native.tables import EVERY_BYTE
from pydelegate.simulator.engines.native.tiling import PixelCost, Tiling
from pydelegate.simulator.engines.native.weights import pack_floats, weights_key
from pydelegate.simulator.engines.native.window import InputWindow

_BLOCK_GROUPS = 3  # as in c/float_dense.h
_POOLS = {
    Pooling.AVERAGE: (lib.FLOAT_DEPTHWISE, 0.0),
    Pooling.MAX: (lib.FLOAT_MAX_POOL, -math.inf),
    Pooling.MIN: (lib.FLOAT_MIN_POOL, math.inf),
}


def fetch(builder: OperationBuilder, task: DpuTask) -> StructFields:
    return _operation(builder, lib.FLOAT_FETCH, task, _tiling(builder, task)) | _finish(builder, task)


def from_bytes(builder: OperationBuilder, task: DpuTask, table: NDArray[Any]) -> StructFields:
    """Lower a task that turns bytes into floats. `table` has the result for each of EVERY_BYTE."""
    fields, results = _operation(builder, lib.FLOAT_FETCH, task, _tiling(builder, task)), aligned(table, np.float32)
    if (results == EVERY_BYTE + results[:1]).all():
        return fields | {"floats": plain_ending(float(results[0]))}
    return fields | {"floats": plain_ending(), "table": results}


def convolve(builder: OperationBuilder, task: DpuTask, conv: Convolution) -> list[StructFields]:
    window = InputWindow(conv.kernel, conv.stride, conv.padding, (0, 0), conv.dilation, conv.upsampling)
    finish = _finish(builder, task)
    if conv.depthwise:
        fields = _group_by_group(builder, lib.FLOAT_DEPTHWISE, task, window)
        return [fields | finish | {"stored_weights": builder.cube(_first_taps(conv), FLOAT16)}]

    before = []
    if task.computed_constants:
        weights, repacking = repack_floats(builder, task, conv)
        before.append(repacking)
    else:
        key = weights_key(task, conv), conv.weights_address
        weights = builder.once(key, lambda: pack_floats(read_weights(builder.memory, task), task, conv, builder.isa))
    features = conv.features
    pixel_bytes, surfaces = 2 * features.pixel_bytes, len(features.surfaces)
    cached = surfaces * pixel_bytes * math.prod(window.stride)
    tiling = _tiling(builder, task, PixelCost(weights.live_steps, cached, window.halo, _BLOCK_GROUPS))
    layout = window.fields(features, tiling, pixel_bytes)
    rows, columns = layout["line_stride"] * window.dilation[0], pixel_bytes * window.dilation[1]
    finish["floats"]["live_steps"] = weights.live_steps
    fields = _operation(builder, lib.FLOAT_REDUCTION if weights.reduces else lib.FLOAT_DENSE, task, tiling) | {
        "weights": weights.vectors,
        "step_count": len(weights.steps),
        "window": layout,
        "steps": aligned(weights.steps @ [layout["surface_stride"], rows, columns, FLOAT32.bytes], np.int32),
        "scratch_bytes": surfaces * layout["surface_stride"],
    }
    return [*before, fields | finish]


def pool(builder: OperationBuilder, task: PoolTask) -> StructFields:
    kind, pad = _POOLS[task.method]
    work = average_passes(task) if task.method == Pooling.AVERAGE else plain_ending()
    window = InputWindow(task.kernel, task.stride, task.padding, (0, 0))
    return _group_by_group(builder, kind, task, window) | {"floats": work | {"pad": pad}}


def _elements(task: DpuTask | PoolTask) -> tuple[Element, Element]:
    return (task.element, task.element) if isinstance(task, PoolTask) else (task.types.input, task.types.output)


def _tiling(builder: OperationBuilder, task: DpuTask | PoolTask, cost: PixelCost | None = None) -> Tiling:
    channels = len(task.output.surfaces) * _elements(task)[1].lanes
    return builder.tiling(task.output, ceil_div(channels, builder.isa.lanes), cost)


def _operation(builder: OperationBuilder, kind: int, task: DpuTask | PoolTask, tiling: Tiling) -> StructFields:
    read, written = _elements(task)
    cubes = {"input": builder.cube(task.features, read), "output": builder.cube(task.output, written)}
    return {"kind": kind, **cubes, **tiling.fields}


def _finish(builder: OperationBuilder, task: DpuTask) -> StructFields:
    fields: StructFields = {"floats": dpu_passes(builder.memory, task)}
    if (step := task.elementwise) and not task.table:
        fields["combine"] = getattr(lib, step.combine.name)
        if isinstance(step.operand, Cube):
            fields["operand"] = builder.cube(step.operand, task.types.working)
        else:  # from registers, a float operand can only be zero
            zeros = {"base": np.zeros(ATOM_BYTES, np.int8), "surfaces": np.zeros(1, np.int64)}
            fields["operand"] = zeros | {"count": 1, "element": lib.FLOAT16}
    return fields


def _group_by_group(
    builder: OperationBuilder, kind: int, task: DpuTask | PoolTask, window: InputWindow
) -> StructFields:
    vector, taps = builder.isa.lanes * FLOAT32.bytes, math.prod(window.kernel)
    tiling = _tiling(builder, task, PixelCost(taps, vector * math.prod(window.stride), window.halo))
    layout = window.fields(task.features, tiling, vector)
    rows, columns = np.indices(window.kernel).reshape(2, -1)
    steps = rows * window.dilation[0] * layout["line_stride"] + columns * window.dilation[1] * vector
    return _operation(builder, kind, task, tiling) | {
        "window": layout,
        "steps": aligned(steps, np.int32),
        "step_count": taps,
        "scratch_bytes": layout["surface_stride"] + taps * vector,
    }


def _first_taps(conv: Convolution) -> Cube:
    """Find where each surface's depthwise weights start. The kernels read them there, computed or not."""
    group_bytes = DEPTHWISE_GROUP_ATOMS * math.prod(conv.kernel) * ATOM_BYTES
    places = (divmod(surface, DEPTHWISE_GROUP_ATOMS) for surface in range(conv.weight_channels // FLOAT16.lanes))
    starts = tuple(conv.weights_address + group * group_bytes + within * ATOM_BYTES for group, within in places)
    return Cube(starts, 1, 1, ATOM_BYTES)
