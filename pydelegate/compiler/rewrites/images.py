"""Chooses how the host hands over an input image, whose few channels would leave most of each atom empty."""

from collections.abc import Iterator

from pydelegate.binding import BLOCK_ROW_LANES
from pydelegate.compiler import cost
from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Image, Value
from pydelegate.compiler.ir.views import new_view
from pydelegate.compiler.lower.builder import PACKED_WIDTH_MULTIPLE, ImageForm, view_of_blocks
from pydelegate.compiler.modes import BLOCKS, LONG_PAD, MAX_SHOWN_PAD, OTHER_KERNEL, PACKED, SHOWN_KERNELS
from pydelegate.compiler.ops.activations import Rescale
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.target import Chip, Target
from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.npu.groups import KERNEL_GROUP

_PACKED_CHANNELS = (1, 3)  # four are reported to come out wrong (hazard 31)


def choose_image_forms(network: Network, target: Target) -> dict[Value, ImageForm]:
    """Choose a form for each input that only convolutions read, and that need not come as surfaces."""

    def final_readers(value: Value) -> Iterator[Node | None]:
        if not network.only_readers(value):
            yield None
        for node in network.only_readers(value):
            if isinstance(node.op, Rescale) and node.op.changes_nothing(node):
                yield from final_readers(node.output)
            else:
                yield None if value in node.inputs[1:] else node

    forms = {}
    for value in network.inputs:
        readers, image = list(final_readers(value)), Image.of(value.shape)
        convs = [node.op for node in readers if node and isinstance(node.op, Conv2D) and _is_plain(node.op, target)]
        zeros = {node.source.quant.zero for node in readers if node}
        grouped = any(conv.filter.values.shape[3] < image.channels for conv in convs)
        if grouped or len(convs) < len(readers) or len(zeros) != 1:
            continue
        if target.allows(BLOCKS) and all(node and _gains_from_blocks(node, target) for node in readers):
            forms[value] = ImageForm(True, zeros.pop())
        elif _may_pack(value, target) and all(_fits_packed(image, conv, target.chip) for conv in convs):
            forms[value] = ImageForm(False, zeros.pop())
    return forms


def _is_plain(conv: Conv2D, target: Target) -> bool:
    pads_itself = target.allows(LONG_PAD) or max(conv.padding) <= MAX_SHOWN_PAD
    return not conv.depthwise and conv.dilation == conv.upsampling == (1, 1) and pads_itself


def _gains_from_blocks(node: Node, target: Target) -> bool:
    conv, image, result = node.op, Image.of(node.source.shape), Image.of(node.output.shape)
    if not isinstance(conv, Conv2D) or conv.stride != (2, 2) or min(conv.kernel) == 1:
        return False
    rows, columns = (ceil_div(padding % 2 + side, 2) for padding, side in zip(conv.padding, conv.kernel, strict=True))
    if 2 * image.channels > BLOCK_ROW_LANES or not (target.allows(OTHER_KERNEL) or {rows, columns} <= SHOWN_KERNELS):
        return False
    blocks, element = view_of_blocks(node.source).items(image.batch)[0], node.source.element
    pixels = new_view(*image.size, image.channels, element)._replace(packed=_may_pack(node.source, target))
    output = new_view(*result.size, result.channels, element)
    by_blocks_ms = cost.convolution_ms(blocks, output, (rows, columns), target)
    return cost.is_worth_a_strategy(cost.convolution_ms(pixels, output, conv.kernel, target) - by_blocks_ms, target)


def _may_pack(value: Value, target: Target) -> bool:
    return target.allows(PACKED) and not value.element.is_float and Image.of(value.shape).channels in _PACKED_CHANNELS


def _fits_packed(image: Image, conv: Conv2D, chip: Chip) -> bool:
    """Tell whether a window's whole rows fit the buffer. No capture shows a packed image split by columns."""
    (rows, columns), width = conv.kernel, round_up(image.width, PACKED_WIDTH_MULTIPLE)
    weight_banks = chip.streaming_banks(KERNEL_GROUP * rows * columns * ATOM_BYTES, spare=True)
    room = (chip.banks - weight_banks) * chip.packed_bank_pixels
    return width <= chip.max_input_columns and rows * width <= room
