"""TRANSPOSE_CONV."""

from pydelegate.compiler.ir.layers import leading_padding
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.ops.support import Support, at
from pydelegate.compiler.ops.weighted import Filter, weight_rules
from pydelegate.compiler.refusals import chip_rule
from pydelegate.compiler.target import Chip
from pydelegate.graph import Operation
from pydelegate.npu.alignment import ceil_div


def _read(op: Operation) -> Conv2D:
    weights, padding = Filter.of(op, op.input(1), op.optional_input(3), lambda values: values[:, ::-1, ::-1]), []
    for size, kernel, stride in zip(op.output.shape[1:3], weights.values.shape[1:3], op.stride, strict=True):
        # TFLite pads as the forward convolution would, from this layer's output to its input.
        forward = ceil_div(size, stride) if op.attributes["same_padding"] else (size + stride - kernel) // stride
        padding.append(kernel - 1 - leading_padding(size, forward, kernel, stride))
    return Conv2D(filter=weights, activation=op.activation, upsampling=op.stride, padding=(padding[0], padding[1]))


@chip_rule(advice="Upsample in two layers.")
def upsampling_fits(op: Operation, chip: Chip) -> str | None:
    """A transposed convolution has strides of at most 8, and a kernel of at most 16 by 16."""
    kernel = op.input(1).shape[1:3]
    fits = max(op.stride) <= chip.max_stride + 1 and max(kernel) <= chip.max_padding + 1
    return None if fits else f"stride is {op.stride} and the kernel is {kernel}"


SUPPORTS = (
    Support(
        ("TRANSPOSE_CONV",),
        _read,
        1,
        "A convolution with the kernel rotated, over an input that is spread out with zeros.",
        rules=(*weight_rules(bias_position=3), upsampling_fits),
        operands=at(2),
    ),
)
