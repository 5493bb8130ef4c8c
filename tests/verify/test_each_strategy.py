"""Whichever strategy a board gets wrong or hangs on, the host gets right results, and a notice that names it."""

from functools import cache

import pytest

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.npu.commands import KernelDriver
from pydelegate.verify.cases import CASES_BY_STRATEGY
from synthetic.graphs import model_of
from tests.support.boards import program_for
from tests.support.checked import board_with, fault_on, start
from tests.support.running import registers_of


@cache
def smallest_use(name, target):
    """A model, and the registers of its last task with the strategy, a bound and options; or None, on this target."""
    cores = {case: case.cores if target == KernelDriver.RKNPU else 1 for case in CASES_BY_STRATEGY[name]}
    programs = {case: program_for(target, case.name, count) for case, count in cores.items()}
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
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_fault_costs_speed_and_never_a_wrong_answer(name, hangs, tmp_path, capsys):
    uses = {target: use for target in KernelDriver if (use := smallest_use(name, target))}
    assert uses
    for target, (model, registers, bound, options) in uses.items():
        board = board_with(target, fault_on(registers, hangs))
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
