"""Runs an image model, on one interpreter or on several that threads take turns at."""

import queue
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from numpy.typing import NDArray

from pydelegate.host.model import invoke, open_model
from pydelegate.vision.model import ImageModel
from pydelegate.vision.outputs import StoredOutput

Decoded = TypeVar("Decoded")


class Runner:
    """An interpreter of the model on a delegate, or with None on the CPU. It serves one thread at a time."""

    def __init__(self, model: ImageModel, delegate: Any = None, threads: int | None = None) -> None:
        self.model, self.delegate, self.threads = model, delegate, threads
        self._interpreter = open_model(model.path, [delegate] if delegate else [], num_threads=threads)
        self._outputs = self._interpreter.get_output_details()

    def run(self, tensor: NDArray[Any], read: Callable[[list[StoredOutput]], Decoded]) -> tuple[Decoded, float]:
        """Run one inference. Returns what `read` makes of the outputs, and the milliseconds of the invoke alone.

        The outputs are the interpreter's own memory, since a copy of a YOLO's takes longer than its decoding. `read`
        must keep no view of them, or TFLite refuses the next invoke.
        """
        time_ms = invoke(self.model.path, self._interpreter, {self.model.input.index: tensor})
        try:
            return read([StoredOutput.of(self._interpreter, each, len(tensor)) for each in self._outputs]), time_ms
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # whose variables are such views
            raise


class RunnerPool:
    """Lends interpreters of one model to threads. Each has the device open for itself, and so can keep a core busy."""

    def __init__(self, first: Runner) -> None:
        self._first, self.size = first, 1
        self._idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()
        self._idle.put(first)

    def grow_to(self, size: int) -> None:
        while self.size < size:
            self._idle.put(Runner(self._first.model, self._first.delegate, self._first.threads))
            self.size += 1

    @contextmanager
    def borrowed(self) -> Iterator[Runner]:
        runner = self._idle.get()
        try:
            yield runner
        finally:
            self._idle.put(runner)
