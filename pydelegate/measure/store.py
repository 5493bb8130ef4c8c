"""Keeps a board's times beside its verdicts, in the form that the option `board` reads."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from pydelegate.board_file import read_board_file
from pydelegate.driver.clocks import NpuStatus
from pydelegate.driver.device import Device
from pydelegate.npu.measurements import BoardTimes, Measurement
from pydelegate.verify.verdicts import VerdictStore

MAX_TRIES = 3  # after that many starts have failed to measure, only doctor tries again


class TimesStore:
    """The times at one highest clock. Each has a file, since a hot board lowers its highest clock for a while.

    Write only while the verdicts are locked. A reader that meets half a file takes the lock, and reads again.
    """

    def __init__(self, verdicts: VerdictStore, status: NpuStatus) -> None:
        self._verdicts = verdicts
        self._file = verdicts.folder / f"times-{status.highest_clock_mhz or 0:.0f}.json"
        self._tries = self._file.with_suffix(".tries")  # has a byte for each

    def read(self) -> BoardTimes | None:
        with suppress(ValueError):
            return read_board_file(self._file)
        return None

    def write(self, device: Device, measurements: Sequence[Measurement]) -> None:
        content = {"chip": device.chip.name, "target": device.target, "measurements": measurements}
        with self._verdicts.tolerant():
            self._file.write_bytes(msgspec.json.encode(content))
            self._tries.unlink(missing_ok=True)

    def forget_other_clocks(self) -> None:
        with self._verdicts.tolerant():
            for path in self._verdicts.folder.glob("times-*"):
                if path != self._file:
                    path.unlink()

    @property
    def has_tries_left(self) -> bool:
        with suppress(OSError):
            return self._tries.stat().st_size < MAX_TRIES
        return True

    def count_try(self) -> None:
        """Raises OSError if the folder cannot be written."""
        with self._tries.open("ab") as file:
            file.write(b".")
