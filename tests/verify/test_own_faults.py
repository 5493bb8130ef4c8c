"""A program that the simulator refuses never reaches the board, and is never held against it."""

import json
from dataclasses import replace

import pytest

from pydelegate import compiler
from pydelegate.npu.registers import CNA
from pydelegate.verify.cases import CASES
from synthetic.graphs import model_of
from tests.support.boards import both_targets, with_first_task_changed
from tests.support.checked import board_with, start, strided_model

OURS = "a fault of ours, and not of this board"


@pytest.fixture
def miscompile(monkeypatch):
    """Passes each program through a function, as if the compiler had a bug."""

    def plant(spoil):
        def plan_graph(*arguments):
            plan = sound(*arguments)
            parts = tuple(replace(part, program=spoil(part.program)) for part in plan.partitions)
            return replace(plan, partitions=parts)

        sound = compiler.plan_graph
        monkeypatch.setattr(compiler, "plan_graph", plan_graph)

    return plant


def assert_the_board_is_not_blamed(board, cache, notice):
    assert OURS in notice and "failed a check" not in notice and not board.log
    (verdicts,) = (json.loads(path.read_text()) for path in cache.glob("*/verdicts.json"))
    assert not verdicts["hangs"] and not any(verdicts["everywhere"].values())


def test_a_race_costs_only_that_program_its_other_cores(miscompile, tmp_path, capsys):
    def race(program):
        first = program.jobs[0]
        return replace(program, jobs=tuple(replace(first, core=job.core) if job.core else job for job in program.jobs))

    board, model = board_with("rknpu"), model_of(CASES["bands of rows on several cores"].graph())
    miscompile(race)
    for _ in range(2):
        started = start(board, model, tmp_path, cores="0,1,2")
        assert (started.on_cpu, list(started.state.turned_off)) == ([], ["strategy several-cores"])
        assert started.error <= 2
        assert_the_board_is_not_blamed(board, tmp_path, capsys.readouterr().err)
    (report,) = tmp_path.glob("*/*/report.json")
    assert "a race" in json.loads(report.read_text())["failures"][0]["detail"]


@both_targets
def test_an_unmodelled_setting_never_reaches_the_board(target, miscompile, tmp_path, capsys):
    board = board_with(target)
    miscompile(lambda program: with_first_task_changed(program, CNA.CONV_CON2, kernel_group=1))
    started = start(board, strided_model((1,)), tmp_path)
    assert (started.on_cpu, started.submits, started.error) == ([0], 0, 0)
    assert_the_board_is_not_blamed(board, tmp_path, capsys.readouterr().err)


def test_a_bug_in_the_check_itself_is_ours(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pydelegate.verify.shadow.variety", lambda *arguments: 1 / 0)
    assert start(board_with("rocket"), strided_model((1,)), tmp_path).on_cpu == [0]
    assert f"{OURS}: ZeroDivisionError" in capsys.readouterr().err and not list(tmp_path.glob("*/verdicts.json"))
