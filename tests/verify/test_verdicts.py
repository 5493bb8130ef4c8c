"""Hangs are rationed, and verdicts outlast kills, crowds and damage."""

import errno
import itertools
import json
import math
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pydelegate
from pydelegate.verify import report, verdicts
from tests.support.boards import both_targets
from tests.support.checked import STRIDE_2, board_with, on, start, strided_model, submits
from tests.support.running import interpreter_for, invoke, noise

BOUND = 2
MODEL = strided_model((2, 1, 2))


def start_and_die(board, model, cache, at):
    """Kills a child at the end of the call in which `at()` comes true, with no cleanup. Counts the hangs it caused."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        before = len(board.log)

        def intercept(request, proceed):
            try:
                proceed()
            finally:
                if at():
                    os._exit(len(board.log) - before)

        try:
            board.intercept = intercept
            start(board, model, cache)
            os.write(writer, b"whole")
        finally:
            os._exit(len(board.log) - before)
    os.close(writer)
    hangs = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with os.fdopen(reader, "rb") as pipe:
        return hangs, not pipe.read()


@both_targets
@pytest.mark.parametrize("kills", [(0, 1), (0, 2, 3), (0, 1, 2, 3, 4)], ids=str)
@pytest.mark.parametrize("every_job", [False, True], ids=["one mode", "every job"])
def test_twenty_starts_some_killed_in_a_hang_cause_at_most_three(target, every_job, kills, tmp_path):
    board = board_with(target, hangs=math.inf) if every_job else board_with(target, f"hang:{STRIDE_2}")
    fates = []
    for number in range(20):
        if number in kills:
            fates.append(start_and_die(board, MODEL, tmp_path, lambda: board.log))
        else:
            assert start(board, MODEL, tmp_path).error <= BOUND
            fates.append((len(board.log), False))
            del board.log[:]
    assert fates[0] == (1, True) and sum(hangs for hangs, _ in fates) <= 3


@both_targets
def test_on_a_healthy_board_killed_starts_leave_nothing_turned_off(target, tmp_path, capsys):
    board = board_with(target)
    for last in (3, 2, 1, 4, 3, 6):  # each a job of the check
        assert start_and_die(board, MODEL, tmp_path, lambda last=last: submits(board) == last) == (0, True)
    started = start(board, MODEL, tmp_path)
    assert (started.on_cpu, started.state.turned_off, capsys.readouterr().err) == ([], {}, "")
    assert [path.read_text() for path in tmp_path.glob("*/attempts")] == [""]


@pytest.mark.parametrize(("stalls", "on_cpu"), [(1, []), (math.inf, [0, 1, 2])])
def test_an_npu_that_others_keep_busy_has_not_hung(stalls, on_cpu, tmp_path):
    board = board_with("rocket", stalls=stalls)
    assert start(board, MODEL, tmp_path).on_cpu == on_cpu
    board.faults.stalls = 0
    assert start(board, MODEL, tmp_path).state.turned_off == {}


def start_and_interrupt(board, cache, at):
    """Presses Ctrl-C at the end of the first call after which `at()` is true."""

    def interrupt(request, proceed):
        try:
            proceed()
        finally:
            if not pressed and at():
                pressed.append(signal.raise_signal(signal.SIGINT))

    pressed, board.intercept = [], interrupt
    with pytest.raises(KeyboardInterrupt):
        start(board, MODEL, cache)


@both_targets
@pytest.mark.parametrize("job", [1, 4, 6], ids=["a core", "a layer", "later"])
def test_ctrl_c_in_the_same_job_again_and_again_ends_the_check_and_leaves_nothing(target, job, tmp_path, capsys):
    board = board_with(target)
    for turn in range(1, 6):
        start_and_interrupt(board, tmp_path, lambda last=turn * job: submits(board) == last)
        assert (submits(board), board.buffers) == (turn * job, 0)
    started = start(board, MODEL, tmp_path)
    assert (started.on_cpu, started.state.turned_off, capsys.readouterr().err) == ([], {}, "")


@both_targets
def test_a_job_that_hangs_counts_once_though_ctrl_c_comes_meanwhile(target, tmp_path):
    board = board_with(target, f"hang:{STRIDE_2}")
    start_and_interrupt(board, tmp_path, lambda: board.log)
    (file,) = tmp_path.glob("*/verdicts.json")
    assert [hang["count"] for hang in json.loads(file.read_text())["hangs"]] == [1]
    assert (start(board, MODEL, tmp_path).on_cpu, len(board.log)) == ([0, 2], 1)


@pytest.mark.parametrize(("job", "deaths", "on_cpu"), [(5, 2, []), (5, 3, [0, 1, 2]), (7, 4, [])])
def test_a_job_that_processes_die_in_gets_a_few_tries_and_no_verdict(job, deaths, on_cpu, tmp_path, capsys):
    """After a job for each core, the fifth is a layer's and the seventh is the whole run."""
    board = board_with("rknpu")
    for _ in range(deaths):
        assert start_and_die(board, MODEL, tmp_path, lambda: submits(board) == job) == (0, True)
    assert start(board, MODEL, tmp_path).on_cpu == on_cpu
    assert ("3 processes have ended" in capsys.readouterr().err) == bool(on_cpu)
    assert start(board, strided_model(), tmp_path).on_cpu == []


