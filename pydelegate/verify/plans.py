"""Compiles a graph again and again, until the board has passed every program of its plan."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

from pydelegate.compiler.plan import Plan
from pydelegate.compiler.refusals import Refusal, Rule
from pydelegate.driver.base import Dispatch, UnservedJobError
from pydelegate.driver.device import Device
from pydelegate.options import Options
from pydelegate.program import Program
from pydelegate.simulator.engines import EngineChoice
from pydelegate.verify import workarounds
from pydelegate.verify.hangs import HangBudget, OutOfHangsError
from pydelegate.verify.report import DOCTORS_REPORT, WEIGHTS_WARNING, FaultReport
from pydelegate.verify.verdicts import MAX_HANGS, BoardIdentity, Hang, VerdictStore, Workaround, digest, program_digest
from pydelegate.verify.verifier import Verifier

PASSES_THE_CHECK = Rule(
    "The node passes the check on this board.", "Please send us the report that the notice on stderr names."
)
# Each costs a compile and a check. A layer has at most a handful of strategies that another can replace.
MAX_ROUNDS = 16
_CLEAR = "`pydelegate doctor` clears the verdicts"

# From the cores, the strategies to do without, and the nodes to leave on the CPU.
Compile = Callable[[tuple[int, ...], frozenset[str], Mapping[int, Refusal]], Plan]


@dataclass(frozen=True)
class VerifiedPlan:
    plan: Plan
    dispatch: Dispatch
    turned_off: dict[str, str]  # what, and why
    notices: tuple[str, ...] = ()


class _NoNpu(Exception):
    """Why every node stays on the CPU."""


def verify_plan(
    compile_plan: Compile, open_device: Callable[[Options], Device], options: Options, machine: BoardIdentity
) -> VerifiedPlan:
    return _PlanVerifier(compile_plan, open_device, options, VerdictStore(options.cache, machine)).run()


def record_invoke_hang(options: Options, machine: BoardIdentity, program: Program, dispatch: Dispatch) -> None:
    """A program that had passed has hung in an invoke. That counts too, and the next start checks it again."""
    store, name = VerdictStore(options.cache, machine), program_digest(program, dispatch)
    with store.locked():
        verdicts = store.read()
        if verdicts.hang_count < MAX_HANGS:
            verdicts.hangs.append(Hang(f"{name} in an invoke"))
            verdicts.passed = [other for other in verdicts.passed if other != name]
            store.write(verdicts)


class _PlanVerifier:
    def __init__(
        self, compile_plan: Compile, open_device: Callable[[Options], Device], options: Options, store: VerdictStore
    ) -> None:
        self._open_device = open_device
        self._compile, self._options, self._store = compile_plan, options, store
        self._asked: tuple[tuple[int, ...], frozenset[str], Mapping[int, Refusal]] = (options.cores, frozenset(), {})
        self._first = self._plan = compile_plan(*self._asked)
        self._dispatch = Dispatch(options.cores)
        self._digests: dict[tuple[Program, Dispatch], str] = {}
        self._name = digest(*(self._digest(part.program).encode() for part in self._plan.partitions))
        self._report = FaultReport(store, self._name)
        self._in_force = Workaround()  # the plan's own, and what it takes from the board's

    def run(self) -> VerifiedPlan:
        if not self._plan.partitions:
            return VerifiedPlan(self._plan, self._dispatch, {})
        try:
            self._read()
            if self._unverified():
                with self._store.locked():
                    self._read()  # another process may have done the work meanwhile
                    budget = HangBudget(self._store, self._verdicts)
                    try:
                        self._check(budget)
                    except UnservedJobError:  # other programs kept the NPU busy, or one of theirs hung
                        self._check(budget)
                    budget.journal.tidy()
        except _NoNpu as why:
            return self._on_cpu(str(why))
        except OutOfHangsError:
            return self._on_cpu(f"this board has used up its {MAX_HANGS} hangs, and more could kill a core; {_CLEAR}")
        except Exception as error:  # a model that runs on the CPU must not fail because of us
            return self._on_cpu(f"they could not be checked on this board: {str(error) or type(error).__name__}")
        found = workarounds.turned_off(self._in_force)
        notice = f"this board failed a check: {workarounds.summary(self._in_force)}{self._where()}" if found else ""
        return VerifiedPlan(self._plan, self._dispatch, found, self._notices(notice))

    def _read(self) -> None:
        self._verdicts = self._store.read()
        self._workaround = self._verdicts.workarounds.get(self._name) or Workaround()

    def _check(self, budget: HangBudget) -> None:
        engine = EngineChoice("native", self._options.threads)
        with closing(self._open_device(replace(self._options, dump=None))) as device:
            for _ in range(MAX_ROUNDS):
                if not (programs := self._unverified()):
                    return
                for program in programs:
                    result = Verifier(device, program, self._dispatch, budget, engine).run()
                    if not result.failures:
                        self._verdicts.passed.append(self._digest(program))
                        continue
                    failures = [self._report.with_capture(f, result.captures.get(f)) for f in result.failures]
                    workarounds.work_around(
                        self._workaround, self._verdicts.everywhere, failures, program, self._dispatch
                    )
                    self._verdicts.workarounds[self._name] = self._workaround
                    self._report.write(self._combined(every_strategy=True), self._verdicts)
                    budget.save()
                    if not all(failure.strategies for failure in failures):
                        break  # the others are about to be submitted in another way
                budget.save()
            if self._unverified():
                nodes = [operation.index for part in self._first.partitions for operation in part.operations]
                self._workaround.nodes = (
                    dict.fromkeys(nodes, f"{MAX_ROUNDS} compiles did not pass") | self._workaround.nodes
                )
                budget.save()
                self._unverified()

    def _unverified(self) -> list[Program]:
        """Bring the plan up to date with all that is known, and list its programs that have not passed."""
        if self._verdicts.hang_count >= MAX_HANGS:
            raise OutOfHangsError
        self._replan(self._combined(every_strategy=False))
        used = {name for part in self._plan.partitions for task in part.program.tasks for name in task.strategies}
        if not used.isdisjoint(self._verdicts.everywhere.strategies):
            self._replan(self._combined(every_strategy=True))
        passed = set(self._verdicts.passed)
        return [part.program for part in self._plan.partitions if self._digest(part.program) not in passed]

    def _combined(self, every_strategy: bool) -> Workaround:
        own, board = self._workaround, self._verdicts.everywhere
        cores = {
            core: why for core, why in board.cores.items() if core in self._options.cores or not self._options.cores
        }
        strategies = (board.strategies if every_strategy else {}) | own.strategies
        cores = (board.cores if cores or own.cores else {}) | own.cores
        return Workaround(strategies, own.nodes, cores, board.ping_pong or own.ping_pong, failures=own.failures)

    def _replan(self, workaround: Workaround) -> None:
        self._in_force = workaround
        if (cores := workarounds.usable_cores(self._options.cores, workaround.cores)) is None:
            raise _NoNpu(f"{next(iter(workaround.cores.values()))}, and no core is left; {_CLEAR}")
        self._dispatch = Dispatch(cores, plain=bool(workaround.ping_pong))
        declined = {node: PASSES_THE_CHECK.refusal(why) for node, why in workaround.nodes.items()}
        if (asked := (cores, frozenset(workaround.strategies), declined)) != self._asked:
            self._asked, self._plan = asked, self._compile(*asked)

    def _digest(self, program: Program) -> str:
        if (key := (program, self._dispatch)) not in self._digests:
            self._digests[key] = program_digest(*key)
        return self._digests[key]

    def _on_cpu(self, why: str) -> VerifiedPlan:
        first = self._first
        nodes = [operation.index for part in first.partitions for operation in part.operations]
        plan = replace(
            first, partitions=(), refusals={**first.refusals, **dict.fromkeys(nodes, PASSES_THE_CHECK.refusal(why))}
        )
        causes = f". Before that, {workarounds.summary(Workaround(failures=self._workaround.failures))}" * bool(
            self._workaround.failures
        )
        notice = f"{len(nodes)} nodes run on the CPU: {why}{causes}{self._where()}"
        return VerifiedPlan(plan, self._dispatch, {"the NPU": why}, self._notices(notice))

    def _where(self) -> str:
        with self._store.tolerant():
            for report in (self._report, FaultReport(self._store, DOCTORS_REPORT)):
                if report.file.exists():
                    return f". The report is in {report.folder}; {WEIGHTS_WARNING}"
        return ""

    def _notices(self, notice: str) -> tuple[str, ...]:
        problem = self._store.problem
        unkept = f"cannot keep the verdicts ({problem}), so each start checks again; give the option cache a folder"
        return tuple(filter(None, (notice, problem and unkept)))
