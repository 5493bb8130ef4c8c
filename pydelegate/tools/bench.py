"""Times a model with the delegate and on the CPU, in one process and in turns, so that both meet the same noise."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pydelegate.compiler.plan import Plan
from pydelegate.delegate import DelegateState
from pydelegate.delegate.devices import open_device
from pydelegate.errors import InputError
from pydelegate.host import runtime
from pydelegate.host.model import Feed, Kernels, invoke, load_external, open_model
from pydelegate.options import resolve_options
from pydelegate.tensor_error import absolute_errors
from pydelegate.tools.compare import Comparison, compare_on, tensor_values
from pydelegate.tools.feeds import Feeds
from pydelegate.tools.jobs import DelegateOptions
from pydelegate.tools.layer_times import LayerTime, time_layers
from pydelegate.tools.partition import PartitionReport, report_plans
from pydelegate.tools.session import Progress, open_delegated, options_to_add, plans_of
from pydelegate.tools.wording import why_nothing_is_delegated
from pydelegate.vision.preprocessing import Preprocessing

DEFAULT_RUNS = 20
WARMUP_RUNS = 3  # after the first run
MAX_STREAMS = 64
_QUARTILES = (25, 50, 75)


@dataclass(frozen=True)
class BenchColumn:
    """The wall-clock times of one way to run the model."""

    name: str  # "cpu", "pydelegate", or another delegate's path
    setup_ms: float  # loading the delegate and the model, and allocating
    first_run_ms: float
    median_ms: float
    spread_ms: float  # between the quartiles
    inferences_per_second: float | None  # of all streams together
    difference: float  # the worst output's RMS error against the CPU column's, as a share of its deviation
    outputs_agree: bool | None  # `compare`'s verdict; None for another delegate, and where no layer was checked
    difference_limit: None = None  # the format keeps every key, though a whole model's error has no bound


@dataclass(frozen=True)
class Breakdown:
    """Where pydelegate's column spends its time. All but the first are medians over the runs."""

    compile_ms: float
    host_ms: float  # callbacks, layout, syncs and ioctls
    device_ms: float  # the NPU's, or the simulator's wall time
    cpu_nodes_ms: float


@dataclass(frozen=True)
class Forecast:
    """One of `partition`'s estimates, beside what a board gave."""

    name: str  # "npu", "host", "cpu_nodes", "total" or "cpu_only"
    estimated_ms: float
    measured_ms: float | None  # None on the simulator, and where the CPU ran more threads than the estimate's one
    error: float | None  # the estimate's excess, as a share of the measurement


@dataclass(frozen=True)
class Benchmark:
    model: str
    runtime: str
    xnnpack: bool  # whether it took any of the CPU column's nodes
    cpu_threads: int
    simulated: bool
    target: str
    engine: str | None  # the simulator's, as is the count below
    simulator_threads: int | None
    runs: int
    streams: int | None
    partitions: int
    note: str | None  # why nothing is delegated
    estimated_npu_ms: float
    speedup: float | None  # the CPU's median over ours; only ever from a real NPU
    outputs_agree: bool  # no layer is beyond its bound
    conclusive: bool  # `compare` had layers to check, and left none out
    overflows: int  # runs of a partition that the CPU did again, since half precision could not hold them
    breakdown: Breakdown
    columns: tuple[BenchColumn, ...]
    turned_off: dict[str, str]  # what failed the check on this board, and how
    estimates: tuple[Forecast, ...]
    added_options: dict[str, str]  # without which the model stays on the CPU
    layers: tuple[LayerTime, ...] = ()  # the costliest first, if they were asked for


class _Contender:
    """Runs a model with our delegate, with another delegate's library, or with neither, and keeps the times."""

    def __init__(
        self, model: Path, library: str | None = None, options: DelegateOptions | None = None, **arguments: Any
    ) -> None:
        self.model, self.library, self.options = model, library, options
        self.name = "pydelegate" if options is not None else library or "cpu"
        self.state: DelegateState | None = None
        self.times: list[tuple[float, float, float]] = []  # in all, in the delegate, on the device
        started = time.perf_counter()
        if options is None:
            self.interpreter = open_model(model, [] if library is None else [load_external(library, {})], **arguments)
        else:
            delegated = open_delegated(model, options, **arguments)
            self.interpreter, self.state = delegated.interpreter, delegated.state
        self.setup_ms = 1000 * (time.perf_counter() - started)

    def run(self, feed: Feed) -> None:
        before = self._clocks()
        total = invoke(self.model, self.interpreter, feed)
        delegate, device = (1000 * (now - then) for now, then in zip(self._clocks(), before, strict=True))
        self.times.append((total, delegate, device))

    def _clocks(self) -> tuple[float, float]:
        return (self.state.invoke_seconds, self.state.device_seconds) if self.state else (0, 0)

    @property
    def steady(self) -> Any:
        return np.array(self.times[1 + WARMUP_RUNS :])


