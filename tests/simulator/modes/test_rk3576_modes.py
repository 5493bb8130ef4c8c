"""The RK3576's 8-bit modes, with values and combinations that no capture has, against NumPy."""

import struct

import numpy as np
import pytest

from pydelegate.errors import StreamError
from pydelegate.npu.chip import RK3576
from pydelegate.npu.commands import Enable, write
from pydelegate.npu.decode import CoreState, load_job
from pydelegate.npu.hazards import Standing, find_hazards
from pydelegate.npu.rk3576.modes import NO_CLAMP
from pydelegate.npu.rk3576.registers import DPU
from tests.support import rk3576_recipes as r
from tests.support.opencl import every_engine
from tests.support.rk3576_recipes import OPERAND, SOURCE, WEIGHTS, commands, from_atoms, in_atoms, run

SHAPE = (3, 5, 24)
ADDEND, MULTIPLIER, SHIFTS = -37, 11, (2, 5)
ADDENDS, MULTIPLIERS = np.arange(-160, 160, 10), np.arange(-13, 19)
WITHOUT_RDMA = Enable.CONVOLUTION & ~Enable.DPU_RDMA


def noise(*shape, most=128):
    return np.random.default_rng(shape).integers(-most, most, shape)


def rounded(x, shift):
    return np.rint(x / 2.0**shift).astype(np.int64)


def shifted(x):
    return rounded(x, np.where(x < 0, SHIFTS[1], SHIFTS[0]))


def stored(x, shift=0):
    return np.clip(rounded(x, shift), -128, 127)


def hazards(*tasks):
    *_, last = load_job(map(commands, tasks), CoreState(chip=RK3576))
    return [(hazard.number, hazard.register.address) for hazard in find_hazards(last, Standing.TOLERATED)]


def fetched(selector):
    """Return the arrays and the scalars that a selector chooses."""
    arrays = {0x100: ADDENDS.astype("<i4"), 0x400: MULTIPLIERS.astype("<i2")}
    scalars = {
        2: struct.pack("<i12xi12x", ADDEND, ADDEND),
        8: struct.pack("<h14x", MULTIPLIER),
        0x10: struct.pack("<BB14x", *SHIFTS),
    }
    blocks = [values.reshape(4, 8).view(np.uint8) for bit, values in arrays.items() if selector & bit]
    return np.hstack(blocks or [[]]), np.array(bytearray().join(v for bit, v in scalars.items() if selector & bit))


BS_ROWS = {
    (0x53, 2, 0x0002, 0): lambda x: x,
    (0x100012, 0, 0, 0x1A): lambda x: shifted((x + ADDEND) * MULTIPLIER),
    (0x100012, 2, 0x0002, 2): lambda x: x + ADDEND,
    (0x100012, 2, 0x0001, 0x402): lambda x: (x + ADDEND) * MULTIPLIERS[:24],
    (0x52, 2, 0, 8): lambda x: x * MULTIPLIER,
    (0x52, 6, 0x0001, 0x400): lambda x: np.where(x < 0, x * MULTIPLIERS[:24], x),
}
BN_ROWS = {
    (0x903, 0): lambda x: x,
    (0x902, 0): lambda x: x,
    (0x920, 2): lambda x: x + ADDEND,
    (0x924, 0x100): lambda x: x + ADDENDS[:24],
    (0x20, 0x1A): lambda x: shifted((x + ADDEND) * MULTIPLIER),
    (0x402, 0x18): lambda x: shifted(np.where(x < 0, x * MULTIPLIER, x)),
    (0x602, 0x410): lambda x: shifted(np.where(x < 0, x * MULTIPLIERS[:24], x)),
}
EW_ROWS = {0x8002C0C0: np.add, 0x8000C0C0: np.maximum, 0x810F4094: np.multiply}


@every_engine
@pytest.mark.parametrize("bounds", [None, (0, 900), (-700, 800)], ids=str)
@pytest.mark.parametrize("bs", BS_ROWS, ids=str)
def test_each_row_of_bs_combines_with_each_of_bn_and_with_any_clamp(engine, bs, bounds):
    x = noise(*SHAPE)
    for bn in BN_ROWS:
        task = r.alone(*SHAPE) | {0x4038: bs[0], 0x4044: bs[1], 0x4050: bs[2] << 16, 0x501C: bs[3]}
        task |= {0x4060: bn[0], 0x5028: bn[1], 0x40B4: 3}
        expected = x
        for unit, stage, config in (("BS", BS_ROWS[bs], bs[0]), ("BN", BN_ROWS[bn], bn[0])):
            expected = stage(expected)
            if bounds and not config & 1:
                task, expected = task | r.clamp(unit, *bounds), np.clip(expected, *bounds)
        places = (r.BS_ARRAYS, r.BS_SCALARS, r.BN_ARRAYS, r.BN_SCALARS)
        memory = dict(zip(places, (*fetched(bs[3]), *fetched(bn[1])), strict=True))
        result = run(engine, commands(task), {SOURCE: in_atoms(x), **memory})
        assert np.array_equal(from_atoms(result, SHAPE), stored(expected, 3)), bn


