"""Settings that Rockchip's compiler emits and ours does not. Each stream is one of our tasks with fields changed."""

from contextlib import closing

import numpy as np
import pytest

from pydelegate.compiler import compile_nodes
from pydelegate.compiler.plan import Settings
from pydelegate.compiler.target import Target
from pydelegate.errors import StreamError
from pydelegate.npu.commands import KernelDriver, Stream
from pydelegate.npu.decode import decode_job
from pydelegate.npu.description import SPARE_BYTE, Pooling
from pydelegate.npu.modes import PACKED_CHANNELS_BASE, Precision, Width
from pydelegate.npu.registers import CNA, DPU, DPU_RDMA, PPU, PPU_RDMA
from pydelegate.program import Region
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.machine import Machine
from pydelegate.verify.cases.builder import GraphBuilder
from tests.support.boards import ADDRESSES, program_for, task_words, with_fields
from tests.support.opencl import needs_opencl

ROOM = 1 << 20
BYTES = np.random.default_rng(0).integers(-128, 128, ROOM, np.int8)


@pytest.fixture(params=["reference", "native", pytest.param("opencl", marks=needs_opencl)])
def engine(request):
    return request.param


def case(name):
    return program_for(KernelDriver.RKNPU, name)


def convolution(shape, kernels, size, dtype="int8", **options):
    builder = GraphBuilder(dtype)
    graph = builder.graph(builder.convolve(builder.value(shape), kernels, size, **options))
    return compile_nodes(graph, [0], Settings(Target.of(KernelDriver.RKNPU), "all", fp16=True))


def changed(program, changes):
    words = task_words(program)[0]
    for register, fields in changes.items():
        words = with_fields(words, register, **fields)
    return words


def run(engine, program, changes, data=BYTES):
    """The output region after the program's first task, with `data` at the start of the input region."""
    words = np.array(changed(program, changes), "<u8")
    contents = {Region.COMMANDS: words, Region.CONSTANTS: program.constants, Region.INPUT: data.ravel()}
    with closing(Machine(EngineChoice(engine))) as machine:
        buffers = {region: machine.allocate(ADDRESSES[region], ROOM) for region in Region}
        for region, content in contents.items():
            machine.write(buffers[region], 0, content.view(np.uint8))
        machine.run([Stream(ADDRESSES[Region.COMMANDS], len(words))])
        return machine.read(buffers[Region.OUTPUT], 0, ROOM).view(np.int8).copy()


def atoms(memory, *shape):
    return memory[: np.prod(shape) * 16].reshape(*shape, 16)


def input_size(height, width):
    return {
        CNA.DATA_SIZE0: {"datain_height": height, "datain_width": width},
        CNA.FC_DATA_SIZE0: {"dma_height": height, "dma_width": width},
    }


def test_a_lone_dpu_fills_the_lanes_past_the_real_channel_count(engine):
    changes = {DPU.DATA_CUBE_CHANNEL: {"orig_channel": 23}, DPU.OFFSET_PEND: {"offset_pend": 0xFFED}}
    expected = run("reference", case("multiply"), {})
    atoms(expected, 2, 10, 10)[1, :, :, 8:] = -19
    assert np.array_equal(run(engine, case("multiply"), changes), expected)


def test_the_shift_of_a_prelu_applies_to_both_signs(engine):
    """As in a convolution with a leaky ReLU and then an add."""
    changes = {
        DPU.BS_CFG: {"bs_bypass": 1},
        DPU.BN_MUL_CFG: {"bn_mul_operand": 3, "bn_mul_shift_value": 2},
        DPU.DATA_FORMAT: {"bn_mul_shift_value_neg": 2},
        DPU.OUT_CVT_SCALE: {"out_cvt_scale": 1},
        DPU.OUT_CVT_SHIFT: {"out_cvt_shift": 0},
        DPU.OUT_CVT_OFFSET: {"out_cvt_offset": 0},
    }
    x = atoms(BYTES, 2, 10, 10).astype(int)
    result = atoms(run(engine, case("leaky ReLU"), changes), 2, 10, 10)
    assert np.array_equal(result, np.rint(np.where(x < 0, 3 * x, x) / 4))


