"""The one cycle model. The compiler chooses by it, and the latency model scores finished streams by it.

The formulas for convolutions give exactly what Rockchip's compiler logs for each layer of MobileNetV2.
"""

from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.elements import Element
from pydelegate.npu.groups import DENSE_GROUP_ATOMS, DEPTHWISE_GROUP_ATOMS, channel_group, kernel_group

PIXEL_BATCH = 16  # the MAC array takes this many output pixels through one set of weights
DRAIN_CYCLES = 4  # the DPU takes this long over one pixel's group of kernels, however short their sums
DPU_CYCLES_PER_ATOM = DRAIN_CYCLES // DENSE_GROUP_ATOMS


def convolution_cycles(pixels: int, taps: int, channels: int, kernels: int, element: Element) -> int:
    """Return the cycles of a dense convolution whose features and weights have this element type."""
    groups = ceil_div(kernels, kernel_group(element))
    return round_up(pixels, PIXEL_BATCH) * groups * max(DRAIN_CYCLES, taps * ceil_div(channels, channel_group(element)))


def depthwise_cycles(pixels: int, taps: int, channels: int, element: Element) -> int:
    return round_up(pixels, PIXEL_BATCH) * taps * ceil_div(channels, DEPTHWISE_GROUP_ATOMS * element.lanes)


def pass_cycles(atoms: int) -> int:
    """Return the cycles in which the DPU alone, or the pooling unit, passes so many atoms."""
    return atoms * DPU_CYCLES_PER_ATOM
