"""Runs a classifier or a detector on the pictures that `-i` names. Reading, the NPU and printing overlap."""

import argparse
import os
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from time import perf_counter
from typing import Any, Generic

from pydelegate.cli import USER_MISTAKE, notice, path_argument, report, running
from pydelegate.cli.rates import FrameRates, StepTimes
from pydelegate.cli.running import PictureReader, PictureResult
from pydelegate.errors import DeviceError, InputError
from pydelegate.frames import FrameFormat
from pydelegate.options import resolve_options
from pydelegate.vision.photos import find_images
from pydelegate.vision.pictures import Frame, Picture
from pydelegate.vision.pipeline import OrderedWorkers
from pydelegate.vision.runners import RunnerPool
from pydelegate.vision.sources import is_video, read_pictures, read_raw_frames
from pydelegate.vision.video import Location

_MOST_DECODERS = 4  # threads beside one for each interpreter; each may hold a whole photo
_PHOTOS_PER_INTERPRETER = 2  # for fewer, opening one more takes longer than it saves


def add_arguments(parser: argparse.ArgumentParser, is_required: bool = True) -> None:
    add, sources = parser.add_argument, "photos or folders of them, videos, a camera, a stream's URL, or - for a pipe"
    add("-i", "--image", required=is_required, nargs="+", action="extend", type=_location, help=sources)
    add("--frames", metavar="FORMAT:WxH[:STRIDE]", help="-i is raw yuyv, nv12, bgr or rgb frames")
    add("--live", action=argparse.BooleanOptionalAction, help="drop old frames (default: of cameras and live streams)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON report at the end")
    form.add_argument("--json-lines", action="store_true", help="print a JSON object for each photo or frame")


def _location(text: str) -> Location:
    return text if re.match(r"[a-zA-Z][\w+.-]*://", text) else path_argument(text)


def find_locations(args: argparse.Namespace, deep: bool = False) -> list[Location]:
    """List what `-i` names, with each folder replaced by its photos. `deep` searches subfolders too."""
    own, found = [args.model_file, args.label_file, getattr(args, "truth", None)], list[Location]()
    for each in args.image:
        is_folder = isinstance(each, Path) and args.frames is None and each.is_dir()
        found += find_images([each], notice, deep=deep, besides=own) if is_folder else [each]
    return found


class PictureRun(Generic[PictureResult]):
    """One command's run over its pictures. One that cannot be read gets a notice, and costs no other its result."""

    def __init__(self, args: argparse.Namespace, reader: PictureReader[PictureResult]) -> None:
        self._args, self._reader = args, reader
        self._pool: RunnerPool | None = None
        self._cores = 1
        self.where = ""  # the device in words, once it is open
        self.converted_with: str | None = None  # for raw frames
        self.rates = FrameRates()
        self.status = 0

    def run(self, locations: Sequence[Location], deliver: Callable[[Picture, PictureResult], None]) -> None:
        """Deliver each picture with its result, in order. `deliver` may be called on any thread, one at a time."""

        def finish(picture: Picture, outcome: tuple[PictureResult, StepTimes] | InputError) -> None:
            if isinstance(outcome, InputError):
                self._complain(outcome)
            else:
                deliver(picture, outcome[0])
                self.rates.count_result(picture, outcome[1])

        with closing(self._pictures(locations)) as source:
            pictures = self.rates.watch(source)
            # The first picture that can be read opens the device. So a mistake comes first, and Ctrl-C ends a compile.
            while self._pool is None and (picture := next(pictures, None)):
                finish(picture, self._work(picture))
            if not (self._pool and (following := list(islice(pictures, 1)))):
                return
            has_frames = isinstance(following[0], Frame) or any(map(is_video, locations))
            self._grow(self._pool, self._cores if has_frames else len(locations) // _PHOTOS_PER_INTERPRETER)
            self.rates.end_start_up()
            threads = self._pool.size + min(len(os.sched_getaffinity(0)), _MOST_DECODERS)
            workers = OrderedWorkers(self._work, finish, lambda each: each.is_live, threads, self._pool.size + 1)
            workers.run(chain(following, pictures))

    def _pictures(self, locations: Sequence[Location]) -> Generator[Picture, None, None]:
        if self._args.frames is not None:
            yield from self._raw_frames(list(map(Path, locations)))
            return
        for location in locations:
            try:
                yield from read_pictures(location, self._args.live, self._complain)
            except InputError as error:
                self._complain(error)

    def _raw_frames(self, paths: Sequence[Path]) -> Iterator[Frame]:
        frames = FrameFormat.parse(self._args.frames)
        choice = resolve_options({} if self._args.ext_delegate else report.delegate_options(self._args)).opencl_device
        device = self._reader.model.input.converter(frames, choice).device
        self.converted_with = f"OpenCL on {device.name}" if device else "the CPU"
        for path in paths:
            yield from read_raw_frames(path, frames, bool(self._args.live), choice)

    def _work(self, picture: Picture) -> tuple[PictureResult, StepTimes] | InputError:
        started = perf_counter()
        try:
            prepared = picture.prepare(self._reader.model.input)
        except InputError as error:
            return error
        converting = perf_counter() - started
        with (self._pool or self._start(picture)).borrowed() as runner:
            started = perf_counter()
            return self._reader(runner, *prepared), StepTimes(converting, perf_counter() - started)

    def _start(self, first: Picture) -> RunnerPool:
        runner, self.where = running.start(self._args, self._reader)
        if self.converted_with:
            notice(f"converting frames with {self.converted_with}")
        if first.is_live and self._args.live is None:
            notice(f"{first.source} is live, so old frames are dropped; --no-live keeps them all")
        self._pool, self._cores = RunnerPool(runner), running.cores_to_fill(runner.delegate)
        return self._pool

    def _grow(self, pool: RunnerPool, wanted: int) -> None:
        try:
            pool.grow_to(min(wanted, self._cores))
        except (DeviceError, MemoryError) as error:
            notice(f"using {pool.size} of the NPU's {self._cores} cores: {error or 'out of memory'}")

    def _complain(self, message: Any) -> None:
        notice(message)
        self.status = USER_MISTAKE
