"""Finds how quick one CPU core is, as a multiple of the Cortex-A76 that the planner models."""

import os
import subprocess
import sys
from pathlib import Path

from pydelegate.driver.clocks import given_cpu_speed
from pydelegate.driver.device import Device

_TIMEOUT_SECONDS = 30


def measure_cpu(device: Device) -> float | None:
    """Return None if it cannot be measured. A virtual board has the speed that it was given, and not this machine's.

    The work is done in a child, since the host may hold another TFLite, and would see XNNPACK announce itself.
    """
    if device.simulated:
        return given_cpu_speed(device)
    if not Path(sys.executable or "").name.startswith("python"):  # a frozen program, or a server that embeds Python
        return None
    try:
        paths = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
        child = subprocess.run(
            [sys.executable, "-m", "pydelegate.measure.cpu_layers", device.chip.name],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            env={**os.environ, "PYTHONPATH": paths},
            timeout=_TIMEOUT_SECONDS,
        )
        return float(child.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
