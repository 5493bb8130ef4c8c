"""Lets FFmpeg read a pipe through PyAV, without losing a Ctrl-C."""

import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader

_LONGEST_WAIT_S = 0.1  # a signal that comes just before a wait does not end it


class PipeReader:
    """Gives a pipe's bytes as they arrive, and ends them at a Ctrl-C."""

    def __init__(self, stream: BufferedReader) -> None:
        self._descriptor = stream.fileno()
        self._unread = stream.read1()  # with all that a peek has buffered
        self._was_interrupted = False

    def read(self, size: int) -> bytes:
        while not (self._unread or self._was_interrupted):
            if select.select([self._descriptor], [], [], _LONGEST_WAIT_S)[0]:
                return os.read(self._descriptor, size)
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    @contextmanager
    def deferring_ctrl_c(self) -> Iterator[None]:
        """Raise KeyboardInterrupt only at the end, since PyAV swallows one that is raised as it calls `read`."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # as in a shell's background job
            yield
            return
        signal.signal(signal.SIGINT, self._note_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if self._was_interrupted:
                raise KeyboardInterrupt

    def _note_interrupt(self, *_: object) -> None:
        self._was_interrupted = True
