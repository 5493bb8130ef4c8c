"""Measures each layer's error against TFLite's reference kernels, in quantisation steps.

Isolated: the layer is compiled alone, or with the nodes that it is fused with, and given the reference's own inputs.
In place: the layer's result in its partition, against what it gives alone on the same inputs. Both have a bound.
Accumulated: the layer's result in a delegated run of the whole model, which carries every earlier layer's error.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.plan import Plan
from pydelegate.delegate.devices import open_device
from pydelegate.delegate.subgraph import unload_programs
from pydelegate.errors import InputError
from pydelegate.graph import Graph, Operation, Tensor
from pydelegate.host import runtime
from pydelegate.host.model import Feed, Kernels, invoke, needs_xnnpack, open_model, read_model
from pydelegate.tensor_error import TensorError, error_in_steps, merged
from pydelegate.tools.feeds import Feeds
from pydelegate.tools.jobs import DelegateOptions
from pydelegate.tools.layers.checks import CheckedLayer, PartitionCheck, ProgramRunner
from pydelegate.tools.layers.recording import record_inner_subgraphs
from pydelegate.tools.layers.reference import CorrectedKernels
from pydelegate.tools.session import Progress, open_delegated, plan_for_npu
from pydelegate.tools.wording import why_nothing_is_delegated
from pydelegate.vision.preprocessing import Preprocessing

DEFAULT_SAMPLES = 2
_LARGE_BYTES = 1 << 26  # programs that take this much run for longer than they take to load


@dataclass(frozen=True)
class LayerError:
    subgraph: int
    index: int
    op: str
    tensor: str  # the name of its first result
    delegated: bool
    fused_with: tuple[int, ...]  # earlier nodes in the same task; the isolated error is that of all together
    bound: int | None  # NPU nodes only, as are `isolated` and `in_place`
    isolated: TensorError | None
    accumulated: TensorError | None  # None where fusion leaves no result to look at, as is `in_place`
    in_place: TensorError | None
    note: str | None  # where it is not simply held to TFLite's kernel

    def exceeds(self, error: TensorError | None) -> bool:
        return error is not None and self.bound is not None and error.max > self.bound

    @property
    def is_checked(self) -> bool:
        return bool(self.isolated or self.in_place)

    @property
    def beyond_bound(self) -> bool:
        return self.exceeds(self.isolated) or self.exceeds(self.in_place)


@dataclass(frozen=True)
class OutputError:
    name: str
    error: TensorError | None
    top1_agreed: int | None  # inputs on which the largest score is the same; None unless it is one row of scores


@dataclass(frozen=True)
class Comparison:
    model: str
    runtime: str
    kernels: str  # the set of TFLite's kernels that the layers were held to
    simulated: bool
    inputs: int
    passed: bool  # false too where there was no layer to check
    first_beyond_bound: int | None  # a node's index
    note: str | None  # why nothing is delegated
    checked_nodes: int
    unchecked_nodes: int  # delegated in inner subgraphs that these inputs never ran
    layers: tuple[LayerError, ...]  # every node of the main subgraph
    inner_layers: tuple[LayerError, ...]  # the NPU's nodes in the bodies of loops and branches
    outputs: tuple[OutputError, ...]
    seed: int | None = None  # of the noise
    added_options: dict[str, str] = field(default_factory=dict)  # without which the model stays on the CPU

    @property
    def unchecked_because(self) -> str:
        """The reason that no layer was checked, for a comparison in which none was."""
        notes = (f"node {layer.index} is {layer.note}" for layer in self.layers if layer.delegated and layer.note)
        return self.note or next(notes, "the NPU's nodes lie in subgraphs that these inputs never ran")


def compare(
    model: Path,
    images: Sequence[Path] = (),
    options: DelegateOptions | None = None,
    *,
    samples: int = DEFAULT_SAMPLES,
    seed: int = 0,
    preprocessing: Preprocessing | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare on `images`, which may also be .npy and .npz files, or without any on `samples` inputs of noise."""
    feeds = Feeds(model, images, samples, seed, preprocessing)
    added, plans = plan_for_npu(model, options or {})
    result = compare_on(model, feeds, {**(options or {}), **added}, plans[0], progress=progress)
    return replace(result, seed=None if images else seed, added_options=added)


