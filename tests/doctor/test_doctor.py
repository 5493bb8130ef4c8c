import errno
import json
import math
from functools import partial

import pytest

from pydelegate.cli import main
from pydelegate.doctor.answers import HUNG, NOT_RUN, PASSED, WRONG
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from pydelegate.simulator import faults
from pydelegate.simulator.kernel.base import fail
from pydelegate.verify.cases import CASES, CASES_BY_STRATEGY
from pydelegate.verify.verifier import Verifier
from synthetic.graphs import model_of
from tests.support.boards import WatchedBoard, both_targets, program_for
from tests.support.checked import STRIDE_2, board_with, start, strided_model, wrong_only_on

POOL_OF_4 = "PPU.POOLING_KERNEL_CFG.kernel_width=3"


@pytest.fixture
def doctor(monkeypatch, capsys, tmp_path):
    def run(board, *arguments):
        monkeypatch.setattr("pydelegate.cli.doctor.Linux", lambda: board)
        return main(["doctor", "-o", f"cache:{tmp_path}", *arguments]), capsys.readouterr().out

    return run


@pytest.fixture
def only(monkeypatch):
    """Runs only the named cases."""

    def choose(*names):
        monkeypatch.setattr("pydelegate.doctor.examination.CASES", {name: CASES[name] for name in names})

    return choose


@pytest.fixture
def three_cases(only):
    """The second has a stride of 2."""
    only("convolution 1x1", "convolution 3x3, odd channels", "depthwise")


def results(report):
    return [answer["result"] for answer in report["answers"]]


@both_targets
def test_without_an_npu_it_runs_every_strategy_on_the_simulator(target, doctor, monkeypatch, tmp_path):
    board, checks, run = WatchedBoard(target), [], Verifier.run
    monkeypatch.setattr(Verifier, "run", lambda *args, **more: checks.append(run(*args, **more)) or checks[-1])
    board.files, board.openers = {}, {}
    status, output = doctor(board, "--json", "-o", f"target:{target}" + ";cores:0" * (target == KernelDriver.RKNPU))
    report = json.loads(output)
    assert (status, report["version"], report["target"], report["simulated"]) == (0, 1, target, True)
    assert results(report) == [PASSED] * len(CASES) and not report["measurements"] and not list(tmp_path.iterdir())
    for answer, check in zip(report["answers"], checks, strict=True):
        tasks = program_for(target, answer["name"]).tasks
        assert set(answer["strategies"]) == {name for task in tasks for name in task.strategies}
        assert check.variety > 0.15, f"{answer['name']} is so flat that a wrong device could match it"
    assert doctor(board, "-o", "device:npu")[0] == 1


@both_targets
@pytest.mark.usefixtures("three_cases")
def test_it_stops_at_the_first_hang_and_no_model_repeats_that(target, doctor, tmp_path):
    board = board_with(target, f"hang:{STRIDE_2}")
    status, output = doctor(board, "--json")
    assert (status, results(json.loads(output)), len(board.log)) == (1, [PASSED, HUNG, NOT_RUN], 1)
    started = start(board, model_of(CASES["convolution 3x3, odd channels"].graph()), tmp_path)
    assert (started.on_cpu, len(board.log)) == ([0], 1)


@pytest.mark.parametrize(("fault", "mask"), [({}, 7), ({"two_cores": True}, 3)])
def test_cores_share_a_case_for_several(fault, mask, doctor, only):
    only("convolution 1x1", CASES_BY_STRATEGY["several-cores"][0].name)
    board = board_with("rknpu", **fault)
    status, output = doctor(board, "--json")
    assert (status, "several-cores" in json.loads(output)["answers"][1]["strategies"]) == (0, True)
    assert mask in [submit.core_mask for submit in board.submits]


def test_cores_that_hang_only_together_are_not_started_together_again(doctor, only, tmp_path):
    def hang_together(request, proceed):
        if request == abi.Rknpu.SUBMIT and board.submits[-1].core_mask == 7:
            fail(errno.ETIMEDOUT)
        proceed()

    case, board = CASES_BY_STRATEGY["several-cores"][0], board_with("rknpu")
    only("convolution 1x1", case.name)
    board.intercept = hang_together
    assert list(json.loads(doctor(board, "--json")[1])["turned_off"]) == ["strategy several-cores"]
    assert start(board, model_of(case.graph()), tmp_path, cores="0,1,2").on_cpu == []
    assert [submit.core_mask for submit in board.submits].count(7) == 1


