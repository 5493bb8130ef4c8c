"""Layers that each write a part of one tensor are checked as one job, and a fault in any of them is still found."""

import pytest

from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.registers import DPU
from pydelegate.simulator.faults import Setting, TaskFault
from pydelegate.verify.cases import CASES
from pydelegate.verify.layers import in_layers
from synthetic.graphs import model_of
from tests.support.boards import program_for
from tests.support.checked import board_with, fault_on, start

CASE = "attention"


def test_siblings_share_a_job():
    program = program_for(KernelDriver.RKNPU, CASE, 1)
    layers = in_layers(program)[1]
    assert sum(len(layer.own_tasks) for layer in layers) == len(program.tasks) - 1
    assert len(layers) < 0.8 * len({task.layer for task in program.tasks})


def test_a_fault_at_the_address_of_one_sibling_is_found(tmp_path, capsys):
    model, seen = model_of(CASES[CASE].graph()), []
    with pytest.MonkeyPatch.context() as patch:  # a fault that matches nothing shows each task's registers
        patch.setattr(Setting, "is_in", lambda _, task: seen.append(task))
        clean = start(board_with("rknpu", "wrong:CNA.CONV_CON3.conv_x_stride=7"), model, tmp_path / "clean", cores="0")
    assert capsys.readouterr().err == ""

    tasks = [task for layer in in_layers(clean.plan.partitions[0].program)[1] for task in layer.job.tasks]
    pairs = zip(tasks, seen[1:], strict=False)  # the first job only copies the token
    later = {task.first_sibling: registers for task, registers in pairs if task.first_sibling < task.layer}
    assert len(later) >= 4
    for number, registers in later.items():
        address = Setting(DPU.DST_BASE_ADDR, "dst_base_addr", registers[DPU.DST_BASE_ADDR].dst_base_addr)
        fault = TaskFault(False, (*fault_on(registers, False).settings, address))
        assert start(board_with("rknpu", fault), model, tmp_path / str(number), cores="0").error <= 2
        assert "this board failed a check" in capsys.readouterr().err
