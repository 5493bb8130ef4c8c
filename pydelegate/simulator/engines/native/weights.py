"""Repacks weights for the kernels: [output surface][step][16 lanes][4 bytes], or in floats [group][step][lane]."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.description import Convolution, DpuTask
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.simulator.engines.native.fields import Declined, StructFields, aligned
from pydelegate.simulator.engines.native.instruction_sets import InstructionSet
from pydelegate.simulator.engines.reference.numbers import widen
from pydelegate.simulator.engines.reference.windows import is_reduction

# A depthwise weight that its offset takes out of range is applied in parts. Three serve every uint8 model.
MAX_PARTS = 3
MATRIX_STEPS = 16  # that the matrix unit takes at once
MIN_MATRIX_STEPS = 16  # from 8 to 24, five 8-bit networks took as long, within the noise of about 5%


@dataclass(frozen=True)
class RepackedWeights:
    fields: StructFields
    steps: NDArray[np.intp]  # for each step, the indices that say where it reads
    starts: NDArray[np.int64]  # for each channel, what cancels the features' bias
    sum_bound: NDArray[np.int64]  # for each channel, a bound on the size of its sum
    for_matrix_unit: bool = False  # the steps then cover whole atoms, and are a multiple of MATRIX_STEPS


@dataclass(frozen=True)
class FloatWeights:
    vectors: NDArray[np.float32]
    steps: NDArray[np.intp]  # as for `pack_dense`
    live_steps: int  # the rest have no weights but zeros
    reduces: bool  # its sums are to be taken as the reference takes them


def weights_key(task: DpuTask, conv: Convolution) -> Hashable:
    """Collect all that the shape of repacked weights depends on."""
    stored = (
        conv.depthwise,
        conv.kernels,
        conv.kernel,
        conv.dilation,
        conv.weight_channels,
        conv.weight_bytes,
        conv.layout,
    )
    return stored, task.types.input, task.channels, len(conv.features.surfaces), conv.features.pixel_bytes


def pack_floats(stored: NDArray[Any], task: DpuTask, conv: Convolution, isa: InstructionSet) -> FloatWeights:
    kernels, rows, columns, _ = stored.shape
    bits = stored.view(np.uint16).reshape(kernels, rows, columns, len(conv.features.surfaces), -1)
    bits = with_zeros(bits.transpose(0, 3, 1, 2, 4), -kernels % isa.lanes)
    steps = np.indices(bits.shape[1:]).reshape(4, -1).T
    bits = bits.reshape(-1, isa.lanes, len(steps))
    live = np.bitwise_or.reduce(bits, axis=(0, 1)) << 1 != 0  # without the sign
    # A kernel that only selects a channel has the same sum in any order.
    reduces = is_reduction(task) and np.count_nonzero(bits << 1, axis=2).max() > 1
    live |= reduces
    live[0] |= not live.any()  # the kernels run at least one step
    if not live.all():
        order = np.argsort(~live, kind="stable")
        steps, bits = steps[order], bits[:, :, order]
    values = widen(bits.view(stored.dtype), task.types.input)
    return FloatWeights(aligned(values.transpose(0, 2, 1), np.float32), steps, int(live.sum()), bool(reduces))


def pack_dense(
    stored: NDArray[np.int8], offsets: NDArray[np.int32], conv: Convolution, isa: InstructionSet
) -> RepackedWeights:
    """Repack a dense convolution's weights. Steps are (input surface, kernel row, kernel column, item)."""
    stored = with_zeros(stored, len(offsets) - len(stored))  # results wider than a byte need not fill a surface
    channels, rows, columns, _ = stored.shape
    pixel = conv.features.pixel_bytes
    whole = stored + offsets[:, None, None, None] if offsets.any() else stored
    limits = np.iinfo(isa.weight)
    fits = limits.min <= whole.min() and whole.max() <= limits.max

    def in_steps(values: NDArray[Any]) -> NDArray[Any]:
        """Rearrange weights as [kernel, surface, row, column, step, item]."""
        if pixel == ATOM_BYTES:
            return values.reshape(len(values), rows, columns, -1, pixel // isa.step_items, isa.step_items).transpose(
                0, 3, 1, 2, 4, 5
            )
        # In a packed image, steps run along the row without regard to where pixels start.
        spread = np.zeros((len(values), rows, columns, conv.dilation[1] * pixel), values.dtype)
        spread[..., :pixel] = values
        line = spread.reshape(len(values), rows, -1)
        line = np.pad(line, ((0, 0), (0, 0), (0, -line.shape[2] % isa.step_items)))
        return line.reshape(len(values), 1, rows, 1, -1, isa.step_items)

    used = in_steps(np.asarray(whole.any(axis=0))[None])[0].any(axis=-1)
    used.flat[0] |= not used.any()  # the kernels run at least one step
    for_matrix_unit = suits_matrix_unit(conv, int(used.sum()), isa)
    if for_matrix_unit:
        used |= used.any(axis=-1, keepdims=True)
    steps = np.argwhere(used) * np.array([1, 1, 1, isa.step_items])
    idle = -len(steps) % MATRIX_STEPS if for_matrix_unit else 0
    # Moving a step's four bytes as one word is much quicker.
    words = np.ascontiguousarray(in_steps((whole if fits else stored).astype(isa.item, copy=False))).view(np.int32)
    words = words.reshape(-1, ATOM_BYTES, used.size).transpose(0, 2, 1)
    fields = {"weights": aligned(with_zeros(words if used.all() else words[:, used.ravel()], idle, 1), np.int32)}
    if not fits:
        fields["weight_offsets"] = aligned(offsets, np.int32)
        fields["step_masks"] = aligned(with_zeros(in_steps(np.ones_like(stored[:1]))[0][used], idle), isa.item)
    weights = _with_sums(fields, with_zeros(steps, idle), whole.reshape(channels, -1), isa)
    return replace(weights, for_matrix_unit=for_matrix_unit)


