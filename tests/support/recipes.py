"""Register streams written from the published recipes, with no help from our compiler."""

from contextlib import closing

import numpy as np

from pydelegate.npu.alignment import ceil_div, round_up
from pydelegate.npu.chip import RK3588
from pydelegate.npu.commands import Enable, Stream, trailer, write
from pydelegate.npu.elements import BFLOAT16, FLOAT32, INT4, INT8, INT16, TFLOAT32
from pydelegate.npu.modes import TWO_OPERAND_ENGINES, TWO_SOURCE_ENGINES, WIDTHS
from pydelegate.npu.registers import CNA, CORE, DPU, DPU_RDMA
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.machine import Machine

COMMANDS, SOURCE, SECOND, WEIGHTS, SCRATCH, OUTPUT = (index << 24 for index in range(1, 7))
ROOM = 1 << 18
UNTOUCHED = 0xA7  # what the output buffer starts with
_LEFT_ALONE = ("S_POINTER", "OPERATION_ENABLE", "MAC_GATING", "LUT_ACCESS")


class Recipe:
    """One task. Every register starts at zero, with each stage off."""

    def __init__(self, enable):
        blocks = (CNA, CORE, DPU, DPU_RDMA) if Enable.CNA in enable else (DPU, DPU_RDMA)
        registers = [r for block in blocks for r in block.registers if not any(n in r.name for n in _LEFT_ALONE)]
        self.enable, self.fields, self.upload = enable, {register: {} for register in registers}, []
        self.set(DPU.FEATURE_MODE_CFG, output_mode=2, flying_mode=Enable.CNA not in enable)
        self.set(DPU.BS_CFG, bs_bypass=1, bs_alu_bypass=1, bs_mul_bypass=1, bs_relu_bypass=1)
        self.set(DPU.BN_CFG, bn_bypass=1, bn_alu_bypass=1, bn_mul_bypass=1, bn_relu_bypass=1)
        self.set(DPU.EW_CFG, ew_bypass=1, ew_op_bypass=1, ew_lut_bypass=1, ew_op_cvt_bypass=1, ew_relu_bypass=1)
        self.set(DPU.EW_CVT_SCALE_VALUE, ew_op_cvt_scale=1).set(DPU.OUT_CVT_SCALE, out_cvt_scale=1)
        self.set(DPU.BS_OW_CFG, od_bypass=1).set(DPU_RDMA.ERDMA_CFG, erdma_disable=1)

    def set(self, register, **fields):
        self.fields[register].update(fields)
        return self

    def words(self):
        settings = [write(register, register.pack(**fields)) for register, fields in self.fields.items()]
        return self.upload + settings + trailer(self.enable)

    def typed(self, working, output):
        self.set(DPU.DATA_FORMAT, in_precision=working.precision, proc_precision=working.precision)
        self.set(DPU.DATA_FORMAT, out_precision=output.precision)
        floats = (working.is_float or output.is_float) and output is not FLOAT32
        return self.set(DPU.OUT_CVT_SCALE, fp32tofp16_en=floats)

    def unconverted(self):
        """Floats stay 16 bits wide."""
        return self.set(DPU.OUT_CVT_SCALE, fp32tofp16_en=0).set(DPU_RDMA.FEATURE_MODE_CFG, mrdma_fp16tofp32_en=0)

    def cube(self, height, width, channels):
        for block in (DPU, DPU_RDMA):
            self.set(block.DATA_CUBE_HEIGHT, height=height - 1).set(block.DATA_CUBE_WIDTH, width=width - 1)
            self.set(block.DATA_CUBE_CHANNEL, channel=channels - 1)
        return self.set(DPU.DATA_CUBE_CHANNEL, orig_channel=channels - 1).set(
            DPU.WDMA_SIZE_0, channel_wdma=channels - 1
        )

    def reading(self, address, row, surface):
        """The pitches are atoms."""
        height, width = self._size
        self.set(DPU_RDMA.SRC_BASE_ADDR, src_base_addr=address).set(DPU_RDMA.SRC_DMA_CFG, line_notch_addr=row - width)
        return self.set(DPU_RDMA.SURF_NOTCH, surf_notch_addr=surface - (height - 1) * row - width)

    def writing(self, address, block, group, surface, between, notch=0):
        self.set(DPU.DST_BASE_ADDR, dst_base_addr=address)
        self.set(DPU.WDMA_SIZE_1, height_wdma=block[0] - 1, width_wdma=block[1] - 1)
        self.set(DPU.BS_OW_CFG, size_e_0=group - 1, size_e_1=group - 1, size_e_2=group - 1)
        self.set(DPU.DST_SURF_STRIDE, dst_surf_stride=surface).set(DPU.SURFACE_ADD, surf_add=between)
        return self.set(DPU.DATA_CUBE_NOTCH_ADDR, notch_addr_0=notch, notch_addr_1=notch)

    def second_engine(self, element, address, stride, pitch):
        height, width = self._size
        self.set(DPU_RDMA.ERDMA_CFG, erdma_disable=0, erdma_data_mode=1, erdma_data_size=WIDTHS[element.bits])
        self.set(DPU_RDMA.EW_BASE_ADDR, ew_base_addr=address).set(DPU_RDMA.EW_SURF_STRIDE, ew_surf_stride=stride)
        return self.set(DPU_RDMA.EW_SURF_NOTCH, ew_surf_notch=pitch - height * width)

    def operand(self, element, **operation):
        """A whole tensor at SECOND."""
        height, width = self._size
        pixels = height * width
        self.set(DPU.EW_CFG, ew_bypass=0, ew_op_bypass=0, ew_op_src=1, ew_data_mode=1, **operation)
        if Enable.CNA not in self.enable:
            return self.second_engine(element, SECOND, pixels, pixels)
        self.set(DPU_RDMA.FEATURE_MODE_CFG, mrdma_disable=0, comb_use=TWO_OPERAND_ENGINES)
        self.set(DPU_RDMA.FEATURE_MODE_CFG, proc_precision=element.precision)
        return self.reading(SECOND, width, 2 * pixels).second_engine(element, SECOND + 16 * pixels, pixels, 2 * pixels)

    def table(self, entries):
        """1,025 entries, from -16384 to 16384."""
        for number, half in enumerate((entries[:513], entries[512:])):
            self.upload.append(
                write(DPU.LUT_ACCESS_CFG, DPU.LUT_ACCESS_CFG.pack(lut_access_type=1, lut_table_id=number))
            )
            self.upload += [write(DPU.LUT_ACCESS_DATA, int(entry) & 0xFFFF) for entry in half]
        self.set(DPU.EW_CFG, ew_bypass=0, ew_lut_bypass=0)
        self.set(DPU.LUT_CFG, lut_lo_le_mux=2, lut_oflow_priority=1, lut_hybrid_priority=1)
        self.set(DPU.LUT_INFO, lut_le_index_select=5, lut_lo_index_select=5)
        return self.set(DPU.LUT_LE_START, lut_le_start=-16384).set(DPU.LUT_LO_END, lut_lo_end=16384)

    @property
    def _size(self):
        return self.fields[DPU_RDMA.DATA_CUBE_HEIGHT]["height"] + 1, self.fields[DPU_RDMA.DATA_CUBE_WIDTH]["width"] + 1


