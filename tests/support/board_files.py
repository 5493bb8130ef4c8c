"""Files as `doctor --json` prints them, for boards with made-up times."""

import json
from dataclasses import asdict, replace

from pydelegate.npu import measurements
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.timing import stock_timing

ONE_CORE = ("job", "task", "table upload", "memory", "multiplications")
THREE_CORES = ("job on 3 cores", "memory on 3 cores")


def timing_with(kernel, **fields):
    return replace(stock_timing(KernelDriver(kernel)), is_measured=True, **fields)


def report_of(kernel, names=(*ONE_CORE, "CPU core"), **fields):
    """The fields are those of the board's Timing."""
    figures = {name: measurements.expected(name, timing_with(kernel, **fields)) for name in names}
    return {
        "version": 1,
        "compatible": ["radxa,rock-5b", "rockchip,rk3588"],
        "target": kernel,
        "simulated": False,
        "measurements": list(map(asdict, measurements.as_measurements(figures, timing_with(kernel)))),
    }


def board_file(folder, report):
    path = folder / "board.json"
    path.write_text(json.dumps(report))
    return path
