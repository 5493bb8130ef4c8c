"""Runs a partition's layers on the device, alone and in their places, and measures each."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pydelegate import compiler
from pydelegate.compiler.frontend.masks import CLOSED
from pydelegate.compiler.ir.network import Node
from pydelegate.compiler.ir.values import MAX_FLOAT16, Value
from pydelegate.compiler.ops.activations import Saturate
from pydelegate.compiler.ops.attention import AttentionBlock
from pydelegate.compiler.plan import Partition, Settings
from pydelegate.compiler.refusals import CompileError, NodesError
from pydelegate.driver.device import Device, LoadedProgram
from pydelegate.graph import Operation, Tensor
from pydelegate.program import Program
from pydelegate.tensor_error import HALF_STEP, TensorError, error_in_steps
from pydelegate.tools.layers.arithmetic import Array
from pydelegate.tools.layers.attention import expect_attention
from pydelegate.tools.layers.expectation import expect
from pydelegate.tools.layers.fused_tables import effect_of_one_step, nearest_allowed

Source = Callable[[int], Array]  # gives a tensor's values, by its index

# Small programs stay loaded between inputs, which saves most of their time. A large one's time is in running.
_MOST_KEPT_BYTES, _LEAST_CHARGE = 1 << 28, 1 << 18
_SURELY_CLOSED = -4096  # to a softmax, a score from here down

EXACT = "held to exact arithmetic on the same inputs, since TFLite's kernels round far more than the NPU"
OVERFLOWS = "not compared on inputs that go past half precision, where the CPU computes the partition again"
NOT_A_NUMBER = "not compared on inputs for which the CPU's own values are NaN"
NOT_ALONE = "not compared, since the results are too large to hand over"


class ProgramRunner:
    def __init__(self, device: Device) -> None:
        self._device, self._room = device, _MOST_KEPT_BYTES
        self._kept: dict[Program, LoadedProgram] = {}

    @contextmanager
    def loaded(self, program: Program) -> Iterator["_RunnableProgram"]:
        """Load a program, unless it is still loaded, and give a function that runs it."""
        charge = max(sum(program.sizes.values()), _LEAST_CHARGE)
        if program not in self._kept and charge <= self._room // 8:
            self._kept[program], self._room = self._device.load(program), self._room - charge
        kept = self._kept.get(program)
        with nullcontext(kept) if kept else closing(self._device.load(program)) as loaded:
            yield _RunnableProgram(program, loaded)


@dataclass(frozen=True)
class _RunnableProgram:
    program: Program
    loaded: LoadedProgram

    def __call__(self, source: Source) -> dict[int, Array]:
        results = {binding.tensor: np.empty(binding.size, binding.dtype) for binding in self.program.outputs}
        self.loaded.run([source(binding.tensor) for binding in self.program.inputs], list(results.values()))
        return results


@dataclass
class CheckedLayer:
    """A node, the nodes that it is fused with, and its errors: one for each input of the model and each result."""

    operations: list[Operation]  # in execution order
    results: list[Tensor]
    bound: int
    is_exact: bool
    is_attention: bool
    is_written: bool  # fusion leaves its results for others to read
    program: Program | None
    note: str | None
    isolated: list[TensorError] = field(default_factory=list)
    in_place: list[TensorError] = field(default_factory=list)


class PartitionCheck:
    def __init__(self, partition: Partition, settings: Settings, by_index: dict[int, Operation]) -> None:
        """Compile the checks. `by_index` was read apart from the delegate, whose mistakes it does not share."""

        def program(nodes: Sequence[Node], results: Iterable[Value]) -> Program | None:
            with suppress(CompileError, NodesError):  # handing a result over takes tasks and memory of its own
                return compiler.compile_part(nodes, results, settings)
            return None

        network, rewritten, self._real = partition.network, partition.rewritten, partition.program
        self._masks = partition.masks
        # Asking for any other result would undo a fusion.
        self._exposed = program(network.nodes, (v for node in rewritten.nodes for v in node.outputs if v.tensor))
        self.layers: dict[int, CheckedLayer] = {}
        nodes = {node.origins[0]: node for node in network.nodes}
        for index, node in nodes.items():
            whole = rewritten.producers.get(node.output, node)
            if isinstance(whole.op, Saturate):  # it belongs to the node before it, with all that is fused there
                whole = rewritten.producers[whole.source]
            origins = sorted(whole.origins)
            members = [nodes[each] for each in origins if each in nodes]
            alone, is_exact = program(members, node.outputs), any(each.op.is_exact for each in (whole, *members))
            is_exact |= by_index[index].output.dtype == "int16"
            self.layers[index] = CheckedLayer(
                operations=[by_index[each] for each in origins],
                results=list(by_index[index].outputs),
                # A float32 node's inputs are rounded to half precision before it starts, which takes one step more.
                bound=whole.bound + node.output.element.is_float,
                is_exact=is_exact,
                is_attention=isinstance(whole.op, AttentionBlock),
                is_written=node.output in rewritten.producers,
                program=alone,
                note=NOT_ALONE if alone is None else EXACT if is_exact else None,
            )

    def add(self, runner: ProgramRunner, reference: Source, delegated: Source) -> dict[int, TensorError]:
        """Measure one input, which both interpreters have just run. Returns the accumulated errors, by tensor."""

        handed, expected = partial(self._as_handed, delegated), partial(self._as_handed, reference)
        with runner.loaded(self._exposed or self._real) as run:
            own = run(handed)
        # Any overflow shows in the exposed program. The real one shows only those that could change a result.
        if fell_back := run.loaded.met_extremes:
            with runner.loaded(self._real) as run:
                run(handed)
            fell_back = run.loaded.met_extremes
        real = {binding.tensor: delegated(binding.tensor) for binding in self._real.outputs}
        own |= {i: values for i, values in real.items() if not self._has_drifted(i, values, own[i], reference(i))}
        for layer in self.layers.values():
            if layer.program is None:
                continue
            with runner.loaded(layer.program) as run:
                largest = _largest_float(layer, reference)
                if math.isnan(largest) or (fell_back and largest >= MAX_FLOAT16):
                    layer.note = NOT_A_NUMBER if math.isnan(largest) else OVERFLOWS
                else:
                    self._isolate(layer, run(expected), expected)
                if layer.is_written and self._exposed and not fell_back:
                    self._place(layer, run, own, lambda index: own[index] if index in own else handed(index))
        # What the CPU has computed again is not made of the NPU's results.
        results = real if fell_back else own | real
        return {index: self._error(index, values, reference(index)) for index, values in results.items()}

    def _place(self, layer: CheckedLayer, run: _RunnableProgram, own: dict[int, Array], inputs: Source) -> None:
        """Compare the layer's results inside the partition with those that it gives alone on the same inputs."""
        alone = run(inputs)
        # Handing a value over may round it, which it is not inside the partition. So a step is no less than that does.
        rounded = {each.tensor for each in run.program.inputs if _is_rounded(inputs(each.tensor), each.tensor in own)}
        dithered = run(lambda index: _dithered(inputs(index)) if index in rounded else inputs(index)) if rounded else {}
        # To share a table, a layer in its place may round its sums a little otherwise than it does alone.
        slack = effect_of_one_step(layer.operations)
        for index, values in alone.items():
            steps = None
            if slack:
                values = np.clip(
                    own[index].reshape(values.shape), values.astype(int) - slack, values.astype(int) + slack
                )
            if dithered:
                reals = values.astype(np.float32)
                steps = np.maximum(np.abs(reals).max() * HALF_STEP, np.abs(dithered[index] - reals).max() / 2)
                steps = np.maximum(steps, np.finfo(np.float32).tiny if values.dtype.kind == "f" else 1)
            layer.in_place.append(self._error(index, own[index], values, steps))

    def _has_drifted(self, index: int, real: Array, exposed: Array, reference: Array) -> bool:
        """Tell whether rounding explains how the two programs differ. The host takes other nodes at their edges."""
        apart, drift = self._error(index, real, exposed), self._error(index, exposed, reference)
        return apart.mean <= 2 * drift.mean + 1 and apart.max <= 4 * (drift.max + 1)

    def _isolate(self, layer: CheckedLayer, results: dict[int, Array], expected: Source) -> None:
        def read(tensor: Tensor) -> Array:
            return expected(tensor.index) if tensor.data is None else tensor.data

        for tensor in layer.results:
            if layer.is_attention:
                values, steps = expect_attention(layer.operations, tensor, read)
            else:
                values, steps = expect(layer.operations, tensor, read, layer.is_exact)
            # Whether an infinity in place of a larger number does harm is for the layers that read it to show.
            found = _saturated(results[tensor.index])
            if layer.is_exact:  # a norm without an epsilon has no value for a constant row
                values = np.where(np.isnan(values), found.reshape(values.shape), values)
            values = nearest_allowed(layer.operations, found, values, read)
            layer.isolated.append(self._error(tensor.index, found, _saturated(values), steps))

    def _error(self, index: int, values: Array, expected: Array, steps: Array | None = None) -> TensorError:
        if index in self._masks and values.size == expected.size:
            shape = self._masks[index].addends[0].shape
            values, expected = _as_a_softmax_sees(values.reshape(shape), expected.reshape(shape))
        if steps is None and expected.dtype == np.int16:  # half precision's step, as for a float
            values, expected = values.astype(np.float32), expected.astype(np.float32)
        return error_in_steps(values, expected, steps)

    def _as_handed(self, source: Source, index: int) -> Array:
        return self._masks[index].values(source) if index in self._masks else source(index)


