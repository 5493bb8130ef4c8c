"""Merges nodes that one task can compute together. A merge is made only if it keeps its bound, and is final."""

from contextlib import suppress
from dataclasses import replace

from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Image
from pydelegate.compiler.lower.basics import FEWEST_COMBINED_PIXELS
from pydelegate.compiler.lower.functions import Gate
from pydelegate.compiler.ops import tables
from pydelegate.compiler.ops.activations import Rescale
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.ops.dense import Dense
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.movement import Reshape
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
FOLDED_RELU = Strategy(
    "folded-relu",
    "A float16 convolution or addition applies the RELU node after it, as it would an activation of its own.",
    Proof.VENDOR,
    "The vendor's streams.",
    _APART,
)
STRATEGIES = (FUSED_ADD, SILU, FOLDED_RELU)


def merged(first: Node, second: Node, fused: Node, *more: Strategy) -> Node:
    """Return `fused`, marked as standing for both nodes."""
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
                changes |= {gate: [], product: [merged(gate, product, fused, SILU)]}
    return network.replaced(changes)


def fold_relus(network: Network, target: Target) -> Network:
    """Make a float ReLU that is a node of its own the activation of the node before it."""
    changes: dict[Node, list[Node]] = {}
    for relu in network.nodes if target.allows(FOLDED_RELU) else ():
        if isinstance(relu.op, Rescale) and relu.source.element.is_float and (node := _feeding(network, relu)):
            op, activation = node.op, relu.op.activation
            takes_it = (isinstance(op, Weighted) and activation in (Activation.RELU, Activation.RELU6)) or (
                op == Binary(Combine.ADD) and activation == Activation.RELU
            )
            if takes_it and isinstance(op, Weighted | Binary) and not op.activation:
                fused = replace(node, op=replace(op, activation=activation), outputs=relu.outputs)
                changes |= {node: [merged(node, relu, fused, FOLDED_RELU)], relu: []}
    return network.replaced(changes)


def fold_reshapes(network: Network, target: Target) -> Network:
    """Merge a fully connected layer with the reshape that alone parts it from a function or an addition."""
    changes: dict[Node, list[Node]] = {}
    for node in network.nodes:
        if isinstance(node.op, Reshape) and (layer := _feeding(network, node)) and isinstance(layer.op, Dense):
            readers = network.only_readers(node.output)
            if len(readers) == 1 and (isinstance(readers[0].op, Lookup) or can_add(layer, readers[0])):
                changes |= {layer: [merged(layer, node, replace(layer, outputs=node.outputs))], node: []}
    return network.replaced(changes)


def fuse_additions(network: Network, target: Target) -> Network:
    """Merge a layer with weights and the addition that alone reads it."""
    changes: dict[Node, list[Node]] = {}
    # Backwards, so that of two convolutions that meet in an addition, the later takes it.
    for layer in reversed(network.nodes) if target.allows(FUSED_ADD) else ():
        readers = network.only_readers(layer.output)
        if not isinstance(layer.op, Weighted) or len(readers) != 1 or (add := readers[0]) in changes:
            continue
        if isinstance(add.op, Binary) and can_add(layer, add):
            op = _with_addition(layer, layer.op, add, add.op, target)
            # Fused or not, it runs where its reader stood, so that its result is not kept waiting.
            changes |= {layer: [], add: [with_epilogue(layer, add, op, FUSED_ADD)] if op else [layer, add]}
    return network.replaced(changes)


def fuse_gates(network: Network, target: Target) -> Network:
    """Hand a float SiLU or GELU to the dense layer that it alone reads, whose lowering may then save a pass.

    That is left out where each task needs a start of its own, as on rocket. The CPU computes a gate more quickly there,
    and the smaller loss would only tip policy:fast towards keeping it on the NPU.
    """
    changes: dict[Node, list[Node]] = {}
    for node in network.nodes if target.allows(CONVOLVED_TWICE) and target.kernel.chains_tasks else ():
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
    return merged(layer, reader, Node(op, inputs, reader.outputs, (), FUSED_BOUND), *strategies)


def _with_addition(layer: Node, op: Weighted, add: Node, binary: Binary, target: Target) -> Weighted | None:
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


def can_add(layer: Node, add: Node) -> bool:
    """Tell whether a node adds two whole tensors, and the tasks of a layer with weights could fetch one of them."""
    op = layer.op
    if not isinstance(op, Weighted) or _pixels(layer, op) < FEWEST_COMBINED_PIXELS:
        return False
    # No capture shows a second input after a depthwise task.
    dense = not (isinstance(op, Conv2D) and (op.depthwise or op.upsampling != (1, 1)))
    adds = isinstance(add.op, Binary) and add.op.combine == Combine.ADD and add.inputs[0] is not add.inputs[1]
    return dense and adds and add.inputs[0].size == add.inputs[1].size == add.output.size


def _pixels(layer: Node, op: Weighted) -> int:
    """Return the pixels of each of the node's layers: of one image, unless it takes the whole batch as one."""
    if isinstance(op, Conv2D) and not op.is_pointwise:
        result = Image.of(layer.output.shape)
        return result.height * result.width
    return layer.output.size // len(op.filter.values)
