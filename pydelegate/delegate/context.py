"""Reads and writes the nodes and tensors of a TfLiteContext."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tflite.BuiltinOperator import BuiltinOperator

from pydelegate._shim import ffi, lib
from pydelegate.errors import PydelegateError

Pointer = Any  # a cffi pointer to one of the structs in delegate_shim/tflite.h
Values = dict[int, NDArray[Any]]  # flat, by tensor index
TensorForm = tuple[int, list[int]]  # a tensor's TfLiteType and shape

OMITTED = -1  # the index of an optional input that a node does without
BUILTIN_NAMES: dict[int, str] = {code: name for name, code in vars(BuiltinOperator).items() if name.isupper()}

# By TfLiteType, whose numbers differ from the file format's.
NUMPY_TYPES = {1: "float32", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16", 8: "complex64", 9: "int8"}
NUMPY_TYPES |= {10: "float16", 11: "float64", 12: "complex128", 13: "uint64", 16: "uint32", 17: "uint16"}
TYPE_NAMES = NUMPY_TYPES | {5: "string", 14: "resource", 15: "variant", 18: "int4", 19: "bfloat16"}


def address(pointer: Pointer) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def integers(array: Pointer) -> list[int]:
    return list(ffi.unpack(array.data, array.size)) if array else []


def new_integers(values: Sequence[int]) -> Pointer:
    """Make a TfLiteIntArray with malloc, since TFLite frees those that it is given."""
    array = ffi.cast("TfLiteIntArray *", lib.malloc(ffi.sizeof("int") * (len(values) + 1)))
    array.size = len(values)
    array.data[0 : len(values)] = values
    return array


def text(pointer: Pointer) -> str:
    return str(ffi.string(pointer), errors="replace") if pointer else ""


def view(tensor: Pointer) -> NDArray[Any]:
    """Return the tensor's memory as a flat array, which is valid until TFLite next allocates."""
    return np.frombuffer(ffi.buffer(tensor.data, tensor.bytes), NUMPY_TYPES.get(tensor.type, "uint8"))


def form_of(tensor: Pointer) -> TensorForm:
    return tensor.type, integers(tensor.dims)


def set_form(context: Pointer, index: int, form: TensorForm) -> None:
    """Give a tensor its type and shape, as a kernel does for its outputs when it is prepared."""
    tensor = context.tensors + index
    if form_of(tensor) != form or not tensor.data:
        tensor.type = form[0]
        check(context.ResizeTensor(context, tensor, new_integers(form[1])), f"resize tensor {index}")


def check(status: int, what: str) -> None:
    if status != lib.kTfLiteOk:
        raise PydelegateError(f"TFLite could not {what}")


class TfLiteNode:
    """A copy of one of TFLite's nodes. What it points to lives as long as the interpreter."""

    def __init__(self, context: Pointer, index: int) -> None:
        node, registration = ffi.new("TfLiteNode **"), ffi.new("TfLiteRegistration **")
        check(context.GetNodeAndRegistration(context, index, node, registration), f"find node {index}")
        self.index = index
        self.registration = ffi.new("TfLiteRegistration *", registration[0][0])
        self.struct = ffi.new("TfLiteNode *", node[0][0])
        self.inputs = integers(self.struct.inputs)
        self.outputs = integers(self.struct.outputs)
        self.op = _operator_name(self.registration)
        self.is_custom = bool(self.registration.builtin_code == BuiltinOperator.CUSTOM)
        tensors = (context.tensors[index] for index in self.inputs + self.outputs if index != OMITTED)
        self.has_plain_quantization = all(map(has_plain_quantization, tensors))


def _operator_name(registration: Pointer) -> str:
    code = registration.builtin_code
    if code != BuiltinOperator.CUSTOM:
        return BUILTIN_NAMES.get(code, f"BUILTIN_{code}")
    name = text(registration.custom_name)
    return f"CUSTOM_{name}" if name in BUILTIN_NAMES.values() else name


def read_nodes(context: Pointer) -> list[TfLiteNode]:
    plan = ffi.new("TfLiteIntArray **")
    check(context.GetExecutionPlan(context, plan), "list the nodes")
    return [TfLiteNode(context, index) for index in integers(plan[0])]


def inputs_of(nodes: Sequence[TfLiteNode]) -> set[int]:
    """List the tensors that the nodes read and do not make."""
    made = {index for node in nodes for index in node.outputs}
    return {index for node in nodes for index in node.inputs} - made - {OMITTED}


def subgraph_outputs(context: Pointer, nodes: Sequence[TfLiteNode]) -> list[int]:
    """Find the subgraph's outputs, which a delegate is not told: all that would leave a partition of every node."""
    everything = ffi.gc(new_integers([node.index for node in nodes]), lib.free)
    partitions, count = ffi.new("TfLiteDelegateParams **"), ffi.new("int *")
    check(context.PreviewDelegatePartitioning(context, everything, partitions, count), "partition the graph")
    return [index for number in range(count[0]) for index in integers(partitions[0][number].output_tensors)]


def allows_half_precision(context: Pointer) -> bool:
    """Tell whether the host or the model has asked for half precision, in either of TFLite's two ways."""
    if context.allow_fp32_relax_to_fp16:
        return True
    data, size = ffi.new("char **"), ffi.new("size_t *")
    read = context.GetModelMetadata
    if not read or read(context, b"reduced_precision_support", data, size) != lib.kTfLiteOk:
        return False
    # The types for inference, and then the one for sums. The NPU sums in float32, which satisfies either.
    found = re.fullmatch(rb"((?:fp16|bf16)+)accfp(?:16|32)", ffi.buffer(data[0], size[0])[:])
    return found is not None and b"fp16" in found[1]


def is_constant(tensor: Pointer) -> bool:
    """Whether the tensor is stored in the model, or worked out from shapes and constants while that is prepared."""
    return tensor.allocation_type in (lib.kTfLiteMmapRo, lib.kTfLitePersistentRo) and bool(tensor.data)


def has_plain_quantization(tensor: Pointer) -> bool:
    """Whether the tensor is unquantised, or holds its own scales. Other kinds refer to further tensors by index."""
    return not tensor.quantization_type or tensor.quantization_type == lib.kTfLiteAffineQuantization
