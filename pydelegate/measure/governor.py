"""Keeps a frequency governor at its highest clock while jobs are timed."""

from collections.abc import Callable

from pydelegate.driver.clocks import read_status
from pydelegate.driver.device import Device

_PATIENCE_MS = 400  # a governor looks at the load every 50 ms or so, and may need several steps
_LEAST_RUN_MS = 0.5  # so that the patience ends even if the clock stands still


class Governor:
    """If it has not woken when the patience is spent, its clock is all that this board gives under load."""

    def __init__(self, device: Device) -> None:
        self._device, self._left_ms = device, float(_PATIENCE_MS)

    def wake(self, work: Callable[[], float]) -> None:
        """Repeat `work`, which returns its milliseconds, for as long as the kernel says that the clock could rise."""
        while self._left_ms > 0 and read_status(self._device).could_be_quicker:
            self._left_ms -= max(work(), _LEAST_RUN_MS)
