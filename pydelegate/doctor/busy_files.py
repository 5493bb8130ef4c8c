"""Tests each core on rocket, where no job can name its core.

The kernel gives a file's next job to the first of the least loaded cores. So when three files each submit a job before
any of them waits, the first gets core 0, the second core 1 and the third core 2. In between, the first file stays on
core 0. Another program that has the NPU open shifts those numbers.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from pydelegate.doctor.answers import FAILED, HUNG, NOT_RUN, PASSED, WRONG, Answer, ask
from pydelegate.driver.base import Dispatch
from pydelegate.driver.device import Device
from pydelegate.driver.probe import Probe
from pydelegate.driver.system import System
from pydelegate.errors import DeviceError
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from pydelegate.program import Program
from pydelegate.verify.cases import Case
from pydelegate.verify.cases.builder import compile_graph
from pydelegate.verify.hangs import HangBudget, HangError, is_hang
from pydelegate.verify.layers import in_layers
from pydelegate.verify.values import Tensors, blank_outputs, runs_agree, seeded_inputs
from pydelegate.verify.verifier import VerifierResult


def count_cores(system: System) -> int:
    """Count the cores that rocket has taken, or assume three where sysfs does not say."""
    with suppress(OSError):
        if count := sum(name.endswith(".npu") for name in system.entries(abi.DRIVER_FOLDERS[KernelDriver.ROCKET])):
            return count
    return abi.RKNPU_CORES


def answers_from_busy_files(
    files: Sequence[Device], budget: HangBudget, cases: Iterable[Case]
) -> Iterator[tuple[Answer, VerifierResult]]:
    """Yield each case's answer from each core. It stops at a hang, since no job can be kept off that core."""
    stopped = False
    for index, case in enumerate(cases):
        answers, result = [Answer(case.name, NOT_RUN)] * len(files), VerifierResult()
        if not stopped:
            program = compile_graph(case.graph(), files[0], without=case.without)
            try:
                answers, result = _ask_all(files, budget, case.name, program, is_first=not index)
            except DeviceError as error:
                answers = [Answer(case.name, FAILED, detail=str(error))] * len(files)
            stopped = any(answer.result in (HUNG, FAILED) for answer in answers)
        yield from ((replace(answer, core=core), result) for core, answer in enumerate(answers))


def _ask_all(
    files: Sequence[Device], budget: HangBudget, name: str, program: Program, is_first: bool
) -> tuple[list[Answer], VerifierResult]:
    """Verify a case through the first file, and then require the same outputs from all the files at once."""
    if is_first:
        copies = _run_together(files, budget, "cores", in_layers(program)[0])
        if any(isinstance(each, str) for each in copies):
            dead = [Answer(name, HUNG, detail=each) if isinstance(each, str) else None for each in copies]
            return [answer or Answer(name, NOT_RUN) for answer in dead], VerifierResult()
    answer, result = ask(files[0], budget, Dispatch(), name, program)
    answers = [answer] * len(files)
    if answer.result == PASSED:
        for core, outputs in enumerate(_run_together(files, budget, name, program.without_head)):
            if isinstance(outputs, str):
                answers[core] = replace(answer, result=HUNG, detail=outputs)
            elif not runs_agree(outputs, result.outputs, exactly=not result.has_floats):
                detail = f"core {core} does not give what the layers gave"
                answers[core] = Answer(name, WRONG, detail=detail, strategies=answer.strategies)
    return answers, result


def _run_together(files: Sequence[Device], budget: HangBudget, name: str, program: Program) -> list[Tensors | str]:
    """Run the program through every file at once. Return each file's outputs, or else the message of its hang."""
    results: list[Tensors | str] = []

    def run() -> None:
        hang = None
        for submission in submissions:  # with nothing in between, so that each finds the earlier ones still busy
            submission.submit()
        for probe in probes:
            try:
                probe.wait(program.jobs)
                probe.read_outputs(outputs := blank_outputs(program))
                results.append(outputs)
            except DeviceError as error:
                if not is_hang(error):
                    raise
                results.append(str(hang := error))
        if hang:
            raise hang

    with ExitStack() as held, suppress(HangError):
        probes = [held.enter_context(closing(Probe(file, program, Dispatch()))) for file in files]
        for probe in probes:
            probe.write_inputs(seeded_inputs(program))
        submissions = [held.enter_context(closing(probe.prepare(program.jobs, Dispatch()))) for probe in probes]
        budget.attempt(f"together {name}", run)
    return results
