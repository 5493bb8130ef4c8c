"""A virtual RK3576: found by its name, given one job at a time, checked, examined and measured."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import pydelegate
from pydelegate.cli import main
from pydelegate.compiler import evidence
from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.evidence import evidence_on
from pydelegate.compiler.refusals import HALF_PRECISION_IS_SAFE
from pydelegate.driver import leases
from pydelegate.driver.base import Dispatch
from pydelegate.driver.device import Device
from pydelegate.driver.probe import Probe
from pydelegate.errors import PydelegateError
from pydelegate.npu.chip import RK3576, RK3588
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import stock_timing
from pydelegate.options import resolve_options
from synthetic.nets import Net
from tests.support.boards import WatchedBoard, both_targets, program_for, run
from tests.support.checked import board_with, start, strided_model, submits
from tests.support.hosts import DEMO_LABELS, DEMO_MODEL, DEMO_PHOTO
from tests.support.running import delegated


@both_targets
def test_the_board_decides_the_chip_whatever_the_option_says(target, tmp_path):
    started = start(board := board_with(target, chip=RK3576), strided_model(), tmp_path, chip="rk3588")
    assert started.plan.partitions[0].program.chip is RK3576
    assert started.error <= 2 and started.submits and not started.on_cpu and not board.log


@both_targets
def test_a_program_for_another_chip_never_reaches_the_kernel(target):
    board = WatchedBoard(target, chip=RK3576)
    with closing(Device(board)) as device, pytest.raises(PydelegateError, match="RK3588.*RK3576"):
        device.load(program_for(target))
    assert not submits(board)


@both_targets
def test_every_job_holds_the_same_lease_so_that_two_files_take_turns(target, monkeypatch):
    board, program, taken = WatchedBoard(target, chip=RK3576), program_for(target, chip=RK3576), []
    take = leases.CoreLeases.take
    monkeypatch.setattr(leases.CoreLeases, "take", lambda self, cores: taken.append(cores) or take(self, cores))

    def host(seed):
        with closing(Device(board)) as device, closing(device.load(program)) as loaded:
            return [run(loaded, program).tobytes() for _ in range(10)]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(host, range(2))
    assert first == second and not board.log and taken == [leases.WHOLE_NPU] * 20


def test_all_evidence_is_for_strategies_that_exist():
    assert set(evidence._BY_CHIP[RK3576.name]) <= set(STRATEGIES)


def test_two_cores_for_one_model_are_refused():
    with pytest.raises(ValueError, match="RK3576"):
        pydelegate.load(device="sim", chip="rk3576", target="rknpu", cores="0,1")


def test_half_precision_stays_off_and_says_why():
    net = Net(0, "float32")
    _, plan = delegated(net.build(net.conv(net.input((1, 8, 8, 16)), 16)), chip="rk3576", policy="all", fp16=1)
    assert [refusal.rule for refusal in plan.refusals.values()] == [HALF_PRECISION_IS_SAFE.text]


@both_targets
def test_doctor_runs_every_strategy_with_evidence_and_its_report_serves_as_a_board_file(
    target, monkeypatch, capsys, tmp_path
):
    timing = stock_timing(target, RK3576).at_clock(800)
    board = board_with(target, chip=RK3576, timing=timing)
    monkeypatch.setattr("pydelegate.cli.doctor.Linux", lambda: board)
    monkeypatch.setattr("pydelegate.measure.npu.ROUNDS", 1)
    assert main(["doctor", "--json", "-o", f"cache:{tmp_path}" + ";cores:1" * (target == "rknpu")]) == 0
    report = json.loads(text := capsys.readouterr().out)
    ran = {name for answer in report["answers"] for name in answer["strategies"]}
    assert report["chip"] == "rk3576" and "experimental" in text and not board.log
    assert not [answer for answer in report["answers"] if "packed" in answer["name"]]  # it would test another lowering
    missing = {name for name, strategy in STRATEGIES.items() if evidence_on(RK3576, strategy)} - ran
    assert missing <= ({"pool", "chained-pools"} if target == "rocket" else set())  # none is used there
    (file := tmp_path / "board.json").write_text(text)
    planned = resolve_options({"board": file}).target_under(target)
    assert planned.chip is RK3576 and planned.timing.clock_mhz == pytest.approx(800, rel=0.05)


@both_targets
def test_the_demo_names_its_photo_under_emulate_in_two_processes_at_once(target, tmp_path):
    classify = ["classify", "--json", "-i", DEMO_PHOTO, "-m", DEMO_MODEL, "-l", DEMO_LABELS, "--delegate", "npu"]
    ours, twice = [sys.executable, "-m", "pydelegate"], '"$@" > first.json & "$@" > second.json && wait $!'
    emulate = [*ours, "emulate", "-o", f"chip:rk3576;target:{target}", "--"]
    command = [*emulate, "sh", "-c", twice, "sh", *ours, *classify, "-o", f"cache:{tmp_path}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "hazard" not in done.stderr, done.stderr
    for name in ("first", "second"):
        report = json.loads((tmp_path / f"{name}.json").read_text())
        assert report["images"][0]["top"][0]["label"] == "military uniform" and "1 partition" in report["ran_on"]


def test_the_virtual_board_drops_a_job_that_would_run_beside_another():
    board, program = WatchedBoard(KernelDriver.ROCKET, chip=RK3576), program_for(KernelDriver.ROCKET, chip=RK3576)
    with ExitStack() as held:
        for _ in range(2):
            device = held.enter_context(closing(Device(board)))
            device.driver.chip = RK3588  # so that it takes no turns
            probe = held.enter_context(closing(Probe(device, program, Dispatch())))
            probe.prepare(program.jobs, Dispatch()).submit()
        assert any("hazard 102" in line for line in board.log)
