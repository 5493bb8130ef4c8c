"""The check of a program that several of rocket's files share."""

from dataclasses import replace

import pytest

from pydelegate.compiler import pipeline
from tests.support.board_files import timing_with
from tests.support.checked import board_with, on, start, strided_model, wrong_only_on
from tests.support.cores import GROUPS, output_bytes
from tests.support.cores import on as simulated
from tests.support.files import STAGED
from tests.support.running import invoke, noise
from tests.support.tools import command


def files_of(started):
    return [part.program.files for part in started.plan.partitions]


def gives_one_cores_bytes(started):
    return output_bytes(started.interpreter) == output_bytes(simulated("auto", STAGED, target="rocket")[0])


def test_a_sound_board_passes_once(tmp_path, capsys):
    board = board_with("rocket")
    first, second = (start(board, STAGED, tmp_path, cores="0,1,2") for _ in range(2))
    assert files_of(first) == files_of(second) == [3] and gives_one_cores_bytes(second)
    assert (second.submits, board.log, capsys.readouterr().err) == (0, [], "")


@pytest.mark.parametrize("cores", GROUPS)
@pytest.mark.parametrize("core", range(3))
def test_any_dead_core_is_named_after_one_hang(cores, core, tmp_path, capsys):
    board = board_with("rocket", dead_cores=(core,))
    for model in (STAGED, strided_model()):
        started = start(board, model, tmp_path, cores=cores)
        assert (files_of(started), len(board.log)) == ([], 1)
        assert f"core {core} is dead" in capsys.readouterr().err


def test_a_core_that_dies_after_the_check_is_named_at_the_next_start(tmp_path, capsys):
    board = board_with("rocket")
    interpreter = start(board, STAGED, tmp_path, cores="0,1,2").interpreter
    board.faults.dead_cores = (2,)
    with pytest.raises(RuntimeError, match="did not finish job 3"):
        invoke(interpreter, noise(interpreter))
    del interpreter
    assert files_of(start(board, STAGED, tmp_path, cores="0,1,2")) == []
    assert len(board.log) == 2 and "core 2 is dead" in capsys.readouterr().err


@pytest.mark.parametrize("core", [1, 2])
@pytest.mark.parametrize("model", [STAGED, strided_model((4,))], ids=["shared", "too small to share"])
def test_wrong_values_from_a_core_that_ran_no_layer_are_found(core, model, tmp_path, monkeypatch, capsys):
    board = board_with("rocket", "wrong:CNA.CONV_CON3.conv_x_stride=4")
    wrong_only_on(core, board, monkeypatch)
    assert files_of(start(board, model, tmp_path, cores="0,1,2")) == []
    assert "one of the cores gave wrong values" in capsys.readouterr().err


def test_a_missing_copy_is_found_and_one_core_serves(tmp_path, monkeypatch):
    def forgetful(*given, plan_exchange=pipeline.plan_exchange):
        exchange = plan_exchange(*given)
        first, second, *others = exchange.handovers
        return replace(exchange, handovers=(first, second[:-1], *others))

    monkeypatch.setattr(pipeline, "plan_exchange", forgetful)
    started = start(board_with("rocket"), STAGED, tmp_path, cores="0,1,2")
    assert (files_of(started), list(started.state.turned_off)) == ([1], ["strategy several-cores"])
    assert gives_one_cores_bytes(started)


def test_a_board_is_measured_and_its_layers_timed_as_without_the_option(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pydelegate.measure.npu.ROUNDS", 1)
    board = board_with("rocket", timing=timing_with("rocket", clock_mhz=300))
    (model := tmp_path / "model.tflite").write_bytes(STAGED)
    options = ("-o", f"device:npu;policy:all;cores:0,1,2;cache:{tmp_path}")
    with on(board):
        report = command(capsys, "partition", model, "--json", "--no-alternatives", *options).json
        layers = command(capsys, "bench", model, "--layers", "--runs", 1, "--json", *options).json[0]["layers"]
    assert report["clock_mhz"] == pytest.approx(300, rel=0.1) and len(report["partition_details"][0]["stages"]) > 1
    assert len(layers) == 6 and all(layer["npu_ms"] > 0 for layer in layers)
