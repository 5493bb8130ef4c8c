"""Packs weights and per-channel operands into the layouts that the NPU fetches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Conv
from pydelegate.compiler.ir.weights import stored_atoms, stored_kernels
from pydelegate.npu.description import OPERAND_BLOCK
from pydelegate.npu.groups import CHANNEL_GROUP, DENSE_GROUP_ATOMS, DEPTHWISE_GROUP_ATOMS
from pydelegate.npu.modes import OPERAND_BYTES, DataUse


def pack_weights(conv: Conv) -> NDArray[np.uint8]:
    """Pack one task's weights. Padding holds their zero point, so that it cancels whatever it meets."""
    count = conv.output.channels
    return pack_padded(conv, stored_kernels(conv, count), stored_atoms(conv, count))


def pack_padded(conv: Conv, kernels: int, atoms: int) -> NDArray[np.uint8]:
    """Pack a task's weights as so many kernels, with so many atoms for each tap."""
    count, lanes = conv.output.channels, conv.output.lanes
    weights = conv.weights.values[conv.first_channel : conv.first_channel + count]
    weights = weights.reshape(count, -1, weights.shape[3])
    if conv.depthwise:
        weights = weights.transpose(2, 1, 0)
    shape = (kernels, weights.shape[1], atoms * lanes)
    if weights.shape != shape:
        padded = np.full(shape, conv.weights.zero, weights.dtype)
        padded[: len(weights), :, : weights.shape[2]] = weights
        weights = padded
    if conv.depthwise:
        return _chunked(weights[None], DEPTHWISE_GROUP_ATOMS * lanes).ravel()
    group = DENSE_GROUP_ATOMS * lanes
    whole = len(weights) // group * group
    groups = [weights[:whole].reshape(-1, group, *shape[1:]), weights[None, whole:]]
    return np.concatenate([_chunked(part, CHANNEL_GROUP).ravel() for part in groups if part.size])


def _chunked(groups: NDArray[Any], chunk: int) -> NDArray[np.uint8]:
    """Reorder [group, kernel, tap, channel] to [group, chunk of channels, tap, kernel, channel]."""
    count, kernels, taps, channels = groups.shape
    whole = channels // chunk * chunk
    parts = []
    for values, size in ((groups[..., :whole], chunk), (groups[..., whole:], channels - whole)):
        if values.size:
            # As one opaque item, a chunk moves many times faster than its bytes would.
            items = np.ascontiguousarray(values).view(f"V{size * groups.itemsize}")
            parts.append(np.ascontiguousarray(items.transpose(0, 3, 2, 1)).reshape(count, -1).view(np.uint8))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def pack_operands(arrays: Mapping[DataUse, NDArray[Any]], channels: int) -> NDArray[np.uint8]:
    """Interleave per-channel arrays in blocks of eight, padded with zeros to `channels`."""
    blocks = []
    for kind, values in sorted(arrays.items()):
        padded = np.zeros(channels, f"<{values.dtype.kind}{OPERAND_BYTES[kind]}")
        padded[: len(values)] = values
        blocks.append(padded.reshape(-1, OPERAND_BLOCK).view(np.uint8))
    return np.concatenate(blocks, axis=1).ravel()
