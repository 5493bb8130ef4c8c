"""Bounds the magnitude of float values, from the weights and the ranges alone."""

import math

import numpy as np

from pydelegate.compiler.ir.network import Node
from pydelegate.compiler.ir.values import MAX_FLOAT16, Value
from pydelegate.compiler.ops.activations import Rescale, Saturate
from pydelegate.compiler.ops.average import Average
from pydelegate.compiler.ops.batch_norm import BatchNorm
from pydelegate.compiler.ops.conversion import Convert
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.maximum import WindowMaximum
from pydelegate.compiler.ops.norm import Norm
from pydelegate.compiler.ops.reduce import Maximum
from pydelegate.compiler.ops.resize import Resize
from pydelegate.compiler.ops.softmax import Softmax
from pydelegate.compiler.ops.tables import SILU, Lookup
from pydelegate.compiler.ops.weighted import Weighted
from pydelegate.graph import Activation
from pydelegate.npu.description import Combine


def own_peak(value: Value) -> float:
    """Return a bound on the magnitude of a value's finite numbers, without a look at the node that makes it."""
    if not value.element.is_float:
        return 256 * value.quant.scale
    return min(value.limit, MAX_FLOAT16) if value.data is None else float(np.abs(value.data).max())


def result_peak(node: Node, peaks: list[float]) -> float:
    """Return a bound on the result's magnitude, given one for each input."""
    op = node.op
    if isinstance(op, Weighted):
        values, sums = op.filter.values, math.inf
        if peaks[0] < MAX_FLOAT16:
            gain = float(np.abs(values, dtype=np.float32).reshape(len(values), -1).sum(axis=1).max())
            sums = gain * peaks[0] + float(np.abs(op.filter.bias).max())
        return (min(sums, 6) if op.activation == Activation.RELU6 else sums) + sum(peaks[1:])
    if isinstance(op, Binary) and op.combine in (Combine.ADD, Combine.SUBTRACT):
        return sum(peaks) ** 2 if op.squared else sum(peaks)
    if isinstance(op, Binary) and op.combine == Combine.MULTIPLY:
        return math.prod(peaks)
    if isinstance(op, BatchNorm):
        return float(np.abs(op.gains).max() * peaks[0] + np.abs(op.offsets).max())
    if isinstance(op, Norm):
        return float(np.abs(op.gains).max() * math.sqrt(len(op.gains)) + np.abs(op.offsets).max())
    if isinstance(op, Softmax):
        return 1
    if isinstance(op, Lookup) and op.definition is SILU:  # whose own function is that of 8 bits
        return peaks[0] / (1 + math.exp(-peaks[0]))
    if isinstance(op, Lookup):
        with np.errstate(all="ignore"):
            return max(float(np.abs(op.definition.function(np.array([-peaks[0], 0, peaks[0]]))).max()), 1)
    if isinstance(op, Saturate):
        return op.limit
    if isinstance(op, Average):
        return op.gain * peaks[0]
    is_extreme = isinstance(op, Binary) and op.combine in (Combine.MAX, Combine.MIN)
    if op.moves_only or is_extreme or isinstance(op, WindowMaximum | Maximum | Rescale | Convert | Resize):
        return max(peaks)
    return math.inf
