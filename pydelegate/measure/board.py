"""Measures a whole board, its NPU and its CPU."""

from pydelegate.driver.base import Dispatch
from pydelegate.driver.clocks import NpuStatus, Stopwatch
from pydelegate.driver.device import Device
from pydelegate.measure.cpu import measure_cpu
from pydelegate.measure.npu import check_idle, measure_npu
from pydelegate.npu.measurements import CPU, HIGHEST_CLOCK, Measurement, as_measurements
from pydelegate.npu.timing import stock_timing
from pydelegate.verify.hangs import HangBudget


def measure_board(
    device: Device,
    watch: Stopwatch,
    status: NpuStatus,
    budget: HangBudget,
    cores: tuple[int, ...],
    together: tuple[int, ...],
) -> list[Measurement]:
    """Time the first of `cores`, and the cores `together`, if any. Raises DeviceError.

    `status` is from before this process gave the NPU any work.
    """
    check_idle(status)
    first = cores[:1] or (0,)
    if not device.target.shares_buffers:  # rocket neither takes a core's name nor starts cores together
        first = together = ()
    dispatch = Dispatch(first, plain=bool(budget.verdicts.everywhere.ping_pong))
    stock = stock_timing(device.target, device.chip)
    measurements = as_measurements(measure_npu(device, watch, budget, dispatch, together, stock), stock)
    if speed := measure_cpu(device):
        measurements += [each for each in as_measurements({CPU: speed}, stock) if not each.fault]
    return measurements + clock_measurement(device, status)


def clock_measurement(device: Device, status: NpuStatus) -> list[Measurement]:
    """Return the kernel's highest clock, if it has one that can be true. It serves where nothing could be timed."""
    figures = {HIGHEST_CLOCK: status.highest_clock_mhz} if status.highest_clock_mhz else {}
    return [each for each in as_measurements(figures, stock_timing(device.target, device.chip)) if not each.fault]
