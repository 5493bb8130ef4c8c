"""Finds that a network has too many tasks, without the seconds that making them takes."""

from collections.abc import Iterable
from contextlib import suppress

from pydelegate.compiler.ir.network import Node
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.refusals import MAX_PROGRAM_TASKS, check_task_count
from pydelegate.compiler.target import Target

WORTH_COUNTING = MAX_PROGRAM_TASKS // 16  # layers, which take a tenth of a second to make
_FEW = 16  # layers, which are simply made


class _AnnouncedError(Exception):
    pass


class _Counter(Builder):
    """Gives up on a node as soon as it announces many layers. Its results then pass for inputs."""

    announced = 0

    def expect(self, layers: int) -> None:
        if layers > _FEW:
            self.announced += layers if layers <= MAX_PROGRAM_TASKS else 0  # such a node is refused by itself
            raise _AnnouncedError


def check_the_rest(nodes: Iterable[Node], layers_so_far: int, target: Target) -> None:
    """Raises PartitionError. A node that fails here fails again when it is lowered, and is blamed then."""
    counter = _Counter(target, {})
    for node in nodes:
        with suppress(Exception):
            node.op.lower(counter, node)
        check_task_count(layers_so_far + len(counter.entries) + counter.announced, of_one_node=False)
