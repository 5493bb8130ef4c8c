"""Finds the float values in which an overflow could change a result, and yet not show in an output.

The host sees an infinity or a NaN in a program's outputs, and then has the CPU compute the partition again. But a clamp
or a QUANTIZE turns infinity into an ordinary number, and a maximum drops minus infinity. That is harmless straight
after the overflow, since the true value would be clamped alike. It is not once the infinity has been scaled or summed.
Such a value gets an *alarm*: its sum becomes one more output, which only the host's check reads.
"""

import enum
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import MAX_FLOAT16, Value
from pydelegate.compiler.ops.activations import Rescale, Saturate
from pydelegate.compiler.ops.average import Average
from pydelegate.compiler.ops.batch_norm import BatchNorm
from pydelegate.compiler.ops.conversion import Convert
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.ops.dense import Dense
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.indexing import Take
from pydelegate.compiler.ops.maximum import WindowMaximum
from pydelegate.compiler.ops.movement import Slice
from pydelegate.compiler.ops.norm import Norm
from pydelegate.compiler.ops.reduce import Maximum
from pydelegate.compiler.ops.softmax import Softmax
from pydelegate.compiler.ops.tables import Lookup
from pydelegate.compiler.ops.weighted import Weighted
from pydelegate.compiler.rewrites.peaks import own_peak, result_peak
from pydelegate.graph import Activation
from pydelegate.npu.description import Combine


class Trace(enum.Flag):
    """How an overflow may show in a value."""

    NONE = 0
    TOO_HIGH = enum.auto()  # as +inf, where the true value is that large
    TOO_LOW = enum.auto()  # as -inf, likewise
    WRONG_HIGH = enum.auto()  # as +inf or NaN, where the true value may be anything
    WRONG_LOW = enum.auto()  # as -inf alone, likewise
    ELSEWHERE = enum.auto()  # a wrong value may look ordinary, while another channel of its pixel shows WRONG_HIGH


_WRONG = Trace.WRONG_HIGH | Trace.WRONG_LOW | Trace.ELSEWHERE
_BOUNDED = (Activation.RELU6, Activation.RELU_0_TO_1, Activation.RELU_N1_TO_1)
_KERNELS_LOOKED_AT = 64  # of a layer, which nearly always have both signs among them


class _Outlook(NamedTuple):
    trace: Trace
    peak: float  # no finite value of it is larger in magnitude


def values_to_watch(network: Network, partly_fetched: Collection[Value]) -> set[Value]:
    """Return the values that need an alarm. The host fetches only a part of each in `partly_fetched`."""
    outlooks: dict[Value, _Outlook] = {}
    watched: set[Value] = set()

    def outlook(value: Value) -> _Outlook:
        # The host checks an input as it hands it over.
        return outlooks.get(value) or _Outlook(Trace.NONE, own_peak(value))

    for node in network.nodes:
        if not any(value.element.is_float for value in (*node.inputs, *node.outputs)):
            continue
        for place, value in enumerate(node.inputs):
            if _may_hide(node, place, outlook(value).trace):
                watched.add(value)
                outlooks[value] = outlook(value)._replace(trace=Trace.NONE)
        if node.output.element.is_float:
            outlooks |= dict.fromkeys(node.outputs, _result(node, [outlook(value) for value in node.inputs]))
    return watched | {value for value in partly_fetched if Trace.ELSEWHERE in outlook(value).trace}


def _may_hide(node: Node, place: int, trace: Trace) -> bool:
    """Tell whether the node could turn such a trace in one of its inputs into a wrong result that shows nothing."""
    op = node.op
    if not trace:
        return False
    if isinstance(op, Convert):
        return bool(trace & _WRONG) or 256 * node.output.quant.scale > MAX_FLOAT16
    if isinstance(op, Saturate):
        return bool(trace & _WRONG)
    if not node.output.element.is_float:
        return True
    if isinstance(op, Slice | Take):
        return Trace.ELSEWHERE in trace
    if isinstance(op, Binary) and op.combine == Combine.MIN:
        return True
    is_added_later = isinstance(op, Weighted) and place == 1
    if _own_activation(node) in _BOUNDED and not is_added_later:
        return bool(_passed_on(node, place, trace) & _WRONG)
    return _drops_low_values(node, place) and Trace.WRONG_LOW in _passed_on(node, place, trace)


