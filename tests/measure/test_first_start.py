"""A board is measured once, and every plan on it goes by those times."""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import pydelegate
from pydelegate.cli import main
from pydelegate.compiler.cost import program_estimate
from pydelegate.compiler.plan.processor import host_ms, nodes_ms
from pydelegate.delegate import state_of
from pydelegate.driver.device import Device
from pydelegate.measure import cpu, npu
from pydelegate.measure.store import MAX_TRIES
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import stock_timing
from pydelegate.options import resolve_options
from pydelegate.tools.session import plan_model
from pydelegate.verify.cases import CASES
from tests.support.board_files import board_file, report_of, timing_with
from tests.support.boards import both_targets
from tests.support.checked import board_with, on, start, strided_model, submits
from tests.support.shared import SHARED, needs_shared
from tests.support.tools import command, residual_model

PATCHED = timing_with("rocket", clock_mhz=816, task_ms=0.03, job_ms=0.07, table_upload_ms=0.06, cpu_speed=0.8)
UNMEASURED = stock_timing(KernelDriver.ROCKET).at_clock(816)  # the kernel's highest clock, and the published rest
DEVFREQ = f"{abi.DRIVER_FOLDERS[KernelDriver.ROCKET]}/fdab0000.npu/devfreq/fdab0000.npu"


@pytest.fixture
def few_rounds(monkeypatch):
    """Enough for a board without noise."""
    monkeypatch.setattr(npu, "ROUNDS", 1)


@pytest.fixture
def timing_on(tmp_path):
    def started(board, /, **options):
        with on(board):
            state = state_of(delegate := pydelegate.load(device="npu", **{"cache": tmp_path, **options}))
        del delegate
        return state.options.target_under(state.target).timing

    return started


@pytest.fixture
def doctor(monkeypatch, capsys, tmp_path):
    def run(board, *arguments):
        monkeypatch.setattr("pydelegate.doctor.examination.CASES", {"one": CASES["convolution 1x1"]})
        monkeypatch.setattr("pydelegate.cli.doctor.Linux", lambda: board)
        assert main(["doctor", "-o", f"cache:{tmp_path}", *arguments]) == 0
        return capsys.readouterr().out

    return run


def as_real(board):
    """Take away all by which a board owns up to being virtual."""
    board.files = {path: text.replace(abi.VIRTUAL_BOARD.encode(), b"a,board") for path, text in board.files.items()}
    return board


def close_to(found, given, tolerance):
    return vars(found) == pytest.approx(vars(given), rel=tolerance)


@both_targets
def test_the_first_start_takes_under_a_second_of_the_npu_and_later_ones_none(target, timing_on):
    given = timing_with(target, clock_mhz=200, job_ms=0.09, bus_bytes_per_cycle=12, cpu_speed=0.6)
    board = board_with(target, timing=given)
    assert close_to(timing_on(board), given, 0.005)
    assert 0.05 < board.clock.seconds < 0.5 and board.log == [] and board.buffers == 0
    later = board_with(target, timing=given)
    assert close_to(timing_on(later), given, 0.005) and submits(later) == 0


@needs_shared
@pytest.mark.usefixtures("few_rounds")
def test_of_the_plans_for_three_clocks_each_board_gets_its_quickest(tmp_path):
    def planned(clock):
        # The check would run this model on the simulator, and has no part in the plan.
        options = {"device": "npu", "cache": str(tmp_path), "fp16": "1", "verify": "0"}
        with on(board_with("rocket", timing=timing_with("rocket", clock_mhz=clock))):
            return plan_model(SHARED / "corpus/recent/yolov5n_640_fp16.tflite", options)[0]

    def total_ms(plan, target):
        programs = [part.program for part in plan.partitions]
        on_cpu = nodes_ms((op for op in plan.graph.operations if op.index in plan.refusals), target)
        return on_cpu + sum(program_estimate(each, target).ms + host_ms(each, target) for each in programs)

    plans = list(map(planned, (200, 600, 1000)))
    assert [plan.settings.target.timing.clock_mhz for plan in plans] == [200, 600, 1000]
    assert plans[0].refusals.keys() not in (plans[1].refusals.keys(), plans[2].refusals.keys())
    for own in plans:
        assert total_ms(own, own.settings.target) == min(total_ms(plan, own.settings.target) for plan in plans)


def test_a_noisy_board_gets_the_same_plan_at_ten_starts(tmp_path):
    def planned(seed, cache):
        plan = start(board_with("rocket", timing=PATCHED, noisy=True, seed=seed), strided_model(), cache).plan
        return plan.settings.target.timing, [part.program.commands.tobytes() for part in plan.partitions]

    first, *others = (planned(seed, tmp_path) for seed in range(10))
    assert others == [first] * 9 and close_to(first[0], PATCHED, 0.35)
    assert planned(1, tmp_path / "other")[0] != first[0]  # so it is the cache that keeps it the same


