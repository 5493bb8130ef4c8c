"""Computes convolutions and pools: what is summed or compared over a window of pixels."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.description import Convolution, Cube, DpuTask, InputConverter, Pooling, PoolTask
from pydelegate.npu.elements import FLOAT16, INT16
from pydelegate.npu.groups import channel_group
from pydelegate.simulator.constants import read_operand, read_weights
from pydelegate.simulator.engines.reference.numbers import (
    TaskValues,
    channels_last,
    load,
    narrow,
    round_shift,
    saturate,
    widen,
)
from pydelegate.simulator.memory import Memory

_LONGEST_SHIFT = 48  # leaves nothing of any product, and is within what int64 can be shifted by


def convert_input(converter: InputConverter, stored: NDArray[np.uint8]) -> TaskValues:
    x = (stored.view(np.int8) if converter.signed else stored).astype(np.int64)
    offsets, scales, shifts = map(np.array, (converter.offsets, converter.scales, converter.shifts))
    return saturate(round_shift((x + offsets) * scales, np.minimum(shifts, _LONGEST_SHIFT)), 8)


def convolve(memory: Memory, task: DpuTask, conv: Convolution) -> TaskValues:
    """Compute Σ x·(w + weight offset). Sums of int16 are exact, and those of narrower integers wrap at 32 bits."""
    element = task.types.input
    if conv.converter:
        x = convert_input(conv.converter, channels_last(memory, conv.features))
    else:
        x = load(memory, conv.features, element)
    channel = np.arange(x.shape[2])
    pad = np.where((channel % 2 == 1) & (channel % 64 < 32), conv.pad_values[1], conv.pad_values[0])
    if conv.lane_pads:
        pad = np.array([conv.lane_pads.columns] * x.shape[0] + [conv.lane_pads.rows])[:, None]
    # float64 holds every integer sum exactly, and lets BLAS do the work.
    x, weights = x.astype(np.float64), widen(read_weights(memory, task), element).astype(np.float64)
    offsets = read_operand(memory, conv.weight_offset, task.channels)
    weights += offsets if conv.depthwise else offsets[:, None, None, None]

    # Float products sum exactly within a group of channels, and the groups add up in float32.
    chunk, dtype = (channel_group(element), np.float32) if element.is_float else (x.shape[2], np.float64)
    total: TaskValues = np.zeros((task.output.height, task.output.width, task.channels), dtype)
    for (row, column), pixels in _taps(x, pad, conv, task.output):
        if conv.depthwise:
            total += pixels * weights[row, column]
            continue
        for first in range(0, x.shape[2], chunk):
            part = slice(first, first + chunk)
            total += np.tensordot(pixels[:, :, part], weights[:, row, column, part], (2, 1))
    if element.is_float:
        return total
    sums = total.astype(np.int64)
    return round_shift(sums if element is INT16 else sums.astype(np.int32).astype(np.int64), conv.truncate)


def is_reduction(task: DpuTask) -> bool:
    """Tell whether a float convolution just sums over channels, as in a softmax or a norm of an 8-bit model.

    Every engine adds these up as `convolve` does, so that such a model gives the same bytes on all.
    """
    conv = task.source
    pointwise = isinstance(conv, Convolution) and not conv.depthwise and conv.kernel == (1, 1)
    return pointwise and task.types.input.bits == 16 and task.types.input.is_float and task.channels <= FLOAT16.lanes


def pool(memory: Memory, task: PoolTask) -> TaskValues:
    floats = task.element.is_float
    combine, pad = {
        Pooling.AVERAGE: (np.add, task.pad_value),
        Pooling.MAX: (np.maximum, -np.inf if floats else -128),
        Pooling.MIN: (np.minimum, np.inf if floats else 127),
    }[task.method]
    x = load(memory, task.features, task.element)
    windows = (pixels for _, pixels in _taps(x, np.array(pad), task, task.output))
    result = next(windows)
    for pixels in windows:
        result = combine(result, pixels)
    if task.method == Pooling.AVERAGE and floats:
        result = result * np.array(task.reciprocals, np.uint16).view(np.float16).prod(dtype=np.float32) / 2**32
    elif task.method == Pooling.AVERAGE and task.skips_padding:
        rows, columns = ((1 << 16) // _real_pixels(task, axis) for axis in (0, 1))
        result = round_shift(result * np.outer(rows, columns)[:, :, None], 32)
    elif task.method == Pooling.AVERAGE:
        result = round_shift(result * task.reciprocals[0] * task.reciprocals[1], 32)
    return narrow(result, task.element)


def _real_pixels(task: PoolTask, axis: int) -> NDArray[np.int64]:
    """Count the rows, or the columns, of each window that are not padding."""
    inputs, outputs = ((cube.height, cube.width)[axis] for cube in (task.features, task.output))
    starts = np.arange(outputs) * task.stride[axis] - task.padding[axis]
    counts: NDArray[np.int64] = np.maximum(np.minimum(starts + task.kernel[axis], inputs) - np.maximum(starts, 0), 1)
    return counts


def _taps(
    x: TaskValues, pad: TaskValues, task: PoolTask | Convolution, output: Cube
) -> Iterator[tuple[tuple[int, int], TaskValues]]:
    """Yield, for each kernel position, the input pixel that each output pixel reads there."""
    dilation, upsampling = (task.dilation, task.upsampling) if isinstance(task, Convolution) else ((1, 1), (1, 1))
    # One more row and column stand for every position outside the input. `pad` may have a value for each row.
    padded = np.empty((x.shape[0] + 1, x.shape[1] + 1, x.shape[2]), x.dtype)
    padded[...] = pad
    padded[:-1, :-1] = x

    def positions(axis: int, tap: int) -> NDArray[np.intp]:
        outputs = np.arange((output.height, output.width)[axis])
        index, gap = np.divmod(
            outputs * task.stride[axis] + tap * dilation[axis] - task.padding[axis], upsampling[axis]
        )
        return np.where((gap == 0) & (index >= 0) & (index < x.shape[axis]), index, -1)

    for row, column in itertools.product(range(task.kernel[0]), range(task.kernel[1])):
        yield (row, column), padded[np.ix_(positions(0, row), positions(1, column))]
