"""Describes what a model is run on: a photo or a frame. Each leaves its costly work until a worker asks for it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pydelegate.frames import FrameConverter, FrameFormat
from pydelegate.vision.photos import read_photo
from pydelegate.vision.preprocessing import ImageInput, Placement

FramePixels = tuple[FrameFormat, bytes | NDArray[np.uint8]]


@dataclass(frozen=True)
class Photo:
    path: Path
    content: bytes | None = None  # of a pipe, which cannot be read again

    is_live = False

    @property
    def source(self) -> str:
        return str(self.path)

    def prepare(self, image: ImageInput) -> tuple[NDArray[Any], Placement]:
        return image.prepare_photo(self.path, self.content)

    def whole(self) -> Image.Image:
        return read_photo(self.path, self.content)


@dataclass(frozen=True)
class Frame:
    source: str  # its file's name, or its stream's address
    number: int  # from 1. Frames that were dropped or damaged count too.
    time_s: float | None  # from the source's start, where it has timestamps
    is_live: bool
    pixels: Callable[[], FramePixels]
    opencl_device: str | None = None  # as for FrameConverter

    def prepare(self, image: ImageInput) -> tuple[NDArray[Any], Placement]:
        return image.prepare_frame(*self.pixels(), self.opencl_device)

    def whole(self) -> Image.Image:
        frames, data = self.pixels()
        to_rgb = FrameConverter(frames, (frames.height, frames.width, 3), np.arange(256, dtype=np.uint8), None)
        return Image.fromarray(to_rgb(data))


Picture = Photo | Frame
