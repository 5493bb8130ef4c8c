"""Tells how much more memory this process can take before Linux kills something."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Controller(NamedTuple):
    """Where one version of cgroups keeps its figures."""

    name: str  # as /proc/self/cgroup lists it
    folder: str
    limit: str
    usage: str
    cache: tuple[str, str]  # in memory.stat: file pages, which the kernel can drop


_CONTROLLERS = (
    _Controller("", "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    _Controller(
        "memory",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def available_bytes(root: Path = Path("/")) -> int | None:
    """The least of the machine's available memory and the room in each enclosing cgroup, or None if none is known.

    Swap does not count, since the NPU's buffers cannot be swapped out.
    """
    machine = _figure(_read(root / "proc/meminfo"), "MemAvailable:")
    figures = [] if machine is None else [machine * 1024]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, names, group = line.split(":", 2)
        for controller in _CONTROLLERS:
            if controller.name in names.split(","):
                figures += _room_in_groups(root / controller.folder, PurePosixPath(group.lstrip("/")), controller)
    return min(figures, default=None)


def _room_in_groups(top: Path, group: PurePosixPath, controller: _Controller) -> Iterator[int]:
    """Yield the room under each limit from the group up. In a container, the top folder is the container's own."""
    for folder in (top / each for each in (group, *group.parents)):
        limit = _read(folder / controller.limit).strip()
        if limit.isdecimal():
            statistics = _read(folder / "memory.stat")
            cache = sum(_figure(statistics, name) or 0 for name in controller.cache)
            yield max(int(limit) - int(_read(folder / controller.usage) or 0) + cache, 0)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _figure(text: str, name: str) -> int | None:
    found = re.search(rf"^{name} +(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None
