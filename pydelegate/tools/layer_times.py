"""Times each node of a model on the NPU and on the CPU, and sets its estimate beside them."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.cost import program_estimate
from pydelegate.compiler.plan import Plan
from pydelegate.delegate import DelegateState
from pydelegate.delegate.cpu.interception import Interceptor, Wrapper
from pydelegate.delegate.devices import open_device
from pydelegate.delegate.subgraph import dispatch_of
from pydelegate.driver.clocks import stopwatch
from pydelegate.errors import DeviceError, DeviceRunError, InputError
from pydelegate.graph import Graph, Operation, Tensor
from pydelegate.host.model import Feed, Kernels, invoke, open_model, read_model, tflite_errors
from pydelegate.host.single_nodes import SingleNodes
from pydelegate.measure.layers import time_tasks
from pydelegate.program import Program
from pydelegate.tools.partition import PartitionReport
from pydelegate.tools.session import plans_of
from pydelegate.tools.stages import node_times
from pydelegate.verify.hangs import is_hang
from pydelegate.verify.plans import record_invoke_hang

NodeKey = tuple[int, int]  # a subgraph, and an index in it

_CALLING_SUBGRAPHS = ("WHILE", "IF", "CALL_ONCE", "STABLEHLO_COMPOSITE")  # their bodies' nodes have rows of their own
_UNPACKING = ("DEQUANTIZE", "DENSIFY")  # XNNPACK takes a layer only if it sees how its weights are made


@dataclass(frozen=True)
class LayerTime:
    """One node's times, for one run of its subgraph."""

    subgraph: int
    index: int
    op: str
    detail: str
    delegated: bool
    fused_into: int | None  # the node whose NPU times include this one's
    npu_ms: float | None  # None off a board, and for a node on the CPU
    estimated_npu_ms: float | None
    cpu_ms: float | None  # on this machine; None if it never ran, or cannot be timed alone

    @property
    def cost_ms(self) -> float:
        """Its time where it runs."""
        on_npu = self.estimated_npu_ms if self.npu_ms is None else self.npu_ms
        return (on_npu if self.delegated else self.cpu_ms) or 0


def time_layers(
    model: Path, feed: Feed, state: DelegateState, report: PartitionReport, runs: int, cpu_threads: int
) -> tuple[LayerTime, ...]:
    """Time the nodes of a model that `state`'s delegate has planned as `report` says. The costliest come first."""
    on_npu, on_cpu = _npu_times(state, runs), _CpuTimes(model, runs, cpu_threads).measure(feed)
    layers = [
        LayerTime(
            subgraph=node.subgraph,
            index=node.index,
            op=node.op,
            detail=node.detail,
            delegated=node.delegated,
            fused_into=node.fused_into,
            npu_ms=on_npu.get((node.subgraph, node.index), 0.0) if node.delegated and on_npu is not None else None,
            estimated_npu_ms=node.estimated_ms,
            cpu_ms=on_cpu.get((node.subgraph, node.index)),
        )
        for node in report.nodes
    ]
    return tuple(sorted(layers, key=lambda layer: -layer.cost_ms))


def _npu_times(state: DelegateState, runs: int) -> dict[NodeKey, float] | None:
    """Return None where there is no board to time."""
    found: dict[NodeKey, float] = {}
    with closing(open_device(replace(state.options, dump=None))) as device:
        if (watch := stopwatch(device)) is None:
            return None
        for subgraph, plan in enumerate(plans_of(state)):
            for program in (part.program for part in plan.partitions):
                dispatch = dispatch_of(state, program)
                try:
                    times = time_tasks(device, watch, program, dispatch, plan.settings.target.timing, runs)
                except DeviceError as error:
                    if state.board and is_hang(error):
                        record_invoke_hang(state.options, state.board, program, dispatch)
                    raise DeviceRunError(str(error)) from None
                found |= {(subgraph, node): ms for node, ms in _by_node(plan, program, iter(times)).items()}
    return found


def _by_node(plan: Plan, program: Program, task_times: Iterator[float]) -> dict[int, float]:
    """Add the tasks' times up for each node, just as their estimates are."""
    estimate = program_estimate(program, plan.settings.target)
    jobs = [
        replace(job, tasks=(*(replace(task, ms=next(task_times)) for task in job.tasks[:-1]), job.tasks[-1]))
        for job in estimate.jobs
    ]
    return node_times(program, replace(estimate, jobs=tuple(jobs)))


class _CpuTimes:
    """Runs the model once, and stops at each node to time it alone, with XNNPACK, on the values that reach it.

    In the bodies of loops and branches, and for a node that cannot stand alone, it times TFLite's built-in kernel.
    """

    def __init__(self, model: Path, runs: int, threads: int) -> None:
        self._model, self._runs, self._threads = model, runs, threads
        self._times: defaultdict[NodeKey, list[float]] = defaultdict(list)
        self._interceptor = Interceptor(self._wrapper_for)

    def measure(self, feed: Feed) -> dict[NodeKey, float]:
        interpreter = open_model(self._model, [self._interceptor], kernels=Kernels.BUILT_IN, num_threads=self._threads)
        with closing(SingleNodes(read_model(self._model))) as self._single_nodes:
            invoke(self._model, interpreter, feed)
        return {node: statistics.median(times) for node, times in self._times.items()}

    def _wrapper_for(self, subgraph: int, op: Operation) -> Wrapper | None:
        is_plain = all(not each.dynamic and each.dtype in np.sctypeDict for each in (*_activations(op), *op.outputs))
        if not is_plain or op.precomputed or op.op in _CALLING_SUBGRAPHS:
            return None
        return partial(self._time_node, subgraph, op)

    def _time_node(
        self,
        subgraph: int,
        op: Operation,
        inputs: list[NDArray[Any] | None],
        outputs: list[NDArray[Any]],
        kernel: Callable[[], None],
    ) -> None:
        times = self._times[subgraph, op.index]
        if not subgraph:  # before the kernel, which may write over its input
            with suppress(InputError):
                times += self._times_alone(op, dict(zip(op.inputs, inputs, strict=True)))
        started = time.perf_counter()
        kernel()
        if subgraph or not times:
            times.append(1000 * (time.perf_counter() - started))

    def _times_alone(self, op: Operation, values: dict[Tensor | None, NDArray[Any] | None]) -> list[float]:
        graph = self._interceptor.graphs[0]
        nodes = _with_unpacking(graph, op)
        made = {tensor for node in nodes for tensor in node.outputs}
        feed = {
            tensor.index: value
            for tensor, value in values.items()
            if tensor
            and value is not None
            and tensor not in made
            and (tensor.data is None or tensor in graph.producers)
        }
        with tflite_errors(self._model):
            interpreter = self._single_nodes.open(
                [node.index for node in nodes], feed, [tensor.index for tensor in op.outputs], self._threads
            )
        return [invoke(self._model, interpreter, feed) for _ in range(1 + self._runs)][1:]


def _activations(op: Operation) -> list[Tensor]:
    return [tensor for tensor in op.inputs if tensor and tensor.data is None]


def _with_unpacking(graph: Graph, op: Operation) -> list[Operation]:
    """Return the nodes that unpack a node's constants from the file, and last the node itself."""
    nodes = []
    for producer in (graph.producers.get(tensor) for tensor in op.inputs if tensor):
        if producer and producer.precomputed and producer.op in _UNPACKING:
            earlier = _with_unpacking(graph, producer)
            if earlier[0].input(0) not in graph.producers:
                nodes += earlier
    return list(dict.fromkeys([*nodes, op]))
