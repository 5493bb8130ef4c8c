"""Estimates what one of the RK3588's Cortex-A76 cores takes: for TFLite's nodes, and for handing a program its tensors.

docs/internals/cost.md gives the published figures behind the constants, and the error against them. Each estimate is
then scaled by the speed of the target's own CPU.
"""

import math
from collections.abc import Iterable

import numpy as np

from pydelegate.compiler.target import Target
from pydelegate.graph import Operation, Tensor
from pydelegate.npu.alignment import round_up
from pydelegate.npu.elements import FLOAT16, INT8
from pydelegate.program import Program, Region

COPY_BYTES_PER_MS = 9.66e6  # memcpy on a ROCK 5B, by sbc-bench
READ_BYTES_PER_MS = 13e6  # memchr, likewise
# Fitted to published times of whole networks, by the type of the weights.
MACS_PER_MS = {"int8": 55e6, "uint8": 12e6, "float32": 18e6}
RESULT_NS = 1.8  # for each value that a layer with weights gives: loading, requantising and storing

# The rest is assumed, from the instructions that a value needs in NEON.
_RUN_MS = 0.1  # the callback and the ioctls of one partition
_NODE_MS = 0.001
_OTHER_NS = 2.0
_NS_FOR_EACH_VALUE = {
    0.0: "RESHAPE SQUEEZE EXPAND_DIMS CONCATENATION PACK UNPACK SPLIT SPLIT_V SLICE STRIDED_SLICE PAD PADV2 SHAPE FILL "
    "RESIZE_NEAREST_NEIGHBOR",
    0.4: "ADD SUB MUL MAXIMUM MINIMUM SQUARED_DIFFERENCE SQUARE ABS NEG RELU RELU6 RELU_N1_TO_1 LEAKY_RELU PRELU "
    "HARD_SWISH QUANTIZE DEQUANTIZE CAST MEAN SUM REDUCE_MAX",
    0.6: "TRANSPOSE DEPTH_TO_SPACE SPACE_TO_DEPTH",
    1.0: "LOGISTIC TANH GELU ELU EXP SQRT RSQRT DIV RESIZE_BILINEAR ARG_MAX ARG_MIN",
    3.0: "SOFTMAX",
}
_VALUE_NS = {op: ns for ns, ops in _NS_FOR_EACH_VALUE.items() for op in ops.split()}
_POOL_TAP_NS = 0.1
_PICKS_FROM_ITS_INPUT = {"SLICE", "STRIDED_SLICE", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "SHAPE"}


def node_ms(op: Operation, target: Target) -> float:
    """With XNNPACK where it has the operation, on one thread."""
    return _a76_node_ms(op) / target.timing.cpu_speed


def _a76_node_ms(op: Operation) -> float:
    if op.precomputed:
        return 0.0
    inputs = [] if op.op in _PICKS_FROM_ITS_INPUT else [tensor for tensor in op.inputs if tensor]
    results = sum(tensor.size for tensor in op.outputs)
    if op.macs:
        weights = op.optional_input(1) or op.input(0)
        rate = MACS_PER_MS.get(weights.dtype, MACS_PER_MS["float32"])
        computing = op.macs / rate + results * RESULT_NS / 1e6
        return _NODE_MS + max(computing, tensor_bytes(weights) / READ_BYTES_PER_MS)
    if "filter_height" in op.attributes:
        ns = results * math.prod(op.window) * _POOL_TAP_NS
    else:
        ns = max([results, *(tensor.size for tensor in inputs)]) * _VALUE_NS.get(op.op, _OTHER_NS)
    moved = sum(map(tensor_bytes, (*inputs, *op.outputs)))
    return _NODE_MS + max(ns / 1e6, moved / 2 / COPY_BYTES_PER_MS)


def nodes_ms(operations: Iterable[Operation], target: Target) -> float:
    return math.fsum(node_ms(op, target) for op in operations)


def run_ms(target: Target) -> float:
    """What one partition costs the host, whatever its tensors."""
    return _RUN_MS / target.timing.cpu_speed


def host_ms(program: Program, target: Target) -> float:
    """All that one run costs beside the NPU's time."""
    tensors = sum(b.size * np.dtype(b.dtype).itemsize for b in program.inputs + program.outputs)
    return run_ms(target) + _handing_ms(tensors, program.sizes[Region.INPUT] + program.sizes[Region.OUTPUT], target)


def crossing_ms(tensor: Tensor, target: Target, is_converted: bool = False) -> float:
    """What one tensor at a partition's edge would add to `host_ms`. The NPU holds a converted float in 8 bits."""
    element = FLOAT16 if tensor.dtype == "float32" and not is_converted else INT8
    channels = max(math.prod(tensor.shape[-1:]), 1)
    stored = tensor.size // channels * round_up(channels, element.lanes) * element.bytes
    return _handing_ms(tensor_bytes(tensor), stored, target)


def tensor_bytes(tensor: Tensor) -> int:
    return tensor.size * (np.dtype(tensor.dtype).itemsize if tensor.dtype in np.sctypeDict else 1)


def _handing_ms(host_bytes: int, stored_bytes: int, target: Target) -> float:
    """Packing is taken to be half as quick as memcpy, and the kernel then syncs the whole buffer."""
    return (host_bytes + 2 * stored_bytes) / COPY_BYTES_PER_MS / target.timing.cpu_speed
