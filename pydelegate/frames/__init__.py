"""Turns a raw camera frame into a model's input: RGB or grey, resized, quantised.

The arithmetic is all in integers, so the CPU and OpenCL give the same bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError, PydelegateError
from pydelegate.frames.cpu import convert_on_cpu
from pydelegate.frames.formats import LAYOUTS, FrameFormat, FrameRecipe
from pydelegate.frames.opencl import OpenClConverter
from pydelegate.host.opencl import OpenClDevice, find_device

__all__ = ["LAYOUTS", "FrameConverter", "FrameFormat"]

_BITS = 14  # of a weight, as in arithmetic.h


class FrameConverter:
    """Makes arrays of `shape`, [height, width, 1 or 3], in which a pixel's value v becomes `levels[v]`.

    `levels` may also have a row for each channel. `window` is the left, top, right and bottom of the part to convert.
    `opencl_device` is as the delegate's option of that name. Left empty, the CPU serves where OpenCL is absent
    or fails to start; None asks for the CPU. Without `antialias`, a new pixel comes from its four nearest old ones
    alone, as with OpenCV's INTER_LINEAR.
    """

    def __init__(
        self,
        frames: FrameFormat,
        shape: tuple[int, int, int],
        levels: NDArray[Any],
        opencl_device: str | None = "",
        *,
        window: tuple[int, int, int, int] | None = None,
        antialias: bool = True,
    ) -> None:
        if len(shape) != 3 or min(shape) < 1 or shape[2] not in (1, 3):
            raise InputError(f"frames become [height, width, 1 or 3] arrays, not {list(shape)}")
        if levels.shape not in ((256,), (shape[2], 256)):
            raise InputError(f"there must be 256 levels, one for each pixel value, not {list(levels.shape)}")
        left, top, right, bottom = window or (0, 0, frames.width, frames.height)
        if not (0 <= left < right <= frames.width and 0 <= top < bottom <= frames.height):
            raise InputError(f"the window {window} is not within a frame of {frames.width}x{frames.height}")
        self.frames, self.shape, self.levels = frames, shape, levels
        tables = np.ascontiguousarray(np.broadcast_to(levels, (shape[2], 256)))
        rows, columns = _taps(top, bottom - top, shape[0], antialias), _taps(left, right - left, shape[1], antialias)
        recipe = FrameRecipe(frames, shape, tables, rows, columns)
        self.device: OpenClDevice | None = None  # where the kernels run, if they do
        self._convert: Callable[[NDArray[np.uint8]], NDArray[Any]] = partial(convert_on_cpu, recipe)
        if opencl_device is None:
            return
        try:
            device = find_device(opencl_device)
            self._convert, self.device = OpenClConverter(device, recipe), device
        except PydelegateError:
            if opencl_device:
                raise

    def __call__(self, frame: bytes | bytearray | memoryview | NDArray[np.uint8]) -> NDArray[Any]:
        data = np.ascontiguousarray(frame).ravel() if isinstance(frame, np.ndarray) else np.frombuffer(frame, np.uint8)
        if data.nbytes != self.frames.frame_bytes:
            raise InputError(f"a frame of this format has {self.frames.frame_bytes} bytes, not {data.nbytes}")
        return self._convert(data.view(np.uint8))


def _taps(start: int, size: int, new_size: int, antialias: bool) -> NDArray[np.int32]:
    """Return a bilinear filter as [new pixel][tap][old pixel, weight]. Antialiasing makes every old pixel count."""
    scale = size / new_size
    radius = max(scale, 1.0) if antialias else 1.0
    centres = (np.arange(new_size)[:, None] + 0.5) * scale - 0.5
    indices = np.floor(centres - radius) + 1 + np.arange(np.ceil(2 * radius))
    weights = np.maximum(radius - np.abs(indices - centres), 0) * ((indices >= 0) & (indices < size))
    # Rounding the running total makes the weights add up to one exactly.
    totals = np.rint(weights.cumsum(axis=1) / weights.sum(axis=1, keepdims=True) * (1 << _BITS))
    return np.stack([start + indices.clip(0, size - 1), np.diff(totals, axis=1, prepend=0)], axis=2).astype(np.int32)
