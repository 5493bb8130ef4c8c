"""A delegate that claims no node. It reads an interpreter's graphs, and puts Python around some of TFLite's kernels."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from numpy.typing import NDArray

from pydelegate._shim import lib
from pydelegate.delegate.context import (
    NUMPY_TYPES,
    OMITTED,
    Pointer,
    TfLiteNode,
    check,
    integers,
    read_nodes,
    subgraph_outputs,
    view,
)
from pydelegate.delegate.cpu.shapes import survey_shapes
from pydelegate.graph import Graph, Operation
from pydelegate.host.hooks import Hook, callback, registration_of

# Given the inputs, the outputs, and TFLite's own kernel, which it may call. The arrays are TFLite's memory.
Wrapper = Callable[[list[NDArray[Any] | None], list[NDArray[Any]], Callable[[], None]], None]
Choice = Callable[[int, Operation], Wrapper | None]  # given the subgraph's number too


class Interceptor(Hook):
    """Wraps the kernels of the nodes for which `choose` gives a wrapper. It serves one interpreter."""

    def __init__(self, choose: Choice) -> None:
        self.graphs: list[Graph] = []  # the main one first
        super().__init__(partial(_intercept, choose, self.graphs, []))


def _intercept(choose: Choice, graphs: list[Graph], callbacks: list[Pointer], context: Pointer) -> None:
    nodes = read_nodes(context)
    with closing(survey_shapes(context, nodes, follow=False)) as shapes:
        graphs.append(shapes.graph(nodes, subgraph_outputs(context, nodes)))
    for node, operation in zip(nodes, graphs[-1].operations, strict=True):
        if wrapper := choose(len(graphs) - 1, operation):
            callbacks.append(callback("TfLiteNode", partial(_invoke, wrapper, node)))
            registration_of(context, node.index).invoke = callbacks[-1]


def _invoke(wrapper: Wrapper, node: TfLiteNode, context: Pointer, struct: Pointer) -> int:
    def array(index: int) -> NDArray[Any]:
        tensor = context.tensors[index]
        values, shape = view(tensor), integers(tensor.dims)
        return values if tensor.sparsity or tensor.type not in NUMPY_TYPES else values.reshape(shape)

    inputs = [None if index == OMITTED else array(index) for index in integers(struct.inputs)]
    wrapper(
        inputs,
        list(map(array, integers(struct.outputs))),
        lambda: check(node.registration.invoke(context, struct), f"run node {node.index} ({node.op})"),
    )
    return int(lib.kTfLiteOk)
