"""The RK3576's registers, block by block. No manual describes them, so most names are ours.

Strides count 16-byte atoms, and a field that ends in `_m1` holds a count less one. A register without fields is zero in
every known stream. One that the RK3588 has too, at the same address and with the same fields, is that very object.
"""

from pydelegate.npu import registers as rk3588
from pydelegate.npu.fields import Block, Register, RegisterMap, bits, signed


# fmt: off
class CNA(Block, target=0x0201):
    """Fetches features and weights into the convolution buffer."""

    S_POINTER = rk3588.CNA.S_POINTER
    CONV_CON1 = Register(0x100C, depthwise=bits(0), packed=bits(1), fold_columns=bits(2), in_precision=bits(4, 6),
        proc_precision=bits(7, 9), argb_in=bits(12, 15), float_en=bits(21), group_line_off=bits(29))
    CONV_CON2 = Register(0x1010, unknown_11_0=bits(0, 11))
    CONV_CON3 = rk3588.CNA.CONV_CON3
    CBUF_SPLIT = Register(0x1018, first_weight_bank=bits(0, 7), data_banks=bits(8, 15), unknown_30=bits(30),
        keep_rows=bits(31))
    WEIGHT_SIZE0 = Register(0x101C, weight_bytes=bits(0, 31))
    WEIGHT_SIZE1 = Register(0x1020, weight_bytes_per_kernel=bits(0, 31))
    WEIGHT_SIZE2 = Register(0x1024, weight_kernels_m1=bits(0, 15), weight_height_m1=bits(16, 20),
        weight_width_m1=bits(24, 28))
    DATA_SIZE1 = Register(0x1028, datain_channel_m1=bits(0, 15), fetched_entries=bits(16, 31))
    DATA_SIZE0 = Register(0x102C, datain_height_m1=bits(0, 15), datain_width_m1=bits(16, 31))
    DATA_SIZE2 = Register(0x1030, dataout_width_m1=bits(0, 15), weight_group_atoms=bits(16, 31))
    DATA_SIZE3 = Register(0x1034, dataout_atomics_m1=bits(0, 31))
    CBUF_WEIGHTS = Register(0x1038, end_weight_bank=bits(0, 7), upper_window=bits(8), unknown_30=bits(30),
        weight_reuse=bits(31))
    CBUF_CON1 = Register(0x103C, window_start=bits(0, 15), data_entries=bits(16, 31))
    CBUF_CON0 = Register(0x1040, fetch_start=bits(0, 15), data_end=bits(16, 29))
    CBUF_CON2 = Register(0x1044, row_entries=bits(0, 15), row_width=bits(16, 31))
    CVT_CON0 = Register(0x1048, cvt_bypass=bits(0), cvt_type=bits(1), round_type=bits(2), data_sign=bits(3),
        cvt_truncate_0=bits(4, 9), cvt_truncate_1=bits(10, 15), cvt_truncate_2=bits(16, 21),
        cvt_truncate_3=bits(22, 27))
    CVT_SCALE_01 = Register(0x104C, cvt_scale0=signed(0, 15), cvt_scale1=signed(16, 31))
    CVT_SCALE_23 = Register(0x1050, cvt_scale2=signed(0, 15), cvt_scale3=signed(16, 31))
    CVT_OFFSET0 = Register(0x1054, cvt_offset0=signed(0, 31))
    CVT_OFFSET1 = Register(0x1058, cvt_offset1=signed(0, 31))
    CVT_OFFSET2 = Register(0x105C, cvt_offset2=signed(0, 31))
    UNKNOWN_1060 = Register(0x1060)
    UNKNOWN_1064 = Register(0x1064)
    UNKNOWN_1068 = Register(0x1068)
    UNKNOWN_106C = Register(0x106C)
    PACKED_COLUMN_PAD = Register(0x1070, packed_column_pad=signed(0, 31))
    DW_WEIGHT_OFFSET = Register(0x1074, offset_0=signed(0, 7), offset_1=signed(8, 15))
    DMA_SIZE0 = Register(0x1078, dma_height_m1=bits(0, 15), dma_width_m1=bits(16, 31))
    DMA_SIZE1 = Register(0x107C, dma_channel_m1=bits(0, 15))
    PAD_CON0 = Register(0x1080, pad_top=bits(0, 7), pad_left=bits(8, 15), pad_bottom=bits(16, 23),
        pad_right=bits(24, 31))
    PAD_CON1 = Register(0x1084, pad_value=signed(0, 31))
    FEATURE_DATA_ADDR = Register(0x1088, feature_base_addr=bits(0, 31))
    DMA_CON0 = Register(0x108C, data_burst_len=bits(0, 3), weight_burst_len=bits(16, 19))
    DMA_CON1 = Register(0x1090, line_stride=bits(0, 27))
    DMA_CON2 = Register(0x1094, surf_stride=bits(0, 27))
    DMA_CON3 = Register(0x1098, fetched_atoms=bits(0, 27))
    UNKNOWN_109C = Register(0x109C)
    DCOMP_CTRL = rk3588.CNA.DCOMP_CTRL
    DCOMP_REGNUM = rk3588.CNA.DCOMP_REGNUM
    DCOMP_ADDR0 = rk3588.CNA.DCOMP_ADDR0
    UNKNOWN_1140 = Register(0x1140)
    UNKNOWN_1144 = Register(0x1144)
    DMA_SIZE2 = Register(0x118C, width_a_m1=bits(0, 15), width_b_m1=bits(16, 31))


