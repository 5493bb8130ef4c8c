"""The scenarios, as the guest runs them. Each fails with an AssertionError.

Only those that need the package import it, since that takes the guest seconds.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from guest import DEMO_ARGUMENTS, controls

SHARED, CHECKOUT = Path("/shared"), Path("/app/checkout")
KILLS = 10


def pydelegate(*arguments: str) -> tuple[Any, str]:
    """Run a command that must succeed, and return its JSON report and its stderr."""
    done = subprocess.run(
        [sys.executable, "-m", "pydelegate", *arguments], cwd=CHECKOUT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout), done.stderr


def cores_used() -> list[int]:
    return sorted(controls.count_by_core(SHARED, "start"))


def hangs() -> int:
    return controls.count_by_core(SHARED, "hang").total()


class SmallModel:
    """An interpreter that has all of the small model on the NPU."""

    def __init__(self, **options: object) -> None:
        import numpy as np

        import pydelegate
        from pydelegate.delegate import state_of
        from pydelegate.host.model import open_model

        delegate = pydelegate.load(device="npu", policy="all", **options)
        self._interpreter = open_model(SHARED / "small.tflite", delegates=[delegate])
        self._state, self._arrays = state_of(delegate), dict(np.load(SHARED / "small.npz"))

    def invoke(self, case: int = 0) -> None:
        interpreter, seconds = self._interpreter, self._state.device_seconds
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], self._arrays["inputs"][case])
        interpreter.invoke()
        assert self._state.device_seconds > seconds, "it ran on the CPU"
        result = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        assert (result == self._arrays["outputs"][case]).all(), "the result is not the simulator's"


def demo() -> None:
    report, _ = pydelegate(*DEMO_ARGUMENTS, "--delegate", "npu")
    expected = json.loads((SHARED / "demo.json").read_text())
    device, _, share = report["ran_on"].rpartition(": ")
    assert "simulator" not in device and share == expected["ran_on"].rpartition(": ")[2], report["ran_on"]
    assert report["images"][0]["top"] == expected["images"][0]["top"], report
    assert (cores_used(), hangs()) == ([0, 1], 0)
    print(f"{report['images'][0]['top'][0]['label']}, on {report['ran_on']}")


def doctor() -> None:
    report, _ = pydelegate("doctor", "--json", "-o", "device:npu")
    results = {core["core"]: core["result"] for core in report["cores"]}
    assert results == dict.fromkeys(range(3), "passed") and (cores_used(), hangs()) == ([0, 1, 2], 0), results
    print(f"{len(report['answers'])} tests passed; tasks by core: {dict(controls.count_by_core(SHARED, 'start'))}")


def three_interpreters() -> None:
    def invoke_often(case: int) -> None:
        model = SmallModel()
        for _ in range(30):
            model.invoke(case)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(invoke_often, range(3)))
    assert (cores_used(), hangs()) == ([0, 1, 2], 0)
    print(f"90 results were right; tasks by core: {dict(controls.count_by_core(SHARED, 'start'))}")


def hang() -> None:
    model = SmallModel()
    model.invoke()
    (SHARED / controls.HANG_ONCE).touch()
    try:
        model.invoke(1)
    except RuntimeError as error:
        assert "did not finish job 1 of 1" in str(error), error
    else:
        raise AssertionError("the hang went unnoticed")
    for case in range(3):
        model.invoke(case)
    assert hangs() == 1
    print("the hang was an error, and the next invokes were right")


def dead_core() -> None:
    (SHARED / controls.DEAD_CORE.format(1)).touch()
    report, notices = pydelegate(*DEMO_ARGUMENTS, "--delegate", "npu")
    expected = json.loads((SHARED / "demo.json").read_text())
    assert report["images"][0]["top"][0]["label"] == expected["images"][0]["top"][0]["label"], report
    assert 1 <= hangs() <= 2 and "core 1" in notices, f"{hangs()} jobs hung; {notices}"
    print(f"jobs that hung: {hangs()};", next(line for line in notices.splitlines() if "core 1" in line))


def memory_limit() -> None:
    """The guest has room for two large programs, and its cgroup only for one."""
    from pydelegate.compiler import compile_nodes
    from pydelegate.compiler.plan import Settings
    from pydelegate.compiler.target import Target
    from pydelegate.driver.device import Device
    from pydelegate.driver.system import Linux
    from pydelegate.errors import DeviceError
    from pydelegate.program import Region
    from pydelegate.verify.cases import CASES

    (group := Path("/sys/fs/cgroup/limited")).mkdir()
    (group.parent / "cgroup.subtree_control").write_text("+memory")
    (group / "memory.max").write_text("100M")
    (group / "cgroup.procs").write_text("0")
    device, graph = Device(Linux()), CASES["ReLU"].graph()
    program = compile_nodes(graph, range(len(graph.operations)), Settings(Target.of(device.target), "all"))
    large = replace(program, sizes={**program.sizes, Region.SCRATCH: 60 << 20})
    device.load(large)
    try:
        device.load(large)
    except DeviceError as error:
        assert "MB is free" in str(error), error
        print(f"a second program was refused: {error}")
    else:
        raise AssertionError("two programs of 60 MiB were loaded under a limit of 100 MiB")


def kill() -> None:
    """Each victim's process group is killed while one of its tasks is on a core. The host reads the kernel's log."""
    SmallModel().invoke()
    for number in (signal.SIGKILL, signal.SIGTERM) * (KILLS // 2):
        if not (victim := os.fork()):
            os.setsid()
            _invoke_until_killed()
        _wait_until((SHARED / controls.HOLD).exists)
        _wait_until(lambda: controls.count_by_core(SHARED, "start").total() > int((SHARED / "started").read_text()))
        os.killpg(victim, number)
        assert os.waitpid(victim, 0)[1] == number
        (SHARED / controls.HOLD).unlink()
    time.sleep(4)  # for the last file to be closed
    SmallModel().invoke()
    print(f"{KILLS} kills during a job")


def _invoke_until_killed() -> None:
    try:
        model = SmallModel()
        time.sleep(0.1)  # for the last victim's job
        (SHARED / "started").write_text(str(controls.count_by_core(SHARED, "start").total()))
        (SHARED / controls.HOLD).touch()
        model.invoke()
    finally:
        os._exit(1)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the victim never started its job"
        time.sleep(0.01)


def ioctls() -> None:
    (SHARED / controls.DEAD_CORE.format(2)).touch()
    with (SHARED / "answers").open("w") as answers:
        subprocess.run([sys.executable, "-m", "guest.probes", SHARED / "copy.json"], stdout=answers, check=True)


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")]()
