"""Folds the nodes that compute only constants into their readers."""

from dataclasses import replace

import numpy as np

from pydelegate.graph import Graph, Operation, Tensor


def fold_constants(graph: Graph, floats: bool) -> Graph:
    """Replace tensors that follow from constants by their values. Dequantised ones are only folded with `floats`."""
    folded: dict[Tensor | None, Tensor] = {}
    operations = []
    for op in graph.operations:
        if any(tensor in folded for tensor in op.inputs):
            op = replace(op, inputs=tuple(folded.get(tensor, tensor) for tensor in op.inputs))
        if floats and op.op == "DEQUANTIZE" and not op.precomputed and (values := _dequantized(op)):
            folded[op.output], op = values, replace(op, precomputed=True)
        # A SHAPE looks at no values, so it must not count as a reader.
        operations.append(replace(op, inputs=()) if op.precomputed else op)
    return Graph(tuple(operations), graph.outputs)


def _dequantized(op: Operation) -> Tensor | None:
    source = op.input(0)
    if source.data is None:
        return None
    values = source.data.astype(np.float32)
    if source.dtype != "float16":
        if not len(source.scales):
            return None
        along = [-1 if axis == source.quantized_axis else 1 for axis in range(values.ndim)]
        values = (values - source.zero_points.reshape(along).astype(np.float32)) * source.scales.reshape(along)
    return replace(op.output, data=values)
