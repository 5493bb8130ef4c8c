"""Real-valued post-ops as float registers. An addend has 32 bits there, but a multiplier only 16."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Affine, PostOps, SecondInput
from pydelegate.compiler.ir.values import Floats
from pydelegate.compiler.quantize.tables import Function
from pydelegate.compiler.refusals import FIELDS_FIT
from pydelegate.npu.description import TABLE_LIMIT, TABLE_STEP_BITS
from pydelegate.npu.elements import FLOAT16

_SMALLEST_NORMAL = 2.0**-14
_SIGNIFICANDS = 1 + np.arange(1024) / 1024


@lru_cache(maxsize=4096)
def two_factors(value: float) -> tuple[float | None, float | None]:
    """Split a value into float16 multipliers for BS and BN, exact to about 20 bits. None stands for 1."""
    if value == 0 or (_SMALLEST_NORMAL <= abs(value) <= 2**15 and float(np.float16(value)) == value):
        return None, None if value == 1 else value
    if not _SMALLEST_NORMAL**2 * 4 <= abs(value) <= 2**28:
        raise FIELDS_FIT.error(f"a factor of {value:g} is past half precision")
    firsts = _SIGNIFICANDS * 2.0 ** (math.floor(math.log2(abs(value))) // 2)
    seconds = (value / firsts).astype(np.float16).astype(np.float64)
    best = np.abs(firsts * seconds - value).argmin()
    return float(firsts[best]), float(seconds[best])


def linear(
    scale: float = 1.0,
    before: float | NDArray[np.float32] | None = None,
    after: float | NDArray[np.float32] | None = None,
    second: SecondInput | None = None,
) -> PostOps:
    """Return the post-ops for (x + before)·scale + after, in float32."""
    first, other = two_factors(scale)
    bs = None if before is None and first is None else Affine(before, first)
    return PostOps(FLOAT16, bs, None if after is None and other is None else Affine(after, other), second=second)


def table_entries(function: Function, low: float, high: float, unit: float) -> NDArray[np.int16]:
    """Tabulate a function. Interpolation loses half a count on average, so entries are rounded nearly that far up."""
    inputs: Floats = np.linspace(low, high, 2 * (TABLE_LIMIT >> TABLE_STEP_BITS) + 1)
    entries: NDArray[np.int16] = np.floor(function(inputs) / unit + 0.9).astype(np.int16)
    return entries


def look_up(entries: NDArray[np.int16], low: float, high: float, gain: float = 1.0) -> PostOps:
    """Return the post-ops that look gain·x up, as a whole number. Past either end, that is the last entry."""
    per_unit = 2 * TABLE_LIMIT / (high - low)
    first, other = two_factors(gain * per_unit)
    # Boards have run a table only with BN's addend on, and with -0 there where there is nothing to add.
    bn = Affine(-(low + high) / 2 * per_unit, other or 1.0)
    return PostOps(FLOAT16, None if first is None else Affine(multiplier=first), bn, entries)
