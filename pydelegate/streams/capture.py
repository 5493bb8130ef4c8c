"""Captures: the NPU's memory before a run, the jobs that were submitted, and the outputs to expect.

docs/reference/captures.md gives the format. A capture is untrusted: every size is checked before anything is unpacked.
"""

import bisect
import io
import itertools
import json
import math
import tempfile
import tokenize
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.chip import CHIPS, RK3588, Chip
from pydelegate.npu.commands import WORD_BYTES, KernelDriver, Stream
from pydelegate.streams.manifest import (
    ADDRESS_SPACE,
    BufferEntry,
    JobEntry,
    Manifest,
    OutputEntry,
    TaskEntry,
    read_manifest,
)

MAX_CAPTURE_BYTES = 1 << 30  # all arrays together, unpacked
MAX_MANIFEST_BYTES = 1 << 24
MAX_ARRAYS = 1 << 14
MAX_CAPTURE_WORDS = 1 << 25
_PLACEMENT = ("name", "address", "atom", "surface_stride", "tolerance", "mean_tolerance")
# What zipfile, zlib, json and NumPy's header parser raise on damaged data.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    Warning,
)


@dataclass(frozen=True)
class CapturedBuffer:
    name: str
    address: int
    data: NDArray[np.uint8]


@dataclass(frozen=True)
class ExpectedOutput:
    name: str
    address: int
    atom: int  # channels in a surface
    surface_stride: int
    tolerance: float
    mean_tolerance: float
    values: NDArray[Any]  # [height, width, channels], as the NPU stores them


@dataclass(frozen=True)
class Capture:
    producer: str
    model: str
    note: str
    expected_from: str
    buffers: tuple[CapturedBuffer, ...]
    jobs: tuple[tuple[Stream, ...], ...]
    outputs: tuple[ExpectedOutput, ...]
    target: KernelDriver | None = None  # the kernel driver that took the jobs, where the capture says
    cores: tuple[int, ...] = ()  # for each job, as npu/cores.py counts them; none if each runs alone
    chip: Chip = RK3588  # whose registers the commands write

    @property
    def job_cores(self) -> tuple[int, ...]:
        return self.cores or (0,) * len(self.jobs)

    def words(self, stream: Stream) -> list[int]:
        """Return a task's command words."""
        buffer = next(b for b in self.buffers if b.address <= stream.address < b.address + b.data.size)
        start = stream.address - buffer.address
        words: list[int] = buffer.data[start : start + stream.words * WORD_BYTES].view("<u8").tolist()
        return words


def recorded_output(name: str, address: int, surface_stride: int, values: NDArray[Any]) -> ExpectedOutput:
    """Turn what a device wrote into an expected output: exact in 8 bits, and to a few last places in float16."""
    if values.dtype.kind != "f":
        return ExpectedOutput(name, address, 16, surface_stride, 0, 0, values)
    tolerance = float(np.abs(values[np.isfinite(values)]).max(initial=0)) / 256
    return ExpectedOutput(name, address, 16 // values.itemsize, surface_stride, tolerance, tolerance, values)


def save_capture(capture: Capture, file: IO[bytes]) -> None:
    manifest = Manifest(
        producer=capture.producer,
        model=capture.model,
        note=capture.note,
        expected_from=capture.expected_from,
        target=capture.target,
        chip=capture.chip.name,
        buffers=[BufferEntry(buffer.name, buffer.address, buffer.data.size) for buffer in capture.buffers],
        jobs=[
            JobEntry([TaskEntry(*stream) for stream in job], core)
            for job, core in zip(capture.jobs, capture.job_cores, strict=True)
        ],
        outputs=[
            OutputEntry(**_placement(output), shape=output.values.shape, dtype=cast(Any, output.values.dtype.name))
            for output in capture.outputs
        ],
    )
    arrays: dict[str, Any] = {b.name: b.data for b in capture.buffers} | {o.name: o.values for o in capture.outputs}
    text = json.dumps(msgspec.to_builtins(manifest))
    archive = io.BytesIO()  # a ZipFile whose write has failed tries again when it is collected, and prints a traceback
    np.savez_compressed(archive, manifest=np.frombuffer(text.encode(), np.uint8), **arrays)
    file.write(archive.getbuffer())


def _placement(output: ExpectedOutput | OutputEntry) -> dict[str, Any]:
    return {key: getattr(output, key) for key in _PLACEMENT}


class CaptureFolder:
    """Writes numbered captures into a folder. A file that is there already is never replaced."""

    def __init__(self, folder: Path | str, stem: str) -> None:
        self._folder, self._stem = Path(folder).absolute(), stem
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise self._unwritable(error) from None

    def add(self, capture: Capture) -> Path:
        numbers = itertools.count()
        while True:
            path = self._folder / f"{self._stem}-{next(numbers):03}.npz"
            try:
                with path.open("xb") as file:
                    save_capture(capture, file)
                return path
            except FileExistsError:
                continue
            except OSError as error:
                path.unlink(missing_ok=True)
                raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"cannot write captures into {self._folder}: {error.strerror}")


