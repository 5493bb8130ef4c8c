"""Tests each core on rocket, through a file for each. `verify/busy_files.py` says why that reaches them all."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from pydelegate.doctor.answers import FAILED, HUNG, NOT_RUN, PASSED, WRONG, Answer, ask
from pydelegate.driver.base import Dispatch
from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError
from pydelegate.program import Program
from pydelegate.verify.busy_files import run_together
from pydelegate.verify.cases import Case
from pydelegate.verify.cases.builder import compile_graph
from pydelegate.verify.hangs import HangBudget
from pydelegate.verify.layers import in_layers
from pydelegate.verify.values import Tensors, outputs_of, runs_agree
from pydelegate.verify.verifier import VerifierResult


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
    with run_together(files, program, partial(budget.attempt, f"together {name}")) as results:
        return [each if isinstance(each, str) else outputs_of(each, program) for each in results]
