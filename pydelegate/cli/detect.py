"""Find objects in photos. Prints each one's score, class and box: left, top, right and bottom, in pixels."""

import argparse
import io
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from PIL import Image

from pydelegate.cli import notice, path_argument, running
from pydelegate.cli.camera import run_frames
from pydelegate.errors import InputError
from pydelegate.vision.detector import Detections, Detector
from pydelegate.vision.drawing import draw_boxes

DEFAULT_THRESHOLD, DEFAULT_TOP = 0.25, 300  # Ultralytics' own
_JPEG_QUALITY = 90
_KEPT_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}  # which every viewer opens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    running.add_arguments(parser, "detector")
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--threshold", type=float, default=DEFAULT_THRESHOLD, metavar="SCORE", help=f"the lowest to keep {default}")
    add("--top", type=running.count, default=DEFAULT_TOP, metavar="N", help=f"most boxes for each photo {default}")
    add("--draw", type=path_argument, metavar="DIR", help="write the photos with their boxes into this folder")


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.threshold <= 1:
        raise InputError(f"--threshold is a score from 0 to 1, such as 0.5, not {args.threshold:g}")
    detector = Detector(running.inspect_model(args), args.label_file, args.top, args.threshold)
    if detector.warning:
        notice(detector.warning)
    if args.frames is not None:
        draw = _Drawings(args.draw, args.image).add if args.draw else None
        run_frames(args, detector, lambda result: "; ".join(_lines(result)), draw)
        return 0
    paths = running.find_photos(args)
    return running.run_photos(args, paths, detector, _lines, _Drawings(args.draw, paths).add if args.draw else None)


def _lines(result: Detections) -> list[str]:
    lines = [f"{found.score:08.6f}: {found.label} {[round(edge) for edge in found.box]}" for found in result.detections]
    return lines or ["nothing found"]


class _Drawings:
    """Each drawing has its photo's name, with a number where two photos share one."""

    def __init__(self, folder: Path, sources: Sequence[Path]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held = {_identity(file) for file in folder.iterdir() if file.is_file()}
        except FileExistsError:
            raise InputError(f"--draw takes a folder, and {folder} is not one") from None
        except OSError as error:
            raise InputError(f"cannot write drawings into {folder}: {error.strerror}") from None
        for source in sources:
            if source.suffix.lower() in _KEPT_FORMATS and source.is_file() and _identity(source) in held:
                raise InputError(f"--draw could write over {source}, which is in {folder}; choose another folder")
        self._folder = folder
        self._taken: set[str] = set()

    def add(self, source: Path, photo: Image.Image, result: Detections) -> None:
        name = source if source.suffix.lower() in _KEPT_FORMATS else Path(f"{source.name}.png")
        names = (f"{name.stem}{f'-{n}' * (n > 1)}{name.suffix}" for n in count(1))
        path = self._folder / next(each for each in names if each.casefold() not in self._taken)
        self._taken.add(path.name.casefold())
        content = io.BytesIO()
        try:
            draw_boxes(photo, result.detections).save(
                content, _KEPT_FORMATS[path.suffix.lower()], quality=_JPEG_QUALITY
            )
            path.write_bytes(content.getvalue())
        except OSError as error:
            raise InputError(f"cannot write the drawing {path}: {error.strerror or error}") from None


def _identity(file: Path) -> tuple[int, int]:
    """The same through any link."""
    status = file.stat()
    return status.st_dev, status.st_ino
