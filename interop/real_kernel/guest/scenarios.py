"""The scenarios, as the guest runs them. Each fails with an AssertionError.

Only those that need the package import it, since that takes the guest seconds.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

from guest import DEMO_ARGUMENTS, controls

SHARED, CHECKOUT = Path("/shared"), Path("/app/checkout")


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
    """An interpreter that has all of a small model on the NPU."""

    def __init__(self, name: str = "small", **options: object) -> None:
        import numpy as np

        import pydelegate
        from pydelegate.delegate import state_of
        from pydelegate.host.model import open_model

        delegate = pydelegate.load(device="npu", policy="all", **options)
        self._interpreter = open_model(SHARED / f"{name}.tflite", delegates=[delegate])
        self._state, self._arrays = state_of(delegate), dict(np.load(SHARED / f"{name}.npz"))
        (self.program,) = (partition.program for partition in self._state.plans[0].partitions)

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


def on_three_cores() -> SmallModel:
    model = SmallModel("staged", cores="0,1,2")
    assert model.program.files == 3 and len(model.program.submits) > 1, "the check has turned the sharing off"
    return model


def three_cores() -> None:
    """Each stage's jobs must meet three cores, which the model of the kernel's scheduler only assumes."""
    model = on_three_cores()
    checked = _starts()
    with _jobs_that_last():
        for case in range(3):
            model.invoke(case)
    cores = iter(controls.cores_of(SHARED, "start")[checked:])
    for jobs in model.program.submits * 3:
        shares = sorted(len(job.tasks) for job in jobs)
        tasks = Counter(islice(cores, sum(shares)))
        assert sorted(tasks.values()) == shares, f"jobs of {shares} tasks ran as {tasks}"
    _survive_a_hang(model)
    print(f"{len(model.program.submits)} stages on three cores gave one core's bytes, also after a hang")


def _jobs_that_last() -> AbstractContextManager[Any]:
    """End no task between a submit and the next wait. Here a job takes so little time that it may miss the next one."""
    from pydelegate.driver.system import LinuxFile
    from pydelegate.npu.abi import Rocket

    def ioctl(file: LinuxFile, request: int, argument: Any, real: Any = LinuxFile.ioctl) -> None:
        if request == Rocket.SUBMIT:
            (SHARED / controls.HOLD).touch()
        else:
            (SHARED / controls.HOLD).unlink(missing_ok=True)
        real(file, request, argument)

    return mock.patch.object(LinuxFile, "ioctl", ioctl)


def hang() -> None:
    model = SmallModel()
    model.invoke()
    _survive_a_hang(model)
    print("the hang was an error, and the next invokes were right")


def _survive_a_hang(model: SmallModel) -> None:
    (SHARED / controls.HANG_ONCE).touch()
    try:
        model.invoke(1)
    except RuntimeError as error:
        assert f"did not finish job 1 of {len(model.program.jobs)}" in str(error), error
    else:
        raise AssertionError("the hang went unnoticed")
    for case in range(3):
        model.invoke(case)
    assert hangs() == 1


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


def kill_three_cores() -> None:
    kill(on_three_cores, kills=4)


def kill(load: Callable[[], SmallModel] = SmallModel, kills: int = 10) -> None:
    """Each victim's process group is killed while each of its files has a task on a core. The host reads the log."""
    model = load()
    model.invoke()
    files = model.program.files
    del model
    for number in (signal.SIGKILL, signal.SIGTERM) * (kills // 2):
        if not (victim := os.fork()):
            os.setsid()
            _invoke_until_killed(load)
        _wait_until((SHARED / controls.HOLD).exists)
        _wait_until(lambda: _starts() >= int((SHARED / "started").read_text()) + files)
        os.killpg(victim, number)
        assert os.waitpid(victim, 0)[1] == number
        (SHARED / controls.HOLD).unlink()
    time.sleep(4)  # for the last file to be closed
    load().invoke()
    print(f"{kills} kills during a job")


def _starts() -> int:
    return controls.count_by_core(SHARED, "start").total()


def _invoke_until_killed(load: Callable[[], SmallModel]) -> None:
    try:
        model = load()
        time.sleep(0.1)  # for the last victim's job
        (SHARED / "started").write_text(str(_starts()))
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
