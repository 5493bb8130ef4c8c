"""The sandbox frees its tensors with `free`, so their memory must never come from an allocator of the host's."""

import math

import pytest

from pydelegate._shim import ffi, lib
from pydelegate.delegate.context import integers, new_integers

FLOAT32 = 1


@pytest.mark.parametrize("kind", [lib.kTfLiteDynamic, lib.kTfLitePersistentRo])
def test_a_hosts_allocator_is_never_asked_for_a_private_tensors_memory(kind):
    hosts_memory = ffi.new("char[]", 4096)

    @ffi.callback("int(TfLiteContext *, TfLiteTensor *, TfLiteIntArray *)")
    def resize_as_tflite_does(context, tensor, dims):
        lib.free(tensor.dims)
        tensor.dims, tensor.bytes = dims, 4 * math.prod(integers(dims))
        tensor.data = ffi.NULL if tensor.allocation_type == lib.kTfLiteArenaRw else hosts_memory
        return lib.kTfLiteOk

    host, sandbox = ffi.new("TfLiteContext *", {"ResizeTensor": resize_as_tflite_does}), ffi.new("SandboxContext *")
    tensor = ffi.new("TfLiteTensor *", {"type": FLOAT32, "allocation_type": kind})
    lib.open_sandbox(sandbox, host, tensor, 1)
    context = ffi.addressof(sandbox, "context")
    for length in (0, 3, 1000, 2):
        assert context.ResizeTensor(context, tensor, new_integers([length])) == lib.kTfLiteOk
        assert (tensor.allocation_type, tensor.bytes) == (kind, 4 * length)
        assert tensor.data not in (ffi.NULL, hosts_memory)
        ffi.buffer(tensor.data, tensor.bytes)[:] = bytes(tensor.bytes)
    assert context.ResizeTensor(context, tensor, new_integers([1 << 30, 1 << 30])) == lib.kTfLiteError
    assert tensor.data == ffi.NULL
    lib.free(tensor.dims)
