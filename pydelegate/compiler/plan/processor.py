"""Estimates what one of the RK3588's Cortex-A76 cores takes: for TFLite's nodes, and for handing a program its tensors.

docs/internals/cost.md gives the published figures behind the constants, and the error against them. Each estimate is
then scaled by the speed of the target's own CPU.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from pydelegate.compiler.host_cost import COPY_BYTES_PER_MS, copying_ms, exchange_bytes, handing_bytes
from pydelegate.compiler.target import Target
from pydelegate.graph import Operation, Tensor
from pydelegate.npu.alignment import round_up
from pydelegate.npu.elements import FLOAT16, INT8
from pydelegate.program import Program, Region

READ_BYTES_PER_MS = 13e6  # memchr on a ROCK 5B, by sbc-bench
# Fitted to published times of whole networks, by the type of the weights.
MACS_PER_MS = {"int8": 55e6, "uint8": 12e6, "float32": 18e6}
RESULT_NS = 1.8  # for each value that a layer with weights gives: loading, requantising and storing
FOUR_CORE_GAIN = 3  # of whole networks on four Cortex-A76 cores

_RUN_MS = 0.1  # the callback and the ioctls of one partition; assumed
_NODE_MS = 0.001


def _by_operation(groups: Mapping[float, str]) -> dict[str, float]:
    return {op: ns for ns, ops in groups.items() for op in ops.split()}


# Nanoseconds for each value, or in a pool for each tap. `python -m benchmarks --only nodes` checks them.
# These are for vector kernels, and are assumed from the instructions that a value needs in NEON.
_VECTOR_NS = _by_operation(
    {
        0.0: "RESHAPE SQUEEZE EXPAND_DIMS CONCATENATION PACK SHAPE FILL RESIZE_NEAREST_NEIGHBOR TILE GATHER "
        "EMBEDDING_LOOKUP REVERSE_V2 SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
        0.1: "MAX_POOL_2D AVERAGE_POOL_2D",
        0.2: "UNPACK SPLIT SPLIT_V SLICE STRIDED_SLICE",
        0.4: "ADD SUB MUL MAXIMUM MINIMUM SQUARED_DIFFERENCE SQUARE ABS NEG RELU RELU6 RELU_N1_TO_1 LEAKY_RELU PRELU "
        "HARD_SWISH QUANTIZE DEQUANTIZE CAST MEAN SUM REDUCE_MAX DEPTH_TO_SPACE SPACE_TO_DEPTH",
        0.6: "TRANSPOSE PAD PADV2",
        1.0: "LOGISTIC TANH GELU ELU EXP SQRT RSQRT DIV RESIZE_BILINEAR ARG_MAX ARG_MIN",
        3.0: "SOFTMAX",
    }
)
_EIGHT_BIT_VECTOR_NS = _by_operation({0.2: "AVERAGE_POOL_2D", 0.4: "LOGISTIC TANH ELU", 1.5: "HARD_SWISH"})
# Where TFLite has only a plain loop, which runs on one thread. These were timed on a PC against a convolution.
_LOOP_NS = _by_operation({6: "POW", 11: "MIRROR_PAD"})
_EIGHT_BIT_LOOP_NS = _by_operation(
    {
        0.8: "MAXIMUM MINIMUM",
        4: "SQRT L2_NORMALIZATION",
        12: "ABS RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 PRELU SQUARED_DIFFERENCE",
        60: "DIV",
        100: "RSQRT",
    }
)
_INT16_LOOP_NS = _by_operation(
    {
        1: "MAXIMUM MINIMUM",
        2: "GELU EXP LOG RSQRT MAX_POOL_2D AVERAGE_POOL_2D",
        5: "ABS RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU PRELU LOGISTIC TANH SQRT RESIZE_BILINEAR",
        10: "ADD SUB MUL QUANTIZE SOFTMAX MEAN",
        60: "DIV",
    }
)
_LOOP_NS_BY_TYPE = {"int8": _EIGHT_BIT_LOOP_NS, "uint8": _EIGHT_BIT_LOOP_NS, "int16": _INT16_LOOP_NS}
_OTHER_LOOP_NS = 2.0
_INT16_MAC_NS, _INT16_RESULT_NS = 0.6, 10
_OFFSET_PRODUCT_MAC_NS = 0.2  # of an int8 BATCH_MATMUL whose second operand has a zero point, which XNNPACK declines
_PICKS_FROM_ITS_INPUT = {"SLICE", "STRIDED_SLICE", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "SHAPE"}


def node_ms(op: Operation, target: Target) -> float:
    """Estimate a node's time on one thread, with XNNPACK where it has the operation."""
    return _a76_node_ms(op, target.timing.cpu_has_dot_products) / target.timing.cpu_speed


