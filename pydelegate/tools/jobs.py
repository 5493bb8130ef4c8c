"""The command words of a compiled program or a capture, as the latency model and the disassembler take them."""

from collections.abc import Mapping
from pathlib import Path

from pydelegate.errors import InputError
from pydelegate.npu.commands import WORD_BYTES, KernelDriver
from pydelegate.npu.latency import estimate
from pydelegate.npu.timing import Estimate, Timing, stock_timing
from pydelegate.options import resolve_options
from pydelegate.program import Program, Region
from pydelegate.streams.capture import Capture

# A program has no addresses until it is loaded. These keep its regions apart, and show at a glance which is meant.
REGION_ADDRESSES = {
    Region.COMMANDS: 0x1000_0000,
    Region.INPUT: 0x2000_0000,
    Region.OUTPUT: 0x4000_0000,
    Region.CONSTANTS: 0x6000_0000,
    Region.SCRATCH: 0xA000_0000,
}

DelegateOptions = Mapping[str, str]
Jobs = list[list[list[int]]]


def program_jobs(program: Program) -> Jobs:
    words = program.linked_commands(REGION_ADDRESSES)
    return [[words[task.offset // WORD_BYTES :][: task.words].tolist() for task in job.tasks] for job in program.jobs]


def capture_jobs(capture: Capture) -> Jobs:
    return [[capture.words(stream) for stream in job] for job in capture.jobs]


def capture_target(capture: Capture, options: DelegateOptions) -> KernelDriver:
    """Return the kernel driver that the options name, or else the capture. Rockchip's compiler implies its own."""
    if "target" in options or "board" in options:
        return resolve_options(options).target
    return capture.target or (KernelDriver.RKNPU if capture.producer.startswith("rknn") else KernelDriver.ROCKET)


def check_capture_chip(path: Path, capture: Capture, options: DelegateOptions) -> None:
    """Refuse a capture for another chip than the option `chip` names. Without that option, the capture decides."""
    if "chip" in options and (asked := resolve_options(options).chip) is not capture.chip:
        raise InputError(f"{path} is a capture for the {capture.chip}, and not the {asked}; leave the option chip out")


def with_clock(options: DelegateOptions | None, clock_mhz: float | None) -> DelegateOptions:
    """Add the flag --clock to the options."""
    return {**(options or {}), **({} if clock_mhz is None else {"clock": str(clock_mhz)})}


def estimate_program(program: Program, timing: Timing | None = None) -> Estimate:
    """Estimate a program from its streams. By default that is with the published times."""
    return estimate(
        program_jobs(program), timing or stock_timing(program.target, program.chip), program.job_cores, program.chip
    )
