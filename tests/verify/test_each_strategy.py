"""Whichever strategy a board gets wrong or hangs on, the host gets right results, and a notice that names it."""

from contextlib import suppress
from functools import cache

import pytest

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.evidence import evidence_on
from pydelegate.compiler.refusals import NodesError
from pydelegate.npu.chip import CHIPS, RK3588
from pydelegate.npu.commands import KernelDriver
from pydelegate.verify.cases import CASES, CASES_BY_STRATEGY
from synthetic.graphs import model_of
from tests.support.boards import program_for
from tests.support.checked import board_with, fault_on, start
from tests.support.running import registers_of

IN_OTHER_CASES = {"rk3576": {"pad-by-copy"}}  # its own needs a strategy that the chip has no evidence for
# The one that is left out runs only after `add` has failed, and has a test of its own.
USUAL = [
    (name, chip)
    for chip in CHIPS.values()
    for name, strategy in STRATEGIES.items()
    if evidence_on(chip, strategy) and name != "add-by-convolution"
]


@cache
def compiled(target, case, cores, chip):
    with suppress(NodesError):
        return program_for(target, case, cores, chip) if cores == 1 or chip.runs_jobs_at_once else None
    return None


@cache
def smallest_use(name, target, chip):
    """A model, and the registers of its last task with the strategy, a bound and options; or None, on this target."""
    cases = [*CASES_BY_STRATEGY[name], *(CASES.values() if name in IN_OTHER_CASES.get(chip.name, ()) else ())]
    cores = {case: case.cores if target == KernelDriver.RKNPU else 1 for case in cases}
    programs = {case: made for case, count in cores.items() if (made := compiled(target, case.name, count, chip))}
    for case in sorted(programs, key=lambda case: sum(programs[case].sizes.values())):
        registers = (task for job in registers_of(programs[case]) for task in job)
        if used := [
            each for each, task in zip(registers, programs[case].tasks, strict=True) if name in task.strategies
        ]:
            graph = case.graph()
            bound = 2**-5 if graph.outputs[0].dtype == "float32" else 2
            return model_of(graph), used[-1], bound, {"fp16": 1, "cores": "0,1,2" if cores[case] > 1 else "auto"}
    return None


@pytest.mark.parametrize("hangs", [False, True], ids=["wrong", "hang"])
@pytest.mark.parametrize("name, chip", USUAL, ids=str)
def test_a_fault_costs_speed_and_never_a_wrong_answer(name, chip, hangs, tmp_path, capsys):
    uses = [(target, use) for target in KernelDriver if (use := smallest_use(name, target, chip))]
    assert uses
    for target, (model, registers, bound, options) in uses if chip is RK3588 else [uses[-hangs]]:
        board = board_with(target, fault_on(registers, hangs), chip=chip)
        assert start(board, model, tmp_path, **options).error <= bound
        (notice,) = capsys.readouterr().err.splitlines()
        assert name in notice.replace(",", " ").replace(".", " ").split() and str(tmp_path) in notice
        assert bool(board.log) == hangs and len(board.log) <= 3
        if hangs:
            with pytest.raises(RuntimeError, match="did not finish"):
                start(board, model, tmp_path, **options, verify=0)
        else:
            unchecked = start(board, model, tmp_path, **options, verify=0)
            assert unchecked.error > bound or "half precision cannot hold" in capsys.readouterr().err


@pytest.mark.parametrize("chip", CHIPS.values(), ids=str)
def test_a_convolution_adds_where_the_dpu_cannot_and_the_cpu_where_neither_can(chip, tmp_path):
    target = KernelDriver.ROCKET
    model, by_convolution, bound, _ = smallest_use("add-by-convolution", target, chip)
    first = start(board_with(target, chip=chip), model, tmp_path / "sound")
    (((adding, _),),) = (list(registers_of(partition.program)) for partition in first.plan.partitions)
    faults = [fault_on(adding, hangs=False), fault_on(by_convolution, hangs=False)]
    for count, on_cpu in ((1, []), (2, [0])):
        started = start(board_with(target, *faults[:count], chip=chip), model, tmp_path / str(count))
        assert started.error <= bound and started.on_cpu == on_cpu
