"""Finds OpenCL devices and builds programs for them. This module imports without pyopencl."""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pydelegate.errors import DeviceError, InputError

if TYPE_CHECKING:
    import pyopencl as cl


@dataclass(frozen=True)
class OpenClDevice:
    number: str  # "platform.device", each counted from 0
    platform: str
    name: str
    is_gpu: bool
    handle: "cl.Device" = field(repr=False)

    def __str__(self) -> str:
        return f"{self.number} {self.name} ({self.platform})"


def list_devices() -> list[OpenClDevice]:
    """List every device of every platform. If there is none, the InputError says what to install."""
    try:
        import pyopencl as cl
    except ImportError:
        raise InputError("OpenCL needs pyopencl: pip install 'pydelegate[opencl]'") from None
    if _first_process() != os.getpid():  # a driver's threads do not survive a fork, and the child would wait forever
        raise DeviceError("OpenCL cannot be used after a fork; start the process with multiprocessing's spawn method")
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # the loader reports "no platform" as an error
        platforms = []
    with device_errors():
        devices = [
            OpenClDevice(f"{p}.{d}", platform.name, device.name.strip(), bool(device.type & cl.device_type.GPU), device)
            for p, platform in enumerate(platforms)
            for d, device in enumerate(platform.get_devices())
        ]
    if not devices:
        raise InputError("no OpenCL device: install your GPU's OpenCL driver, or PoCL (apt install pocl-opencl-icd)")
    return devices


@functools.cache
def _first_process() -> int:
    return os.getpid()


def find_device(choice: str = "") -> OpenClDevice:
    """Find the device with this number, or with this text in its name or its platform's. A GPU is preferred."""
    devices = list_devices()
    if choice.replace(".", "", 1).isdigit() and "." in choice:
        matches = [device for device in devices if device.number == choice]
    else:
        matches = [device for device in devices if choice.casefold() in f"{device.name} {device.platform}".casefold()]
    if not matches:
        raise InputError(f"no OpenCL device matches {choice!r}; choose from {', '.join(map(str, devices))}")
    return max(matches, key=lambda device: device.is_gpu)


@contextmanager
def device_errors() -> Iterator[None]:
    """Turn pyopencl's errors into ours."""
    import pyopencl as cl

    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"OpenCL: {' '.join(str(error).split())}") from error


@functools.cache
def context_of(device: OpenClDevice) -> "cl.Context":
    """Return the device's context. There is one in a process, so that a program is built once."""
    import pyopencl as cl

    return cl.Context([device.handle])


@functools.cache
def build_program(device: OpenClDevice, source: str) -> "cl.Program":
    import pyopencl as cl

    program = cl.Program(context_of(device), source)
    with warnings.catch_warnings():
        # Compilers remark on loops and kernels, PoCL straight to stderr, and none of it is for a user to act on.
        warnings.simplefilter("ignore", cl.CompilerWarning)
        program.build(["-cl-std=CL1.2", "-w"])
    return program