def pointwise():
    """Return a 1x1 convolution, its memory and its sums."""
    x, weights = noise(3, 5, 16, most=8), noise(24, 16, most=4)
    return r.convolution(3, 5, 16, 24), {SOURCE: in_atoms(x), WEIGHTS: weights.astype(np.int8)}, x @ weights.T


@every_engine
@pytest.mark.parametrize("bounds", [NO_CLAMP, (-300, 400)], ids=["unclamped", "clamped"])
@pytest.mark.parametrize("mode", EW_ROWS, ids=hex)
@pytest.mark.parametrize(
    ("convolves", "fetch"), [(False, 0x44), (False, 0x40000044), (True, 0x44), (True, 0x10000044), (True, 0x50000044)]
)
def test_each_operation_takes_a_tensor_or_a_pixel_alone_or_after_a_convolution(engine, mode, convolves, fetch, bounds):
    task, memory, x = pointwise()
    if not convolves:
        task, memory, x = r.alone(*SHAPE), {SOURCE: in_atoms(stored(x))}, stored(x)
    by_pixel = fetch >> 30
    operand = noise(*(SHAPE if by_pixel else (1, 1, 24)))
    task |= {0x407C: mode, 0x5034: fetch, 0x5040: 15 if by_pixel else 1, 0x506C: 15 * convolves, 0x40B4: 2}
    task |= {0x4080: 9, 0x4084: 2 << 16 | -3 % 0x10000, 0x5044: task[0x5044] | 8} | r.clamp("EW", *bounds)
    result = run(engine, commands(task), {**memory, OPERAND: in_atoms(operand)})
    expected = np.clip(EW_ROWS[mode](x, rounded((operand + 9) * -3, 2)), *bounds)
    assert np.array_equal(from_atoms(result, SHAPE), stored(expected, 2))


@every_engine
@pytest.mark.parametrize(
    ("changes", "enable", "shift"),
    [
        (r.window(2, first_bank=7, data_banks=4), None, 0),
        (r.window(2, first_bank=7, data_banks=5), None, 0),
        ({0x3024: 0x21}, None, 1),
        ({}, WITHOUT_RDMA, 0),
    ],
)
def test_a_convolution_runs_in_the_upper_window_with_halved_sums_or_without_operands(engine, changes, enable, shift):
    task, memory, sums = pointwise()
    assert hazards(task | changes) == []
    assert np.array_equal(from_atoms(run(engine, commands(task | changes, enable), memory), SHAPE), stored(sums, shift))


@pytest.mark.parametrize("changes", [{0x4060: 0x920}, {0x407C: 0x8002C0C0}])
def test_an_operand_that_nothing_fetches_is_refused(changes):
    task, memory, _ = pointwise()
    with pytest.raises(StreamError, match="an operand needs DPU_RDMA"):
        run("reference", commands(task | changes, WITHOUT_RDMA), memory)


@every_engine
@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize(("rows", "columns"), [((-9,) * 4, (0,) * 4), ((5, -6, 7, -8), (-1, 2, -3, 4))])
def test_a_packed_image_has_pads_for_each_lane_of_its_rows_and_of_its_columns(engine, channels, rows, columns):
    x, weights = noise(4, 16, channels, most=16), noise(3, 20, 4, 4, most=4)
    pads = {0x1084: rows, 0x1070: columns}
    task = r.folded(4, 16, channels, 20) | {at: int(np.int8(pad).view("<u4")[0]) for at, pad in pads.items()}
    padded = np.empty((6, 18, channels), int)
    padded[:], padded[1:-1], padded[1:-1, 1:-1] = rows[:channels], columns[:channels], x
    sums = sum(padded[i : i + 4, j : j + 16] @ weights[i, :, j, :channels].T for i in range(3) for j in range(3))
    result = run(engine, commands(task | {0x40B4: 1}), {SOURCE: x.astype(np.int8), WEIGHTS: weights.astype(np.int8)})
    assert np.array_equal(from_atoms(result, sums.shape), stored(sums, 1))