@both_targets
def test_what_hung_in_one_model_is_not_tried_in_the_next(target, tmp_path):
    board = board_with(target, f"hang:{STRIDE_2}")
    for seed in range(4):
        assert start(board, strided_model((1, 2, 1), seed), tmp_path).on_cpu == [1]
    assert len(board.log) == 1


@both_targets
def test_a_size_that_hangs_is_told_from_the_modes_beside_it(target, tmp_path):
    board = board_with(target, "hang:CNA.DATA_SIZE0.datain_width=16")
    assert start(board, strided_model((1, 2, 1, 1, 2, 1, 1)), tmp_path).on_cpu == [2, 3, 4]
    assert len(board.log) <= 2


@both_targets
def test_hangs_in_invokes_count_too_and_after_three_the_cpu_serves(target, tmp_path, capsys):
    board = board_with(target)
    for _ in range(3):
        interpreter = start(board, MODEL, tmp_path).interpreter
        board.faults.hangs = 1
        with pytest.raises(RuntimeError, match="did not finish"):
            invoke(interpreter, noise(interpreter))
    before, started = submits(board), start(board, strided_model(), tmp_path)
    assert (started.error, started.plan.partitions, submits(board)) == (0, (), before)
    assert "`pydelegate doctor` clears" in capsys.readouterr().err and "the NPU" in started.state.turned_off


def test_starts_at_the_same_time_check_once_and_hang_no_more_often(tmp_path):
    alone, crowd = (board_with("rocket", f"hang:{STRIDE_2}") for _ in range(2))
    checking = start(alone, MODEL, tmp_path / "alone").submits

    def load(_):
        return interpreter_for(MODEL, pydelegate.load(device="npu", policy="all", threads=1, cache=tmp_path))

    with on(crowd), ThreadPoolExecutor(4) as pool:
        list(pool.map(load, range(4)))
    assert (len(crowd.log), submits(crowd)) == (len(alone.log), checking)


@pytest.mark.parametrize("changed", ["pydelegate.__version__", "platform.release", "release", "faults"])
def test_a_verdict_holds_for_one_version_kernel_driver_and_chip(changed, tmp_path, monkeypatch):
    start(board_with("rknpu"), MODEL, tmp_path)
    assert start(board_with("rknpu"), MODEL, tmp_path).submits == 0
    if "." in changed:
        monkeypatch.setattr(changed, "9" if "version" in changed else lambda: "9")
    other = {"release": {"release": (0, 9, 6)}, "faults": {"two_cores": True}}.get(changed, {})
    assert start(board_with("rknpu", **other), MODEL, tmp_path).submits > 0


