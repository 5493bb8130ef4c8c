"""Reads int16 tensors as the floats that they stand for, so that their nodes can run in half precision."""

from dataclasses import replace
from functools import cache

import numpy as np

from pydelegate.graph import Graph, Operation, Tensor

# The places of the operand and of the bias.
_BIASED = {**dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 2)), "TRANSPOSE_CONV": (2, 3)}


def int16_as_floats(graph: Graph) -> Graph:
    """Return the graph with a float for each quantised int16 tensor. Every node and tensor keeps its index."""
    if not any(_is_int16(tensor) for op in graph.operations for tensor in op.outputs + op.inputs if tensor):
        return graph
    as_float = cache(_as_float)
    operations = []
    for op in graph.operations:
        inputs = [tensor and as_float(tensor) for tensor in op.inputs]
        outputs = tuple(map(as_float, op.outputs))
        if op.op in _BIASED and not op.precomputed and _is_int16(op.output):
            _put_real_bias(op, inputs)
        # Between two floats nothing is left to convert. The result's range is still applied, as any node's is.
        converts_nothing = op.op in ("QUANTIZE", "DEQUANTIZE") and all(
            tensor and tensor.dtype == "float32" for tensor in (*inputs, *outputs)
        )
        if converts_nothing:
            op = replace(op, op="RESHAPE", attributes={"converts": True})
        operations.append(replace(op, inputs=tuple(inputs), outputs=outputs))
    return Graph(tuple(operations), tuple(map(as_float, graph.outputs)))


def _is_int16(tensor: Tensor) -> bool:
    return tensor.dtype == "int16" and len(tensor.scales) == 1 and not tensor.zero_points.any()


def _as_float(tensor: Tensor) -> Tensor:
    if not _is_int16(tensor):
        return tensor
    data = None if tensor.data is None else np.asarray(tensor.data * tensor.scales[0], np.float32)
    scales, zero_points = tensor.scales[:0], tensor.zero_points[:0]
    return replace(tensor, dtype="float32", scales=scales, zero_points=zero_points, data=data, stands_for=tensor)


def _put_real_bias(op: Operation, inputs: list[Tensor | None]) -> None:
    """Make the bias real. TFLite counts it in the operand's scale times the weights', whatever its own scale says."""
    operand, place = _BIASED[op.op]
    bias, units = op.optional_input(place), op.input(1).scales
    if bias and bias.data is not None and _is_int16(op.input(operand)) and units.size in (1, bias.size):
        values = bias.data * units.astype(np.float64) * op.input(operand).scales[0]
        inputs[place] = Tensor(bias.index, bias.name, bias.shape, "float32", data=values.astype(np.float32))
