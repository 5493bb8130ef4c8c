"""RK3576 tasks as values by register address, written from the hardware's description and without our compiler."""

from contextlib import closing

import numpy as np

from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.chip import RK3576
from pydelegate.npu.commands import Enable, Stream, trailer, write
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.machine import Machine

COMMANDS, SOURCE, WEIGHTS, OPERAND, OUTPUT, BS_ARRAYS, BS_SCALARS, BN_ARRAYS, BN_SCALARS = (
    index << 20 for index in range(1, 10)
)
BUFFER_BYTES = 1 << 16
_BLOCKS = {Enable.CNA: 1, Enable.CORE: 3, Enable.DPU: 4, Enable.DPU_RDMA: 5}  # the first digit of their addresses
_LOWER_CLAMPS = {"BS": (0x4048, 0x4058), "BN": (0x406C, 0x4074), "EW": (0x4088, 0x40A4)}


def clamp(unit, low=-(1 << 31), high=(1 << 31) - 1):
    return {address + step: bound for address in _LOWER_CLAMPS[unit] for step, bound in ((0, low), (4, high))}


def _dpu(height, width, channels, group):
    """Every stage is off, and the surfaces are written one after the other."""
    registers = clamp("BS") | clamp("BN") | clamp("EW") | {0x4004: 0xE, 0x5004: 0xE, 0x40D0: 0x40FFFF}
    registers |= {0x4038: 0x53, 0x4044: 2, 0x4060: 0x903, 0x407C: 0x010041C1, 0x4084: 1, 0x40B0: 1, 0x5034: 0x41}
    registers |= {0x5020: BS_ARRAYS, 0x5024: BS_SCALARS, 0x502C: BN_ARRAYS, 0x5030: BN_SCALARS, 0x5038: OPERAND}
    for size, addresses in ((width, (0x4020, 0x500C)), (height, (0x4024, 0x5010)), (channels, (0x402C, 0x5014))):
        registers |= dict.fromkeys(addresses, size - 1)
    registers |= {0x4018: OUTPUT, 0x401C: height * width, 0x40B8: (group - 1) * height * width}
    return registers | {0x4034: (height - 1) << 16 | (width - 1)}


def alone(height, width, channels):
    modes = {0x400C: 5, 0x5044: 9, 0x4030: (channels - 1) << 16 | 0xF00, 0x40C0: 0x04440000, 0x4050: 0x20000}
    return _dpu(height, width, channels, 1) | modes | {0x5018: SOURCE}


def convolution(height, width, channels, kernels, side=1):
    """A dense one, whose padding keeps the size."""
    atoms, size, pad = ceil_div(channels, 16), (width - 1) << 16 | (height - 1), side // 2
    entries, per_kernel = RK3576.row_entries(width, atoms), side * side * 16 * atoms
    registers = _dpu(height, width, kernels, 2) | {0x400C: 0x40000004, 0x5044: 0x40000010, 0x40C0: 0x04440100}
    registers |= {0x4030: (kernels - 1) << 16 | 0x710, 0x4050: 0x21011 | (kernels - 1) // 16 % 2 << 8}
    registers |= {0x1004: 0xE, 0x3004: 0xE, 0x1010: 0xFFF, 0x1014: 9, 0x1048: 0xB, 0x108C: 0xF000F}
    registers |= {0x1020: per_kernel, 0x101C: per_kernel * kernels, 0x1110: WEIGHTS}
    registers |= {0x1024: (side - 1) * 0x1010000 | (kernels - 1), 0x1030: 2 * per_kernel << 16 | (width - 1)}
    registers |= {0x1028: entries * height << 16 | (channels - 1), 0x102C: size, 0x1078: size, 0x107C: channels - 1}
    registers |= {0x1034: height * width - 1, 0x1044: width << 16 | entries, 0x118C: (width - 1) * 0x10001}
    registers |= {0x1088: SOURCE, 0x1090: 4 * width, 0x1094: height * width, 0x1098: round_up(height * width, 4)}
    registers |= {0x3018: 0x10000001, 0x301C: registers[0x4034], 0x3020: kernels - 1, 0x1080: pad * 0x01010101}
    return registers | window(entries, first_bank=0, data_banks=4)


def window(entries, first_bank, data_banks):
    start, end = first_bank, first_bank + data_banks
    return {
        0x1018: 1 << 30 | data_banks << 8 | end,
        0x1038: start + 7 | (start == 7) << 8,
        0x103C: entries << 16 | 1024 * start,
        0x1040: 1024 * end << 16 | 1024 * start,
    }


def folded(height, width, channels, kernels):
    """A 3x3 convolution of a packed image."""
    line = width * channels // 16
    registers = convolution(height, width, channels, kernels, 3) | {0x3018: 0x10000081}
    registers |= {0x100C: 0x20000006 | (7 + channels) << 12, 0x1020: 48, 0x101C: 48 * kernels, 0x1028: 11}
    registers |= {0x1090: line, 0x1078: (line - 1) << 16 | (height - 1), 0x104C: 0x40004000, 0x1050: 0x40004000}
    return registers | {0x1048: sum(14 << 4 + 6 * lane for lane in range(channels))}


def commands(registers, enable=None):
    enable = enable or (Enable.CONVOLUTION if 0x1004 in registers else Enable.DPU_ALONE)
    digits = {digit for block, digit in _BLOCKS.items() if block in enable}
    return [
        write(register, registers.get(address, 0) % (1 << 32))
        for address, register in RK3576.registers.by_address.items()
        if address >> 12 in digits
    ] + trailer(enable)


def in_atoms(values):
    height, width, channels = values.shape
    padded = np.pad(values, [(0, 0), (0, 0), (0, -channels % 16)]).astype(np.int8)
    return padded.reshape(height, width, -1, 16).transpose(2, 0, 1, 3)


def from_atoms(atoms, shape):
    height, width, channels = shape
    surfaces = atoms[: ceil_div(channels, 16) * height * width].reshape(-1, height, width, 16)
    return surfaces.transpose(1, 2, 0, 3).reshape(height, width, -1)[..., :channels]


def run(engine, words, memory):
    """Run one task, and return the atoms at OUTPUT."""
    with closing(Machine(EngineChoice(engine), chip=RK3576)) as machine:
        buffers = {start: machine.allocate(start, BUFFER_BYTES) for start in range(COMMANDS, BN_SCALARS + 1, COMMANDS)}
        for start, data in {**memory, COMMANDS: np.array(words, np.uint64)}.items():
            machine.write(buffers[start], 0, np.frombuffer(bytes(np.ascontiguousarray(data)), np.uint8))
        machine.run([Stream(COMMANDS, len(words))])
        return machine.read(buffers[OUTPUT], 0, BUFFER_BYTES).view(np.int8).reshape(-1, 16).copy()
