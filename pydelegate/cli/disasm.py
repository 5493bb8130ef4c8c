"""List the register streams of a .tflite model as pydelegate compiles it, of a capture, or of a .rknn file."""

import argparse
import textwrap
from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.text import Text

from pydelegate.cli import path_argument, report
from pydelegate.errors import InputError
from pydelegate.npu.registers import DPU
from pydelegate.streams.diff import TaskDifference, diff_tasks
from pydelegate.streams.listing import UNKNOWN, ListedCommand, ListedTask
from pydelegate.tools import units
from pydelegate.tools.disasm import Disassembly, disassemble_all

_HEXADECIMAL_FROM = 1 << 20  # larger values are addresses or bit patterns
_NEWLINE = Text("\n")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Both append to one list, so that the two sides of a diff stand in the order typed.
    parser.add_argument(
        "files", action="append", type=path_argument, metavar="FILE", help="a .tflite, .npz or .rknn file"
    )
    parser.add_argument(
        "--diff",
        dest="files",
        action="append",
        type=path_argument,
        metavar="OTHER",
        help="show only the fields that differ",
    )
    parser.add_argument("--ignore-addresses", action="store_true", help="with --diff: leave out buffer addresses")
    parser.add_argument("--summary", action="store_true", help="one line for each task, without its registers")
    report.add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if len(args.files) > 2:
        raise InputError("--diff compares two files, so give it once")
    listing, *others = disassemble_all(args.files, report.delegate_options(args))
    if others:
        differences = diff_tasks(listing.single_core_tasks, others[0].single_core_tasks, args.ignore_addresses)
        if args.json:
            report.print_json({"left": listing.file, "right": others[0].file, "differences": differences})
        else:
            report.show(_NEWLINE.join(_diff_lines(listing, others[0], differences, args.summary)))
    elif args.json:
        fields = vars(listing).copy()
        jobs, counts = fields.pop("jobs"), fields.pop("rknn")
        report.print_json(fields | _totals(listing.tasks) | (vars(counts) if counts else {}) | {"jobs": jobs})
    else:
        report.show(_NEWLINE.join(_heading_lines(listing)))
        for job in listing.jobs:
            report.show("", report.text(f"{job.name}: {units.counted(len(job.tasks), 'task')}", report.HEADING))
            for task in job.tasks:
                _show_task(task, args.summary)
    return 0


def _totals(tasks: list[ListedTask]) -> dict[str, int]:
    return {
        "tasks": len(tasks),
        "commands": sum(len(task.commands) for task in tasks),
        "hazards": sum(len(task.hazards) for task in tasks),
    }


def _heading_lines(listing: Disassembly) -> Iterator[Text]:
    yield report.text(listing.file, report.HEADING)
    yield report.text(f"From {listing.producer}, for {listing.target} on the {listing.chip.upper()}. {listing.note}")
    totals = _totals(listing.tasks)
    yield report.text(", ".join(units.counted(count, noun.removesuffix("s")) for noun, count in totals.items()))
    if counts := listing.rknn:
        yield report.text(
            f"On one core: {counts.single_core_tasks} tasks, {counts.single_core_commands} commands. "
            f"Operators: {', '.join(counts.operators)}"
        )


def _show_task(task: ListedTask, summary_only: bool) -> None:
    notes = [task.node, f"{len(task.commands)} commands"]
    notes += [f"estimated {task.estimated_ms:.3f} ms"] if task.estimated_ms else []
    line = report.text(f"task {task.index}: {task.summary} ", "" if summary_only else report.HEADING)
    lines = [line + report.text(f"({'; '.join(filter(None, notes))})", report.QUIET)]
    lines += [report.text(f"  HAZARD {hazard}", report.BAD) for hazard in task.hazards]
    if task.undecoded and task.undecoded not in task.hazards:
        lines.append(report.text(f"  not simulated: {task.undecoded}", report.WARNING))
    report.show(*lines)
    if not summary_only:
        print("\n".join(_command_lines(task.commands)))


def _number(value: int | None) -> str:
    if value is None:
        return "unset"
    return f"{value:#x}" if value >= _HEXADECIMAL_FROM else str(value)


def _command_lines(commands: Iterable[ListedCommand]) -> Iterator[str]:
    """List a task's commands. Fields that are zero are left out, and a lookup table's entries are run together."""
    for name, run_of_commands in groupby(commands, key=lambda command: command.name):
        same = list(run_of_commands)
        if name == DPU.LUT_ACCESS_DATA.name and len(same) > 1:
            yield f"    {same[0].address:04x} {name} x{len(same)}"
            entries = " ".join(str(command.fields["lut_access_data"]) for command in same)
            yield textwrap.indent(textwrap.fill(entries, 100), " " * 9)
            continue
        for command in same:
            fields = [f"{field}={_number(value)}" for field, value in command.fields.items() if value]
            if name == UNKNOWN:
                fields = [f"target={command.target:#06x}"]
            yield f"    {command.address:04x} {name:32} {command.value:08x}  {' '.join(fields)}".rstrip()


def _diff_lines(
    left: Disassembly, right: Disassembly, differences: list[TaskDifference], summary_only: bool
) -> Iterator[Text]:
    yield report.text(f"- {left.file}: {units.counted(len(left.single_core_tasks), 'task')}", "red")
    yield report.text(f"+ {right.file}: {units.counted(len(right.single_core_tasks), 'task')}", "green")
    if left.chip != right.chip:
        yield Text(f"They are for different chips: the {left.chip.upper()} and the {right.chip.upper()}.")
    for difference in differences:
        yield Text()
        if difference.left is not None:
            yield report.text(f"- task {difference.left}: {difference.left_summary}", "red")
        if difference.right is not None:
            yield report.text(f"+ task {difference.right}: {difference.right_summary}", "green")
        for field in () if summary_only else difference.fields:
            yield Text(f"    {field.register}.{field.field}: {_number(field.left)} -> {_number(field.right)}")
    fields = units.counted(sum(len(difference.fields) for difference in differences), "field")
    yield Text()
    yield Text(
        f"Differences: {units.counted(len(differences), 'task')}, {fields}." if differences else "No differences."
    )
