"""Runs a partition in an invoke. Each segment of that is one program on the NPU, or one node on TFLite's kernel."""

import graphlib
from collections.abc import Sequence
from typing import Protocol

from pydelegate._shim import ffi
from pydelegate.compiler.plan import Partition
from pydelegate.delegate.context import OMITTED, TfLiteNode, Values, is_constant, view
from pydelegate.delegate.cpu.memory import TensorPool, is_persistent
from pydelegate.delegate.cpu.sandbox import Sandbox
from pydelegate.delegate.session import Session
from pydelegate.delegate.state import DelegateState
from pydelegate.errors import DeviceError, DeviceRunError, PydelegateError, StreamError
from pydelegate.verify.hangs import is_hang
from pydelegate.verify.plans import record_invoke_hang


class Segment(Protocol):
    reads: list[int]
    writes: list[int]

    def run(self, memory: Values) -> bool:
        """Run on `memory`, which has all that it reads and writes. Returns False if half precision overflowed."""


class NpuSegment:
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


class _CpuSegment:
    """Runs one node in the sandbox, whose tensors the chain has pointed at their memory."""

    def __init__(self, sandbox: Sandbox, node: TfLiteNode) -> None:
        self._sandbox, self._node = sandbox, node
        self.reads = [index for index in node.inputs if index != OMITTED]
        self.writes = [index for index in node.outputs if index != OMITTED]
        self.temporaries = sandbox.temporaries(node)

    def run(self, memory: Values) -> bool:
        self._sandbox.invoke(self._node)
        return True


class SegmentChain:
    """Computes `outputs` from nodes that `sandbox` has prepared, with whatever memory `run` is given.

    What no program writes comes from TFLite's kernels. So without programs, this is the CPU's result.
    A sandbox serves one chain.
    """

    def __init__(
        self, sandbox: Sandbox, nodes: Sequence[TfLiteNode], outputs: Sequence[int], programs: Sequence[NpuSegment] = ()
    ) -> None:
        self._tensors = tensors = sandbox.tensors
        folded = {node for node in nodes if all(i == OMITTED or is_constant(tensors[i]) for i in node.outputs)}
        cpu_segments = [_CpuSegment(sandbox, node) for node in nodes if node not in folded]
        segments: list[Segment] = [*cpu_segments, *programs]
        writers = {
            index: segment for segment in segments for index in segment.writes if not is_constant(tensors[index])
        }
        self._segments = _in_order(writers, outputs)
        read = {index for segment in self._segments for index in segment.reads}
        self.reads = sorted(index for index in read - writers.keys() if not is_constant(tensors[index]))
        self.writes = list(outputs)
        # The caller's memory does not keep what a kernel computes only once.
        self._copied = [index for index in outputs if index not in writers or is_persistent(tensors[index])]
        self._lent = self.reads + [index for index in outputs if index not in self._copied]
        self._pool = TensorPool()
        self._place_tensors()
        own = {*read, *outputs, *(index for segment in self._segments for index in segment.writes)} - set(self._lent)
        self._memory = {index: view(tensors[index]) for index in own}

    def run(self, memory: Values) -> bool:
        for index in self._lent:
            self._memory[index], self._tensors[index].data = memory[index], ffi.from_buffer(memory[index])
        if not all(segment.run(self._memory) for segment in self._segments):
            return False
        for index in self._copied:
            memory[index][:] = self._memory[index]
        return True

    def _place_tensors(self) -> None:
        last_use = {index: segment for segment in self._segments for index in segment.writes + segment.reads}
        lent, outputs = set(self._lent), set(self.writes)
        placed: set[int] = set()
        for segment in self._segments:
            temporaries = segment.temporaries if isinstance(segment, _CpuSegment) else []
            fresh = {index for index in segment.writes if not is_constant(self._tensors[index])} - placed - lent
            placed |= fresh
            spent = {
                index for index in segment.writes + segment.reads if last_use[index] is segment and index in placed
            }
            for tensor in [self._tensors[index] for index in sorted(fresh)] + temporaries:
                self._pool.place(tensor)
            for tensor in [self._tensors[index] for index in sorted(spent - outputs)] + temporaries:
                self._pool.release(tensor)


def _in_order(writers: dict[int, Segment], outputs: Sequence[int]) -> list[Segment]:
    """Return the segments that the outputs depend on, each after those that it reads from."""
    needs: dict[Segment, list[Segment]] = {}
    pending = [writers[index] for index in outputs if index in writers]
    while pending:
        if (segment := pending.pop()) not in needs:
            needs[segment] = [writers[index] for index in segment.reads if index in writers]
            pending += needs[segment]
    return list(graphlib.TopologicalSorter(needs).static_order())
