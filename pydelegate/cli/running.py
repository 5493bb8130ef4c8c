"""What `classify` and `detect` share: label_image's flags, the device, and the walk over photos."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray
from PIL import Image

from pydelegate.cli import USER_MISTAKE, inputs, notice, path_argument, printable, report
from pydelegate.delegate import state_of
from pydelegate.delegate.idle import idle_notice
from pydelegate.errors import InputError
from pydelegate.host import runtime
from pydelegate.host.model import load_external
from pydelegate.options import DEVICES, MAX_THREADS, resolve_options
from pydelegate.tools import units
from pydelegate.tools.session import load_quietly, options_to_add
from pydelegate.vision.model import ImageModel, Runner
from pydelegate.vision.photos import find_images, read_photo
from pydelegate.vision.preprocessing import Placement

MAX_CPU_THREADS = 1024
STDIN = Path("-")


class Timed(Protocol):
    @property
    def time_ms(self) -> float: ...


Result = TypeVar("Result", bound=Timed)
Result_co = TypeVar("Result_co", bound=Timed, covariant=True)


class Reader(Protocol[Result_co]):
    """A classifier or a detector: it reads a model's outputs."""

    model: ImageModel
    labels: list[str] | None

    def __call__(self, runner: Runner, tensor: NDArray[Any], placement: Placement) -> Result_co: ...


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser, kind: str) -> None:
    add = parser.add_argument
    add(
        "-i",
        "--image",
        required=True,
        nargs="+",
        action="extend",
        type=path_argument,
        help="photos, or folders of them",
    )
    add("--frames", metavar="FORMAT:WxH[:STRIDE]", help="-i is raw yuyv, nv12, bgr or rgb frames; `-i -` is a pipe")
    add("-m", "--model_file", required=True, type=path_argument, help=f"the .tflite {kind}")
    add("-l", "--label_file", type=path_argument, help="class names, one a line (default: those packed in the model)")
    inputs.add_arguments(parser)
    add("--num_threads", type=count, help="threads for TFLite and for the simulator")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--delegate",
        choices=(*DEVICES, "cpu"),
        help="where to run (default: auto); npu and sim insist",
    )
    where.add_argument("-e", "--ext_delegate", metavar="PATH", help="load this delegate library instead")
    add("-o", "--ext_delegate_options", dest="options", action="append", default=[], help='as "key:value;key:value"')
    add("--json", action="store_true", help="print one JSON report")


def inspect_model(args: argparse.Namespace) -> ImageModel:
    if (args.num_threads or 0) > MAX_CPU_THREADS:
        raise InputError(f"--num_threads is at most {MAX_CPU_THREADS}, not {args.num_threads}")
    if STDIN in args.image and args.frames is None:
        raise InputError("`-i -` reads raw frames, so it needs their format, such as --frames yuyv:640x480")
    return ImageModel.inspect(args.model_file, inputs.preprocessing(args))


def find_photos(args: argparse.Namespace, deep: bool = False) -> list[Path]:
    own = args.model_file, args.label_file, getattr(args, "truth", None)
    return find_images(args.image, notice, deep=deep, besides=own)


def start(args: argparse.Namespace, reader: Reader[Any]) -> tuple[Runner, str]:
    """Open the model on its device, and say on stderr where that is. Returns the runner and those words."""
    options = _options(args)
    delegate = _load_delegate(args, options)
    runner = Runner(reader.model, delegate, args.num_threads)
    means_it = args.delegate in ("npu", "sim")
    if means_it and (added := options_to_add(reader.model.path, options, state_of(delegate).plans)):
        delegate = load_quietly(options | added)
        runner = Runner(reader.model, delegate, args.num_threads)
    where = _describe(delegate, args.ext_delegate)
    notice(f"running on {where}")
    if delegate and not args.ext_delegate and (idle := idle_notice(state_of(delegate).plans)):
        notice(idle)
    if reader.labels is None:
        notice("the model holds no labels, so classes are numbered; give names with -l")
    notice(reader.model.input)
    return runner, where


def run_photos(
    args: argparse.Namespace,
    paths: Sequence[Path],
    reader: Reader[Result],
    lines: Callable[[Result], Iterable[str]],
    keep: Callable[[Path, Image.Image, Result], None] | None = None,
) -> int:
    with_names = len(paths) > 1 or args.image[0].is_dir()
    runner, where = None, ""
    reports: list[dict[str, Any]] = []
    try:
        for path, photo in readable(paths):
            if runner is None:
                runner, where = start(args, reader)
            result = reader(runner, *reader.model.input.prepare(photo))
            if keep:
                keep(path, photo, result)
            reports.append({"image": str(path), **vars(result)})
            if not args.json:
                shown = [*[f"{path}:"] * with_names, *lines(result), f"time: {result.time_ms:.3f}ms"]
                print(*map(printable, shown), sep="\n", flush=True)
    finally:
        if args.json and reports:
            report.print_json({"model": str(reader.model.path), "ran_on": where, "images": reports})
    return 0 if len(reports) == len(paths) else USER_MISTAKE


def readable(paths: Iterable[Path]) -> Iterator[tuple[Path, Image.Image]]:
    """One bad photo does not cost the results of the others."""
    for path in paths:
        try:
            yield path, read_photo(path)
        except InputError as error:
            notice(error)


def _options(args: argparse.Namespace) -> dict[str, str]:
    options = report.delegate_options(args)
    if args.delegate in DEVICES:
        options["device"] = args.delegate
    if args.num_threads and not args.ext_delegate:
        options.setdefault("threads", str(min(args.num_threads, MAX_THREADS)))
    return options


def _load_delegate(args: argparse.Namespace, options: dict[str, str]) -> Any:
    if args.ext_delegate:
        return _load_external(args.ext_delegate, options, announce=not args.json)
    if args.delegate == "cpu":
        resolve_options(options)  # a misspelt option is a mistake here too
        return None
    return load_quietly(options)


def _load_external(path: str, options: dict[str, str], announce: bool) -> Any:
    delegate = load_external(path, options)
    if announce:
        print(printable(f"Loading external delegate from {path} with args: {options}"))
    return delegate


def _describe(delegate: Any, library: str | None) -> str:
    cpu = f"the CPU ({runtime.name} {runtime.version})"
    if delegate is None:
        return cpu
    try:
        state = state_of(delegate)
    except KeyError:
        return f"the delegate {library}"
    partitions = [partition for plan in state.plans for partition in plan.partitions]
    if not partitions:
        return f"{cpu}, as no node was delegated"
    if not state.simulated:
        device = f"the NPU ({state.target})"
    elif not state.in_process:
        device = f"the simulator ({state.target}, behind an emulated device node)"
    else:
        device = f"the simulator ({state.target}, {state.options.engine} engine)"
    claimed = sum(len(partition.operations) for partition in partitions)
    nodes = sum(len(plan.graph.operations) for plan in state.plans)
    return f"{device}: {claimed} of {nodes} nodes in {units.counted(len(partitions), 'partition')}"
