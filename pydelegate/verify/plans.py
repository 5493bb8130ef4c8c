"""The check's entry point: compiles a graph, verifies its programs, and compiles again around whatever fails.

The verdicts on disk make a later start cheap: it applies the stored workaround, and finds that each program has passed.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace

from pydelegate.compiler.plan import Plan
from pydelegate.compiler.refusals import Refusal, Rule
from pydelegate.driver.base import Dispatch, UnservedJobError
from pydelegate.driver.device import Device
from pydelegate.errors import DeviceError
from pydelegate.npu.commands import KernelDriver
from pydelegate.options import Options
from pydelegate.program import Program
from pydelegate.simulator.engines import EngineChoice
from pydelegate.verify import workarounds
from pydelegate.verify.hangs import SPENT, Guard, HangBudget, OutOfHangsError
from pydelegate.verify.report import DOCTORS_REPORT, WEIGHTS_WARNING, FaultReport
from pydelegate.verify.verdicts import (
    MAX_HANGS,
    BoardIdentity,
    Failure,
    Hang,
    Outcome,
    Subject,
    VerdictStore,
    Workaround,
    digest,
    program_digest,
)
from pydelegate.verify.verifier import Verifier, cores_met

PASSES_THE_CHECK = Rule(
    "The node passes the check on this board.", "Please send us the report that the notice on stderr names."
)
# Each costs a compile and a check. A layer has at most a handful of strategies that another can replace.
MAX_ROUNDS = 16
_OURS = "the check found a fault of ours, and not of this board"


@dataclass(frozen=True)
class PlanRequest:
    """What a workaround can ask of the compiler."""

    cores: tuple[int, ...]
    strategies_off: frozenset[str] = frozenset()
    nodes_on_cpu: Mapping[int, Refusal] = field(default_factory=dict)


@dataclass(frozen=True)
class Services:
    """What the check needs from the delegate."""

    compile: Callable[[PlanRequest], Plan]
    open_device: Callable[[Options], Device]
    uninterrupted: Guard


@dataclass(frozen=True)
class VerifiedPlan:
    plan: Plan
    dispatch: Dispatch  # the way to submit its programs that has passed
    turned_off: dict[str, str]  # what, and why
    notices: tuple[str, ...] = ()


class _NoCoreLeft(Exception):
    """Says why no core may be used."""


def verify_plan(services: Services, options: Options, machine: BoardIdentity) -> VerifiedPlan:
    """Return a plan whose programs have all passed on this board. At worst, it leaves every node on the CPU."""
    return _PlanVerifier(services, options, VerdictStore(options.cache, machine)).run()


def record_invoke_hang(options: Options, machine: BoardIdentity, program: Program, dispatch: Dispatch) -> None:
    """Count a hang of a program that had passed, and have the next start verify that program again."""
    store, name = VerdictStore(options.cache, machine), program_digest(program, dispatch)
    with store.locked():
        verdicts = store.read()
        if verdicts.hang_count < MAX_HANGS:
            verdicts.hangs.append(Hang(f"{name} in an invoke"))
            verdicts.passed = [other for other in verdicts.passed if other != name]
            store.write(verdicts)


class _PlanVerifier:
    def __init__(self, services: Services, options: Options, store: VerdictStore) -> None:
        self._services, self._options, self._store = services, options, store
        self._request = PlanRequest(options.cores)
        self._first = self._plan = services.compile(self._request)
        self._nodes = [operation.index for part in self._first.partitions for operation in part.operations]
        self._dispatch = Dispatch(options.cores)
        self._digests: dict[tuple[Program, Dispatch], str] = {}
        self._name = digest(*(self._digest(part.program).encode() for part in self._plan.partitions))
        self._report = FaultReport(store, self._name)
        self._in_force = Workaround()  # what the current plan was compiled with

    def run(self) -> VerifiedPlan:
        if not self._plan.partitions:
            return VerifiedPlan(self._plan, self._dispatch, {})
        try:
            self._read()
            self._apply_verdicts()
            if self._unverified():
                with self._store.locked():
                    self._read()  # another process may have done the work meanwhile
                    budget = HangBudget(self._store, self._verdicts, self._services.uninterrupted)
                    try:
                        self._check(budget)
                    except UnservedJobError:  # other programs kept the NPU busy, or one of theirs hung
                        self._check(budget)
                    budget.journal.tidy()
        except _NoCoreLeft as why:
            return self._on_cpu(str(why))
        except OutOfHangsError as error:
            return self._on_cpu(f"{error}, and more hangs could kill a core; `pydelegate doctor` clears the verdicts")
        except (DeviceError, MemoryError, OSError) as error:
            return self._on_cpu(f"they could not be checked on this board: {str(error) or type(error).__name__}")
        except Exception as error:  # a model that runs on the CPU must not fail because of us
            return self._on_cpu(f"{_OURS}: {type(error).__name__}: {error}")
        notice, outcomes = "", {failure.outcome for failure in self._own.failures}
        if turned_off := workarounds.turned_off(self._in_force):
            culprit = _OURS if outcomes == {Outcome.OUR_FAULT} else "this board failed a check"
            notice = f"{culprit}: {workarounds.summary(self._in_force)}{self._advice()}"
        return VerifiedPlan(self._plan, self._dispatch, turned_off, self._notices(notice))

    def _read(self) -> None:
        """Read the board's verdicts, and in them this plan's own workaround."""
        self._verdicts = self._store.read()
        self._own = self._verdicts.workarounds.get(self._name) or Workaround()

    def _check(self, budget: HangBudget) -> None:
        """Verify and compile in turn until every program has passed, or else give all the nodes to the CPU."""
        with closing(self._services.open_device(replace(self._options, dump=None))) as device:
            for _ in range(MAX_ROUNDS):
                self._apply_verdicts()
                if not (programs := self._unverified()):
                    return
                for program in programs:
                    if any(failure.subject is not Subject.LAYER for failure in self._verify(device, program, budget)):
                        break  # the other programs are about to be submitted in another way
                budget.save()
        self._apply_verdicts()
        if self._unverified():
            self._own.nodes = dict.fromkeys(self._nodes, f"{MAX_ROUNDS} compiles did not pass") | self._own.nodes
            budget.save()
            self._apply_verdicts()

    def _verify(self, device: Device, program: Program, budget: HangBudget) -> list[Failure]:
        """Verify one program, and record that it passed, or how to work around its failures."""
        engine = EngineChoice("native", self._options.threads)
        result = Verifier(device, program, self._dispatch, budget, engine).run(
            cores_met(device.target, self._dispatch, device.chip)
        )
        if not result.failures:
            self._verdicts.passed.append(self._digest(program))
            return []
        for failure in result.failures:
            failure = self._report.with_capture(failure, result.captures.get(failure))
            workarounds.work_around(failure, self._own, self._verdicts.everywhere, program, self._dispatch)
        self._verdicts.workarounds[self._name] = self._own
        self._report.write(self._combined(boards_strategies=True), self._verdicts)
        budget.save()
        return result.failures

    def _apply_verdicts(self) -> None:
        """Compile the plan again, if what is known of it or of the board has changed."""
        if self._verdicts.hang_count >= MAX_HANGS:
            raise OutOfHangsError(SPENT)
        self._replan(self._combined(boards_strategies=False))
        used = {name for part in self._plan.partitions for task in part.program.tasks for name in task.strategies}
        if not used.isdisjoint(self._verdicts.everywhere.strategies):  # other plans need no second compile
            self._replan(self._combined(boards_strategies=True))

    def _unverified(self) -> list[Program]:
        passed = set(self._verdicts.passed)
        return [part.program for part in self._plan.partitions if self._digest(part.program) not in passed]

    def _combined(self, boards_strategies: bool) -> Workaround:
        """Merge the plan's own workaround with the board's. The board's cores count only if the plan may meet one."""
        own, board, chosen = self._own, self._verdicts.everywhere, self._options.cores
        kernel_chooses = not chosen or self._kernel == KernelDriver.ROCKET
        may_meet_one = kernel_chooses or own.cores or not board.cores.keys().isdisjoint(chosen)
        cores = (board.cores if may_meet_one else {}) | own.cores
        strategies = (board.strategies if boards_strategies else {}) | own.strategies
        return Workaround(strategies, own.nodes, cores, board.ping_pong or own.ping_pong, failures=own.failures)

    def _replan(self, workaround: Workaround) -> None:
        self._in_force = workaround
        kernel, chip = self._kernel, self._first.settings.target.chip
        if (cores := workarounds.usable_cores(kernel, self._options.cores, workaround.cores, chip)) is None:
            left = "rocket cannot keep jobs off a core" if kernel == KernelDriver.ROCKET else "no core is left"
            raise _NoCoreLeft(f"{'; '.join(workaround.cores.values())}, and {left}")
        self._dispatch = Dispatch(cores, plain=bool(workaround.ping_pong))
        declined = {node: PASSES_THE_CHECK.refusal(why) for node, why in workaround.nodes.items()}
        if (request := PlanRequest(cores, frozenset(workaround.strategies), declined)) != self._request:
            self._request, self._plan = request, self._services.compile(request)

    @property
    def _kernel(self) -> KernelDriver:
        return self._first.partitions[0].program.target

    def _digest(self, program: Program) -> str:
        if (key := (program, self._dispatch)) not in self._digests:
            self._digests[key] = program_digest(*key)
        return self._digests[key]

    def _on_cpu(self, why: str) -> VerifiedPlan:
        refusals = {**self._first.refusals, **dict.fromkeys(self._nodes, PASSES_THE_CHECK.refusal(why))}
        notice = f"{len(self._nodes)} nodes run on the CPU: {why}"
        if earlier := [failure for failure in self._own.failures if failure.outcome != Outcome.DEAD]:
            notice += f". Before that, {workarounds.summary(Workaround(failures=earlier))}"
        plan = replace(self._first, partitions=(), refusals=refusals)
        return VerifiedPlan(plan, self._dispatch, {"the NPU": why}, self._notices(notice + self._advice()))

    def _advice(self) -> str:
        """Word the end of a notice: how to cure a core that has failed for the whole board, and where the report is."""
        cores = self._in_force.cores.keys() & self._verdicts.everywhere.cores.keys()
        cure = f". To cure it, {workarounds.CURE_FOR_A_CORE}" if cores else ""
        with self._store.tolerant():
            for report in (self._report, FaultReport(self._store, DOCTORS_REPORT)):
                if report.file.exists():
                    return f"{cure}. The report is in {report.folder}; {WEIGHTS_WARNING}"
        return cure

    def _notices(self, notice: str) -> tuple[str, ...]:
        problem = self._store.problem
        unkept = f"cannot keep the verdicts ({problem}), so each start checks again; give the option cache a folder"
        return tuple(filter(None, (notice, problem and unkept)))