@pytest.mark.usefixtures("few_rounds")
def test_a_sleeping_governor_is_woken_first(timing_on):
    board = board_with("rocket", timing=timing_with("rocket", clock_mhz=600), sleeping_governor=True)
    assert timing_on(board) == timing_with("rocket", clock_mhz=600) and board.clock.seconds < 0.5


def test_times_from_a_busy_npu_are_not_kept(timing_on):
    busy = board_with("rocket", timing=PATCHED, busy=True)
    assert timing_on(busy) == UNMEASURED and busy.clock.seconds < 1
    assert timing_on(board_with("rocket", timing=PATCHED)) == PATCHED


def test_waits_that_would_pass_for_a_slow_kernel_show_in_their_spread(timing_on, monkeypatch):
    monkeypatch.setattr("pydelegate.simulator.clock._LONGEST_WAIT_MS", 1.5)
    assert timing_on(board_with("rocket", timing=PATCHED, busy=True)) == UNMEASURED


@pytest.mark.usefixtures("few_rounds")
def test_a_load_that_the_kernel_reports_puts_the_measuring_off(timing_on):
    board = board_with("rknpu", timing=timing_with("rknpu"))
    board.files["/proc/rknpu/load"] = b"NPU load:  Core0:  0%, Core1: 61%, Core2:  0%,\n"
    assert not any(timing_on(board).is_measured for _ in range(MAX_TRIES)) and submits(board) == 0
    board.files["/proc/rknpu/load"] = b"NPU load:  Core0:  1%, Core1:  0%, Core2:  0%,\n"
    assert timing_on(board).is_measured


@pytest.mark.usefixtures("few_rounds")
def test_a_time_that_cannot_be_true_is_not_kept_and_the_tries_come_to_an_end(timing_on):
    boards = [board_with("rocket", timing=replace(PATCHED, task_ms=1e-6)) for _ in range(MAX_TRIES + 1)]
    assert {timing_on(board) for board in boards} == {UNMEASURED}
    assert [submits(board) > 0 for board in boards] == [True] * MAX_TRIES + [False]


@pytest.mark.usefixtures("few_rounds")
def test_another_highest_clock_or_a_damaged_file_is_measured_anew(timing_on, tmp_path):
    def capped(clock):
        board = board_with("rocket", timing=PATCHED)
        board.clock.timing = PATCHED.at_clock(clock)
        board.files |= {f"{DEVFREQ}/{name}": b"%d\n" % (clock * 1e6) for name in ("cur_freq", "max_freq")}
        return timing_on(board).clock_mhz, submits(board) > 0

    assert list(map(capped, (816, 400, 816))) == [(816, True), (400, True), (816, False)]
    next(tmp_path.glob("*/times-816.json")).write_text('{"target": "rock')
    assert capped(816) == (816, True)


@pytest.mark.usefixtures("few_rounds")
def test_delegates_that_start_together_measure_once(timing_on, tmp_path):
    alone, shared = (board_with("rocket", timing=PATCHED) for _ in range(2))
    timing_on(alone, cache=tmp_path / "alone")
    with on(shared), ThreadPoolExecutor(3) as pool:
        delegates = list(pool.map(lambda _: pydelegate.load(device="npu", cache=tmp_path), range(3)))
    assert len({state_of(each).options.times for each in delegates}) == 1 and submits(shared) == submits(alone)


@pytest.mark.usefixtures("few_rounds")
@pytest.mark.parametrize("fault", ["hang:DPU.EW_CFG.ew_lut_bypass=0", "no cache", "a bug"])
def test_a_failure_to_measure_never_fails_a_model(fault, tmp_path, monkeypatch):
    board, cache = board_with("rocket", *[fault][: ":" in fault], timing=PATCHED), tmp_path / "cache"
    if fault == "no cache":
        cache.write_text("a file")
    if fault == "a bug":
        monkeypatch.setattr(npu, "_figures", lambda *arguments: math.sqrt("a bug"))
    for _ in range(2):
        started = start(board, strided_model(), cache)
        assert (started.on_cpu, started.plan.settings.target.timing) == ([], UNMEASURED) and started.error <= 2
    assert len(board.log) == fault.startswith("hang")


@both_targets
def test_a_dead_core_that_measuring_meets_costs_no_second_hang(target, tmp_path, capsys):
    board = board_with(target, timing=timing_with(target), dead_cores=(0,))
    started = start(board, strided_model(), tmp_path)
    assert started.error <= 2 and len(board.log) == 1 and "core 0" in capsys.readouterr().err


