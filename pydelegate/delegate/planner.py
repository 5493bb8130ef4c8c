"""Plans one subgraph's nodes as the options ask, and on a board as the check allows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from pydelegate import compiler
from pydelegate.compiler.plan import Plan
from pydelegate.compiler.refusals import Refusal, Rule
from pydelegate.delegate.devices import open_device
from pydelegate.delegate.notices import notify
from pydelegate.delegate.session import Session
from pydelegate.delegate.signals import uninterrupted
from pydelegate.delegate.state import DelegateState
from pydelegate.graph import Graph
from pydelegate.verify.plans import PlanRequest, Services, verify_plan

NOT_KEPT = Rule("The option keep_on_cpu does not name the node.", "Take it out of that option.")


def kept_by_option(state: DelegateState, graph: Graph, is_main: bool) -> dict[int, Refusal]:
    """Return the nodes that the option keep_on_cpu names. Its numbers count the main subgraph's nodes."""
    asked, kept = state.options.keep_on_cpu, {}
    numbers = asked.numbers if is_main else ()
    for op in graph.operations:
        if op.op in asked.operations:
            kept[op.index] = NOT_KEPT.refusal(f"keep_on_cpu names {op.op}")
        elif any(op.index in each for each in numbers):
            kept[op.index] = NOT_KEPT.refusal("keep_on_cpu names its number")
    last = max((op.index for op in graph.operations), default=0)
    if beyond := [each.start for each in numbers if each.start > last]:
        notify_once(state, f"the option keep_on_cpu names node {beyond[0]}, but this model's last is {last}")
    return kept


class SubgraphPlanner:
    def __init__(self, state: DelegateState, session: Session, kept: Mapping[int, Refusal], allows_half: bool) -> None:
        """`allows_half` says whether the host or the model asks for half precision, which decides `fp16:auto`."""
        self._state, self._session, self._kept = state, session, kept
        self._options = replace(state.options, fp16=allows_half) if state.options.fp16 is None else state.options
        self.settings = self._options.settings(state.target)

    def claim_all(self, graph: Graph) -> Plan:
        """Plan for sizes that are mere placeholders. The programs are not checked, and must never run."""
        return self._compile(graph, "all", PlanRequest(self._state.options.cores))

    def plan(self, graph: Graph, policy: str | None = None) -> Plan:
        state, compile_plan = self._state, partial(self._compile, graph, policy or self.settings.policy)
        if state.board is None:
            plan = compile_plan(PlanRequest(state.options.cores))
        else:
            verified = verify_plan(Services(compile_plan, open_device, uninterrupted), state.options, state.board)
            plan = verified.plan
            self._session.dispatches.update({part.program: verified.dispatch for part in plan.partitions})
            state.turned_off |= verified.turned_off
            for notice in verified.notices:
                notify_once(state, notice)
        for failure in filter(None, (part.program.sharing_failure for part in plan.partitions)):
            notify_once(state, f"a partition runs on one core, since it does not compile for several: {failure}")
        return plan

    def _compile(self, graph: Graph, policy: str, request: PlanRequest) -> Plan:
        settings = replace(self._options, cores=request.cores, policy=policy).settings(self._state.target)
        nodes = {op.index for op in graph.operations}
        kept = tuple(item for item in {**request.nodes_on_cpu, **self._kept}.items() if item[0] in nodes)
        return compiler.plan_graph(
            graph,
            replace(settings, target=replace(settings.target, turned_off=request.strategies_off), kept_on_cpu=kept),
        )


def notify_once(state: DelegateState, notice: str) -> None:
    if notice not in state.notices:
        state.notices.add(notice)
        notify(notice)