class CORE(Block, target=0x0801):
    """Multiplies and accumulates."""

    S_POINTER = rk3588.CORE.S_POINTER
    MISC_CFG = Register(0x3018, qd_en=bits(0), dw_en=bits(1), dw_en_2=bits(3), packed=bits(7),
        proc_precision=bits(8, 10), unknown_28=bits(28))
    DATAOUT_SIZE_0 = Register(0x301C, dataout_width=bits(0, 15), dataout_height=bits(16, 31))
    DATAOUT_SIZE_1 = Register(0x3020, dataout_channel=bits(0, 12))
    CLIP_TRUNCATE = Register(0x3024, clip_truncate=bits(0, 4), unknown_5=bits(5))


class DPU(Block, target=0x1001):
    """Post-processes and writes back."""

    S_POINTER = rk3588.DPU.S_POINTER
    FEATURE_MODE_CFG = Register(0x400C, flying_mode=bits(0), output_mode=bits(1, 2), depthwise=bits(3),
        unknown_30=bits(30))
    DATA_FORMAT = Register(0x4010, proc_precision=bits(0, 2), in_precision=bits(26, 28), out_precision=bits(29, 31))
    OFFSET_PEND = rk3588.DPU.OFFSET_PEND
    DST_BASE_ADDR = Register(0x4018, dst_base_addr=bits(0, 31))
    DST_SURF_STRIDE = Register(0x401C, dst_surf_stride=bits(0, 27))
    DATA_CUBE_WIDTH = Register(0x4020, width=bits(0, 12))
    DATA_CUBE_HEIGHT = Register(0x4024, height=bits(0, 12))
    DATA_CUBE_NOTCH_ADDR = Register(0x4028, notch_addr_0=bits(0, 12), notch_addr_1=bits(16, 28))
    DATA_CUBE_CHANNEL = Register(0x402C, channel=bits(0, 12))
    WDMA_SIZE_0 = Register(0x4030, unknown_11_0=bits(0, 11), channel_wdma=bits(16, 28))
    WDMA_SIZE_1 = Register(0x4034, width_wdma=bits(0, 12), height_wdma=bits(16, 28))
    BS_CFG = Register(0x4038, bs_bypass=bits(0), ow_bypass=bits(1), unknown_4=bits(4), bs_alu_bypass=bits(6),
        bs_alu_src=bits(7), unknown_17=bits(17), unknown_20=bits(20))
    UNKNOWN_403C = Register(0x403C)
    BS_CFG_1 = Register(0x4044, ow_src=bits(0), bs_shift_bypass=bits(1), bs_mul_prelu=bits(2))
    BS_CLAMP_0_MIN = Register(0x4048, min=signed(0, 31))
    BS_CLAMP_0_MAX = Register(0x404C, max=signed(0, 31))
    BS_CFG_2 = Register(0x4050, size_e_0=bits(0, 2), size_e_1=bits(4, 6), size_e_last=bits(8, 10),
        size_e_3=bits(12, 14), bs_mul_src=bits(16), bs_mul_bypass=bits(17), ow_en=bits(31))
    BS_CLAMP_1_MIN = Register(0x4058, min=signed(0, 31))
    BS_CLAMP_1_MAX = Register(0x405C, max=signed(0, 31))
    BN_CFG = Register(0x4060, bn_bypass=bits(0), bn_alu_bypass=bits(1), bn_alu_src=bits(2), bn_alu_add=bits(5),
        bn_mul_bypass=bits(8), bn_mul_src=bits(9), bn_mul_prelu=bits(10), bn_shift_bypass=bits(11))
    BN_CLAMP_0_MIN = Register(0x406C, min=signed(0, 31))
    BN_CLAMP_0_MAX = Register(0x4070, max=signed(0, 31))
    BN_CLAMP_1_MIN = Register(0x4074, min=signed(0, 31))
    BN_CLAMP_1_MAX = Register(0x4078, max=signed(0, 31))
    EW_CFG = Register(0x407C, ew_bypass=bits(0), ew_op_type=bits(2), ew_divide=bits(3), unknown_4=bits(4),
        unknown_6=bits(6), ew_lut_bypass=bits(7), unknown_8=bits(8), unknown_13=bits(13), unknown_14=bits(14),
        unknown_15=bits(15), ew_alu_algo=bits(16, 19), ew_alu_bypass=bits(24), ew_cvt_type=bits(31))
    EW_CVT_OFFSET_VALUE = Register(0x4080, ew_op_cvt_offset=signed(0, 15))
    EW_CVT_SCALE_VALUE = Register(0x4084, ew_op_cvt_scale=signed(0, 15), ew_op_cvt_shift=bits(16, 21))
    EW_CLAMP_0_MIN = Register(0x4088, min=signed(0, 31))
    EW_CLAMP_0_MAX = Register(0x408C, max=signed(0, 31))
    UNKNOWN_4090 = Register(0x4090)
    UNKNOWN_4094 = Register(0x4094)
    UNKNOWN_409C = Register(0x409C)
    EW_CLAMP_1_MIN = Register(0x40A4, min=signed(0, 31))
    EW_CLAMP_1_MAX = Register(0x40A8, max=signed(0, 31))
    OUT_CVT_OFFSET = Register(0x40AC, out_cvt_offset=signed(0, 31))
    OUT_CVT_SCALE = Register(0x40B0, out_cvt_scale=signed(0, 15), fp32tofp16_en=bits(16))
    OUT_CVT_SHIFT = Register(0x40B4, out_cvt_shift=bits(0, 11), minus_exp=bits(12, 19), cvt_round=bits(30),
        cvt_type=bits(31))
    SURFACE_ADD = Register(0x40B8, group_notch=signed(0, 31))
    UNKNOWN_40BC = Register(0x40BC)
    UNKNOWN_40C0 = Register(0x40C0, value=bits(0, 31))
    UNKNOWN_40C8 = Register(0x40C8)
    UNKNOWN_40CC = Register(0x40CC, value=bits(0, 31))
    UNKNOWN_40D0 = Register(0x40D0, value=bits(0, 31))
    LUT_ACCESS_CFG = rk3588.DPU.LUT_ACCESS_CFG
    LUT_ACCESS_DATA = rk3588.DPU.LUT_ACCESS_DATA
    LUT_CFG = Register(0x4108, lut_cfg=bits(0, 31))
    LUT_INFO = rk3588.DPU.LUT_INFO
    LUT_LE_START_0 = Register(0x4110, lut_le_start=signed(0, 31))
    LUT_LE_START_1 = Register(0x4114, lut_le_start=signed(0, 31))
    LUT_LE_START_2 = Register(0x4118, lut_le_start=signed(0, 31))
    LUT_LE_START_3 = Register(0x411C, lut_le_start=signed(0, 31))
    UNKNOWN_4120 = Register(0x4120)
    UNKNOWN_4130 = Register(0x4130)
    LUT_LO_END_0 = Register(0x4140, lut_lo_end=signed(0, 31))
    LUT_LO_END_1 = Register(0x4144, lut_lo_end=signed(0, 31))
    LUT_LO_END_2 = Register(0x4148, lut_lo_end=signed(0, 31))
    LUT_LO_END_3 = Register(0x414C, lut_lo_end=signed(0, 31))
    LUT_UFLOW_SCALE_01 = Register(0x4150, scale_0=signed(0, 15), scale_1=signed(16, 31))
    LUT_UFLOW_SCALE_23 = Register(0x4154, scale_2=signed(0, 15), scale_3=signed(16, 31))
    LUT_UFLOW_SHIFT = Register(0x4160, shift_0=bits(0, 4), shift_1=bits(8, 12), shift_2=bits(16, 20),
        shift_3=bits(24, 28))
    LUT_OFLOW_SCALE_01 = Register(0x4170, scale_0=signed(0, 15), scale_1=signed(16, 31))
    LUT_OFLOW_SCALE_23 = Register(0x4174, scale_2=signed(0, 15), scale_3=signed(16, 31))
    LUT_OFLOW_SHIFT = Register(0x4184, shift_0=bits(0, 4), shift_1=bits(8, 12), shift_2=bits(16, 20),
        shift_3=bits(24, 28))
    LUT_UFLOW_VALUE_01 = Register(0x4188, value_0=signed(0, 15), value_1=signed(16, 31))
    LUT_UFLOW_VALUE_23 = Register(0x418C, value_2=signed(0, 15), value_3=signed(16, 31))
    LUT_OFLOW_VALUE_01 = Register(0x4190, value_0=signed(0, 15), value_1=signed(16, 31))
    LUT_OFLOW_VALUE_23 = Register(0x4194, value_2=signed(0, 15), value_3=signed(16, 31))


