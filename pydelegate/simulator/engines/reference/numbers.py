"""Converts between the types that memory holds and the two that arithmetic uses: int64 and float32."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.description import Cube, LaneFill
from pydelegate.npu.elements import ATOM_BYTES, BFLOAT16, TFLOAT32, Element
from pydelegate.simulator.memory import Memory, as_stored

TaskValues = NDArray[Any]  # [height, width, channels]

_TFLOAT32_BITS = np.uint32(0xFFFF_E000)  # a float32's sign, its exponent and ten bits of its fraction


class Ties(enum.Enum):
    """Where an integer's tie goes. Boards disagree, and the other engines know only EVEN."""

    EVEN = enum.auto()
    ODD = enum.auto()
    UP = enum.auto()
    DOWN = enum.auto()


_ties = ContextVar("ties", default=Ties.EVEN)


@contextmanager
def rounding(ties: Ties) -> Iterator[None]:
    token = _ties.set(ties)
    try:
        yield
    finally:
        _ties.reset(token)


def _tie_goes_up(floor: TaskValues) -> TaskValues | bool:
    if (ties := _ties.get()) in (Ties.UP, Ties.DOWN):
        return ties == Ties.UP
    return floor & 1 if ties == Ties.EVEN else ~floor & 1


def round_shift(values: TaskValues, shift: int | TaskValues) -> TaskValues:
    """Divide by 2^shift, rounding to the nearest integer."""
    unit = np.left_shift(np.int64(1), shift)
    floor = values >> shift
    result: TaskValues = floor + (2 * (values & (unit - 1)) + _tie_goes_up(floor) > unit)
    return result


def saturate(values: TaskValues, bits: int) -> TaskValues:
    return np.clip(values, -(1 << bits - 1), (1 << bits - 1) - 1)


def to_integers(floats: TaskValues) -> TaskValues:
    """Round to the nearest 32-bit integer. Nobody has measured ties or NaNs; we take those of the integers, and 0."""
    values = saturate(np.nan_to_num(floats.astype(np.float64)), 32)
    floor = np.floor(values).astype(np.int64)
    result: TaskValues = floor + np.where(values - floor == 0.5, _tie_goes_up(floor), values - floor > 0.5)
    return result


def widen(stored: TaskValues, element: Element) -> TaskValues:
    if element is BFLOAT16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    if element is TFLOAT32:
        return (stored.view(np.uint32) & _TFLOAT32_BITS).view(np.float32)  # dropped, not rounded
    return stored.astype(np.float32 if element.is_float else np.int64)


def narrow(values: TaskValues, element: Element) -> TaskValues:
    """Convert to a stored type. Floats round to nearest, ties to even, and integers saturate."""
    if element is BFLOAT16:
        floats = values.astype(np.float32)
        bits = np.where(np.isnan(floats), np.float32(np.nan), floats).view(np.uint32)  # or a NaN might carry
        return round_shift(bits.astype(np.int64), 16).astype(element.dtype)
    if element.is_float:
        return values.astype(element.dtype)
    return saturate(values if values.dtype == np.int64 else to_integers(values), element.bits).astype(element.dtype)


def channels_last(memory: Memory, cube: Cube) -> NDArray[np.uint8]:
    return np.ascontiguousarray(memory.gather(cube).transpose(1, 2, 0, 3)).reshape(cube.height, cube.width, -1)


def load(memory: Memory, cube: Cube, element: Element) -> TaskValues:
    return widen(as_stored(channels_last(memory, cube), element), element)


def store(memory: Memory, cube: Cube, stored: TaskValues, fill: LaneFill | None) -> None:
    bits = np.ascontiguousarray(stored).view(f"u{stored.itemsize}")
    if fill:
        bits[:, :, fill.first :] = fill.bits
    atoms = bits.view(np.uint8).reshape(cube.height, cube.width, -1, ATOM_BYTES)
    memory.scatter(cube, atoms.transpose(2, 0, 1, 3))
