"""Says which of TFLite's kernels a sandbox can hold, and which of those may be run ahead of time."""

from pydelegate.delegate.context import TfLiteNode
from pydelegate.graph import DETECTION_POST_PROCESS

READING_SHAPES = ("SHAPE", "RANK", "ZEROS_LIKE")  # and none of their operand's values

# These reach past their context, to other subgraphs or to the interpreter's resources. Nor can we know what a host's
# own operator does.
_REACHING_OUT = ("WHILE", "IF", "CALL", "VAR_HANDLE", "DELEGATE", "STABLEHLO_", "BUILTIN_")
_PLAIN_STABLEHLO = ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM", "AND", "SHIFT_LEFT", "PAD", "GATHER", "RNG_BIT_GENERATOR")
_TFLITES_CUSTOM_OPERATORS = ("AudioSpectrogram", "Mfcc", DETECTION_POST_PROCESS)
_STATEFUL = ("RANDOM_", "MULTINOMIAL", "HASHTABLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_STATELESS = "HASHTABLE_LOOKUP"  # its table is an operand


def can_prepare(node: TfLiteNode) -> bool:
    """Whether the node's kernel needs nothing that a sandbox lacks."""
    if not node.has_plain_quantization:
        return False
    built_in = node.op.removeprefix("STABLEHLO_") in _PLAIN_STABLEHLO or not node.op.startswith(_REACHING_OUT)
    return (node.op in _TFLITES_CUSTOM_OPERATORS if node.is_custom else built_in) and bool(node.registration.prepare)


def is_pure(node: TfLiteNode) -> bool:
    """Whether the same operands always give the same results, and running it has no other effect."""
    return can_prepare(node) and not node.is_custom and (node.op == _STATELESS or not node.op.startswith(_STATEFUL))
