"""Decides which nodes the NPU takes, and compiles them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from pydelegate.compiler.frontend.reading import Reading, read
from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import Value
from pydelegate.compiler.ops.common import float_refusal
from pydelegate.compiler.ops.conversion import Convert
from pydelegate.compiler.pipeline import Prepared, compile_network, finish, prepare
from pydelegate.compiler.plan import Partition, Plan
from pydelegate.compiler.plan.grouping import Group, group_nodes
from pydelegate.compiler.plan.policy import QUICKER_ON_THE_CPU, WORTH_THE_TRIP, quickest_plan
from pydelegate.compiler.refusals import (
    FIELDS_FIT,
    HALF_PRECISION_IS_SAFE,
    HAS_EVIDENCE,
    PROGRAM_FITS,
    RELAYOUT_PAYS,
    STRATEGY_IS_ON,
    NodesError,
    Refusal,
    Rule,
    refusal_for,
)
from pydelegate.compiler.settings import Settings
from pydelegate.graph import Graph, Tensor
from pydelegate.program import Program

CONSTANT_WITH_READERS = Rule(
    "A node that computes a constant or a shape is claimed only with all its readers, and beside other work for the "
    "NPU.",
    "Nothing: it takes the CPU next to no time.",
)
WHOLE_CHAIN = Rule(
    "A chain of nodes that stands for one operation is claimed only as a whole, in one partition.",
    "Export the model with a fixed batch size.",
)
NOT_ROUNDED = Rule(
    "A float that the NPU would only move stays on the CPU, which does not round it to half precision.",
    "Nothing: moving it takes the CPU little time.",
)
PARTITION_RULES = (
    NOT_ROUNDED,
    FIELDS_FIT,
    PROGRAM_FITS,
    RELAYOUT_PAYS,
    STRATEGY_IS_ON,
    HAS_EVIDENCE,
    HALF_PRECISION_IS_SAFE,
    CONSTANT_WITH_READERS,
    WHOLE_CHAIN,
    QUICKER_ON_THE_CPU,
    WORTH_THE_TRIP,
)


def plan_graph(graph: Graph, settings: Settings) -> Plan:
    """Claim what the policy wants of all that can run, and compile it.

    A node that fails to compile stays on the CPU, with the reason.
    """
    try:
        planner = _Planner(graph, settings)
    except Exception as error:
        return Plan(graph, settings, (), {op.index: refusal_for(error) for op in graph.operations})
    if settings.policy == "all":
        return planner.plan({})
    plan = planner.quickest()
    return plan if settings.cores == 1 else planner.on_all_cores(plan)


def compile_nodes(graph: Graph, node_indices: Iterable[int], settings: Settings) -> Program:
    """Compile these nodes as one program, whatever the policy. Raises NodesError or PartitionError."""
    reading, group = read(graph, settings), tuple(node_indices)
    if refusals := {index: reading.refusals[index] for index in group if index in reading.refusals}:
        raise NodesError(refusals)
    return compile_network(_network(reading, group), settings)


def compile_part(nodes: Sequence[Node], outputs: Iterable[Value], settings: Settings) -> Program:
    """Compile some nodes of a partition's `network` as one program, in their order."""
    return compile_network(Network(tuple(nodes), tuple(outputs)), settings)


def _network(reading: Reading, group: Group) -> Network:
    """Return a group's network, whose outputs are what other nodes or the user read."""
    inside, graph = set(group), reading.graph
    # A chain runs where its last node stood, which is its first origin.
    nodes = [node for index in group if (node := reading.nodes.get(index)) and node.origins[0] == index]

    def leaves(tensor: Tensor | None) -> bool:
        readers = graph.consumers.get(tensor, ()) if tensor else ()
        return tensor in graph.results or any(reader.index not in inside for reader in readers)

    return Network(tuple(nodes), tuple(value for node in nodes for value in node.outputs if leaves(value.tensor)))


def _tensors(values: Iterable[Value]) -> tuple[Tensor, ...]:
    return tuple(value.tensor.stands_for or value.tensor for value in values if value.tensor)


