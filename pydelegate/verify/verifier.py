"""Verifies one program on a board, in three steps. Only a program that has passed its rehearsal gets that far.

1. Each core that the program will meet runs a job that only copies the *token*, the 16 bytes by which every job shows
   that it has finished. That tells a dead core from a bad layer.
2. Each layer runs as a job of its own, on the board and in the shadow memory, from the same bytes. The results must
   agree within one quantisation step.
3. The whole program runs as an invoke submits it, and must give what its layers gave. So must each other core.

On rocket the kernel chooses the core. A lone file reaches cores 0 and 1 by running a job twice. Where cores share a
run, steps 1 and 3 reach them all through `busy_files`, and step 2 has every core's layers in one file.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import numpy as np

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.evidence import evidence_on
from pydelegate.driver.base import Dispatch, RefusedJobError
from pydelegate.driver.device import Device
from pydelegate.driver.probe import Probe
from pydelegate.errors import StreamError
from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.npu.access import cubes_written
from pydelegate.npu.chip import Chip
from pydelegate.npu.commands import KernelDriver
from pydelegate.program import Program, Region
from pydelegate.simulator.engines import EngineChoice
from pydelegate.streams.capture import Capture
from pydelegate.verify.busy_files import run_together
from pydelegate.verify.hangs import HangBudget, HangError, SkippedJobError
from pydelegate.verify.layers import LayerJob, in_layers
from pydelegate.verify.rehearsal import rehearse
from pydelegate.verify.report import layer_capture
from pydelegate.verify.shadow import ENOUGH_VARIETY, WRITTEN, LayerDifference, ShadowMemory, ShadowRun
from pydelegate.verify.values import Tensors, blank_outputs, outputs_of, runs_agree, seeded_inputs
from pydelegate.verify.verdicts import Failure, Outcome, Subject, program_digest

OPTIONAL_CORE = RKNPU_CORES - 1  # a chip that lacks it refuses its jobs
# A whole run takes so long that chance kills often fall in it, and each of its tasks has finished on this board before.
_WHOLE_RUN_TRIES = 10
_MOST_CAPTURES = 3  # for one program; each has other strategies than those before it

_DISAGREES = "the whole run does not give what its layers gave"


@dataclass
class VerifierResult:
    failures: list[Failure] = field(default_factory=list)
    captures: dict[Failure, Capture] = field(default_factory=dict)
    passed: set[str] = field(default_factory=set)  # the strategies of the layers that passed
    steps: float = 0.0  # the largest error of any layer
    differing: int = 0  # the values that are not the simulator's
    values: int = 0
    variety: float = 0.0  # of the last layer's results
    outputs: Tensors = field(default_factory=list)  # what the layers made of the seeded inputs, if all passed
    has_floats: bool = False  # in any layer


def cores_met(kernel: KernelDriver, dispatch: Dispatch, chip: Chip) -> tuple[int, ...]:
    """Return the cores that a program will meet, in the order in which the check's jobs reach them.

    rocket alternates a lone file between two cores, whichever one a job asks for, but leaves it on the first once there
    is a file for each. A busy rknpu chooses among them all.
    """
    if kernel == KernelDriver.ROCKET:
        return (0,) if dispatch.cores else (0, 1)
    return dispatch.cores or tuple(range(chip.cores))


class _Stop(Exception):
    """Nothing more can be learnt from this program."""


class Verifier:
    """Verifies one program, once. It goes on past a wrong layer, so that one more compile can avoid them all."""

    def __init__(self, device: Device, program: Program, dispatch: Dispatch, budget: HangBudget, engine: EngineChoice):
        self._device, self._program, self._dispatch = device, program.without_head, dispatch
        self._budget, self._engine, self._result = budget, engine, VerifierResult()
        self._name = program_digest(program, dispatch)
        self._layered, self._layers = in_layers(self._program)
        self._inputs = seeded_inputs(program)
        self._uses_files = bool(dispatch.cores) and not device.target.shares_buffers

    def run(self, cores: Sequence[int], explore: bool = True) -> VerifierResult:
        """Take the three steps on these cores. With `explore`, it risks a second hang to learn the cause of a first.

        Raises OutOfHangsError, and DeviceError for what is no fault of the program's, such as a lack of memory.
        """
        self._cores, self._explores = list(cores), explore
        if faults := rehearse(self._program, self._dispatch, self._engine.threads):
            for layer, detail in faults:
                if layer:
                    self._blame_layer(layer, Outcome.OUR_FAULT, detail)
                else:
                    self._blame_whole_run(Outcome.OUR_FAULT, detail)
            return self._result
        with suppress(_Stop), closing(Probe(self._device, self._layered, self._dispatch)) as self._probe:
            if self._uses_files:
                self._verify_cores_through_files()
            else:
                self._verify_cores()
            self._probe.write_inputs(self._inputs)
            with closing(ShadowMemory(self._probe, self._layered, self._engine)) as self._shadow:
                for layer in self._layers:
                    self._verify_layer(layer)
            if not self._result.failures:
                self._result.outputs, self._result.has_floats = blank_outputs(self._program), self._shadow.has_floats
                self._probe.read_outputs(self._result.outputs)
                self._sums = self._shadow.sums_in(self._shadow.buffers[Region.SCRATCH].data)
                self._probe.close()  # the NPU may have no room for two
                if self._uses_files:
                    self._verify_whole_runs_through_files()
                with closing(Probe(self._device, self._program, self._dispatch)) as self._probe:
                    self._verify_whole_runs()
        return self._result

    def _verify_cores(self) -> None:
        """Have each core copy the token. Stop at the first dead one, since its workaround may avoid the others too."""
        for core in self._cores.copy():
            try:
                self._budget.attempt(f"core {core}", partial(self._probe.run_jobs, self._layered.jobs, _on(core)))
            except (HangError, SkippedJobError) as error:
                self._blame_core(Outcome.DEAD, core, str(error))
            except RefusedJobError as error:
                if core != OPTIONAL_CORE:
                    raise  # another program's hang has reset the cores
                if self._dispatch.cores:
                    self._blame_core(Outcome.REFUSED, core, str(error))
                self._cores.remove(core)  # the chip lacks it, and nobody has asked for it

    def _verify_cores_through_files(self) -> None:
        """Have a file for each core copy the token at once. Even two files that share a run move over all three."""
        try:
            with run_together(self._device.files(), self._layered, partial(self._budget.attempt, "cores")) as copies:
                for core, copy in enumerate(copies):
                    if isinstance(copy, str):
                        self._blame_core(Outcome.DEAD, core, copy)
        except SkippedJobError as error:
            self._blame_core(Outcome.DEAD, None, str(error))

    def _blame_core(
        self,
        outcome: Outcome,
        core: int | None,
        detail: str,
        layer: LayerJob | None = None,
        capture: Capture | None = None,
    ) -> NoReturn:
        strategies = tuple(sorted(layer.strategies)) if layer else ()
        self._result.failures.append(failure := Failure(Subject.CORE, outcome, (), strategies, core, detail))
        if capture:
            self._result.captures[failure] = capture
        raise _Stop

    def _verify_layer(self, layer: LayerJob) -> None:
        """Compare the layer on what the earlier ones left. If its results are too flat to show much, also on noise."""
        shadow = self._shadow
        try:
            run = shadow.run(layer)
        except StreamError as error:  # the rehearsal ran it only as a part of the whole
            self._blame_layer(layer, Outcome.OUR_FAULT, str(error))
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
        """Run the layer on the board too, and return whether it passed. Afterwards both hold the same bytes."""
        shadow, result = self._shadow, self._result
        if not self._submit(layer, run, self._core_of(layer), variant):
            shadow.upload()
            return False
        difference, passed = LayerDifference(values=run.values), True
        if not shadow.download(run):
            overwrites = shadow.board_overwrote_needed_bytes(run, self._layers[layer.number + 1 :])
            difference = shadow.judge(run)
            if not (passed := difference.steps <= 1 and not overwrites):
                self._blame_wrong_values(layer, run, difference)
            shadow.adopt()
        result.steps = max(result.steps, difference.steps)
        result.differing += difference.differing
        result.values += difference.values
        if passed:
            result.passed |= layer.strategies
        return passed

    def _submit(self, layer: LayerJob, run: ShadowRun, core: int, variant: str) -> bool:
        """Run the layer on the board, and return False if the hang budget skipped it. A hang stops the verifier."""
        try:
            self._attempt(layer, core, variant)
        except SkippedJobError as error:
            self._blame_layer(layer, Outcome.SKIPPED, str(error))
            return False
        except HangError as error:
            # A layer that several cores share is one job for each, all with the same nodes.
            shares = (each for each in self._layers[: layer.number] if each.nodes == layer.nodes)
            if core != self._cores[0] and any(self._core_of(each) == self._cores[0] for each in shares):
                self._budget.blame_the_core()  # since the first core has finished its share of the same layer
                self._blame_core(Outcome.HUNG, core, str(error), layer)
            self._shadow.restore(run.before)
            capture = layer_capture(self._shadow, layer, self._device, str(error))
            if self._explores:
                self._narrow_down(layer)
            self._blame_layer(layer, Outcome.HUNG, str(error), capture)
            raise _Stop from None
        return True

    def _attempt(self, layer: LayerJob, core: int, variant: str) -> None:
        name = f"{self._name} layer {layer.number}{variant}"
        self._budget.attempt(name, partial(self._probe.run_jobs, [layer.job], _on(core)), layer)

    def _narrow_down(self, hung: LayerJob) -> None:
        """Run later layers that share suspects with the hung one, since each that finishes clears some of them.

        Otherwise a hang in the first layer would be held against all that it shares with the others. Those that share
        the fewest go first, on whatever bytes there are, and the board's last hang is never risked.
        """
        budget, waiting = self._budget, self._layers[hung.number + 1 :]
        while budget.left > 1:
            suspects = budget.suspects
            waiting = [layer for layer in waiting if layer.features & suspects and not budget.matches_a_hang(layer)]
            if not waiting:
                break
            waiting.remove(layer := min(waiting, key=lambda layer: len(layer.features & suspects)))
            with suppress(HangError, StreamError):
                self._shadow.describe(layer)
                self._attempt(layer, self._cores[0], " after a hang")
        budget.save()

    def _blame_wrong_values(self, layer: LayerJob, run: ShadowRun, difference: LayerDifference) -> None:
        """Blame the core if another one computes the layer rightly, and else the layer."""
        shadow, core = self._shadow, self._core_of(layer)
        detail = str(difference) if difference.steps > 1 else "it writes over values that are not its own"
        shadow.restore(run.before)
        capture = layer_capture(shadow, layer, self._device, detail, run.tasks[difference.task])
        if difference.steps > 1 and (others := [other for other in self._cores if other != core]):
            shadow.upload()
            run = shadow.run(layer)
            ran = self._submit(layer, run, others[0], " on another core")
            if ran and (shadow.download(run) or shadow.judge(run).steps <= 1):
                self._blame_core(Outcome.WRONG, self._known(core), detail, layer, capture)
        self._blame_layer(layer, Outcome.WRONG, detail, capture)

    def _blame_layer(self, layer: LayerJob, outcome: Outcome, detail: str, capture: Capture | None = None) -> None:
        """Record a failure. The likeliest suspects have passed in no other layer, and have the weakest evidence."""
        result, names = self._result, tuple(sorted(layer.strategies))
        proofs = {name: found.proof for name in names if (found := evidence_on(layer.chip, STRATEGIES[name]))}
        suspects = sorted(names, key=lambda name: (name in result.passed, -proofs[name]))
        if outcome in (Outcome.HUNG, Outcome.SKIPPED):
            suspects = [name for name in suspects if name in self._budget.suspects] or suspects
        core = self._known(self._core_of(layer))
        failure = Failure(Subject.LAYER, outcome, layer.nodes, names, core, detail, tuple(suspects))
        result.failures.append(failure)
        new = all(other.strategies != failure.strategies for other in result.captures)
        if capture and new and len(result.captures) < _MOST_CAPTURES:
            result.captures[failure] = capture

    def _verify_whole_runs(self) -> None:
        """Run the program as an invoke will. Where the kernel chooses the core, then run it on each other core too."""
        for core in (None, *([] if self._dispatch.cores else self._cores[1:])):
            try:
                if self._agrees_with_the_layers(self._probe, self._run_whole(core)):
                    continue
                outcome, detail = Outcome.WRONG, _DISAGREES
            except (HangError, SkippedJobError) as error:
                outcome, detail = Outcome.HUNG, str(error)
            if core is not None:
                self._blame_core(outcome, self._known(core), detail)
            self._blame_whole_run(outcome, detail)
            return

    def _verify_whole_runs_through_files(self) -> None:
        """Run every core's share on every core, since an invoke's files may meet any of them."""
        attempt = partial(self._budget.attempt, f"{self._name} whole on each core", tries=_WHOLE_RUN_TRIES)
        try:
            with run_together(self._device.files(), self._program, attempt) as runs:
                for run in runs:
                    if isinstance(run, str):
                        self._blame_core(Outcome.HUNG, None, run)
                    if not self._agrees_with_the_layers(run, outputs_of(run, self._program)):
                        self._blame_core(Outcome.WRONG, None, _DISAGREES)
        except SkippedJobError as error:
            self._blame_core(Outcome.HUNG, None, str(error))

    def _agrees_with_the_layers(self, probe: Probe, outputs: Tensors) -> bool:
        """Compare a whole run's outputs, and its convolutions' results too, since a softmax's outputs may be flat."""
        scratch = self._shadow.buffers[Region.SCRATCH].data
        probe.read(Region.SCRATCH, scratch)
        names_cores = bool(self._dispatch.cores) and not self._uses_files
        exactly = names_cores or not self._result.has_floats
        return runs_agree([*outputs, *self._shadow.sums_in(scratch)], [*self._result.outputs, *self._sums], exactly)

    def _run_whole(self, core: int | None) -> Tensors:
        """Return the outputs of a run on this core, or with None, of one that is just like an invoke."""
        probe, outputs = self._probe, blank_outputs(self._program)
        attempt = partial(self._budget.attempt, f"{self._name} whole", tries=_WHOLE_RUN_TRIES)
        if core is None:
            attempt(partial(probe.loaded.run, self._inputs, outputs))
            return outputs
        for region in WRITTEN:  # or the last run's results would pass for this one's
            probe.write(region, np.zeros(self._program.sizes[region], np.uint8))
        attempt(partial(probe.run_jobs, self._program.jobs, replace(self._dispatch, cores=(core,))))
        probe.read_outputs(outputs)
        return outputs

    def _blame_whole_run(self, outcome: Outcome, detail: str) -> None:
        self._result.failures.append(Failure(Subject.WHOLE_RUN, outcome, self._program.nodes, detail=detail))

    def _core_of(self, layer: LayerJob) -> int:
        return self._cores[layer.core % len(self._cores)]

    def _known(self, core: int) -> int | None:
        """Return the core to put in a report, or None on rocket, where only a file's first jobs have known cores."""
        return None if self._program.target == KernelDriver.ROCKET else core


def _on(core: int) -> Dispatch:
    return Dispatch((core,), plain=True)
