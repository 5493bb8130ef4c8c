"""The options `board` and `clock`, which plan for a board that is not at hand."""

import json
import os

import pytest

import pydelegate
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import stock_timing
from pydelegate.options import resolve_options
from pydelegate.tools.partition import partition
from synthetic.nets import Net
from tests.support.board_files import ONE_CORE, THREE_CORES, board_file, report_of, timing_with
from tests.support.checked import board_with, on
from tests.support.tools import FLAGS, SMALL_CAPTURE, command, saved

# As release 0.1 prints it, for a board at 600 MHz whose single table upload was lost in the noise.
RELEASED = {
    "version": 1,
    "pydelegate": "0.1.0",
    "compatible": ["xunlong,orangepi-5", "rockchip,rk3588s"],
    "findings": [],
    "target": "rocket",
    "simulated": False,
    "measurements": [
        {"name": "job", "unit": "ms", "measured": 0.06, "assumed": 0.054},
        {"name": "task", "unit": "ms", "measured": 0.03, "assumed": 0.05},
        {"name": "table upload", "unit": "ms", "measured": -0.011, "assumed": 0.046},
        {"name": "memory", "unit": "GB/s", "measured": 6.478, "assumed": 2.29},
        {"name": "multiplications", "unit": "G/s", "measured": 381.7, "assumed": 155.7},
        {"name": "sync of a page to the NPU", "unit": "ms", "measured": 0.004, "assumed": None},
    ],
    "passed": True,
}


def timing_of(path, **options):
    resolved = resolve_options({"board": path, **options})
    return resolved.target_under(resolved.target).timing


def with_figure(name, **changes):
    figures = [each | changes if each["name"] == name else each for each in RELEASED["measurements"]]
    return json.dumps(RELEASED | {"measurements": figures})


@pytest.fixture
def close_call(tmp_path):
    """A layer that the CPU wins against an NPU at 200 MHz, and loses at 1000."""
    net = Net(0, "int8")
    return saved(tmp_path, net, net.conv(net.input((1, 18, 18, 64)), 64))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_released_report_gives_its_boards_times_and_the_constants_for_the_rest(tmp_path, encoding):
    (tmp_path / "board.json").write_text(json.dumps(RELEASED, indent=1), encoding, newline="\r\n")
    assert timing_of(tmp_path / "board.json") == timing_with("rocket", clock_mhz=600, job_ms=0.06, task_ms=0.03)


@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        ("rocket", {}),
        ("rocket", {"clock_mhz": 816, "task_ms": 0.022, "table_upload_ms": 0.03, "cpu_speed": 0.7}),
        ("rocket", {"bus_bytes_per_cycle": 9}),
        ("rocket", {"bus_bytes_per_cycle": 40}),
        ("rknpu", {"dram_bytes_per_ms": 6e6, "shared_bytes_per_ms": 12e6, "further_core_ms": 0.08}),
        ("rknpu", {"clock_mhz": 300}),
    ],
)
def test_the_figures_give_back_the_timing_behind_them(tmp_path, kernel, fields):
    names = (*ONE_CORE, "CPU core", *(THREE_CORES if kernel == "rknpu" else ()))
    assert timing_of(board_file(tmp_path, report_of(kernel, names, **fields))) == timing_with(kernel, **fields)


def test_the_simulators_own_times_are_never_used(tmp_path, capsys):
    path = board_file(tmp_path, RELEASED | {"simulated": True, "target": "rknpu"})
    assert timing_of(path) == stock_timing(KernelDriver.RKNPU)
    pydelegate.load(device="sim", board=path)
    assert "holds no times from a board" in capsys.readouterr().err


def test_another_target_keeps_only_the_cpus_speed_and_clock_changes_only_the_clock(tmp_path):
    path = board_file(tmp_path, report_of("rocket", clock_mhz=600, task_ms=0.03, cpu_speed=0.5))
    other = timing_of(path, target="rknpu")
    assert (other.clock_mhz, other.task_ms, other.cpu_speed, other.is_measured) == (1000, 0.002, 0.5, False)
    assert timing_of(path, clock=900) == timing_with("rocket", clock_mhz=900, task_ms=0.03, cpu_speed=0.5)


