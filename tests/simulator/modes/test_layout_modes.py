"""The DPU as a data mover, on seeded shapes that no capture has, against NumPy."""

import numpy as np
import pytest

from pydelegate.errors import StreamError
from pydelegate.npu.commands import Stream
from pydelegate.npu.decode import decode_job
from pydelegate.npu.description import SPARE_BYTE
from pydelegate.npu.elements import FLOAT16, INT8, INT16
from pydelegate.npu.modes import CHANNEL_MAX, Extract
from pydelegate.npu.registers import DPU, DPU_RDMA
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.playback import replay
from pydelegate.streams.capture import Capture, CapturedBuffer, recorded_output
from tests.support.opencl import every_engine
from tests.support.recipes import (
    OUTPUT,
    SOURCE,
    UNTOUCHED,
    WEIGHTS,
    convolution,
    from_atoms,
    in_atoms,
    interleave,
    lone,
    raw,
    run,
    scatter,
    transpose,
)

seeds = pytest.mark.parametrize("seed", range(4))
both_widths = pytest.mark.parametrize("element", [INT8, INT16], ids=str)


def sizes(seed, *limits):
    return np.random.default_rng(seed).integers(2, np.add(limits, 1)).tolist()


def noise(*shape, element=INT8):
    data = np.random.default_rng(shape).integers(0, 256, np.prod(shape) * element.bytes, np.uint8)
    return data.view(element.dtype).reshape(shape)


def assert_writes(engine, tasks, source, expected):
    result, wanted = run(engine, tasks, {SOURCE: source}), np.ravel(expected).view(np.uint8)
    assert np.array_equal(result[: wanted.size], wanted)
    assert (result[wanted.size :] == UNTOUCHED).all()


@every_engine
@seeds
def test_interleaving_gives_plain_pixels(engine, seed):
    eights, surfaces, slack = sizes(seed, 40, 13, 9)
    x = noise(surfaces, 8 * eights + slack, 16)
    assert_writes(engine, [interleave(8 * eights, surfaces, x.shape[1])], x, x[:, : 8 * eights].transpose(1, 0, 2))


@seeds
def test_deinterleaving_takes_up_to_eight_surfaces_at_a_time(seed):
    pixels, surfaces = sizes(seed, 100, 23)
    x, tasks = noise(pixels, surfaces, 16), []
    for first in range(0, surfaces, 8):
        group = min(surfaces - first, 8)
        task = raw(1, pixels, group).reading(SOURCE + 16 * first, surfaces, 0)
        task.writing(OUTPUT + 16 * first * pixels, (1, pixels), group, pixels, group * pixels, (group - 1) * pixels)
        tasks.append(scatter(task))
    assert_writes("reference", tasks, x, x.transpose(1, 0, 2))


def plane(squares, element):
    """One surface to a plane for each of its channels."""
    lanes, rows = element.lanes, element.lanes // 8
    task = raw(1, squares, lanes).writing(OUTPUT, (rows, 1), 8, squares, 1, 8 * squares - 1)
    return transpose(task, lanes * squares, squares, element.bits)


@every_engine
@both_widths
@seeds
def test_transposing_a_surface_gives_planes(engine, seed, element):
    (squares,) = sizes(seed, 60)
    x = noise(squares * element.lanes, element.lanes, element=element)
    assert_writes(engine, [plane(squares, element)], x, x.T)


