"""Puts each case through the delegate's own check, with the simulator's reference engine for the answer."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.refusals import NodesError
from pydelegate.compiler.target import Target
from pydelegate.driver.base import Dispatch, RefusedJobError
from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError
from pydelegate.npu.abi import RKNPU_CORE_GROUPS
from pydelegate.program import Program
from pydelegate.simulator.engines import EngineChoice
from pydelegate.verify.cases import CASES_BY_STRATEGY, Case
from pydelegate.verify.cases.builder import compile_graph
from pydelegate.verify.hangs import HangBudget
from pydelegate.verify.verdicts import Outcome
from pydelegate.verify.verifier import Verifier, VerifierResult

PASSED, WRONG, HUNG, REFUSED, FAILED, NOT_RUN = "passed", "wrong", "hung", "refused", "failed", "not run"
_RESULTS = {Outcome.WRONG: WRONG, Outcome.HUNG: HUNG, Outcome.DEAD: HUNG, Outcome.REFUSED: REFUSED}


@dataclass(frozen=True)
class Answer:
    name: str
    result: str
    max_error: float | None = None  # in quantisation steps; boards round ties their own way, so 1 passes
    differing: float | None = None  # the share of values that are not the simulator's
    detail: str = ""
    core: int | None = None  # None where the kernel chose it
    strategies: tuple[str, ...] = ()  # those of the layer that failed, or else all that the case used


def cases_for(device: Device, cases: Iterable[Case]) -> list[Case]:
    """Return the cases that the device's chip can run: those whose strategies all have evidence on it."""
    target = Target.of(device.target, chip=device.chip)
    if all(map(target.has_evidence, STRATEGIES.values())):
        return list(cases)
    found = []
    # Another lowering may serve a case whose own strategy is off, but its name would then claim too much.
    own = {case for name, its in CASES_BY_STRATEGY.items() if target.has_evidence(STRATEGIES[name]) for case in its}
    for case in (case for case in cases if case.cores == 1 and case in own):
        with suppress(NodesError):
            compile_graph(case.graph(), device, without=case.without)
            found.append(case)
    return found


def known_answers(
    device: Device, budget: HangBudget, cases: Iterable[Case], cores: Sequence[int | None]
) -> Iterator[tuple[Answer, VerifierResult]]:
    """Yield each case's answer from each core. None leaves the core to the kernel, and cores share a case for several.

    A core that does not finish a plain copy is left out. After any other hang nothing is run, because a core that hangs
    again and again stays dead until the power is cut.
    """
    working = set(cores)
    for index, case in enumerate(cases):
        groups = [group for group in RKNPU_CORE_GROUPS if len(group) <= case.cores and working.issuperset(group)]
        together = max(groups, key=len, default=())
        program = cache(partial(compile_graph, case.graph(), device, without=case.without))
        asked: dict[tuple[int, ...], tuple[Answer, VerifierResult]] = {}
        for core in cores:
            where = together if core in together else () if core is None else (core,)
            if core in working and where not in asked:
                asked[where] = ask(device, budget, Dispatch(where), case.name, program(len(where) or 1))
            answer, result = asked.get(where) or (Answer(case.name, NOT_RUN), VerifierResult())
            if answer.result in (HUNG, REFUSED, FAILED):
                only_the_copy_failed = not index and not answer.strategies
                working = working - {core} if only_the_copy_failed else set()
                if working and answer.result == HUNG:  # that core gets no more jobs, and the others have not suffered
                    budget.verdicts.hangs[-1].count = 0
            yield replace(answer, core=core), result


def ask(
    device: Device, budget: HangBudget, dispatch: Dispatch, name: str, program: Program
) -> tuple[Answer, VerifierResult]:
    """Verify one case, and sum the result up as an answer."""
    verifier = Verifier(device, program, dispatch, budget, EngineChoice("reference"))
    try:
        result = verifier.run(dispatch.cores or (0,), explore=False)  # on rocket, `busy_files` reaches the other cores
    except DeviceError as error:
        outcome = REFUSED if isinstance(error, RefusedJobError) else FAILED
        return Answer(name, outcome, detail=str(error)), VerifierResult()
    if ours := [failure.detail for failure in result.failures if failure.outcome is Outcome.OUR_FAULT]:
        return Answer(name, NOT_RUN, detail=f"a fault of ours, and not of this board: {ours[0]}"), VerifierResult()
    answer = Answer(name, PASSED, strategies=tuple(sorted(result.passed)))
    if result.values:
        answer = replace(answer, max_error=round(result.steps, 3), differing=round(result.differing / result.values, 5))
    if not result.failures:
        return answer, result
    failure = next((each for each in result.failures if each.outcome is Outcome.HUNG), result.failures[0])
    strategies = failure.strategies or (answer.strategies if failure.nodes else ())
    return replace(
        answer, result=_RESULTS.get(failure.outcome, FAILED), detail=failure.detail, strategies=strategies
    ), result
