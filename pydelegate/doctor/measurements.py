"""Times what the latency model assumes. docs/reference/commands.md says what each figure means."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np

from pydelegate.doctor.answers import compile_graph
from pydelegate.driver.base import Dispatch
from pydelegate.driver.device import Device
from pydelegate.graph import Graph
from pydelegate.npu.abi import PAGE_BYTES
from pydelegate.npu.commands import WORD_BYTES
from pydelegate.npu.latency import estimate, uploads_table
from pydelegate.npu.measurements import Measurement
from pydelegate.npu.timing import stock_timing
from pydelegate.program import Program
from pydelegate.verify.cases.builder import GraphBuilder
from pydelegate.verify.hangs import HangBudget
from pydelegate.verify.layers import in_layers

RUNS = 15  # after one to warm up
_CHAIN = 48  # enough tasks for their cost to stand clear of a job's
_LARGE_BYTES = 1 << 21
_PIXEL = (1, 1, 1, 16)


def measure(device: Device, budget: HangBudget, dispatch: Dispatch, together: tuple[int, ...]) -> Iterator[Measurement]:
    """Yield the times on the core of `dispatch`, and on the cores `together`, if any. Raises DeviceError."""
    timing, timed = stock_timing(device.target), partial(_run_ms, device, budget)
    plain = Dispatch(dispatch.cores, plain=True)
    chain = compile_graph(_chain_of_sums(), device.target)
    job_ms = timed("job", in_layers(chain)[0], dispatch)
    yield Measurement("job", "ms", job_ms, timing.job_ms)

    further = len(chain.tasks) - 1
    task_ms = (timed("task", chain, dispatch) - job_ms) / further
    yield Measurement("task", "ms", task_ms, timing.task_ms)
    if device.target.chains_tasks:
        task_ms = (timed("plain task", chain, plain) - job_ms) / further
        yield Measurement("task without ping-pong", "ms", task_ms, timing.task_ms)

    tables = compile_graph(_chain_of_tables(), device.target)
    uploads = sum(uploads_table(words) for job in _words(tables) for words in job)
    upload_ms = (timed("table", tables, plain) - job_ms - task_ms * (len(tables.tasks) - 1)) / uploads
    yield Measurement("table upload", "ms", upload_ms, timing.table_upload_ms)

    for name, unit, graph in (("memory", "GB/s", _large_sum()), ("multiplications", "G/s", _large_convolution())):
        for way in (dispatch, Dispatch(together, dispatch.plain)) if together else (dispatch,):
            program = compile_graph(graph, device.target, len(way.cores) or 1)
            model = estimate(_words(program), timing, program.job_cores)
            giga = (model.traffic_bytes if name == "memory" else graph.operations[0].macs) / 1e6
            label = name if way is dispatch else f"{name} on {len(together)} cores"
            yield Measurement(label, unit, giga / timed(label, program, way), giga / model.ms)

    for name, size in (("a page", PAGE_BYTES), (f"{_LARGE_BYTES >> 20} MiB", _LARGE_BYTES)):
        to_npu, from_npu = _sync_ms(device, size)
        yield Measurement(f"sync of {name} to the NPU", "ms", to_npu, None)
        yield Measurement(f"sync of {name} from the NPU", "ms", from_npu, None)


def _chain_of_sums() -> Graph:
    builder = GraphBuilder()
    value = first = builder.value(_PIXEL)
    for _ in range(_CHAIN):
        value = builder.node("ADD", [value, first], builder.value(_PIXEL))
    return builder.graph(value)


def _chain_of_tables() -> Graph:
    """Build many table layers. Each has an input at a scale of its own, so that no two tables merge or are alike."""
    builder = GraphBuilder()
    inputs = [builder.value(_PIXEL, 0.01 + index / 1000) for index in range(_CHAIN // 2)]
    return builder.graph(*(builder.node("TANH", [each], builder.value(_PIXEL, 1 / 128, 0)) for each in inputs))


def _large_sum() -> Graph:
    builder, shape = GraphBuilder(), (1, 128, 128, _LARGE_BYTES // 128**2)
    return builder.graph(builder.node("ADD", [builder.value(shape), builder.value(shape)], builder.value(shape, 0.08)))


def _large_convolution() -> Graph:
    builder = GraphBuilder()
    return builder.graph(builder.convolve(builder.value((1, 28, 28, 128)), 128, 3))


def _words(program: Program) -> list[list[list[int]]]:
    return [[program.commands[t.offset // WORD_BYTES :][: t.words].tolist() for t in job.tasks] for job in program.jobs]


def _run_ms(device: Device, budget: HangBudget, name: str, program: Program, dispatch: Dispatch) -> float:
    """Return the median time from the submit to the end of the wait."""
    inputs, outputs = (
        [np.zeros(each.shape, each.dtype) for each in bindings] for bindings in (program.inputs, program.outputs)
    )
    times: list[float] = []
    with closing(device.load(program, cores=dispatch.cores, plain=dispatch.plain)) as loaded:

        def run() -> None:
            for _ in range(RUNS + 1):
                loaded.run(inputs, outputs)
                times.append(loaded.device_seconds)

        budget.attempt(f"measuring {name}", run)
    return 1000 * float(np.median(np.diff(times)))


def _sync_ms(device: Device, size: int) -> tuple[float, float]:
    driver, to_npu, from_npu = device.driver, [], []
    buffer = driver.allocate(size)
    try:
        mapping = driver.map(buffer)
        for value in range(RUNS):
            driver.begin_write(buffer)
            mapping.fill(value)  # every line is dirty, as an input's are
            started = time.perf_counter()
            driver.end_write(buffer)
            to_npu.append((between := time.perf_counter()) - started)
            driver.begin_read(buffer, jobs=0)
            from_npu.append(time.perf_counter() - between)
            driver.end_read(buffer)
    finally:
        driver.free(buffer)
    return 1000 * statistics.median(to_npu), 1000 * statistics.median(from_npu)
