"""Show which nodes of a model run on the NPU, and why the others do not. No board is needed."""

import argparse
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich.text import Text

from pydelegate.cli import notice, path_argument, report
from pydelegate.errors import InputError
from pydelegate.tools import units, verdict, wording
from pydelegate.tools.alternatives import partition_with_alternatives
from pydelegate.tools.jobs import with_clock
from pydelegate.tools.page import render_page
from pydelegate.tools.partition import NodeReport, PartitionReport, partition


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=path_argument, metavar="MODEL", help="a .tflite file")
    report.add_report_arguments(parser)
    report.add_clock_argument(parser)
    parser.add_argument("--summary", action="store_true", help="leave out the list of nodes")
    parser.add_argument("--no-alternatives", action="store_true", help="save time: plan with no other options")
    parser.add_argument("--html", type=path_argument, metavar="FILE", help="also write a page that draws the graph")
    parser.add_argument("--min-macs", type=float, default=0, metavar="PERCENT", help="exit 1 below this NPU share")


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.min_macs <= 100:
        raise InputError(f"--min-macs takes a percentage from 0 to 100, not {args.min_macs:g}")
    if args.html:
        _check_page(args.html, args.model)
    options = with_clock(report.delegate_options(args), args.clock)
    if args.no_alternatives:
        result = partition(args.model, options)
    else:
        with report.progress_bar("Planning alternatives") as progress:
            result = partition_with_alternatives(args.model, options, progress)
    if args.html:
        args.html.write_text(render_page(result), "utf-8", errors="replace")
    if args.json:
        report.print_json(result)
    else:
        _show_summary(result)
        if not args.summary:
            headings = ("Node", "Operation", "Result", "MACs", "Where", "Est. ms", "Note")
            reasons = wording.reason_numbers(result)
            rows = (_node_row(node, reasons) for node in result.nodes)
            report.show("", report.table(headings, rows, numbers=(0, 3, 5)))
    if result.macs_percent < args.min_macs:
        notice(f"the NPU takes {units.share(result.macs_percent, 100)} of the MACs, below {args.min_macs:g}%")
        return report.FAILED_CHECK
    return 0


def _check_page(page: Path, model: Path) -> None:
    """Refuse a page that cannot be written, before the work is done and without touching a page that is there."""
    if page.suffix == ".tflite" or (page.exists() and model.exists() and page.samefile(model)):
        raise InputError(f"--html would write over the model {page}; give the page a name of its own")
    try:
        if not os.path.lexists(page):
            tempfile.TemporaryFile(dir=page.parent).close()
        elif not page.is_fifo():  # closing a pipe would end its reader
            page.open("a").close()
    except OSError as error:
        raise InputError(f"cannot write the page {page}: {error.strerror}") from None


def _show_summary(result: PartitionReport) -> None:
    turned_off = (report.text(line, report.WARNING) for line in wording.turned_off(result.turned_off))
    report.show(report.text(result.model, report.HEADING), wording.setting(result), *turned_off, "")
    if result.nodes:
        _show_verdict(result)
    if not result.partitions:
        report.show(report.text(wording.nothing_delegated(result), report.WARNING))
    if result.alternatives:
        rows = [verdict.alternative_cells(result, alternative) for alternative in result.alternatives]
        report.show("", report.table(verdict.ALTERNATIVE_HEADINGS, rows, verdict.ALTERNATIVE_NUMBERS))
    elif result.alternatives is not None:
        report.show("", verdict.NO_ALTERNATIVE)
    if result.reasons:
        _show_reasons(result)
    if result.partitions:
        _show_partitions(result)


def _show_verdict(result: PartitionReport) -> None:
    pays = result.estimated_total_ms < result.estimated_cpu_only_ms
    report.show(report.text(verdict.verdict(result), report.GOOD if pays else report.WARNING))
    report.show(verdict.on_four_cores(result), report.table(("", "", ""), verdict.shares(result), numbers=(1,)))


def _show_reasons(result: PartitionReport) -> None:
    report.show("", report.text(wording.REASONS_TITLE, report.HEADING))
    for rank, reason in enumerate(result.reasons, 1):
        report.show(report.text(f"{rank}. {wording.tally(reason.ops)}: {wording.reason_costs(reason)}", report.WARNING))
        report.show(report.table(("", ""), ((f"   {label}", line) for label, line in wording.explanation(reason))))


def _show_partitions(result: PartitionReport) -> None:
    report.show("", report.table(("", "", ""), wording.headlines(result), numbers=(1,)))
    if result.partitions > 1:
        rows = [wording.partition_cells(result, part) for part in result.partition_details]
        report.show("", report.table(wording.PARTITION_HEADINGS, rows, wording.PARTITION_NUMBERS))
    if result.cores > 1:
        report.show("", report.text(wording.STAGES_TITLE, report.HEADING))
        headings = (*wording.STAGE_HEADINGS, "Core", "Tasks", "Est. ms", "Nodes")
        report.show(report.table(headings, _stage_rows(result), numbers=(1, 3, 4, 5)))


def _stage_rows(result: PartitionReport) -> Iterator[list[str]]:
    for part in result.partition_details:
        for number, stage in enumerate(part.stages):
            for work in stage.cores:
                first = [""] * len(wording.STAGE_HEADINGS) if work.core else wording.stage_cells(part, number)
                yield [
                    *first,
                    str(work.core),
                    str(work.tasks),
                    f"{work.estimated_ms:.3f}",
                    units.ranges(list(work.nodes)),
                ]


def _node_row(node: NodeReport, reasons: Mapping[tuple[int, int], int]) -> list[str | Text]:
    if node.delegated:
        note = "" if node.time_ms else wording.why_no_time(node)
    else:
        note = f"reason {reasons[node.subgraph, node.index]}: {node.value}"
    return [
        wording.node_number(node.subgraph, node.index),
        f"{node.op} {node.detail}".strip(),
        wording.result_shapes(node),
        units.macs(node.macs) if node.macs else "",
        report.text(wording.place(node.partition), report.GOOD if node.delegated else report.WARNING),
        f"{node.time_ms:.3f}" if node.time_ms else "",
        note,
    ]
