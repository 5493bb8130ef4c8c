"""Reads TFLite's graph into the compiler's own, and gives each node that the NPU cannot take a reason."""

import itertools
from dataclasses import dataclass

from pydelegate.compiler.frontend.constants import fold_constants
from pydelegate.compiler.frontend.groups import find_groups
from pydelegate.compiler.frontend.idioms import find_idioms
from pydelegate.compiler.frontend.int16 import int16_as_floats
from pydelegate.compiler.frontend.masks import MASKS_ON_THE_HOST, Mask, Masks, find_masks
from pydelegate.compiler.frontend.norms import find_norms
from pydelegate.compiler.frontend.precision import NOT_MAGNIFIED, find_imprecise
from pydelegate.compiler.ir.network import Node
from pydelegate.compiler.ir.values import Value, int16_limit, is_float
from pydelegate.compiler.ops import BY_OP, common
from pydelegate.compiler.ops.norm import NORM, Norm
from pydelegate.compiler.refusals import CompileError, Refusal, Rule, refusal_for
from pydelegate.compiler.settings import Settings
from pydelegate.compiler.target import Chip
from pydelegate.graph import Graph, Operation, Tensor

_FIRST_RULES = (
    common.quantization_is_affine,
    common.only_constants_are_float16,
    common.shapes_are_static,
    common.tensors_are_dense,
)
_LATER_RULES = (common.floats_fit_float16, common.int16_fits_float16, common.activation_is_a_clamp)
# In the order of checking. Each may rely on those before it, and a family's own rules on all but the last three: the
# advice to pass an option is given only where nothing else stands in the way.
COMMON_RULES = (
    common.HAS_A_LOWERING,
    *_FIRST_RULES,
    common.ONE_TYPE,
    *(rule for rule, _ in common.TENSOR_RULES),
    common.PARAMETERS_ARE_CONSTANT,
    *_LATER_RULES,
    common.ONE_INT16_SCALE,
    common.FLOAT_IS_ALLOWED,
    NOT_MAGNIFIED,
    MASKS_ON_THE_HOST,
)


@dataclass(frozen=True)
class Reading:
    graph: Graph  # with its constants folded
    nodes: dict[int, Node]  # by the index of each origin; a node that only computes a constant has none
    refusals: dict[int, Refusal]
    masks: dict[int, Mask]  # by tensor index: the inputs that the host must prepare


def read(graph: Graph, settings: Settings) -> Reading:
    reader = _Reader(int16_as_floats(fold_constants(graph, settings.fp16)), settings)
    masks = find_masks(reader.graph) if settings.fp16 else Masks()
    nodes: dict[int, Node] = {}
    norms = find_norms(reader.graph) if settings.target.allows(NORM) else ()
    for op, origins in itertools.chain(masks.additions, norms, find_idioms(reader.graph), find_groups(reader.graph)):
        # Where the operation breaks a rule, each of its nodes is judged alone.
        if nodes.keys().isdisjoint(origins) and isinstance(node := reader.read(op, origins), Node):
            nodes |= dict.fromkeys(origins, node)
    refusals = {}
    for op in reader.graph.operations:
        if op.index not in nodes and not op.precomputed:
            if isinstance(found := reader.read(op, (op.index,)), Node):
                nodes[op.index] = found
            else:
                refusals[op.index] = found
    if settings.fp16:
        in_norms = {index for index, node in nodes.items() if isinstance(node.op, Norm)}
        for index, refusal in (find_imprecise(reader.graph, in_norms) | masks.refusals).items():
            for origin in nodes[index].origins if index in nodes else ():
                del nodes[origin]
                refusals[origin] = refusal
    return Reading(reader.graph, nodes, refusals, masks.by_index)


class _Reader:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self._settings = graph, settings
        self._values: dict[Tensor, Value] = {}

    def read(self, op: Operation, origins: tuple[int, ...]) -> Node | Refusal:
        try:
            self._check(op)
            support = BY_OP[op.op]
            inputs, outputs = tuple(map(self._value, support.operands(op))), tuple(map(self._value, op.outputs))
            return Node(support.read(op), inputs, outputs, origins, support.bound)
        except Exception as error:
            return refusal_for(error)

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._values[tensor] = Value.of(tensor)
        return self._values[tensor]

    def _check(self, op: Operation) -> None:
        if op.op not in BY_OP:
            raise common.HAS_A_LOWERING.error(f"{op.op} is not supported")
        support = BY_OP[op.op]
        _check_all(op, support.first_rules + _FIRST_RULES, self._settings.target.chip)
        if op.op == "DEQUANTIZE" and op.input(0).data is not None and not self._settings.fp16:
            raise CompileError(common.float_refusal("float32", self._settings.target.chip))
        tensors = [*support.operands(op), *op.outputs]
        if len(types := dict.fromkeys(tensor.dtype for tensor in tensors)) > 1 and not support.converts:
            raise common.ONE_TYPE.error(f"it mixes {' and '.join(types)}")
        for rule, check in common.TENSOR_RULES:
            for value in filter(None, map(check, tensors)):
                raise rule.error(value)
        if computed := common.computed_parameter(op, support):
            raise common.PARAMETERS_ARE_CONSTANT.error(computed)
        _check_all(op, _LATER_RULES + support.rules, self._settings.target.chip)
        if (
            support.bound == 0
            and len({int16_limit(tensor) for tensor in tensors}) > 1
            and not op.attributes.get("converts")
        ):
            raise common.ONE_INT16_SCALE.error("its int16 tensors have different scales")
        # The host converts floats as it hands them over, with no half precision in between.
        converts = support.converts and not all(map(is_float, tensors))
        if any(map(is_float, tensors)) and not (self._settings.fp16 or converts):
            dtype = "int16" if any(tensor.stands_for for tensor in tensors) else "float32"
            raise CompileError(common.float_refusal(dtype, self._settings.target.chip))


def _check_all(op: Operation, rules: tuple[Rule, ...], chip: Chip) -> None:
    for rule in rules:
        if rule.check and (value := rule.check(op, chip)):
            raise rule.error(value)
