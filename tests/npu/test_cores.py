"""The latency model for several cores."""

import pytest

from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import Workload, stock_timing


def estimated_ms(job_cores, *workloads):
    return stock_timing(KernelDriver.RKNPU).estimate_jobs([[workload] for workload in workloads], job_cores).ms


def test_a_submit_takes_its_barrier_and_its_slowest_core():
    short, long = Workload(100_000, 0), Workload(300_000, 0)
    assert estimated_ms((0, 0, 0), short, long, short) == pytest.approx(3 * 0.054 + 0.5)
    assert estimated_ms((0, 1, 2), short, long, short) == pytest.approx(0.074 + 0.3)
    assert estimated_ms((0, 1, 0), short, long, short) == pytest.approx(0.064 + 0.3 + 0.054 + 0.1)


def test_three_cores_share_the_memory_and_two_have_enough():
    copy = Workload(0, 26_000_000)
    assert estimated_ms((0, 1), copy, copy) == pytest.approx(0.064 + 2.6)
    assert estimated_ms((0, 1, 2), copy, copy, copy) == pytest.approx(0.072 + 3)
