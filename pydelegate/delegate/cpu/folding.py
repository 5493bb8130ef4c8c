"""Runs a node whose operands are constants, so that its results are constants too."""

import math

import numpy as np
from numpy.typing import NDArray

from pydelegate._shim import ffi, lib
from pydelegate.delegate.context import (
    OMITTED,
    TYPE_NAMES,
    Pointer,
    TensorForm,
    TfLiteNode,
    form_of,
    integers,
    is_constant,
    view,
)
from pydelegate.delegate.cpu.sandbox import KernelError, Sandbox, copied, new_memory

Folded = dict[int, tuple[TensorForm, NDArray[np.uint8]]]  # by tensor index

# How many more values than its operands a node may make: 64 MiB of float32. A FILL of a few bytes could otherwise
# take all memory while the model loads, in a branch that never runs.
MOST_GROWTH = 1 << 24
_NOT_PLAIN = ("string", "resource", "variant")


def fold(sandbox: Sandbox, node: TfLiteNode) -> Folded:
    """Return the results of a prepared node, or nothing where they are better left to the invoke."""
    operands = [sandbox.tensors[index] for index in node.inputs if index != OMITTED]
    results = {index: sandbox.tensors[index] for index in node.outputs if index != OMITTED}
    if any(TYPE_NAMES.get(tensor.type) in _NOT_PLAIN for tensor in results.values()):
        return {}
    if sum(map(_size, results.values())) > sum(map(_size, operands)) + MOST_GROWTH:
        return {}
    waiting = [tensor for tensor in results.values() if not is_constant(tensor)]  # a kernel may have done it itself
    fixed = [tensor for tensor in waiting if tensor.allocation_type != lib.kTfLiteDynamic]
    lent = {tensor: new_memory(tensor.bytes) for tensor in fixed + sandbox.temporaries(node)}
    try:
        for tensor, memory in lent.items():
            tensor.allocation_type, tensor.data = lib.kTfLiteArenaRw, ffi.from_buffer(memory)
        if waiting:
            sandbox.invoke(node)
    except KernelError:  # such as a division by zero, which TFLite reports if the node ever runs
        return {}
    finally:
        for tensor in lent:
            tensor.data = ffi.NULL
    return {index: (form_of(t), lent[t] if t in lent else copied(view(t))) for index, t in results.items()}


def _size(tensor: Pointer) -> int:
    return math.prod(integers(tensor.dims))