def load_capture(path: Path) -> Capture:
    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings():
            warnings.simplefilter("error")  # NumPy would repair some damaged headers, and say so
            return _read_capture(_Arrays(archive))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except InputError as error:
        raise InputError(f"{path} is not a usable capture: {error}") from None
    except _DAMAGE as error:
        if Path(path).is_fifo():
            raise InputError(f"{path} is a pipe; save it as a file") from None
        if not Path(path).stat().st_size:
            raise InputError(f"{path} is empty") from None
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is damaged, or is not a capture: {cause or 'it ends early'}") from None


class _Arrays:
    """Reads the members of a .npz, each only after its header has been checked."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._room = MAX_CAPTURE_BYTES

    def reserve(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise InputError(f"it unpacks to more than the limit of {MAX_CAPTURE_BYTES >> 20} MiB")

    def read(self, name: str, dtype: str, shape: tuple[int, ...] | None) -> NDArray[Any]:
        """Read an array of this type and shape. The shape may be left open only for the manifest."""
        try:
            member = self._archive.getinfo(f"{name}.npy")
        except KeyError:
            raise InputError(f"it has no array {name!r}") from None
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"array {name!r} is not compressed as NumPy does it")
        with self._archive.open(member) as file:
            if np.lib.format.read_magic(file) != (1, 0):
                raise InputError(f"array {name!r} is not in version 1 of NumPy's format")
            found_shape, _, found_type = np.lib.format.read_array_header_1_0(file)
            if shape is None and not 0 <= math.prod(found_shape) <= MAX_MANIFEST_BYTES:
                raise InputError(f"its manifest is past the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
            if found_type != dtype or shape not in (None, found_shape):
                raise InputError(f"array {name!r} is {found_type} {list(found_shape)}, unlike what the manifest says")
            file.seek(0)
            array: NDArray[Any] = np.lib.format.read_array(file)
            return array


class _AddressMap:
    """Checks addresses against a capture's buffers, before their contents are read."""

    def __init__(self, buffers: list[BufferEntry]) -> None:
        spans = sorted((buffer.address, buffer.size) for buffer in buffers)
        self._starts = [address for address, _ in spans]
        self._stops = [address + size for address, size in spans]
        if any(stop > start for stop, start in zip(self._stops, [*self._starts[1:], ADDRESS_SPACE], strict=False)):
            raise InputError("its buffers overlap, or leave the 32-bit address space")

    def check(self, what: str, address: int, size: int) -> None:
        position = bisect.bisect(self._starts, address) - 1
        if position < 0 or address + size > self._stops[position]:
            raise InputError(f"the {size} bytes of {what} at {address:#x} lie in no buffer")


def _read_capture(arrays: _Arrays) -> Capture:
    manifest = read_manifest(arrays.read("manifest", "uint8", None).tobytes())
    if manifest.chip not in CHIPS:
        known = " and ".join(CHIPS)
        raise InputError(f"it is for the chip {manifest.chip[:40]!r}, and this pydelegate knows only {known}")
    buffers, outputs = manifest.buffers, manifest.outputs
    if len(buffers) + len(outputs) > MAX_ARRAYS:
        raise InputError(f"it has more than the limit of {MAX_ARRAYS} buffers and outputs")
    addresses = _AddressMap(buffers)
    jobs = _read_jobs(manifest.jobs, addresses)
    arrays.reserve(sum(buffer.size for buffer in buffers))
    for output in outputs:
        height, width, channels = output.shape
        surfaces = ceil_div(channels, output.atom)
        surface = height * width * output.atom * np.dtype(output.dtype).itemsize
        arrays.reserve(surfaces * surface)
        addresses.check("an output", output.address, (surfaces - 1) * output.surface_stride + surface)
    return Capture(
        manifest.producer,
        manifest.model,
        manifest.note,
        manifest.expected_from,
        tuple(CapturedBuffer(b.name, b.address, arrays.read(b.name, "uint8", (b.size,))) for b in buffers),
        jobs,
        tuple(ExpectedOutput(**_placement(o), values=arrays.read(o.name, o.dtype, o.shape)) for o in outputs),
        manifest.target,
        _read_cores(manifest.jobs),
        CHIPS[manifest.chip],
    )


def _read_cores(entries: list[JobEntry]) -> tuple[int, ...]:
    cores = tuple(job.core for job in entries)
    if any(core not in (0, before + 1) for before, core in itertools.pairwise((-1, *cores))):
        raise InputError("a job on core 1 or 2 does not follow one on the core before")
    return cores if any(cores) else ()


def _read_jobs(entries: list[JobEntry], addresses: _AddressMap) -> tuple[tuple[Stream, ...], ...]:
    jobs = tuple(tuple(Stream(task.address, task.words) for task in job.tasks) for job in entries)
    if not jobs or not all(jobs):
        raise InputError("it has no jobs, or a job has no tasks")
    if sum(stream.words for job in jobs for stream in job) > MAX_CAPTURE_WORDS:
        raise InputError(f"its jobs have more than the limit of {MAX_CAPTURE_WORDS} commands")
    for stream in itertools.chain.from_iterable(jobs):
        addresses.check("a task", stream.address, stream.words * WORD_BYTES)
    return jobs
