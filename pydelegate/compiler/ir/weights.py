"""The size of a task's weights, as the NPU stores them."""

from pydelegate.compiler.ir.layers import Conv
from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.elements import ATOM_BYTES


def stored_atoms(conv: Conv, channels: int) -> int:
    atoms = ceil_div(channels, conv.output.lanes) if conv.depthwise else conv.source.atoms
    is_padded = conv.depthwise or conv.source.element.is_float  # three atoms at the end are then stored as four
    return atoms + (atoms % 4 == 3) if is_padded else atoms


def kernel_bytes(conv: Conv, channels: int) -> int:
    """Return the size of one stored kernel, in a task with so many output channels."""
    return conv.kernel[0] * conv.kernel[1] * stored_atoms(conv, channels) * ATOM_BYTES


def weight_bytes(conv: Conv, channels: int) -> int:
    return kernel_bytes(conv, channels) * stored_kernels(conv, channels)


def stored_kernels(conv: Conv, channels: int) -> int:
    return 1 if conv.depthwise else round_up(real_channels(conv, channels), 2)


def real_channels(conv: Conv, channels: int) -> int:
    """Return the channels to compute. Spare float lanes must be finite, so they get kernels of zeros."""
    return round_up(channels, conv.output.lanes) if conv.output.element.is_float else channels
