"""Lets attention's exponentials and the function next to them share one table, so that neither evicts the other.

The exponentials take only a table's lower half. A shared table takes only the upper, and is flat below it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.access import table_of
from pydelegate.compiler.ir.layers import Conv, Elementwise, ScheduledTask
from pydelegate.compiler.ops.attention import EXPONENTIALS, PAIRED_TABLES
from pydelegate.compiler.strategy import joined
from pydelegate.compiler.target import Target
from pydelegate.npu.description import TABLE_ENTRIES

_LOWER_HALF = slice(TABLE_ENTRIES - 1)


def pair_tables(layers: Sequence[ScheduledTask], target: Target) -> list[ScheduledTask]:
    """Put the exponentials in each table that has room for them, and have attention use the one that is loaded."""
    tables = {index: table for index, each in enumerate(layers) if (table := table_of(each.layer)) is not None}
    changed = list(layers)
    if not (target.allows(PAIRED_TABLES) and any(table is EXPONENTIALS for table in tables.values())):
        return changed
    waiting: list[int] = []  # attention's layers, since a table that has no room
    loaded: NDArray[np.int16] | None = None
    for index, table in tables.items():
        if table is EXPONENTIALS:
            waiting.append(index)
        elif (table[_LOWER_HALF] == table[_LOWER_HALF.stop]).all():
            loaded = np.concatenate([EXPONENTIALS[_LOWER_HALF], table[_LOWER_HALF.stop :]])
            changed[index] = _with_table(layers[index], loaded, stays_above=True)
        else:
            waiting, loaded = [], None
        while waiting and loaded is not None:
            place = waiting.pop()
            changed[place] = _with_table(layers[place], loaded, stays_above=False)
    return changed


def _with_table(task: ScheduledTask, table: NDArray[np.int16], stays_above: bool) -> ScheduledTask:
    """Give a layer the paired table. A clamp at zero stands in for the flat half that it has lost."""
    layer = task.layer
    assert isinstance(layer, Conv | Elementwise) and layer.post.bn
    post = replace(layer.post, table=table, bn=replace(layer.post.bn, relu=stays_above))
    return task._replace(layer=replace(layer, post=post), strategies=joined(task.strategies, PAIRED_TABLES))
