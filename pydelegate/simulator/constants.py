"""Reads a task's weights and per-channel operands out of their NPU layouts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.description import OPERAND_BLOCK, Convolution, DpuTask, Operand, PerChannel, WeightLayout
from pydelegate.npu.groups import DEPTHWISE_GROUP_ATOMS, channel_group, kernel_group
from pydelegate.simulator.memory import Memory, as_stored


def read_weights(memory: Memory, task: DpuTask) -> NDArray[Any]:
    """Return a copy of a convolution's weights, in the input's type and without the weight offset.

    Paired weights are summed, and so are int16.
    Dense: [task.channels, rows, columns, input channels]. Depthwise: [rows, columns, task.channels].
    """
    conv = task.source
    assert isinstance(conv, Convolution)
    stored = as_stored(memory.view(conv.weights_address, conv.weight_bytes), task.types.input)
    if conv.layout is WeightLayout.PAIRED:
        first, second = stored.astype(np.int16).reshape(-1, 2, 2).transpose(1, 0, 2)
        stored = (first + np.where(second == -128, 128, second)).ravel()  # so that it can cancel any zero point
    return arrange_weights(stored, task)


def arrange_weights(stored: NDArray[Any], task: DpuTask) -> NDArray[Any]:
    """Arrange values as `read_weights` does, given one of any type for each weight, in the order of memory."""
    conv, element = task.source, task.types.input
    assert isinstance(conv, Convolution)
    taps = conv.kernel[0] * conv.kernel[1]
    if conv.depthwise:
        weights = _ungroup_channels(stored.reshape(1, -1), taps, 1, DEPTHWISE_GROUP_ATOMS * element.lanes)
        return weights[0, :, : task.channels].reshape(*conv.kernel, -1)

    group, chunk = kernel_group(element), channel_group(element)
    channels = len(conv.features.surfaces) * conv.features.pixel_bytes * 8 // element.bits
    if conv.layout is WeightLayout.FOLDED:
        return _unfolded(stored, conv, group, task.channels)[..., :channels]
    whole, rest = divmod(conv.kernels, group)
    split = whole * group * taps * conv.weight_channels
    parts = [np.zeros((task.channels - conv.kernels, taps, conv.weight_channels), stored.dtype)]
    if rest:
        parts.insert(0, _ungroup_channels(stored[split:].reshape(1, -1), taps, rest, chunk))
    if whole:
        parts.insert(0, _ungroup_channels(stored[:split].reshape(whole, -1), taps, group, chunk))
    return np.concatenate(parts)[:, :, :channels].reshape(task.channels, *conv.kernel, channels)


def _unfolded(stored: NDArray[Any], conv: Convolution, group: int, kernels: int) -> NDArray[Any]:
    (rows, columns), size = conv.kernel, len(stored) // conv.kernels
    weights = np.zeros((kernels, rows, columns, conv.weight_channels), stored.dtype)
    for first in range(0, conv.kernels, group):
        lines = stored[first * size : (first + group) * size].reshape(rows, -1, size // rows).transpose(1, 0, 2)
        real = lines[..., : columns * conv.weight_channels]
        weights[first : first + len(lines)] = real.reshape(len(lines), rows, columns, -1)
    return weights


def _ungroup_channels(groups: NDArray[Any], taps: int, kernels: int, chunk: int) -> NDArray[Any]:
    """Turn [group][channel chunk][tap][kernel][channel], the last chunk short, into [kernel][tap][channel]."""
    count, channels = len(groups), groups.shape[1] // (taps * kernels)
    whole, rest = divmod(channels, chunk)
    split = whole * chunk * taps * kernels
    head = groups[:, :split].reshape(count, whole, taps, kernels, chunk).transpose(0, 3, 2, 1, 4)
    tail = groups[:, split:].reshape(count, taps, kernels, rest).transpose(0, 2, 1, 3)
    joined = np.concatenate([head.reshape(count, kernels, taps, whole * chunk), tail], axis=3)
    return joined.reshape(count * kernels, taps, channels)


def read_operand(memory: Memory, operand: Operand, channels: int) -> NDArray[np.int32]:
    """Read an operand as one signed value for each channel."""
    if not isinstance(operand, PerChannel):
        return np.full(channels, operand, np.int32)
    buffer, offset = memory.locate(operand.address, 1)
    shape, strides = (ceil_div(channels, OPERAND_BLOCK), OPERAND_BLOCK), (operand.block_stride, operand.item_bytes)
    stored: NDArray[Any] = np.ndarray(shape, f"<i{operand.item_bytes}", buffer.data.data, offset, strides)
    return stored.astype(np.int32).ravel()[:channels]
