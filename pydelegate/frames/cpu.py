"""Converts frames on the CPU, with convert.c."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.frames.formats import LAYOUTS, FrameRecipe

_FRAME_FIELDS = ("layout", "frame_width", "frame_height", "stride", "chroma_stride")
_RESULT_FIELDS = ("height", "width", "channels", "level_bytes", "row_tap_count", "column_tap_count")


class _CRecipe(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _FRAME_FIELDS + _RESULT_FIELDS),
        *((name, ctypes.c_void_p) for name in ("row_taps", "column_taps", "levels")),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(__file__).with_name("libframes.so")))


def convert_on_cpu(recipe: FrameRecipe, data: NDArray[np.uint8]) -> NDArray[Any]:
    """Convert one frame. Other threads run meanwhile, and may convert frames too."""
    frames, (height, width, channels) = recipe.frames, recipe.shape
    fields = _CRecipe(
        layout=LAYOUTS.index(frames.layout),
        frame_width=frames.width,
        frame_height=frames.height,
        stride=frames.row_stride,
        chroma_stride=frames.chroma_stride,
        height=height,
        width=width,
        channels=channels,
        level_bytes=recipe.levels.itemsize,
        row_tap_count=recipe.row_taps.shape[1],
        column_tap_count=recipe.column_taps.shape[1],
        row_taps=recipe.row_taps.ctypes.data,
        column_taps=recipe.column_taps.ctypes.data,
        levels=recipe.levels.ctypes.data,
    )
    result = np.empty(recipe.shape, recipe.levels.dtype)
    if _library().convert_frame(ctypes.byref(fields), data.ctypes, result.ctypes):
        raise MemoryError
    return result
