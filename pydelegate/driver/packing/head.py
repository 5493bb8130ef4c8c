"""Runs a program's head on the host, with the loops in c/, and then fills the outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.binding import Binding, Conversion, HalfTable
from pydelegate.driver.packing import INSTRUCTION_SETS, Port
from pydelegate.driver.packing._packing import ffi, lib
from pydelegate.errors import InputError
from pydelegate.head import (
    Arithmetic,
    Gather,
    HostHead,
    HostTask,
    PostProcessing,
    Rounding,
    RowMaximum,
    SoftmaxSum,
    StoredRows,
)
from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.elements import ATOM_BYTES

TaskFields = dict[str, Any]  # of one of the structs in c/interface.h

_LOOPS = {
    Arithmetic: lib.run_arithmetic,
    RowMaximum: lib.run_row_maximum,
    SoftmaxSum: lib.run_expectation,
    PostProcessing: lib.run_detection,
}
_NO_HEAD = HostHead((), 0, (), (), (), 0)


class Unpacker:
    """A program's outputs in its mapped buffer. Attach the host's arrays to `ports`, and then `fetch`."""

    def __init__(
        self,
        outputs: Sequence[Binding],
        head: HostHead | None,
        mapping: NDArray[np.uint8],
        instruction_set: str = INSTRUCTION_SETS[0],
    ) -> None:
        head = head or _NO_HEAD
        writer = _HostTaskWriter(head, mapping.size)
        structs = [None if isinstance(task, Gather) else writer.struct(task) for task in head.tasks]
        self.memory = writer.memory()
        port = partial(Port, mapping=mapping, storing=False, instruction_set=instruction_set, head_memory=self.memory)
        conversions = lib.find_conversions(instruction_set.encode())
        buffers = [ffi.from_buffer("uint8_t[]", each) for each in (self.memory, mapping)]
        self.calls: list[Callable[[], int]] = []  # one for each task, and then one for each output
        for task, struct in zip(head.tasks, structs, strict=True):
            if isinstance(task, Gather):
                gathering = port(task.binding)
                gathering.attach(self.memory[task.result :].view(task.binding.dtype)[: task.binding.size])
                self.calls.append(gathering.copy)
            else:
                self.calls.append(partial(_LOOPS[type(task.kernel)], conversions, struct, *buffers))
        self.ports = [port(binding) for binding in outputs]
        self.calls += [each.copy for each in self.ports]

    def fetch(self) -> bool:
        """Fill the outputs. Returns True if a float16 was NaN, or at or past the end of its range."""
        return sum(call() for call in self.calls) > 0


class _HostTaskWriter:
    """Describes tasks to the loops. What those need besides the head's own arrays goes after them in its memory."""

    def __init__(self, head: HostHead, mapping_bytes: int) -> None:
        self._size, self._constants, self._mapping_bytes = head.memory_bytes, list(head.constants), mapping_bytes
        self._tables: dict[Conversion, int] = {}

    def memory(self) -> NDArray[np.uint8]:
        memory = np.zeros(round_up(self._size, ATOM_BYTES), np.uint8)
        for offset, values in self._constants:
            memory[offset : offset + values.nbytes] = values.ravel().view(np.uint8)
        return memory

    def struct(self, task: HostTask) -> Any:
        kernel = task.kernel
        if isinstance(kernel, Arithmetic):
            fields = self._arithmetic(task, kernel)
        elif isinstance(kernel, SoftmaxSum):
            fields = self._expectation(task, kernel)
        elif isinstance(kernel, PostProcessing):
            fields = self._detection(task, kernel)
        else:
            fields = {"rows": self._rows(task, kernel.depth), "result": task.results[0]}
        return ffi.new(f"{type(kernel).__name__} *", fields)

    def _arithmetic(self, task: HostTask, kernel: Arithmetic) -> TaskFields:
        return {
            "operands": task.operands,
            "result": task.results[0],
            "size": task.size,
            "combine": getattr(lib, kernel.combine.name),
            "is_float": task.is_float,
            "zeros": kernel.zeros,
            "scales": kernel.scales,
            "rounding": kernel.rounding,
        }

    def _expectation(self, task: HostTask, kernel: SoftmaxSum) -> TaskFields:
        def exponential(distance: NDArray[np.float64]) -> NDArray[np.float64]:
            return np.exp(-kernel.exponent * distance)

        table = HalfTable(exponential).entries if task.is_float else exponential(np.arange(256.0)).astype(np.float32)
        return {
            "rows": self._rows(task, kernel.depth),
            "exponentials": self._add(table),
            "result": task.results[0],
            "weights": kernel.weights,
            "bias": kernel.bias,
            "gain": kernel.gain,
            "rounding": kernel.rounding,
            "terms": kernel.terms or Rounding(),
            "rounds_terms": kernel.terms is not None,
        }

    def _detection(self, task: HostTask, kernel: PostProcessing) -> TaskFields:
        same_names = ("box_depth", "box_scale", "box_zero", "score_scale", "score_zero", "divisors")
        limits = ("most_detections", "least_score", "most_overlap")
        return {
            "best_scores": {"rows": self._rows(task, kernel.depth), "result": self._add(np.zeros(task.size, np.int8))},
            "encodings": task.operands[0],
            "anchors": self._add(kernel.anchors),
            **dict(zip(("boxes", "classes", "scores", "count"), task.results, strict=True)),
            **{name: getattr(kernel, name) for name in same_names + limits},
        }

    def _rows(self, task: HostTask, depth: int) -> TaskFields:
        for run in task.rows:
            self._check(run, depth * (2 if task.is_float else 1), task.size)
        fields = [
            (run.first, run.spacing, run.pixels, run.offset, run.surface_stride, self._table(run.conversion))
            for run in task.rows
        ]
        runs = self._add(np.array(fields, np.int64))
        return {"runs": runs, "count": len(fields), "size": task.size, "depth": depth, "is_float": task.is_float}

    def _check(self, run: StoredRows, row_bytes: int, size: int) -> None:
        atom, lane = divmod(run.offset, ATOM_BYTES)
        end = (atom + run.pixels) * ATOM_BYTES + (ceil_div(lane + row_bytes, ATOM_BYTES) - 1) * run.surface_stride
        if end > self._mapping_bytes or run.first + (run.pixels - 1) * run.spacing >= size:
            raise InputError("some rows of the head lie outside their tensor or its buffer")

    def _table(self, conversion: Conversion) -> int:
        if conversion not in self._tables:
            if conversion.half_table:
                self._tables[conversion] = self._add(conversion.half_table.entries)
            elif conversion.table:
                self._tables[conversion] = self._add(np.frombuffer(conversion.table, np.uint8))
        return int(self._tables.get(conversion, lib.ABSENT))

    def _add(self, values: NDArray[Any]) -> int:
        offset = round_up(self._size, ATOM_BYTES)
        self._size = offset + values.nbytes
        self._constants.append((offset, values))
        return offset
