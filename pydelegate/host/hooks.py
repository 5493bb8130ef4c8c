"""Delegates that claim no node, and instead change how an interpreter calls TFLite's own kernels."""

from collections.abc import Callable
from functools import cache, partial
from types import TracebackType
from typing import Any

from pydelegate._shim import ffi, lib
from pydelegate.host.delegates import note_failure


class Hook:
    """Calls `visit` with each subgraph's context. It goes at the front of an interpreter's `experimental_delegates`."""

    def __init__(self, visit: Callable[[Any], None]) -> None:
        def prepare(context: Any, _: Any) -> int:
            visit(context)
            return int(lib.kTfLiteOk)

        self._prepare, flags = callback("TfLiteDelegate", prepare), lib.kTfLiteDelegateFlagsAllowDynamicTensors
        self._struct = ffi.new("TfLiteDelegate *", {"Prepare": self._prepare, "flags": flags})

    def _get_native_delegate_pointer(self) -> int:
        """Return the TfLiteDelegate's address. An Interpreter calls this."""
        return int(ffi.cast("uintptr_t", self._struct))


def callback(second_argument: str, function: Callable[[Any, Any], int]) -> Any:
    """Make a function that TFLite can call with a context and one more struct. An exception fails the call."""

    def pass_on(kind: type[BaseException], error: BaseException, trace: TracebackType) -> None:
        note_failure(error)

    signature = f"int(TfLiteContext *, {second_argument} *)"
    return ffi.callback(signature, function, error=lib.kTfLiteError, onerror=pass_on)


def registration_of(context: Any, index: int) -> Any:
    """Return the functions of a node's kernel. Each node has its own copy, which may be changed."""
    registration = ffi.new("TfLiteRegistration **")
    context.GetNodeAndRegistration(context, index, ffi.new("TfLiteNode **"), registration)
    return registration[0]


def catch_aborts(context: Any) -> None:
    """Make every kernel of a subgraph report a failure where it would abort the process."""
    plan = ffi.new("TfLiteIntArray **")
    context.GetExecutionPlan(context, plan)
    for index in ffi.unpack(plan[0].data, plan[0].size):
        kernel = registration_of(context, index)
        if kernel.prepare and kernel.invoke:  # TFLite knows an unresolved operator by its functions
            kernel.prepare, kernel.invoke = _guarded(kernel.prepare), _guarded(kernel.invoke)


@cache
def _guarded(function: Any) -> Any:
    return callback("TfLiteNode", partial(lib.call_guarded, function))
