"""Chooses the core for each of rocket's jobs, as the kernel's GPU scheduler does."""

import os
import threading
import weakref
from collections import Counter

from pydelegate.host.mapping import memory_file


class CoreScheduler:
    """Gives a file's next job to the core with the least load, and to the first such core on a tie.

    A core's load is its unfinished jobs plus the files that last used it. A file counts even against itself, so a lone
    file alternates between cores 0 and 1. A file with unfinished jobs stays where it is.
    """

    def __init__(self, cores: int) -> None:
        self._cores = range(cores)
        self._lock = threading.Lock()
        self._lock_file: int | None = None
        self._last_core: dict[object, int] = {}  # by file
        self._unfinished: Counter[object] = Counter()  # by file

    @property
    def lock_file(self) -> int:
        """The descriptor of a file that stands for the device node in `fcntl` locks."""
        with self._lock:
            if self._lock_file is None:
                self._lock_file = memory_file(b"npu-locks")
                weakref.finalize(self, os.close, self._lock_file)
            return self._lock_file

    def others_are_busy(self, file: object) -> bool:
        with self._lock:
            return any(count for other, count in self._unfinished.items() if other is not file)

    def add_job(self, file: object) -> int:
        """Queue one job of this file, and return the core that will run it."""
        with self._lock:
            if not self._unfinished[file]:
                self._last_core[file] = min(self._cores, key=self._load)
            self._unfinished[file] += 1
            return self._last_core[file]

    def end_jobs(self, file: object, count: int) -> None:
        with self._lock:
            self._unfinished[file] -= count

    def remove_file(self, file: object) -> None:
        with self._lock:
            self._last_core.pop(file, None)
            self._unfinished.pop(file, None)

    def _load(self, core: int) -> int:
        return sum(1 + self._unfinished[file] for file, last in self._last_core.items() if last == core)
