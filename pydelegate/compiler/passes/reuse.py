"""Lets a task use the weights that the task before it has left in the convolution buffer."""

from collections.abc import Sequence
from dataclasses import replace

from pydelegate.compiler.ir.layers import Conv, ScheduledTask
from pydelegate.compiler.passes.tile import COLUMN_TILES, STREAMED_WEIGHTS
from pydelegate.compiler.strategy import Proof, Strategy, joined
from pydelegate.compiler.target import Target

KEPT_WEIGHTS = Strategy(
    "kept-weights",
    "A row tile uses the weights that the one before left in the buffer.",
    Proof.BOARD,
    "Mesa's board tests.",
    otherwise="Fetching them again",
)
STRATEGIES = (KEPT_WEIGHTS,)


def keep_weights(job: Sequence[ScheduledTask], target: Target) -> list[ScheduledTask]:
    """Mark the tasks of one job that need not fetch their weights. Another job may run on another core."""
    marked = list(job)
    for index, task in enumerate(job):
        if index and target.allows(KEPT_WEIGHTS) and isinstance(task.layer, Conv) and _follows(task, job[index - 1]):
            layer = replace(task.layer, keeps_weights=True)
            marked[index] = task._replace(layer=layer, strategies=joined(task.strategies, KEPT_WEIGHTS))
    return marked


def _follows(task: ScheduledTask, previous: ScheduledTask) -> bool:
    """Tell whether a task is the next row tile, without a table. Captures keep weights in no other case."""
    if task.number != previous.number or not (isinstance(task.layer, Conv) and isinstance(previous.layer, Conv)):
        return False
    same_kernels = task.layer.first_channel == previous.layer.first_channel
    return (
        same_kernels and task.layer.post.table is None and task.strategies.isdisjoint((COLUMN_TILES, STREAMED_WEIGHTS))
    )
