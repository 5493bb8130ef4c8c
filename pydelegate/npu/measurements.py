"""The figures that `doctor` measures on a board, and the Timing that follows from them.

Stored reports hold these figures, so a name, its unit and the job behind it never change. docs/reference/commands.md
says what each one means.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydelegate.npu.chip import RK3588, Chip
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import Timing, Workload

JOB = "job"
TASK = "task"
PLAIN_TASK = "task without ping-pong"
TABLE_UPLOAD = "table upload"
MEMORY = "memory"
MULTIPLICATIONS = "multiplications"
CPU = "CPU core"
HIGHEST_CLOCK = "highest clock"


class _Kind(NamedTuple):
    unit: str
    lowest: float  # that can be true
    highest: float  # for one core


_KINDS = {
    JOB: _Kind("ms", 0.002, 2),
    TASK: _Kind("ms", 0.0001, 1),
    PLAIN_TASK: _Kind("ms", 0.0001, 1),
    TABLE_UPLOAD: _Kind("ms", -0.2, 2),  # release 0.1 took it from a single upload, so noise can outweigh it
    MEMORY: _Kind("GB/s", 0.2, 60),
    MULTIPLICATIONS: _Kind("G/s", 10, 2000),
    CPU: _Kind("x A76", 0.02, 20),
    HIGHEST_CLOCK: _Kind("MHz", 10, 2000),
}

# The two rates are of a job with one large task and the copy of its token, from the submit to the end of the wait.
_LARGE_JOBS = {MEMORY: Workload(262_146, 6_292_672), MULTIPLICATIONS: Workload(112_898, 350_336)}
_AMOUNTS = {MEMORY: _LARGE_JOBS[MEMORY].traffic_bytes, MULTIPLICATIONS: 115_605_504}
_BUS_BYTES_PER_CYCLE = (2, 96)  # a fit beyond these says that the sum's cycles are not as assumed
_FIT_ROUNDS = 20
_NOISE = 1.05


@dataclass(frozen=True)
class Measurement:
    name: str
    unit: str
    measured: float
    assumed: float | None = None  # by the cost model, if it has such a figure

    @property
    def fault(self) -> str:
        """Why this cannot be true, or nothing. A figure that plans do not use has no fault."""
        name, cores = _split(self.name)
        if (kind := _KINDS.get(name)) is None:
            return ""
        if self.unit != kind.unit:
            return f"{self.name!r} is in {self.unit!r}, and not in {kind.unit}"
        if not kind.lowest <= self.measured <= kind.highest * cores:
            limits = f"{kind.lowest:g} to {kind.highest * cores:g}"
            return f"{self.name!r} cannot be {self.measured:g} {kind.unit}; a board has {limits}"
        return ""


@dataclass(frozen=True)
class BoardTimes:
    """All that is known of one board's speed. Any figure may be missing."""

    kernel: KernelDriver
    measurements: tuple[Measurement, ...] = ()
    chip: Chip = RK3588

    def applied_to(self, stock: Timing, kernel: KernelDriver) -> Timing:
        """Put the figures in place of the published ones. Under another kernel, only the CPU's still holds.

        Raises ValueError if they contradict each other.
        """
        figures = {each.name: each.measured for each in self.measurements}
        timing = replace(stock, cpu_speed=_rounded(figures.get(CPU, stock.cpu_speed)))
        return fit_timing(timing, figures) if kernel == self.kernel else timing


def on_cores(name: str, cores: int) -> str:
    """Name a figure for so many cores that start together."""
    return name if cores == 1 else f"{name} on {cores} cores"


def _split(name: str) -> tuple[str, int]:
    return next(((kind, cores) for kind in _KINDS for cores in (2, 3) if name == on_cores(kind, cores)), (name, 1))


def rate(name: str, job_ms: float) -> float:
    """Turn the time of the job behind MEMORY or MULTIPLICATIONS into that figure."""
    return float(_AMOUNTS[name] / 1e6 / job_ms)


def expected(name: str, timing: Timing) -> float | None:
    """Return what a board with this timing would measure."""
    name, cores = _split(name)
    job_ms = timing.barrier_ms(cores) + timing.task_ms
    if work := _LARGE_JOBS.get(name):
        share = Workload(work.compute_cycles / cores, work.traffic_bytes / cores)
        return rate(name, job_ms + float(timing.time_ms(share, cores)))
    return {
        JOB: job_ms,
        TASK: timing.task_ms,
        PLAIN_TASK: timing.task_ms,
        TABLE_UPLOAD: timing.table_upload_ms,
        CPU: timing.cpu_speed,
        HIGHEST_CLOCK: timing.clock_mhz,
    }.get(name)


