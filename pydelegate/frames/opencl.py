"""Converts frames on an OpenCL device, with kernels.cl."""

import threading
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.frames.formats import LAYOUTS, FrameRecipe, round_up
from pydelegate.host.opencl import OpenClDevice, build_program, context_of, device_errors

_VECTOR = 16  # pixels that a work-item converts
_GROUP = 32


class OpenClConverter:
    """Runs kernels.cl, with its buffers and arguments bound. Threads take turns, since they share those buffers."""

    def __init__(self, device: OpenClDevice, recipe: FrameRecipe) -> None:
        import pyopencl as cl

        def buffer(size: int) -> cl.Buffer:
            return cl.Buffer(context, cl.mem_flags.READ_WRITE, size)

        def constant(array: NDArray[Any]) -> cl.Buffer:
            return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=array.tobytes())

        def launch(name: str, across: int, down: int, buffers: list[cl.Buffer], numbers: list[int]) -> None:
            kernel = cl.Kernel(build_program(device, _source()), name)
            kernel.set_args(*buffers, *map(np.uint32, [across, *numbers]))
            self._launches.append((kernel, (round_up(across, _GROUP), down), buffers))

        frames, levels, rows, columns = recipe.frames, recipe.levels, recipe.row_taps, recipe.column_taps
        height, width, channels = recipe.shape
        pitch = round_up(frames.width, _VECTOR)
        self._recipe, self._lock = recipe, threading.Lock()
        self._launches: list[tuple[cl.Kernel, tuple[int, int], list[cl.Buffer]]] = []
        with device_errors():
            context = context_of(device)
            self._queue = cl.CommandQueue(context)
            # A row's last vector reads on into the next row, and the last row's into this slack.
            self._frame = buffer(frames.frame_bytes + 3 * _VECTOR)
            planes, squeezed = buffer(channels * frames.height * pitch), buffer(channels * height * pitch)
            self._result = buffer(height * width * channels * levels.itemsize)
            layout = [LAYOUTS.index(frames.layout), frames.row_stride, frames.chroma_stride, channels]
            launch("to_planes", pitch // _VECTOR, frames.height, [self._frame, planes], layout)
            buffers = [planes, squeezed, constant(rows)]
            launch("resize_down", channels * pitch // _VECTOR, height, buffers, [rows.shape[1]])
            buffers = [squeezed, self._result, constant(columns), constant(levels)]
            launch("resize_across", width, height, buffers, [columns.shape[1], pitch, channels, levels.itemsize])

    def __call__(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        import pyopencl as cl

        result = np.empty(self._recipe.shape, self._recipe.levels.dtype)
        with self._lock, device_errors():
            cl.enqueue_copy(self._queue, self._frame, data)
            for kernel, size, _ in self._launches:
                cl.enqueue_nd_range_kernel(self._queue, kernel, size, (_GROUP, 1))
            cl.enqueue_copy(self._queue, result, self._result)
        return result


def _source() -> str:
    return "".join((resources.files(__package__) / name).read_text("utf-8") for name in ("arithmetic.h", "kernels.cl"))
