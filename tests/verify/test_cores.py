"""The check covers each core that a program will meet, and lays a core's fault to that core."""

import json

import pytest

from tests.support.boards import both_targets
from tests.support.checked import STRIDE_2, board_with, on, start, strided_model, wrong_only_on
from tests.support.hosts import DEMO_LABELS, DEMO_MODEL, DEMO_PHOTO
from tests.support.running import invoke, noise
from tests.support.tools import command


@pytest.mark.parametrize(("target", "core"), [("rocket", 0), ("rocket", 1), ("rknpu", 0), ("rknpu", 1), ("rknpu", 2)])
def test_with_a_dead_core_the_demo_is_right_and_the_notice_names_the_core(target, core, tmp_path, capsys):
    board = board_with(target, dead_cores=(core,))
    demo = ("classify", "--json", "-i", DEMO_PHOTO, "-m", DEMO_MODEL, "-l", DEMO_LABELS, "--delegate", "npu")
    with on(board):
        done = command(capsys, *demo, "-o", f"cache:{tmp_path}")
    assert json.loads(done.out)["images"][0]["top"][0]["label"] == "military uniform"
    assert done.err.count(f"core {core} is dead") == 1 and "cut the power" in done.err and "strateg" not in done.err
    other = start(board, strided_model(), tmp_path)
    assert (bool(other.plan.partitions), len(board.log)) == (target == "rknpu", 1)
    assert other.error <= 2 and f"core {core} is dead" in capsys.readouterr().err


@both_targets
def test_a_core_that_dies_after_the_check_is_named_at_the_next_start(target, tmp_path, capsys):
    board = board_with(target)
    interpreter = start(board, strided_model(), tmp_path).interpreter
    board.faults.dead_cores = (0,)
    with pytest.raises(RuntimeError, match="did not finish"):
        for _ in range(2):
            invoke(interpreter, noise(interpreter))
    del interpreter
    assert start(board, strided_model(), tmp_path).error <= 2
    assert len(board.log) == 2 and "core 0 is dead" in capsys.readouterr().err


@pytest.mark.parametrize(("target", "core"), [("rocket", 0), ("rocket", 1), ("rknpu", 0), ("rknpu", 1), ("rknpu", 2)])
@pytest.mark.parametrize("strides", [(2,), (2, 1)], ids=str)
def test_wrong_values_from_one_core_are_found_whichever_core_ran_the_layer(
    target, core, strides, tmp_path, monkeypatch
):
    board = board_with(target, f"wrong:{STRIDE_2}")
    wrong_only_on(core, board, monkeypatch)
    started = start(board, strided_model(strides), tmp_path)
    assert started.error <= 2
    if target == "rknpu":
        assert (list(started.state.turned_off), started.on_cpu) == ([f"core {core}"], [])
    else:
        assert not started.plan.partitions and not any("strategy" in what for what in started.state.turned_off)


def test_a_core_that_the_chip_lacks_is_no_fault_unless_it_is_asked_for(tmp_path, capsys):
    started = start(board_with("rknpu", two_cores=True), strided_model(), tmp_path)
    assert (started.state.turned_off, started.on_cpu, capsys.readouterr().err) == ({}, [], "")