def as_measurements(figures: Mapping[str, float], stock: Timing) -> list[Measurement]:
    return [
        Measurement(name, _KINDS[_split(name)[0]].unit, value, expected(name, stock)) for name, value in figures.items()
    ]


def first_fault(measurements: Iterable[Measurement]) -> str:
    return next((each.fault for each in measurements if each.fault), "")


def fit_timing(stock: Timing, figures: Mapping[str, float]) -> Timing:
    """Return the timing that gives these figures of the NPU, with `stock` for what they leave open.

    Raises ValueError if they contradict each other.
    """
    task_ms, upload_ms = figures.get(TASK, stock.task_ms), figures.get(TABLE_UPLOAD, 0)
    timing = replace(
        stock,
        clock_mhz=figures.get(HIGHEST_CLOCK, stock.clock_mhz),
        task_ms=task_ms,
        job_ms=max(figures.get(JOB, stock.job_ms), task_ms),
        table_upload_ms=upload_ms if upload_ms > 0 else stock.table_upload_ms,
    )
    timing = _fit_one_core(timing, figures)
    for cores in (2, 3):
        timing = _fit_several_cores(timing, figures, cores)
    # No figure is finer than this, and a board whose times are the published ones then gets the published plans.
    fitted = {name: _rounded(value) for name, value in vars(timing).items() if value != getattr(stock, name)}
    return replace(stock, **fitted, is_measured=not figures.keys().isdisjoint((JOB, TASK, *_LARGE_JOBS)))  # type: ignore[arg-type]


def _work_ms(timing: Timing, figures: Mapping[str, float], name: str, cores: int = 1) -> float | None:
    """Return the time of a large job without its submit and the starts of its two tasks, if it was measured."""
    if (figure := figures.get(on_cores(name, cores))) is None:
        return None
    work_ms = rate(name, 1) / figure - timing.barrier_ms(cores) - 2 * timing.task_ms
    if work_ms < rate(name, 1) / (_KINDS[name].highest * cores):
        raise ValueError(f"{on_cores(name, cores)!r} is too quick for the times of a job and a task")
    return work_ms


def _fit_one_core(timing: Timing, figures: Mapping[str, float]) -> Timing:
    """Fit the clock to the convolution, and to the sum whichever limits it: the memory, or else the bus."""
    convolution_ms, sum_ms = (_work_ms(timing, figures, name) for name in (MULTIPLICATIONS, MEMORY))
    convolution, addition = _LARGE_JOBS[MULTIPLICATIONS], _LARGE_JOBS[MEMORY]

    def cycles_per_ms(bus: float) -> float:
        if convolution_ms is None:
            return 1000 * timing.clock_mhz
        return float(convolution.compute_cycles + convolution.traffic_bytes / bus) / convolution_ms

    bus, dram = timing.bus_bytes_per_cycle, timing.dram_bytes_per_ms
    if sum_ms is not None:
        clocked_ms = (addition.compute_cycles + addition.traffic_bytes / bus) / cycles_per_ms(bus)
        if clocked_ms < min(sum_ms, addition.traffic_bytes / dram):
            dram = addition.traffic_bytes / sum_ms
        else:
            dram = max(dram, addition.traffic_bytes / sum_ms)
            narrowest, widest = _BUS_BYTES_PER_CYCLE
            for _ in range(_FIT_ROUNDS):  # the convolution uses the bus a little too
                transfer_cycles = sum_ms * cycles_per_ms(bus) - addition.compute_cycles
                bus = max(addition.traffic_bytes / max(transfer_cycles, addition.traffic_bytes / widest), narrowest)
    return replace(timing, clock_mhz=cycles_per_ms(bus) / 1000, bus_bytes_per_cycle=bus, dram_bytes_per_ms=dram)


def _fit_several_cores(timing: Timing, figures: Mapping[str, float], cores: int) -> Timing:
    if job_ms := figures.get(on_cores(JOB, cores)):
        timing = replace(timing, further_core_ms=max(job_ms - timing.job_ms, 0) / (cores - 1))
    if (sum_ms := _work_ms(timing, figures, MEMORY, cores)) is None:
        return timing
    addition = _LARGE_JOBS[MEMORY]
    shared = addition.traffic_bytes / (sum_ms + timing.task_ms)
    if sum_ms < _NOISE * (timing.time_ms(addition) - timing.task_ms) / cores:  # sharing cost nothing, so it has more
        shared = max(shared, timing.shared_bytes_per_ms)
    return replace(timing, shared_bytes_per_ms=shared)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
