"""Draws a partition report as one web page, with no script and nothing to fetch. page.html is its template."""

from collections import Counter
from typing import NamedTuple

import jinja2

from pydelegate.tools import units, verdict, wording
from pydelegate.tools.folding import Row, fold
from pydelegate.tools.lanes import assign_lanes
from pydelegate.tools.partition import NodeReport, PartitionReport

_COLOURS = 6  # .p0 to .p5 in page.css
_LONGEST_OPEN_TABLE = 12  # rows; a longer table starts closed, so that the graph stays near


class _Edge(NamedTuple):
    """A line down its source's lane, and then across to its reader. Rows count from 1, as a CSS grid's do."""

    colour: str
    source_row: int
    reader_row: int
    source_lane: int
    reader_lane: int


class _Drawing(NamedTuple):
    rows: list[Row]
    lanes: list[int]  # one for each row
    edges: list[_Edge]


def render_page(report: PartitionReport) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,  # names come from users' models
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    subgraphs: dict[int, list[NodeReport]] = {}
    for node in report.nodes:
        subgraphs.setdefault(node.subgraph, []).append(node)
    drawings = {subgraph: _draw(fold(nodes, report.estimated_total_ms)) for subgraph, nodes in subgraphs.items()}
    rows = [row for drawing in drawings.values() for row in drawing.rows]
    return templates.get_template("page.html").render(
        report=report,
        drawings=drawings,
        bars=[row for row in rows if row.time_ms],
        slowest=max((row.time_ms for row in rows), default=0) or 1,
        stages=[stage for part in report.partition_details for stage in part.stages],
        longest_open_table=_LONGEST_OPEN_TABLE,
        anchors={(node.subgraph, node.index): _anchor(row) for row in rows for node in row.nodes},
        reason_numbers=wording.reason_numbers(report),
        anchor=_anchor,
        colour=_colour,
        row_colour=_row_colour,
        folded=_folded,
        units=units,
        verdict=verdict,
        wording=wording,
    )


def _anchor(row: Row) -> str:
    return f"node-{row.nodes[0].subgraph}-{row.nodes[0].index}"


def _colour(partition: int | None) -> str:
    return "cpu" if partition is None else f"p{partition % _COLOURS}"


def _row_colour(row: Row) -> str:
    return _colour(row.nodes[0].partition) if row.nodes else "input"


def _folded(row: Row) -> str:
    """Name the operations that are folded into a row."""
    return wording.tally(Counter(node.op for node in row.nodes[1:]))


def _draw(rows: list[Row]) -> _Drawing:
    numbers = {row: number for number, row in enumerate(rows)}
    sources = [[numbers[source] for source in row.sources] for row in rows]
    lanes = assign_lanes(sources)
    edges = [
        _Edge(_row_colour(rows[source]), source + 1, reader + 1, lanes[source], lanes[reader])
        for reader, reads in enumerate(sources)
        for source in reads
    ]
    return _Drawing(rows, lanes, edges)
