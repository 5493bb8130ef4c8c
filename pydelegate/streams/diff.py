"""Compares two listings, task by task and field by field."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest

from pydelegate.npu.registers import CNA, DPU, DPU_RDMA, PC, PPU, PPU_RDMA
from pydelegate.npu.rk3576 import registers as rk3576
from pydelegate.streams.listing import UNKNOWN, ListedTask

# Where buffers happen to lie: these differ between any two producers.
_ADDRESSES = {
    register.name
    for register in (
        PC.BASE_ADDRESS,
        CNA.FEATURE_DATA_ADDR,
        CNA.DCOMP_ADDR0,
        DPU.DST_BASE_ADDR,
        DPU_RDMA.SRC_BASE_ADDR,
        DPU_RDMA.BS_BASE_ADDR,
        DPU_RDMA.BN_BASE_ADDR,
        DPU_RDMA.EW_BASE_ADDR,
        rk3576.DPU_RDMA.BS_SCALAR_ADDR,
        rk3576.DPU_RDMA.BN_SCALAR_ADDR,
        PPU.DST_BASE_ADDR,
        PPU_RDMA.SRC_BASE_ADDR,
    )
}


@dataclass(frozen=True)
class FieldDifference:
    register: str
    field: str
    left: int | None  # None where that side never sets the register
    right: int | None


@dataclass(frozen=True)
class TaskDifference:
    left: int | None  # the tasks' indices; None where the other side has no counterpart
    right: int | None
    left_summary: str | None
    right_summary: str | None
    fields: tuple[FieldDifference, ...]


def diff_tasks(
    left: Sequence[ListedTask], right: Sequence[ListedTask], ignore_addresses: bool = False
) -> list[TaskDifference]:
    """List the tasks that differ. They are paired by their outlines, so that one extra task does not shift the rest."""
    differences = []
    for one, other in _pairs(left, right):
        fields = _diff_fields(one, other) if one and other else []
        fields = [field for field in fields if not (ignore_addresses and field.register in _ADDRESSES)]
        if fields or not (one and other):
            differences.append(
                TaskDifference(
                    left=one.index if one else None,
                    right=other.index if other else None,
                    left_summary=one.summary if one else None,
                    right_summary=other.summary if other else None,
                    fields=tuple(fields),
                )
            )
    return differences


def _pairs(
    left: Sequence[ListedTask], right: Sequence[ListedTask]
) -> Iterator[tuple[ListedTask | None, ListedTask | None]]:
    ones, others = ([task.outline for task in side] for side in (left, right))
    for _, start, stop, other_start, other_stop in SequenceMatcher(None, ones, others, autojunk=False).get_opcodes():
        yield from zip_longest(left[start:stop], right[other_start:other_stop])


def _diff_fields(left: ListedTask, right: ListedTask) -> list[FieldDifference]:
    ones, others = _settings(left), _settings(right)
    return [
        FieldDifference(*key, ones.get(key), others.get(key))
        for key in ones | others
        if ones.get(key, 0) != others.get(key, 0)
    ]


def _settings(task: ListedTask) -> dict[tuple[str, str], int]:
    """Collect every field that the task starts with. Each lookup-table entry that it uploads counts as one."""
    settings = {}
    entries = 0
    for command in task.inherited + task.commands:
        if command.name == DPU.LUT_ACCESS_DATA.name:
            settings[command.name, f"entry {entries}"] = command.fields["lut_access_data"]
            entries += 1
        elif command.fields:
            settings.update({(command.name, field): value for field, value in command.fields.items()})
        elif command.name == UNKNOWN:
            settings[f"{command.target:#06x}:{command.address:#06x}", "value"] = command.value
    return settings
