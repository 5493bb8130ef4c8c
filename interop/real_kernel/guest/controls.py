"""Lets a scenario give the NPU faults, and see what it did, through files in a folder that both sides share."""

from collections import Counter
from pathlib import Path

HANG_ONCE = "hang-once"  # the next task hangs
DEAD_CORE = "dead-core-{}"
HOLD = "hold"  # no task ends while this file exists
_EVENTS = "events"


def take_hang(shared: Path, core: int) -> bool:
    """Tell whether the task that is starting on this core must hang."""
    if (shared / HANG_ONCE).exists():
        (shared / HANG_ONCE).unlink()
        return True
    return (shared / DEAD_CORE.format(core)).exists()


def record(shared: Path, event: str, core: int, detail: str = "") -> None:
    with (shared / _EVENTS).open("a") as file:
        print(event, core, detail, file=file)


def count_by_core(shared: Path, event: str) -> Counter[int]:
    return Counter(cores_of(shared, event))


def cores_of(shared: Path, event: str) -> list[int]:
    """List the core of each task that has had this event, which is "start" or "hang"."""
    lines = (shared / _EVENTS).read_text().splitlines() if (shared / _EVENTS).exists() else []
    return [int(line.split()[1]) for line in lines if line.startswith(event)]
