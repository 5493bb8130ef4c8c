"""Prices a layer, or a portion of one. Every pass that has a choice asks here.

A layer's shape gives its workload, and the target's timing turns that into a time. `npu/latency.py` finds the same
workload by decoding a finished stream, which takes as long as compiling it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydelegate.compiler import host_cost
from pydelegate.compiler.ir.layers import Conv, Elementwise, Layer, MaxPool, PostOps, Unpool, Weights
from pydelegate.compiler.ir.views import Pair, View
from pydelegate.compiler.ir.weights import weight_bytes
from pydelegate.compiler.target import Target
from pydelegate.npu.alignment import Amount, ceil_div, larger
from pydelegate.npu.commands import WORD_BYTES
from pydelegate.npu.cycles import convolution_cycles, depthwise_cycles, pass_cycles
from pydelegate.npu.description import TABLE_ENTRIES
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.npu.groups import DEPTHWISE_GROUP_ATOMS
from pydelegate.npu.timing import SLOWEST, Estimate, Workload
from pydelegate.program import Program

_CONVOLUTION_WORDS, _POOL_WORDS, _DPU_WORDS = 130, 30, 74  # the commands of one task
_OPERAND_BYTES = 8  # for each channel of a convolution: its bias, multiplier and weight offset
_WEIGHT_BANKS = 2  # the fewest that a convolution's weights take from its input
_NEAR_TIE = 0.01
LEAST_GAIN_FROM_CORES = 0.05  # the estimates are a few percent off, so a smaller gain might turn out a loss

UPLOAD = Workload(0, (_DPU_WORDS + 2 * (TABLE_ENTRIES + 1)) * WORD_BYTES, uploads_table=True)


class Portion(NamedTuple):
    """How much of a layer some tasks compute together. Arrays price many portions at once."""

    channels: Amount  # of the output
    output_pixels: Amount
    source_pixels: Amount  # counted again for each task that reads them
    tasks: Amount = 1
    weight_fetches: Amount = 1

    @classmethod
    def whole(cls, layer: Layer) -> "Portion":
        fetches = 0 if isinstance(layer, Conv) and layer.keeps_weights else 1
        return cls(layer.output.channels, layer.output.pixels, layer.source.pixels, 1, fetches)


def workload(layer: Layer, portion: Portion | None = None) -> Workload:
    """Return the cycles and the traffic of a portion of a layer. By default that is all of it, as one task."""
    portion = portion or Portion.whole(layer)
    read = _source_atoms(layer, portion)
    surfaces = ceil_div(portion.channels, layer.output.lanes)
    written = portion.output_pixels * surfaces
    traffic = read * layer.source.pixel_bytes + written * ATOM_BYTES
    if isinstance(layer, Conv | Elementwise) and layer.post.second and not layer.post.second.broadcast:
        traffic += (written if isinstance(layer, Conv) else read) * ATOM_BYTES
    if not isinstance(layer, Conv):
        words = _POOL_WORDS if isinstance(layer, MaxPool) else _DPU_WORDS
        return Workload(pass_cycles(larger(read, written)), traffic + portion.tasks * words * WORD_BYTES)

    traffic += portion.weight_fetches * weight_bytes(layer, portion.channels)
    traffic += portion.tasks * (_CONVOLUTION_WORDS * WORD_BYTES + portion.channels * _OPERAND_BYTES)
    cycles = conv_cycles(layer, portion.output_pixels, surfaces)
    if layer.output.element.bits > layer.source.element.bits:  # it has more atoms to pass through the DPU
        cycles = larger(cycles, pass_cycles(written))
    return Workload(cycles, traffic)


def conv_cycles(conv: Conv, pixels: Amount, surfaces: Amount) -> Amount:
    """Return the cycles in which a convolution computes so many pixels of so many surfaces."""
    taps, element = conv.kernel[0] * conv.kernel[1], conv.source.element
    if conv.depthwise:
        return depthwise_cycles(pixels, taps, surfaces * element.lanes, element)
    return convolution_cycles(pixels, taps, conv.source.channels, surfaces * conv.output.lanes, element)


def _source_atoms(layer: Layer, portion: Portion) -> Amount:
    if isinstance(layer, Conv) and not layer.depthwise:
        return portion.source_pixels * layer.source.atoms
    return portion.source_pixels * ceil_div(portion.channels, layer.source.lanes)


def tasks_ms(layer: Layer, portion: Portion, target: Target, cores: Amount = 1) -> Amount:
    """Return the time of a portion whose tasks are known, while so many cores are running."""
    return target.timing.time_ms(workload(layer, portion), cores) + (portion.tasks - 1) * target.timing.task_ms


def best_tiling(layer: Layer, tilings: Sequence[Sequence[Portion]], target: Target) -> int:
    """Return the index of the quickest way to cut a layer.

    Of those that are about as quick, it is the one that moves the fewest bytes, since the memory is shared.
    """
    times = [sum(tasks_ms(layer, portion, target) for portion in tiling) for tiling in tilings]
    quickest = [index for index, ms in enumerate(times) if ms <= min(times) * (1 + _NEAR_TIE)]
    return min(quickest, key=lambda index: sum(workload(layer, portion).traffic_bytes for portion in tilings[index]))


def layer_ms(layer: Layer, target: Target, portion: Portion | None = None, cores: Amount = 1) -> Amount:
    """Return the time of a layer that is not yet tiled, or of a portion of it, without its table's upload.

    A convolution is taken to need one more task each time that its input fills the buffer.
    """
    portion = portion or Portion.whole(layer)
    if isinstance(layer, Conv):
        room = target.chip.buffer_bytes - _WEIGHT_BANKS * target.chip.bank_bytes
        tasks = 1 + _source_atoms(layer, portion) * ATOM_BYTES // room
        if layer.output.column_pitch > 1:  # a task that interleaves its pixels writes only one group of surfaces
            tasks = larger(tasks, ceil_div(portion.channels, DEPTHWISE_GROUP_ATOMS * layer.output.lanes))
        portion = portion._replace(tasks=tasks)
    elif isinstance(layer, Unpool):  # a band of rows leaves gaps between the surfaces, which then take a task each
        has_gaps = (portion.source_pixels < layer.source.pixels) | (not layer.is_one_image)
        portion = portion._replace(tasks=1 + has_gaps * (ceil_div(portion.channels, layer.output.lanes) - 1))
    return tasks_ms(layer, portion, target, cores)


def pass_ms(view: View, target: Target) -> float:
    """Return the time of an elementwise layer, such as a copy, over a view."""
    return float(layer_ms(Elementwise.copy(view, view), target))


def convolution_ms(source: View, output: View, kernel: Pair, target: Target, depthwise: bool = False) -> float:
    """Return the time of a convolution whose weights and post-ops are not yet made."""
    weights = Weights((output.channels, *kernel, source.channels), np.empty(0))
    return float(layer_ms(Conv(source, output, weights, PostOps(source.element), depthwise), target))


def is_worth_a_strategy(saved_ms: float, target: Target) -> bool:
    """Tell whether a saving repays one more strategy to check on a board. Less than a task's start is noise."""
    return saved_ms > target.timing.task_ms