@pytest.mark.usefixtures("few_rounds")
def test_cores_start_together_only_if_the_program_asks_for_that(timing_on, tmp_path):
    given = timing_with("rknpu", further_core_ms=0.08, shared_bytes_per_ms=15e6)
    board = board_with("rknpu", timing=given)
    assert timing_on(board) == timing_with("rknpu") and {submit.core_mask for submit in board.submits} == {1}
    assert close_to(timing_on(board, cores="0,1,2", cache=tmp_path / "other"), given, 0.01)  # 128 rows split unevenly


@pytest.mark.usefixtures("few_rounds")
def test_the_option_board_saves_measuring(timing_on, tmp_path):
    board, path = board_with("rocket", timing=PATCHED), board_file(tmp_path, report_of("rocket", clock_mhz=500))
    assert (timing_on(board, board=path).clock_mhz, submits(board)) == (500, 0)


@pytest.mark.usefixtures("few_rounds")
def test_doctor_measures_again_and_its_report_gives_a_pc_the_same_times(doctor, timing_on, tmp_path):
    board = board_with("rknpu", timing=timing_with("rknpu"))
    timing_on(board)
    board.clock.timing = now = timing_with("rknpu", task_ms=0.004, dram_bytes_per_ms=7e6, shared_bytes_per_ms=12e6)
    assert timing_on(board) == timing_with("rknpu")
    report = json.loads(doctor(board, "--json"))
    on_a_pc = resolve_options({"board": board_file(tmp_path, report)})
    assert timing_on(board) == on_a_pc.target_under(on_a_pc.target).timing
    assert close_to(timing_on(board), now, 0.01)
    job = report["measurements"][0]
    assert job == {"name": "job", "unit": "ms", "measured": pytest.approx(0.054, rel=0.01), "assumed": 0.054}


def test_doctor_keeps_the_old_times_if_the_npu_is_busy(doctor, timing_on):
    timing_on(board_with("rocket", timing=PATCHED))
    busy = board_with("rocket", timing=PATCHED, busy=True)
    assert "not kept: other programs kept the NPU busy" in doctor(busy) and timing_on(busy) == PATCHED


def test_doctor_shows_the_clock_the_governor_and_the_load(doctor):
    board = board_with("rocket")
    assert "fixed, and not reported" in doctor(board)
    files = {"cur_freq": b"300000000\n", "max_freq": b"1000000000\n", "governor": b"simple_ondemand\n"}
    board.files |= {f"{DEVFREQ}/{name}": text for name, text in files.items()}
    board.files["/sys/kernel/debug/rknpu/load"] = b"NPU load:  Core0: 12%, Core1:  0%, Core2:  3%,\n"
    shown = doctor(board)
    assert "300 MHz, of at most 1000; governor simple_ondemand" in shown and "core 0 12%, core 1 0%, core 2 3%" in shown
    board.files[f"{DEVFREQ}/governor"] = b"userspace\n"
    status = {"clock_mhz": 300, "highest_clock_mhz": 300, "governor": "userspace", "load_percent": [12, 0, 3]}
    assert json.loads(doctor(board, "--json"))["status"] == status


@pytest.mark.usefixtures("few_rounds")
def test_a_real_board_also_has_its_cpu_and_its_syncs_timed(doctor, monkeypatch):
    board = as_real(board_with("rocket", timing=PATCHED))
    monkeypatch.setattr("pydelegate.doctor.examination.stopwatch", lambda device: lambda: board.clock.seconds)
    found = {each["name"]: each["measured"] for each in json.loads(doctor(board, "--json"))["measurements"]}
    assert found["CPU core"] != PATCHED.cpu_speed and sum(name.startswith("sync") for name in found) == 4


def test_the_cpu_is_not_timed_where_the_executable_is_no_python(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    monkeypatch.setattr(cpu.subprocess, "run", pytest.fail)
    assert cpu.measure_cpu(Device(as_real(board_with("rocket")))) is None


def test_under_emulate_a_program_finds_the_times_of_the_board_file(tmp_path, capsys):
    path = board_file(tmp_path, report_of("rknpu", clock_mhz=600, task_ms=0.01, cpu_speed=0.5))
    partition = ["partition", "--json", residual_model(tmp_path), "-o", f"policy:all;cache:{tmp_path}"]
    ours = [sys.executable, "-m", "pydelegate"]
    emulated = [*ours, "emulate", "-o", f"board:{path}", "--", *ours, *partition]
    there = json.loads(subprocess.run(emulated, capture_output=True, check=True, timeout=120).stdout)
    assert (there["target"], there["clock_mhz"]) == ("rknpu", 600)
    assert there["nodes"] == command(capsys, *partition, "-o", f"board:{path}").json["nodes"]
