"""The time from loading a model to being ready to run it."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.goals import Row, Setup, Unmeasured
from benchmarks.networks import SHARED, chain, shared_model
from benchmarks.timing import OnCpu, in_cpu_time, time_in_turns
from pydelegate.tools.session import open_delegated

COMPILATIONS = 7


def _compile_ms(model: Path, **options: str) -> float:
    with in_cpu_time():
        return 1000 * open_delegated(model, {"device": "sim", **options}).state.compile_seconds


def _against_inference(
    name: str, model: Path, limit: float, goal: float | None, target: str, cores: str = "auto"
) -> Row:
    cpu = OnCpu(model)
    with in_cpu_time():
        turns = [
            (_compile_ms(model, target=target, cores=cores), time_in_turns([cpu], 1)[0].invoke)
            for _ in range(COMPILATIONS)
        ]
    ours, theirs = map(min, zip(*turns, strict=True))
    where = target if cores == "auto" else f"cores {cores}"
    return Row(f"{name} on {where}: partition and compile", ours, "XNNPACK", theirs, "ms", limit, goal)


def measure(setup: Setup) -> Iterator[Row | Unmeasured]:
    yield _against_inference(*setup.models.v2, 25, None, "rocket")
    if SHARED.is_dir():
        deit = "deit_tiny_int8", shared_model("deit_tiny_int8")
        yield _against_inference(*deit, 12, 10, "rknpu")
        yield _against_inference(*deit, 15, 10, "rocket")
        yield _against_inference(*deit, 50, None, "rknpu", cores="0,1,2")
    else:
        yield Unmeasured("compiling DeiT")
    chains = [setup.saved(f"chain{layers}", chain(layers)) for layers in (500, 50)]
    long, short = map(min, zip(*(map(_compile_ms, chains) for _ in range(COMPILATIONS)), strict=True))
    yield Row("500 layers: compile time for each", long / 500, "50 layers", short / 50, "ms", 1.25)
