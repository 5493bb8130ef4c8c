"""Times each layer of a program on the NPU, as a job of its own."""

import statistics
from contextlib import closing
from functools import partial

from pydelegate.driver.base import Dispatch
from pydelegate.driver.clocks import Stopwatch
from pydelegate.driver.device import Device
from pydelegate.driver.probe import Probe
from pydelegate.measure.governor import Governor
from pydelegate.npu.timing import Timing
from pydelegate.program import Program
from pydelegate.verify.layers import in_layers
from pydelegate.verify.values import seeded_inputs


def time_tasks(
    device: Device, watch: Stopwatch, program: Program, dispatch: Dispatch, timing: Timing, runs: int
) -> list[float]:
    """Return the time of each task but those that copy the token. The tasks of one layer share its time evenly.

    A layer's time is the median of its job, less that of an empty job, and less the estimate for any table that it
    must upload again because it runs alone. Raises DeviceError.
    """
    layered, layers = in_layers(program)
    jobs = [*layered.jobs, *(layer.job for layer in layers)]
    one_core = Dispatch(dispatch.cores[:1] if device.target.shares_buffers else (), dispatch.plain)
    governor, rounds = Governor(device), []
    with closing(Probe(device, layered, one_core)) as probe:
        probe.write_inputs(seeded_inputs(program))
        for _ in range(runs):
            governor.wake(partial(probe.time_jobs, jobs, one_core, watch))
            rounds.append([probe.time_jobs([job], one_core, watch) for job in jobs])
    empty_ms, *jobs_ms = map(statistics.median, zip(*rounds, strict=True))
    times = []
    for layer, job_ms in zip(layers, jobs_ms, strict=True):
        count = len(layer.own_tasks)
        borrowed_ms = sum(float(timing.time_ms(task.workload)) for task in layer.tasks[:-count])
        times += [max(job_ms - empty_ms - borrowed_ms, 0) / count] * count
    return times
