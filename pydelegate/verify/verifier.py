"""Runs one program on a board: each core, then each layer beside the simulator, and then the whole."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.lower.basics import COPY
from pydelegate.driver.base import Dispatch, RefusedJobError
from pydelegate.driver.device import Device
from pydelegate.driver.probe import Probe
from pydelegate.errors import StreamError
from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.npu.access import cubes_written
from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.description import Cube, output_element
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.program import Program, Region
from pydelegate.simulator.engines import EngineChoice
from pydelegate.streams.capture import Capture
from pydelegate.verify.cases.builder import random_values
from pydelegate.verify.hangs import HangBudget, HangError, SkippedJobError
from pydelegate.verify.layers import LayerJob, in_layers
from pydelegate.verify.report import layer_capture
from pydelegate.verify.shadow import ENOUGH_VARIETY, LayerDifference, ShadowMemory, ShadowRun
from pydelegate.verify.values import runs_agree
from pydelegate.verify.verdicts import (
    HUNG,
    MAX_HANGS,
    REFUSED,
    SKIPPED,
    UNMODELLED,
    WRONG,
    Failure,
    program_digest,
)

OPTIONAL_CORE = RKNPU_CORES - 1  # a chip that lacks it refuses its jobs
_SEED = 1
_CAPTURES = 3  # for one check; each has other strategies than those before it


@dataclass
class VerifierResult:
    failures: list[Failure] = field(default_factory=list)
    captures: dict[Failure, Capture] = field(default_factory=dict)
    passed: set[str] = field(default_factory=set)  # the strategies of the layers that passed
    steps: float = 0.0  # the largest error of any layer
    differing: int = 0
    values: int = 0
    variety: float = 0.0  # of the last layer's results


class _Stop(Exception):
    """Nothing more can be learnt from this program."""


class Verifier:
    """It goes on past a wrong layer, so that one compile can avoid them all."""

    def __init__(self, device: Device, program: Program, dispatch: Dispatch, budget: HangBudget, engine: EngineChoice):
        self._device, self._program, self._dispatch = device, program, dispatch
        self._budget, self._engine, self._result = budget, engine, VerifierResult()
        self._name = program_digest(program, dispatch)
        self._stepped, self._layers = in_layers(program)
        random = np.random.default_rng(_SEED)
        self._inputs = [random_values(random, binding.shape, binding.dtype) for binding in program.inputs]

    def run(self, explore: bool = True) -> VerifierResult:
        """Raises OutOfHangsError, and DeviceError for what is no fault of the program's, such as a lack of memory.

        `explore` risks a second hang to learn the cause of a first.
        """
        self._explores = explore
        with suppress(_Stop), closing(Probe(self._device, self._stepped, self._dispatch)) as self._probe:
            self._exchange()
            for core in self._dispatch.cores[1:]:
                self._try_core(core, partial(self._probe.run_job, self._stepped.jobs[0], _on(core)))
            with closing(ShadowMemory(self._probe, self._stepped, self._engine)) as self._shadow:
                for layer in self._layers:
                    self._try_layer(layer)
            if not self._result.failures:
                expected = self._exchange()
                self._probe.close()  # the NPU may have no room for two
                self._try_whole(expected)
        return self._result

    def _exchange(self) -> list[NDArray[Any]]:
        """Hand the board the inputs, and fetch the outputs as they are now."""
        outputs = self._new_outputs()
        self._try_core(self._first_core, partial(self._probe.loaded.run, self._inputs, outputs))
        return outputs

    def _try_core(self, core: int | None, job: Callable[[], None]) -> None:
        """`job` only copies the token, which tells a broken core from a broken layer."""
        try:
            self._budget.attempt(f"core {core}", job)
        except (HangError, SkippedJobError, RefusedJobError) as error:
            if isinstance(error, RefusedJobError) and core != OPTIONAL_CORE:
                raise  # another program's hang has reset the cores
            self._result.failures.append(Failure(_outcome(error), core=core, detail=str(error), suspects=(COPY.name,)))
            raise _Stop from None

    def _try_layer(self, layer: LayerJob) -> None:
        shadow = self._shadow
        try:
            run = shadow.run(layer)
        except StreamError as error:  # a known hazard, which the compiler should have avoided
            self._fail(layer, UNMODELLED, str(error))
            return
        natural = self._result.variety = shadow.variety(run.tasks)
        if self._compare(layer, run, "") and natural < ENOUGH_VARIETY and (inputs := shadow.inputs(run.tasks)):
            kept = shadow.snapshot([*inputs, *(cube for task in run.tasks for cube in cubes_written(task))])
            if shadow.find_noise(layer, natural):
                shadow.upload()
                self._compare(layer, shadow.run(layer), " on noise")
            shadow.restore(kept)
            shadow.upload()
        shadow.finish(layer)

    def _compare(self, layer: LayerJob, run: ShadowRun, variant: str) -> bool:
        """Run the layer on the board too. Afterwards both hold the same bytes."""
        shadow, result = self._shadow, self._result
        if not self._submit(layer, run, self._core_of(layer), variant):
            shadow.upload()
            return False
        difference, stray = (
            LayerDifference(values=sum(task.output.atoms * output_element(task).lanes for task in run.tasks)),
            False,
        )
        if not shadow.download(run):
            if strays := shadow.strays(run):
                stray = shadow.are_needed(strays, self._layers[layer.number + 1 :], self._result_cubes())
            difference = shadow.judge(run)
            if difference.steps > 1 or stray:
                self._fail_wrong(layer, run, difference)
            shadow.adopt()
        result.steps = max(result.steps, difference.steps)
        result.differing, result.values = result.differing + difference.differing, result.values + difference.values
        if passed := difference.steps <= 1 and not stray:
            result.passed |= layer.strategies
        return passed

    def _submit(self, layer: LayerJob, run: ShadowRun, core: int | None, variant: str) -> bool:
        try:
            self._budget.attempt(
                self._attempt(layer, variant), partial(self._probe.run_job, layer.job, _on(core)), layer
            )
        except SkippedJobError as error:
            self._fail(layer, SKIPPED, str(error))
            return False
        except HangError as error:
            shares = (each for each in self._layers[: layer.number] if each.nodes == layer.nodes)
            if core != self._first_core and any(self._core_of(each) == self._first_core for each in shares):
                hang = self._budget.verdicts.hangs[-1]  # the first core has run its share, so this one is to blame
                hang.features = hang.suspects = frozenset()
                self._result.failures.append(_core_failure(HUNG, core, layer, str(error)))
                raise _Stop from None
            self._shadow.restore(run.before)
            capture = layer_capture(self._shadow, layer, self._device, str(error))
            if self._explores:
                self._narrow_down(layer)
            self._fail(layer, HUNG, str(error), capture)
            raise _Stop from None
        return True

    def _narrow_down(self, hung: LayerJob) -> None:
        """Each later layer that finishes clears some suspects. The least suspect go first, on whatever bytes there are.

        Otherwise a hang in the first layer would be held against all that it shares with the others.
        """
        budget, waiting = self._budget, self._layers[hung.number + 1 :]
        while budget.verdicts.hang_count + budget.journal.unanswered.total() < MAX_HANGS - 1:
            suspects = budget.suspects
            if not (
                waiting := [
                    layer for layer in waiting if layer.features & suspects and not budget.matches_a_hang(layer)
                ]
            ):
                break
            waiting.remove(layer := min(waiting, key=lambda layer: len(layer.features & suspects)))
            with suppress(HangError, StreamError):
                self._shadow.describe(layer)
                job = partial(self._probe.run_job, layer.job, _on(self._first_core))
                budget.attempt(self._attempt(layer, " after a hang"), job, layer)
        budget.save()

    def _fail_wrong(self, layer: LayerJob, run: ShadowRun, difference: LayerDifference) -> None:
        shadow, core = self._shadow, self._core_of(layer)
        detail = "it writes over values that are not its own"
        if difference.steps > 1:
            detail = (
                f"{difference.differing} of {difference.values} values differ, by up to {difference.steps:.3g} steps"
            )
        shadow.restore(run.before)
        capture = layer_capture(shadow, layer, self._device, detail, run.tasks[difference.task])
        if difference.steps > 1 and (others := [other for other in self._dispatch.cores if other != core]):
            shadow.upload()
            run = shadow.run(layer)
            if self._submit(layer, run, others[0], " on another core") and (
                shadow.download(run) or shadow.judge(run).steps <= 1
            ):
                self._result.failures.append(failure := _core_failure(WRONG, core, layer, detail))
                self._result.captures[failure] = capture
                raise _Stop
        self._fail(layer, WRONG, detail, capture)

    def _fail(self, layer: LayerJob, outcome: str, detail: str, capture: Capture | None = None) -> None:
        result, names = self._result, sorted(layer.strategies)
        suspects = sorted(names, key=lambda name: (name in result.passed, -STRATEGIES[name].proof))
        if outcome in (HUNG, SKIPPED):
            suspects = [name for name in suspects if name in self._budget.suspects] or suspects
        failure = Failure(outcome, layer.nodes, tuple(names), self._core_of(layer), detail, tuple(suspects))
        result.failures.append(failure)
        new = all(other.strategies != failure.strategies for other in result.captures)
        if capture and new and len(result.captures) < _CAPTURES:
            result.captures[failure] = capture

    def _try_whole(self, expected: Sequence[NDArray[Any]]) -> None:
        """The same core gets the same commands and bytes, so nothing may differ."""
        found = self._new_outputs()
        scratch = self._shadow.buffers[Region.SCRATCH].data
        sums = self._shadow.sums_in(scratch)  # the outputs alone may be flat, as a softmax's are
        nodes = tuple(sorted({node for task in self._program.tasks for node in task.nodes}))
        with closing(Probe(self._device, self._program, self._dispatch)) as probe:
            try:
                self._budget.attempt(f"{self._name} whole", partial(probe.loaded.run, self._inputs, found))
            except (HangError, SkippedJobError) as error:
                self._result.failures.append(Failure(_outcome(error), nodes, core=self._first_core, detail=str(error)))
                return
            probe.read(Region.SCRATCH, scratch)
        pairs = zip([*found, *self._shadow.sums_in(scratch)], [*expected, *sums], strict=True)
        exactly = bool(self._dispatch.cores) or not self._shadow.has_floats
        if not all(runs_agree(*pair, exactly) for pair in pairs):
            detail = "the whole run does not give what its layers gave"
            self._result.failures.append(Failure(WRONG, nodes, core=self._first_core, detail=detail))

    def _new_outputs(self) -> list[NDArray[Any]]:
        return [np.empty(binding.shape, binding.dtype) for binding in self._program.outputs]

    def _result_cubes(self) -> list[Cube]:
        cubes = []
        for place in (place for binding in self._program.outputs for place in binding.features):
            surfaces = ceil_div(place.channels, place.element.lanes)
            start = self._probe.addresses[Region.OUTPUT] + place.offset
            starts = tuple(start + index * place.surface_stride for index in range(surfaces))
            cubes.append(Cube(starts, place.rows, place.columns, place.columns * ATOM_BYTES))
        return cubes

    def _attempt(self, layer: LayerJob, variant: str) -> str:
        return f"{self._name} layer {layer.number}{variant}"

    @property
    def _first_core(self) -> int | None:
        return next(iter(self._dispatch.cores), None)

    def _core_of(self, layer: LayerJob) -> int | None:
        cores = self._dispatch.cores
        return cores[layer.core % len(cores)] if cores else None


def _on(core: int | None) -> Dispatch:
    return Dispatch(() if core is None else (core,), plain=True)


def _core_failure(outcome: str, core: int | None, layer: LayerJob, detail: str) -> Failure:
    return Failure(outcome, core=core, detail=detail, suspects=tuple(sorted(layer.strategies)))


def _outcome(error: Exception) -> str:
    return HUNG if isinstance(error, HangError) else SKIPPED if isinstance(error, SkippedJobError) else REFUSED
