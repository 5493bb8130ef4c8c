"""Writes the tables of docs/internals/hazards.md, one for each chip, for `make docs`."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from pydelegate.npu.hazards import rk3576
from pydelegate.npu.hazards.table import REPORTS, Report


def with_table(page: str) -> str:
    tables = map(_table, (REPORTS, rk3576.REPORTS))
    return re.sub(r"(^\|.*\n)+", lambda _: next(tables), page, count=2, flags=re.MULTILINE)


def _table(reports: Mapping[int, Report]) -> str:
    lines = ["| # | Report | Simulator | Tolerated in others' streams | In ours too | Notes |", "|---" * 6 + "|"]
    for number, report in reports.items():
        ours = ". ".join(f"{shown.case}, as in `{shown.capture}`" for shown in report.ours)
        lines.append(
            f"| {number} | {report.reported} | {report.treatment.value} | {report.tolerated} | {ours} | {report.note} |"
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_table(path.read_text()))
