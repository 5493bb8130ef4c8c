"""Lets the host's signal handlers, which the shim holds back during a callback, end a long compile."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from pydelegate._shim import ffi, lib

T = TypeVar("T")

_postponed = ContextVar("postponed", default=False)


class Interrupted(BaseException):
    """A handler has raised, and the shim keeps its exception for the host. No `except Exception` takes this one."""


def keep_for_host(error: BaseException) -> bool:
    """Have a request to stop raised in the host's code, and say whether it was one.

    This is for those that come by no signal, as from `_thread.interrupt_main` or a debugger.
    """
    if isinstance(error, Exception | Interrupted) or not lib.on_main_thread():
        return False
    lib.keep_exception(ffi.cast("void *", id(error.with_traceback(None))))
    return True


def _run_handlers(*_: object) -> None:
    if not _postponed.get() and lib.run_handlers():
        lib.set_bell(0)
        raise Interrupted


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Within `interruptibly`, make the host's handlers wait for the end of this block."""
    token = _postponed.set(True)
    try:
        yield
    finally:
        _postponed.reset(token)
        if lib.on_main_thread():
            _run_handlers()


def interruptibly(work: Callable[[], T]) -> T:
    """Run `work`, and raise Interrupted if a handler of the host's raises. `work` must be safe to abandon."""
    # On each arrival the shim trips the Python handler of a spare signal, so the host's own stay as they are.
    if not (bell := lib.find_bell()):
        return work()
    signal.signal(bell, _run_handlers)
    try:
        try:
            lib.set_bell(bell)
            _run_handlers()
            return work()
        finally:
            lib.set_bell(0)
    except BaseException as error:
        if keep_for_host(error):
            raise Interrupted from None
        raise
    finally:  # by now nothing can raise Interrupted
        signal.signal(bell, signal.SIG_DFL)
