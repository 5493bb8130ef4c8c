"""Lowering: each node becomes layers that the NPU's pipelines can run, at any size."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydelegate.compiler.ir.layers import ScheduledTask
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.lower.alarms import lower_alarm
from pydelegate.compiler.lower.boundary import Crossing, cross_in, cross_out, place_output
from pydelegate.compiler.lower.builder import Builder, ImageForm
from pydelegate.compiler.lower.relayout import Placed
from pydelegate.compiler.passes.overflows import values_to_watch
from pydelegate.compiler.refusals import Blame
from pydelegate.compiler.rewrites.edges import Edges
from pydelegate.compiler.rewrites.siblings import merge_siblings
from pydelegate.compiler.target import Target


@dataclass(frozen=True)
class Lowered:
    layers: list[ScheduledTask]
    inputs: list[Crossing]
    outputs: list[Crossing]
    alarms: list[Crossing]
    edges: Edges
    places: Mapping[Value, Placed]  # of every result that the host reads

    @property
    def boundary(self) -> list[View]:
        """What the host reads and writes."""
        inputs, alarms = ([crossing.view for crossing in each] for each in (self.inputs, self.alarms))
        return list(dict.fromkeys([*inputs, *(placed.view for placed in self.places.values()), *alarms]))


def lower(edges: Edges, images: Mapping[Value, ImageForm], target: Target) -> Lowered:
    """Lower every node. The results of one that fails pass for inputs, so that those after it are still tried."""
    builder, blame, places = Builder(target, images), Blame(), {}
    fetched = edges.fetched
    sliced = [value for value, parts in fetched.items() if sum(part.span.size for part in parts) < value.size]
    watched = values_to_watch(edges.core, sliced)
    alarms: list[Crossing] = []
    for node in merge_siblings(edges.core, target).nodes:
        with blame.on(node.origins):
            builder.begin(node.origins, frozenset(node.strategies))
            node.op.lower(builder, node)
            for value in filter(watched.__contains__, node.outputs):
                alarms += lower_alarm(builder, value)
    by_rows = {run.part.source for host in edges.head for run in host.runs}
    strategies = {part.source: frozenset([host.strategy]) for host in edges.head for part in host.parts}
    for value, parts in fetched.items():
        with blame.on(edges.origins[value]):
            builder.begin(edges.origins[value], strategies.get(value, frozenset()))
            places[value] = place_output(builder, value, parts, value in by_rows)
    blame.settle()
    inputs = [
        crossing
        for value, view in builder.inputs.items()
        for crossing in cross_in(value, view, images.get(value), edges.parts_of_input(value))
    ]
    outputs = [
        cross_out(value, part, places[part.source])
        for value, parts in edges.outputs.items()
        for part in parts
        if part.source in places
    ]
    return Lowered(builder.entries, inputs, outputs, alarms, edges, places)
