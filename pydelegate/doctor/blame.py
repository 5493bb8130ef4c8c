"""Decides from the answers which cores, strategies and ways to submit every model on the board must do without."""

from collections.abc import Mapping, Sequence

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.passes.schedule import SEVERAL_CORES
from pydelegate.doctor.answers import NOT_RUN, PASSED
from pydelegate.doctor.cores import ABSENT, CoreResult
from pydelegate.npu.commands import KernelDriver
from pydelegate.verify.cases import CASES_BY_STRATEGY
from pydelegate.verify.verdicts import Failure, Outcome, Subject, Workaround
from pydelegate.verify.verifier import VerifierResult
from pydelegate.verify.workarounds import describe

Results = Mapping[tuple[str, int | None], VerifierResult]  # by case and core


def blame(cores: Sequence[CoreResult], results: Results, target: KernelDriver) -> Workaround:
    workaround = Workaround(cores=_failed_cores(cores))
    sound = {key: result for key, result in results.items() if key[1] not in workaround.cores}
    proven = {name for result in sound.values() for name in result.passed}
    failures = [(case, core, failure) for (case, core), result in sound.items() for failure in result.failures]
    for case, core, failure in failures:
        why = f"in doctor's case {case!r}, {describe(failure)}"
        if failure.subject is Subject.LAYER:
            if workaround.strategies.keys().isdisjoint(failure.strategies):
                workaround.strategies |= dict.fromkeys(_culprits(case, failure, proven), why)
        elif target == KernelDriver.ROCKET:
            continue  # it has only one way to submit a program
        elif sum(result is sound[case, core] for result in sound.values()) > 1:  # several cores shared the run
            workaround.strategies.setdefault(SEVERAL_CORES.name, why)
        elif failure.subject is Subject.WHOLE_RUN:
            workaround.ping_pong = workaround.ping_pong or why
    return workaround


def _failed_cores(cores: Sequence[CoreResult]) -> dict[int, str]:
    """Return the cores that run no job, or that fail a case which another core passes, each with the reason."""
    failed = {}
    for core in cores:
        for index, answer in enumerate(core.answers):
            if core.core is None or core.result == ABSENT or answer.result in (PASSED, NOT_RUN):
                continue
            if core.is_dead:
                failed[core.core] = describe(Failure(Subject.CORE, Outcome.DEAD, core=core.core))
            elif not core.runs_jobs or any(other.answers[index].result == PASSED for other in cores):
                why = f"doctor's case {answer.name!r} did not pass on core {core.core}: {answer.result}"
                failed.setdefault(core.core, why)
    return failed


def _culprits(case: str, failure: Failure, proven: set[str]) -> list[str]:
    """Return the failed case's own strategies, but for any that has passed elsewhere and only the CPU could replace."""
    suspects = [STRATEGIES[name] for name in failure.suspects]
    owners = [strategy for strategy in suspects if any(each.name == case for each in CASES_BY_STRATEGY[strategy.name])]
    return [strategy.name for strategy in owners if strategy.otherwise or strategy.name not in proven]
