"""Lets a resize through the built-in kernels that hold on to sizes stored in the model.

XNNPACK, which TFLite uses by default, works these out from the input. A node that we have claimed can no longer go to
XNNPACK, so it has to behave alike.
"""

import numpy as np

from pydelegate.delegate.attributes import read_attributes
from pydelegate.delegate.context import TfLiteNode, address, integers, is_constant, view
from pydelegate.delegate.cpu.sandbox import Sandbox


def follow_input(sandbox: Sandbox, node: TfLiteNode) -> None:
    """Make the node's stored sizes follow its input's. Call this before the node is prepared."""
    if node.op in _FOLLOWERS and len(node.inputs) >= 3 and sandbox.tensors.keys() >= {*node.inputs[:3], *node.outputs}:
        _FOLLOWERS[node.op](sandbox, node)


def _slice(sandbox: Sandbox, node: TfLiteNode) -> None:
    """Make a slice end where its input ends, as XNNPACK does. The kernel would keep any shape that its output has."""
    source, begin, size = (sandbox.tensors[index] for index in node.inputs[:3])
    if is_constant(begin) and is_constant(size) and view(begin).size == view(size).size == source.dims.size:
        room = np.array(integers(source.dims)) - view(begin)
        if (room > 0).all() and (view(size) > room).any():
            sandbox.replace_input(node, 2, np.minimum(view(size), room).astype(view(size).dtype))
        sandbox.forget_shape(node.outputs[0])


def _transpose_conv(sandbox: Sandbox, node: TfLiteNode) -> None:
    """Rewrite the operand with the output's shape, adding a stride for each row or column that the input gains."""
    shape, weights, source = (sandbox.tensors[index] for index in node.inputs[:3])
    params = read_attributes(node.op, address(node.struct.builtin_data))
    if not (params and is_constant(shape) and view(shape).size == weights.dims.size == source.dims.size == 4):
        return
    stored, strides = view(shape), np.array([params["stride_h"], params["stride_w"]])
    if strides.min() > 0:
        receptive_field = 1 if params["same_padding"] else np.array(integers(weights.dims)[1:3])
        batch, *sides, _ = integers(source.dims)
        gained = np.array(sides) - ((stored[1:3] - receptive_field) // strides + 1)
        followed = np.array([batch, *(stored[1:3] + gained * strides), stored[3]], stored.dtype)
        if (followed != stored).any() and followed.min() >= 0:
            sandbox.replace_input(node, 0, followed)


_FOLLOWERS = {"SLICE": _slice, "TRANSPOSE_CONV": _transpose_conv}