def _a76_node_ms(op: Operation, has_dot_products: bool) -> float:
    if op.precomputed:
        return 0.0
    if op.macs:
        return _NODE_MS + _layer_ms(op, has_dot_products)
    inputs = [] if op.op in _PICKS_FROM_ITS_INPUT else [tensor for tensor in op.inputs if tensor]
    results = sum(tensor.size for tensor in op.outputs)
    if "filter_height" in op.attributes:
        values = results * math.prod(op.window)
    else:
        values = max([results, *(tensor.size for tensor in inputs)])
    moved = sum(map(tensor_bytes, (*inputs, *op.outputs)))
    return _NODE_MS + max(values * (_loop_ns(op) or _vector_ns(op)) / 1e6, moved / 2 / COPY_BYTES_PER_MS)


def four_core_gain(op: Operation) -> float:
    """Estimate how many times as fast a node is on four threads."""
    is_shared = _activation_type(op) != "int16" and (op.macs or not _loop_ns(op))
    return FOUR_CORE_GAIN if is_shared else 1


def _layer_ms(op: Operation, has_dot_products: bool) -> float:
    weights, results = op.optional_input(1) or op.input(0), sum(tensor.size for tensor in op.outputs)
    if _activation_type(op) == "int16":
        return (op.macs * _INT16_MAC_NS + results * _INT16_RESULT_NS) / 1e6
    if op.op == "BATCH_MATMUL" and weights.zero_points.any():
        return (op.macs * _OFFSET_PRODUCT_MAC_NS + results * RESULT_NS) / 1e6
    kind = "uint8" if weights.dtype == "int8" and not has_dot_products else weights.dtype
    computing = op.macs / MACS_PER_MS.get(kind, MACS_PER_MS["float32"]) + results * RESULT_NS / 1e6
    return max(computing, tensor_bytes(weights) / READ_BYTES_PER_MS)


def _activation_type(op: Operation) -> str:
    """Return the type that picks the node's kernel. One int16 operand or result is enough to need the int16 one."""
    types = [tensor.dtype for tensor in (*op.inputs, *op.outputs) if tensor and tensor.data is None]
    return "int16" if "int16" in types else next(iter(types), "float32")


def _loop_ns(op: Operation) -> float | None:
    """Return a value's time if the node's kernel is a plain loop, and None if it is a vector kernel."""
    if ns := _LOOP_NS_BY_TYPE.get(_activation_type(op), {}).get(op.op) or _LOOP_NS.get(op.op):
        return ns
    gathers_single_values = op.op == "GATHER" and op.attributes.get("axis") in (-1, len(op.input(0).shape) - 1)
    return _OTHER_LOOP_NS if gathers_single_values or op.op not in _VECTOR_NS else None


def _vector_ns(op: Operation) -> float:
    if _activation_type(op) in ("int8", "uint8") and op.op in _EIGHT_BIT_VECTOR_NS:
        return _EIGHT_BIT_VECTOR_NS[op.op]
    return _VECTOR_NS[op.op]


def nodes_ms(operations: Iterable[Operation], target: Target) -> float:
    return math.fsum(node_ms(op, target) for op in operations)


def run_ms(target: Target) -> float:
    """Return what one partition costs the host, whatever its tensors."""
    return _RUN_MS / target.timing.cpu_speed


def host_ms(program: Program, target: Target) -> float:
    """Return all that one run costs beside the NPU's time."""
    tensors = sum(b.size * np.dtype(b.dtype).itemsize for b in program.inputs + program.outputs)
    stored = program.sizes[Region.INPUT] + program.sizes[Region.OUTPUT]
    # With several files the host packs into memory of its own, and the exchange has all the syncs.
    handing = handing_bytes(tensors, stored, is_synced=not program.exchange) + exchange_bytes(program)
    return run_ms(target) + copying_ms(handing + (program.head.copied_bytes if program.head else 0), target)


def crossing_ms(tensor: Tensor, target: Target, is_converted: bool = False) -> float:
    """Return what a tensor at a partition's edge adds to `host_ms`. The NPU holds a converted float in 8 bits."""
    element = FLOAT16 if tensor.dtype == "float32" and not is_converted else INT8
    channels = max(math.prod(tensor.shape[-1:]), 1)
    stored = tensor.size // channels * round_up(channels, element.lanes) * element.bytes
    return copying_ms(handing_bytes(tensor_bytes(tensor), stored), target)


def tensor_bytes(tensor: Tensor) -> int:
    return tensor.size * (np.dtype(tensor.dtype).itemsize if tensor.dtype in np.sctypeDict else 1)
