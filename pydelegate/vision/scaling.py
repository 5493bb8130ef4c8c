"""Chooses the value that a model's input gets for each pixel value."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.vision.metadata import Numbers

PIXELS = np.arange(256)
_ROWS_AT_ONCE = 32
# Calibration trims a few levels at either end, and a loosely calibrated YOLO still tells 55 levels apart. A mean and
# std that were meant for another model lose half of the levels, or nearly all.
_MOST_CLIPPED, _FEWEST_LEVELS = 0.25, 16


@dataclass(frozen=True)
class Normalization:
    """A pixel becomes (pixel - mean) / std."""

    mean: Numbers
    std: Numbers
    source: str

    def __str__(self) -> str:
        mean, std = (",".join(f"{number:g}" for number in numbers) for numbers in (self.mean, self.std))
        return f"mean {mean} and std {std} ({self.source})"


LABEL_IMAGE = Normalization((127.5,), (127.5,), "the default")


@dataclass(frozen=True)
class InputType:
    dtype: np.dtype[Any]
    scale: float  # 0 where it is not quantised
    zero_point: int
    channels: int


@dataclass(frozen=True, eq=False)
class Scaling:
    table: NDArray[Any]  # [channel][pixel value], in the input's type
    description: str
    guessed: bool  # neither the user nor the model gave a mean and std

    def apply(self, pixels: NDArray[np.uint8]) -> NDArray[Any]:
        """Look up the input's value for each of [height, width, channels] pixels."""
        height, width, channels = pixels.shape
        result, rows = np.empty((height, width * channels), self.table.dtype), pixels.reshape(height, -1)
        starts = np.tile(np.arange(channels, dtype=np.uint16) * len(PIXELS), width)  # of each channel's table
        # `take` widens its indices to 64 bits, which stay in the cache for a few rows.
        for top in range(0, height, _ROWS_AT_ONCE):
            band = slice(top, top + _ROWS_AT_ONCE)
            self.table.take(rows[band] + starts, out=result[band], mode="wrap")  # the quickest; no index is outside
        return result.reshape(pixels.shape)


def choose_scaling(kind: InputType, mean: Numbers | None, std: Numbers | None, own: Normalization | None) -> Scaling:
    """Choose the input's value for each pixel value. The user's `mean` and `std` each win over the model's `own`.

    An 8-bit input was calibrated on whole images, so 0 to 255 spans its range however the model was trained. That is
    what it gets when nothing else is known.
    """
    dtype = kind.dtype
    if dtype.kind not in "iuf" or (dtype.kind != "f" and dtype.itemsize > 1 and not kind.scale):
        raise InputError(f"the model's input is {dtype}; an image needs a quantised or float input")
    if own and not {len(own.mean), len(own.std)} <= {1, kind.channels}:
        own = None
    asked = None if mean is None and std is None else _asked(kind, mean, std, own or LABEL_IMAGE)
    if dtype.itemsize == 1 and not kind.scale:
        return _spread(kind, "; it has no scale, so a mean and std do not apply" if asked else "", guessed=False)
    if dtype.itemsize == 1 and not asked:
        return _for_8_bits(kind, own)
    chosen = asked or own or LABEL_IMAGE
    table, suits = _table(kind, chosen)
    remark = "" if suits else f", which do not suit the input's range of {_range(kind)}"
    if asked and _in_fractions(asked.mean, asked.std):
        remark += "; these apply to pixels of 0 to 255, so multiply PyTorch's by 255"
    return Scaling(table, f"{chosen}{remark}", chosen is LABEL_IMAGE)


def _asked(kind: InputType, mean: Numbers | None, std: Numbers | None, otherwise: Normalization) -> Normalization:
    for flag, numbers in (("--input_mean", mean), ("--input_std", std)):
        if numbers and len(numbers) not in (1, kind.channels):
            channels = "1 channel" if kind.channels == 1 else f"{kind.channels} channels"
            raise InputError(f"{flag} has {len(numbers)} numbers, but the model's input has {channels}")
    if not (mean and std):
        source = f"{'mean' if mean else 'std'} as given, {'std' if mean else 'mean'} is {otherwise.source}"
        return Normalization(mean or otherwise.mean, std or otherwise.std, source)
    # One number for all channels is label_image's form, and means what it does there.
    if _in_fractions(mean, std) and len(mean + std) > 2:
        mean, std = (tuple(255 * number for number in numbers) for numbers in (mean, std))
        return Normalization(mean, std, "as given for pixels of 0 to 1, times 255")
    return Normalization(mean, std, "as given")


def _in_fractions(mean: Numbers, std: Numbers) -> bool:
    """Tell whether a mean and std are for pixels of 0 to 1, as torchvision and timm write them.

    No model takes the values past 255 that these would give to whole pixels.
    """
    return all(0 <= number <= 1 for number in mean) and all(0 < number < 1 for number in std)


def _for_8_bits(kind: InputType, own: Normalization | None) -> Scaling:
    if own is None:
        return _spread(kind, "", guessed=True)
    table, suits = _table(kind, own)
    if not suits:  # TFLite's own libraries give 8-bit inputs plain pixels, so nobody notices wrong metadata
        return _spread(kind, f", since {own} do not suit its range of {_range(kind)}", guessed=True)
    plain = _spread(kind, "", guessed=False).table
    # Where the two differ only by rounding, plain pixels give the scores that other programs do.
    return Scaling(plain if np.abs(table.astype(int) - plain).max() <= 1 else table, str(own), guessed=False)


def _spread(kind: InputType, remark: str, guessed: bool) -> Scaling:
    table = np.tile(PIXELS + np.iinfo(kind.dtype).min, (kind.channels, 1)).astype(kind.dtype)
    return Scaling(table, f"pixels spread over the whole {kind.dtype} input{remark}", guessed)


def _table(kind: InputType, normalization: Normalization) -> tuple[NDArray[Any], bool]:
    """Return the input's value for each pixel value, and whether the input can hold what the normalization gives."""
    mean, std = (np.resize(numbers, (kind.channels, 1)) for numbers in (normalization.mean, normalization.std))
    with np.errstate(over="ignore"):
        real = (PIXELS - mean) / std
    if np.abs(real).max() > np.finfo(kind.dtype if kind.dtype.kind == "f" else np.float32).max:
        raise InputError("with this --input_mean and --input_std, pixels are too large for the model's input")
    if kind.dtype.kind == "f":
        return real.astype(kind.dtype), True
    limits, steps = np.iinfo(kind.dtype), np.rint(real / kind.scale) + kind.zero_point
    table = np.clip(steps, limits.min, limits.max)
    suits = (table != steps).mean() <= _MOST_CLIPPED and len(np.unique(table)) >= _FEWEST_LEVELS
    return table.astype(kind.dtype), bool(suits)


def _range(kind: InputType) -> str:
    limits = np.iinfo(kind.dtype)
    return " to ".join(f"{(limit - kind.zero_point) * kind.scale:.3g}" for limit in (limits.min, limits.max))
