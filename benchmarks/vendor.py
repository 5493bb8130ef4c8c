"""Rockchip's own programs for whole networks, scored by our cost model, and their published times on boards."""

import csv
import json
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.networks import SHARED
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.latency import estimate
from pydelegate.npu.timing import Estimate, TaskEstimate, stock_timing
from pydelegate.streams.capture import load_capture
from pydelegate.tools.jobs import capture_jobs


def _program(network: str) -> Path:
    return SHARED / "vendor-programs" / f"{network}.npz"


@cache
def vendor_estimate(network: str) -> Estimate:
    """Score the program that rknn-toolkit2 wrote for one core."""
    return estimate(capture_jobs(load_capture(_program(network))), stock_timing(KernelDriver.RKNPU))


def tasks_by_layer(network: str) -> dict[int, list[TaskEstimate]]:
    """Group a program's scored tasks by the layer that its manifest names for each."""
    with np.load(_program(network)) as arrays:
        jobs = json.loads(arrays["manifest"].tobytes())["jobs"]
    layers, grouped = [task["layer"] for job in jobs for task in job["tasks"]], defaultdict(list)
    for layer, task in zip(layers, vendor_estimate(network).tasks, strict=True):
        grouped[layer].append(task)
    return grouped


def vendor_table(name: str) -> list[dict[str, str]]:
    """Read the published times of the `networks`, or how Rockchip's compiler splits their `layers` among cores."""
    with (SHARED / "hardware" / f"vendor-{name}.csv").open() as file:
        return list(csv.DictReader(file))
