"""What the reporting commands share: their common flags, and output that stays plain when it is piped."""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from pydelegate.options import parse_options

JSON_VERSION = 1
FAILED_CHECK = 1
GOOD, BAD, WARNING, HEADING, QUIET = "green", "bold red", "yellow", "bold", "dim"
_UNWRAPPED = 10_000  # a pipe has no width, and a line that is whole can be searched


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--options", action="append", default=[], help='for the delegate: "key:value;key:value"')
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_clock_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clock", type=float, metavar="MHZ", help="the NPU clock to plan and estimate for (default: the board's)"
    )


def delegate_options(args: argparse.Namespace) -> dict[str, str]:
    return parse_options(*args.options)


def plain(value: Any) -> Any:
    """Turn a report into dictionaries and lists. JSON has no infinity, so that becomes null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return plain(vars(value)) if dataclasses.is_dataclass(value) else value


def print_json(report: Any) -> None:
    """Print a report, or a list of them, each with the format's version."""

    def versioned(item: Any) -> Any:
        return {"version": JSON_VERSION, **plain(item)}

    print(json.dumps(list(map(versioned, report)) if isinstance(report, list) else versioned(report), indent=1))


def print_json_line(report: Any) -> None:
    """Print a report on one line, at once."""
    print(json.dumps({"version": JSON_VERSION, **plain(report)}), flush=True)


def text(content: str, style: str = "") -> Text:
    """Style a line for the terminal. It may hold users' names, so it is neither markup nor control codes."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in content), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]], numbers: Container[int] = ()) -> Table:
    """Build a table, with the columns in `numbers` set to the right."""
    result = Table(box=None, pad_edge=False, show_header=any(headings))
    for column, heading in enumerate(headings):
        result.add_column(text(heading), justify="right" if column in numbers else "left", overflow="fold")
    for row in rows:
        result.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def show(*parts: RenderableType) -> None:
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as captured:
        for part in parts:
            console.print(text(part) if isinstance(part, str) else part)
    for line in captured.get().splitlines():
        print(line.rstrip())


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Show progress on a terminal. It is drawn only when told, since a thread would disturb what is being timed."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, auto_refresh=False, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(label)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
