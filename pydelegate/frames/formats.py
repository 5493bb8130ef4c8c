"""Describes raw frames, and the input that is to be made of them."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError

LAYOUTS = ("yuyv", "nv12", "bgr", "rgb")
MAX_SIDE = 16384
MAX_STRIDE = 4 * MAX_SIDE


@dataclass(frozen=True)
class FrameFormat:
    """Says how a raw frame's bytes are laid out.

    Pixels that share chroma come in pairs, so an odd size takes as many chroma samples as the next even one.
    """

    layout: str
    width: int
    height: int
    stride: int = 0  # bytes from a row to the next; 0 where rows are back to back

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise InputError(f"unknown frame format {self.layout!r}; choose from {', '.join(LAYOUTS)}")
        if not (0 < self.width <= MAX_SIDE and 0 < self.height <= MAX_SIDE):
            raise InputError(f"a frame's sides must be 1 to {MAX_SIDE} pixels, not {self.width}x{self.height}")
        if self.stride and not self._row_bytes <= self.stride <= MAX_STRIDE:
            raise InputError(f"this frame's stride must be {self._row_bytes} to {MAX_STRIDE} bytes, not {self.stride}")

    @classmethod
    def parse(cls, text: str) -> "FrameFormat":
        """Read LAYOUT:WIDTHxHEIGHT, with an optional :STRIDE."""
        match = re.fullmatch(r"(\w+):(\d{1,9})x(\d{1,9})(?::(\d{1,9}))?", text.strip().lower())
        if not match:
            raise InputError(f"write frames as FORMAT:WIDTHxHEIGHT[:STRIDE], such as yuyv:640x480, not {text!r}")
        return cls(match[1], int(match[2]), int(match[3]), int(match[4] or 0))

    @property
    def row_stride(self) -> int:
        return self.stride or self._row_bytes

    @property
    def chroma_stride(self) -> int:
        """The bytes from a row of NV12's second plane to the next."""
        return max(self.row_stride, round_up(self.width, 2))

    @property
    def frame_bytes(self) -> int:
        chroma_rows = (self.height + 1) // 2 if self.layout == "nv12" else 0
        return self.height * self.row_stride + chroma_rows * self.chroma_stride

    @property
    def _row_bytes(self) -> int:
        return {"yuyv": 2 * round_up(self.width, 2), "nv12": self.width}.get(self.layout, 3 * self.width)


@dataclass(frozen=True, eq=False)
class FrameRecipe:
    """All that the CPU or OpenCL needs in order to convert frames of one format. Its arrays are contiguous."""

    frames: FrameFormat
    shape: tuple[int, int, int]  # the result's height, width and channels
    levels: NDArray[Any]  # [channel][pixel value]
    row_taps: NDArray[np.int32]  # [new row][tap][old row, weight]
    column_taps: NDArray[np.int32]


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
