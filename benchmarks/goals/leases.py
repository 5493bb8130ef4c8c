"""What the core leases, which guard against rknpu's crash, add to the host's time for an invoke."""

from collections.abc import Iterator
from unittest import mock

import numpy as np

from benchmarks.goals import Row, Setup
from benchmarks.goals.host import share_of_one_run
from benchmarks.timing import RUNS_IN_A_TURN, Simulated, in_cpu_time
from pydelegate.driver.leases import CoreLeases


def _host_times(delegated: Simulated) -> tuple[float, float]:
    """Milliseconds of an invoke: all but the NPU's time, as `bench` reports it, and then without the ioctls too."""
    delegated.run()
    total, device = delegated.run()
    with in_cpu_time():
        return total - device, share_of_one_run(delegated)


def measure(setup: Setup) -> Iterator[Row]:
    """The simulated device takes the same `fcntl` locks as a board, on a memory file."""
    for model, user_space_limit in ((setup.models.v1, 1.35), (setup.models.mobiledet, 1.1)):
        delegated, guarded, unguarded = Simulated(model.path, target="rknpu"), [], []
        for _ in range(setup.rounds * RUNS_IN_A_TURN):
            guarded.append(_host_times(delegated))
            with mock.patch.multiple(CoreLeases, take=lambda self, cores: 0, release=lambda self: None):
                unguarded.append(_host_times(delegated))
        ours, peer = np.median(guarded, axis=0).tolist(), np.median(unguarded, axis=0).tolist()
        yield Row(f"{model.name} on rknpu", ours[0], "without leases", peer[0], "ms", limit=1.2, goal=1.1)
        yield Row("… less the ioctls", ours[1], "without leases", peer[1], "ms", user_space_limit, goal=1.1)
