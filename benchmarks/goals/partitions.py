"""Ten times the partitions take at most 15 times as long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.goals import Row, Setup
from benchmarks.networks import cut_chain
from benchmarks.timing import Simulated, time_in_turns
from pydelegate.delegate.session import Session
from pydelegate.driver.device import LoadedProgram

FEW, MANY, LIMIT = 40, 400, 15
LOADS = 3
_DRIVER_CALLS = ((Session, "load"), (Session, "unload"), (LoadedProgram, "run"))


def _ms_above_the_driver(work: Callable[[], object]) -> float:
    """CPU time, less that in the driver and the simulator behind it."""
    below = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = time.thread_time()
            result = method(*arguments, **keywords)
            below.append(time.thread_time() - started)
            return result

        return call

    with ExitStack() as patches:
        for owner, name in _DRIVER_CALLS:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        started = time.thread_time()
        work()
        return 1000 * (time.thread_time() - started - sum(below))


def _own_shares(model: Path) -> list[float]:
    opened: list[Simulated] = []
    load = _ms_above_the_driver(lambda: opened.append(Simulated(model, policy="all")))
    interpreter = opened[0].interpreter
    invoke = _ms_above_the_driver(interpreter.invoke)
    image = interpreter.get_input_details()[0]
    interpreter.resize_tensor_input(image["index"], image["shape"] + [0, 1, 1, 0])
    return [load, invoke, _ms_above_the_driver(interpreter.allocate_tensors)]


def measure(setup: Setup) -> Iterator[Row]:
    def row(what: str, many: float, few: float) -> Row:
        return Row(f"{MANY} partitions: {what}", many, f"{FEW} partitions", few, "ms", LIMIT)

    models = [setup.saved(f"cut{count}", cut_chain(count)) for count in (MANY, FEW)]
    contenders = [Simulated(model, policy="all") for model in models]
    assert [len(each.state.plans[0].partitions) for each in contenders] == [MANY, FEW]
    many, few = time_in_turns(contenders, setup.rounds)
    yield row("simulated", many.invoke, few.invoke)
    turns = [[_own_shares(model) for model in models] for _ in range(LOADS)]
    for place, what in enumerate(("load", "invoke", "resize")):
        least = (min(times[place] for times in each) for each in zip(*turns, strict=True))
        yield row(f"{what}, above the driver", *least)