def test_a_lone_dpu_may_negate_with_its_output_scale(engine):
    """As in a multiplication by a negative constant."""
    changes = {
        DPU.BS_CFG: {"bs_bypass": 1},
        DPU.OUT_CVT_SCALE: {"out_cvt_scale": -3},
        DPU.OUT_CVT_SHIFT: {"out_cvt_shift": 2},
        DPU.OUT_CVT_OFFSET: {"out_cvt_offset": 5},
    }
    result = atoms(run(engine, case("quantize"), changes), 2, 10, 10)
    assert np.array_equal(result, np.rint(atoms(BYTES, 2, 10, 10) * -0.75) + 5)


def test_a_convolution_may_take_a_broadcast_operand(engine):
    program = case("convolution with fused add")
    changes = {
        DPU.EW_CFG: {"ew_data_mode": 0},
        DPU_RDMA.ERDMA_CFG: {"erdma_data_mode": 0},
        DPU_RDMA.FEATURE_MODE_CFG: {"comb_use": 0, "mrdma_disable": 1},
        DPU_RDMA.EW_BASE_ADDR: {"ew_base_addr": ADDRESSES[Region.INPUT]},
    }
    image = atoms(BYTES, 2, 10, 10)
    spelled_out = np.concatenate([image, np.broadcast_to(atoms(BYTES, 2, 1, 1), image.shape)])
    assert np.array_equal(run(engine, program, changes), run("reference", program, {}, spelled_out))


def test_the_output_may_follow_a_fused_operand_of_one_surface():
    operand = ADDRESSES[Region.OUTPUT] - 10 * 10 * 16
    changes = {
        DPU_RDMA.SRC_BASE_ADDR: {"src_base_addr": operand},
        DPU_RDMA.EW_BASE_ADDR: {"ew_base_addr": ADDRESSES[Region.OUTPUT]},
    }
    with pytest.raises(StreamError, match="hazard 25"):
        decode_job([changed(case("convolution with fused add"), changes)])
    changes |= {
        CNA.WEIGHT_SIZE0: {"weight_bytes": 16 * 32},
        CNA.WEIGHT_SIZE2: {"weight_kernels": 16},
        DPU.DATA_CUBE_CHANNEL: {"orig_channel": 15},
    }
    (task,) = decode_job([changed(case("convolution with fused add"), changes)])
    assert task.elementwise.operand.surfaces == (operand,)


def test_unpooling_may_repeat_rows_and_columns_unequally(engine):
    repeats = {"kernel_height": 2, "kernel_stride_height": 2, "kernel_width": 1, "kernel_stride_width": 1}
    changes = {
        DPU_RDMA.SRC_DMA_CFG: {"unpooling_en": 1, "line_notch_addr": 0} | repeats,
        DPU_RDMA.FEATURE_MODE_CFG: {"in_precision": Precision.INT16},
        DPU_RDMA.SRC_BASE_ADDR: {"src_base_addr": ADDRESSES[Region.INPUT]},
        DPU_RDMA.DATA_CUBE_WIDTH: {"width": 9},
        DPU_RDMA.DATA_CUBE_HEIGHT: {"height": 9},
        DPU_RDMA.DATA_CUBE_CHANNEL: {"channel": 7},
        DPU_RDMA.SURF_NOTCH: {"surf_notch_addr": 0},
        DPU.DATA_FORMAT: {"in_precision": Precision.INT16},
        DPU.DATA_CUBE_WIDTH: {"width": 19},
        DPU.DATA_CUBE_HEIGHT: {"height": 9},
        DPU.DATA_CUBE_CHANNEL: {"channel": 15, "orig_channel": 15},
        DPU.WDMA_SIZE_0: {"channel_wdma": 15},
        DPU.WDMA_SIZE_1: {"height_wdma": 9, "width_wdma": 19},
        DPU.BS_OW_CFG: {"size_e_0": 2, "size_e_1": 2, "size_e_2": 2},
        DPU.DATA_CUBE_NOTCH_ADDR: {"notch_addr_0": 40, "notch_addr_1": 40},
        DPU.DST_SURF_STRIDE: {"dst_surf_stride": 20},
        DPU.SURFACE_ADD: {"surf_add": 600},
    }
    result = atoms(run(engine, case("concatenate rows"), changes), 30, 20)
    assert np.array_equal(result, atoms(BYTES, 10, 10).repeat(3, axis=0).repeat(2, axis=1))