class DPU_RDMA(Block, target=0x2001):
    """Fetches the DPU's operands, or its input when it runs alone."""

    S_POINTER = rk3588.DPU_RDMA.S_POINTER
    DATA_CUBE_WIDTH = rk3588.DPU_RDMA.DATA_CUBE_WIDTH
    DATA_CUBE_HEIGHT = Register(0x5010, height=bits(0, 12))
    DATA_CUBE_CHANNEL = rk3588.DPU_RDMA.DATA_CUBE_CHANNEL
    SRC_BASE_ADDR = rk3588.DPU_RDMA.SRC_BASE_ADDR
    BRDMA_CFG = Register(0x501C, scalar_alu=bits(1), scalar_ow=bits(2), scalar_mul=bits(3), scalar_shift=bits(4),
        channel_alu=bits(8), channel_ow=bits(9), channel_mul=bits(10))
    BS_BASE_ADDR = rk3588.DPU_RDMA.BS_BASE_ADDR
    BS_SCALAR_ADDR = Register(0x5024, bs_scalar_addr=bits(0, 31))
    NRDMA_CFG = Register(0x5028, scalar_alu=bits(1), scalar_mul=bits(3), scalar_shift=bits(4), channel_alu=bits(8),
        channel_mul=bits(10))
    BN_BASE_ADDR = rk3588.DPU_RDMA.BN_BASE_ADDR
    BN_SCALAR_ADDR = Register(0x5030, bn_scalar_addr=bits(0, 31))
    ERDMA_CFG = Register(0x5034, erdma_disable=bits(0), erdma_data_size=bits(2, 3), unknown_6=bits(6),
        after_conv=bits(28), erdma_data_mode=bits(30, 31))
    EW_BASE_ADDR = rk3588.DPU_RDMA.EW_BASE_ADDR
    EW_SURF_STRIDE = Register(0x5040, ew_surf_stride=bits(0, 27))
    FEATURE_MODE_CFG = Register(0x5044, flying_mode=bits(0), depthwise=bits(1), unknown_3=bits(3),
        mrdma_disable=bits(4), proc_precision=bits(5, 7), comb_use=bits(8, 10), in_precision=bits(15, 16),
        unpooling=bits(17), unknown_30=bits(30))
    SRC_DMA_CFG = Register(0x5048, kernel_width=bits(0, 2), kernel_height=bits(3, 5), kernel_stride_width=bits(6, 8),
        kernel_stride_height=bits(9, 11), unpooling_en=bits(12))
    SURF_NOTCH = Register(0x504C, surf_notch_addr=signed(0, 31))
    PAD_CFG = rk3588.DPU_RDMA.PAD_CFG
    EW_SURF_NOTCH = Register(0x506C, ew_surf_notch=signed(0, 31))
    LINE_NOTCH = Register(0x5078, line_notch_addr=bits(0, 12))
    EW_LINE_NOTCH = Register(0x507C, ew_line_notch_addr=bits(0, 12))


