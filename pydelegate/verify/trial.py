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
from pydelegate.verify.layers import LayerJob, in_layers
from pydelegate.verify.mirror import ENOUGH_VARIETY, Difference, Mirror, MirrorRun
from pydelegate.verify.ration import FearedError, HangError, Ration
from pydelegate.verify.report import layer_capture
from pydelegate.verify.values import runs_agree
from pydelegate.verify.verdicts import (
    FEARED,
    HUNG,
    MAX_HANGS,
    REFUSED,
    UNMODELLED,
    WRONG,
    Failure,
    program_digest,
)

OPTIONAL_CORE = RKNPU_CORES - 1  # a chip that lacks it refuses its jobs
_SEED = 1
_CAPTURES = 3  # for one trial; each has other strategies than those before it


@dataclass
class TrialResult:
    failures: list[Failure] = field(default_factory=list)
    captures: dict[Failure, Capture] = field(default_factory=dict)
    proven: set[str] = field(default_factory=set)  # the strategies of the layers that passed
    steps: float = 0.0  # the largest error of any layer
    differing: int = 0
    values: int = 0
    variety: float = 0.0  # of the last layer's results


class _Stop(Exception):
    """Nothing more can be learnt from this program."""


class Trial:
    """It goes on past a wrong layer, so that one compile can avoid them all."""

    def __init__(self, device: Device, program: Program, dispatch: Dispatch, ration: Ration, engine: EngineChoice):
        self._device, self._program, self._dispatch = device, program, dispatch
        self._ration, self._engine, self._result = ration, engine, TrialResult()
        self._name = program_digest(program, dispatch)
        self._stepped, self._layers = in_layers(program)
        random = np.random.default_rng(_SEED)
        self._inputs = [random_values(random, binding.shape, binding.dtype) for binding in program.inputs]

    def run(self, explore: bool = True) -> TrialResult:
        """Raises OutOfHangsError, and DeviceError for what is no fault of the program's, such as a lack of memory.

        `explore` risks a second hang to learn the cause of a first.
        """
        self._explores = explore
        with suppress(_Stop), closing(Probe(self._device, self._stepped, self._dispatch)) as self._probe:
            self._exchange()
            for core in self._dispatch.cores[1:]:
                self._try_core(core, partial(self._probe.run_job, self._stepped.jobs[0], _on(core)))
            with closing(Mirror(self._probe, self._stepped, self._engine)) as self._mirror:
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
            self._ration.attempt(f"core {core}", job)
        except (HangError, FearedError, RefusedJobError) as error:
            if isinstance(error, RefusedJobError) and core != OPTIONAL_CORE:
                raise  # another program's hang has reset the cores
            self._result.failures.append(Failure(_outcome(error), core=core, detail=str(error), suspects=(COPY.name,)))
            raise _Stop from None

    def _try_layer(self, layer: LayerJob) -> None:
        mirror = self._mirror
        try:
            run = mirror.run(layer)
        except StreamError as error:  # a known hazard, which the compiler should have avoided
            self._fail(layer, UNMODELLED, str(error))
            return
        natural = self._result.variety = mirror.variety(run.tasks)
        if self._compare(layer, run, "") and natural < ENOUGH_VARIETY and (inputs := mirror.inputs(run.tasks)):
            kept = mirror.snapshot([*inputs, *(cube for task in run.tasks for cube in cubes_written(task))])
            if mirror.find_noise(layer, natural):
                mirror.upload()
                self._compare(layer, mirror.run(layer), " on noise")
            mirror.restore(kept)
            mirror.upload()
        mirror.finish(layer)

    def _compare(self, layer: LayerJob, run: MirrorRun, variant: str) -> bool:
        """Run the layer on the board too. Afterwards both hold the same bytes."""
        mirror, result = self._mirror, self._result
        if not self._submit(layer, run, self._core_of(layer), variant):
            mirror.upload()
            return False
        difference, stray = (
            Difference(values=sum(task.output.atoms * output_element(task).lanes for task in run.tasks)),
            False,
        )
        if not mirror.download(run):
            if strays := mirror.strays(run):
                stray = mirror.are_needed(strays, self._layers[layer.number + 1 :], self._result_cubes())
            difference = mirror.judge(run)
            if difference.steps > 1 or stray:
                self._fail_wrong(layer, run, difference)
            mirror.adopt()
        result.steps = max(result.steps, difference.steps)
        result.differing, result.values = result.differing + difference.differing, result.values + difference.values
        if passed := difference.steps <= 1 and not stray:
            result.proven |= layer.strategies
        return passed

    def _submit(self, layer: LayerJob, run: MirrorRun, core: int | None, variant: str) -> bool:
        try:
            self._ration.attempt(
                self._attempt(layer, variant), partial(self._probe.run_job, layer.job, _on(core)), layer
            )
        except FearedError as error:
            self._fail(layer, FEARED, str(error))
            return False
        except HangError as error:
            shares = (each for each in self._layers[: layer.number] if each.nodes == layer.nodes)
            if core != self._first_core and any(self._core_of(each) == self._first_core for each in shares):
                hang = self._ration.verdicts.hangs[-1]  # the first core has run its share, so this one is to blame
                hang.traits = hang.suspects = frozenset()
                self._result.failures.append(_core_failure(HUNG, core, layer, str(error)))
                raise _Stop from None
            self._mirror.restore(run.before)
            capture = layer_capture(self._mirror, layer, self._device, str(error))
            if self._explores:
                self._narrow_down(layer)
            self._fail(layer, HUNG, str(error), capture)
            raise _Stop from None
        return True

    def _narrow_down(self, hung: LayerJob) -> None:
        """Each later layer that finishes clears some suspects. The least suspect go first, on whatever bytes there are.

        Otherwise a hang in the first layer would be held against all that it shares with the others.
        """
        ration, waiting = self._ration, self._layers[hung.number + 1 :]
        while ration.verdicts.hang_count + ration.journal.unanswered.total() < MAX_HANGS - 1:
            suspects = ration.suspects
            if not (waiting := [layer for layer in waiting if layer.traits & suspects and not ration.fears(layer)]):
                break
            waiting.remove(layer := min(waiting, key=lambda layer: len(layer.traits & suspects)))
            with suppress(HangError, StreamError):
                self._mirror.describe(layer)
                job = partial(self._probe.run_job, layer.job, _on(self._first_core))
                ration.attempt(self._attempt(layer, " after a hang"), job, layer)
        ration.save()

    def _fail_wrong(self, layer: LayerJob, run: MirrorRun, difference: Difference) -> None:
        mirror, core = self._mirror, self._core_of(layer)
        detail = "it writes over values that are not its own"
        if difference.steps > 1:
            detail = (
                f"{difference.differing} of {difference.values} values differ, by up to {difference.steps:.3g} steps"
            )
        mirror.restore(run.before)
        capture = layer_capture(mirror, layer, self._device, detail, run.tasks[difference.task])
        if difference.steps > 1 and (others := [other for other in self._dispatch.cores if other != core]):
            mirror.upload()
            run = mirror.run(layer)
            if self._submit(layer, run, others[0], " on another core") and (
                mirror.download(run) or mirror.judge(run).steps <= 1
            ):
                self._result.failures.append(failure := _core_failure(WRONG, core, layer, detail))
                self._result.captures[failure] = capture
                raise _Stop
        self._fail(layer, WRONG, detail, capture)

    def _fail(self, layer: LayerJob, outcome: str, detail: str, capture: Capture | None = None) -> None:
        result, names = self._result, sorted(layer.strategies)
        suspects = sorted(names, key=lambda name: (name in result.proven, -STRATEGIES[name].proof))
        if outcome in (HUNG, FEARED):
            suspects = [name for name in suspects if name in self._ration.suspects] or suspects
        failure = Failure(outcome, layer.nodes, tuple(names), self._core_of(layer), detail, tuple(suspects))
        result.failures.append(failure)
        new = all(other.strategies != failure.strategies for other in result.captures)
        if capture and new and len(result.captures) < _CAPTURES:
            result.captures[failure] = capture

    def _try_whole(self, expected: Sequence[NDArray[Any]]) -> None:
        """The same core gets the same commands and bytes, so nothing may differ."""
        found = self._new_outputs()
        scratch = self._mirror.buffers[Region.SCRATCH].data
        sums = self._mirror.sums_in(scratch)  # the outputs alone may be flat, as a softmax's are
        nodes = tuple(sorted({node for task in self._program.tasks for node in task.nodes}))
        with closing(Probe(self._device, self._program, self._dispatch)) as probe:
            try:
                self._ration.attempt(f"{self._name} whole", partial(probe.loaded.run, self._inputs, found))
            except (HangError, FearedError) as error:
                self._result.failures.append(Failure(_outcome(error), nodes, core=self._first_core, detail=str(error)))
                return
            probe.read(Region.SCRATCH, scratch)
        pairs = zip([*found, *self._mirror.sums_in(scratch)], [*expected, *sums], strict=True)
        exactly = bool(self._dispatch.cores) or not self._mirror.has_floats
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
    return HUNG if isinstance(error, HangError) else FEARED if isinstance(error, FearedError) else REFUSED
