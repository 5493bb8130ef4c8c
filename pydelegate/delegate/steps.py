"""What a kernel does in an invoke: one program, or programs and TFLite's own kernels in turn."""

import graphlib
from collections.abc import Sequence
from typing import Protocol

from pydelegate._shim import ffi
from pydelegate.compiler.plan import Partition
from pydelegate.delegate.context import OMITTED, Node, Values, is_constant, view
from pydelegate.delegate.cpu.memory import TensorPool, is_persistent
from pydelegate.delegate.cpu.sandbox import Sandbox
from pydelegate.delegate.session import Session
from pydelegate.delegate.state import DelegateState
from pydelegate.errors import DeviceError, DeviceRunError, PydelegateError, StreamError
from pydelegate.verify.hangs import is_hang
from pydelegate.verify.plans import record_invoke_hang


class Step(Protocol):
    reads: list[int]
    writes: list[int]

    def run(self, memory: Values) -> bool:
        """`memory` holds all that the step reads and writes. False means that half precision overflowed."""


class NpuStep:
    def __init__(self, state: DelegateState, session: Session, partition: Partition) -> None:
        program = partition.program
        self._state, self._session, self._program = state, session, program
        self._inputs = [binding.tensor for binding in program.inputs]
        self._masks = {index: partition.masks[index] for index in self._inputs if index in partition.masks}
        self.reads = [tensor.index for tensor in partition.inputs]
        self.writes = [binding.tensor for binding in program.outputs]

    def run(self, memory: Values) -> bool:
        if self._masks:
            memory = memory | {index: mask.values(memory.__getitem__) for index, mask in self._masks.items()}
        inputs, outputs = [memory[index] for index in self._inputs], [memory[index] for index in self.writes]
        session = self._session
        loaded = session.load(self._program)
        before = loaded.device_seconds
        session.mid_run = True
        try:
            loaded.run(inputs, outputs)
        except PydelegateError as error:
            session.mid_run = False  # the driver has cleaned up after its own error
            if self._state.board and is_hang(error):
                record_invoke_hang(
                    self._state.options, self._state.board, self._program, session.dispatches[self._program]
                )
            if isinstance(error, DeviceError | StreamError):
                raise DeviceRunError(str(error)) from None
            raise
        session.mid_run = False
        self._state.device_seconds += loaded.device_seconds - before
        return not loaded.met_extremes


class _CpuStep:
    """Its tensors are the sandbox's, which the schedule has pointed at their memory."""

    def __init__(self, sandbox: Sandbox, node: Node) -> None:
        self._sandbox, self._node = sandbox, node
        self.reads = [index for index in node.inputs if index != OMITTED]
        self.writes = [index for index in node.outputs if index != OMITTED]
        self.temporaries = sandbox.temporaries(node)

    def run(self, memory: Values) -> bool:
        self._sandbox.invoke(self._node)
        return True


class Schedule:
    """Computes `outputs` from nodes that `sandbox` has prepared, with whatever memory `run` is given.

    What no program writes comes from TFLite's kernels. So without programs, this is the CPU's result.
    A sandbox serves one schedule.
    """

    def __init__(
        self, sandbox: Sandbox, nodes: Sequence[Node], outputs: Sequence[int], programs: Sequence[NpuStep] = ()
    ) -> None:
        self._tensors = tensors = sandbox.tensors
        folded = {node for node in nodes if all(i == OMITTED or is_constant(tensors[i]) for i in node.outputs)}
        cpu_steps = [_CpuStep(sandbox, node) for node in nodes if node not in folded]
        steps: list[Step] = [*cpu_steps, *programs]
        writers = {index: step for step in steps for index in step.writes if not is_constant(tensors[index])}
        self._steps = _in_order(writers, outputs)
        read = {index for step in self._steps for index in step.reads}
        self.reads = sorted(index for index in read - writers.keys() if not is_constant(tensors[index]))
        self.writes = list(outputs)
        # The caller's memory does not keep what a kernel computes only once.
        self._copied = [index for index in outputs if index not in writers or is_persistent(tensors[index])]
        self._lent = self.reads + [index for index in outputs if index not in self._copied]
        self._pool = TensorPool()
        self._place_tensors()
        own = {*read, *outputs, *(index for step in self._steps for index in step.writes)} - set(self._lent)
        self._memory = {index: view(tensors[index]) for index in own}

    def run(self, memory: Values) -> bool:
        for index in self._lent:
            self._memory[index], self._tensors[index].data = memory[index], ffi.from_buffer(memory[index])
        if not all(step.run(self._memory) for step in self._steps):
            return False
        for index in self._copied:
            memory[index][:] = self._memory[index]
        return True

    def _place_tensors(self) -> None:
        last_use = {index: step for step in self._steps for index in step.writes + step.reads}
        lent, outputs = set(self._lent), set(self.writes)
        placed: set[int] = set()
        for step in self._steps:
            temporaries = step.temporaries if isinstance(step, _CpuStep) else []
            fresh = {index for index in step.writes if not is_constant(self._tensors[index])} - placed - lent
            placed |= fresh
            spent = {index for index in step.writes + step.reads if last_use[index] is step and index in placed}
            for tensor in [self._tensors[index] for index in sorted(fresh)] + temporaries:
                self._pool.place(tensor)
            for tensor in [self._tensors[index] for index in sorted(spent - outputs)] + temporaries:
                self._pool.release(tensor)


def _in_order(writers: dict[int, Step], outputs: Sequence[int]) -> list[Step]:
    """The steps that the outputs depend on."""
    needs: dict[Step, list[Step]] = {}
    pending = [writers[index] for index in outputs if index in writers]
    while pending:
        if (step := pending.pop()) not in needs:
            needs[step] = [writers[index] for index in step.reads if index in writers]
            pending += needs[step]
    return list(graphlib.TopologicalSorter(needs).static_order())