def is_mostly_overhead(ms: float, target: Target) -> bool:
    """Tell whether starting a task is most of this time, so that any portion of the layer takes about as long."""
    return ms <= 2 * target.timing.task_ms


def upload_ms(target: Target) -> float:
    """Return the time of the task that uploads a lookup table."""
    return float(target.timing.time_ms(UPLOAD))


def stage_ms(target: Target, cores: int) -> float:
    """Return what a stage costs beyond its layers: its submit, and the task that writes each job's receipt."""
    return target.timing.barrier_ms(cores) + target.timing.task_ms


def shared_stage_ms(target: Target, cores: int) -> float:
    """Return `stage_ms` in a program for several cores. Where each has a file, the host also tends each job."""
    tending = 0 if target.kernel.shares_buffers else cores * host_cost.job_bytes()
    return stage_ms(target, cores) + host_cost.copying_ms(tending, target)


def crossing_stages_ms(size: int, target: Target, cores: int) -> float:
    """Return what a result of so many bytes costs if a later stage reads it: on rocket, longer syncs in each file."""
    longer = host_cost.syncs_bytes(size) - host_cost.syncs_bytes(0)
    return 0 if target.kernel.shares_buffers else host_cost.copying_ms(cores * longer, target)


def repays_its_copies(in_files: Program, alone: Program, target: Target) -> bool:
    """Tell whether a program in several files, with all that the host does for it, beats the one for one core."""
    shared_ms = program_estimate(in_files, target).ms + host_cost.copying_ms(host_cost.exchange_bytes(in_files), target)
    return shared_ms < (1 - LEAST_GAIN_FROM_CORES) * program_estimate(alone, target).ms


def share_of_job(task: Layer, target: Target) -> float:
    """Return how much of the longest job a task would take up on the slowest board."""
    return float(SLOWEST.time_ms(workload(task)) / target.timing.longest_job_ms)


def program_estimate(program: Program, target: Target) -> Estimate:
    workloads = ((task.workload for task in job.tasks) for job in program.jobs)
    return target.timing.estimate_jobs(workloads, program.job_cores)