def _as_a_softmax_sees(found: Array, expected: Array) -> tuple[Array, Array]:
    """Take the shift out of the rows that a mask closes wholly, and make all closed positions alike."""
    found, expected = (np.maximum(each, np.finfo(np.float32).min) for each in (found, expected))
    is_closed = expected.max(axis=-1, keepdims=True) < CLOSED
    found, expected = (each - is_closed * each.max(axis=-1, keepdims=True) for each in (found, expected))
    return np.maximum(found, np.float32(_SURELY_CLOSED)), np.maximum(expected, np.float32(_SURELY_CLOSED))


def _is_rounded(values: Array, is_made_inside: bool) -> bool:
    """Tell whether handing these values over rounds them: any int16, and the float32 that the host keeps in a head."""
    if values.dtype == np.float32 and is_made_inside:
        within_range = _saturated(values)
        return not np.array_equal(within_range, within_range.astype(np.float16), equal_nan=True)
    return bool(values.dtype == np.int16)


def _dithered(values: Array) -> Array:
    """Move each value at random: an int16 by one, and a float by half precision's last place."""
    signs = np.random.default_rng(0).choice((-1, 1), values.shape)
    if values.dtype == np.int16:
        return np.asarray((values + signs).clip(-32768, 32767), np.int16)
    return _saturated(values * (1 + signs * HALF_STEP)).astype(np.float32)


def _saturated(values: Array) -> Array:
    return np.clip(values, -MAX_FLOAT16, MAX_FLOAT16) if values.dtype.kind == "f" else values


def _largest_float(layer: CheckedLayer, reference: Source) -> float:
    """Return the largest magnitude among the floats that the layer reads and makes, or NaN if one is NaN."""
    tensors = {t for op in layer.operations for t in (*op.inputs, *op.outputs) if t and t.data is None}
    return float(np.max([np.abs(reference(t.index)).max() for t in tensors if t.dtype == "float32"], initial=0))
