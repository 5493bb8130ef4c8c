"""Gives the delegate the times of the board that it runs on. Only the first start there measures them."""

from collections.abc import Callable
from contextlib import closing, suppress

from pydelegate.driver.clocks import NpuStatus, given_cpu_speed, read_status, stopwatch
from pydelegate.driver.device import Device
from pydelegate.measure.board import clock_measurement, measure_board
from pydelegate.measure.npu import check_idle
from pydelegate.measure.store import TimesStore
from pydelegate.npu.measurements import BoardTimes
from pydelegate.options import Options
from pydelegate.verify.hangs import HangBudget
from pydelegate.verify.verdicts import VerdictStore, identity_of
from pydelegate.verify.workarounds import usable_cores


def times_of_board(device: Device, options: Options, open_device: Callable[[], Device]) -> BoardTimes | None:
    """Return what is known of this board's speed, or None for a simulator that was given no times.

    A failure to measure is no error. `device`, which may be closed, only describes the board.
    `open_device` opens the file that gets the jobs.
    """
    if device.simulated and given_cpu_speed(device) is None:
        return None
    status, verdicts = read_status(device), VerdictStore(options.cache, identity_of(device))
    store = TimesStore(verdicts, status)
    if times := store.read():
        return times
    with suppress(Exception):  # whatever it is, the model can run without
        if store.has_tries_left:
            check_idle(status)  # which costs nothing, and so is no try
            with verdicts.locked():
                if not store.read() and store.has_tries_left:  # another process may have had the lock meanwhile
                    store.count_try()  # times that cannot be kept would give each start another plan
                    _measure(open_device, status, options, verdicts, store)
    return store.read() or BoardTimes(device.target, tuple(clock_measurement(device, status)), device.chip)


def _measure(
    open_device: Callable[[], Device], status: NpuStatus, options: Options, verdicts: VerdictStore, store: TimesStore
) -> None:
    """Measure unless the board has hung. Cores start together only for a program that has asked for that."""
    budget = HangBudget(verdicts, verdicts.read())
    with closing(open_device()) as device:
        cores = usable_cores(device.target, options.cores, budget.verdicts.everywhere.cores, device.chip)
        watch = stopwatch(device)
        if cores is None or watch is None or budget.verdicts.hang_count:
            return
        together = cores if len(cores) > 1 else ()
        store.write(device, measure_board(device, watch, status, budget, cores, together))
    budget.journal.tidy()
