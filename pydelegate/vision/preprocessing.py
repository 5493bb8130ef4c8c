"""Makes a model's input from a photo or a frame: it crops, resizes, scales, pads and lays out the pixels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.frames import FrameConverter, FrameFormat
from pydelegate.vision.metadata import Numbers
from pydelegate.vision.photos import read_reduced, resized_pixels
from pydelegate.vision.scaling import InputType, Normalization, Scaling, choose_scaling

LETTERBOX_GREY = 114  # what Ultralytics pads with in training
_COLOURS = (1, 3)
_SPARE_DETAIL = 1.5  # decoded pixels for each of the input's, along a side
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
    is_yolox: bool = False  # which pads only below and to the right, and may take BGR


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
        """Map boxes from the input's pixels to the photo's, and clip them to the part that the model saw."""
        source, target = self.source, self.target
        scale, start = (source.width / target.width, source.height / target.height), source[:2]
        points = (boxes.reshape(-1, 2) - target[:2]) * scale + start
        result: NDArray[np.float64] = points.clip(start, source[2:]).reshape(boxes.shape)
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
        """Read an input's shape. `details` is an item of `get_input_details()`."""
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
    centred: bool  # in the letterbox
    bgr: bool

    @classmethod
    def from_details(cls, details: Mapping[str, Any], asked: Preprocessing, training: Training) -> "ImageInput":
        shape, (scale, zero_point) = ImageShape.of(details), details["quantization"]
        kind = InputType(np.dtype(details["dtype"]), scale, zero_point, shape.channels)
        scaling = choose_scaling(kind, _numbers(asked.mean), _numbers(asked.std), training.normalization)
        # YOLOX takes plain pixels as BGR. Its first release, and the ports that scale their pixels, take RGB.
        span = np.ptp(scaling.table.astype(float)) * (scale or 1)
        bgr = training.is_yolox and shape.channels == 3 and bool(span > _PLAIN_PIXELS_SPAN)
        crop = asked.crop or training.crop
        return cls(details["index"], shape, scaling, crop, training.letterbox, not training.is_yolox, bgr)

    def __str__(self) -> str:
        shape = self.shape
        fit = f"the central {100 * self.crop:g}%" if self.crop else "letterboxed" if self.letterbox else "stretched"
        colours = "grey" if shape.channels == 1 else "BGR" if self.bgr else "RGB"
        layout = f"{shape.width}x{shape.height} {colours}"
        parts = [layout, "channels first", fit] if shape.channels_first else [layout, fit]
        is_from_pytorch = shape.channels_first and shape.channels == 3 and self.scaling.guessed
        return f"input: {', '.join(parts)}; {self.scaling.description}" + (
            f"; {_PYTORCH_HINT}" if is_from_pytorch else ""
        )

    def place(self, width: int, height: int) -> Placement:
        """Say where a picture of this size goes. A crop has the input's proportions, as in torchvision and timm."""
        across, down = self.shape.width, self.shape.height
        source, target = Window(0, 0, width, height), Window(0, 0, across, down)
        if self.crop:
            scale = self.crop * min(width / across, height / down)
            source = Window.centred(scale * across, scale * down, (width, height))
        elif self.letterbox:
            scale = min(across / width, down / height)
            target = Window.centred(scale * width, scale * height, (across, down))
            target = target if self.centred else Window(0, 0, target.width, target.height)
        return Placement(source, target)

    def prepare_photo(self, path: Path, content: bytes | None = None) -> tuple[NDArray[Any], Placement]:
        """Read a photo and make the input of it. `content` is the file's, if that has been read already."""
        photo, size = read_reduced(path, content, self._most_reduction)
        placement = self.place(*size)
        seen = photo.crop(self.place(*photo.size).source) if self.crop else photo
        target = placement.target
        # YOLOs are trained and run with OpenCV's bilinear resize, and other models as label_image does it.
        pixels = resized_pixels(seen, target.height, target.width, self.shape.channels, as_opencv=self.letterbox)
        return self.lay_out(self.scaling.apply(pixels), placement), placement

    def prepare_frame(
        self, frames: FrameFormat, data: bytes | NDArray[np.uint8], opencl_device: str | None
    ) -> tuple[NDArray[Any], Placement]:
        placement = self.place(frames.width, frames.height)
        return self.lay_out(self.converter(frames, opencl_device)(data), placement), placement

    @lru_cache(maxsize=4)  # noqa: B019 (a command has one input, and a video may change its size)
    def converter(self, frames: FrameFormat, opencl_device: str | None) -> FrameConverter:
        placement = self.place(frames.width, frames.height)
        shape, levels = (placement.target.height, placement.target.width, self.shape.channels), self.scaling.table
        return FrameConverter(
            frames, shape, levels, opencl_device, window=placement.source, antialias=not self.letterbox
        )

    def lay_out(self, values: NDArray[Any], placement: Placement) -> NDArray[Any]:
        """Make the tensor from the target's scaled [height, width, channels]. Every row of a batch gets the same."""
        shape, target = self.shape, placement.target
        if (target.height, target.width) != (shape.height, shape.width):
            grey_row = np.tile(self.scaling.table[:, LETTERBOX_GREY], (1, shape.width, 1))
            padded = grey_row.repeat(shape.height, axis=0)
            padded[target.top : target.bottom, target.left : target.right] = values
            values = padded
        if self.bgr:
            values = values[..., ::-1]
        ordered = values.transpose(2, 0, 1) if shape.channels_first else values
        return np.broadcast_to(np.ascontiguousarray(ordered).reshape(shape.whole[1:]), shape.whole)

    def _most_reduction(self, width: int, height: int) -> float:
        """Return how many times smaller a photo of this size may be decoded, with no loss that the model would see."""
        if self.letterbox:  # a YOLO's resize skips pixels, where a smaller decoding would average them
            return 1
        placement = self.place(width, height)
        source, target = placement.source, placement.target
        return min(source.width / target.width, source.height / target.height) / _SPARE_DETAIL
