"""The evidence for each strategy on each chip. A strategy is not used on a chip that has none for it.

A `Strategy` itself holds the RK3588's. So a new one stays off on the RK3576 until it is listed here.
"""

from typing import NamedTuple

from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.npu.chip import RK3576, Chip


class Evidence(NamedTuple):
    proof: Proof
    text: str


_TESTS = Evidence(Proof.BOARD, "Board tests.")
_STREAMS = Evidence(Proof.VENDOR, "The vendor's streams.")
_LIMITS = Evidence(Proof.BOARD, "Board tests found the limits: a stride of 7, and a kernel of 32.")
_CONVOLUTION = Evidence(Proof.COMBINED, "The task is an ordinary convolution.")
_COPIES = Evidence(Proof.COMBINED, "The vendor's fills and copies, and ordinary convolutions.")
_HOST = Evidence(Proof.COMBINED, "It is the host's work. The NPU at most copies the operands.")

_ON_RK3576 = {
    "convolution": Evidence(Proof.BOARD, "Two projects run whole networks, one of them with unpadded channels."),
    "depthwise": Evidence(Proof.BOARD, "Board tests, with two bytes for each weight."),
    "fully-connected": _TESTS,
    "per-channel-scales": _TESTS,
    "row-tiles": Evidence(Proof.BOARD, "Board tests, which fetch the overlapping rows again."),
    "streamed-weights": Evidence(Proof.BOARD, "Board tests found how large a group of kernels may be."),
    "long-stride": _LIMITS,
    "other-kernel": _LIMITS,
    "pool": Evidence(Proof.BOARD, "Board tests. The captures have windows of 2 to 5 and 7, and strides of 1 and 2."),
    "average": Evidence(Proof.BOARD, "Depthwise tasks pass board tests, and the vendor averages in this way."),
    "add-by-convolution": Evidence(Proof.BOARD, "Board tests, which have both operands side by side already."),
    "fused-table": Evidence(Proof.VENDOR, "Board tests have the table, and the vendor's streams its index from BN."),
    "fused-clamp": Evidence(Proof.VENDOR, "The vendor's streams. Ours scale a ReLU6's limit for all channels alike."),
    **dict.fromkeys(("dilation", "column-tiles", "kernel-tiles", "depth-multiplier", "select"), _STREAMS),
    **dict.fromkeys(("copy", "rescale", "fill", "broadcast", "add", "multiply", "table", "silu"), _STREAMS),
    "transposed-stride": Evidence(Proof.VENDOR, "The vendor's streams, at stride 2. Others are spread by a copy."),
    "interleaved-pixels": Evidence(Proof.VENDOR, "The vendor's bilinear resize, of one surface for each task."),
    "gather": Evidence(Proof.COMBINED, "Copies, with the signed notch between surfaces that the vendor's have."),
    "slopes": Evidence(Proof.COMBINED, "The vendor's streams have these modes of BN only after a convolution."),
    "clamp": Evidence(Proof.COMBINED, "The vendor's streams have the upper bound only after a convolution."),
    "fused-add": Evidence(Proof.COMBINED, "The vendor's streams, which do not round and clamp before they add."),
    "chained-pools": Evidence(Proof.COMBINED, "Ordinary pools."),
    "passes-by-scale": Evidence(Proof.COMBINED, "Ordinary convolutions, and the vendor's additions."),
    "shifted-maxima": Evidence(Proof.COMBINED, "The vendor's maximum, and its copies for the addressing."),
    "halving": Evidence(Proof.COMBINED, "The vendor's maximum, and its copies for the addressing."),
    **dict.fromkeys(("repeating-copies", "spread-by-copy", "pad-by-copy", "in-place-concatenation"), _COPIES),
    **dict.fromkeys(("image-blocks", "patches", "groups", "stacked-batch"), _CONVOLUTION),
    **dict.fromkeys(("folded-pad", "interlaced-rows", "tiled-mean", "mix"), _CONVOLUTION),
    **dict.fromkeys(("host-head", "host-detection"), _HOST),
    "extreme": Evidence(Proof.COMBINED, "The vendor's streams have the maximum. A minimum is one of negated values."),
}
_BY_CHIP = {RK3576.name: _ON_RK3576}


def evidence_on(chip: Chip, strategy: Strategy) -> Evidence | None:
    if chip.name in _BY_CHIP:
        return _BY_CHIP[chip.name].get(strategy.name)
    return Evidence(strategy.proof, strategy.evidence)