def test_a_case_that_the_simulator_refuses_is_not_held_against_the_board(doctor, only, monkeypatch):
    only("convolution 1x1", "logistic", "depthwise")
    monkeypatch.setattr("pydelegate.driver.rknpu.may_ping_pong", lambda job: True)
    board = board_with("rknpu")
    status, output = doctor(board, "--json")
    report = json.loads(output)
    assert (status, results(report), report["turned_off"], board.log) == (1, [PASSED, NOT_RUN, PASSED], {}, [])
    assert "a fault of ours" in doctor(board)[1]


def test_a_device_that_accepts_jobs_and_writes_nothing_is_noticed(doctor):
    status, output = doctor(WatchedBoard(KernelDriver.ROCKET, silences=math.inf))
    assert status == 1
    assert "dead: the NPU did not finish" in output and "Stopped at the first hang" in output


def test_a_wrong_strategy_is_turned_off_for_every_model_and_no_other_is(doctor, only, tmp_path):
    only(*(case.name for name in ("convolution", "pool", "other-pool") for case in CASES_BY_STRATEGY[name]))
    board = board_with("rknpu", f"wrong:{POOL_OF_4}", f"wrong:{STRIDE_2}")
    status, output = doctor(board, "--json")
    report = json.loads(output)
    assert (status, results(report).count(WRONG), list(report["turned_off"])) == (1, 2, ["strategy other-pool"])
    assert str(tmp_path) not in output and len(list(tmp_path.glob("*/report-doctor/*.npz"))) == 2
    started = start(board, model_of(CASES["max pool 7x7, padded"].graph()), tmp_path)  # which would have passed
    assert (started.error, started.on_cpu, list(started.state.turned_off)) == (0, [], ["strategy other-pool"])
    assert start(board, strided_model(), tmp_path).on_cpu == [1, 3]


@pytest.mark.usefixtures("three_cases")
def test_it_clears_the_verdicts_and_the_hangs(doctor, tmp_path):
    board = board_with("rknpu", hangs=3)
    for _ in range(2):
        assert start(board, strided_model(), tmp_path).plan.partitions == ()
    status, output = doctor(board)
    assert status == 0 and "3 hang(s)" in output
    assert start(board, strided_model(), tmp_path).on_cpu == []


@pytest.mark.usefixtures("three_cases")
@pytest.mark.parametrize(
    ("fault", "options", "status", "cores"),
    [
        ({}, "", 0, {0: PASSED, 1: PASSED, 2: PASSED}),
        ({"dead_cores": (1, 2)}, "", 1, {0: PASSED, 1: HUNG, 2: HUNG}),
        ({"dead_cores": (0,)}, "", 1, {0: HUNG, 1: PASSED, 2: PASSED}),
        ({"dead_cores": (1, 2)}, "cores:0", 0, {0: PASSED}),
        ({"two_cores": True}, "", 0, {0: PASSED, 1: PASSED, 2: "absent"}),
        ({"two_cores": True}, "cores:2", 1, {2: "refused"}),
        ({"hangs": math.inf}, "", 1, {0: HUNG, 1: HUNG, 2: HUNG}),
    ],
)
def test_each_core_is_tested_and_none_is_hung_twice(fault, options, status, cores, doctor, tmp_path):
    board = board_with(KernelDriver.RKNPU, **fault)
    found, output = doctor(board, "--json", "-o", options)
    report = json.loads(output)
    assert (found, {core["core"]: core["result"] for core in report["cores"]}) == (status, cores)
    masks = [submit.core_mask for submit in board.submits]
    assert {mask: masks.count(mask) > 1 for mask in masks} == {1 << core: cores[core] == PASSED for core in cores}
    assert [result == PASSED for result in results(report)] == [PASSED in cores.values()] * 3
    hangs = len(board.log)
    started = start(board, strided_model(), tmp_path, cores="0" if options == "cores:0" else "auto")
    assert (bool(started.plan.partitions), len(board.log)) == ("hangs" not in fault, hangs)


