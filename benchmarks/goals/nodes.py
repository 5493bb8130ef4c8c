"""The model of the CPU against this machine's time for each kind of node and type, both in units of a convolution."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.goals import Row, Setup
from benchmarks.kinds import TYPES, kinds_and_types, one_node_model
from pydelegate.compiler.plan.processor import nodes_ms
from pydelegate.errors import InputError
from pydelegate.host.model import invoke, open_model
from pydelegate.tools.feeds import noise_feeds
from pydelegate.tools.session import plan_model

_YARDSTICK = ("CONV_2D 3x3", "float32")
_GOAL, _LIMIT = 5, 10  # how many times too low or too high an estimate may be
_MOST_RUNS = 9


class _Node(NamedTuple):
    estimated_ms: float
    measured_ms: float
    is_xnnpacks: bool


def _time(setup: Setup, kind: str, dtype: str) -> _Node:
    """Raises InputError if TFLite has no such kernel."""
    path = setup.saved("node", one_node_model(kind, dtype))
    interpreter = open_model(path, num_threads=1)
    noise = next(noise_feeds(interpreter, 1, seed=0))
    feed = {index: np.maximum(values, np.zeros_like(values)) for index, values in noise.items()}  # for the roots
    seconds = []
    for _ in range(min(1 + setup.rounds, _MOST_RUNS)):
        invoke(path, interpreter, feed)
        started = time.thread_time()
        interpreter.invoke()
        seconds.append(time.thread_time() - started)
    (plan,) = plan_model(path, {"device": "sim", "keep_on_cpu": "0"})
    is_xnnpacks = any(node["op_name"] == "DELEGATE" for node in interpreter._get_ops_details())
    return _Node(nodes_ms(plan.graph.operations, plan.settings.target), 1000 * min(seconds), is_xnnpacks)


def _vector_width() -> int:
    """Return how many of NEON's vectors fit in one of this machine's."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return 4 if "avx512f" in flags else 2 if "avx2" in flags else 1


def measure(setup: Setup) -> Iterator[Row]:
    yardstick, width = _time(setup, *_YARDSTICK), _vector_width()
    too_low: dict[str, list[Row]] = {dtype: [] for dtype in TYPES}
    too_high: dict[str, list[Row]] = {dtype: [] for dtype in TYPES}
    for kind, dtype in kinds_and_types():
        with suppress(InputError):
            node = _time(setup, kind, dtype)
            estimated = 100 * node.estimated_ms / yardstick.estimated_ms
            measured = 100 * node.measured_ms / yardstick.measured_ms
            # The convolution gains from wide vectors and a plain loop does not, so the loop's share is less in NEON.
            least = measured if node.is_xnnpacks else measured / width
            too_low[dtype].append(Row(kind, estimated, "timed", least, "%", (1 / _LIMIT, _LIMIT), (1 / _GOAL, _GOAL)))
            too_high[dtype].append(Row(kind, estimated, "timed", measured, "%", _LIMIT, _GOAL))
    for dtype in TYPES:
        for word, pick, rows in (("lowest", min, too_low[dtype]), ("highest", max, too_high[dtype])):
            worst = pick(rows, key=lambda row: row.ratio)
            yield replace(worst, what=f"{dtype}, the {word} of {len(rows)}: {worst.what}")
