"""Forgets a board's verdicts, runs the cases and the measurements, and keeps what they show as the new verdicts."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pydelegate.doctor.answers import NOT_RUN, PASSED, cases_for, known_answers
from pydelegate.doctor.blame import blame
from pydelegate.doctor.busy_files import answers_from_busy_files
from pydelegate.doctor.cores import CoreResult, cores_to_test, judge_cores, worst_answers
from pydelegate.doctor.syncs import measure_syncs
from pydelegate.driver.base import check_cores
from pydelegate.driver.clocks import NpuStatus, read_status, stopwatch
from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError
from pydelegate.measure.board import measure_board
from pydelegate.measure.npu import UnsoundTimesError
from pydelegate.measure.store import TimesStore
from pydelegate.npu.abi import RKNPU_CORE_GROUPS
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.measurements import Measurement
from pydelegate.options import Options
from pydelegate.verify import workarounds
from pydelegate.verify.cases import CASES
from pydelegate.verify.hangs import HangBudget
from pydelegate.verify.report import DOCTORS_REPORT, FaultReport
from pydelegate.verify.verdicts import VerdictStore, identity_of


@dataclass
class Examination:
    status: NpuStatus = field(default_factory=NpuStatus)  # from before the tests
    cores: list[CoreResult] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    turned_off: dict[str, str] = field(default_factory=dict)
    cleared_hangs: int = 0
    report: Path | None = None
    unkept: str = ""  # why the verdicts could not be kept
    unmeasured: str = ""  # why the measurements did not finish
    unsound: str = ""  # why they were not kept


def examine(files: Sequence[Device], options: Options) -> Examination:
    """Test the NPU through one open file, or on rocket through one for each core."""
    device = files[0]
    check_cores(options.cores, device.target, device.chip)
    with ExitStack() as held:
        cache = Path(held.enter_context(tempfile.TemporaryDirectory())) if device.in_process else options.cache
        store = VerdictStore(cache, identity_of(device))
        held.enter_context(store.locked())
        found = Examination(read_status(device), cleared_hangs=store.read().hang_count)
        store.clear()
        budget = HangBudget(store, store.read())
        _run_cases(files, options, budget, FaultReport(store, DOCTORS_REPORT), found)
        _run_measurements(device, options, budget, TimesStore(store, found.status), found)
        budget.journal.tidy()
        found.unkept = store.problem
    return found


def _run_cases(
    files: Sequence[Device], options: Options, budget: HangBudget, report: FaultReport, found: Examination
) -> None:
    device, *others = files
    cases = cases_for(device, CASES.values())
    if others:
        asked = list(answers_from_busy_files(files, budget, cases))
    else:
        asked = list(known_answers(device, budget, cases, cores_to_test(device, options.cores)))
    found.cores = judge_cores([answer for answer, _ in asked])
    workaround = blame(found.cores, {(answer.name, answer.core): result for answer, result in asked}, device.target)
    results = {id(result): result for _, result in asked}.values()  # cores may have shared one
    failures = [(failure, result.captures.get(failure)) for result in results for failure in result.failures]
    if failures and failures[-1][0].core in workaround.cores and budget.verdicts.hangs:
        budget.blame_the_core()
    budget.verdicts.everywhere = workaround
    budget.save()
    if device.in_process:
        return
    found.turned_off = workarounds.turned_off(workaround)
    if workaround.cores or any(failure.nodes or failure.core is None for failure, _ in failures):
        firsts = {failure.strategies: failure for failure, capture in reversed(failures) if capture}
        kept = [report.with_capture(f, capture if firsts.get(f.strategies) is f else None) for f, capture in failures]
        report.write(msgspec.structs.replace(workaround, failures=kept), budget.verdicts)
        found.report = report.folder


def _run_measurements(
    device: Device, options: Options, budget: HangBudget, store: TimesStore, found: Examination
) -> None:
    """Time the board, but never after a hang, unless that has only ruled out another core."""
    if (watch := stopwatch(device)) is None:
        return
    cores = workarounds.usable_cores(device.target, options.cores, budget.verdicts.everywhere.cores, device.chip)
    if cores is None or budget.verdicts.hang_count or any(a.result == NOT_RUN for a in worst_answers(found.cores)):
        return
    passed = {core.core for core in found.cores if core.result == PASSED and device.target == KernelDriver.RKNPU}
    groups = RKNPU_CORE_GROUPS if device.chip.runs_jobs_at_once else ()
    together = max((group for group in groups if passed.issuperset(group)), key=len, default=())
    try:
        found.measurements = measure_board(device, watch, found.status, budget, cores, together)
        store.write(device, found.measurements)
        store.forget_other_clocks()
        if not device.simulated:  # a virtual board's would be this machine's
            found.measurements += measure_syncs(device.driver)
    except UnsoundTimesError as error:
        found.unsound = str(error)
    except DeviceError as error:
        found.unmeasured = str(error)