@every_engine
@pytest.mark.parametrize(("start", "end", "step_bits"), [(-64, 96, 3), (0, 100, 0), (-90, 0, 1)])
def test_a_table_has_any_step_and_limits_and_either_half_may_be_empty(engine, start, end, step_bits):
    x, entries, upload = noise(*SHAPE), noise(2, 513), []
    for side, values in enumerate(entries.tolist()):
        upload += [write(DPU.LUT_ACCESS_CFG, 0x20000 | side << 16)]
        upload += [write(DPU.LUT_ACCESS_DATA, value % 0x10000) for value in values]
    task = r.alone(*SHAPE) | {0x407C: 0x01004140, 0x4108: 0x02000006, 0x410C: step_bits * 0x10100}
    task |= dict.fromkeys(range(0x4110, 0x4120, 4), start) | dict.fromkeys(range(0x4140, 0x4150, 4), end)
    task |= {0x4188: 0x70000, 0x418C: 0x70007, 0x4190: 0x90009, 0x4194: 0x90009}
    places = np.arange(513) << step_bits
    inside = np.floor(np.where(x < 0, np.interp(x - start, places, entries[0]), np.interp(x, places, entries[1])))
    result = run(engine, upload + commands(task), {SOURCE: in_atoms(x)})
    assert np.array_equal(from_atoms(result, SHAPE), np.select([x < start, x >= end], [7, 9], inside))


def in_blocks(height, width, channels, block, declared):
    """A copy whose blocks have a notch of 2, and 3 atoms between them."""
    shape = {0x4034: (block[0] - 1) << 16 | (block[1] - 1), 0x4030: (declared - 1) << 16 | 0xF00}
    return r.alone(height, width, channels) | shape | {0x4028: 2, 0x40B8: 3}


@every_engine
@pytest.mark.parametrize(
    ("block", "declared", "offset"),
    [((6, 1), 128, 1), ((1, 6), 128, 1), ((1, 6), 32, 0), ((3, 4), 32, 0), ((2, 8), 32, 0)],
)
def test_the_pixels_are_cut_into_blocks_of_the_written_size(engine, block, declared, offset):
    x, (rows, columns) = noise(4, 6, 32, most=100), block
    result = run(engine, commands(in_blocks(4, 6, 32, block, declared) | {0x40AC: offset}), {SOURCE: in_atoms(x)})
    index, row, column = np.indices((48 // (rows * columns), rows, columns)).reshape(3, -1)
    expected = np.zeros_like(result)
    block_atoms = (rows - 1) * (columns + 2) + columns
    expected[index * (block_atoms + 3) + row * (columns + 2) + column] = in_atoms(x + offset).reshape(-1, 16)
    assert np.array_equal(result, expected)


def test_a_reshaping_copy_with_arithmetic_is_refused():
    with pytest.raises(StreamError, match="a reshaping copy with arithmetic is not modelled"):
        run("reference", commands(in_blocks(4, 6, 32, (3, 4), 32) | {0x40AC: 1}), {})


def test_the_fetch_may_count_whole_atoms_and_no_more():
    x = noise(*SHAPE)
    result = run("reference", commands(r.alone(*SHAPE) | {0x5014: 31}), {SOURCE: in_atoms(x)})
    assert np.array_equal(from_atoms(result, SHAPE), x)
    with pytest.raises(StreamError, match="the DPU has 24 channels"):
        run("reference", commands(r.alone(*SHAPE) | {0x5014: 32}), {})


def test_a_dpu_that_runs_alone_has_no_groups():
    with pytest.raises(StreamError, match="hazard 111"):
        run("reference", commands(r.alone(*SHAPE) | {0x4050: 0x20100}), {})


def test_the_weights_have_all_the_entries_that_the_rows_leave():
    """Two banks and three quarters hold these 144 KiB, and two and a half do not hold 162."""
    fits = r.convolution(1, 1, 512, 32, 3) | {0x1040: 4352 << 16}
    too_many = r.convolution(1, 1, 576, 32, 3) | {0x1040: 4608 << 16}
    refused = [list(find_hazards(task)) for task in load_job(map(commands, (fits, too_many)), CoreState(chip=RK3576))]
    assert [[hazard.number for hazard in found] for found in refused] == [[], [104]]


def test_rows_and_weights_are_kept_only_where_the_last_convolution_has_left_them():
    first = r.convolution(3, 4, 16, 16)
    second = first | {0x1018: first[0x1018] | 1 << 31, 0x1038: 7 | 1 << 31, 0x1088: SOURCE + 3 * 4 * 16}
    assert hazards(first, second) == []
    assert hazards(first, second | {0x1088: SOURCE}) == [(26, 0x1018)]
    assert hazards(first, second | {0x1110: OPERAND}) == [(26, 0x1038)]


@pytest.mark.parametrize(
    ("address", "bit"),
    [
        *((address, 0) for address in (0x1010, 0x103C, 0x1040, 0x1070, 0x1074, 0x108C, 0x4030, 0x40C0, 0x40CC)),
        *((address, 30) for address in (0x1018, 0x400C, 0x5044)),
        *((0x1038, 8), (0x3018, 28), (0x3024, 5), (0x5044, 3)),
    ],
)
def test_a_field_that_enters_no_arithmetic_is_not_ignored_in_silence(address, bit):
    task = r.convolution(3, 5, 16, 24)
    assert hazards(task | {address: task.get(address, 0) ^ 1 << bit}) == [(112, address)]
