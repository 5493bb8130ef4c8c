"""Learns tensors' shapes from TFLite's own kernels.

TFLite works out shapes for a delegate only if the delegate refuses every model that holds a dynamic tensor. This one
accepts them, so it has to ask each kernel itself.

A node whose results follow from constants and shapes alone is run on the way, and its results are then constants. A
model with an open batch size, as Keras exports it, needs that: it computes shapes from other shapes, and TFLite leaves
some of that arithmetic to the invoke and calls all that follows dynamic.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from pydelegate._shim import lib
from pydelegate.delegate.context import OMITTED, Pointer, TfLiteNode, integers, is_constant
from pydelegate.delegate.cpu.composites import fold_composite
from pydelegate.delegate.cpu.folding import Folded, fold
from pydelegate.delegate.cpu.operators import READING_SHAPES, can_prepare, is_pure
from pydelegate.delegate.cpu.sandbox import KernelError, Sandbox
from pydelegate.delegate.cpu.stored_sizes import follow_input
from pydelegate.delegate.reading import read_graph
from pydelegate.graph import Graph

FREE_SIZE = -1  # in a shape signature


class Shapes:
    """The shapes and constants that come of preparing nodes in a sandbox, in their order. Close it when done."""

    def __init__(self, context: Pointer, nodes: Sequence[TfLiteNode], follow: bool, look_ahead: bool = True) -> None:
        """`follow` lets stored sizes follow a resize, and `look_ahead` runs arithmetic on shapes early."""
        self._host, self._look_ahead, self._follow = context, look_ahead, follow
        self.sandbox = Sandbox(context, nodes)
        self._folded: dict[int, NDArray[np.uint8]] = {}
        self.composites: dict[TfLiteNode, Folded] = {}  # the results of those that have constant operands
        self.sizes: set[int] = set()  # the static results that follow from shapes
        self.static: set[int] = set()  # results that follow from constants and shapes alone, computed yet or not
        self.unreached: set[int] = set()  # of nodes that could not be prepared
        self.doomed: TfLiteNode | None = None  # the first that is sure to fail when TFLite prepares it

    def close(self) -> None:
        self.sandbox.close()

    def graph(self, nodes: Sequence[TfLiteNode], outputs: Iterable[int]) -> Graph:
        unknown = {index for index in self.sandbox.tensors if self.is_unknown(index)}
        return read_graph(self._host, self.sandbox.tensors, nodes, outputs, unknown, self._folded)

    def is_unknown(self, index: int) -> bool:
        """Whether the tensor's shape cannot be known before the model runs."""
        tensor = self.sandbox.tensors.get(index)
        return index in self.unreached or bool(tensor and tensor.allocation_type == lib.kTfLiteDynamic)

    def is_constant(self, index: int) -> bool:
        return index != OMITTED and is_constant(self.sandbox.tensors[index])

    def prepare(self, node: TfLiteNode) -> None:
        """Let the node's kernel shape its outputs. Raises KernelError if it refuses the node."""
        if node in self.composites:
            self._keep(self.composites[node])
            return
        for index in node.outputs:
            self.sandbox.settle(index)
        if self._follow:
            follow_input(self.sandbox, node)
        self.sandbox.prepare(node)
        operands = set() if node.op in READING_SHAPES else set(node.inputs) - {OMITTED}
        if not (is_pure(node) and all(index in self.static or self.is_constant(index) for index in operands)):
            return
        if on_shapes := node.op in READING_SHAPES or not self.sizes.isdisjoint(operands):
            self.sizes.update(node.outputs)
        if (self._look_ahead or not on_shapes) and all(map(self.is_constant, operands)):
            self._keep(fold(self.sandbox, node))
        if not any(map(self.is_unknown, node.outputs)):
            self.static.update(node.outputs)

    def trust(self, node: TfLiteNode) -> None:
        """Take the stored shapes of a node that cannot be prepared, unless the model hints that they are not real."""

        def is_open(index: int) -> bool:
            return index != OMITTED and FREE_SIZE in integers(self.sandbox.tensors[index].dims_signature)

        for index in set(node.outputs) - {OMITTED}:
            unstated = node.is_custom and not self.sandbox.tensors[index].dims.size
            if unstated or (is_open(index) and not any(map(is_open, node.inputs))):
                self.unreached.add(index)

    def fold_composite(self, context: Pointer, node: TfLiteNode) -> bool:
        """Fold a composite whose operands no resize can change, since its body can be reached only while claiming."""
        known = all(map(self.is_constant, node.inputs)) and self.sizes.isdisjoint(node.inputs)
        if known and node.has_plain_quantization and (results := fold_composite(context, self.sandbox, node)):
            self.composites[node] = results
            self.prepare(node)
        return node in self.composites

    def _keep(self, results: Folded) -> None:
        for index, (form, memory) in results.items():
            self.sandbox.set_constant(index, form, memory)
            self._folded[index] = memory
        self.static.update(results)


def survey_shapes(context: Pointer, nodes: Sequence[TfLiteNode], follow: bool, look_ahead: bool = True) -> Shapes:
    """Work out the shapes of a whole subgraph, as far as they can be known.

    A kernel's refusal is no error here: the user may yet resize an input, and otherwise TFLite reports it itself.
    """
    shapes, certain = Shapes(context, nodes, follow, look_ahead), True
    for node in nodes:
        if any(map(shapes.is_unknown, node.inputs)):
            shapes.unreached.update(node.outputs)
        elif node.op == "STABLEHLO_COMPOSITE" and shapes.fold_composite(context, node):
            continue
        elif not can_prepare(node):
            shapes.trust(node)
            certain = False
        else:
            try:
                shapes.prepare(node)
            except KernelError:
                # TFLite alone might get this far only in an invoke, by when the input has its size.
                if look_ahead and shapes.sizes:
                    shapes.close()
                    return survey_shapes(context, nodes, follow, look_ahead=False)
                shapes.unreached.update(node.outputs)
                if certain:
                    shapes.doomed = shapes.doomed or node
    shapes.unreached.discard(OMITTED)
    return shapes


def prepare_shapes(
    context: Pointer,
    nodes: Sequence[TfLiteNode],
    given: Iterable[int],
    follow: bool,
    composites: dict[TfLiteNode, Folded],
) -> Shapes:
    """Work out the shapes of claimed nodes, once the host has shaped the `given` tensors. Raises KernelError."""
    shapes = Shapes(context, nodes, follow)
    shapes.composites = composites
    for index in given:
        shapes.sandbox.settle(index)
    try:
        for node in nodes:
            if not node.has_plain_quantization:  # of such nodes, only a dense layer with blockwise weights is claimed
                weights = shapes.graph([node], ()).operations[0].input(1)
                assert weights.block_scales and weights.data is not None
                shapes.sandbox.replace_weights(node, weights.data * weights.block_scales.for_each_value())
            shapes.prepare(node)
            if any(map(shapes.is_unknown, node.outputs)):  # its kernel would free the memory that we lend it
                raise KernelError(f"node {node.index} ({node.op}) is claimed, but its shape depends on values")
    except KernelError:
        shapes.close()
        raise
    return shapes
