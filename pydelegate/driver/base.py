"""Defines the interface that both kernel drivers are used through, and their errors."""

import abc
import ctypes
import enum
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pydelegate.driver.system import DeviceFile
from pydelegate.errors import DeviceError, InputError
from pydelegate.npu.abi import PAGE_BYTES, RKNPU_CORE_GROUPS
from pydelegate.npu.chip import Chip
from pydelegate.npu.commands import KernelDriver
from pydelegate.program import Program, Region

# Enough for a profiler's timer during the longest wait, and still a quick end if the call can never complete.
MAX_INTERRUPTIONS = 20_000
# After each buffer. The NPU fetches the padding of a packed image's last row, and hangs on a page that is not mapped;
# nobody has measured what else it reads ahead.
SLACK_BYTES = PAGE_BYTES


class IoctlError(DeviceError):
    def __init__(self, request: enum.IntEnum, error: OSError) -> None:
        super().__init__(f"the kernel's {request.name} call failed: {error.strerror}")
        self.errno = error.errno


class UnfinishedJobError(DeviceError):
    """A job hung, or the kernel dropped it."""


class UnservedJobError(UnfinishedJobError):
    """The job did not get its turn, which is no fault of its own."""


class RefusedJobError(UnservedJobError):
    """rknpu answered EINVAL, as it does at once for a core that the chip lacks."""


@dataclass(frozen=True)
class Dispatch:
    """How a program's jobs are handed to the kernel."""

    # Empty leaves the choice to the kernel. Where they are fewer than a submit's jobs, those take turns.
    # rocket always chooses, so there they only say how many cores share a run.
    cores: tuple[int, ...] = ()
    plain: bool = False  # never let a core fetch one task's registers while the task before it runs


def check_cores(cores: tuple[int, ...], target: KernelDriver, chip: Chip) -> None:
    if cores and target == KernelDriver.ROCKET and cores not in RKNPU_CORE_GROUPS:
        advice = "leave it out"
        if chip.runs_jobs_at_once:
            advice = "give 0,1 or 0,1,2 to share each inference, or leave it out, and run one interpreter for each core"
        raise InputError(
            f"option cores needs the rknpu driver to choose cores, since {target} chooses them by itself; {advice}"
        )
    if max(cores, default=0) >= chip.cores:
        raise InputError(f"option cores cannot name core {max(cores)}; the {chip} has {chip.cores} cores, from 0")
    if len(cores) > 1 and not chip.runs_jobs_at_once:
        raise InputError(f"option cores cannot name several; on the {chip} only one job at a time is known to be safe")
    if len(cores) > 1 and cores not in RKNPU_CORE_GROUPS:
        given, *groups = (",".join(map(str, group)) for group in (cores, *RKNPU_CORE_GROUPS))
        raise InputError(f"option cores cannot be {given}; the kernel starts together only {' or '.join(groups)}")


def call(file: DeviceFile, request: enum.IntEnum, argument: ctypes.Structure, number: int | None = None) -> None:
    """Make an ioctl, and again after each signal whose handler returns. `number` replaces the request's own."""
    for _ in range(MAX_INTERRUPTIONS):
        try:
            return file.ioctl(number or request, argument)
        except InterruptedError:
            continue
        except OSError as error:
            raise IoctlError(request, error) from None
    raise DeviceError(f"the kernel's {request.name} call was interrupted {MAX_INTERRUPTIONS} times in a row")


@dataclass(eq=False)
class BufferObject:
    handle: int
    address: int  # the NPU's
    size: int
    key: int  # what else the kernel knows it by: rocket's mapping offset, or rknpu's object address


class Submission(abc.ABC):
    """A program's jobs, described once in the kernel's terms."""

    copying_seconds = 0.0  # how much of the last `submit` was the host's own work on tensors

    @abc.abstractmethod
    def submit(self) -> None:
        """Start the jobs. They are over when `Driver.begin_read` returns."""

    def close(self) -> None:  # noqa: B027
        """Free what the description holds."""


class Driver(abc.ABC):
    """One open file. The CPU touches a buffer only between a `begin` call and the matching `end`."""

    version = ""  # where the driver has a call of its own for it

    def __init__(self, file: DeviceFile, chip: Chip) -> None:
        self.file, self.chip = file, chip

    @abc.abstractmethod
    def allocate(self, size: int) -> BufferObject:
        """Allocate a zeroed buffer, with SLACK_BYTES more after it."""

    @abc.abstractmethod
    def map(self, buffer: BufferObject) -> NDArray[np.uint8]: ...

    @abc.abstractmethod
    def free(self, buffer: BufferObject) -> None: ...

    @abc.abstractmethod
    def begin_write(self, buffer: BufferObject) -> None: ...

    @abc.abstractmethod
    def end_write(self, buffer: BufferObject) -> None: ...

    @abc.abstractmethod
    def begin_read(self, buffer: BufferObject, jobs: int) -> None:
        """Wait for the `jobs` submitted jobs that write the buffer, and show the CPU what they wrote."""

    @abc.abstractmethod
    def end_read(self, buffer: BufferObject) -> None: ...

    @abc.abstractmethod
    def describe(self, program: Program, buffers: Mapping[Region, BufferObject], dispatch: Dispatch) -> Submission: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def upload(self, buffer: BufferObject, data: NDArray[np.uint8]) -> None:
        self.begin_write(buffer)
        self.map(buffer)[: data.size] = data
        self.end_write(buffer)