class PPU(Block, target=0x4001):
    """Pools."""

    S_POINTER = rk3588.PPU.S_POINTER
    DATA_CUBE_IN_WIDTH = rk3588.PPU.DATA_CUBE_IN_WIDTH
    DATA_CUBE_IN_HEIGHT = rk3588.PPU.DATA_CUBE_IN_HEIGHT
    DATA_CUBE_IN_CHANNEL = rk3588.PPU.DATA_CUBE_IN_CHANNEL
    DATA_CUBE_OUT_WIDTH = rk3588.PPU.DATA_CUBE_OUT_WIDTH
    DATA_CUBE_OUT_HEIGHT = rk3588.PPU.DATA_CUBE_OUT_HEIGHT
    DATA_CUBE_OUT_CHANNEL = rk3588.PPU.DATA_CUBE_OUT_CHANNEL
    OPERATION_MODE_CFG = Register(0x6024, pooling_method=bits(0, 1), exclude_padding=bits(3), flying_mode=bits(4),
        notch_addr=bits(16, 28))
    POOLING_KERNEL_CFG = rk3588.PPU.POOLING_KERNEL_CFG
    RECIP_KERNEL_WIDTH = rk3588.PPU.RECIP_KERNEL_WIDTH
    RECIP_KERNEL_HEIGHT = rk3588.PPU.RECIP_KERNEL_HEIGHT
    POOLING_PADDING_CFG = rk3588.PPU.POOLING_PADDING_CFG
    PADDING_VALUE_1_CFG = Register(0x6044, pad_value_1x=signed(0, 18))
    PADDING_VALUE_2_CFG = Register(0x6048, pad_value_2x=signed(0, 18))
    PADDING_VALUE_3_CFG = Register(0x604C, pad_value_3x=signed(0, 18))
    PADDING_VALUE_4_CFG = Register(0x6050, pad_value_4x=signed(0, 18))
    UNKNOWN_6054 = Register(0x6054)
    UNKNOWN_6058 = Register(0x6058)
    UNKNOWN_605C = Register(0x605C)
    DST_BASE_ADDR = rk3588.PPU.DST_BASE_ADDR
    DST_SURF_STRIDE = rk3588.PPU.DST_SURF_STRIDE
    DATA_FORMAT = rk3588.PPU.DATA_FORMAT
    MISC_CTRL = rk3588.PPU.MISC_CTRL


class PPU_RDMA(Block, target=0x8001):
    """Fetches the pooling unit's input."""

    S_POINTER = rk3588.PPU_RDMA.S_POINTER
    CUBE_IN_WIDTH = rk3588.PPU_RDMA.CUBE_IN_WIDTH
    CUBE_IN_HEIGHT = rk3588.PPU_RDMA.CUBE_IN_HEIGHT
    CUBE_IN_CHANNEL = rk3588.PPU_RDMA.CUBE_IN_CHANNEL
    SRC_BASE_ADDR = rk3588.PPU_RDMA.SRC_BASE_ADDR
    SRC_LINE_STRIDE = rk3588.PPU_RDMA.SRC_LINE_STRIDE
    SRC_SURF_STRIDE = rk3588.PPU_RDMA.SRC_SURF_STRIDE
    DATA_FORMAT = Register(0x7030, in_precision=bits(0, 1), unknown_6=bits(6))


# fmt: on

REGISTERS = RegisterMap((rk3588.PC, CNA, CORE, DPU, DPU_RDMA, PPU, PPU_RDMA))
