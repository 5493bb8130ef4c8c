"""Handles dense weights that another task writes. An operation of c/repack.h repacks them ahead of each use."""

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.access import arrays_read
from pydelegate.npu.description import Convolution, Cube, DpuTask, PerChannel
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.simulator.constants import arrange_weights
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.builder import OperationBuilder
from pydelegate.simulator.engines.native.fields import Declined, StructFields, aligned
from pydelegate.simulator.engines.native.tiling import PixelCost
from pydelegate.simulator.engines.native.weights import (
    MATRIX_STEPS,
    FloatWeights,
    RepackedWeights,
    suits_matrix_unit,
    weights_key,
    with_zeros,
)
from pydelegate.simulator.engines.reference.windows import is_reduction

_GATHER_STEPS = 16  # a gather takes about as long as this many dot products


def repack_floats(builder: OperationBuilder, task: DpuTask, conv: Convolution) -> tuple[FloatWeights, StructFields]:
    lanes = builder.isa.lanes

    def make() -> tuple[FloatWeights, NDArray[np.int32]]:
        places, steps = _places(task, conv, lanes), _steps(conv, task.types.input.lanes, 1)
        vectors = aligned(np.zeros((len(places), len(steps), lanes), np.float32), np.float32)
        return FloatWeights(vectors, steps, len(steps), is_reduction(task)), places

    weights, places = builder.once(weights_key(task, conv), make)
    fields = {"weights": weights.vectors, "step_count": len(weights.steps)}
    return weights, _operation(builder, lib.REPACK_FLOATS, task, conv, places) | fields


def repack_bytes(builder: OperationBuilder, task: DpuTask, conv: Convolution) -> tuple[RepackedWeights, StructFields]:
    """Build the repacking of 8-bit weights.

    Of the per-channel operands, only BS's addends can be read for each run. The caller adds the starts.
    """
    addend = task.bs.addend if task.bs and isinstance(task.bs.addend, PerChannel) else None
    if conv.depthwise or len(arrays_read(task)) > 1 + bool(addend):
        raise Declined
    isa, offset = builder.isa, conv.weight_offset
    assert isinstance(offset, int)

    def make() -> tuple[RepackedWeights, NDArray[np.int32]]:
        places, steps = _places(task, conv, ATOM_BYTES), _steps(conv, ATOM_BYTES, isa.step_items)
        channels, terms = len(places) * ATOM_BYTES, len(steps) * isa.step_items
        for_matrix_unit = suits_matrix_unit(conv, len(steps), isa)
        if for_matrix_unit and (idle := -len(steps) % MATRIX_STEPS):
            atoms = idle * isa.step_items // ATOM_BYTES
            places, steps = aligned(with_zeros(places + 1, atoms, 1) - 1, np.int32), with_zeros(steps, idle)
        fields = {"weights": aligned(np.zeros((channels, len(steps)), np.int32), np.int32), "step_count": len(steps)}
        if offset:
            fields["weight_offsets"] = aligned(np.full(channels, offset), np.int32)
            fields["step_masks"] = aligned(np.arange(len(steps) * isa.step_items) < terms, isa.item)
        starts, sum_bound = -isa.feature_bias * offset * terms, 128 * (128 + abs(offset)) * terms
        return RepackedWeights(
            fields, steps, np.full(channels, starts), np.full(channels, sum_bound), for_matrix_unit
        ), places

    weights, places = builder.once((weights_key(task, conv), offset), make)
    fields = _operation(builder, lib.REPACK_BYTES, task, conv, places) | weights.fields
    fields["window"] = {"flip": -isa.feature_bias}
    if addend:
        fields["operand"] = builder.cube(arrays_read(task)[1])
    return weights, fields


def _operation(
    builder: OperationBuilder, kind: int, task: DpuTask, conv: Convolution, places: NDArray[np.int32]
) -> StructFields:
    stored = Cube.of_bytes(conv.weights_address, conv.weight_bytes)
    tiling = builder.tiling(stored, len(places), PixelCost(places.shape[1] * ATOM_BYTES // 4 * _GATHER_STEPS))
    return {
        "kind": kind,
        "output": {"height": 1, "width": 1},
        "stored_weights": builder.cube(stored, task.types.input),
        "weight_places": places,
        **tiling.fields,
    }


def _places(task: DpuTask, conv: Convolution, lanes: int) -> NDArray[np.int32]:
    """Return the offset of each atom of weights: [group of kernels][input surface, row, column][kernel]."""
    if conv.features.pixel_bytes != ATOM_BYTES:
        raise Declined
    element = task.types.input
    # Kernels past the last come out as zeros, so the atoms are numbered from one.
    numbers = np.arange(1, conv.weight_bytes // ATOM_BYTES + 1, dtype=np.int32).repeat(element.lanes)
    offsets = (arrange_weights(numbers, task)[..., :: element.lanes] - 1) * ATOM_BYTES
    kernels = offsets.transpose(0, 3, 1, 2).reshape(len(offsets), -1)
    kernels = np.pad(kernels, [(0, -len(kernels) % lanes), (0, 0)], constant_values=-1)
    return aligned(kernels.reshape(-1, lanes, kernels.shape[1]).transpose(0, 2, 1), np.int32)


def _steps(conv: Convolution, atom_items: int, step_items: int) -> NDArray[np.intp]:
    """List every (input surface, kernel row, kernel column, first item)."""
    shape = len(conv.features.surfaces), *conv.kernel, atom_items // step_items
    return np.argwhere(np.ones(shape, bool)) * np.array([1, 1, 1, step_items], np.intp)
