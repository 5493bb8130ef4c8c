"""The cost model's error: its estimates for Rockchip's and Mesa's programs, against their published times on boards."""

import math
import re
from collections.abc import Iterator, Sequence

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED
from benchmarks.vendor import tasks_by_layer, vendor_estimate, vendor_table
from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.latency import estimate
from pydelegate.npu.timing import TaskEstimate, stock_timing
from pydelegate.streams.capture import load_capture
from pydelegate.tools.jobs import capture_jobs

ESTIMATES = True

_NEAR = (0.88, 1.12)
_MESA_V2_MS = 15  # by allbilly/rk3588, the quicker of two published times
_SUM = "fitted, for a task's time"
_FITTED = {"mobilenet_v2": _SUM} | {f"yolo{size}_zoo": "fitted, for uploads" for size in ("11n", "11s", "v8n", "v8s")}


def _shared_layer_ms(layer: dict[str, str], tasks: Sequence[TaskEstimate]) -> float:
    """Estimate a layer on the slowest of three cores, from its tasks on one core and the share that Rockchip gives."""
    alone = sum(task.ms for task in tasks)
    if not layer["split_3core"]:
        return alone
    share = float(layer["model_ms_3core"]) / float(layer["model_ms"])
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\(([\d,]+)\)", layer["inputs"])]
    # Each core reads all the features for its kernels, or all the weights for its rows.
    repeated = sizes[0] if layer["split_3core"] == "kernels" else sizes[1] if layer["op"].startswith("Conv") else 0
    traffic = (sum(task.traffic_bytes for task in tasks) + (RKNPU_CORES - 1) * repeated) / RKNPU_CORES
    return max(share * alone, traffic * RKNPU_CORES / stock_timing(KernelDriver.RKNPU).shared_bytes_per_ms)


def _three_core_ms(network: dict[str, str]) -> float:
    layers = [layer for layer in vendor_table("layers") if layer["network"] == network["network"]]
    shared, timing = sum(int(layer["ends_split_chain"]) for layer in layers), stock_timing(KernelDriver.RKNPU)
    barriers = shared * timing.barrier_ms(RKNPU_CORES) + (int(network["jobs_3core"]) - shared) * timing.submit_ms
    tasks = tasks_by_layer(network["network"])
    return barriers + sum(_shared_layer_ms(layer, tasks[int(layer["id"])]) for layer in layers)


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    if not SHARED.is_dir():
        yield Unmeasured("the cost model against boards")
        return
    networks = {network["network"]: network for network in vendor_table("networks")}
    for name, network in networks.items():
        if board_ms := network["published_ms"]:
            what = f"Rockchip's {name}: {_FITTED.get(name, 'not fitted')}"
            yield Row(what, vendor_estimate(name).ms, "board", float(board_ms), "ms", _NEAR)
    for name, network in networks.items():
        if board_ms := network["published_ms_3core"]:
            what = f"Rockchip's {name} on three cores: fitted"
            yield Row(what, _three_core_ms(network), "board", float(board_ms), "ms", _NEAR)
    mesa = estimate(
        capture_jobs(load_capture(SHARED / "captures/mesa/mobilenet_v2_1.0_224.npz")), stock_timing(KernelDriver.ROCKET)
    )
    # The board's time includes Mesa's work on the CPU, and the estimate does not.
    yield Row(f"Mesa's mobilenet_v2: {_SUM}", mesa.ms, "board", _MESA_V2_MS, "ms", (0.8, 1.12), goal=_NEAR)