def _own_activation(node: Node) -> Activation:
    activation: Activation = getattr(node.op, "activation", Activation.NONE)
    return activation


def _is_maximum(node: Node) -> bool:
    op = node.op
    return isinstance(op, WindowMaximum | Maximum) or (isinstance(op, Binary) and op.combine == Combine.MAX)


def _drops_low_values(node: Node, place: int) -> bool:
    op = node.op
    if isinstance(op, Weighted) and (op.relu_after_adding or place == 1):
        return op.relu_after_adding
    return _own_activation(node) == Activation.RELU or _is_maximum(node) or isinstance(op, Softmax)


def _passed_on(node: Node, place: int, trace: Trace) -> Trace:
    """Return what the node's arithmetic makes of an input's trace, before any clamp."""
    op = node.op
    if not trace or isinstance(op, Rescale | Softmax):
        return trace
    if op.moves_only or _is_maximum(node):  # a selection's zero weights turn an infinity into NaN
        return trace | Trace.WRONG_HIGH
    if isinstance(op, Norm) or (isinstance(op, Weighted) and place == 0 and _mixes_signs(op, node.source)):
        return Trace.WRONG_HIGH
    kept = trace & Trace.ELSEWHERE
    if (isinstance(op, Lookup) and op.definition.betrays_overflow) or (isinstance(op, Weighted) and op.gate):
        return Trace.WRONG_HIGH | kept
    is_sum = isinstance(op, Average) or (isinstance(op, Binary) and op.combine == Combine.ADD)
    if (is_sum or (place == 1 and isinstance(op, Weighted))) and not trace & (Trace.TOO_LOW | Trace.WRONG_LOW):
        return Trace.WRONG_HIGH | kept
    return Trace.WRONG_HIGH | Trace.WRONG_LOW | kept


def _mixes_signs(op: Weighted, source: Value) -> bool:
    """Tell whether an infinity of either sign, at any tap of any channel, becomes +inf or NaN in some channel."""
    kernels = op.filter.values[:_KERNELS_LOOKED_AT]
    reads_all = isinstance(op, Conv2D) and not op.depthwise and kernels.shape[3] == source.shape[-1]
    if not (reads_all or isinstance(op, Dense)):
        return False
    signs = np.signbit(kernels)
    return bool(((signs.any(axis=0) & ~signs.all(axis=0)) | (kernels == 0).any(axis=0)).all())


def _result(node: Node, inputs: list[_Outlook]) -> _Outlook:
    op, trace = node.op, Trace.NONE
    peak = result_peak(node, [each.peak for each in inputs])
    for place, each in enumerate(inputs):
        trace |= _passed_on(node, place, each.trace)
    divides = isinstance(op, Binary) and op.combine == Combine.DIVIDE
    if isinstance(op, Weighted | Binary | BatchNorm | Convert) and not divides:
        trace |= Trace.TOO_HIGH | Trace.TOO_LOW if peak > MAX_FLOAT16 else Trace.NONE
    elif isinstance(op, Norm) or peak > MAX_FLOAT16:  # these take several tasks, any of which may overflow
        trace |= Trace.WRONG_HIGH | (Trace.TOO_LOW if peak > MAX_FLOAT16 else Trace.NONE)
    activation, adds_later = _own_activation(node), isinstance(op, Weighted) and len(inputs) > 1
    if isinstance(op, Saturate):
        return _Outlook(Trace.NONE, peak)
    if activation in _BOUNDED and not adds_later:
        return _Outlook(Trace.NONE, min(peak, 6))
    if isinstance(op, Softmax):
        return _Outlook(Trace.WRONG_HIGH | (trace & Trace.ELSEWHERE) if trace else trace, peak)
    if any(_drops_low_values(node, place) for place in range(len(inputs))):
        trace |= Trace.ELSEWHERE if Trace.WRONG_HIGH in trace else Trace.NONE
        if not _is_maximum(node):
            trace &= ~Trace.TOO_LOW
    return _Outlook(trace, min(peak, MAX_FLOAT16))
