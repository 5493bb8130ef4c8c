"""Finds a MUL and an ADD by a constant for each channel, and makes them one node."""

import math
from contextlib import suppress

import numpy as np

from pydelegate.compiler.ir.layers import Affine
from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Floats, Value
from pydelegate.compiler.lower.basics import BROADCAST
from pydelegate.compiler.ops.average import Average
from pydelegate.compiler.ops.batch_norm import BATCH_NORM, BatchNorm
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.maximum import WindowMaximum
from pydelegate.compiler.ops.weighted import Weighted
from pydelegate.compiler.quantize.epilogue import addition_after_rounding
from pydelegate.compiler.quantize.scales import scale_pair
from pydelegate.compiler.refusals import CompileError
from pydelegate.compiler.rewrites.fusion import FUSED_BOUND, merged
from pydelegate.compiler.target import Target
from pydelegate.graph import Activation
from pydelegate.npu.description import Combine

_LARGEST_GAIN = 8  # steps of the product for one of x's; a multiplier's rounding then costs under 1/8 of a step
_LARGEST_OFFSET = 2**15 - 1


def fuse_batch_norms(network: Network, target: Target) -> Network:
    """Merge those that a layer or a pool reads. Others may be part of a head, which the host takes node by node."""
    changes: dict[Node, list[Node]] = {}
    for product in network.nodes if target.allows(BATCH_NORM) and target.allows(BROADCAST) else ():
        if product.op == Binary(Combine.MULTIPLY) and len(readers := network.only_readers(product.output)) == 1:
            (add,) = readers
            later = network.readers.get(add.output, ())
            if any(isinstance(node.op, Weighted | Average | WindowMaximum) for node in later):
                with suppress(CompileError):
                    if fused := _fused(product, add):
                        changes |= {product: [merged(product, add, fused, BATCH_NORM)], add: []}
    return network.replaced(changes)


def _fused(product: Node, add: Node) -> Node | None:
    op, first, second = add.op, _by_channel(product), _by_channel(add)
    if not (isinstance(op, Binary) and op.combine == Combine.ADD and first and second):
        return None
    (x, factor, stored_gains), (middle, addend, offsets) = first, second
    gains = (stored_gains - factor.quant.zero) * factor.quant.scale * x.quant.scale / middle.quant.scale
    if x.element.is_float:
        norm = BatchNorm(gains, offsets, op.activation, Affine(multiplier=gains))
        fits = op.activation in (Activation.NONE, Activation.RELU)
        return Node(norm, (x,), add.outputs, (), FUSED_BOUND) if fits else None
    addition = addition_after_rounding((middle.quant, addend.quant, add.output.quant), (Activation.NONE, op.activation))
    peak = float(np.abs(gains).max())
    if not (addition and abs(addition.added[0]) <= _LARGEST_OFFSET and 0 < peak <= _LARGEST_GAIN):
        return None
    shift = scale_pair(peak).shift
    to_steps = Affine(-x.quant.zero, np.rint(gains * 2.0**shift).astype(np.int16), shift)
    norm = BatchNorm(gains, offsets, op.activation, to_steps, addition)
    return Node(norm, (x,), add.outputs, (), math.floor(addition.error) + 1)


def _by_channel(node: Node) -> tuple[Value, Value, Floats] | None:
    """Return a node's computed operand, and its constant with the stored values, if that has one for each channel."""
    for x, other in (node.inputs, node.inputs[::-1]) if isinstance(node.op, Binary) else ():
        is_row = other.shape[-1:] == x.shape[-1:] == (other.size,) and other.size > 1
        if x.data is None and other.data is not None and is_row:
            return x, other, other.data.ravel().astype(np.float64)
    return None
