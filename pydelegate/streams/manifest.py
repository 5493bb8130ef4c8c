"""A capture's manifest, as docs/reference/captures.md gives it. Keys that are not named here are ignored."""

import json
import math
from typing import Annotated, Literal

import msgspec

from pydelegate.errors import InputError
from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.npu.chip import RK3588
from pydelegate.npu.commands import KernelDriver

FORMAT_VERSION = 1
ADDRESS_SPACE = 1 << 32

Offset = Annotated[int, msgspec.Meta(ge=0, le=ADDRESS_SPACE)]
Count = Annotated[int, msgspec.Meta(ge=1, le=ADDRESS_SPACE)]


class BufferEntry(msgspec.Struct):
    name: str
    address: Offset
    size: Count


class TaskEntry(msgspec.Struct):
    address: Offset
    words: Count


class JobEntry(msgspec.Struct, omit_defaults=True):
    tasks: list[TaskEntry]
    core: Annotated[int, msgspec.Meta(ge=0, lt=RKNPU_CORES)] = 0


class OutputEntry(msgspec.Struct):
    name: str
    address: Offset
    atom: Count
    surface_stride: Offset
    tolerance: int | float
    mean_tolerance: int | float
    shape: tuple[Count, Count, Count]
    dtype: Literal["int8", "uint8", "int16", "int32", "float16", "float32"]

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in (self.tolerance, self.mean_tolerance)):
            raise ValueError("a tolerance is not a finite number from 0 up")


class _Versioned(msgspec.Struct, kw_only=True):
    version: int | float = FORMAT_VERSION


class Manifest(_Versioned, kw_only=True):
    producer: str
    model: str
    note: str
    expected_from: str
    target: KernelDriver | None = None
    chip: str = RK3588.name
    buffers: list[BufferEntry]
    jobs: list[JobEntry]
    outputs: list[OutputEntry]


def read_manifest(text: bytes) -> Manifest:
    fields = json.loads(text)  # Python's writers leave NaN and lone surrogates, which msgspec's own parser refuses
    try:
        if msgspec.convert(fields, _Versioned).version != FORMAT_VERSION:
            raise InputError(f"its format is not version {FORMAT_VERSION}; a newer pydelegate may read it")
        return msgspec.convert(fields | {"target": fields.get("target") or None}, Manifest)
    except msgspec.ValidationError as error:
        raise InputError(f"its manifest is wrong: {error}") from None
