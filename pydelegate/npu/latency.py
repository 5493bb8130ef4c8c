"""Estimates how long finished register streams take, ours or another compiler's, by decoding them."""

from collections.abc import Sequence

from pydelegate.npu.access import constants_read, cubes_read
from pydelegate.npu.chip import RK3588, Chip
from pydelegate.npu.commands import WORD_BYTES, Command
from pydelegate.npu.cycles import convolution_cycles, depthwise_cycles, pass_cycles
from pydelegate.npu.decode import CoreState, decode_task, load_job
from pydelegate.npu.description import TABLE_ENTRIES, Convolution, Cube, Description, DpuTask
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.npu.registers import DPU
from pydelegate.npu.timing import Estimate, Timing, Workload


def estimate(
    jobs: Sequence[Sequence[Sequence[int]]], timing: Timing, cores: Sequence[int] = (), chip: Chip = RK3588
) -> Estimate:
    """Estimate one run's jobs, each a list of its tasks' command words. An undecodable task is a StreamError."""
    workloads = (map(decoded_workload, map(decode_task, load_job(job, CoreState(chip=chip))), job) for job in jobs)
    return timing.estimate_jobs(workloads, cores)


def decoded_workload(task: Description, words: Sequence[int]) -> Workload:
    return Workload(compute_cycles(task), traffic_bytes(task) + len(words) * WORD_BYTES, uploads_table(words))


def uploads_table(words: Sequence[int]) -> bool:
    if len(words) < TABLE_ENTRIES:
        return False
    return sum(Command.decode(word).address == DPU.LUT_ACCESS_DATA.address for word in words) >= TABLE_ENTRIES


def compute_cycles(task: Description) -> int:
    if not (isinstance(task, DpuTask) and isinstance(task.source, Convolution)):
        return pass_cycles(max(task.features.atoms, task.output.atoms))
    source, element = task.source, task.types.input
    pixels, taps = task.output.height * task.output.width, source.kernel[0] * source.kernel[1]
    if source.depthwise:
        cycles = depthwise_cycles(pixels, taps, task.channels, element)
    else:
        cycles = convolution_cycles(pixels, taps, len(task.features.surfaces) * element.lanes, task.channels, element)
    # Those formulas are for an output as wide as the input. A wider one has more atoms to pass through the DPU.
    return max(cycles, pass_cycles(task.output.atoms)) if task.types.output.bits > element.bits else cycles


def traffic_bytes(task: Description) -> int:
    """Return the bytes that a task reads and writes, apart from its commands."""
    total = sum(map(_bytes, cubes_read(task))) + _bytes(task.output) + _covered(constants_read(task))
    if isinstance(task, DpuTask) and isinstance(task.source, Convolution):
        total -= task.source.weight_bytes if task.source.keeps_weights else 0
        total -= _bytes(task.source.features) if task.source.keeps_features else 0
        total -= _bytes(task.features) * task.source.kept_rows // task.features.height
    return total


def _bytes(cube: Cube) -> int:
    if not cube.pixel_stride:  # a broadcast operand is fetched once
        return len(cube.surfaces) * ATOM_BYTES
    return len(set(cube.surfaces)) * cube.height * cube.width * cube.pixel_bytes


def _covered(constants: list[Cube]) -> int:
    """Return the bytes that these spans cover. Per-channel operands are interleaved, so their spans overlap."""
    total = reached = 0
    for start, stop in sorted((cube.start, cube.stop) for cube in constants):
        total += max(0, stop - max(start, reached))
        reached = max(reached, stop)
    return total
