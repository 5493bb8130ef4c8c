"""Finds photos, and reads them as they look in a viewer."""

import io
import math
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from pydelegate.errors import InputError

MAX_PIXELS = 160_000_000  # above any camera's everyday output
MAX_NAMED = 10  # files in one line
_FEWEST_TO_REDUCE = 2_000_000  # pixels. A smaller photo is quick to decode whole, and so gives label_image's scores.
_SIGNATURE_BYTES = 16  # by which Pillow knows a format
_HUGE = 30_000_000  # pixels. Threads decode such photos one at a time, since each takes hundreds of megabytes.
_DECODING_A_HUGE_PHOTO = threading.Lock()
_VIDEO_SUFFIXES = {".avi", ".h264", ".h265", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpg", ".ts", ".webm"}

# Pillow only recognises these, and it would hand EPS to Ghostscript, which runs it as a program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_NO_DECODER = {".heic": "HEIC", ".heif": "HEIF", ".hif": "HEIF", ".avif": "AVIF", ".jxl": "JPEG XL"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_UPRIGHT[tag] for tag in (5, 6, 7, 8)]

# Pillow remarks on large photos and on odd EXIF tags. `catch_warnings` would not be safe among threads.
warnings.filterwarnings("ignore", module=r"PIL\.")


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_DECODED]


def find_images(
    paths: Iterable[str | os.PathLike[str]],
    say: Callable[[str], None],
    otherwise: Collection[str] = (),
    deep: bool = False,
    besides: Iterable[Path | None] = (),
) -> list[Path]:
    """List the files, with each folder replaced by the images in it, in order of name. `say` is told what is left out.

    A folder without images gives its files that have one of the suffixes in `otherwise`. `deep` searches subfolders
    too. `besides` are files that the command was given for other uses, which need no mention.
    """
    found, expected = [], {os.path.realpath(file) for file in besides if file}
    for path in map(Path, paths):
        if not path.is_dir():
            found.append(path)
            continue
        entries = [entry for entry in _entries(path, deep) if os.path.realpath(entry) not in expected]
        taken = list(filter(_is_image, entries)) or [entry for entry in entries if entry.suffix.lower() in otherwise]
        others = _left_out(sorted(set(entries) - set(taken)))
        if not taken:
            instead = f"; it has {'; and '.join(others)}" if others else ""
            raise InputError(f"the folder {path} holds no images{instead}")
        for other in others:
            say(f"left out of {path}: {other}")
        found += taken
    return found


