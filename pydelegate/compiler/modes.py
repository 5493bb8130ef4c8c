"""The strategies that a task's own settings amount to, whichever operation it comes from."""

from collections.abc import Iterator

import numpy as np

from pydelegate.compiler.ir.layers import Conv, Layer, MaxPool
from pydelegate.compiler.strategy import Proof, Strategy

# The values that captures or published board results show. That a number fits its field is no evidence.
MAX_SHOWN_STRIDE = 2
MAX_SHOWN_PAD = 3
SHOWN_KERNELS = frozenset({1, 2, 3, 5, 6, 7})
_MAX_SHOWN_DEPTH = 8192
_SHOWN_POOL_STRIDES = frozenset({1, 2, 3, 6, 7})
_SHOWN_POOL_WINDOWS = _SHOWN_POOL_STRIDES | {5, 8}
MAX_SHOWN_POOL_PAD = 2

CONVOLUTION = Strategy(
    "convolution",
    "A dense convolution task.",
    Proof.BOARD,
    "Mesa's board tests.",
)
DEPTHWISE = Strategy(
    "depthwise",
    "A depthwise convolution task.",
    Proof.BOARD,
    "A published board dump, bit for bit, and Mesa's board tests.",
)
FLOAT16_CONVOLUTION = Strategy(
    "float16-convolution",
    "A convolution task in half precision.",
    Proof.BOARD,
    "Published board results for 176 shapes, and the vendor's streams.",
)
PER_CHANNEL = Strategy(
    "per-channel-scales",
    "A convolution's task fetches a multiplier for each kernel.",
    Proof.VENDOR,
    "The vendor's streams. Published board results disagree on whether the shift is obeyed.",
)
FUSED_CLAMP = Strategy(
    "fused-clamp",
    "A convolution's task applies an activation's bounds.",
    Proof.VENDOR,
    "The vendor's streams.",
)
DILATION = Strategy(
    "dilation",
    "A convolution's taps lie 2 apart.",
    Proof.VENDOR,
    "The vendor's streams.",
)
TRANSPOSED = Strategy(
    "transposed-stride",
    "The hardware spreads a convolution's input out by 2, 4 or 8.",
    Proof.BOARD,
    "Published board results in float16, and the vendor's streams at stride 2.",
    otherwise="spread-by-copy",
)
PACKED = Strategy(
    "packed-image",
    "A first layer reads an image of 1 or 3 channels as plain pixels.",
    Proof.VENDOR,
    "The vendor's streams, and published board results in float16.",
    otherwise="An atom for each pixel",
)
BLOCKS = Strategy(
    "image-blocks",
    "The host puts each 2x2 pixels of an image side by side as channels, for a first layer of stride 2.",
    Proof.COMBINED,
    "The task is an ordinary convolution.",
    otherwise="packed-image",
)
LONG_STRIDE = Strategy(
    "long-stride",
    "A convolution's stride is 3 to 7.",
    Proof.NONE,
    "Captures and board results reach 2. The vendor's compiler is said to use all of them.",
)
LONG_DILATION = Strategy(
    "long-dilation",
    "A convolution's taps lie 3 to 32 apart.",
    Proof.NONE,
    "Captures reach 2.",
)
OTHER_KERNEL = Strategy(
    "other-kernel",
    "A side of a convolution's kernel is 4, or 8 to 31.",
    Proof.NONE,
    "Captures and board results have the other sides up to 7, and one row of 16.",
)
LONG_PAD = Strategy(
    "long-pad",
    "A convolution pads its first rows or columns by 4 to 15.",
    Proof.NONE,
    "Mesa's board tests reach 3. Larger pads are reported only for transposed convolutions.",
    otherwise="pad-by-copy",
)
DEEP_INPUT = Strategy(
    "deep-input",
    "A convolution sums over 8192 channels.",
    Proof.NONE,
    "Published matrix products reach 8192.",
)
OTHER_POOL = Strategy(
    "other-pool",
    "A pool's window is 4, its stride 4, 5 or 8, or its pad over 2.",
    Proof.NONE,
    "Captures and the vendor's published networks have the other values.",
    otherwise="shifted-maxima",
)
STRATEGIES = (
    *(CONVOLUTION, DEPTHWISE, FLOAT16_CONVOLUTION, PER_CHANNEL, FUSED_CLAMP, DILATION, TRANSPOSED, PACKED, BLOCKS),
    *(LONG_STRIDE, LONG_DILATION, OTHER_KERNEL, LONG_PAD, DEEP_INPUT, OTHER_POOL),
)


def modes_of(task: Layer) -> Iterator[Strategy]:
    if isinstance(task, MaxPool):
        shown = _SHOWN_POOL_WINDOWS.issuperset(task.kernel) and _SHOWN_POOL_STRIDES.issuperset(task.stride)
        if not shown or max(task.padding + task.trailing_padding) > MAX_SHOWN_POOL_PAD:
            yield OTHER_POOL
    if not isinstance(task, Conv):
        return
    source, post, dilation = task.source, task.post, max(task.dilation)
    yield DEPTHWISE if task.depthwise else CONVOLUTION
    conditions = (
        (FLOAT16_CONVOLUTION, source.element.is_float),
        (PER_CHANNEL, post.bs and isinstance(post.bs.multiplier, np.ndarray)),
        (FUSED_CLAMP, post.bn and post.bn.relu),
        (DILATION, dilation == MAX_SHOWN_STRIDE),
        (TRANSPOSED, task.upsampling != (1, 1)),
        (PACKED, source.packed),
        (BLOCKS, source.blocks),
        (LONG_STRIDE, max(task.stride) > MAX_SHOWN_STRIDE),
        (LONG_DILATION, dilation > MAX_SHOWN_STRIDE),
        (OTHER_KERNEL, not SHOWN_KERNELS.issuperset(task.kernel)),
        (LONG_PAD, max(task.padding) > MAX_SHOWN_PAD),
        (DEEP_INPUT, source.channels > _MAX_SHOWN_DEPTH),
    )
    yield from (strategy for strategy, applies in conditions if applies)
