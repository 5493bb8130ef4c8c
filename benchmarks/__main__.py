"""Measures speed as ratios, and prints the tables that docs/ holds. Exits 1 if a row is outside its limit."""

import argparse
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import goals, pages
from benchmarks.goals import Bound, Row, Setup, Unmeasured
from benchmarks.networks import SHARED, Model
from benchmarks.speeds import Speed, peak_rate, timed_instruction_sets
from pydelegate.host import runtime

KERNELS = "kernels"  # the one table that has no limits: it shows how near the kernels come to the peak rate


def _quantity(value: float, unit: str) -> str:
    return f"{value:{',.0f' if value >= 100 else '.3g'}} {unit}" if unit else f"{value:,}"


def _bound(bound: Bound) -> str:
    return " to ".join(f"{end:.4g}" for end in (bound if isinstance(bound, tuple) else [bound]))


def row_table(rows: list[Row]) -> Table:
    table = Table("What", "Ours", "Peer", "Ratio", "Goal", "Limit", "Holds", box=box.MARKDOWN)
    for row in rows:
        amounts = _quantity(row.ours, row.unit), f"{row.peer_name}: {_quantity(row.peer, row.unit)}"
        bounds = _bound(row.goal or row.limit), _bound(row.limit)
        table.add_row(row.what, *amounts, f"{row.ratio:.3f}", *bounds, "yes" if row.holds else "NO")
    return table


def kernel_table(speeds: dict[Model, Speed]) -> Table:
    table = Table("Kernels", "Model", "Inference", "To XNNPACK", "In the engine", "GMAC/s", "Of peak", box=box.MARKDOWN)
    for instruction_set in timed_instruction_sets():
        peak = peak_rate(instruction_set)
        for model, speed in speeds.items():
            times = speed.simulated[instruction_set]
            rate = speed.multiplications / times.device * 1000
            table.add_row(
                instruction_set.name,
                model.name,
                _quantity(times.invoke, "ms"),
                f"{times.invoke / speed.xnnpack.invoke:.2f}",
                _quantity(times.device, "ms"),
                f"{rate / 1e9:.0f}",
                f"{rate / peak:.0%} of {peak / 1e9:.0f}" if peak else "",
            )
    return table


def _text(table: Table) -> str:
    console = Console(width=160, color_system=None)
    with console.capture() as text:
        console.print(table)
    return text.get().strip()


def _groups() -> dict[str, list[str]]:
    """Give the tables that each argument of --only stands for."""
    modules = goals.module_names()
    return {
        "estimates": [name for name in modules if not goals.is_timed(name)],
        "timings": [*filter(goals.is_timed, modules), KERNELS],
        **{name: [name] for name in (*modules, KERNELS)},
    }


def _conditions(rounds: int) -> str:
    machine = f"{_processor()}, {len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}"
    return f"{machine}; Python {platform.python_version()}, LiteRT {runtime.version}; {rounds} rounds."


def _measured(name: str, setup: Setup) -> tuple[str, list[Row | Unmeasured]]:
    """Measure one table. Its text is empty if none of its rows can be measured here."""
    if name == KERNELS:
        return _text(kernel_table(setup.speeds)), []
    results = list(goals.measure(name, setup))
    rows = [result for result in results if isinstance(result, Row)]
    return _text(row_table(rows)) if rows else "", results


def main(arguments: Sequence[str] | None = None) -> int:
    groups = _groups()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=25, help="turns that each contender takes (default: 25)")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=groups,
        default=["estimates", "timings"],
        help="the tables to measure; `estimates` are all those that time nothing, and `timings` the others",
    )
    parser.add_argument("--write", action="store_true", help="also put each table in its place in docs/")
    args = parser.parse_args(arguments)
    if args.rounds < 1:
        parser.error("there must be at least 1 round")
    if runtime.name != "ai-edge-litert":
        parser.error(f"the peer is ai-edge-litert; {runtime.name} has much slower kernels on x86")
    if args.write and not SHARED.is_dir():
        parser.error(f"the docs' tables need the models in {SHARED}")

    results: list[Row | Unmeasured] = []
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(args.rounds, Path(folder))
        for name in dict.fromkeys(name for group in args.only for name in groups[group]):
            started = time.monotonic()
            text, own = _measured(name, setup)
            results += own
            if not text:
                continue
            if name in groups["timings"]:
                text += f"\n\n{_conditions(args.rounds)}"
            print(f"\n{name}, in {time.monotonic() - started:.0f} s\n{text}", flush=True)
            if args.write and not pages.write_block(name, text):
                print(f"No page in docs/ has a block for this: add {pages.opening(name)} and {pages.CLOSING}")
    if missing := [result.what for result in results if isinstance(result, Unmeasured)]:
        print(f"\nNot measured, since {SHARED} is absent: {'; '.join(missing)}.")
    if failed := [result.what for result in results if isinstance(result, Row) and not result.holds]:
        print(f"\nOutside their limits: {'; '.join(failed)}.")
    return 1 if failed else 0


def _processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


if __name__ == "__main__":
    sys.exit(main())
