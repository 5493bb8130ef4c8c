"""A virtual RK3576: found by its name, given one job at a time, checked, examined and measured."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

import pydelegate
from pydelegate.cli import main
from pydelegate.compiler import evidence
from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.evidence import evidence_on
from pydelegate.compiler.refusals import HALF_PRECISION_IS_SAFE
from pydelegate.delegate.devices import open_system
from pydelegate.driver import leases
from pydelegate.driver.base import Dispatch
from pydelegate.driver.device import Device
from pydelegate.driver.probe import Probe
from pydelegate.errors import PydelegateError
from pydelegate.npu.chip import RK3576, RK3588
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import stock_timing
from pydelegate.options import Options, resolve_options
from pydelegate.simulator.recorder import Recorder
from pydelegate.streams.capture import CaptureFolder
from synthetic.nets import RELU6, Net
from tests.support.board_files import board_file, report_of
from tests.support.boards import WatchedBoard, both_targets, program_for, run
from tests.support.checked import board_with, on, start, strided_model, submits
from tests.support.hosts import DEMO_LABELS, DEMO_MODEL, DEMO_PHOTO
from tests.support.running import assert_matches_reference, delegated, invoke, noise
from tests.support.tools import SMALL_CAPTURE, command


@both_targets
def test_the_board_decides_the_chip_whatever_the_option_says(target, tmp_path):
    started = start(board := board_with(target, chip=RK3576), strided_model(), tmp_path, chip="rk3588")
    assert started.plan.partitions[0].program.chip is RK3576
    assert started.error <= 2 and started.submits and not started.on_cpu and not board.log


@both_targets
@pytest.mark.parametrize(("made_for", "chip"), [(RK3588, RK3576), (RK3576, RK3588)], ids=str)
def test_a_program_for_another_chip_never_reaches_the_kernel(target, made_for, chip):
    board = WatchedBoard(target, chip=chip)
    with closing(Device(board)) as device, pytest.raises(PydelegateError, match=f"{made_for}.*{chip}"):
        device.load(program_for(target, chip=made_for))
    assert not submits(board)


def test_another_chips_board_file_is_refused_on_a_board_and_lends_no_times_to_the_simulator(tmp_path):
    file = board_file(tmp_path, report_of("rknpu", clock_mhz=300))
    with on(board_with("rknpu", chip=RK3576)), pytest.raises(ValueError, match="an RK3588, and this is an RK3576"):
        pydelegate.load(device="npu", board=file)
    options = replace(resolve_options({"board": file}), chip=RK3576)
    assert options.target_under(KernelDriver.RKNPU).timing == stock_timing(KernelDriver.RKNPU, RK3576)


@both_targets
def test_a_dump_and_a_recording_name_the_chip_and_are_not_taken_for_the_others(target, tmp_path, capsys):
    board, program = WatchedBoard(target, chip=RK3576), program_for(target, chip=RK3576)
    board.environment.watch = Recorder(CaptureFolder(tmp_path, "submit"), "a test", target).watch
    with closing(open_system(Options(dump=tmp_path), board)) as device:
        run(device.load(program), program)
    for path in (tmp_path / "partition-000.npz", tmp_path / "submit-000.npz"):
        assert command(capsys, "replay", "--json", path).json[0]["chip"] == "rk3576"
        for name in ("replay", "disasm"):
            assert command(capsys, name, path, "-o", "chip:rk3588").is_mistake("is a capture for the RK3576")
        assert "different chips" in command(capsys, "disasm", path, "--diff", SMALL_CAPTURE).out


@both_targets
def test_a_job_waits_while_any_other_file_holds_the_lease(target, monkeypatch):
    board, program, while_held = WatchedBoard(target, chip=RK3576), program_for(target, chip=RK3576), []
    with closing(Device(board)) as other, closing(Device(board)) as device:
        held = leases.CoreLeases(other.driver.file.lock_descriptor())
        held.take(leases.WHOLE_NPU)
        monkeypatch.setattr(leases.time, "sleep", lambda seconds: while_held.append(submits(board)) or held.release())
        run(device.load(program, cores=(1,) if target == KernelDriver.RKNPU else ()), program)
        assert while_held == [0] and submits(board) == 1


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


@pytest.mark.parametrize(
    ("target", "cores", "cause"),
    [
        ("rknpu", "0,1", "only one job at a time"),
        ("rknpu", "2", "the RK3576 has 2 cores"),
        ("rocket", "1", "by itself; leave it out"),
    ],
)
def test_cores_that_cannot_be_had_are_refused(target, cores, cause):
    with pytest.raises(ValueError, match=cause):
        pydelegate.load(device="sim", chip="rk3576", target=target, cores=cores)


def test_half_precision_stays_off_and_says_why():
    net = Net(0, "float32")
    _, plan = delegated(net.build(net.conv(net.input((1, 8, 8, 16)), 16)), chip="rk3576", policy="all", fp16=1)
    assert [refusal.rule for refusal in plan.refusals.values()] == [HALF_PRECISION_IS_SAFE.text]
    assert not plan.settings.fp16


def test_no_evidence_for_a_strategy_lets_half_precision_into_an_8_bit_model(monkeypatch):
    monkeypatch.setattr(evidence, "_BY_CHIP", {})
    net = Net(0, "int8")
    _, plan = delegated(net.build(net.softmax(net.input((4, 20)))), chip="rk3576", policy="all")
    assert [refusal.rule for refusal in plan.refusals.values()] == [HALF_PRECISION_IS_SAFE.text]


@both_targets
@pytest.mark.parametrize("kernels", [32, None], ids=["dense", "depthwise"])
def test_relu6_clamps_at_6_though_the_first_channel_has_the_smallest_scale(target, kernels):
    net = Net(0, "int8")
    result = net.conv(net.input((1, 8, 8, 32)), kernels, activation=RELU6, spread=8, scale=0.1, zero=-100)
    _, weights, bias = net.model.operations[0][1]
    order = np.argsort(weights.scale)
    weights.scale, bias.scale = weights.scale[order], bias.scale[order]
    model = net.build(result)
    assert_matches_reference(model, 1, chip="rk3576", target=target)
    ours, _ = delegated(model, chip="rk3576", policy="all", target=target)
    assert invoke(ours, noise(ours))[0].max() == -100 + 60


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


def test_the_virtual_board_drops_a_submit_for_both_cores():
    target = KernelDriver.RKNPU
    board, program = WatchedBoard(target, chip=RK3576), program_for(target, chip=RK3576)
    (job,) = program.jobs
    with (
        closing(Device(board)) as device,
        closing(Probe(device, program, Dispatch())) as probe,
        pytest.raises(PydelegateError, match="hazard 102"),
    ):
        probe.run_jobs([job, replace(job, core=1)], Dispatch())