@pytest.mark.parametrize("columns", [1, 10])
def test_a_stride_of_zero_broadcasts(engine, columns):
    program = convolution((1, 10, 10, 32), 32, 1, depthwise=True)
    changes = input_size(1, columns) | {
        CNA.CONV_CON1: {"group_line_off": 1},
        CNA.CONV_CON3: {"conv_y_stride": 0, "conv_x_stride": columns > 1},
        CNA.CBUF_CON1: {"data_entries": 0},
        CNA.DMA_CON1: {"line_stride": columns},
        CNA.DMA_CON2: {"surf_stride": 0},
        DPU.SURFACE_ADD: {"surf_add": 4 * columns},
    }
    expected = run("reference", program, {}, np.broadcast_to(atoms(BYTES, 2, 1, columns), (2, 10, 10, 16)))
    assert expected.any() and np.array_equal(run(engine, program, changes), expected)


def test_a_stride_of_zero_is_refused_elsewhere():
    with pytest.raises(StreamError, match="stride of zero"):
        decode_job([changed(case("depthwise"), {CNA.CONV_CON3: {"conv_y_stride": 0}})])


def test_a_bank_holds_four_times_as_many_grey_pixels():
    def decode(name, banks):
        room = {CNA.CBUF_CON0: {"data_bank": banks, "weight_bank": 1}, CNA.CBUF_CON1: {"data_entries": 256 * 256}}
        return decode_job([changed(case(name), input_size(256, 256) | room | {CNA.DMA_CON1: {"line_stride": 256}})])

    (task,) = decode("packed grey input", 8)
    assert (task.source.features.height, task.source.features.line_stride) == (256, 256)
    for name, banks in (("packed grey input", 7), ("packed RGB input", 8)):
        with pytest.raises(StreamError, match="hazard 6: the input takes 65536"):
            decode(name, banks)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_packed_image_may_be_float16(engine, channels):
    program = convolution((1, 16, 16, 8), 16, 3, "float32")
    image = (BYTES[: 256 * channels] / 128).astype(np.float16).reshape(256, channels)
    changes = {
        CNA.CONV_CON1: {"argb_in": PACKED_CHANNELS_BASE + channels, "nonalign_dma": 1, "group_line_off": 1},
        CNA.CBUF_CON1: {"data_entries": 256},
        CNA.DMA_CON1: {"line_stride": 16},
    }
    expected = run("reference", program, {}, np.pad(image, ((0, 0), (0, 8 - channels)))).view(np.float16)
    assert expected.any() and np.allclose(run(engine, program, changes, image).view(np.float16), expected, atol=0.01)


def test_a_four_channel_image_of_any_width_may_have_aligned_rows():
    changes = input_size(21, 21) | {CNA.CONV_CON1: {"argb_in": PACKED_CHANNELS_BASE + 4}}
    (task,) = decode_job([changed(case("packed RGB input, odd width"), changes)])
    assert (task.source.features.width, task.source.features.line_stride) == (21, 32 * 4)


def test_half_a_group_of_deep_kernels_leaves_the_next_surface_alone(engine):
    deep, shallow = (atoms(run(engine, convolution((1, 4, 4, depth), 16, 3), {}), 2, 4, 4) for depth in (1408, 32))
    assert deep[0].any() and not deep[1].any()
    assert (shallow[1] == SPARE_BYTE).all()


def test_large_kernels_are_taken_where_a_group_fits_the_banks():
    changes = {
        CNA.WEIGHT_SIZE0: {"weight_bytes": 11 * 11 * 80 * 64},
        CNA.WEIGHT_SIZE1: {"weight_bytes_per_kernel": 11 * 11 * 80},
        CNA.WEIGHT_SIZE2: {"weight_height": 11, "weight_width": 11},
    }
    (task,) = decode_job([changed(convolution((1, 8, 8, 80), 64, 3), changes)])
    assert (task.source.kernel, task.source.kernels) == ((11, 11), 64)