def _entries(folder: Path, deep: bool, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    above = (*above, folder.resolve())
    # macOS leaves a hidden "._name.jpg" beside each photo on a memory card.
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        if not (deep and entry.is_dir()):
            yield entry
        elif entry.resolve() not in above:  # a link may lead back up
            yield from _entries(entry, deep, above)


def _is_image(path: Path) -> bool:
    """Tell a photo by its suffix, so that a damaged one gets its error, or else by its content."""
    if Image.registered_extensions().get(path.suffix.lower()) in _formats():
        return not path.exists() or path.is_file()
    if not path.is_file():
        return False
    try:
        with _opened(path):
            return True
    except InputError:
        return False


def may_be_a_photo(path: Path) -> bool:
    """Tell whether a file is a photo, or else should get the error that says why it cannot be read as one."""
    return _is_image(path) or path.suffix.lower() in _NO_DECODER or not path.stat().st_size


def starts_as_a_photo(head: bytes) -> bool:
    """Tell whether a pipe that starts with these bytes brings a photo."""
    recognisers = (Image.OPEN[name][1] for name in _formats())
    return len(head) < _SIGNATURE_BYTES or any(accepts and accepts(head[:_SIGNATURE_BYTES]) for accepts in recognisers)


def has_a_video_suffix(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def some_names(names: Sequence[object]) -> str:
    more = len(names) - MAX_NAMED
    return ", ".join(map(str, names[:MAX_NAMED])) + (f" and {more} more" if more > 0 else "")


def _left_out(entries: Sequence[Path]) -> list[str]:
    reasons: dict[str, list[str]] = {}
    for entry in entries:
        if entry.is_dir():
            reason = "folders are not searched"
        elif has_a_video_suffix(entry):
            reason = "a video is only read if -i names it"
        elif kind := _NO_DECODER.get(entry.suffix.lower()):
            reason = f"this Pillow cannot read {kind}; save as JPEG"
        else:
            reason = "not in a format that Pillow reads"
        reasons.setdefault(reason, []).append(entry.name)
    return [f"{some_names(names)} ({reason})" for reason, names in reasons.items()]


@contextmanager
def _opened(path: str | os.PathLike[str], content: bytes | None = None) -> Iterator[Image.Image]:
    try:
        with Image.open(path if content is None else io.BytesIO(content), formats=_formats()) as image:
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"the image {path} has over {MAX_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        if not content and Path(path).stat().st_size == 0:
            raise InputError(f"the image {path} is empty") from None
        if kind := _NO_DECODER.get(Path(path).suffix.lower()):
            raise InputError(f"the image {path} is {kind} that this Pillow cannot read; save it as JPEG") from None
        raise InputError(f"the image {path} is not a readable JPEG, PNG or other file that Pillow knows") from None
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, Pillow's decoders raise errors of every kind
        raise InputError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None


def read_photo(path: str | os.PathLike[str], content: bytes | None = None) -> Image.Image:
    """Read a photo upright, opaque and in RGB. `content` is the file's, if that has been read already."""
    return read_reduced(path, content, lambda width, height: 1)[0]


def read_reduced(
    path: str | os.PathLike[str], content: bytes | None, most_reduction: Callable[[int, int], float]
) -> tuple[Image.Image, tuple[int, int]]:
    """Read a photo as `read_photo` does, but a large JPEG at a fraction of its size, which is several times as quick.

    `most_reduction` says how many times smaller a photo of a width and height may be. Returns its full size too.
    """
    with _opened(path, content) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        full_size = None
        if image.format in ("JPEG", "MPO") and image.width * image.height >= _FEWEST_TO_REDUCE:
            full_size = (image.height, image.width) if _turn_upright(image) in _SIDEWAYS else image.size
            reduction = max(most_reduction(*full_size), 1)
            image.draft(None, (math.ceil(image.width / reduction), math.ceil(image.height / reduction)))
        with _DECODING_A_HUGE_PHOTO if image.width * image.height > _HUGE else nullcontext():
            image.load()  # which turns a TIFF upright, and drops its tag
            turn, photo = _turn_upright(image), _opaque_8_bit(image)
            photo = photo if photo.mode == "RGB" else photo.convert("RGB")
            photo = photo if turn is None else photo.transpose(turn)
    return photo, full_size or photo.size


def read_image(path: str | os.PathLike[str], height: int, width: int, channels: int) -> NDArray[np.uint8]:
    """Read a whole photo, resized to [height, width, channels]."""
    return resized_pixels(read_photo(path), height, width, channels)


def resized_pixels(
    photo: Image.Image, height: int, width: int, channels: int, as_opencv: bool = False
) -> NDArray[np.uint8]:
    """Resize to RGB or grey: bicubically as label_image does, or else bilinearly and without antialiasing."""
    photo, size = photo.convert("L") if channels == 1 else photo, (width, height)
    if as_opencv and photo.size != size:
        resized = photo.transform(size, Image.Transform.EXTENT, (0, 0, *photo.size), Image.Resampling.BILINEAR)
    else:
        resized = photo.resize(size)
    return np.asarray(resized).reshape(height, width, channels)


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    """Read EXIF's orientation alone. Pillow's `exif_transpose` writes all tags back, and fails on a mistyped one."""
    with suppress(Exception):  # a viewer shows a photo with damaged EXIF as it is stored
        value = image.getexif()[ExifTags.Base.Orientation]
        return _UPRIGHT[int(value[0] if isinstance(value, bytes | tuple) else value)]
    return None


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise ValueError("32-bit samples have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey at 255
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image
    # What lies under a transparent pixel is arbitrary, and a viewer shows white.
    foreground = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(foreground, mask=foreground)
    return page