def test_only_the_newest_reports_are_kept_whichever_kernel_they_are_from(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(report, "MAX_REPORTS", 2)
    for number in range(4):
        monkeypatch.setattr("platform.release", lambda release=str(number // 3): release)
        start(board_with("rknpu", f"wrong:{STRIDE_2}"), strided_model((2,), number), tmp_path)
    notices, kept = capsys.readouterr().err.splitlines(), list(tmp_path.glob("*/report-*"))
    assert [any(str(folder) in notice for folder in kept) for notice in notices] == [False, False, True, True]


def test_a_capture_that_does_not_fit_its_report_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_REPORT_BYTES", 1000)
    assert start(board_with("rknpu", f"wrong:{STRIDE_2}"), strided_model((2,)), tmp_path).on_cpu == [0]
    (file,) = tmp_path.glob("*/report-*/*")
    assert [failure["capture"] for failure in json.loads(file.read_text())["failures"]] == [""]


@pytest.mark.parametrize("version", ["0.1.0", pydelegate.__version__])
def test_the_verdicts_of_the_first_release_fail_nothing(version, tmp_path, monkeypatch):
    """They have other fields and outcomes, and may name strategies that are gone."""
    board = board_with("rknpu")
    with monkeypatch.context() as patch:
        patch.setattr("pydelegate.__version__", version)
        start(board, strided_model(), tmp_path)
    (file,) = tmp_path.glob("*/verdicts.json")
    remedy = {
        "strategies": {"gone": "it hung"},
        "failures": [{"outcome": "feared", "nodes": [1], "suspects": ["gone"]}],
    }
    hang = {"attempt": "core None", "count": 1, "traits": ["gone"], "suspects": ["gone"]}
    old = {"hangs": [hang], "everywhere": {"strategies": {"gone": "it hung"}}, "remedies": {"0" * 24: remedy}}
    file.write_text(json.dumps({"machine": json.loads(file.read_text())["machine"], **old}))
    file.with_name("attempts").write_text("\nbegun core None\n")
    started = start(board, MODEL, tmp_path)
    assert (started.on_cpu, started.state.turned_off, started.error <= BOUND) == ([], {}, True)


def replace_by_folder(path):
    path.unlink()
    path.mkdir()


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "noise": lambda path: path.write_bytes(random.Random(0).randbytes(999)),
    "other JSON": lambda path: path.write_text('{"machine": [], "passed": 3}'),
    "deep JSON": lambda path: path.write_text('{"x":' + "[" * 100_000),
    "a folder": replace_by_folder,
    "no folder": lambda path: (shutil.rmtree(path.parent, ignore_errors=True), path.parent.touch()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_never_fails_a_model(damage, tmp_path):
    board = board_with("rocket", f"wrong:{STRIDE_2}")
    start(board, MODEL, tmp_path)
    for path in list(itertools.chain(tmp_path.glob("*/verdicts.json"), tmp_path.glob("*/attempts"))):
        DAMAGE[damage](path)
    repaired, later = (start(board, MODEL, tmp_path) for _ in range(2))
    assert (repaired.on_cpu, repaired.error <= BOUND, repaired.submits > 0, later.submits) == ([0, 2], True, True, 0)


@pytest.mark.parametrize("full", [False, True], ids=["under a file", "a full disk"])
def test_an_unwritable_cache_is_named_and_the_process_still_remembers(full, tmp_path, monkeypatch, capsys):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    board, cache = board_with("rknpu", f"hang:{STRIDE_2}"), tmp_path / "file" / "cache"
    if full:
        monkeypatch.setattr(os, "fsync", no_space)
    else:
        cache.parent.touch()
    first, hangs, later = start(board, MODEL, cache), len(board.log), start(board, MODEL, cache)
    assert first.on_cpu == later.on_cpu == [0, 2] and first.error <= BOUND and len(board.log) == hangs
    assert f"cannot keep the verdicts ({cache}" in capsys.readouterr().err


def test_the_default_cache_is_the_users(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    start(board_with("rocket"), MODEL, None)
    assert list(tmp_path.glob("pydelegate/*/verdicts.json"))
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert verdicts.default_cache() == Path.home() / ".cache" / "pydelegate"
