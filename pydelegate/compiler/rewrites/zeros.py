"""Finds additions of zero, which Hugging Face's models make of a mask that closes nothing."""

from dataclasses import replace

from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.movement import Reshape
from pydelegate.compiler.target import Target
from pydelegate.npu.description import Combine


def added_to_zero(node: Node) -> Value | None:
    """Return the operand whose real values the node leaves as they are, if it only adds zeros."""
    for source, other in (node.inputs, node.inputs[::-1]) if node.op == Binary(Combine.ADD) else ():
        is_zero = other.data is not None and bool((other.data == other.quant.zero).all())
        if is_zero and source.data is None and source.size == node.output.size:
            return source
    return None


def drop_zero_additions(network: Network, target: Target) -> Network:
    """Drop those of floats. In 8 bits such a node still moves its operand to another scale."""
    floats = ((node, added_to_zero(node)) for node in network.nodes if node.output.element.is_float)
    return network.replaced({node: [replace(node, op=Reshape(), inputs=(x,))] for node, x in floats if x})
