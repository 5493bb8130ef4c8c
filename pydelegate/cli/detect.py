"""Find objects in photos or video. Prints each one's score, class and box: left, top, right and bottom, in pixels."""

import argparse
import io
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

from pydelegate.cli import notice, path_argument, pictures, running
from pydelegate.cli.results import print_results
from pydelegate.errors import InputError
from pydelegate.vision.detector import Detections, Detector
from pydelegate.vision.drawing import draw_boxes
from pydelegate.vision.pictures import Frame, Picture

DEFAULT_THRESHOLD, DEFAULT_TOP = 0.25, 300  # Ultralytics' own
_JPEG_QUALITY = 90
_KEPT_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}  # which every viewer opens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pictures.add_arguments(parser)
    running.add_arguments(parser, "detector")
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--threshold", type=float, default=DEFAULT_THRESHOLD, metavar="SCORE", help=f"the lowest to keep {default}")
    add("--iou", type=float, help="drop a box that overlaps a better one by more (default: 0.7, or for YOLOX 0.45)")
    add("--top", type=running.count, default=DEFAULT_TOP, metavar="N", help=f"most boxes for each photo {default}")
    add("--draw", type=path_argument, metavar="DIR", help="write the photos with their boxes into this folder")


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.threshold <= 1:
        raise InputError(f"--threshold is a score from 0 to 1, such as 0.5, not {args.threshold:g}")
    if args.iou is not None and not 0 <= args.iou <= 1:
        raise InputError(f"--iou is an intersection over union from 0 to 1, such as 0.45, not {args.iou:g}")
    detector = Detector(running.inspect_model(args), args.label_file, args.top, args.threshold, args.iou)
    if detector.warning:
        notice(detector.warning)
    locations = pictures.find_locations(args)
    draw = _Drawings(args.draw, [each for each in locations if isinstance(each, Path)]).add if args.draw else None
    return print_results(args, locations, detector, _lines, draw)


def _lines(picture: Picture, result: Detections) -> list[str]:
    lines = [f"{found.score:08.6f}: {found.label} {[round(edge) for edge in found.box]}" for found in result.detections]
    return lines or ["nothing found"]


class _Drawings:
    """Writes each picture with its boxes, under its photo's name or its frame's number. A second one gets `-2`."""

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

    def add(self, picture: Picture, result: Detections) -> None:
        source = Path(f"frame_{picture.number:06}.jpg") if isinstance(picture, Frame) else picture.path
        name = source if source.suffix.lower() in _KEPT_FORMATS else Path(f"{source.name}.png")
        names = chain([name.name], (f"{name.stem}-{n}{name.suffix}" for n in count(2)))
        path = self._folder / next(each for each in names if each.casefold() not in self._taken)
        self._taken.add(path.name.casefold())
        content, drawing = io.BytesIO(), draw_boxes(picture.whole(), result.detections)
        try:
            drawing.save(content, _KEPT_FORMATS[path.suffix.lower()], quality=_JPEG_QUALITY)
            path.write_bytes(content.getvalue())
        except OSError as error:
            raise InputError(f"cannot write the drawing {path}: {error.strerror or error}") from None


def _identity(file: Path) -> tuple[int, int]:
    """Return what tells a file from all others, through any link."""
    status = file.stat()
    return status.st_dev, status.st_ino
