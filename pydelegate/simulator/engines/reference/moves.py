"""Runs the tasks that write another shape than they read. Each function returns the bytes in the order written."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.description import SPARE_BYTE, ChannelMaxTask, Move, MoveTask
from pydelegate.npu.elements import ATOM_BYTES, FLOAT16
from pydelegate.simulator.engines.reference.numbers import load, narrow
from pydelegate.simulator.memory import Memory


def rearrange(memory: Memory, task: MoveTask) -> NDArray[np.uint8]:
    """Reorder a task's bytes. A reshaping copy and a scatter leave them be, since the cubes' shapes do their work."""
    lanes = task.element.lanes
    stream: NDArray[Any] = memory.gather(task.features).view(task.element.dtype).reshape(-1, lanes)
    if task.move == Move.TRANSPOSE:
        stream = stream.reshape(-1, lanes, lanes).transpose(0, 2, 1)
    elif task.move == Move.EXTRACT:
        stream = stream[:, 0]
    return _in_whole_atoms(stream)


def channel_maxima(memory: Memory, task: ChannelMaxTask) -> NDArray[np.uint8]:
    """Take maxima over channels. Unused lanes take part."""
    return _in_whole_atoms(narrow(load(memory, task.features, FLOAT16).max(axis=2), FLOAT16))


def _in_whole_atoms(values: NDArray[Any]) -> NDArray[np.uint8]:
    dense = np.ascontiguousarray(values).ravel().view(np.uint8)
    return np.pad(dense, (0, -dense.size % ATOM_BYTES), constant_values=SPARE_BYTE)
