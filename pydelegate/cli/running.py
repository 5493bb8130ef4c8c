"""What `classify` and `detect` share: label_image's flags for the model, and the device."""

import argparse
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from pydelegate.cli import inputs, notice, path_argument, printable, report
from pydelegate.delegate import state_of
from pydelegate.delegate.idle import idle_notice
from pydelegate.errors import InputError
from pydelegate.host import runtime
from pydelegate.host.model import load_external
from pydelegate.options import DEVICES, MAX_THREADS, resolve_options
from pydelegate.tools import units
from pydelegate.tools.session import load_quietly, options_to_add
from pydelegate.vision.model import ImageModel
from pydelegate.vision.preprocessing import Placement
from pydelegate.vision.runners import Runner

MAX_CPU_THREADS = 1024


class TimedResult(Protocol):
    @property
    def time_ms(self) -> float: ...


PictureResult = TypeVar("PictureResult", bound=TimedResult)
PictureResult_co = TypeVar("PictureResult_co", bound=TimedResult, covariant=True)


class PictureReader(Protocol[PictureResult_co]):
    """A classifier or a detector: it reads a model's outputs."""

    model: ImageModel
    labels: list[str] | None

    def __call__(self, runner: Runner, tensor: NDArray[Any], placement: Placement) -> PictureResult_co: ...


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser, kind: str) -> None:
    add = parser.add_argument
    add("-m", "--model_file", required=True, type=path_argument, help=f"the .tflite {kind}")
    add("-l", "--label_file", type=path_argument, help="class names, one a line (default: those packed in the model)")
    inputs.add_arguments(parser)
    add("--num_threads", type=count, help="threads for TFLite and for the simulator")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--delegate",
        choices=(*DEVICES, "cpu"),
        help="where to run (default: auto); npu and sim add the options that a small or float model needs",
    )
    where.add_argument("-e", "--ext_delegate", metavar="PATH", help="load this delegate library instead")
    add("-o", "--ext_delegate_options", dest="options", action="append", default=[], help='as "key:value;key:value"')


def inspect_model(args: argparse.Namespace) -> ImageModel:
    if (args.num_threads or 0) > MAX_CPU_THREADS:
        raise InputError(f"--num_threads is at most {MAX_CPU_THREADS}, not {args.num_threads}")
    return ImageModel.inspect(args.model_file, inputs.preprocessing(args))


def start(args: argparse.Namespace, reader: PictureReader[Any]) -> tuple[Runner, str]:
    """Open the model on its device, and say on stderr where that is. Returns the runner and those words."""
    options = _options(args)
    delegate = _load_delegate(args, options)
    runner = Runner(reader.model, delegate, args.num_threads)
    means_it = args.delegate in ("npu", "sim")
    if means_it and (added := options_to_add(reader.model.path, options, state_of(delegate))):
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


def cores_to_fill(delegate: Any) -> int:
    """Return how many interpreters it takes to keep the NPU busy. Without our delegate at work, that is one."""
    try:
        state = state_of(delegate)
    except (AttributeError, KeyError):
        return 1
    # `cores` ties every interpreter to the same cores, and with `dump` each would write the same captures.
    is_alone = state.options.cores or state.options.dump or not any(plan.partitions for plan in state.plans)
    return 1 if is_alone else state.options.chip.cores


def _options(args: argparse.Namespace) -> dict[str, str]:
    options = report.delegate_options(args)
    if args.delegate in DEVICES:
        options["device"] = args.delegate
    if args.num_threads and not args.ext_delegate:
        options.setdefault("threads", str(min(args.num_threads, MAX_THREADS)))
    return options


def _load_delegate(args: argparse.Namespace, options: dict[str, str]) -> Any:
    if args.ext_delegate:
        return _load_external(args.ext_delegate, options, announce=not (args.json or args.json_lines))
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