class _Planner:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        self.operations = {op.index: op for op in graph.operations}
        self.reading = read(graph, settings)
        self.refusals: dict[int, Refusal] = {}
        self.partitions: dict[Group, Partition] = {}
        # The policy goes by one core, so that the same nodes are claimed, and give the same bytes, on any number.
        self._cores = settings.cores if settings.policy == "all" else 1
        self._prepared: dict[Program, Prepared] = {}

    def quickest(self) -> Plan:
        """Plan what policy:fast wants."""
        everything = self.plan({})
        if not everything.partitions:
            return everything
        return quickest_plan(everything, lambda declined: self.plan({**declined, **everything.refusals}))

    def plan(self, declined: Mapping[int, Refusal]) -> Plan:
        """Plan all that can run, but for these nodes. A group that an earlier plan had is not compiled again."""
        self.refusals = {**self.reading.refusals, **dict(self.settings.kept_on_cpu), **declined}
        steps = (self.check_chains, self.check_constants, self.check_rounding, self.check_conversions, self.compile)
        while True:
            count, groups = len(self.refusals), group_nodes(self.graph, self.refusals)
            for step in steps:
                for group in groups:
                    step(group)
                if len(self.refusals) > count:
                    break  # with fewer nodes, TFLite may group the rest differently
            else:
                return Plan(self.graph, self.settings, tuple(map(self.partitions.__getitem__, groups)), self.refusals)

    def check_chains(self, group: Group) -> None:
        """Decline a chain that is parted. TFLite hands its input only to the partition of its first node."""
        inside = set(group)
        for index in inside & self.reading.nodes.keys():
            if outside := [node for node in self.reading.nodes[index].origins if node not in inside]:
                cause = self.refusals.get(outside[0]) or WHOLE_CHAIN.refusal(f"it is parted from node {outside[0]}")
                self._decline([index], cause)

    def check_constants(self, group: Group) -> None:
        """Decline a node that computes a constant, if anything outside the partition needs its result."""
        constants = [self.operations[index] for index in group if index not in self.reading.nodes]
        for op in reversed(constants):
            readers = [reader.index for tensor in op.outputs for reader in self.graph.consumers.get(tensor, [])]
            if on_cpu := [index for index in readers if index in self.refusals]:
                self._decline([op.index], CONSTANT_WITH_READERS.refusal(f"node {on_cpu[0]} reads it"))
            elif not self.graph.results.isdisjoint(op.outputs):
                self._decline([op.index], CONSTANT_WITH_READERS.refusal("it is an output"))
        if len(constants) == len(group) and self.refusals.keys().isdisjoint(group):
            self._decline(group, CONSTANT_WITH_READERS.refusal("it would be a partition by itself"))

    def check_rounding(self, group: Group) -> None:
        network = _network(self.reading, group)
        untouched = {value for value in network.readers if value.element.is_float and value not in network.producers}
        for node in network.nodes:
            if node.op.moves_only and not untouched.isdisjoint(node.inputs):
                untouched.update(node.outputs)
        leaving = untouched.intersection(network.outputs)
        for node in reversed(network.nodes):
            if not leaving.isdisjoint(node.outputs):
                self._decline(node.origins, NOT_ROUNDED.refusal("its result leaves the NPU with no arithmetic done"))
                leaving.update(untouched.intersection(node.inputs))

    def check_conversions(self, group: Group) -> None:
        """Without half precision, decline a conversion that is not on the way to or from 8-bit work."""
        if self.settings.fp16:
            return
        network = _network(self.reading, group)
        for node in (node for node in network.nodes if isinstance(node.op, Convert)):
            if node.source.element.is_float:
                beside: Sequence[Node | None] = network.readers.get(node.output, [])
            else:
                beside = [] if node.output in network.readers else [network.producers.get(node.source)]
            if all(other is None or isinstance(other.op, Convert) for other in beside):
                self._decline(node.origins, float_refusal("float32", self.settings.target.chip))

    def compile(self, group: Group) -> None:
        if group in self.partitions:
            return
        network, target = _network(self.reading, group), self.settings.target
        try:
            prepared = prepare(network, target, self.settings.fp16)
            program = finish(prepared, target, self._cores)
        except NodesError as error:
            self.refusals.update(error.refusals)
        except Exception as error:
            self._decline(group, refusal_for(error))
        else:
            operations = tuple(self.operations[index] for index in group)
            masks = self.reading.masks
            handed = [
                masks[each.index].addends if each.index in masks else (each,) for each in _tensors(network.inputs)
            ]
            inputs = tuple(dict.fromkeys(tensor for tensors in handed for tensor in tensors if tensor.data is None))
            outputs = _tensors(network.outputs)
            self.partitions[group] = Partition(operations, inputs, outputs, program, network, prepared.rewritten, masks)
            self._prepared[program] = prepared

    def on_all_cores(self, plan: Plan) -> Plan:
        """Compile a plan's partitions again for several cores, from the lowering that was kept."""
        target, cores = self.settings.target, self.settings.cores
        parts = (replace(part, program=finish(self._prepared[part.program], target, cores)) for part in plan.partitions)
        return replace(plan, partitions=tuple(parts))

    def _decline(self, nodes: Sequence[int], refusal: Refusal) -> None:
        self.refusals.update(dict.fromkeys(nodes, refusal))