def test_a_tall_input_is_taken_where_the_grains_have_not_wrapped():
    changes = input_size(1100, 4) | {
        CNA.CONV_CON2: {"feature_grains": 1023},
        CNA.CBUF_CON0: {"data_bank": 3, "weight_bank": 9},
    }
    (task,) = decode_job([changed(convolution((1, 8, 4, 16), 32, 3), changes)])
    assert task.source.features.height == 1100


def test_a_dpu_task_may_have_8192_rows():
    changes = {
        DPU.DATA_CUBE_HEIGHT: {"height": 8191},
        DPU.WDMA_SIZE_1: {"height_wdma": 8191},
        DPU_RDMA.DATA_CUBE_HEIGHT: {"height": 8191},
    }
    (task,) = decode_job([changed(case("ReLU"), changes)])
    assert task.output.height == 8192


def pool(side, window, stride):
    """Changes that pool the first `side` rows and columns of a 10x10 image."""
    last, out = side - 1, (side - window) // stride
    sizes = dict.fromkeys(("kernel_height", "kernel_width"), window - 1)
    return {
        PPU.POOLING_KERNEL_CFG: sizes | dict.fromkeys(("kernel_stride_height", "kernel_stride_width"), stride - 1),
        PPU.DATA_CUBE_IN_HEIGHT: {"cube_in_height": last},
        PPU.DATA_CUBE_IN_WIDTH: {"cube_in_width": last},
        PPU_RDMA.CUBE_IN_HEIGHT: {"cube_in_height": last},
        PPU_RDMA.CUBE_IN_WIDTH: {"cube_in_width": last},
        PPU.DATA_CUBE_OUT_HEIGHT: {"cube_out_height": out},
        PPU.DATA_CUBE_OUT_WIDTH: {"cube_out_width": out},
    }


def test_a_single_window_may_be_over_8(engine):
    result = run(engine, case("max pool 2x2"), pool(9, 9, 9))
    assert np.array_equal(result[:16], atoms(BYTES, 10, 10)[:9, :9].max(axis=(0, 1)))


def test_an_average_may_skip_pixels(engine):
    changes = pool(8, 2, 3) | {
        PPU.OPERATION_MODE_CFG: {"pooling_method": Pooling.AVERAGE.value},
        PPU.RECIP_KERNEL_HEIGHT: {"recip_kernel_height": 1 << 15},
        PPU.RECIP_KERNEL_WIDTH: {"recip_kernel_width": 1 << 15},
    }
    windows = atoms(BYTES, 10, 10)[:9, :9].reshape(3, 3, 3, 3, 16)[:, :2, :, :2]
    result = atoms(run(engine, case("max pool 2x2"), changes), 3, 3)
    assert np.array_equal(result, np.rint(windows.mean(axis=(1, 3))))


@pytest.mark.parametrize("method", [Pooling.MAX, Pooling.AVERAGE])
def test_a_pool_may_be_float16(engine, method):
    reciprocal = int(np.float16(65536 / 3).view(np.uint16))
    changes = {
        PPU.DATA_FORMAT: {"proc_precision": Precision.FLOAT16},
        PPU_RDMA.DATA_FORMAT: {"in_precision": Width.BITS_16},
        PPU.OPERATION_MODE_CFG: {"pooling_method": method.value},
        PPU.PADDING_VALUE_1_CFG: {"pad_value_0": 0},
        PPU.RECIP_KERNEL_HEIGHT: {"recip_kernel_height": reciprocal},
        PPU.RECIP_KERNEL_WIDTH: {"recip_kernel_width": reciprocal},
    }
    image = (BYTES[:3200] / 4 - 200).astype(np.float16).reshape(4, 10, 10, 8)
    fill, reduce = (-np.inf, np.max) if method == Pooling.MAX else (0, np.mean)
    padded = np.pad(image.astype(float), ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=fill)
    expected = reduce(np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)), axis=(4, 5))
    result = atoms(run(engine, case("max pool 3x3, padded"), changes, image), 4, 10, 10).view(np.float16)
    assert np.allclose(result, expected, rtol=0 if method == Pooling.MAX else 1e-3)
