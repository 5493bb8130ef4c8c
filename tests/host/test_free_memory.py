import numpy as np
import pytest

from pydelegate.host.memory import available_bytes
from tests.support.running import interpreter_for, random_values, resize_and_invoke, simulator
from tests.support.small_models import tiny_model

MACHINE = {"proc/meminfo": "MemTotal:  8000 kB\nMemFree:  100 kB\nMemAvailable:    4000 kB\n"}


def group(folder, limit, usage, cache=0):
    statistics = f"anon 1\ninactive_file {cache}\nactive_file {cache}\n"
    files = {"memory.max": f"{limit}\n", "memory.current": f"{usage}\n", "memory.stat": statistics}
    return {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}


VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 7\ntotal_inactive_file 300\ntotal_active_file 20\n",
}
SERVICE = {"proc/self/cgroup": "0::/system.slice/a:b.service\n"} | group("system.slice/a:b.service", "max", 10)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        (MACHINE | SERVICE, 4_096_000),
        (MACHINE | {"proc/self/cgroup": "0::/\n"} | group(".", 9000, 5000, cache=100), 4200),
        (MACHINE | {"proc/self/cgroup": "0::/\n"} | group(".", 10**9, 5000), 4_096_000),
        (MACHINE | SERVICE | group("system.slice", 9000, 8000), 1000),
        (MACHINE | SERVICE | group("system.slice", 9000, 9100), 0),
        (MACHINE | VERSION_1, 4320),
    ],
    ids=["unknown", "no limit", "container", "roomy container", "a parent's limit", "over the limit", "cgroup v1"],
)
def test_the_tightest_limit_counts(files, expected, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected


def test_this_machine_has_some():
    assert available_bytes() > 1 << 20


@pytest.mark.parametrize("target", ["rocket", "rknpu"])
def test_a_partition_that_does_not_fit_runs_on_the_cpu(target, monkeypatch, capfd):
    monkeypatch.setattr("pydelegate.driver.device.available_bytes", lambda: 100)
    values = random_values()
    result = resize_and_invoke(interpreter_for(tiny_model(), simulator(target=target)), values)
    np.testing.assert_array_equal(result, resize_and_invoke(interpreter_for(tiny_model()), values))
    assert "run on the CPU: the program needs" in capfd.readouterr().err
