"""Reads the pictures in whatever `-i` names: photos, videos, cameras, streams and raw frames."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from io import BufferedReader
from pathlib import Path
from typing import cast

from pydelegate.errors import InputError
from pydelegate.frames import FrameFormat
from pydelegate.vision.photos import has_a_video_suffix, may_be_a_photo, starts_as_a_photo
from pydelegate.vision.pictures import Frame, FramePixels, Photo, Picture
from pydelegate.vision.video import Location, Video

STDIN = Path("-")
_V4L2_MAJOR = 81  # of Linux's video devices, whatever link leads to one


def is_video(location: Location) -> bool:
    """Tell whether to open something as a video. A named pipe may yet turn out to be one."""
    if isinstance(location, str) or location == STDIN or _is_camera(location):
        return True
    return location.is_file() and (has_a_video_suffix(location) or not may_be_a_photo(location))


def read_pictures(location: Location, live: bool | None, on_damage: Callable[[str], None]) -> Iterator[Picture]:
    """Yield a photo, or a video's frames. Where `live` is None, the video's source decides that."""
    if isinstance(location, Path) and (location == STDIN or location.is_fifo()):
        with _open_stream(location) as stream:
            if location != STDIN and not has_a_video_suffix(location) and starts_as_a_photo(stream.peek()):
                yield Photo(location, stream.read())
            else:
                yield from Video(location, live, on_damage, stream=stream).frames()
    elif isinstance(location, str) or is_video(location):
        yield from Video(location, live, on_damage, is_camera=_is_camera(location)).frames()
    else:
        yield Photo(location)


def read_raw_frames(path: Path, frames: FrameFormat, live: bool, opencl_device: str) -> Iterator[Frame]:
    name, number = "standard input" if path == STDIN else path, 0
    with _open_stream(path) as stream:
        while data := stream.read(frames.frame_bytes):
            number += 1
            if len(data) < frames.frame_bytes:
                raise InputError(
                    f"{name} ends within frame {number}, after {len(data)} of its {frames.frame_bytes} bytes; "
                    f"it was cut short, or is not raw {frames.layout} of {frames.width}x{frames.height}"
                )
            yield Frame(str(path), number, None, live, _constant((frames, data)), opencl_device)
    if not number:
        raise InputError(f"{name} holds no frames")


def _constant(pixels: FramePixels) -> Callable[[], FramePixels]:
    return lambda: pixels


def _is_camera(location: Location) -> bool:
    if isinstance(location, str) or not location.exists():
        return False
    status = location.stat()
    return stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) == _V4L2_MAJOR


def _open_stream(path: Path) -> BufferedReader | nullcontext[BufferedReader]:
    if path != STDIN:
        return path.open("rb")
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("`-i -` reads a video or raw frames from a pipe, such as ffmpeg's, and there is none")
    return nullcontext(cast(BufferedReader, sys.stdin.buffer))
