"""Runs a program on a flawless virtual board before the real one sees it, to find the faults that are our own.

The virtual board refuses races between cores, hazards, unmodelled settings, and whatever its kernel could not run.
On a real board, any of those would pass for the board's fault, and might spend a hang.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from pydelegate.driver.base import Dispatch, UnfinishedJobError
from pydelegate.driver.device import Device
from pydelegate.driver.probe import Probe
from pydelegate.program import Job, Program
from pydelegate.simulator.board import Board
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.kernel.base import Environment
from pydelegate.verify.layers import LayerJob, in_layers


class OwnFault(NamedTuple):
    layer: LayerJob | None  # None if the simulator refuses no single layer, as with a race
    detail: str


def rehearse(program: Program, dispatch: Dispatch, threads: int) -> list[OwnFault]:
    """Return what the simulator refuses in the program, submitted this way. That should be nothing."""
    log: list[str] = []

    def refusal(probe: Probe, jobs: Sequence[Job], way: Dispatch) -> str:
        log.clear()
        with suppress(UnfinishedJobError):
            probe.run_jobs(jobs, way)
            return ""
        return log[-1] if log else "a job ended without copying its token"

    board = Board(program.target, Environment(EngineChoice("native", threads), log=log.append, chip=program.chip))
    with closing(Device(board)) as device:
        with closing(Probe(device, program, dispatch)) as probe:
            if not (detail := refusal(probe, program.jobs, dispatch)):
                return []
        layered, layers = in_layers(program)
        with closing(Probe(device, layered, dispatch)) as probe:
            faults = [OwnFault(layer, refusal(probe, [layer.job], Dispatch(plain=True))) for layer in layers]
    return [fault for fault in faults if fault.detail] or [OwnFault(None, detail)]
