"""Loads an external delegate for whichever TFLite runtime the host uses, and finds out why ours failed."""

import ctypes
import os
import threading
from collections.abc import Mapping

from pydelegate.errors import InputError

_REPORT_ERROR = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_TEXTS = ctypes.POINTER(ctypes.c_char_p)

# TFLite passes on only a failure's text. Its type comes by this way, since callbacks run on their caller's thread.
_failures = threading.local()


def note_failure(error: BaseException) -> None:
    error.__traceback__ = error.__context__ = error.__cause__ = None  # frames would keep the NPU's buffers mapped
    _failures.last = error


def take_failure() -> BaseException | None:
    """Return why our delegate last failed on this thread, if it has failed since the last call."""
    failure: BaseException | None = vars(_failures).pop("last", None)
    return failure


class ExternalDelegate:
    """A delegate from a shared library, for the `experimental_delegates` of any Interpreter.

    A runtime's own `load_delegate` would import that runtime beside the host's, and takes only UTF-8 for a folder.
    """

    def __init__(self, library: str, options: Mapping[str, object]) -> None:
        self._pointer: int | None = None
        try:
            functions = ctypes.PyDLL(library)
            create, self._destroy = functions.tflite_plugin_create_delegate, functions.tflite_plugin_destroy_delegate
        except (AttributeError, OSError) as error:
            raise InputError(str(error)) from None
        create.argtypes, create.restype = [_TEXTS, _TEXTS, ctypes.c_size_t, _REPORT_ERROR], ctypes.c_void_p
        self._destroy.argtypes, self._destroy.restype = [ctypes.c_void_p], None
        keys, values = (
            (ctypes.c_char_p * len(options))(*(os.fsencode(str(item)) for item in items))
            for items in (options, options.values())
        )
        reports: list[bytes] = []
        take_failure()
        self._pointer = create(keys, values, len(options), _REPORT_ERROR(reports.append))
        if not self._pointer:
            reason = b" ".join(reports).decode(errors="replace") or f"{library} gave no reason"
            raise take_failure() or InputError(reason)

    def __del__(self) -> None:
        pointer, self._pointer = self._pointer, None
        if pointer:
            self._destroy(pointer)

    def _get_native_delegate_pointer(self) -> int | None:
        """Return the TfLiteDelegate's address. An Interpreter calls this."""
        return self._pointer
