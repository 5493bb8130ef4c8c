"""Replays a capture file, and reports whether it passes and how long an NPU might take over it."""

from dataclasses import dataclass, replace
from pathlib import Path

from pydelegate.errors import StreamError
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.latency import estimate
from pydelegate.options import resolve_options
from pydelegate.simulator.playback import replay
from pydelegate.streams.capture import load_capture
from pydelegate.tools.jobs import DelegateOptions, capture_jobs, capture_target, check_capture_chip, with_clock


@dataclass(frozen=True)
class OutputCheck:
    name: str
    passed: bool
    max_error: float
    mean_error: float
    tolerance: float
    mean_tolerance: float


@dataclass(frozen=True)
class ReplayReport:
    capture: str
    producer: str
    expected_from: str
    engine: str
    passed: bool
    error: str | None  # why the simulator refused the stream
    outputs: tuple[OutputCheck, ...]
    jobs: int
    tasks: int
    chip: str
    target: KernelDriver
    clock_mhz: float
    estimated_cycles: int | None
    estimated_traffic_bytes: int | None
    estimated_ms: float | None
    warnings: tuple[str, ...]  # what strict:0 assumed; such a stream gets no estimate


def replay_file(path: Path, options: DelegateOptions | None = None, clock_mhz: float | None = None) -> ReplayReport:
    """Replay a capture. A stream that the simulator refuses fails the report; a file that is no capture raises."""
    options = with_clock(options, clock_mhz)
    resolved, capture = resolve_options(options), load_capture(path)
    check_capture_chip(path, capture, options)
    target = capture_target(capture, options)
    timing = replace(resolved, chip=capture.chip).target_under(target).timing
    results, cost, error = [], None, None
    warnings: list[str] = []
    try:
        results = replay(capture, resolved.engine_choice, None if resolved.strict else warnings.append)
        cost = None if warnings else estimate(capture_jobs(capture), timing, capture.cores, capture.chip)
    except StreamError as refusal:
        error = str(refusal)
    return ReplayReport(
        capture=str(path),
        producer=capture.producer,
        expected_from=capture.expected_from,
        engine=resolved.engine,
        passed=error is None and all(result.passed for result in results),
        error=error,
        outputs=tuple(
            OutputCheck(
                found.name, found.passed, found.max_error, found.mean_error, want.tolerance, want.mean_tolerance
            )
            for found, want in zip(results, capture.outputs, strict=error is None)
        ),
        jobs=len(capture.jobs),
        tasks=sum(map(len, capture.jobs)),
        chip=capture.chip.name,
        target=target,
        clock_mhz=timing.clock_mhz,
        estimated_cycles=cost.cycles if cost else None,
        estimated_traffic_bytes=cost.traffic_bytes if cost else None,
        estimated_ms=cost.ms if cost else None,
        warnings=tuple(dict.fromkeys(warnings)),
    )
