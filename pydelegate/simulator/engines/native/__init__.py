"""The default engine: vector kernels in C, which run a whole job in one call without the GIL."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from pydelegate.npu.description import Description
from pydelegate.simulator.engines.base import Engine, JobRunner, run_in_turn
from pydelegate.simulator.engines.native import instruction_sets
from pydelegate.simulator.engines.native._kernels import ffi, lib
from pydelegate.simulator.engines.native.builder import OperationBuilder
from pydelegate.simulator.engines.native.fields import Batch, Declined
from pydelegate.simulator.engines.native.instruction_sets import InstructionSet
from pydelegate.simulator.engines.native.lowering import accepts, lower
from pydelegate.simulator.memory import Memory

# Every task of a stream may read the same weights in another way. Past this, tasks go to the reference engine, which
# keeps no copy. It is half of the NPU's address space.
MAX_PREPARED_BYTES = 2 << 30


class _Budget:
    """Counts the bytes of the batches that are alive."""

    def __init__(self) -> None:
        self.used = 0

    def charge(self, batch: Batch) -> None:
        self.used += batch.own_bytes
        weakref.finalize(batch, self._refund, batch.own_bytes)

    def _refund(self, size: int) -> None:
        self.used -= size


class NativeEngine(Engine):
    def __init__(self, memory: Memory, threads: int, instruction_set: InstructionSet | None = None) -> None:
        super().__init__(memory, min(max(threads, 1), lib.MAX_THREADS))
        self.instruction_set = instruction_set or instruction_sets.supported()[0]
        self._budget = _Budget()
        self._pool: Any = None

    def accepts(self, task: Description) -> bool:
        return accepts(task)

    def prepare_accepted(self, tasks: Sequence[Description]) -> JobRunner:
        steps = [
            partial(self._run, step) if isinstance(step, Batch) else self.fallback(step) for step in self.lower(tasks)
        ]
        return partial(run_in_turn, steps)

    def lower(self, tasks: Sequence[Description]) -> list[Batch | Description]:
        """Group the tasks into batches for the kernels. Those that the kernels decline stay between the batches."""
        builder = OperationBuilder(self.memory, self.instruction_set, self.threads)
        room = MAX_PREPARED_BYTES - self._budget.used
        steps: list[Batch | Description] = []
        batch = None
        for task in tasks:
            try:
                if room <= 0:
                    raise Declined
                operations = lower(builder, task)
            except Declined:
                steps.append(task)
                batch = None
                continue
            if batch is None:
                batch = Batch()
                steps.append(batch)
            room += batch.own_bytes
            batch.extend(operations)
            room -= batch.own_bytes
        for step in steps:
            if isinstance(step, Batch):
                self._budget.charge(step)
        return steps

    def close(self) -> None:
        # A run that is still under way holds the pool, which then ends with it.
        self._pool = None

    def _run(self, batch: Batch) -> None:
        pool = self._pool
        if pool is None:
            created = lib.pool_create(lib.find_kernels(self.instruction_set.name.encode()), self.threads)
            pool = self._pool = ffi.gc(created, lib.pool_destroy) if created else None
        if pool is None or not lib.pool_run(pool, batch.operations, len(batch.operations)):
            raise MemoryError("there is no memory left for the simulator's threads")
