"""The one way from a photo or a camera frame to a model's input: crop, resize, pad, scale and lay out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pydelegate.errors import InputError
from pydelegate.vision.metadata import Numbers
from pydelegate.vision.photos import resized_pixels
from pydelegate.vision.scaling import InputType, Normalization, Scaling, choose_scaling

LETTERBOX_GREY = 114  # what Ultralytics pads with in training
_COLOURS = (1, 3)
_PLAIN_PIXELS_SPAN = 200  # of 255, since calibration may trim either end
_PYTORCH_HINT = "a PyTorch model usually needs --input_mean 123.675,116.28,103.53 --input_std 58.395,57.12,57.375"


@dataclass(frozen=True)
class Preprocessing:
    """What the user asks for. What is None comes from the model."""

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    crop: float | None = None

    def __post_init__(self) -> None:
        mean, std = _numbers(self.mean) or (), _numbers(self.std) or ()
        if not all(map(math.isfinite, mean + std)) or 0 in std:
            raise InputError("--input_mean and --input_std must be finite, and --input_std cannot be 0")
        if self.crop is not None and not 0 < self.crop <= 1:
            raise InputError(f"--crop is a fraction above 0 and at most 1, such as 0.875, not {self.crop:g}")


def _numbers(given: float | Sequence[float] | None) -> Numbers | None:
    return None if given is None else tuple(np.ravel(given).astype(float).tolist()) or None


@dataclass(frozen=True)
class Training:
    """How the model's own photos were prepared, as far as its file tells."""

    normalization: Normalization | None = None
    crop: float | None = None
    letterbox: bool = False
    bgr: bool = False  # holds only while the model gets plain pixels of 0 to 255


class Window(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def centred(cls, width: float, height: float, within: tuple[int, int]) -> "Window":
        across, down = max(round(width), 1), max(round(height), 1)
        left, top = (within[0] - across) // 2, (within[1] - down) // 2
        return cls(left, top, left + across, top + down)

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top


@dataclass(frozen=True)
class Placement:
    """Which part of a photo goes to which part of the input."""

    source: Window
    target: Window

    def in_photo(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        """Rows of left, top, right and bottom, from the input's pixels to the photo's. They end where the view does."""
        source, target = self.source, self.target
        scale = np.tile([source.width / target.width, source.height / target.height], 2)
        start, end = np.tile(source[:2], 2), np.tile(source[2:], 2)
        result: NDArray[np.float64] = np.clip((boxes - np.tile(target[:2], 2)) * scale + start, start, end)
        return result


@dataclass(frozen=True)
class ImageShape:
    whole: tuple[int, ...]  # with the batch
    height: int
    width: int
    channels: int
    channels_first: bool

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> "ImageShape":
        """`details` is an item of `get_input_details()`."""
        shape = tuple(int(size) for size in details["shape"])
        sizes = (*shape[1:], 1) if len(shape) == 3 else shape[1:]
        if len(sizes) == 3 and all(shape):
            if sizes[2] in _COLOURS:
                return cls(shape, sizes[0], sizes[1], sizes[2], channels_first=False)
            if sizes[0] in _COLOURS:
                return cls(shape, sizes[1], sizes[2], sizes[0], channels_first=True)
        raise InputError(f"the model's input is {list(shape)}, not an image with 1 or 3 channels, first or last")


@dataclass(frozen=True, eq=False)
class ImageInput:
    """A model's input that takes an image."""

    index: int
    shape: ImageShape
    scaling: Scaling
    crop: float | None
    letterbox: bool
    bgr: bool

    @classmethod
    def from_details(cls, details: Mapping[str, Any], asked: Preprocessing, training: Training) -> "ImageInput":
        shape, (scale, zero_point) = ImageShape.of(details), details["quantization"]
        kind = InputType(np.dtype(details["dtype"]), scale, zero_point, shape.channels)
        scaling = choose_scaling(kind, _numbers(asked.mean), _numbers(asked.std), training.normalization)
        # YOLOX takes plain pixels as BGR. Its first release, and the ports that scale their pixels, take RGB.
        span = np.ptp(scaling.table.astype(float)) * (scale or 1)
        bgr = training.bgr and shape.channels == 3 and bool(span > _PLAIN_PIXELS_SPAN)
        return cls(details["index"], shape, scaling, asked.crop or training.crop, training.letterbox, bgr)

    def __str__(self) -> str:
        shape = self.shape
        fit = f"the central {100 * self.crop:g}%" if self.crop else "letterboxed" if self.letterbox else "stretched"
        colours = "grey" if shape.channels == 1 else "BGR" if self.bgr else "RGB"
        layout = f"{shape.width}x{shape.height} {colours}"
        hint = shape.channels_first and shape.channels == 3 and self.scaling.guessed
        parts = [layout, *["channels first"] * shape.channels_first, fit]
        return f"input: {', '.join(parts)}; {self.scaling.description}" + f"; {_PYTORCH_HINT}" * hint

    def place(self, width: int, height: int) -> Placement:
        """For a photo of this size. A crop has the input's proportions, as in torchvision and timm."""
        across, down = self.shape.width, self.shape.height
        source, target = Window(0, 0, width, height), Window(0, 0, across, down)
        if self.crop:
            scale = self.crop * min(width / across, height / down)
            source = Window.centred(scale * across, scale * down, (width, height))
        elif self.letterbox:
            scale = min(across / width, down / height)
            target = Window.centred(scale * width, scale * height, (across, down))
        return Placement(source, target)

    def prepare(self, photo: Image.Image) -> tuple[NDArray[Any], Placement]:
        placement = self.place(*photo.size)
        seen = photo.crop(placement.source) if self.crop else photo
        pixels = resized_pixels(seen, placement.target.height, placement.target.width, self.shape.channels)
        return self.lay_out(self.scaling.table[np.arange(self.shape.channels), pixels], placement), placement

    def lay_out(self, values: NDArray[Any], placement: Placement) -> NDArray[Any]:
        """The tensor, from the scaled [height, width, channels] of the target. Every row of a batch gets the same."""
        shape, target = self.shape, placement.target
        if (target.height, target.width) != (shape.height, shape.width):
            padded = np.tile(self.scaling.table[:, LETTERBOX_GREY], (shape.height, shape.width, 1))
            padded[target.top : target.bottom, target.left : target.right] = values
            values = padded
        if self.bgr:
            values = values[..., ::-1]
        ordered = values.transpose(2, 0, 1) if shape.channels_first else values
        return np.broadcast_to(np.ascontiguousarray(ordered).reshape(shape.whole[1:]), shape.whole)
