"""Folds the nodes that compute only constants into their readers."""

from dataclasses import replace

import numpy as np

from pydelegate.graph import Graph, Operation, Tensor

# Added to this, a score within 16 of zero vanishes, as it does in float32's lowest number, and none overflows.
MASKED = -49152.0
_REARRANGING = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")


def fold_constants(graph: Graph, floats: bool) -> Graph:
    """Every node keeps its index and its place. Without `floats`, nothing could read a dequantised constant."""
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


def is_mask(graph: Graph, tensor: Tensor, added: bool = False) -> bool:
    """Whether a softmax is all that sees the tensor, perhaps after one addition. Very low values are then all alike."""
    readers = graph.consumers.get(tensor, [])

    def only_masks(op: Operation) -> bool:
        if op.op == "SOFTMAX":
            return bool(op.attributes.get("beta", 0) * MASKED < -100)
        adds = op.op == "ADD" and not added and not op.activation
        return (adds or op.op in _REARRANGING) and is_mask(graph, op.output, added or adds)

    return bool(readers) and tensor not in graph.results and all(map(only_masks, readers))


def soften_masks(graph: Graph) -> Graph:
    """A constant mask holds minus infinity or float32's lowest number, which half precision cannot work with."""
    softer: dict[Tensor | None, Tensor] = {
        tensor: replace(tensor, data=np.maximum(tensor.data, np.float32(MASKED)))
        for tensor in graph.consumers
        if tensor.dtype == "float32" and tensor.data is not None and is_mask(graph, tensor)
    }
    operations = (replace(op, inputs=tuple(softer.get(t, t) for t in op.inputs)) for op in graph.operations)
    return Graph(tuple(operations), graph.outputs) if softer else graph
