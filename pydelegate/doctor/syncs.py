"""Times the kernel's cache maintenance, by which a buffer passes to the NPU and back. No plan depends on it."""

import statistics
import time
from collections.abc import Iterator

from pydelegate.driver.base import Driver
from pydelegate.npu.abi import PAGE_BYTES
from pydelegate.npu.measurements import Measurement

_RUNS = 15
_SIZES = {"a page": PAGE_BYTES, "2 MiB": 1 << 21}


def measure_syncs(driver: Driver) -> Iterator[Measurement]:
    for name, size in _SIZES.items():
        to_npu, from_npu = _sync_ms(driver, size)
        yield Measurement(f"sync of {name} to the NPU", "ms", to_npu)
        yield Measurement(f"sync of {name} from the NPU", "ms", from_npu)


def _sync_ms(driver: Driver, size: int) -> tuple[float, float]:
    to_npu, from_npu = [], []
    buffer = driver.allocate(size)
    try:
        mapping = driver.map(buffer)
        for value in range(_RUNS):
            driver.begin_write(buffer)
            mapping.fill(value)  # every line is dirty, as an input's are
            started = time.perf_counter()
            driver.end_write(buffer)
            to_npu.append((between := time.perf_counter()) - started)
            driver.begin_read(buffer, jobs=0)
            from_npu.append(time.perf_counter() - between)
            driver.end_read(buffer)
    finally:
        driver.free(buffer)
    return 1000 * statistics.median(to_npu), 1000 * statistics.median(from_npu)
