"""The delegate's options, from a host, a command line or the environment."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydelegate.board_file import read_board_file
from pydelegate.compiler.settings import POLICIES, Settings
from pydelegate.compiler.target import Target
from pydelegate.driver.base import check_cores
from pydelegate.errors import InputError
from pydelegate.node_lists import NodeList, parse_nodes
from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.npu.chip import CHIPS, RK3588, Chip
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.measurements import BoardTimes
from pydelegate.simulator.engines import ENGINE_NAMES, EngineChoice

ENVIRONMENT_VARIABLE = "PYDELEGATE_OPTIONS"
DEVICES = ("auto", "npu", "sim")
MAX_THREADS = 64
MAX_DEFAULT_THREADS = 4  # layers are too small to keep more busy


def default_threads() -> int:
    return min(len(os.sched_getaffinity(0)), MAX_DEFAULT_THREADS)


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    target: KernelDriver = KernelDriver.ROCKET
    chip: Chip = RK3588  # to simulate; the delegate replaces it by a real device's
    engine: str = "native"
    threads: int = field(default_factory=default_threads)
    opencl_device: str = ""
    policy: str = "fast"
    fp16: bool | None = None  # None is auto: as the host or the model asks
    verbose: bool = False
    dump: Path | None = None
    cores: tuple[int, ...] = ()  # none leaves the choice to the kernel
    strict: bool = True  # for emulate and replay
    verify: bool = True
    cache: Path | None = None  # the user's cache folder
    keep_on_cpu: NodeList = NodeList()
    board: Path | None = None
    clock: float | None = None  # in MHz
    times: BoardTimes | None = None  # no option: those of the file `board`, or else of the board that this runs on

    @property
    def engine_choice(self) -> EngineChoice:
        return EngineChoice(self.engine, self.threads, self.opencl_device)

    def target_under(self, kernel: KernelDriver) -> Target:
        """Return what to plan and estimate for: the published times, then the board's own, then the option `clock`."""
        stock = Target.of(kernel, chip=self.chip)
        times = self.times if self.times and self.times.chip is self.chip else None
        timing = times.applied_to(stock.timing, kernel) if times else stock.timing
        return replace(stock, timing=timing.at_clock(self.clock))

    def settings(self, target: KernelDriver) -> Settings:
        """Return what to ask of the compiler. A real device decides the kernel driver, whatever the option says."""
        return Settings(self.target_under(target), self.policy, bool(self.fp16), cores=len(self.cores) or 1)


def _one_of(values: Mapping[str, object]) -> Callable[[str], object]:
    def convert(text: str) -> object:
        if text.lower() not in values:
            raise ValueError(f"choose from {', '.join(values)}")
        return values[text.lower()]

    return convert


def _threads(text: str) -> int:
    if not text.isdecimal() or not 1 <= float(text) <= MAX_THREADS:
        raise ValueError(f"give a whole number from 1 to {MAX_THREADS}")
    return int(text)


def _cores(text: str) -> tuple[int, ...]:
    if text.lower() == "auto":
        return ()
    numbers, known = {number.strip() for number in text.split(",")}, [str(core) for core in range(RKNPU_CORES)]
    if not numbers.issubset(known):
        raise ValueError(f"choose from auto, {', '.join(known)}, or a list such as {','.join(known)}")
    return tuple(sorted(map(int, numbers)))


def _clock(text: str) -> float:
    with suppress(ValueError):
        if 1 <= float(text) < math.inf:
            return float(text)
    raise ValueError("give the NPU's clock as a number, of at least 1 MHz")


def _path(kind: str, text: str) -> Path:
    if not text:
        raise ValueError(f"give a {kind}")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("that home folder is not known") from None


_SWITCH = {"0": False, "1": True, "false": False, "true": True}
_switch = _one_of(_SWITCH)

_CONVERTERS: dict[str, Callable[[str], Any]] = {
    "device": _one_of({name: name for name in DEVICES}),
    "target": _one_of({target.value: target for target in KernelDriver}),
    "chip": _one_of(CHIPS),
    "engine": _one_of({name: name for name in ENGINE_NAMES}),
    "threads": _threads,
    "opencl_device": str,
    "policy": _one_of({name: name for name in POLICIES}),
    "fp16": _one_of({"auto": None, **_SWITCH}),
    "verbose": _switch,
    "dump": partial(_path, "folder"),
    "cores": _cores,
    "strict": _switch,
    "verify": _switch,
    "cache": partial(_path, "folder"),
    "keep_on_cpu": parse_nodes,
    "board": partial(_path, "file"),
    "clock": _clock,
}


def parse_options(*texts: str) -> dict[str, str]:
    """Split "key:value;key:value". Spaces and empty pairs are ignored, and a value may hold colons."""
    options = {}
    for pair in filter(str.strip, ";".join(texts).split(";")):
        key, colon, value = pair.partition(":")
        if not colon:
            raise InputError(f"option {pair.strip()!r} has no value; write options as 'key:value;key:value'")
        options[key.strip()] = value.strip()
    return options


def _convert(options: Mapping[str, object]) -> dict[str, Any]:
    converted = {}
    for spelled, value in options.items():
        key, text = spelled.strip(), str(value).strip()
        if key not in _CONVERTERS:
            raise InputError(f"unknown option {key!r}; choose from {', '.join(_CONVERTERS)}")
        try:
            converted[key] = _CONVERTERS[key](text)
            if key == "board":
                converted["times"] = times = read_board_file(converted[key])
                converted.setdefault("target", times.kernel)
                converted.setdefault("chip", times.chip)
        except ValueError as error:
            raise InputError(f"option {key} cannot be {text!r}; {error}") from None
    return converted


def environment_options() -> dict[str, str]:
    return parse_options(os.environ.get(ENVIRONMENT_VARIABLE, ""))


def resolve_options(options: Mapping[str, object]) -> Options:
    """Check the options, and take those that are not given from the environment."""
    try:
        defaults = _convert(environment_options())
    except InputError as error:
        raise InputError(f"{ENVIRONMENT_VARIABLE}: {error}") from None
    resolved = Options(**(defaults | _convert(options)))
    # Which driver and chip a real device has shows only when it is opened.
    if resolved.device == "sim":
        check_cores(resolved.cores, resolved.target, resolved.chip)
    else:
        check_cores(resolved.cores, KernelDriver.RKNPU, RK3588)
    return resolved