def compare_on(
    model: Path,
    feeds: Feeds | Sequence[Feed],
    options: DelegateOptions,
    plan: Plan,
    kernels: Kernels = Kernels.REFERENCE,
    progress: Progress | None = None,
) -> Comparison:
    """Compare with `kernels`, or with the other set if they cannot run the model. `plan` is the one under `options`.

    The reference kernels lack some operators, and either set aborts on some scales and values that the other takes.
    """
    if needs_xnnpack(read_model(model)):
        return _compare(model, feeds, options, plan, Kernels.XNNPACK, progress)
    with suppress(InputError):
        return _compare(model, feeds, options, plan, kernels, progress)
    other = Kernels.BUILT_IN if kernels is Kernels.REFERENCE else Kernels.REFERENCE
    return _compare(model, feeds, options, plan, other, progress)


def _compare(
    model: Path,
    feeds: Feeds | Sequence[Feed],
    options: DelegateOptions,
    first_plan: Plan,
    kernels: Kernels,
    progress: Progress | None,
) -> Comparison:
    plan, kept, delegated = first_plan, set[int](), None
    while not (delegated and _host_tensors(plan) <= kept):  # once, unless keeping a mask has moved a node to the CPU
        kept |= _host_tensors(plan)
        # The CPU's share of this run uses the same kernels, so that every difference comes from the NPU.
        delegated = open_delegated(model, options, [CorrectedKernels()], kernels=kernels, keep=kept)
        plan = delegated.plans[0]
    corrected = CorrectedKernels()
    recorder, recordings = record_inner_subgraphs(delegated.plans)
    reference = open_model(
        model, [corrected, recorder] if recordings else [corrected], kernels=kernels, keep=_all_tensors(plan)
    )
    tally = _Tally(plan, corrected.graphs[0] if corrected.graphs else plan.graph, first_plan.graph.outputs)
    inner = {number: _Tally(delegated.plans[number], delegated.plans[number].graph, ()) for number in recordings}
    is_large = sum(sum(part.program.sizes.values()) for part in plan.partitions) > _LARGE_BYTES
    with closing(open_device(replace(delegated.state.options, dump=None))) as device:
        runner = ProgramRunner(device)
        for done, feed in enumerate(feeds):
            if progress:
                progress(done, len(feeds))
            for interpreter in (reference, delegated.interpreter):
                interpreter.reset_all_variables()
                invoke(model, interpreter, feed)
            if is_large and not delegated.state.options.dump:  # each load would be dumped anew
                unload_programs(delegated.state)
            tally.add(runner, reference, delegated.interpreter)
            for number, recording in recordings.items():
                if recording:
                    inner[number].add(runner, recording, recording)
                    recording.clear()
    layers = tally.layers(0, corrected.notes)
    # The delegated run's values inside a body cannot be read, so nothing is known of what accumulates there.
    rows = (row for number, each in inner.items() for row in each.layers(number, {}) if row.delegated)
    inner_layers = tuple(replace(row, accumulated=None) for row in rows)
    culprit = next((layer.index for layer in layers + inner_layers if layer.beyond_bound), None)
    checked = sum(layer.is_checked for layer in layers + inner_layers)
    return Comparison(
        model=Path(model).name,
        runtime=f"{runtime.name} {runtime.version}",
        kernels=kernels.value,
        simulated=delegated.state.simulated,
        inputs=len(feeds),
        passed=checked > 0 and culprit is None,
        first_beyond_bound=culprit,
        note=why_nothing_is_delegated(delegated.plans),
        checked_nodes=checked,
        unchecked_nodes=sum(not layer.is_checked for layer in inner_layers),
        layers=layers,
        inner_layers=inner_layers,
        outputs=tally.outputs(),
    )


