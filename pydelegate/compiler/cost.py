"""What tasks cost, reckoned from their layers. Decoding them for the latency model takes as long as compiling."""

from pydelegate.compiler.ir.layers import Conv, Elementwise, Layer
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.ir.weights import kernel_bytes, stored_kernels
from pydelegate.compiler.target import Target
from pydelegate.npu.commands import WORD_BYTES
from pydelegate.npu.cycles import convolution_cycles, depthwise_cycles, pass_cycles
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.npu.timing import Estimate, Workload
from pydelegate.program import Program

# A slow NPU: rocket's clock, with memory and task starts at the bad end of the published figures.
_CYCLES_PER_US = 200
_BYTES_PER_US = 1500
_TASK_US = 50
_OPERAND_BYTES = 8  # for each channel of a convolution: its bias, multiplier and weight offset


def conv_cycles(conv: Conv, pixels: int, atoms: int) -> int:
    taps, element = conv.kernel[0] * conv.kernel[1], conv.source.element
    if conv.depthwise:
        return depthwise_cycles(pixels, taps, atoms * element.lanes, element)
    return convolution_cycles(pixels, taps, conv.source.channels, atoms * conv.output.lanes, element)


def slowest_task_us(task: Layer) -> float:
    atoms = sum(view.height * view.width * view.atoms for view in (task.source, task.output, task.output))
    time = _TASK_US + atoms * ATOM_BYTES / _BYTES_PER_US
    if isinstance(task, Conv):
        time += kernel_bytes(task, task.output.channels) * stored_kernels(task, task.output.channels) / _BYTES_PER_US
        time += conv_cycles(task, task.output.height * task.output.width, task.output.atoms) / _CYCLES_PER_US
    return time


def workload_of(task: Layer, words: int) -> Workload:
    source, output = task.source, task.output
    traffic = words * WORD_BYTES + _bytes(source) + _bytes(output)
    if isinstance(task, Conv | Elementwise) and (second := task.post.second) and not second.broadcast:
        traffic += _bytes(output if isinstance(task, Conv) else source)
    if not isinstance(task, Conv):
        return Workload(pass_cycles(max(source.pixels * source.atoms, output.pixels * output.atoms)), traffic)
    if not task.keeps_weights:
        traffic += kernel_bytes(task, output.channels) * stored_kernels(task, output.channels)
    cycles = conv_cycles(task, output.pixels, output.atoms)
    if output.element.bits > source.element.bits:
        cycles = max(cycles, pass_cycles(output.pixels * output.atoms))
    return Workload(cycles, traffic + output.channels * _OPERAND_BYTES)


def program_estimate(program: Program, target: Target) -> Estimate:
    workloads = ((task.workload for task in job.tasks) for job in program.jobs)
    return target.timing.estimate_jobs(workloads, program.job_cores)


def _bytes(view: View) -> int:
    return view.pixels * view.atoms * view.pixel_bytes
