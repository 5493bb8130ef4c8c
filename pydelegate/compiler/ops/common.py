"""Rules that several families share, and those for every operation."""

import math
from dataclasses import replace

import numpy as np

from pydelegate.compiler.ir.values import (
    ACTIVATION_RANGES,
    MAX_FLOAT16,
    QUANTIZED_TYPES,
    Image,
    int16_limit,
    is_float,
    quant_of,
)
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.refusals import OnlyInTheMiddle, Refusal, Rule, rule, without_half_precision
from pydelegate.compiler.target import Chip
from pydelegate.graph import Operation, Tensor
from pydelegate.npu.alignment import round_up
from pydelegate.npu.elements import ATOM_BYTES

MAX_TENSOR_BYTES = 1 << 29  # a layer's input, second input and output must fit one partition's memory
MAX_RANK = 6  # the most that TFLite's own kernels transpose or broadcast
MAX_ROW = 1 << 15  # values that one task sums: two float16 kernels of that depth fit the buffer beside their input
MAX_SCALE_RATIO = 128  # past it, one step of an input is over half of the output's range
_LEAST_INT16_RANGE = 1e-3  # in a smaller one, half precision has under 11 bits even for the larger values

QUANTISE = "Convert the model with full 8-bit quantisation, and check its accuracy: that can ruin a transformer."

HAS_A_LOWERING = Rule(
    "The operation is one of those that the delegate supports.",
    OnlyInTheMiddle("Replace it with operations that the delegate supports."),
)
PARAMETERS_ARE_CONSTANT = Rule(
    "Weights, biases, slopes, axes and bounds are constants.", "Freeze that input when you export the model."
)
FLOAT_IS_ALLOWED = Rule(
    "float32 and int16 operations need the option fp16:1.", "Pass the option fp16:1 to run it in half precision."
)


def float_refusal(dtype: str, chip: Chip) -> Refusal:
    """Say why a node of this type does not run in half precision."""
    if chip.half_precision_risk:
        return without_half_precision(chip)
    return FLOAT_IS_ALLOWED.refusal(f"the tensors are {dtype}")


def _tensors(op: Operation) -> list[Tensor]:
    return [tensor for tensor in (*op.inputs, *op.outputs) if tensor is not None]


def computed_parameter(op: Operation, support: Support) -> str | None:
    operands = list(support.operands(op))
    for position, tensor in enumerate(op.inputs):
        if tensor is not None and tensor.data is None and op.inputs.count(tensor) > operands.count(tensor):
            return f"input {position} is computed"
    return None


@rule(advice="Quantise the weights with one scale for each output channel.")
def quantization_is_affine(op: Operation) -> str | None:
    """A quantised tensor has one scale, or one for each channel. A float FULLY_CONNECTED may have blockwise weights."""
    for tensor in _tensors(op):
        is_hybrid = op.op == "FULLY_CONNECTED" and tensor is op.input(1) and op.output.dtype == "float32"
        if tensor.block_scales and not is_hybrid:
            return f"tensor {tensor.index} is quantised blockwise, in blocks of {tensor.block_scales.block_size}"
        if tensor.unknown_quantization:
            return f"tensor {tensor.index} has an unknown kind of quantisation"
    return None


@rule(advice="Export the model with float32 activations, and pass the option fp16:1.")
def only_constants_are_float16(op: Operation) -> str | None:
    """Only constants are stored as float16."""
    computed = (tensor for tensor in _tensors(op) if tensor.dtype == "float16" and tensor.data is None)
    return next((f"tensor {tensor.index} is float16" for tensor in computed), None)


@rule(advice="Export the model with fixed shapes and without state.")
def shapes_are_static(op: Operation) -> str | None:
    """No tensor is dynamic or a variable."""
    for tensor in _tensors(op):
        if tensor.dynamic or tensor.variable:
            return f"tensor {tensor.index} is {'dynamic' if tensor.dynamic else 'a variable'}"
    return None


@rule(advice="Convert the model without sparsity.")
def tensors_are_dense(op: Operation) -> str | None:
    """No tensor is sparse."""
    return next((f"tensor {tensor.index} is sparse" for tensor in _tensors(op) if tensor.sparse), None)


