"""QUANTIZE and DEQUANTIZE."""

from dataclasses import dataclass

from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import is_float
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.lower.float16 import dequantized, narrowed
from pydelegate.compiler.ops.activations import Rescale
from pydelegate.compiler.ops.support import Support
from pydelegate.graph import Operation


@dataclass(frozen=True)
class Convert(Operator):
    """Converts between 8 bits and float."""

    def lower(self, builder: Builder, node: Node) -> None:
        order, quant = builder.natural_order(node.source), node.output.quant
        source = builder.arranged(node.source, order)
        if source.element.is_float:
            builder.assign(node.output, narrowed(builder, source, 1 / quant.scale, quant.zero), order)
        else:
            builder.assign(node.output, dequantized(builder, source, node.source.quant), order)


def _read(op: Operation) -> Operator:
    return Convert() if is_float(op.input(0)) != is_float(op.output) else Rescale()


SUPPORTS = (
    Support(
        ("QUANTIZE", "DEQUANTIZE"),
        _read,
        1,
        "At a partition's edge the host does it while it copies, even without `fp16:1`. Elsewhere nothing between "
        "uint8 and int8 of one scale, and otherwise one or two tasks of the DPU alone.",
        converts=True,
    ),
)