@both_widths
@seeds
def test_flipping_planes_gives_a_surface(seed, element):
    (squares, slack), lanes = sizes(seed, 60, 5), element.lanes
    x = noise(lanes, (squares + slack) * lanes, element=element)
    task = raw(squares, lanes, 1).reading(SOURCE, squares + slack, 1).writing(OUTPUT, (lanes // 8, 1), 8, 1, lanes, 7)
    assert_writes("reference", [transpose(task, lanes * squares, squares, element.bits)], x, x[:, : squares * lanes].T)


def rows_to_columns(height, width):
    task = raw(width, height, 1).reading(SOURCE, width, 1).writing(OUTPUT, (1, height), 1, height, height)
    return task.set(DPU.WDMA_SIZE_0, size_c_wdma=width - 1)


@every_engine
@seeds
def test_a_reshaping_copy_swaps_rows_and_columns(engine, seed):
    x = noise(*sizes(seed, 30, 30), 16)
    assert_writes(engine, [rows_to_columns(*x.shape[:2])], x, x.transpose(1, 0, 2))


def pick(height, width, element):
    task = raw(1, height, width).writing(OUTPUT, (height, width), 1, 0, 0)
    kind = Extract.BITS_8 if element is INT8 else Extract.BITS_16
    return task.set(DPU.FEATURE_MODE_CFG, nonalign=1, rgp_type=kind, surf_len=-(-height * width // element.lanes))


def with_spoilt_tail(values):
    data = np.ravel(values).view(np.uint8)
    return np.append(data, np.full(-data.size % 16, SPARE_BYTE, np.uint8))


@every_engine
@both_widths
@seeds
def test_an_extract_keeps_the_first_value_of_each_atom(engine, seed, element):
    x = noise(*sizes(seed, 30, 30), element.lanes, element=element)
    assert_writes(engine, [pick(*x.shape[:2], element)], x, with_spoilt_tail(x[:, :, 0]))


def channel_max(pixels, channels):
    task = lone((1, pixels, channels), FLOAT16).unconverted().writing(OUTPUT, (1, pixels), 1, 0, 0)
    task.set(DPU.FEATURE_MODE_CFG, nonalign=1, surf_len=-(-pixels // 8)).set(DPU.OUT_CVT_SHIFT, cvt_round=1)
    return task.set(DPU.DATA_CUBE_HEIGHT, minmax_ctl=CHANNEL_MAX)


@every_engine
@seeds
def test_the_maximum_over_channels_counts_unused_lanes_too(engine, seed):
    pixels, surfaces = sizes(seed, 128, 20)
    x = np.random.default_rng(seed).normal(-3, 1, (1, pixels, 8 * surfaces)).astype(np.float16)
    task = channel_max(pixels, 8 * surfaces).set(DPU.DATA_CUBE_CHANNEL, orig_channel=8 * surfaces - 5)
    assert_writes(engine, [task], in_atoms(x, FLOAT16), with_spoilt_tail(x.max(axis=2)))


@every_engine
@pytest.mark.parametrize("element", [INT8, INT16, FLOAT16], ids=str)
@pytest.mark.parametrize("short", ["orig_channel", "channel"])
def test_lanes_past_either_channel_count_are_filled(engine, element, short):
    x = noise(5, 7, 3 * element.lanes).astype(element.dtype)
    real, task = x.shape[2] - 3, lone(x.shape, element).set(DPU.OFFSET_PEND, offset_pend=0xFBFF)
    task.set(DPU.DATA_CUBE_CHANNEL, **{short: real - 1})
    if short == "channel":
        task.set(DPU_RDMA.DATA_CUBE_CHANNEL, channel=real - 1)
    expected = x.copy()
    expected[:, :, real:] = np.array([0xFBFF], np.uint16).view(element.dtype)[0]
    assert_writes(engine, [task], in_atoms(x, element), in_atoms(expected, element))


@every_engine
@pytest.mark.parametrize("element", [INT8, FLOAT16], ids=str)
def test_what_a_convolution_leaves_in_unused_lanes_is_spoilt(engine, element):
    result = run(engine, [convolution((3, 5, 32), 19, element, element)], {})
    lanes = from_atoms(result, (3, 5, 32), element)
    assert not lanes[:, :, :19].any() and (np.ascontiguousarray(lanes[:, :, 19:]).view(np.uint8) == SPARE_BYTE).all()


@pytest.mark.parametrize(
    ("task", "register", "fields", "why"),
    [
        (lambda: plane(3, INT8), DPU.FEATURE_MODE_CFG, {"surf_len": 47}, "SURF_LEN = 48"),
        (lambda: plane(3, INT8), DPU.WDMA_SIZE_0, {"size_c_wdma": 0}, "SIZE_C_WDMA = 2"),
        (lambda: plane(3, INT8), DPU.FEATURE_MODE_CFG, {"tp_en": 1}, "TP_EN = 0"),
        (lambda: plane(3, INT8), DPU.BS_CFG, {"bs_bypass": 0}, "a transpose with arithmetic"),
        (lambda: plane(3, INT16), DPU.WDMA_SIZE_0, {"tp_precision": 0}, "a transpose takes 16 atoms"),
        (lambda: interleave(16, 3, 16), DPU.WDMA_SIZE_0, {"tp_precision": 0}, "TP_PRECISION = 1"),
        (lambda: interleave(16, 3, 16), DPU.WDMA_SIZE_1, {"height_wdma": 0}, "several blocks"),
        (lambda: interleave(16, 3, 16), DPU.OUT_CVT_OFFSET, {"out_cvt_offset": 1}, "a scatter with arithmetic"),
        (lambda: interleave(16, 3, 16), DPU.DATA_CUBE_WIDTH, {"width": 5}, "neither what is read"),
        (lambda: scatter(lone((1, 8, 16), INT8)), DPU.OFFSET_PEND, {}, "not modelled in these types"),
        (lambda: scatter(convolution((1, 8, 32), 32, INT8, INT8)), DPU.OFFSET_PEND, {}, "TP_EN = 0"),
        (lambda: rows_to_columns(4, 6), DPU.WDMA_SIZE_0, {"size_c_wdma": 0}, "SIZE_C_WDMA = 5"),
        (lambda: rows_to_columns(4, 6), DPU.WDMA_SIZE_1, {"width_wdma": 4}, "do not fill whole blocks"),
        (lambda: pick(4, 8, INT8), DPU.FEATURE_MODE_CFG, {"surf_len": 32}, "SURF_LEN = 2"),
        (lambda: pick(4, 8, INT8), DPU.FEATURE_MODE_CFG, {"rgp_type": 1}, "RGP_TYPE"),
        (lambda: channel_max(129, 8), DPU.OFFSET_PEND, {}, "over 128 pixels"),
        (lambda: channel_max(9, 8), DPU.DATA_CUBE_HEIGHT, {"minmax_ctl": 5}, "MINMAX_CTL = 7"),
    ],
)
def test_a_setting_that_no_stream_shows_is_refused(task, register, fields, why):
    with pytest.raises(StreamError, match=why):
        decode_job([task().set(register, **fields).words()])


@pytest.mark.parametrize(("lanes", "passes"), [(SPARE_BYTE, True), (0, True), (1, False)])
def test_a_capture_may_expect_unused_lanes_as_computed(lanes, passes):
    """As the recordings of version 0.1 do."""
    words = np.array(convolution((1, 1, 32), 3, INT8, INT8).words(), "<u8")
    buffers = [CapturedBuffer(str(at), at, np.zeros(4096, np.uint8)) for at in (SOURCE, WEIGHTS, OUTPUT)]
    expected = recorded_output("output", OUTPUT, 16, np.array([[[0] * 3 + [lanes] * 13]], np.int8))
    commands, jobs = CapturedBuffer("commands", 0, words.view(np.uint8)), ((Stream(0, words.size),),)
    (result,) = replay(Capture("", "", "", "simulator", (commands, *buffers), jobs, (expected,)), EngineChoice())
    assert result.passed == passes
