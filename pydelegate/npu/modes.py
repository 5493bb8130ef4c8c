"""Names for the values of mode fields."""

import enum


class Precision(enum.IntEnum):
    INT8 = 0
    INT16 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    INT32 = 4
    FLOAT32 = 5
    INT4 = 6
    TFLOAT32 = 7


class Width(enum.IntEnum):
    """Operand widths, for the fields that take one in place of a precision."""

    BITS_4 = 0
    BITS_8 = 1
    BITS_16 = 2
    BITS_32 = 3


WIDTHS = {4: Width.BITS_4, 8: Width.BITS_8, 16: Width.BITS_16, 32: Width.BITS_32}


class ConvMode(enum.IntEnum):
    DENSE = 0
    DEPTHWISE = 3


class Alu(enum.IntEnum):
    MAX = 0
    MIN = 1
    ADD = 2
    DIVIDE = 3
    SUBTRACT = 4


class Extract(enum.IntEnum):
    """RGP_TYPE: how much of each atom the DPU keeps."""

    BITS_8 = 2
    BITS_16 = 3


class DataUse(enum.IntFlag):
    """The per-channel arrays that BS or BN fetches. They follow each other in this order."""

    ADDENDS = 1
    WEIGHT_OFFSETS = 2
    MULTIPLIERS = 4


OPERAND_BYTES = {DataUse.ADDENDS: 4, DataUse.WEIGHT_OFFSETS: 2, DataUse.MULTIPLIERS: 2}

OUTPUT_TO_MEMORY = 2
LONGEST_BURST = 15
POOL_BURST = 3
PACKED_CHANNELS_BASE = 7  # ARGB_IN is this plus the image's channels
TWO_OPERAND_ENGINES = 5  # COMB_USE for an operand that follows a convolution
TWO_SOURCE_ENGINES = 3  # COMB_USE for a source whose surfaces are joined in pairs, into a narrower type
TRANSPOSE_GROUP = 8  # the surfaces that a transpose scatters to
CHANNEL_MAX = 7  # MINMAX_CTL for the maximum over channels
CHANNEL_MAX_PIXELS = 128  # the vendor starts another task after this many
MAX_MINUS_EXP = 15  # float16's bias; nobody has measured more