def tensor_values(interpreter: Any, index: int) -> NDArray[Any] | None:
    """Read a tensor. Returns None for one that holds no numbers, or has no memory because it is empty."""
    try:
        values: NDArray[Any] = np.asarray(interpreter.get_tensor(index))
    except ValueError:
        return None
    return values if values.dtype.kind in "iufb" else None


def _host_tensors(plan: Plan) -> set[int]:
    """List the tensors that TFLite holds in a delegated run."""
    on_cpu = [op for op in plan.graph.operations if op.index in plan.refusals and _reads_results(op)]
    tensors = [tensor for operation in on_cpu for tensor in operation.outputs]
    tensors += [tensor for part in plan.partitions for tensor in part.outputs]
    bound = [tensor.index for part in plan.partitions for tensor in part.inputs]
    return {*bound, *(tensor.index for tensor in tensors)}


def _all_tensors(plan: Plan) -> set[int]:
    computed = {t.index for operation in filter(_reads_results, plan.graph.operations) for t in operation.outputs}
    return computed | _host_tensors(plan)


class _Tally:
    """Collects the errors of every layer and output, input by input."""

    def __init__(self, plan: Plan, graph: Graph, outputs: Sequence[Tensor]) -> None:
        self._plan, self._outputs = plan, outputs
        by_index = {operation.index: operation for operation in graph.operations}
        self._checks = [PartitionCheck(part, plan.settings, by_index) for part in plan.partitions]
        self._on_host = _host_tensors(plan)
        # A node with several results, such as a detector's last, gives rows that are not scores for classes.
        rows = {tensor.index for op in graph.operations if len(op.outputs) > 1 for tensor in op.outputs}
        self._may_be_scores = {output.index for output in outputs} - rows
        self._accumulated: defaultdict[int, list[TensorError]] = defaultdict(list)  # by tensor
        self._agreed: dict[int, int] = {}

    def add(self, runner: ProgramRunner, reference: Any, delegated: Any) -> None:
        """Measure one input, which both interpreters have just run."""
        errors: dict[int, TensorError] = {}
        for check in self._checks:
            errors |= check.add(runner, reference.get_tensor, delegated.get_tensor)
        for index in self._on_host:
            expected, found = tensor_values(reference, index), tensor_values(delegated, index)
            if expected is None or found is None:
                continue
            errors[index] = errors.get(index) or error_in_steps(found, expected)
            if index in self._may_be_scores and expected.ndim > 1 and expected.size == expected.shape[-1] > 1:
                self._agreed[index] = self._agreed.get(index, 0) + int(expected.argmax() == found.argmax())
        for index, error in errors.items():
            self._accumulated[index].append(error)

    def layers(self, subgraph: int, notes: dict[int, str]) -> tuple[LayerError, ...]:
        checked = {index: layer for check in self._checks for index, layer in check.layers.items()}
        operations = self._plan.graph.operations
        return tuple(self._row(subgraph, op, checked.get(op.index), notes.get(op.index)) for op in operations)

    def _row(self, subgraph: int, op: Operation, layer: CheckedLayer | None, note: str | None) -> LayerError:
        return LayerError(
            subgraph=subgraph,
            index=op.index,
            op=op.op,
            tensor=op.outputs[0].name if op.outputs else "",
            delegated=op.index not in self._plan.refusals,
            fused_with=tuple(other.index for other in layer.operations if other.index != op.index) if layer else (),
            bound=layer.bound if layer else None,
            isolated=merged(layer.isolated) if layer else None,
            accumulated=merged([error for tensor in op.outputs for error in self._accumulated[tensor.index]]),
            in_place=merged(layer.in_place) if layer else None,
            note=note or (layer.note if layer else None),
        )

    def outputs(self) -> tuple[OutputError, ...]:
        return tuple(
            OutputError(o.name, merged(self._accumulated[o.index]), self._agreed.get(o.index)) for o in self._outputs
        )


def _reads_results(operation: Operation) -> bool:
    """Tell whether a node reads computed values. One that converts a constant is folded into its readers."""
    return not operation.precomputed and any(tensor is not None and tensor.data is None for tensor in operation.inputs)
