"""Merges nodes that one task can compute together. A merge is made only if it keeps its bound, and is final."""

from contextlib import suppress
from dataclasses import replace

from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Image
from pydelegate.compiler.lower.basics import FEWEST_COMBINED_PIXELS
from pydelegate.compiler.lower.functions import Gate
from pydelegate.compiler.ops import tables
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.padding import Pad
from pydelegate.compiler.ops.tables import LOGISTIC, Lookup
from pydelegate.compiler.ops.weighted import CONVOLVED_TWICE, Weighted
from pydelegate.compiler.quantize.epilogue import then_add
from pydelegate.compiler.refusals import CompileError
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Target
from pydelegate.graph import Activation
from pydelegate.npu.description import Combine

FUSED_BOUND = 2


_APART = "A task for each node"
FUSED_ADD = Strategy(
    "fused-add",
    "A convolution's task adds a second tensor to its result.",
    Proof.COMBINED,
    "Mesa's and the vendor's streams. Neither rounds and clamps before it adds, as we do.",
    _APART,
)
SILU = Strategy(
    "silu",
    "LOGISTIC, and the product of its result and its input, are one function.",
    Proof.VENDOR,
    "The vendor's streams.",
    _APART,
)
FOLDED_PAD = Strategy(
    "folded-pad",
    "A convolution pads its own input, by any amount on each side, in place of the PAD before it.",
    Proof.COMBINED,
    "Mesa's board tests, which have only the amounts of SAME padding.",
    _APART,
)
STRATEGIES = (FUSED_ADD, SILU, FOLDED_PAD)


def _merged(first: Node, second: Node, fused: Node, *more: Strategy) -> Node:
    strategies = (*first.strategies, *second.strategies, *more)
    return replace(fused, origins=first.origins + second.origins, strategies=strategies)


def fuse_silu(network: Network, target: Target) -> Network:
    changes: dict[Node, list[Node]] = {}
    for gate in network.nodes if target.allows(SILU) else ():
        if (
            isinstance(gate.op, Lookup)
            and gate.op.definition is LOGISTIC
            and len(readers := network.only_readers(gate.output)) == 1
        ):
            (product,) = readers
            if product.op == Binary(Combine.MULTIPLY) and set(product.inputs) == {gate.source, gate.output}:
                curve = gate.op.curve and gate.op.curve.times_input(tables.SILU.function, product.output.quant)
                silu = Lookup.of(tables.SILU, curve)
                fused = replace(gate, op=silu, outputs=product.outputs, bound=FUSED_BOUND)
                changes |= {gate: [], product: [_merged(gate, product, fused, SILU)]}
    return network.replaced(changes)


def fuse_additions(network: Network, target: Target) -> Network:
    """Merge a layer with weights and the addition that alone reads it."""
    changes: dict[Node, list[Node]] = {}
    # Backwards, so that of two convolutions that meet in an addition, the later takes it.
    for layer in reversed(network.nodes) if target.allows(FUSED_ADD) else ():
        readers = network.only_readers(layer.output)
        if not isinstance(layer.op, Weighted) or len(readers) != 1 or (add := readers[0]) in changes:
            continue
        if isinstance(add.op, Binary) and _adds_to(layer, add):
            op = _with_addition(layer, layer.op, add, add.op, target)
            # Fused or not, it runs where its reader stood, so that its result is not kept waiting.
            changes |= {layer: [], add: [with_epilogue(layer, add, op, FUSED_ADD)] if op else [layer, add]}
    return network.replaced(changes)


def fuse_gates(network: Network, target: Target) -> Network:
    """Hand a float SiLU or GELU to the dense layer that it alone reads, whose lowering may then save a pass."""
    changes: dict[Node, list[Node]] = {}
    for node in network.nodes if target.allows(CONVOLVED_TWICE) else ():
        gate = node.op.definition.in_float16 if isinstance(node.op, Lookup) and node.source.element.is_float else None
        if isinstance(gate, Gate) and (layer := _feeding(network, node)) and isinstance(layer.op, Weighted):
            is_depthwise = isinstance(layer.op, Conv2D) and layer.op.depthwise
            if len(layer.inputs) == 1 and not (layer.op.activation or is_depthwise):
                fused = with_epilogue(layer, node, replace(layer.op, gate=gate))
                changes |= {layer: [], node: [replace(fused, detachable=node.origins)]}
    return network.replaced(changes)


