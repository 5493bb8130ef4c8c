"""PAD and PADV2."""

from dataclasses import dataclass

import numpy as np

from pydelegate.compiler.ir.network import Movement, Node
from pydelegate.compiler.ir.values import MAX_FLOAT16, Image, constant, quant_of, signed
from pydelegate.compiler.ir.views import new_view
from pydelegate.compiler.lower.basics import pad_into, select
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.common import floats_fit_float16
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.refusals import rule
from pydelegate.graph import Operation


@dataclass(frozen=True)
class Pad(Movement):
    before: tuple[int, ...]  # for each axis; the result's shape implies what comes after
    value: float  # as it is stored

    def lower(self, builder: Builder, node: Node) -> None:
        if not abs(self.value) <= MAX_FLOAT16:
            raise floats_fit_float16.error(f"it pads with {self.value:g}")
        batch, *_, channels = Image.of(node.output.shape)
        top, left, front = (0, 0, *self.before)[-3:]
        source = builder.image(node.source)
        if channels != source.channels:
            indices = np.full(channels, -1)
            indices[front : front + source.channels] = np.arange(source.channels)
            wider = new_view(source.height, source.width, channels, source.element)
            select(builder, source, wider, indices, int(self.value))
            source = wider
        if source.pixels * channels == node.output.size:
            builder.assign(node.output, source)
            return
        builder.expect(batch)
        for image, result in zip(source.items(batch), builder.result(node.output).items(batch), strict=True):
            pad_into(builder, image, result, (top, left), self.value)


def _read(op: Operation) -> Pad:
    given = op.optional_input(2)
    value = quant_of(op.output).zero if given is None else signed(given).item()
    return Pad(tuple(constant(op.input(1)).reshape(-1, 2)[:, 0].tolist()), value)


@rule(advice="Pad in another way, such as by concatenating a constant.")
def padding_is_plain(op: Operation) -> str | None:
    """Padding is not negative and leaves the batch alone. Channels are padded only with zero."""
    amounts = constant(op.input(1)).reshape(-1, 2)
    if not len(amounts) or amounts.min() < 0 or amounts[:-3].any():
        return f"the padding is {amounts.tolist()}"
    if amounts[-1].any() and _read(op).value != quant_of(op.output).zero:
        return "channels are padded with a value other than zero"
    return None


SUPPORTS = (
    Support(
        ("PAD", "PADV2"),
        _read,
        0,
        "Folded into the next convolution or pool where it can be; otherwise fills and a copy.",
        rules=(padding_is_plain,),
    ),
)
