"""The node that stands in TFLite's graph for one partition."""

from contextlib import suppress
from functools import partial
from time import perf_counter

from pydelegate.compiler.plan import Partition, Plan
from pydelegate.compiler.refusals import Rule
from pydelegate.delegate.context import OMITTED, Pointer, TensorForm, Values, form_of, set_form, view
from pydelegate.delegate.cpu.shapes import Shapes, prepare_shapes
from pydelegate.delegate.notices import notify
from pydelegate.delegate.segments import NpuSegment, Segment, SegmentChain
from pydelegate.delegate.session import LoadError
from pydelegate.delegate.signals import Interrupted, interruptibly
from pydelegate.delegate.subgraph import NodeGroup, Subgraph
from pydelegate.graph import Graph
from pydelegate.program import Program

_NO_ROOM = Rule("A partition must fit the NPU's memory.", "Use smaller inputs or free memory.")


class _InPlace:
    """Runs a segment on TFLite's own memory."""

    def __init__(self, segment: Segment) -> None:
        self.segment, self._indices = segment, segment.reads + segment.writes
        self._addresses: list[Pointer] = []
        self._memory: Values = {}

    def run(self, context: Pointer) -> bool:
        tensors = context.tensors
        addresses = [tensors[index].data for index in self._indices]
        if addresses != self._addresses:  # they move when TFLite allocates, and inside loops
            self._memory, self._addresses = {index: view(tensors[index]) for index in self._indices}, addresses
        return self.segment.run(self._memory)


class Kernel:
    """Runs one partition: at first as one program, and after a resize as any mix of programs and CPU nodes."""

    def __init__(self, subgraph: Subgraph, group: NodeGroup) -> None:
        self._subgraph, self._group = subgraph, group
        self._made = [i for node in group.nodes if node.index in group.own for i in node.outputs if i != OMITTED]
        # All that can change under a compiled program is the form of what it is given.
        self._planned_for: list[TensorForm] | None = None
        if not subgraph.provisional:
            self._planned_for = [subgraph.forms[index] for index in group.given]
        self._results = {index: subgraph.forms[index] for index in self._made}
        self._as_claimed = True  # the forms are still those that the nodes were claimed for
        self._programs: list[Program] = []
        self._sandboxes: list[Shapes] = []
        self._work: _InPlace | None = None
        self._reference: _InPlace | None = None

    def prepare(self, context: Pointer) -> None:
        start = perf_counter()
        forms, shapes = [form_of(context.tensors[index]) for index in self._group.given], None
        if forms != self._planned_for:
            self.close()
            self._planned_for, self._as_claimed = None, False
            shapes = self._new_shapes(context)
            self._results = {index: form_of(shapes.sandbox.tensors[index]) for index in self._made}
            self._planned_for = forms
        for index, form in self._results.items():  # inner ones too, since another kernel may compute sizes from them
            set_form(context, index, form)
        if self._work is None:
            with suppress(Interrupted):  # TFLite will not ask again, so the compile is left to the next invoke
                self._work = self._load(context, shapes, patient=False)
        self._subgraph.state.compile_seconds += perf_counter() - start

    def invoke(self, context: Pointer) -> None:
        start = perf_counter()
        self._work = self._work or self._load(context, None, patient=True)
        if self._subgraph.is_amended:  # only now, since the sizes before may have been placeholders
            self._subgraph.say_if_idle()
        if not self._work.run(context):
            self._note_overflow()
            self._reference = self._reference or _InPlace(self.on_cpu(context))
            self._reference.run(context)
        self._subgraph.state.invoke_seconds += perf_counter() - start

    def on_cpu(self, context: Pointer) -> SegmentChain:
        """Put all the nodes on TFLite's own kernels, for any memory. The result serves until the next resize."""
        return SegmentChain(self._new_shapes(context).sandbox, self._group.nodes, self._group.outputs)

    def close(self) -> None:
        self._work = self._reference = None
        self._unload()
        while self._sandboxes:
            self._sandboxes.pop().close()

    def _new_shapes(self, context: Pointer) -> Shapes:
        group, subgraph = self._group, self._subgraph
        shapes = prepare_shapes(context, group.nodes, group.given, subgraph.follows_inputs, subgraph.composites)
        self._sandboxes.append(shapes)
        return shapes

    def _load(self, context: Pointer, shapes: Shapes | None, patient: bool) -> _InPlace:
        """Load the programs, compiling if need be. Unless `patient`, a host's signal handler may raise Interrupted."""
        group, planner = self._group, self._subgraph.planner
        try:
            if self._as_claimed and group.partition:
                return _InPlace(self._load_partition(group.partition))
            shapes = shapes or self._new_shapes(context)
            # If as claimed, TFLite grouped the nodes otherwise than the plan, which found them worth claiming.
            work = partial(planner.plan, self._graph(shapes), "all" if self._as_claimed else None)
            return self._adopt(shapes, work() if patient else interruptibly(work))
        except LoadError as error:
            notify(f"{len(group.own)} nodes run on the CPU: {error}")
            self._unload()
            shapes = shapes or self._new_shapes(context)
            graph = self._graph(shapes)
            refusals = {operation.index: _NO_ROOM.refusal(str(error)) for operation in graph.operations}
            return self._adopt(shapes, Plan(graph, planner.settings, (), refusals))

    def _graph(self, shapes: Shapes) -> Graph:
        """Build the graph to compile. It has another kernel's node only where the compiler must still fold that."""
        group = self._group
        nodes = [n for n in group.nodes if n.index in group.own or not all(map(shapes.is_constant, n.outputs))]
        return shapes.graph(nodes, [index for index in group.outputs if not shapes.is_constant(index)])

    def _adopt(self, shapes: Shapes, plan: Plan) -> _InPlace:
        """Switch to a new plan for this kernel's graph: its programs, and TFLite's kernels for the rest."""
        programs = [self._load_partition(partition) for partition in plan.partitions]
        self._subgraph.amend(self._group, plan)
        return _InPlace(SegmentChain(shapes.sandbox, self._group.nodes, self._group.outputs, programs))

    def _load_partition(self, partition: Partition) -> NpuSegment:
        self._subgraph.session.load(partition.program)
        self._programs.append(partition.program)
        return NpuSegment(self._subgraph.state, self._subgraph.session, partition)

    def _unload(self) -> None:
        while self._programs:
            self._subgraph.session.unload(self._programs.pop())

    def _note_overflow(self) -> None:
        self._subgraph.state.overflows += 1
        if not self._subgraph.has_overflowed:
            self._subgraph.has_overflowed = True
            notify(
                f"the partition that ends at node {max(self._group.own)} met a value that half precision cannot hold "
                "(past 65504, or NaN). Whenever that happens, the CPU computes the partition again; fp16:0 avoids it"
            )
