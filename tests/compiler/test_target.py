"""The compiler takes the chip's limits and times from its Target, and from nowhere else."""

import pytest

from pydelegate.npu.commands import Enable
from pydelegate.npu.registers import CNA
from synthetic.nets import Net
from tests.support.cores import on, output_bytes, programs
from tests.support.running import registers_of
from tests.support.shared import corpus_model, needs_shared
from tests.support.targets import retarget


def most_banks(plan):
    tasks = (task for program in programs(plan) for job in registers_of(program) for task in job)
    return max(
        task[CNA.CBUF_CON0].data_bank + task[CNA.CBUF_CON0].weight_bank
        for task in tasks
        if task.enable == Enable.CONVOLUTION
    )


def assert_same_bytes_on_8_banks(model, cores, monkeypatch):
    usual, usual_plan = on(cores, model)
    retarget(monkeypatch, banks=8)
    smaller, plan = on(cores, model)
    assert (most_banks(usual_plan), most_banks(plan)) == (12, 8)
    assert plan.refusals == usual_plan.refusals
    assert output_bytes(smaller) == output_bytes(usual)


@needs_shared
@pytest.mark.parametrize(
    ("name", "cores"),
    [
        ("ssdlite_mobiledet_coco_qat_postprocess", "auto"),
        ("deeplabv3_mnv2_dm05_pascal_quant", "auto"),
        ("face_detection_short_range", "0,1,2"),
    ],
)
def test_a_chip_with_8_banks_gives_the_same_outputs(name, cores, monkeypatch):
    assert_same_bytes_on_8_banks(corpus_model(name), cores, monkeypatch)


@pytest.mark.parametrize(("dtype", "depth"), [("int8", 640), ("float32", 320)])
def test_an_addition_stays_fused_when_fewer_kernels_fit(dtype, depth, monkeypatch):
    net = Net(0, dtype)
    result = net.conv(net.input((1, 5, 5, depth)), 21, (5, 5))
    model = net.build(net.binary("ADD", result, net.input(result.shape, scale=result.scale)))
    assert_same_bytes_on_8_banks(model, "auto", monkeypatch)


def test_a_border_is_filled_whole_only_where_tasks_are_dear(monkeypatch):
    net = Net(0, "int8")
    model = net.build(net.pad(net.input((1, 60, 60, 16)), [(0, 0), (1, 1), (1, 1), (0, 0)]))

    def fills(task_ms):
        retarget(monkeypatch, task_ms=task_ms)
        return sum("fill" in task.strategies for task in programs(on("auto", model)[1])[0].tasks)

    assert (fills(0.001), fills(0.05)) == (4, 1)
