"""Runs TFLite's kernels on private copies of some nodes and their tensors.

Preparing a node changes its kernel's state and its tensors, and TFLite or another delegate would later trip over
that. So a kernel is only ever called here, with state of its own, on tensors that the host never sees.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate._shim import ffi, lib
from pydelegate.delegate.context import (
    NUMPY_TYPES,
    OMITTED,
    Pointer,
    TensorForm,
    TfLiteNode,
    integers,
    new_integers,
    text,
)
from pydelegate.errors import PydelegateError

_TEMPORARIES_PER_NODE = 32  # twice what TFLite keeps in reserve for one kernel
_ALIGNMENT = 64  # TFLite's own, which its vector code relies on. Such code may also read that far past an end.
_LISTS = ("inputs", "outputs", "intermediates", "temporaries")


class KernelError(PydelegateError):
    """One of TFLite's kernels refused a node."""


def new_memory(size: int) -> NDArray[np.uint8]:
    """Allocate zeroed memory that is fit for a kernel to work on."""
    memory = np.zeros(size + 2 * _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def copied(values: NDArray[Any]) -> NDArray[np.uint8]:
    memory = new_memory(values.nbytes)
    memory[:] = values.reshape(-1).view(np.uint8)
    return memory


class Sandbox:
    """Holds those copies. Close it while the interpreter lives, since kernels share that one's threads and caches."""

    def __init__(self, host: Pointer, nodes: Sequence[TfLiteNode]) -> None:
        used = (index for node in nodes for index in node.inputs + node.outputs + integers(node.struct.intermediates))
        self._places = {index: place for place, index in enumerate(sorted(set(used) - {OMITTED}))}
        self._array = ffi.new("TfLiteTensor[]", len(self._places) + _TEMPORARIES_PER_NODE * len(nodes))
        self._struct = ffi.new("SandboxContext *")
        lib.open_sandbox(self._struct, host, self._array, len(self._array))
        self._context = ffi.addressof(self._struct, "context")
        self._context.tensors_size = len(self._places)
        self._nodes: dict[TfLiteNode, Pointer] = {}
        self._with_real_weights: set[TfLiteNode] = set()
        self._constants: list[NDArray[np.uint8]] = []
        self.tensors: dict[int, Pointer] = {}  # by the host's index
        for index, place in self._places.items():
            self._array[place] = host.tensors[index]
            tensor = self.tensors[index] = self._array + place
            tensor.dims, tensor.delegate = new_integers(integers(tensor.dims)), ffi.NULL
            if tensor.allocation_type != lib.kTfLiteMmapRo:
                tensor.data = ffi.NULL
                if tensor.allocation_type != lib.kTfLiteDynamic:
                    tensor.allocation_type = lib.kTfLiteArenaRw

    def close(self) -> None:
        for node, struct in self._nodes.items():
            if node.registration.free and struct.user_data:
                node.registration.free(self._context, struct.user_data)
            for name in _LISTS:
                lib.free(getattr(struct, name))
        for tensor in self._array[0 : self._context.tensors_size]:
            lib.free(tensor.dims)
            _free_data(tensor)
        self._nodes, self.tensors, self._context.tensors_size = {}, {}, 0

    def settle(self, index: int) -> None:
        """Forget that the host found a tensor dynamic. Text and handles always are."""
        tensor = self.tensors.get(index)
        if tensor and tensor.allocation_type == lib.kTfLiteDynamic and tensor.type in NUMPY_TYPES:
            _free_data(tensor)
            tensor.allocation_type = lib.kTfLiteArenaRw

    def forget_shape(self, index: int) -> None:
        self.tensors[index].dims.size = 0

    def set_constant(self, index: int, form: TensorForm, memory: NDArray[np.uint8]) -> None:
        """Make a tensor constant. `memory` comes from `new_memory`, and must not change again."""
        self._hold(self.tensors[index], form, memory)

    def replace_input(self, node: TfLiteNode, position: int, values: NDArray[Any]) -> None:
        """Give this node alone other values for a constant, which the model may share between nodes."""
        self._put_input(node, position, self.tensors[node.inputs[position]].type, values)

    def replace_weights(self, node: TfLiteNode, values: NDArray[np.float32]) -> None:
        """Give a float layer real weights in place of blockwise ones, whose scales its kernel could not find here."""
        self._with_real_weights.add(node)
        tensor = self._put_input(node, 1, self.tensors[node.outputs[0]].type, values)
        tensor.quantization_type, tensor.quantization = 0, ffi.NULL

    def _put_input(self, node: TfLiteNode, position: int, element_type: int, values: NDArray[Any]) -> Pointer:
        place = ffi.new("int *")
        self._check(self._context.AddTensors(self._context, 1, place), "prepare", node)
        self._array[place[0]] = self.tensors[node.inputs[position]][0]
        tensor = self._array + place[0]
        tensor.dims, tensor.allocation_type = ffi.NULL, lib.kTfLiteMmapRo
        self._hold(tensor, (element_type, list(values.shape)), copied(values))
        self._copy_of(node).inputs.data[position] = place[0]
        return tensor

    def prepare(self, node: TfLiteNode) -> None:
        struct = self._copy_of(node)
        if node.registration.prepare:
            self._check(node.registration.prepare(self._context, struct), "prepare", node)

    def temporaries(self, node: TfLiteNode) -> list[Pointer]:
        """List the temporary tensors that a prepared node expects memory for."""
        tensors = (self._array + place for place in integers(self._nodes[node].temporaries) if place != OMITTED)
        return [t for t in tensors if t.allocation_type in (lib.kTfLiteArenaRw, lib.kTfLiteArenaRwPersistent)]

    def invoke(self, node: TfLiteNode) -> None:
        self._check(node.registration.invoke(self._context, self._nodes[node]), "run", node)

    def _copy_of(self, node: TfLiteNode) -> Pointer:
        # Otherwise its kernel would look for the scales by the host's tensor indices.
        if not (node.has_plain_quantization or node in self._with_real_weights):
            raise KernelError(f"node {node.index} ({node.op}) has a kind of quantisation that only TFLite can run")
        if node not in self._nodes:
            struct = self._nodes[node] = ffi.new("TfLiteNode *", node.struct[0])
            for name in _LISTS:
                indices = [] if name == "temporaries" else integers(getattr(struct, name))
                setattr(struct, name, new_integers([self._places.get(index, OMITTED) for index in indices]))
            struct.user_data = ffi.NULL
            if node.registration.init:
                options = ffi.cast("char *", struct.custom_initial_data or struct.builtin_data)
                size = struct.custom_initial_data_size if struct.custom_initial_data else 0
                struct.user_data = node.registration.init(self._context, options, size)
        return self._nodes[node]

    def _hold(self, tensor: Pointer, form: TensorForm, memory: NDArray[np.uint8]) -> None:
        self._constants.append(memory)
        _free_data(tensor)
        lib.free(tensor.dims)
        tensor.type, tensor.dims, tensor.bytes = form[0], new_integers(form[1]), memory.size
        tensor.allocation_type, tensor.data = lib.kTfLiteMmapRo, ffi.from_buffer(memory)

    def _check(self, status: int, action: str, node: TfLiteNode) -> None:
        if status != lib.kTfLiteOk:
            reason, self._struct.message[0] = " ".join(text(self._struct.message).split()), b"\0"
            raise KernelError(f"TFLite could not {action} node {node.index} ({node.op}): {reason or 'no reason given'}")


def _free_data(tensor: Pointer) -> None:
    if tensor.allocation_type in (lib.kTfLiteDynamic, lib.kTfLitePersistentRo):  # sandbox.c takes these from malloc
        lib.free(tensor.data)
    tensor.data = ffi.NULL
