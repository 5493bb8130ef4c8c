"""Chooses the cores to test, and sums up their answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydelegate.doctor.answers import FAILED, HUNG, NOT_RUN, PASSED, REFUSED, WRONG, Answer
from pydelegate.driver.device import Device
from pydelegate.npu.commands import KernelDriver
from pydelegate.verify.verifier import OPTIONAL_CORE

ABSENT = "absent"
_BEST_FIRST = (NOT_RUN, PASSED, WRONG, FAILED, REFUSED, HUNG)


@dataclass(frozen=True)
class CoreResult:
    core: int | None  # None where the kernel chose it
    result: str  # its worst answer's, or ABSENT
    answers: list[Answer]

    @property
    def runs_jobs(self) -> bool:
        return any(answer.strategies for answer in self.answers)  # so it got as far as a layer

    @property
    def is_dead(self) -> bool:
        return self.result == HUNG and not self.runs_jobs


def cores_to_test(device: Device, chosen: tuple[int, ...]) -> Sequence[int | None]:
    """Return the cores to ask for by name. rocket takes no names, so there None stands for the kernel's choice."""
    return (chosen or range(device.chip.cores)) if device.target == KernelDriver.RKNPU else (None,)


def judge_cores(answers: Sequence[Answer]) -> list[CoreResult]:
    """Sum up each core's answers. The last core is absent if the kernel refuses its jobs, and takes the others'."""
    results: list[CoreResult] = []
    for core in dict.fromkeys(answer.core for answer in answers):
        own = [answer for answer in answers if answer.core == core]
        absent = core == OPTIONAL_CORE and own[0].result == REFUSED and any(other.runs_jobs for other in results)
        results.append(CoreResult(core, ABSENT if absent else _worst(own).result, own))
    return results


def worst_answers(cores: Sequence[CoreResult]) -> list[Answer]:
    """Return each case's worst answer. A core that runs no job says nothing about a case, unless no core does."""
    working = [core for core in cores if core.runs_jobs] or cores
    return [_worst(case) for case in zip(*(core.answers for core in working), strict=True)]


def _worst(answers: Sequence[Answer]) -> Answer:
    return max(answers, key=lambda answer: (_BEST_FIRST.index(answer.result), answer.max_error or 0))
