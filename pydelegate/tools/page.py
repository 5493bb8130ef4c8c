"""Draws a partition report as one web page, with no script and nothing to fetch. page.html is its template."""

from itertools import accumulate
from typing import NamedTuple

import jinja2

from pydelegate.tools import units, verdict, wording
from pydelegate.tools.lanes import assign_lanes
from pydelegate.tools.partition import NodeReport, PartitionReport, TensorInfo

_ROW = 24  # pixels
_CPU_ROW = 40  # room for two lines of its reason
_LANE = 16
_ALL_LANES = 260  # lanes close up to stay within this
_MARGIN = 14
_COLOURS = 6  # .p0 to .p5 in page.css


class _Row(NamedTuple):
    subject: NodeReport | TensorInfo
    colour: str
    label: str  # how its readers name it
    sources: list[int]  # earlier rows
    reads: str  # their labels, unless it reads only the row above

    @property
    def height(self) -> int:
        return _CPU_ROW if isinstance(self.subject, NodeReport) and not self.subject.delegated else _ROW


class _Edge(NamedTuple):
    colour: str
    path: str


class _Drawing(NamedTuple):
    rows: list[_Row]
    points: list[tuple[float, int]]  # one for each row
    edges: list[_Edge]
    width: int
    height: int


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
    return templates.get_template("page.html").render(
        report=report,
        drawings={subgraph: _draw(_rows(nodes)) for subgraph, nodes in subgraphs.items()},
        slowest=max((node.estimated_ms or 0 for node in report.nodes), default=0) or 1,
        longest_stage=max(
            (stage.estimated_ms for part in report.partition_details for stage in part.stages), default=1
        ),
        reason_numbers={reason.rule: number for number, reason in enumerate(report.reasons)},
        row_height=_ROW,
        cpu_row_height=_CPU_ROW,
        colour=_colour,
        units=units,
        verdict=verdict,
        wording=wording,
    )


def _colour(partition: int | None) -> str:
    return "cpu" if partition is None else f"p{partition % _COLOURS}"


def _rows(nodes: list[NodeReport]) -> list[_Row]:
    """Make a row for each node, and one for each input just before its first reader."""
    rows: list[_Row] = []
    row_of: dict[int, int] = {}  # by tensor
    for node in nodes:
        for tensor in node.inputs:
            if tensor.index not in row_of:
                row_of[tensor.index] = len(rows)
                rows.append(_Row(tensor, "input", "input", [], ""))
        sources = sorted({row_of[tensor.index] for tensor in node.inputs})
        reads = "" if sources == [len(rows) - 1] else ", ".join(rows[source].label for source in sources)
        row_of.update({tensor.index: len(rows) for tensor in node.outputs})
        rows.append(_Row(node, _colour(node.partition), str(node.index), sources, reads))
    return rows


def _draw(rows: list[_Row]) -> _Drawing:
    lanes = assign_lanes([row.sources for row in rows])
    spacing = min(_LANE, _ALL_LANES / (max(lanes) + 1))
    bottoms = list(accumulate(row.height for row in rows))
    points = [
        (round(_MARGIN + lane * spacing, 1), bottom - row.height // 2)
        for lane, bottom, row in zip(lanes, bottoms, rows, strict=True)
    ]
    edges = []
    for (x, y), row in zip(points, rows, strict=True):
        for source in row.sources:
            # Straight down the source's lane, then across just above the reader.
            (lane, top), bend = points[source], y - _ROW // 3
            path = f"M{lane} {top}V{y - _ROW}C{lane} {bend} {x} {bend - _ROW // 3} {x} {y}"
            edges.append(_Edge(rows[source].colour, path))
    return _Drawing(rows, points, edges, round(2 * _MARGIN + max(lanes) * spacing), bottoms[-1])
