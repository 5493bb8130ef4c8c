"""The settings of the RK3576's DPU that known streams use, each as the whole of its registers.

Most mode bits have no known meaning, and a task whose bits disagree with what it fetches may write nothing. So the
compiler writes only these rows.
"""

import enum
from typing import NamedTuple

NO_CLAMP = (-(1 << 31), (1 << 31) - 1)
ALL_LANES = 0x40FFFF  # in 0x40D0
TABLE_UPLOAD, TABLE_IN_USE = 0xFF0000, 0x02000006  # in LUT_CFG
# The scalars that BS or BN fetches follow each other in this order, each padded to so many bytes.
SCALAR_BYTES = {"scalar_alu": 32, "scalar_ow": 16, "scalar_mul": 16, "scalar_shift": 16}


class BsSettings(NamedTuple):
    config: int  # BS_CFG
    shifting: int  # BS_CFG_1
    multiplying: int  # the upper half of BS_CFG_2
    fetch: int  # BRDMA_CFG


class BsMode(enum.Enum):
    """The first three have run on boards. The others are from Rockchip's compiler."""

    OFF = BsSettings(0x53, 2, 0x0002, 0)
    DENSE = BsSettings(0x120080, 1, 0x8001, 0x710)
    DEPTHWISE = BsSettings(0x100092, 0, 0x0001, 0x510)
    DENSE_PER_TENSOR = BsSettings(0x120080, 0, 0x8002, 0x114)
    DEPTHWISE_PER_TENSOR = BsSettings(0x100092, 0, 0x0002, 0x110)
    ADD_AND_SCALE = BsSettings(0x100012, 0, 0, 0x1A)
    ADD = BsSettings(0x100012, 2, 0x0002, 2)
    ADD_AND_MULTIPLY_BY_CHANNEL = BsSettings(0x100012, 2, 0x0001, 0x402)
    MULTIPLY = BsSettings(0x52, 2, 0, 8)
    MULTIPLY_BY_CHANNEL = BsSettings(0x52, 2, 0x0001, 0x400)
    PRELU_BY_CHANNEL = BsSettings(0x52, 6, 0x0001, 0x400)


class BnSettings(NamedTuple):
    config: int  # BN_CFG
    fetch: int  # NRDMA_CFG


class BnMode(enum.Enum):
    OFF = BnSettings(0x903, 0)
    CLAMP = BnSettings(0x902, 0)
    ADD = BnSettings(0x920, 2)
    ADD_BY_CHANNEL = BnSettings(0x924, 0x100)
    ADD_AND_SCALE = BnSettings(0x20, 0x1A)
    LEAKY_RELU = BnSettings(0x402, 0x18)
    PRELU_BY_CHANNEL = BnSettings(0x602, 0x410)


class EwMode(enum.IntEnum):
    """EW_CFG, in 8 bits."""

    OFF = 0x010041C1
    TABLE = 0x01004140
    MAX = 0x8000C0C0
    MIN = 0x8001C0C0  # the RK3588's code, as the others are; no stream shows it, so we never emit it
    ADD = 0x8002C0C0
    MULTIPLY = 0x810F4094
