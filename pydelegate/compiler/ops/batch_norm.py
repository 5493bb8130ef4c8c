"""A batch norm that no convolution before it could absorb, as in DenseNet and ResNetV2: a MUL and an ADD by channel."""

from dataclasses import dataclass, replace

import numpy as np

from pydelegate.compiler.ir.layers import Affine, Elementwise, PostOps, SecondInput
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import Floats
from pydelegate.compiler.ir.views import constant_view, like
from pydelegate.compiler.lower.basics import BROADCAST
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.quantize.epilogue import Addition
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Activation
from pydelegate.npu.description import Combine

BATCH_NORM = Strategy(
    "batch-norm",
    "The DPU alone multiplies each channel by a constant and adds another, in one task.",
    Proof.COMBINED,
    "The vendor's multipliers for each channel, and its broadcast additions.",
    otherwise="A task for each node",
)
STRATEGIES = (BATCH_NORM,)


@dataclass(frozen=True, eq=False)
class BatchNorm(Operator):
    """Computes x·gains + offsets. The offsets are as the model stores them."""

    gains: Floats  # in 8 bits, in the product's steps for one of x's
    offsets: Floats
    activation: Activation
    product: Affine
    addition: Addition | None = None  # in 8 bits

    def lower(self, builder: Builder, node: Node) -> None:
        x, rows = builder.in_rows(node.source, len(self.gains))
        offsets = constant_view(np.reshape(self.offsets, (1, 1, -1)), x.element)
        second = SecondInput(offsets, Combine.ADD, broadcast=True)
        if self.addition:
            offset, scale = self.addition.added
            post = replace(self.addition.post, bs=self.product, second=replace(second, offset=offset, scale=scale))
        else:
            post = PostOps(x.element, self.product, second=second, relu=self.activation == Activation.RELU)
        builder.add(Elementwise(x, output := like(x), post), BROADCAST)
        builder.assign_rows(node.output, output, rows)