@rule(advice=QUANTISE)
def floats_fit_float16(op: Operation) -> str | None:
    """Float constants fit half precision: at most 65504. The padding before a max pool may be lower."""
    if op.op == "PADV2":  # its value is judged once its readers are known
        op = replace(op, inputs=op.inputs[:2])
    for tensor in filter(is_float, _tensors(op)):
        if tensor.data is not None and not (peak := np.abs(tensor.data).max(initial=0)) <= MAX_FLOAT16:
            return f"tensor {tensor.index} holds {peak:g}"
    return None


@rule(advice="Calibrate the model again, or scale that tensor nearer to 1.")
def int16_fits_float16(op: Operation) -> str | None:
    """The range of an int16 tensor lies between 0.001 and 65504."""
    for tensor in _tensors(op):
        if tensor.stands_for and tensor.data is None and not _LEAST_INT16_RANGE <= int16_limit(tensor) <= MAX_FLOAT16:
            return f"tensor {tensor.index} reaches {int16_limit(tensor):g}"
    return None


ONE_INT16_SCALE = Rule(
    "A node that only moves or picks int16 values has one scale for all its tensors, since TFLite copies the integers.",
    "Convert the model again.",
)


@rule(advice="Export the activation as an operation of its own.")
def activation_is_a_clamp(op: Operation) -> str | None:
    """A fused activation is RELU, RELU6 or RELU_N1_TO_1."""
    return None if op.activation in ACTIVATION_RANGES else f"the fused activation is {op.activation.name}"


def _unknown_type(tensor: Tensor) -> str | None:
    return None if tensor.dtype in (*QUANTIZED_TYPES, "float32") else f"a tensor is {tensor.dtype}"


def _bad_scale(tensor: Tensor) -> str | None:
    if is_float(tensor):
        return None
    if len(tensor.scales) != 1 or len(tensor.zero_points) != 1:
        return f"tensor {tensor.index} has {len(tensor.scales)} scales"
    lowest = 0 if tensor.dtype == "uint8" else -128
    if not (0 < tensor.scales[0] < math.inf and lowest <= tensor.zero_points[0] < lowest + 256):
        return f"tensor {tensor.index} has scale {tensor.scales[0]:g} and zero point {tensor.zero_points[0]}"
    return None


def _bad_shape(tensor: Tensor) -> str | None:
    fits = len(tensor.shape) <= MAX_RANK and min(tensor.shape, default=1) >= 1
    return None if fits else f"a tensor has shape {list(tensor.shape)}"


def _too_large(tensor: Tensor) -> str | None:
    *pixels, channels = Image.of(tensor.shape)
    size = math.prod(pixels) * round_up(channels * (2 if is_float(tensor) else 1), ATOM_BYTES)
    return f"tensor {tensor.index} takes {size >> 20} MiB" if size > MAX_TENSOR_BYTES else None


ONE_TYPE = Rule("Operands and results have one type, except in QUANTIZE and DEQUANTIZE.", QUANTISE)
# In the order of checking. Each holds for every operand and result.
TENSOR_RULES = (
    (
        Rule("Operands and results are uint8, int8, float32, or int16 with one scale and no zero point.", QUANTISE),
        _unknown_type,
    ),
    (
        Rule(
            "Each 8-bit operand and result has one positive scale, and a zero point inside its type's range.", QUANTISE
        ),
        _bad_scale,
    ),
    (Rule("Tensors have at most 6 dimensions, and are not empty.", "Merge some of its axes."), _bad_shape),
    (
        Rule("A tensor takes at most 512 MiB, with its channels padded to 16 bytes.", "Use a smaller input or batch."),
        _too_large,
    ),
)


def scales_are_close(operands: int) -> Rule:
    @rule(advice="Calibrate the output's range on more data.")
    def check(op: Operation) -> str | None:
        """No operand's scale is more than 128 times the result's."""
        ratio = max(quant_of(op.input(position)).scale for position in range(operands)) / quant_of(op.output).scale
        return None if ratio <= MAX_SCALE_RATIO else f"an input's scale is {ratio:.0f} times the output's"

    return check
