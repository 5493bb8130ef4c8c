"""Replaces a node by simpler ones that suit the NPU better."""

import math
from dataclasses import replace

from pydelegate.compiler.ir.network import Network, Node, Operator
from pydelegate.compiler.ir.values import Image, Shape
from pydelegate.compiler.modes import MAX_SHOWN_STRIDE
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.ops.dense import Dense
from pydelegate.compiler.ops.movement import Slice, Transpose
from pydelegate.compiler.ops.padding import Pad
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target

PATCHES = Strategy(
    "patches",
    "A convolution whose kernel is as large as its stride, past 2, is a fully connected layer on each patch.",
    Proof.COMBINED,
    "The task is an ordinary 1x1 convolution.",
)
STRATEGIES = (PATCHES,)


def cut_patches(network: Network, target: Target) -> Network:
    return network.replaced(
        {
            node: _as_patches(node, node.op)
            for node in network.nodes
            if isinstance(node.op, Conv2D) and _takes_patches(node, node.op)
        }
    )


def _takes_patches(node: Node, conv: Conv2D) -> bool:
    dense = not conv.depthwise and conv.filter.values.shape[3] == node.source.shape[-1]
    return dense and conv.kernel == conv.receptive_field == conv.stride and max(conv.stride) > MAX_SHOWN_STRIDE


def _as_patches(node: Node, conv: Conv2D) -> list[Node]:
    batch, height, width, channels = Image.of(node.source.shape)
    after, (rows, columns) = Image.of(node.output.shape), conv.kernel
    nodes: list[Node] = []

    def add(op: Operator, shape: Shape) -> None:
        source = nodes[-1].output if nodes else node.source
        nodes.append(Node(op, (source,), (source.like(shape),), node.origins, 0, (PATCHES,)))

    covered = (batch, after.height * rows, after.width * columns, channels)
    if covered[1] > height or covered[2] > width:
        add(
            Pad((0, *conv.padding, 0), node.source.quant.zero),
            (batch, max(covered[1], height), max(covered[2], width), channels),
        )
    if covered[1] < height or covered[2] < width:
        add(Slice((tuple(map(range, covered)),)), covered)
    patches = Transpose((batch * after.height, rows, after.width, columns * channels), (0, 2, 1, 3))
    add(patches, (*after[:3], math.prod(conv.filter.values.shape[1:])))
    weights = replace(conv.filter, values=conv.filter.values.reshape(after.channels, 1, 1, -1))
    layer = Dense(filter=weights, activation=conv.activation)
    return [*nodes, replace(node, op=layer, inputs=nodes[-1].outputs, strategies=(PATCHES,))]
