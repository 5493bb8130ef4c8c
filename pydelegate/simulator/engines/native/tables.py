"""Tabulates post-processing that treats every channel alike, by running the reference engine once."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.access import arrays_read, cubes_read
from pydelegate.npu.alignment import round_up
from pydelegate.npu.description import TABLE_LIMIT, TABLE_STEP_BITS, Cube, DpuTask, Fetch, Table
from pydelegate.npu.elements import ATOM_BYTES, INT32
from pydelegate.simulator.engines.native._kernels import lib
from pydelegate.simulator.engines.native.fields import aligned
from pydelegate.simulator.engines.native.stepwise import INT32_MAX, INT32_MIN
from pydelegate.simulator.engines.reference.postprocess import post_process
from pydelegate.simulator.memory import Memory

EVERY_BYTE = np.arange(256).astype(np.int8)
TABLE_LEAD = 3  # a wide table starts this early, since the kernels gather the word that ends in an entry
INTERVAL_PEAK = 1 << 15  # of an entry, and of an index in c/intervals.h

_ONE_ATOM = Cube((0,), 1, 1, ATOM_BYTES)
# How far a wide table may have to follow the slopes before the output saturates.
_ENDS = TABLE_LIMIT + np.arange(ATOM_BYTES - 1, dtype=np.int64) * (TABLE_LIMIT // 4)


def is_uniform(task: DpuTask) -> bool:
    """Whether a result depends on nothing but its own input value."""
    return not arrays_read(task) and len(cubes_read(task)) == 1


def whole_table(task: DpuTask) -> NDArray[Any]:
    """Tabulate a uniform task on integers: the result for each input, in the order of their bits."""
    return _whole_table(_arithmetic(task))


@lru_cache(maxsize=16)
def _whole_table(task: DpuTask) -> NDArray[Any]:
    return _evaluate(task, np.arange(1 << task.types.input.bits).astype(task.types.input.dtype))


def wide_table(task: DpuTask) -> tuple[int, NDArray[np.int8]] | None:
    """Tabulate a task that starts with its table.

    Returns the input from which the output changes, and the outputs from there on.
    """
    return _wide_table(_arithmetic(task))


@lru_cache(maxsize=16)  # a layer's tiles follow one another
def _wide_table(task: DpuTask) -> tuple[int, NDArray[np.int8]] | None:
    ends = []
    for candidates, extreme in ((-_ENDS, INT32_MIN), (_ENDS, INT32_MAX)):
        # Beyond the tables everything is monotonic, so an output that equals the extreme's stays so.
        outputs = _evaluate(task, np.append(candidates, extreme))
        settled = candidates[outputs[:-1] == outputs[-1]]
        if not settled.size:
            return None
        ends.append(int(settled[0]))
    return ends[0], _evaluate(task, np.arange(ends[0] - TABLE_LEAD, ends[1] + ATOM_BYTES - TABLE_LEAD))


def looked_up_values(task: DpuTask, scaled: range) -> NDArray[np.int32]:
    """Tabulate what comes out of a task's table, for each of these results of BS's product."""
    bs = task.bs and replace(task.bs, addend=None, multiplier=None, shift=0, negative_shift=0)
    unconverted = replace(task, types=replace(task.types, output=INT32), out_scale=1, out_shift=0, out_offset=0)
    up_to_table = replace(unconverted, bs=bs, elementwise=None, relu=False)
    inputs = np.arange(scaled.start, scaled.start + round_up(len(scaled), ATOM_BYTES))
    return aligned(_evaluate(_arithmetic(up_to_table), inputs), np.int32)


class Intervals(NamedTuple):
    """The part of a table over which the output changes, as c/intervals.h reads it."""

    first: int  # the index at which the first interval starts
    last: int
    chunks: NDArray[np.int16]


def live_intervals(task: DpuTask) -> Intervals | None:
    """Find the part of a wide table over which the output changes.

    Returns None if the task does more than clamp its index and interpolate in 16 bits.
    """
    return _live_intervals(_arithmetic(task))


@lru_cache(maxsize=16)
def _live_intervals(task: DpuTask) -> Intervals | None:
    wide = _wide_table(task)
    assert wide and task.table
    changes = np.flatnonzero(np.diff(wide[1])) + wide[0] - TABLE_LEAD
    if task.elementwise or not changes.size:
        return None
    start, last = int(changes[0]) >> TABLE_STEP_BITS, int(changes[-1]) + 1
    first = start << TABLE_STEP_BITS
    if first < -TABLE_LIMIT or last > TABLE_LIMIT or last - first >= INTERVAL_PEAK:
        return None
    left, right = interval_ends(task.table)[start + (TABLE_LIMIT >> TABLE_STEP_BITS) :].T.astype(np.int32)
    count = (last >> TABLE_STEP_BITS) - start + 1
    rows = np.array([left, 2 * (right - left)])[:, :count]
    if np.abs(rows[1]).max() >= INTERVAL_PEAK:
        return None
    rows = np.pad(rows, ((0, 0), (0, round_up(count, lib.CHUNK_INTERVALS) - count)))
    return Intervals(first, last, aligned(rows.reshape(2, -1, lib.CHUNK_INTERVALS).swapaxes(0, 1), np.int16))


@lru_cache(maxsize=16)
def interval_ends(table: Table) -> NDArray[np.int16]:
    """Return the entries at the two ends of each interval. Zero is the positive table's."""
    negative, positive = table.negative, table.positive
    return np.array([negative[:-1] + positive, negative[1:] + positive[1:] + positive[-1:]], np.int16).T.copy()


def _arithmetic(task: DpuTask) -> DpuTask:
    return replace(task, source=Fetch(_ONE_ATOM), output=_ONE_ATOM, spare=None, fill=None, scalars=())


def _evaluate(task: DpuTask, values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):  # a float16 result may overflow
        return post_process(Memory(), task, values.astype(np.int64).reshape(-1, 1, task.channels)).ravel()