@pytest.mark.usefixtures("three_cases")
@pytest.mark.parametrize(
    ("fault", "cores"),
    [
        ({}, [PASSED] * 3),
        ({"two_cores": True}, [PASSED] * 2),
        *(({"dead_cores": (dead,)}, [HUNG if core == dead else NOT_RUN for core in range(3)]) for dead in range(3)),
    ],
)
def test_on_rocket_three_busy_files_reach_each_core_and_name_a_dead_one(fault, cores, doctor, tmp_path, capsys):
    board, dead = board_with("rocket", **fault), fault.get("dead_cores", ())
    status, output = doctor(board, "--json")
    report, jobs = json.loads(output), board.environment.jobs_by_core
    assert (status, [core["result"] for core in report["cores"]], len(board.log)) == (len(dead), cores, len(dead))
    assert list(report["turned_off"]) == [f"core {core}" for core in dead]
    assert [jobs[core] for core in range(1, len(cores))] == [1 if dead else 4] * (len(cores) - 1)
    started, notice = start(board, strided_model(), tmp_path), capsys.readouterr().err
    assert (bool(started.plan.partitions), len(board.log)) == (not dead, len(dead))
    for core in dead:
        assert f"core {core} is dead" in notice and "cut the power" in notice and "cut the power" in output


@pytest.mark.usefixtures("three_cases")
def test_on_rocket_a_core_with_wrong_answers_is_named(doctor, monkeypatch):
    board = board_with("rocket", f"wrong:{STRIDE_2}")
    wrong_only_on(2, board, monkeypatch)
    status, output = doctor(board, "--json")
    assert (status, list(json.loads(output)["turned_off"])) == (1, ["core 2"])


@pytest.mark.parametrize(("build", "told"), [("#1 SMP Debian 7.2.13-1", True), ("#1 SMP PREEMPT", False)])
def test_debians_kernel_is_said_to_lack_the_driver(build, told, doctor, monkeypatch):
    board = WatchedBoard(KernelDriver.ROCKET)
    board.files, board.openers = {abi.COMPATIBLE_PATH: board.files[abi.COMPATIBLE_PATH]}, {}
    monkeypatch.setattr("platform.version", lambda: build)
    status, output = doctor(board, "--json")
    assert (status, "has no driver" in output, "Debian builds its kernels without" in output) == (1, True, told)


@pytest.mark.usefixtures("three_cases")
def test_it_says_which_core_to_use_and_that_a_chip_has_two(doctor):
    assert "use the option cores:2" in doctor(WatchedBoard(KernelDriver.RKNPU, dead_cores=(0, 1)))[1]
    assert "cores:" not in doctor(WatchedBoard(KernelDriver.RKNPU, hangs=math.inf))[1]
    assert "this chip has two cores" in doctor(WatchedBoard(KernelDriver.RKNPU, two_cores=True))[1]


@pytest.mark.usefixtures("three_cases")
def test_a_wrong_answer_from_one_core_is_not_hidden_by_the_others(doctor, monkeypatch):
    board, spoil = board_with(KernelDriver.RKNPU, f"wrong:{STRIDE_2}"), faults._spoil
    monkeypatch.setattr(faults, "_spoil", lambda *args: board.submits[-1].core_mask == 2 and spoil(*args))
    status, output = doctor(board)
    assert status == 1 and "Turned off: strategy" not in output
    for words in ("passed 2 of 3 tests", "use the option cores:0", "values differ on core 1", "Turned off: core 1"):
        assert words in output


@pytest.mark.usefixtures("three_cases")
def test_a_core_in_the_environment_suits_rknpu_and_is_a_mistake_on_rocket(doctor, monkeypatch):
    monkeypatch.setenv("PYDELEGATE_OPTIONS", "cores:1")
    assert [doctor(WatchedBoard(target))[0] for target in (KernelDriver.RKNPU, KernelDriver.ROCKET)] == [0, 2]


@pytest.mark.usefixtures("three_cases")
def test_in_a_container_the_chip_comes_from_sysfs(doctor):
    board = WatchedBoard(KernelDriver.ROCKET)
    del board.files[abi.COMPATIBLE_PATH]
    status, output = doctor(board)
    assert status == 0 and "sysfs lists a rockchip,rk3588-rknn-core" in output


def test_a_problem_comes_with_what_to_do(doctor):
    board = WatchedBoard(KernelDriver.ROCKET)
    board.openers["/dev/accel/accel0"] = partial(fail, errno.EACCES)
    status, output = doctor(board)
    assert status == 1
    for words in ("rockchip,rk3588", "no permission to open /dev/accel/accel0", "-> join the group", "No known-answer"):
        assert words in output
