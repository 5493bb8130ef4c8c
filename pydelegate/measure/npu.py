"""Times a job, a task, a table's upload, the memory and the multipliers on this board's NPU."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from pydelegate.driver.base import Dispatch
from pydelegate.driver.clocks import NpuStatus, Stopwatch
from pydelegate.driver.device import Device
from pydelegate.driver.probe import Probe
from pydelegate.errors import DeviceError
from pydelegate.measure import programs
from pydelegate.measure.governor import Governor
from pydelegate.npu.measurements import (
    JOB,
    MEMORY,
    MULTIPLICATIONS,
    PLAIN_TASK,
    TABLE_UPLOAD,
    TASK,
    as_measurements,
    first_fault,
    fit_timing,
    on_cores,
    rate,
)
from pydelegate.npu.timing import Timing
from pydelegate.program import Task
from pydelegate.simulator.engines import EngineChoice
from pydelegate.verify.cases.builder import compile_graph
from pydelegate.verify.hangs import HangBudget
from pydelegate.verify.verdicts import Outcome
from pydelegate.verify.verifier import Verifier, cores_met

ROUNDS = 11
_FEWEST_ROUNDS = 5
_LONGEST_MS = 400  # for all the rounds, which take about 160 ms at 200 MHz
_IDLE_PERCENT = 10
# Waiting behind other jobs only ever adds time. So on an idle NPU the median is near the quickest run: within this
# factor, and what it may take to wake a sleeping CPU core.
_STEADY_FACTOR, _WAKE_UP_MS = 2, 0.2
_BUSY = "other programs kept the NPU busy"


class UnsoundTimesError(DeviceError):
    """The jobs ran, but their times must not be kept."""


def check_idle(status: NpuStatus) -> None:
    """Raise UnsoundTimesError if the kernel reports a load. The status must be from before any job of ours."""
    if max(status.load_percent, default=0) > _IDLE_PERCENT:
        raise UnsoundTimesError(_BUSY)


class _Series:
    """The times of one program, and of the same submits with nothing in them but the copy of the token."""

    def __init__(self, device: Device, layer: programs.TimedLayer, dispatch: Dispatch) -> None:
        self.once = compile_graph(layer.graph(), device, len(dispatch.cores) or 1)
        self.program, self.dispatch = programs.repeated(self.once, layer.repeats), dispatch
        self._repeats = layer.repeats
        self.full_ms: list[float] = []
        self.empty_ms: list[float] = []

    def sample(self, probe: Probe, watch: Stopwatch) -> None:
        empty_jobs = [replace(job, tasks=job.tasks[-1:]) for job in self.program.jobs]
        self.full_ms.append(probe.time_jobs(self.program.jobs, self.dispatch, watch))
        self.empty_ms.append(probe.time_jobs(empty_jobs, self.dispatch, watch))

    @property
    def is_steady(self) -> bool:
        both = (self.full_ms, self.empty_ms)
        return all(statistics.median(times) <= _STEADY_FACTOR * min(times) + _WAKE_UP_MS for times in both)

    @property
    def job_ms(self) -> float:
        return statistics.median(self.empty_ms)

    @property
    def layer_ms(self) -> float:
        """What each repeat adds."""
        return (statistics.median(self.full_ms) - self.job_ms) / self._repeats

    def overhead_ms(self, timing: Timing) -> float:
        """Return what a repeat adds beyond the little that its tasks compute and move."""
        return self.layer_ms - _work_ms(self.once.tasks[:-1], timing)


def _work_ms(tasks: Sequence[Task], timing: Timing) -> float:
    without_overheads = replace(timing, task_ms=0, table_upload_ms=0)
    return sum(float(without_overheads.time_ms(task.workload)) for task in tasks)


def measure_npu(
    device: Device, watch: Stopwatch, budget: HangBudget, dispatch: Dispatch, together: tuple[int, ...], stock: Timing
) -> dict[str, float]:
    """Return the figures for the core of `dispatch`, and for the cores `together`, if any.

    Raises UnsoundTimesError, or another DeviceError if the jobs do not finish.
    """
    plain = replace(dispatch, plain=True)
    series = {TASK: _Series(device, programs.TINY_SUM, dispatch)}
    if device.target.chains_tasks:
        series[PLAIN_TASK] = _Series(device, programs.TINY_SUM, plain)
    series[TABLE_UPLOAD] = _Series(device, programs.TINY_TABLE, plain)
    for name, layer in ((MEMORY, programs.LARGE_SUM), (MULTIPLICATIONS, programs.LARGE_CONVOLUTION)):
        series[name] = _Series(device, layer, dispatch)
        if together:
            series[on_cores(name, len(together))] = _Series(device, layer, replace(dispatch, cores=together))
    for each in series.values():
        _verify(device, budget, each)
    budget.attempt("measuring", partial(_take_turns, device, watch, series))
    if not all(each.is_steady for each in series.values()):
        raise UnsoundTimesError(_BUSY)
    try:
        # The tiny tasks' own work depends on the clock, which only the first fit tells.
        timing = fit_timing(stock, _figures(series, stock, len(together)))
        figures = _figures(series, timing, len(together))
        fit_timing(stock, figures)
    except ValueError as error:
        raise UnsoundTimesError(str(error)) from None
    return figures


def _verify(device: Device, budget: HangBudget, series: _Series) -> None:
    """Put a program through the check, so that a hang is laid to its cause. Wrong values do not spoil a time."""
    verifier = Verifier(device, series.program, series.dispatch, budget, EngineChoice("native"))
    for failure in verifier.run(cores_met(device.target, series.dispatch, device.chip), explore=False).failures:
        if failure.outcome is not Outcome.WRONG:
            raise DeviceError(failure.detail)


def _take_turns(device: Device, watch: Stopwatch, series: Mapping[str, _Series]) -> None:
    """Run the programs in turns, so that whatever disturbs one for long shows in the shortest jobs too."""
    with ExitStack() as loaded:
        probes = {
            each: loaded.enter_context(closing(Probe(device, each.program, each.dispatch))) for each in series.values()
        }
        governor, heavy, spent_ms = Governor(device), series[MULTIPLICATIONS], 0.0
        for done in range(ROUNDS):
            governor.wake(partial(probes[heavy].time_jobs, heavy.program.jobs, heavy.dispatch, watch))
            for each, probe in probes.items():
                each.sample(probe, watch)
                spent_ms += each.full_ms[-1] + each.empty_ms[-1]
                if spent_ms > _LONGEST_MS:
                    if done < _FEWEST_ROUNDS:
                        raise UnsoundTimesError(_BUSY)
                    return


def _figures(series: Mapping[str, _Series], timing: Timing, cores: int) -> dict[str, float]:
    """Raises ValueError if one cannot be true."""
    token_ms = _work_ms(series[TASK].once.tasks[-1:], timing)
    figures = {JOB: series[TASK].job_ms - token_ms}
    figures |= {name: series[name].overhead_ms(timing) for name in (TASK, PLAIN_TASK) if name in series}
    table = series[TABLE_UPLOAD]
    starts_ms = figures.get(PLAIN_TASK, figures[TASK]) * (len(table.once.tasks) - 1)
    figures[TABLE_UPLOAD] = table.overhead_ms(timing) - starts_ms
    if cores:
        barrier_ms = series[on_cores(MULTIPLICATIONS, cores)].job_ms - series[MULTIPLICATIONS].job_ms
        figures[on_cores(JOB, cores)] = figures[JOB] + max(barrier_ms, 0)
    for name in (MEMORY, MULTIPLICATIONS):
        for count in (1, cores) if cores else (1,):
            job_ms = figures[on_cores(JOB, count)] + token_ms + series[on_cores(name, count)].layer_ms
            figures[on_cores(name, count)] = rate(name, job_ms) if job_ms > 0 else 0
    if fault := first_fault(as_measurements(figures, timing)):
        raise ValueError(fault)
    return figures
