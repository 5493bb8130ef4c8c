"""Finds grouped and depthwise convolutions that an exporter has spelled as a SPLIT, many layers and a CONCATENATION."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pydelegate.compiler.frontend.idioms import Idiom, same_quantisation
from pydelegate.compiler.ir.values import constant, integers
from pydelegate.graph import Graph, Operation, Tensor


def find_groups(graph: Graph) -> Iterator[Idiom]:
    for split in graph.operations:
        if split.op == "SPLIT" and not split.precomputed and split.input(0).data is not None:
            layers = [_only_reader(graph, part, "CONV_2D") for part in split.outputs]
            convs = [layer for layer in layers if layer]
            joins = {_only_reader(graph, conv.output, "CONCATENATION") for conv in convs}
            join = joins.pop() if len(convs) == len(layers) > 1 and len(joins) == 1 else None
            if join and _is_grouped(split, convs, join):
                yield _as_one(split, convs, join)


def _only_reader(graph: Graph, tensor: Tensor, name: str) -> Operation | None:
    readers = graph.consumers.get(tensor, [])
    return readers[0] if len(readers) == 1 and readers[0].op == name and tensor not in graph.results else None


def _is_grouped(split: Operation, convs: Sequence[Operation], join: Operation) -> bool:
    def form(conv: Operation) -> object:
        parameters = [tensor and (tensor.shape, tensor.dtype, tensor.data is None) for tensor in conv.inputs[1:]]
        return parameters, dict(conv.attributes)

    by_channel = integers(split.input(0))[0] in (3, -1) and join.attributes["axis"] in (3, -1)
    in_order = [(conv.input(0), conv.output) for conv in convs] == list(zip(split.outputs, join.inputs, strict=False))
    parameters = [tensor for conv in convs for tensor in conv.inputs[1:] if tensor]
    return (
        by_channel
        and in_order
        and len(join.inputs) == len(convs)
        and not join.activation
        and all(form(conv) == form(convs[0]) for conv in convs)
        and all(tensor.data is not None and tensor.dtype != "uint8" for tensor in parameters)
        and all(len(t.scales) <= 1 or (t.quantized_axis, len(t.scales)) == (0, t.shape[0]) for t in parameters)
        and same_quantisation(split.input(1), *split.outputs)
        and same_quantisation(join.output, *(conv.output for conv in convs))
    )


def _as_one(split: Operation, convs: Sequence[Operation], join: Operation) -> Idiom:
    parameters = [
        _stacked([conv.input(position) for conv in convs]) if convs[0].inputs[position] else None
        for position in range(1, len(convs[0].inputs))
    ]
    whole = replace(convs[0], index=join.index, inputs=(split.input(1), *parameters), outputs=join.outputs)
    return whole, (join.index, split.index, *(conv.index for conv in convs))


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    """Stack the groups' weights or biases, with a scale for each kernel if they have any."""
    data, count = np.concatenate([constant(part) for part in parts]), parts[0].shape[0] if len(parts[0].scales) else 0
    scales = np.concatenate([np.resize(part.scales, count) for part in parts])
    zero_points = np.concatenate([np.resize(part.zero_points, count) for part in parts])
    return replace(parts[0], shape=data.shape, data=data, scales=scales, zero_points=zero_points, quantized_axis=0)
