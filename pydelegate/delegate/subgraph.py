"""Decides which nodes of one TFLite subgraph to claim."""

import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

from pydelegate._shim import ffi, lib
from pydelegate.compiler.plan import Partition, Plan
from pydelegate.delegate.context import (
    OMITTED,
    Pointer,
    TfLiteNode,
    address,
    allows_half_precision,
    form_of,
    inputs_of,
    integers,
    read_nodes,
    subgraph_outputs,
)
from pydelegate.delegate.cpu.shapes import FREE_SIZE, survey_shapes
from pydelegate.delegate.idle import awaits_subgraphs, idle_notice
from pydelegate.delegate.notices import log_decisions
from pydelegate.delegate.planner import SubgraphPlanner, kept_by_option, notify_once
from pydelegate.delegate.record import PlanRecord
from pydelegate.delegate.session import Session
from pydelegate.delegate.signals import interruptibly
from pydelegate.delegate.state import DelegateState
from pydelegate.driver.base import Dispatch
from pydelegate.errors import PydelegateError
from pydelegate.program import Program

_sessions: weakref.WeakValueDictionary[tuple[DelegateState, int], Session] = weakref.WeakValueDictionary()


def unload_programs(state: DelegateState) -> None:
    """Free the NPU memory of a delegate whose interpreters are idle. Their next invoke loads each program again."""
    for (owner, _), session in list(_sessions.items()):
        if owner is state:
            session.close()


def dispatch_of(state: DelegateState, program: Program) -> Dispatch:
    """Return how a delegate submits one of its programs: as it passed the check, or else as the options say."""
    found = (session.dispatches.get(program) for (owner, _), session in list(_sessions.items()) if owner is state)
    return next(filter(None, found), Dispatch(state.options.cores))


@dataclass(frozen=True)
class NodeGroup:
    """The nodes that TFLite has put in one kernel, and all that it takes to compute them anew."""

    own: frozenset[int]
    nodes: list[
        TfLiteNode
    ]  # in execution order, with those that work out constants and sizes for them, whoever has those
    given: list[int]  # the tensors that they read and do not make, but for the model's constants
    outputs: list[int]
    partition: Partition | None  # if the plan grouped them alike


class Subgraph:
    """Plans a subgraph, and serves its kernels. Raises Interrupted if a host's signal handler raises in the compile."""

    def __init__(self, state: DelegateState, context: Pointer) -> None:
        self.state = state
        self.has_overflowed = False
        # The subgraphs of an interpreter share this, and no other interpreter that may run at the same time does.
        interpreter = address(context.GetExternalContext(context, lib.kTfLiteCpuBackendContext))
        self.session = _sessions.setdefault((state, interpreter), Session(state.options))

        nodes = read_nodes(context)
        self._places = {node.index: (place, node) for place, node in enumerate(nodes)}
        delegated_before = _forget_owners(context, nodes)
        # TFLite delegates afresh only beside a delegate that leaves all shapes to the built-in kernels.
        self.follows_inputs = not delegated_before
        with closing(survey_shapes(context, nodes, self.follows_inputs)) as shapes:
            if shapes.doomed and delegated_before:
                # If the failure came after us, TFLite would keep the old memory plan, and crash at the next resize.
                raise PydelegateError(
                    f"the new shapes do not suit node {shapes.doomed.index} ({shapes.doomed.op}). TFLite now drops its "
                    "delegates, so create a new interpreter to use the NPU again"
                )
            graph = shapes.graph(nodes, subgraph_outputs(context, nodes))
            self.forms = {index: form_of(tensor) for index, tensor in shapes.sandbox.tensors.items()}  # as planned for
            self.composites = shapes.composites
            self._static = {index: node for node in nodes for index in node.outputs if index in shapes.static}
        # Nodes can be claimed only now. Where the sizes are mere placeholders, kernels apply the policy later.
        self.provisional = _has_free_sizes(context, nodes)
        records = state.records if interpreter == state.last_interpreter else {}
        is_main = next(iter(records), address(context)) == address(context)  # which TFLite delegates first
        self.planner = SubgraphPlanner(
            state, self.session, kept_by_option(state, graph, is_main), allows_half_precision(context)
        )
        work = partial(self.planner.claim_all if self.provisional else self.planner.plan, graph)
        plan = work() if delegated_before else interruptibly(work)  # an interpreter in use must keep its NPU
        self._partitions = {frozenset(op.index for op in part.operations): part for part in plan.partitions}
        self.claimed = sorted(index for indices in self._partitions for index in indices)

        if interpreter != state.last_interpreter:
            state.last_interpreter, state.records = interpreter, {}
        self._record = state.records[address(context)] = PlanRecord(plan)
        self._records, self.is_amended = state.records, False
        self._log(plan)
        self.say_if_idle()

    def group(self, context: Pointer, params: Pointer) -> NodeGroup:
        own = frozenset(integers(params.nodes_to_replace))
        found, pending = set(own), list(own)
        while pending:
            inputs = self._places[pending.pop()][1].inputs
            sources = {self._static[index].index for index in inputs if index in self._static} - found
            pending += sources
            found |= sources
        nodes = [node for _, node in sorted(self._places[index] for index in found)]
        given = [i for i in sorted(inputs_of(nodes)) if context.tensors[i].allocation_type != lib.kTfLiteMmapRo]
        outputs = integers(params.output_tensors)
        if partition := self._partitions.get(own):  # a folded constant is worked out by each kernel that reads it
            written = {binding.tensor for binding in partition.program.outputs}
            outputs = [index for index in outputs if index in written or index not in self._static]
        return NodeGroup(own, nodes, given, outputs, partition)

    def amend(self, group: NodeGroup, part: Plan) -> None:
        """Record that a kernel has planned its nodes again."""
        self._record.amend(group.own, replace(part, settings=replace(part.settings, policy=self.state.options.policy)))
        self.is_amended = True
        self._log(part)

    def say_if_idle(self) -> None:
        """Say once if most of the model's work stays on the CPU. A failed check on a board has its own notice."""
        state, self.is_amended = self.state, False
        if state.reports_idle and not state.turned_off and not self.session.has_said_idle:
            plans = [record.plan for record in list(self._records.values())]
            with suppress(ArithmeticError, LookupError, ValueError):  # a malformed node is for TFLite to report
                if not awaits_subgraphs(plans) and (notice := idle_notice(plans)):
                    self.session.has_said_idle = True
                    notify_once(state, notice)

    def _log(self, plan: Plan) -> None:
        if self.state.options.verbose:
            log_decisions(plan, self.state.turned_off)


def _forget_owners(context: Pointer, nodes: Sequence[TfLiteNode]) -> bool:
    """Clear the marks that an earlier delegation left on tensors, and return whether there were any.

    After a resize TFLite may delegate afresh, and it then fails on a tensor that passes to another delegate.
    """
    indices = {index for node in nodes if node.op != "DELEGATE" for index in node.outputs} - {OMITTED}
    tensors = [context.tensors[index] for index in indices]
    marked = [tensor for tensor in tensors if tensor.delegate and tensor.buffer_handle == lib.kTfLiteNullBufferHandle]
    for tensor in marked:
        tensor.delegate = ffi.NULL
    return bool(marked)


def _has_free_sizes(context: Pointer, nodes: Sequence[TfLiteNode]) -> bool:
    """Whether an input leaves more than its batch size open."""
    return any(FREE_SIZE in integers(context.tensors[index].dims_signature)[1:] for index in inputs_of(nodes))
