"""Folds a PAD into the convolutions and pools that read it, which can pad for themselves."""

from dataclasses import replace

from pydelegate.compiler.ir.network import Network, Node, Operator
from pydelegate.compiler.ir.values import ACTIVATION_RANGES, MAX_FLOAT16, Value
from pydelegate.compiler.ir.views import Pair
from pydelegate.compiler.modes import MAX_SHOWN_PAD, MAX_SHOWN_POOL_PAD, MAX_SHOWN_STRIDE
from pydelegate.compiler.ops.average import DIRECT_WINDOW, Average
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.ops.maximum import WindowMaximum
from pydelegate.compiler.ops.padding import Pad
from pydelegate.compiler.rewrites.fusion import merged
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target
from pydelegate.graph import Activation

FOLDED_PAD = Strategy(
    "folded-pad",
    "A convolution pads its own input, by any amount on each side, in place of the PAD before it.",
    Proof.COMBINED,
    "Mesa's board tests, which have only the amounts of SAME padding.",
    "A task for each node",
)
POOL_PAD = Strategy(
    "pool-pad",
    "A pool pads its own input in place of the PAD before it, which holds zeros for an average, or no more than the "
    "least value for a maximum.",
    Proof.COMBINED,
    "Published board results for padded pools and depthwise tasks, with the amounts of SAME padding.",
    "A task for each node",
)
STRATEGIES = (FOLDED_PAD, POOL_PAD)


def fold_pads(network: Network, target: Target) -> Network:
    changes: dict[Node, list[Node]] = {}
    for pad in network.nodes:
        if isinstance(pad.op, Pad) and _pads_an_image(pad):
            readers = network.only_readers(pad.output)
            folded = {reader: [node] for reader in readers if (node := _folded(network, pad, pad.op, reader, target))}
            if readers and len(folded) == len(readers):
                changes |= {pad: [], **folded}
            elif readers and pad.op.value < -MAX_FLOAT16 and all(_drops_padding(pad, pad.op, r) for r in readers):
                changes[pad] = [replace(pad, op=replace(pad.op, value=-MAX_FLOAT16))]
    return network.replaced(changes)


def _pads_an_image(pad: Node) -> bool:
    before, after = pad.source, pad.output
    return len(before.shape) == 4 and before.shape[3] == after.shape[3] and before.quant == after.quant


def _folded(network: Network, pad: Node, op: Pad, reader: Node, target: Target) -> Node | None:
    """Return the reader as it pads for itself, or None if it cannot."""
    own, padding, is_zero = reader.op, (op.before[1], op.before[2]), op.value == pad.output.quant.zero
    padded: Operator
    if isinstance(own, Conv2D):
        is_plain = own.upsampling == (1, 1) and own.padding == (0, 0) and pad.output not in reader.inputs[1:]
        fits = (
            is_zero and is_plain and _reaches(pad, op, reader, own.receptive_field, own.stride, target.chip.max_padding)
        )
        padded, strategy = replace(own, padding=padding), FOLDED_PAD
    elif isinstance(own, WindowMaximum | Average) and _is_unpadded(reader, own.window, own.stride):
        if isinstance(own, Average):
            is_one_task = max(own.window) <= DIRECT_WINDOW and max(own.stride) <= MAX_SHOWN_STRIDE
            fits = is_zero and is_one_task and _reaches(pad, op, reader, own.window, own.stride, MAX_SHOWN_PAD)
        else:  # it ignores its padding
            is_least = op.value <= _least(network, pad.source)
            fits = is_least and _reaches(pad, op, reader, own.window, own.stride, MAX_SHOWN_POOL_PAD)
        padded, strategy = replace(own, padding=padding), POOL_PAD
    else:
        return None
    node = replace(reader, op=padded, inputs=(pad.source, *reader.inputs[1:]))
    return merged(reader, pad, node, strategy) if fits and target.allows(strategy) else None


def _drops_padding(pad: Node, op: Pad, reader: Node) -> bool:
    """Tell whether the reader takes maxima that each have a real pixel, so that any lowest value serves for -inf."""
    own = reader.op
    if not (isinstance(own, WindowMaximum) and _is_unpadded(reader, own.window, own.stride)):
        return False
    return _reaches(pad, op, reader, own.window, own.stride, max(own.window))


def _is_unpadded(pool: Node, window: Pair, stride: Pair) -> bool:
    """Tell whether a pool's windows lie wholly inside its source."""
    if len(pool.output.shape) != 4:  # a mean may have dropped its axes
        return False
    axes = zip(pool.source.shape[1:3], pool.output.shape[1:3], window, stride, strict=True)
    return all((outputs - 1) * step + size <= inputs for inputs, outputs, size, step in axes)


def _reaches(pad: Node, op: Pad, reader: Node, window: Pair, stride: Pair, most: int) -> bool:
    """Tell whether every window still reaches a real pixel, and no side is padded by more than `most`."""
    before, after = pad.source.shape, pad.output.shape
    for axis, field, step in zip((1, 2), window, stride, strict=True):
        trailing = max((reader.output.shape[axis] - 1) * step + field, after[axis]) - before[axis] - op.before[axis]
        if max(op.before[axis], trailing) > min(field - 1, most):
            return False
    return True


def _least(network: Network, value: Value) -> float:
    """Return the least that a value can hold as it is stored, given the activation of the node that makes it."""
    producer = network.producers.get(value)
    activation = getattr(producer and producer.op, "activation", Activation.NONE)
    if value.element.is_float:
        return max(ACTIVATION_RANGES[activation][0], -MAX_FLOAT16)
    return value.quant.bounds(activation)[0]
