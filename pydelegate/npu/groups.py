"""The groups in which the NPU takes kernels and channels. They fix the layout of weights, on every chip."""

from pydelegate.npu.elements import TFLOAT32, Element

KERNEL_GROUP = 32  # kernels that the core holds at once, in 8 bits
CHANNEL_GROUP = 32  # dense weights are stored in chunks of this many channels, in every type but tf32
DEPTHWISE_GROUP_ATOMS = 4
DENSE_GROUP_ATOMS = 2


def kernel_group(element: Element) -> int:
    """Return the number of kernels that the core holds at once."""
    return KERNEL_GROUP * 8 // min(element.bits, 16)


def channel_group(element: Element) -> int:
    return CHANNEL_GROUP // 2 if element is TFLOAT32 else CHANNEL_GROUP
