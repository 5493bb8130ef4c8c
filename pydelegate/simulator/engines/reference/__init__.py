"""The NPU's arithmetic in NumPy. This is the specification that the other engines are held to.

A task reads all of its input before it writes anything.
"""

import numpy as np

from pydelegate.npu.description import SPARE_BYTE, ChannelMaxTask, Convolution, Description, DpuTask, MoveTask, PoolTask
from pydelegate.simulator.engines.reference.moves import channel_maxima, rearrange
from pydelegate.simulator.engines.reference.numbers import TaskValues, load, store
from pydelegate.simulator.engines.reference.postprocess import post_process
from pydelegate.simulator.engines.reference.windows import convolve, pool
from pydelegate.simulator.memory import Memory


def run_task(memory: Memory, task: Description) -> None:
    with np.errstate(all="ignore"):  # infinities and NaNs are values like any other
        match task:
            case DpuTask():
                store(memory, task.output, post_process(memory, task, _source(memory, task)), task.fill)
                if task.spare:
                    memory.scatter(task.spare, np.full(task.spare.atoms * task.spare.pixel_bytes, SPARE_BYTE, np.uint8))
            case PoolTask():
                store(memory, task.output, pool(memory, task), task.fill)
            case MoveTask():
                memory.scatter(task.output, rearrange(memory, task))
            case ChannelMaxTask():
                memory.scatter(task.output, channel_maxima(memory, task))


def _source(memory: Memory, task: DpuTask) -> TaskValues:
    if isinstance(task.source, Convolution):
        return convolve(memory, task, task.source)
    return load(memory, task.features, task.types.input).repeat(task.source.repeat, axis=1)
