"""Holds signals back from the calling thread. `signal.pthread_sigmask` would take longer than a small invoke."""

import ctypes
import signal
from collections.abc import Iterator
from contextlib import contextmanager

_libc = ctypes.CDLL(None)
_SignalSet = ctypes.c_uint8 * 128
_EVERY_SIGNAL = _SignalSet()
_libc.sigfillset(_EVERY_SIGNAL)


@contextmanager
def signals_blocked() -> Iterator[None]:
    before = _SignalSet()
    # Read on its own, since a handler that raises just after the next call must find the mask restored.
    _libc.pthread_sigmask(signal.SIG_BLOCK, None, before)
    try:
        _libc.pthread_sigmask(signal.SIG_BLOCK, _EVERY_SIGNAL, None)
        yield
    finally:
        _libc.pthread_sigmask(signal.SIG_SETMASK, before, None)