def _feeding(network: Network, node: Node) -> Node | None:
    """Return the node that makes this one's source, if nothing else reads that."""
    return network.producers.get(node.source) if network.only_readers(node.source) == [node] else None


def with_epilogue(layer: Node, reader: Node, op: Weighted, *strategies: Strategy) -> Node:
    """Return the node in which `op` computes both a layer and its reader."""
    inputs = (layer.source, *(value for value in reader.inputs if value is not layer.output))
    return _merged(layer, reader, Node(op, inputs, reader.outputs, (), FUSED_BOUND), *strategies)


def _with_addition(layer: Node, op: Weighted, add: Node, binary: Binary, target: Target) -> Weighted | None:
    if _pixels(layer, op) < FEWEST_COMBINED_PIXELS:
        return None
    if layer.output.element.is_float:
        fits = op.activation != Activation.RELU_N1_TO_1 and binary.activation in (Activation.NONE, Activation.RELU)
        return replace(op, relu_after_adding=binary.activation == Activation.RELU) if fits else None
    (second,) = (value for value in add.inputs if value is not layer.output)
    with suppress(CompileError):
        sums = op.filter.sums(layer.source.quant, layer.output.quant)
        quants = (layer.output.quant, second.quant, add.output.quant)
        epilogue = then_add(sums, quants, (op.activation, binary.activation), target.chip.adds_first_in_bn)
        return replace(op, epilogue=epilogue) if epilogue else None
    return None


def _adds_to(layer: Node, add: Node) -> bool:
    # No capture shows a second input after a depthwise task.
    dense = not (isinstance(layer.op, Conv2D) and (layer.op.depthwise or layer.op.upsampling != (1, 1)))
    adds = isinstance(add.op, Binary) and add.op.combine == Combine.ADD and add.inputs[0] is not add.inputs[1]
    return dense and adds and add.inputs[0].size == add.inputs[1].size == add.output.size


def _pixels(layer: Node, op: Weighted) -> int:
    """Return the pixels of each of the node's layers: of one image, unless it takes the whole batch as one."""
    if isinstance(op, Conv2D) and not op.is_pointwise:
        result = Image.of(layer.output.shape)
        return result.height * result.width
    return layer.output.size // len(op.filter.values)


def fold_pads(network: Network, target: Target) -> Network:
    changes: dict[Node, list[Node]] = {}
    for pad in network.nodes if target.allows(FOLDED_PAD) else ():
        readers = network.only_readers(pad.output)
        if isinstance(pad.op, Pad) and readers and all(_can_fold(pad, pad.op, reader, target) for reader in readers):
            changes[pad] = []
            for conv in readers:
                assert isinstance(conv.op, Conv2D)
                op = replace(conv.op, padding=(pad.op.before[-3], pad.op.before[-2]))
                changes[conv] = [
                    _merged(conv, pad, replace(conv, op=op, inputs=(pad.source, *conv.inputs[1:])), FOLDED_PAD)
                ]
    return network.replaced(changes)


def _can_fold(pad: Node, op: Pad, reader: Node, target: Target) -> bool:
    """Tell whether a convolution can pad for itself. Every window must still reach a real pixel."""
    conv, before, after = reader.op, pad.source.shape, pad.output.shape
    if not isinstance(conv, Conv2D) or pad.output in reader.inputs[1:] or conv.upsampling != (1, 1):
        return False
    if (
        len(before) != 4
        or conv.padding != (0, 0)
        or before[3] != after[3]
        or op.value != pad.output.quant.zero
        or pad.source.quant != pad.output.quant
    ):
        return False
    for axis, field, stride in zip((1, 2), conv.receptive_field, conv.stride, strict=True):
        trailing = max((reader.output.shape[axis] - 1) * stride + field, after[axis]) - before[axis] - op.before[axis]
        if max(op.before[axis], trailing) >= min(field, target.chip.max_padding + 1):
            return False
    return True
