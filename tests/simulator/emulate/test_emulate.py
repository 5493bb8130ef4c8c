import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pydelegate.cli import main
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.playback import replay
from pydelegate.streams.capture import load_capture
from tests.support.boards import both_targets
from tests.support.forks import FORKING_HOST, FORKING_HOST_OUTPUT
from tests.support.hosts import DEMO_MODEL
from tests.support.shared import ROOT

PYDELEGATE = [sys.executable, "-m", "pydelegate"]
CLASSIFY = [*PYDELEGATE, "classify", "--json", "--top", "1001", "-i", "images/grace_hopper.jpg"]
CLASSIFY += ["-m", "models/mobilenet_v1_1.0_224_quant.tflite", "-l", "models/labels_mobilenet_quant_v1_224.txt"]

# Runs three programs twice each, on a real descriptor. It prints each run's fate, then whether anything leaked.
RUNS = """
from contextlib import closing
from pathlib import Path
import numpy as np
from pydelegate.delegate.devices import open_device
from pydelegate.options import Options
from pydelegate.errors import DeviceError
from tests.support.boards import open_descriptors, program_for, run, run_without_driver

def attempt(function):
    try:
        return function()
    except DeviceError as error:
        return str(error)

def cycle(case):
    with closing(open_device(Options(device="npu"))) as device:
        program = program_for(device.target, case)
        loaded = device.load(program)
        for seed in range(2):
            print(attempt(lambda: np.array_equal(run(loaded, program, seed), run_without_driver(program, seed))))

counts = []
for case in ("depthwise", "bilinear resize", "convolution split by rows"):
    print(attempt(lambda: cycle(case)) or "closed")
    counts.append(open_descriptors())
print("leaked" if len(set(counts)) > 1 or "npu-buffer" in Path("/proc/self/maps").read_text() else "clean")
"""


