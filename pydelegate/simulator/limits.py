"""Bounds one job's size and work. A register stream is untrusted, and must not run or allocate without end."""

import math
from collections.abc import Sequence

from pydelegate.errors import StreamError
from pydelegate.npu.access import cubes_read, cubes_written
from pydelegate.npu.commands import Stream
from pydelegate.npu.description import Convolution, Description, DpuTask, PoolTask

# Round numbers, far above real streams: the vendor's whole DeiT-tiny has 1,583 tasks, mostly of 130 words or fewer.
MAX_CACHED_JOBS = 4096
MAX_JOB_TASKS = 1 << 16
MAX_JOB_WORDS = 1 << 23
MAX_TASK_WORDS = 1 << 17  # what PC's 16-bit count of word pairs reaches
MAX_TASK_ATOMS = 1 << 22  # 64 MiB read or written
MAX_JOB_MACS = 1 << 40  # over a second of a core at its peak rate and 1 GHz


def check_job_size(streams: Sequence[Stream]) -> None:
    if len(streams) > MAX_JOB_TASKS:
        raise StreamError(f"the job has {len(streams)} tasks; the limit is {MAX_JOB_TASKS}")
    for index, stream in enumerate(streams):
        if stream.address % 16 or not 0 < stream.words <= MAX_TASK_WORDS:
            raise StreamError(
                f"task {index}: {stream.words} commands at {stream.address:#x}; "
                f"a task starts on a multiple of 16 and has 1 to {MAX_TASK_WORDS}"
            )
    if (words := sum(stream.words for stream in streams)) > MAX_JOB_WORDS:
        raise StreamError(f"the job has {words} commands; the limit is {MAX_JOB_WORDS}")


def check_work(tasks: Sequence[Description]) -> None:
    macs = 0
    for index, task in enumerate(tasks):
        for cube in cubes_read(task) + cubes_written(task):
            if cube.atoms > MAX_TASK_ATOMS:
                raise StreamError(f"task {index}: it moves {cube.atoms} atoms at once; the limit is {MAX_TASK_ATOMS}")
        macs += (task.output if isinstance(task, DpuTask | PoolTask) else task.features).atoms * 16 * _terms(task)
    if macs > MAX_JOB_MACS:
        raise StreamError(f"the job needs {macs} multiplications; the limit is {MAX_JOB_MACS}")


def multiplications(task: Description) -> int:
    """Count a convolution's multiplications. Any other task has none."""
    if not (isinstance(task, DpuTask) and isinstance(task.source, Convolution)):
        return 0
    source = task.source
    return task.output.height * task.output.width * source.kernels * math.prod(source.kernel) * source.weight_channels


def _terms(task: Description) -> int:
    """Count the work for one output value, in multiplications. Post-processing counts as 32."""
    if isinstance(task, PoolTask):
        return 32 + math.prod(task.kernel)
    if isinstance(task, DpuTask) and isinstance(task.source, Convolution):
        return 32 + math.prod(task.source.kernel) * (16 if task.source.depthwise else task.source.weight_channels)
    return 32