def bench(
    model: Path,
    options: DelegateOptions | None = None,
    *,
    runs: int = DEFAULT_RUNS,
    cpu_threads: int = 1,
    streams: int | None = None,
    other_delegates: Sequence[str] = (),
    image: Path | None = None,
    preprocessing: Preprocessing | None = None,
    layers: bool = False,
    progress: Progress | None = None,
) -> Benchmark:
    """Time a model on `image`, a photo or NumPy's file, or on noise. With `streams`, that many also run at once."""
    _check_counts(runs, cpu_threads, streams)
    # Every mistake comes out here, before XNNPACK or the simulator announces itself.
    options = options or {}
    resolved = resolve_options(options)
    feed = next(iter(Feeds(model, [image] if image else [], asked=preprocessing)))
    for path in other_delegates:
        load_external(path, {})
    open_device(resolved).close()

    contender = partial(_Contender, model, num_threads=cpu_threads)
    cpu, ours = contender(), contender(options=options)
    assert ours.state is not None
    if added := options_to_add(model, options, ours.state):
        ours = contender(options={**options, **added})
    contenders, state = [cpu, ours, *map(contender, other_delegates)], ours.state
    assert state is not None
    rounds = 1 + WARMUP_RUNS + runs
    for done in range(rounds):
        if progress:
            progress(done, rounds)
        for each in contenders:
            each.run(feed)
    rates = [_throughput(each, feed, streams, runs) if streams else None for each in contenders]

    plan = report_plans(Path(model).name, plans_of(state))
    check = _check_layers(model, feed, {**options, **added}, state.plans[0]) if plan.partitions else None
    verdicts = {cpu: True, ours: check.passed if check and check.checked_nodes else None}
    columns = tuple(_column(each, cpu, rate, verdicts.get(each)) for each, rate in zip(contenders, rates, strict=True))
    total, delegate, device = ours.steady.T
    medians = (float(np.median(times)) for times in (delegate - device, device, total - delegate))
    breakdown = Breakdown(1000 * state.compile_seconds, *medians)
    return Benchmark(
        model=plan.model,
        runtime=f"{runtime.name} {runtime.version}",
        xnnpack=any(node["op_name"] == "DELEGATE" for node in cpu.interpreter._get_ops_details()),
        cpu_threads=cpu_threads,
        simulated=state.simulated,
        target=state.target,
        engine=state.options.engine if state.in_process else None,
        simulator_threads=state.options.threads if state.in_process else None,
        runs=runs,
        streams=streams,
        partitions=plan.partitions,
        note=why_nothing_is_delegated(plans_of(state)),
        estimated_npu_ms=plan.estimated_ms,
        speedup=columns[0].median_ms / columns[1].median_ms if plan.partitions and not state.simulated else None,
        outputs_agree=verdicts[ours] is not False,
        conclusive=bool(check and check.checked_nodes and not check.unchecked_nodes),
        overflows=state.overflows,
        breakdown=breakdown,
        columns=columns,
        turned_off=state.turned_off,
        estimates=_forecasts(plan, breakdown, columns, not state.simulated, cpu_threads),
        added_options=added,
        layers=time_layers(model, feed, state, plan, runs, cpu_threads) if layers else (),
    )


def _forecasts(
    plan: PartitionReport, parts: Breakdown, columns: Sequence[BenchColumn], on_board: bool, cpu_threads: int
) -> tuple[Forecast, ...]:
    def forecast(name: str, estimated: float, measured: float, comparable: bool) -> Forecast:
        if not comparable:
            return Forecast(name, estimated, None, None)
        return Forecast(name, estimated, measured, estimated / measured - 1 if estimated and measured > 0 else None)

    one_thread = on_board and cpu_threads == 1
    return (
        forecast("npu", plan.estimated_ms, parts.device_ms, on_board),
        forecast("host", plan.estimated_host_ms, parts.host_ms, on_board),
        forecast("cpu_nodes", plan.estimated_cpu_nodes_ms, parts.cpu_nodes_ms, one_thread),
        forecast("total", plan.estimated_total_ms, columns[1].median_ms, one_thread),
        forecast("cpu_only", plan.estimated_cpu_only_ms, columns[0].median_ms, one_thread),
    )


def _check_counts(runs: int, cpu_threads: int, streams: int | None) -> None:
    if runs < 1:
        raise InputError(f"there must be at least 1 run, not {runs}")
    for name, count in (("CPU threads", cpu_threads), ("streams", streams)):
        if count is not None and not 1 <= count <= MAX_STREAMS:
            raise InputError(f"{name} must number from 1 to {MAX_STREAMS}, not {count}")


def _throughput(contender: _Contender, feed: Feed, streams: int, runs: int) -> float:
    """Measure inferences a second. Each stream has its own interpreter, delegate and thread, as cameras would."""
    workers = [_Contender(contender.model, contender.library, contender.options) for _ in range(streams)]

    def work(worker: _Contender, count: int) -> None:
        for _ in range(count):
            worker.run(feed)

    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(partial(work, count=WARMUP_RUNS), workers))
        started = time.perf_counter()
        list(pool.map(partial(work, count=runs), workers))
        return streams * runs / (time.perf_counter() - started)


def _check_layers(model: Path, feed: Feed, options: DelegateOptions, plan: Plan) -> Comparison:
    """Get `compare`'s verdict. Its reference kernels can take minutes, so they are asked only to confirm a failure."""
    options = {key: value for key, value in options.items() if key != "dump"}  # the timed runs have been dumped
    quick = compare_on(model, [feed], options, plan, Kernels.BUILT_IN)
    return quick if quick.first_beyond_bound is None else compare_on(model, [feed], options, plan)


def _column(contender: _Contender, cpu: _Contender, rate: float | None, agrees: bool | None) -> BenchColumn:
    low, median, high = np.percentile(contender.steady[:, 0], _QUARTILES).tolist()
    difference = 0.0
    for output in cpu.interpreter.get_output_details():
        found, expected = (tensor_values(each.interpreter, output["index"]) for each in (contender, cpu))
        if found is not None and expected is not None:
            finite = expected[np.isfinite(expected)]
            deviation = float(finite.std(dtype=np.float64)) if finite.size else 0
            errors = absolute_errors(found, expected) if found.shape == expected.shape else np.array(np.inf)
            difference = max(difference, math.sqrt(np.square(errors).sum() / max(errors.size, 1)) / (deviation or 1))
    first_run_ms = contender.times[0][0]
    return BenchColumn(contender.name, contender.setup_ms, first_run_ms, median, high - low, rate, difference, agrees)