def execute(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def emulate(*arguments):
    return execute(*PYDELEGATE, "emulate", *arguments)


def scores(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["images"][0]["top"]


@both_targets
def test_classify_through_real_system_calls_gives_the_simulators_bytes(target):
    emulated = emulate("-o", f"target:{target};verbose:1", "--", *CLASSIFY, "--delegate", "npu")
    assert scores(emulated) == scores(execute(*CLASSIFY, "--delegate", "sim", "-o", f"target:{target}"))
    assert scores(emulated)[0]["label"] == "military uniform"
    assert f"{target} SUBMIT: ok" in emulated.stderr and f"{target} mmap: ok" in emulated.stderr
    assert "virtual NPU:" not in emulated.stderr


def test_commands_do_not_name_their_own_engine_for_a_device_node():
    """`device:auto` finds the node, behind which the engine is the one that `emulate` was given."""
    classified = emulate("--", *CLASSIFY, "-o", "engine:reference;verify:0")
    assert "behind an emulated device node" in json.loads(classified.stdout)["ran_on"]
    timed = emulate("--", *PYDELEGATE, "bench", DEMO_MODEL, "--json", "--runs", "1", "-o", "verify:0")
    (report,) = json.loads(timed.stdout)
    assert (report["simulated"], report["engine"], report["simulator_threads"]) == (True, None, None)


@both_targets
def test_each_distinct_submit_is_recorded_once_and_replays(target, tmp_path):
    done = emulate("-o", f"target:{target};dump:{tmp_path}", "--", sys.executable, "-c", RUNS)
    assert done.stdout.split() == ["True", "True", "closed"] * 3 + ["clean"], done.stderr
    captures = [load_capture(path) for path in tmp_path.iterdir()]
    assert [(capture.expected_from, capture.target) for capture in captures] == [("simulator", target)] * 3
    for capture in captures:
        results = replay(capture, EngineChoice("reference"))
        assert len(results) > 1 and all(result.passed and result.values.any() for result in results)


@pytest.mark.parametrize(
    ("target", "fault", "first", "good_runs"),
    [
        ("rocket", "hang", "did not finish job 1", 5),
        ("rknpu", "hang", "timed out", 5),
        ("rocket", "dead:0", "did not finish job 1", 3),
        ("rknpu", "dead:0", "timed out", 0),
        ("rocket", "silent", "did not finish job 1", 0),
        ("rknpu", "enomem", "Cannot allocate memory", 0),
        ("rocket", "eintr", "True", 6),
    ],
)
def test_a_fault_ends_in_a_message_and_leaks_nothing(target, fault, first, good_runs, tmp_path):
    done = emulate("--fault", fault, "-o", f"target:{target};dump:{tmp_path}", "--", sys.executable, "-c", RUNS)
    lines = done.stdout.splitlines()
    assert first in lines[0] and (lines.count("True"), lines[-1]) == (good_runs, "clean"), done.stderr
    if fault != "dead:0":
        assert sum(bool(load_capture(path).outputs) for path in tmp_path.iterdir()) == good_runs // 2


@pytest.mark.parametrize("arm64", [False, True], ids=["native", "arm64"])
def test_a_c_program_with_threads_a_fork_and_bad_pointers(arm64, tmp_path):
    if arm64 and not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs the packages gcc-aarch64-linux-gnu and qemu-user")
    compiler = "aarch64-linux-gnu-gcc" if arm64 else "cc"
    source, client = Path(__file__).with_name("client.c"), tmp_path / "client"
    subprocess.run([compiler, "-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", client, source], check=True)
    done = emulate("--", *(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] if arm64 else []), client)
    assert (done.stdout, done.stderr, done.returncode) == ("ok\n", "", 0)


def test_a_forked_child_lacks_rknpus_mappings_and_leaves_their_ranges_alone():
    done = emulate("-o", "target:rknpu", "--", sys.executable, "-c", FORKING_HOST, "npu")
    assert (done.stdout, done.stderr) == (FORKING_HOST_OUTPUT, "")


@both_targets
def test_the_npu_is_found_where_the_device_tree_is_hidden(target):
    probe = "from pydelegate.driver.discovery import *; from pydelegate.driver.system import Linux; "
    probe += "print(read_compatible(Linux()), find_npu(Linux()).target)"
    hide = 'rm "$PYDELEGATE_EMULATE_ROOT/proc/device-tree/compatible" && exec "$@"'
    done = emulate("-o", f"target:{target}", "--", "sh", "-c", hide, "sh", sys.executable, "-c", probe)
    assert (done.stdout, done.stderr) == (f"[] {target}\n", "")


@pytest.mark.parametrize(("fault", "message"), [("broken-cores", "timed out"), ("two-cores", "only cores 0 and 1")])
def test_a_core_that_is_broken_or_missing(fault, message):
    script = "from tests.support.running import *; from tests.support.small_models import *; "
    script += "resize_and_invoke(interpreter_for(tiny_model(), simulator(device='npu', cores=2, verify=0)), "
    script += "random_values())"
    done = emulate("--fault", fault, "-o", "target:rknpu", "--", sys.executable, "-c", script)
    assert done.returncode == 1 and "a job on core 2" in done.stderr and message in done.stderr


def test_the_commands_arguments_and_status_pass_through(tmp_path, monkeypatch):
    (awkward := tmp_path / "a b:c").mkdir()
    monkeypatch.setenv("TMPDIR", str(awkward))
    done = emulate("--", "sh", "-c", 'ls /dev/accel; echo "$@"; exit 7', "sh", "-o", "$HOME", "--", "x")
    assert (done.stdout, done.returncode) == ("accel0\n-o $HOME -- x\n", 7)
    assert "never opened the NPU" in done.stderr


def test_a_signal_is_passed_on():
    command = [*PYDELEGATE, "emulate", "--", "sh", "-c", "echo $PYDELEGATE_EMULATE_ROOT; exec sleep 60"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        root = Path(process.stdout.readline().strip())
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert root.name.startswith("pydelegate-") and not root.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a command"),
        (["--", "/no/such/program"], "cannot run /no/such/program"),
        (["-o", "policy:all", "--", "true"], "no option 'policy'"),
        (["--fault", "dead:3", "--", "true"], "one of the cores 0, 1, 2"),
        (["--fault", "smoke", "--", "true"], "choose from hang, silent"),
        (["--fault", "slow:CNA.CONV_CON3.conv_x_stride=2", "--", "true"], "neither wrong:FIELD=VALUE nor hang"),
        (["--fault", "wrong:CONV_CON3.x_stride=2", "--", "true"], "such as CNA.CONV_CON3.conv_x_stride"),
        (["--fault", "hang:CNA.CONV_CON3.conv_x_stride", "--", "true"], "a whole number"),
        (["--fault", "hang:CNA.CONV_CON3.conv_x_stride=8", "--", "true"], "which holds 0 to 7"),
        (["-o", "target:coral", "--", "true"], "choose from rocket, rknpu"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, capsys):
    assert main(["emulate", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


# Runs a program three times, whose first task never sets a register that it needs.
FORGETFUL = """
from dataclasses import replace
import numpy as np
from pydelegate.delegate.devices import open_device
from pydelegate.npu.registers import DPU
from pydelegate.options import Options
from tests.support.boards import program_for, run, run_without_driver

device = open_device(Options(device="npu"))
program = program_for(device.target)
commands = np.where(program.commands & 0xFFFF == DPU.OFFSET_PEND.address, 0, program.commands)
for _ in range(3):
    print(np.array_equal(run(device.load(replace(program, commands=commands)), program), run_without_driver(program)))
"""


@both_targets
def test_strict_0_runs_a_program_that_leaves_a_register_unset_and_warns_once(target):
    done = emulate("-o", f"target:{target};strict:0", "--", sys.executable, "-c", FORGETFUL)
    assert done.stdout.split() == ["True"] * 3
    assert done.stderr == "pydelegate: virtual NPU: DPU.OFFSET_PEND is never set, and is taken to hold 0x0\n"


UNPREPARED = """
from pydelegate.driver.discovery import find_npu
from pydelegate.driver.system import Linux

driver = find_npu(Linux()).driver
for _ in range(3):
    driver.end_write(driver.allocate(1))
"""


def test_a_warning_that_is_true_of_many_buffers_is_given_once():
    (line,) = emulate("--", sys.executable, "-c", UNPREPARED).stderr.splitlines()
    assert "without a PREP_BO" in line


def test_by_default_an_unset_register_is_refused():
    done = emulate("--", sys.executable, "-c", FORGETFUL)
    assert done.returncode and "DPU.OFFSET_PEND is never set in this job's register bank" in done.stderr