def test_the_plan_and_every_estimate_follow_the_board(tmp_path, close_call, capsys):
    def planned(**fields):
        return partition(
            close_call, {"device": "sim", "board": str(board_file(tmp_path, report_of("rocket", **fields)))}
        )

    stock, slow_cpu, quick_npu = planned(), planned(cpu_speed=0.25), planned(clock_mhz=1000, task_ms=0.01)
    assert [each.partitions for each in (stock, slow_cpu, quick_npu)] == [0, 1, 1]
    assert slow_cpu.estimated_cpu_only_ms == pytest.approx(4 * stock.estimated_cpu_only_ms)
    assert slow_cpu.estimated_host_ms == pytest.approx(4 * quick_npu.estimated_host_ms)
    assert quick_npu.clock_mhz == 1000 and quick_npu.estimated_ms < slow_cpu.estimated_ms / 2
    path = board_file(tmp_path, report_of("rknpu", clock_mhz=700))
    (replayed,) = command(capsys, "replay", "--json", SMALL_CAPTURE, "-o", f"board:{path}").json
    assert (replayed["target"], replayed["clock_mhz"]) == ("rknpu", 700)


def test_the_flag_clock_plans_anew(close_call):
    options = {"device": "sim", "target": "rknpu"}
    assert [partition(close_call, options, clock).partitions for clock in (20, 1000)] == [0, 1]


def test_a_report_says_when_it_goes_by_a_boards_own_times(tmp_path, close_call, capsys):
    arguments, board = ("partition", close_call, *FLAGS), ("-o", f"board:{board_file(tmp_path, RELEASED)}")
    assert "at 600 MHz, by the board's own times" in command(capsys, *arguments, *board).out
    assert "own times" not in command(capsys, *arguments, "--clock", 600).out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (json.dumps(RELEASED)[:200], "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not the output of `pydelegate doctor --json`"),
        ('{"version": 1, "model": "a.tflite", "target": "rocket"}', "not the output of `pydelegate doctor --json`"),
        (json.dumps(RELEASED | {"version": 2}), "needs a newer pydelegate"),
        (json.dumps(RELEASED | {"compatible": ["a,b", "rockchip,rk3568\n"]}), "rk3568"),
        (json.dumps(RELEASED | {"target": None}), "could not open the NPU"),
        (json.dumps(RELEASED | {"target": "ethos"}), "'ethos'"),
        (with_figure("job", measured="quick"), "measurements[0].measured"),
        (with_figure("job", unit="us"), "'job' is in 'us'"),
        (with_figure("task", measured=-0.05), "'task' cannot be -0.05 ms"),
        (with_figure("memory", measured=0), "'memory' cannot be 0 GB/s"),
        (with_figure("memory", measured=float("nan")), "'memory' cannot be nan"),
        (with_figure("multiplications", measured=1e9), "'multiplications' cannot be 1e+09"),
        (with_figure("job", measured=1.5), "too quick for the times of a job"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, close_call, capsys, content, cause):
    (tmp_path / "bad.json").write_text(content)
    ran = command(capsys, "partition", close_call, "-o", f"board:{tmp_path / 'bad.json'}")
    assert ran.is_mistake(cause) and "bad.json" in ran.err, ran.err


def test_what_is_no_file_is_refused_without_waiting(tmp_path, close_call, capsys):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("pipe", "not a regular file"), ("", "not a regular file"), ("absent", "No such file")):
        assert command(capsys, "partition", close_call, "-o", f"board:{tmp_path / name}").is_mistake(cause)


def test_a_real_device_refuses_the_file_of_another_kernel(tmp_path):
    with on(board_with("rknpu")), pytest.raises(pydelegate.InputError, match="add device:sim"):
        pydelegate.load(board=board_file(tmp_path, RELEASED))
