"""Writes the table of docs/internals/hazards.md, for `make docs`."""

import re
import sys
from pathlib import Path

from pydelegate.npu.hazards.table import REPORTS


def with_table(page: str) -> str:
    lines = ["| # | Report | Simulator | Tolerated in others' streams | In ours too | Notes |", "|---" * 6 + "|"]
    for number, report in REPORTS.items():
        ours = ". ".join(f"{shown.case}, as in `{shown.capture}`" for shown in report.ours)
        lines.append(
            f"| {number} | {report.reported} | {report.treatment.value} | {report.tolerated} | {ours} | {report.note} |"
        )
    return re.sub(r"(^\|.*\n)+", lambda _: "\n".join(lines) + "\n", page, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_table(path.read_text()))
