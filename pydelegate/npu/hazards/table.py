"""Lists every hazard: its report, what we tolerate in others' streams, and where our own programs may meet it."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from pydelegate.npu.fields import Register


class Standing(enum.IntEnum):
    """How much it matters that a task matches a hazard's report."""

    SHOWN = 0  # a capture holds this very case, so our programs may too
    TOLERATED = 1  # in other compilers' streams only
    REFUSED = 2


class Match(NamedTuple):
    number: int
    register: Register
    effect: str
    standing: Standing = Standing.REFUSED


class Treatment(enum.Enum):  # by the simulator
    REFUSED = "refused"
    MODELLED = "modelled"  # the simulator misbehaves as silicon does
    TOLERATED = "tolerated"  # it runs as if nothing were wrong
    NONE = "no"  # it cannot be read from registers


class Shown(NamedTuple):
    case: str
    capture: str


@dataclass(frozen=True)
class Report:
    reported: str
    treatment: Treatment = Treatment.REFUSED
    tolerated: str = ""
    note: str = ""
    ours: tuple[Shown, ...] = ()  # otherwise our programs keep to the report as it stands


REPORTS = {
    1: Report("A convolution leaves MRDMA on with COMB_USE 0: hang"),
    2: Report("The stream writes CNA's or CORE's S_POINTER: hang"),
    3: Report(
        "The word count leaves out the trailer: nothing runs",
        note="A count may run past the start command, where the task ends all the same.",
    ),
    4: Report("Bit 24 of MAC_GATING is cleared: hang"),
    5: Report(
        "CNA's SURF_STRIDE is not W·(H−4): wrong",
        tolerated="Registers do not hold the whole tensor's height, and the vendor pads surfaces. The stride is "
        "obeyed, and refused only if two surfaces share a byte.",
        ours=(
            Shown("Surfaces padded to four pixels, and tiles of a larger tensor", "vendor/mobilenet_v2"),
            Shown("Plain rows, whose surfaces are interleaved", "extended/boards/matmul_int8_to_int32_row_major"),
        ),
    ),
    6: Report(
        "The input does not fit its banks: wrong",
        note="Also too small a DATA_ENTRIES, and more than 12 banks. Mesa's layers of 48 or 112 channels trip this, "
        "and fail on boards too. A bank holds 2048 packed pixels, or 8192 grey ones, and half as many in float16.",
    ),
    7: Report("A row's last channel group starts past entry 2047: wrong"),
    8: Report(
        "Over 1022 input rows, a DPU size over 8190, a table row over 8176: wrong or hang",
        tolerated="Any number of rows and channels, since the vendor fills those fields, unless FEATURE_GRAINS, set "
        "to H+1, has wrapped.",
    ),
    9: Report(
        "Streamed weights have fewer banks than 2, or than 32 kernels take, with one to spare in 8 bits: wrong or hang",
        tolerated="Banks that hold just one group of kernels. The vendor's compiler budgets no spare.",
    ),
    10: Report(
        "Streamed weights with WEIGHT_REUSE, or with few FEATURE_GRAINS: wrong",
        tolerated="Few grains. Mesa sets about 52 whatever the height.",
    ),
    11: Report(
        "7×7 kernels on 224 channels or more, 11×11 on over 64: fails",
        tolerated="Depthwise tasks, and dense ones whose banks hold a whole group of kernels: the vendor emits both "
        "sizes where it fits.",
        ours=(Shown("A 7×7 depthwise task on any number of channels", "vendor/mobilenet_v2"),),
    ),
    12: Report("FC_DATA_BANK is not 0: wrong or hang"),
    13: Report(
        "8-bit dense output channels are no multiple of 32: hang",
        tolerated="Applies to the channel count that CORE is given. Both compilers have any number of kernels.",
        ours=(Shown("Any number of kernels", "mesa/conv3x3_s1_same_9x9x5_k7"),),
    ),
    14: Report(
        "8-bit depthwise channels are no multiple of 64: hang",
        tolerated="Likewise: only the output side is padded.",
        ours=(Shown("Any number of input channels", "mesa/dw3x3_s2_valid_9x9x120"),),
    ),
    15: Report(
        "SIZE_E + 1 is not the atoms that a group of kernels makes, or "
        "SURF_ADD not that many surfaces: hang or no output",
        tolerated="Any SURF_ADD that keeps groups apart. The vendor's broadcasts, which write one group, leave it "
        "too small.",
        ours=(Shown("One group whose pixels interleave with another task's", "vendor/resize_bilinear2"),),
    ),
    16: Report("8-bit depthwise with 32-bit output: wrong"),
    17: Report(
        "A depthwise task's pad bytes differ: wrong border",
        treatment=Treatment.MODELLED,
        note="Odd channels below 32 take the second byte. That reproduces a published board dump bit for bit.",
    ),
    18: Report(
        "The weight offset with 32-bit output, or with padded channels and a padded border: wrong",
        tolerated="The first is refused unless the offset is 0. Both compilers do the second, with the zero point "
        "in the spare weights, and the sum is modelled.",
        ours=(Shown("The weight offset with padded channels and a padded border", "mesa/conv3x3_s1_same_9x9x5_k7"),),
    ),
    19: Report(
        "Bit 15 of OUT_CVT_SCALE is set: negated output",
        tolerated="In a lone DPU, which is how the vendor multiplies by a negative constant.",
    ),
    20: Report(
        "BS has different shifts for the two signs: misscaled",
        tolerated="Before a PReLU in BN, which is how the vendor makes a leaky ReLU.",
        ours=(Shown("Two shifts before a PReLU", "vendor/conv_leaky"),),
    ),
    21: Report("BN fetches all three operand arrays: hang"),
    22: Report("Operands are fetched for a bypassed BS: the next job hangs"),
    23: Report(
        "A lone DPU with COMB_USE bit 0, or with ORIG_CHANNEL unlike CHANNEL: hang or wrong",
        tolerated="The bit together with the DPU's own COMB_USE, and counts that end in the same 16 channels. Lanes "
        "past ORIG_CHANNEL get OFFSET_PEND, which would explain the report.",
        ours=(
            Shown("Both bits, to join surfaces into a narrower type", "extended/vendor/softmax_channels"),
            Shown("An ORIG_CHANNEL within the last atom, to fill its other lanes", "extended/vendor/fp16_attention"),
        ),
    ),
    24: Report("A float16 multiply uses the operand converter, or an add does not: hang or wrong"),
    25: Report(
        "A bad EW_SURF_STRIDE, output over the operand, or ERDMA_DATA_MODE of 2 or more: wrong",
        tolerated="The stride and the second engine's address count only where there are enough surfaces for them to "
        "matter.",
        ours=(
            Shown("The whole tensor's stride in a tile of it", "mesa/add_block_56x56x24"),
            Shown(
                "A lone DPU that writes over an operand of one row of one surface", "extended/vendor/fp16_layer_norm"
            ),
        ),
    ),
    26: Report(
        "Reuse bits across jobs, or unchained tasks on rknpu: wrong at times",
        note="Also reuse after a task that fetched from another address. The rknpu model times out on a missing link.",
    ),
    27: Report(
        "A pool's window is over 8, its stride over its window, or its output too wide: wrong or hang",
        tolerated="Any width, an average's stride, and the size of a pool's only window: the vendor's pools are "
        "wider, its averages skip pixels, and its global maximum may end on one window of 9.",
    ),
    28: Report(
        "Pool padding as large as the window, an unread last row, or a write notch: hang or wrong",
        tolerated="The notch, since the vendor uses it. The unread row, since board tests pass with it; but they ran "
        "on stock rocket, whose reset after each pool would hide a later hang.",
    ),
    29: Report(
        "A pooling task on stock rocket: timeout",
        treatment=Treatment.MODELLED,
        note="The pool's result is written, the job's other tasks are dropped, and the wait succeeds.",
    ),
    30: Report(
        "A float16 table's entry plus its offset can be 0, and MINUS_EXP is not: a spike of 2^(17 − MINUS_EXP)",
        treatment=Treatment.MODELLED,
        tolerated="Always, with the spike reproduced.",
        note="A table that crosses zero counts, and so does a slope that leads there without a clamp.",
    ),
    31: Report(
        "An unaligned four-channel packed image in 8 bits: wrong",
        tolerated="Rows must lie a multiple of 16 pixels apart. The vendor allows any width within that.",
        note="In float16, rows 4 and 10 pixels apart pass on a board.",
    ),
    32: Report(
        "Linux 7.1 runs only a job's first task",
        treatment=Treatment.NONE,
        note="It depends on the kernel. The driver notices, since the job's last task never runs.",
    ),
    33: Report(
        "Some float16 channels differ between cores by about 2⁻¹⁶",
        treatment=Treatment.NONE,
        note="`doctor`'s float16 tolerance covers it.",
    ),
    34: Report(
        "Many timeouts kill a core until the power is cut",
        treatment=Treatment.NONE,
        note="`doctor` stops at the first hang.",
    ),
    35: Report("A transposed stride of 3, 5, 6 or 7: it is ignored, with no error"),
    36: Report("A leading pad of 12 to 15 at a transposed stride of 2: wrong"),
    37: Report(
        "An 8-bit convolution writes float16: wrong, except for small shapes",
        treatment=Treatment.TOLERATED,
        tolerated="Always, since nobody has found the limit. A lone DPU widens any shape.",
    ),
}