def suits_matrix_unit(conv: Convolution, steps: int, isa: InstructionSet) -> bool:
    return isa.has_matrix_unit and conv.features.pixel_bytes == ATOM_BYTES and steps >= MIN_MATRIX_STEPS


def with_zeros(values: NDArray[Any], count: int, axis: int = 0) -> NDArray[Any]:
    """Append `count` zeros along an axis."""
    return np.pad(values, [(0, count * (each == axis)) for each in range(values.ndim)]) if count else values


def pack_depthwise(
    stored: NDArray[np.int8], offsets: NDArray[np.int32], sharing: int, isa: InstructionSet
) -> RepackedWeights:
    """Repack depthwise weights.

    Steps are (kernel row, first kernel column), and serve `sharing` neighbouring outputs.
    """
    rows, columns, channels = stored.shape
    whole = stored + offsets
    rest = np.zeros((rows, columns + -columns % isa.step_items, sharing, channels), np.int32)
    for output in range(sharing):
        rest[:, output : output + columns, output] = whole
    limits, parts = np.iinfo(isa.weight), []
    for _ in range(MAX_PARTS):
        parts.append(rest.clip(limits.min, limits.max))
        rest -= parts[-1]
        if not rest.any():
            break
    else:
        raise Declined
    groups = np.reshape(parts, (len(parts), rows, -1, isa.step_items, sharing, channels // ATOM_BYTES, ATOM_BYTES))
    used = groups.any(axis=(3, 4, 5, 6))
    used.flat[0] |= not used.any()
    fields = {"weights": aligned(groups[used].transpose(3, 0, 2, 4, 1), isa.item), "sharing": sharing}
    steps = np.argwhere(used)[:, 1:] * np.array([1, isa.step_items])
    return _with_sums(fields, steps, whole.reshape(-1, channels).T, isa)


def _with_sums(
    fields: StructFields, steps: NDArray[np.intp], kernels: NDArray[Any], isa: InstructionSet
) -> RepackedWeights:
    totals, positive = kernels.sum(axis=1, dtype=np.int64), np.maximum(kernels, 0).sum(axis=1, dtype=np.int64)
    fields["step_count"] = len(steps)
    return RepackedWeights(fields, steps, -isa.feature_bias * totals, 128 * (2 * positive - totals))