def lone(shape, read, working=None, written=None, source=SOURCE, output=OUTPUT):
    """The DPU alone, from one dense tensor to another."""
    working = working or read
    written, (height, width, _) = written or working, shape
    task, pixels, group = Recipe(Enable.DPU_ALONE), height * width, max(written.bits // read.bits, 1)
    task.typed(working, written).cube(*shape).reading(source, width, pixels)
    task.set(DPU_RDMA.FEATURE_MODE_CFG, flying_mode=1, mrdma_fp16tofp32_en=read.is_float)
    task.set(DPU_RDMA.FEATURE_MODE_CFG, in_precision=read.precision, proc_precision=read.precision)
    if written.bits < read.bits:
        task.set(DPU.FEATURE_MODE_CFG, comb_use=1).set(DPU_RDMA.FEATURE_MODE_CFG, comb_use=TWO_SOURCE_ENGINES)
        task.reading(source, width, 2 * pixels).second_engine(read, source + 16 * pixels, 2 * pixels, 2 * pixels)
    return task.writing(output, (height, width), group, pixels, group * pixels)


def raw(surfaces, height, width, source=SOURCE, output=OUTPUT):
    return lone((height, width, 8 * surfaces), INT16, source=source, output=output)


def scatter(task):
    return task.set(DPU.FEATURE_MODE_CFG, tp_en=1).set(DPU.WDMA_SIZE_0, tp_precision=1)


def transpose(task, atoms, blocks, bits):
    task.set(DPU.BS_OW_CFG, tp_org_en=1).set(DPU.FEATURE_MODE_CFG, surf_len=atoms)
    return task.set(DPU.WDMA_SIZE_0, size_c_wdma=blocks - 1, tp_precision=bits == 16)


def interleave(pixels, surfaces, pitch, source=SOURCE, output=OUTPUT):
    """Atoms to plain HWC bytes."""
    task = raw(pixels // 8, surfaces, 8).reading(source, pitch, 8)
    return scatter(task.writing(output, (pixels // 8, surfaces), 8, surfaces, 8 * surfaces, 7 * surfaces))


def groups_of(element):
    """The kernels and the channels in a block of weights."""
    return {INT4: (64, 32), INT8: (32, 32), TFLOAT32: (16, 16)}.get(element, (16, 32))


def convolution(shape, kernels, read, written, size=1, pad=0, depthwise=False, weights=WEIGHTS):
    """Stride 1. The input's channels fill whole atoms, and no last group of them has three."""
    (height, width, channels), task = shape, Recipe(Enable.CONVOLUTION)
    rows, columns = height + 2 * pad - size + 1, width + 2 * pad - size + 1
    group, count, mode = (2 * groups_of(read)[0], 1, 3) if depthwise else (groups_of(read)[0], kernels, 0)
    per_kernel, padded = size * size * channels * read.bits // 8, round_up(kernels, group)
    task.set(CNA.CONV_CON1, conv_mode=mode, in_precision=read.precision, proc_precision=read.precision)
    task.set(CNA.CONV_CON2, feature_grains=height + 1).set(CNA.CONV_CON3, conv_x_stride=1, conv_y_stride=1)
    task.set(CNA.DATA_SIZE0, datain_height=height, datain_width=width).set(CNA.DATA_SIZE1, datain_channel=channels)
    task.set(CNA.FC_DATA_SIZE0, dma_height=height, dma_width=width).set(CNA.FC_DATA_SIZE1, dma_channel=channels)
    task.set(CNA.DATA_SIZE2, dataout_width=columns).set(CNA.DATA_SIZE3, dataout_atomics=rows * columns)
    task.set(CNA.WEIGHT_SIZE0, weight_bytes=per_kernel * count).set(
        CNA.WEIGHT_SIZE1, weight_bytes_per_kernel=per_kernel
    )
    task.set(CNA.WEIGHT_SIZE2, weight_kernels=count, weight_height=size, weight_width=size)
    task.set(CNA.CBUF_CON0, data_bank=4, weight_bank=8).set(CNA.CVT_CON0, cvt_bypass=1, data_sign=1)
    task.set(CNA.CBUF_CON1, data_entries=RK3588.row_entries(width, channels // read.lanes))
    task.set(CNA.PAD_CON0, pad_top=pad, pad_left=pad).set(CNA.DCOMP_ADDR0, decompress_addr0=weights)
    task.set(CNA.FEATURE_DATA_ADDR, feature_base_addr=SOURCE)
    task.set(CNA.DMA_CON1, line_stride=4 * width).set(CNA.DMA_CON2, surf_stride=width * (height - 4))
    task.set(CORE.MISC_CFG, qd_en=written is INT8, dw_en=depthwise, proc_precision=read.precision)
    task.set(CORE.DATAOUT_SIZE_0, dataout_height=rows - 1, dataout_width=columns - 1)
    task.set(CORE.DATAOUT_SIZE_1, dataout_channel=padded - 1)
    task.typed(FLOAT32 if read is TFLOAT32 else read, written).cube(rows, columns, padded)
    task.set(DPU.DATA_CUBE_CHANNEL, orig_channel=kernels - 1).set(DPU.FEATURE_MODE_CFG, conv_mode=mode)
    task.set(DPU_RDMA.FEATURE_MODE_CFG, mrdma_disable=1, conv_mode=mode)
    atoms = group // written.lanes
    return task.writing(OUTPUT, (rows, columns), atoms, rows * columns, atoms * rows * columns)


def stored(values, element):
    """The bytes of these numbers, which the type holds exactly."""
    if element is INT4:
        nibbles = np.ravel(values).astype(np.uint8) & 15
        return nibbles[::2] | nibbles[1::2] << 4
    if element is BFLOAT16:
        return np.ravel(values).astype(np.float32).view(np.uint16)[1::2].copy().view(np.uint8)
    return np.ravel(values).astype(element.dtype).view(np.uint8)


def in_atoms(values, element):
    """[height, width, channels] to surfaces."""
    return stored(np.moveaxis(values.reshape(*values.shape[:2], -1, element.lanes), 2, 0), element)


def in_blocks(weights, element):
    """[kernel, row, column, channel] to the order of dense weights."""
    kernels, channels = groups_of(element)
    blocks = [
        np.moveaxis(weights[kernel : kernel + kernels, :, :, channel : channel + channels], 0, 2).ravel()
        for kernel in range(0, len(weights), kernels)
        for channel in range(0, weights.shape[3], channels)
    ]
    return stored(np.concatenate(blocks), element)


def from_atoms(data, shape, element):
    height, width, channels = shape
    values = data[: ceil_div(channels, element.lanes) * height * width * 16].view(element.dtype)
    if element is BFLOAT16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    surfaces = values.reshape(-1, height, width, element.lanes)
    return np.concatenate(surfaces, axis=2)[:, :, :channels]


def loaded(engine, jobs, contents, warn=None):
    """A machine that holds these jobs and contents, and each job's streams."""
    machine, streams, address = Machine(EngineChoice(engine), warn=warn), [], COMMANDS
    for start in (COMMANDS, SOURCE, SECOND, WEIGHTS, SCRATCH, OUTPUT):
        machine.allocate(start, ROOM)
    contents = {OUTPUT: np.full(ROOM, UNTOUCHED, np.uint8), **contents}
    for job in jobs:
        streams.append([])
        for task in job:
            contents[address] = np.array(task.words(), "<u8")
            streams[-1].append(Stream(address, contents[address].size))
            address += round_up(contents[address].nbytes, 64)
    for start, data in contents.items():
        put(machine, start, data)
    return machine, streams


def put(machine, address, data):
    machine.write(*machine.memory.locate(address, data.nbytes), np.ravel(data).view(np.uint8))


def output_of(machine):
    return machine.read(*machine.memory.locate(OUTPUT, ROOM), ROOM).copy()


def run(engine, tasks, contents):
    """The output buffer after one job."""
    machine, (streams,) = loaded(engine, [tasks], contents)
    with closing(machine):
        machine.run(streams)
        return output_of(machine)
