"""The RK3588's registers that a command stream can write, block by block.

Fields that start at bit 4 and hold an address or a stride count 16-byte atoms.
"""

from pydelegate.npu.fields import Block, Register, RegisterMap, bits, signed


# fmt: off
class PC(Block, target=0x0101):
    """Fetches commands."""

    OPERATION_ENABLE = Register(0x0008, op_en=bits(0))
    BASE_ADDRESS = Register(0x0010, pc_sel=bits(0), pc_source_addr=bits(4, 31))
    REGISTER_AMOUNTS = Register(0x0014, pc_data_amount=bits(0, 15))


class CNA(Block, target=0x0201):
    """Fetches features and weights into the convolution buffer."""

    S_POINTER = Register(0x1004, pointer=bits(0), pointer_pp_en=bits(1), executer_pp_en=bits(2),
        pointer_pp_mode=bits(3), pointer_pp_clear=bits(4), executer_pp_clear=bits(5), executer=bits(16))
    OPERATION_ENABLE = Register(0x1008, op_en=bits(0))
    CONV_CON1 = Register(0x100C, conv_mode=bits(0, 3), in_precision=bits(4, 6), proc_precision=bits(7, 9),
        argb_in=bits(12, 15), deconv=bits(16), group_line_off=bits(29), nonalign_dma=bits(30))
    # CORE_SPLIT is our name for bits that the vendor sets when several cores share a layer.
    CONV_CON2 = Register(0x1010, cmd_fifo_srst=bits(0), csc_do_en=bits(1), csc_wo_en=bits(2),
        feature_grains=bits(4, 13), kernel_group=bits(16, 23), core_split=bits(28, 30))
    CONV_CON3 = Register(0x1014, conv_x_stride=bits(0, 2), conv_y_stride=bits(3, 5), deconv_x_stride=bits(8, 10),
        deconv_y_stride=bits(11, 13), atrous_x_dilation=bits(16, 20), atrous_y_dilation=bits(21, 25),
        nn_mode=bits(28, 30))
    DATA_SIZE0 = Register(0x1020, datain_height=bits(0, 10), datain_width=bits(16, 26))
    DATA_SIZE1 = Register(0x1024, datain_channel=bits(0, 15), datain_channel_real=bits(16, 29))
    DATA_SIZE2 = Register(0x1028, dataout_width=bits(0, 10))
    DATA_SIZE3 = Register(0x102C, dataout_atomics=bits(0, 21), surf_mode=bits(22, 23))
    WEIGHT_SIZE0 = Register(0x1030, weight_bytes=bits(0, 31))
    WEIGHT_SIZE1 = Register(0x1034, weight_bytes_per_kernel=bits(0, 18))
    WEIGHT_SIZE2 = Register(0x1038, weight_kernels=bits(0, 13), weight_height=bits(16, 20), weight_width=bits(24, 28))
    CBUF_CON0 = Register(0x1040, data_bank=bits(0, 3), weight_bank=bits(4, 7), fc_data_bank=bits(8, 10),
        data_reuse=bits(12), weight_reuse=bits(13))
    # Wider than in Mesa's map: the vendor's packed grey images reach bit 16.
    CBUF_CON1 = Register(0x1044, data_entries=bits(0, 16))
    CVT_CON0 = Register(0x104C, cvt_bypass=bits(0), cvt_type=bits(1), round_type=bits(2), data_sign=bits(3),
        cvt_truncate_0=bits(4, 9), cvt_truncate_1=bits(10, 15), cvt_truncate_2=bits(16, 21),
        cvt_truncate_3=bits(22, 27))
    CVT_CON1 = Register(0x1050, cvt_offset0=signed(0, 15), cvt_scale0=signed(16, 31))
    CVT_CON2 = Register(0x1054, cvt_offset1=signed(0, 15), cvt_scale1=signed(16, 31))
    CVT_CON3 = Register(0x1058, cvt_offset2=signed(0, 15), cvt_scale2=signed(16, 31))
    CVT_CON4 = Register(0x105C, cvt_offset3=signed(0, 15), cvt_scale3=signed(16, 31))
    FC_CON0 = Register(0x1060, fc_skip_en=bits(0), fc_skip_data=bits(16, 31))
    FC_CON1 = Register(0x1064, data_offset=bits(0, 16))
    PAD_CON0 = Register(0x1068, pad_top=bits(0, 3), pad_left=bits(4, 7))
    FEATURE_DATA_ADDR = Register(0x1070, feature_base_addr=bits(0, 31))
    FC_CON2 = Register(0x1074, weight_offset=bits(0, 16))
    DMA_CON0 = Register(0x1078, data_burst_len=bits(0, 3), weight_burst_len=bits(16, 19), ov4k_bypass=bits(31))
    DMA_CON1 = Register(0x107C, line_stride=bits(0, 27))
    DMA_CON2 = Register(0x1080, surf_stride=signed(0, 27))
    FC_DATA_SIZE0 = Register(0x1084, dma_height=bits(0, 10), dma_width=bits(16, 29))
    FC_DATA_SIZE1 = Register(0x1088, dma_channel=bits(0, 15))
    CLK_GATE = Register(0x1090, cna_feature_disable_clkgate=bits(0), cna_weight_disable_clkgate=bits(1),
        csc_disable_clkgate=bits(2), cbuf_cs_disable_clkgate=bits(4))
    DCOMP_CTRL = Register(0x1100, decomp_control=bits(0, 2), wt_dec_bypass=bits(3))
    DCOMP_REGNUM = Register(0x1104, dcomp_regnum=bits(0, 31))
    DCOMP_ADDR0 = Register(0x1110, decompress_addr0=bits(0, 31))
    DCOMP_AMOUNT0 = Register(0x1140, dcomp_amount0=bits(0, 31))
    DCOMP_AMOUNT1 = Register(0x1144, dcomp_amount1=bits(0, 31))
    DCOMP_AMOUNT2 = Register(0x1148, dcomp_amount2=bits(0, 31))
    DCOMP_AMOUNT3 = Register(0x114C, dcomp_amount3=bits(0, 31))
    DCOMP_AMOUNT4 = Register(0x1150, dcomp_amount4=bits(0, 31))
    DCOMP_AMOUNT5 = Register(0x1154, dcomp_amount5=bits(0, 31))
    DCOMP_AMOUNT6 = Register(0x1158, dcomp_amount6=bits(0, 31))
    DCOMP_AMOUNT7 = Register(0x115C, dcomp_amount7=bits(0, 31))
    DCOMP_AMOUNT8 = Register(0x1160, dcomp_amount8=bits(0, 31))
    DCOMP_AMOUNT9 = Register(0x1164, dcomp_amount9=bits(0, 31))
    DCOMP_AMOUNT10 = Register(0x1168, dcomp_amount10=bits(0, 31))
    DCOMP_AMOUNT11 = Register(0x116C, dcomp_amount11=bits(0, 31))
    DCOMP_AMOUNT12 = Register(0x1170, dcomp_amount12=bits(0, 31))
    DCOMP_AMOUNT13 = Register(0x1174, dcomp_amount13=bits(0, 31))
    DCOMP_AMOUNT14 = Register(0x1178, dcomp_amount14=bits(0, 31))
    DCOMP_AMOUNT15 = Register(0x117C, dcomp_amount15=bits(0, 31))
    CVT_CON5 = Register(0x1180, per_channel_cvt_en=bits(0, 31))
    PAD_CON1 = Register(0x1184, pad_value=signed(0, 31))


class CORE(Block, target=0x0801):
    """Multiplies and accumulates."""

    S_POINTER = Register(0x3004, pointer=bits(0), pointer_pp_en=bits(1), executer_pp_en=bits(2),
        pointer_pp_mode=bits(3), pointer_pp_clear=bits(4), executer_pp_clear=bits(5), executer=bits(16))
    OPERATION_ENABLE = Register(0x3008, op_en=bits(0))
    MAC_GATING = Register(0x300C, slcg_op_en=bits(0, 26))
    MISC_CFG = Register(0x3010, qd_en=bits(0), dw_en=bits(1), proc_precision=bits(8, 10), soft_gating=bits(14, 19))
    DATAOUT_SIZE_0 = Register(0x3014, dataout_width=bits(0, 15), dataout_height=bits(16, 31))
    DATAOUT_SIZE_1 = Register(0x3018, dataout_channel=bits(0, 15))
    CLIP_TRUNCATE = Register(0x301C, clip_truncate=bits(0, 4), round_type=bits(6))
    RESERVED_3030 = Register(0x3030)


class DPU(Block, target=0x1001):
    """Post-processes and writes back."""

    S_POINTER = Register(0x4004, pointer=bits(0), pointer_pp_en=bits(1), executer_pp_en=bits(2),
        pointer_pp_mode=bits(3), pointer_pp_clear=bits(4), executer_pp_clear=bits(5), executer=bits(16))
    OPERATION_ENABLE = Register(0x4008, op_en=bits(0))
    FEATURE_MODE_CFG = Register(0x400C, flying_mode=bits(0), output_mode=bits(1, 2), conv_mode=bits(3, 4),
        burst_len=bits(5, 8), surf_len=bits(9, 24), nonalign=bits(25), rgp_type=bits(26, 29), tp_en=bits(30),
        comb_use=bits(31))
    DATA_FORMAT = Register(0x4010, proc_precision=bits(0, 2), mc_surf_out=bits(3), bs_mul_shift_value_neg=bits(4, 9),
        bn_mul_shift_value_neg=bits(10, 15), ew_truncate_neg=bits(16, 25), in_precision=bits(26, 28),
        out_precision=bits(29, 31))
    OFFSET_PEND = Register(0x4014, offset_pend=bits(0, 15))
    DST_BASE_ADDR = Register(0x4020, dst_base_addr=bits(0, 31))
    DST_SURF_STRIDE = Register(0x4024, dst_surf_stride=bits(4, 31))
    DATA_CUBE_WIDTH = Register(0x4030, width=bits(0, 12))
    DATA_CUBE_HEIGHT = Register(0x4034, height=bits(0, 12), minmax_ctl=bits(22, 24))
    DATA_CUBE_NOTCH_ADDR = Register(0x4038, notch_addr_0=bits(0, 12), notch_addr_1=bits(16, 28))
    DATA_CUBE_CHANNEL = Register(0x403C, channel=bits(0, 12), orig_channel=bits(16, 28))
    BS_CFG = Register(0x4040, bs_bypass=bits(0), bs_alu_bypass=bits(1), bs_mul_bypass=bits(4), bs_mul_prelu=bits(5),
        bs_relu_bypass=bits(6), bs_relux_en=bits(7), bs_alu_src=bits(8), bs_alu_algo=bits(16, 19))
    BS_ALU_CFG = Register(0x4044, bs_alu_operand=signed(0, 31))
    BS_MUL_CFG = Register(0x4048, bs_mul_src=bits(0), bs_truncate_src=bits(1), bs_mul_shift_value=bits(8, 13),
        bs_mul_operand=signed(16, 31))
    BS_RELUX_CMP_VALUE = Register(0x404C, bs_relux_cmp_dat=signed(0, 31))
    BS_OW_CFG = Register(0x4050, ow_src=bits(0), od_bypass=bits(1), size_e_0=bits(2, 4), size_e_1=bits(5, 7),
        size_e_2=bits(8, 10), tp_org_en=bits(27), rgp_cnter=bits(28, 31))
    BS_OW_OP = Register(0x4054, ow_op=signed(0, 15))
    WDMA_SIZE_0 = Register(0x4058, channel_wdma=bits(0, 12), size_c_wdma=bits(16, 26), tp_precision=bits(27))
    WDMA_SIZE_1 = Register(0x405C, width_wdma=bits(0, 12), height_wdma=bits(16, 28))
    BN_CFG = Register(0x4060, bn_bypass=bits(0), bn_alu_bypass=bits(1), bn_mul_bypass=bits(4), bn_mul_prelu=bits(5),
        bn_relu_bypass=bits(6), bn_relux_en=bits(7), bn_alu_src=bits(8), bn_alu_algo=bits(16, 19))
    BN_ALU_CFG = Register(0x4064, bn_alu_operand=signed(0, 31))
    BN_MUL_CFG = Register(0x4068, bn_mul_src=bits(0), bn_truncate_src=bits(1), bn_mul_shift_value=bits(8, 13),
        bn_mul_operand=signed(16, 31))
    BN_RELUX_CMP_VALUE = Register(0x406C, bn_relux_cmp_dat=signed(0, 31))
    EW_CFG = Register(0x4070, ew_bypass=bits(0), ew_op_bypass=bits(1), ew_op_type=bits(2), ew_mul_prelu=bits(5),
        ew_op_src=bits(6), ew_lut_bypass=bits(7), ew_op_cvt_bypass=bits(8), ew_relu_bypass=bits(9),
        ew_relux_en=bits(10), ew_alu_algo=bits(16, 19), ew_binary_en=bits(20), ew_equal_en=bits(21),
        edata_size=bits(22, 23), ew_data_mode=bits(28, 29), ew_cvt_round=bits(30), ew_cvt_type=bits(31))
    EW_CVT_OFFSET_VALUE = Register(0x4074, ew_op_cvt_offset=signed(0, 31))
    EW_CVT_SCALE_VALUE = Register(0x4078, ew_op_cvt_scale=signed(0, 15), ew_op_cvt_shift=bits(16, 21),
        ew_truncate=bits(22, 31))
    EW_RELUX_CMP_VALUE = Register(0x407C, ew_relux_cmp_dat=signed(0, 31))
    OUT_CVT_OFFSET = Register(0x4080, out_cvt_offset=signed(0, 31))
    OUT_CVT_SCALE = Register(0x4084, out_cvt_scale=signed(0, 15), fp32tofp16_en=bits(16))
    OUT_CVT_SHIFT = Register(0x4088, out_cvt_shift=bits(0, 11), minus_exp=bits(12, 19), cvt_round=bits(30),
        cvt_type=bits(31))
    EW_OP_VALUE_0 = Register(0x4090, ew_operand_0=signed(0, 31))
    EW_OP_VALUE_1 = Register(0x4094, ew_operand_1=signed(0, 31))
    EW_OP_VALUE_2 = Register(0x4098, ew_operand_2=signed(0, 31))
    EW_OP_VALUE_3 = Register(0x409C, ew_operand_3=signed(0, 31))
    EW_OP_VALUE_4 = Register(0x40A0, ew_operand_4=signed(0, 31))
    EW_OP_VALUE_5 = Register(0x40A4, ew_operand_5=signed(0, 31))
    EW_OP_VALUE_6 = Register(0x40A8, ew_operand_6=signed(0, 31))
    EW_OP_VALUE_7 = Register(0x40AC, ew_operand_7=signed(0, 31))
    SURFACE_ADD = Register(0x40C0, surf_add=bits(4, 31))
    RESERVED_40C4 = Register(0x40C4)
    LUT_ACCESS_CFG = Register(0x4100, lut_addr=bits(0, 9), lut_table_id=bits(16), lut_access_type=bits(17))
    LUT_ACCESS_DATA = Register(0x4104, lut_access_data=signed(0, 15))
    LUT_CFG = Register(0x4108, lut_road_sel=bits(0), lut_expand_en=bits(1), lut_lo_le_mux=bits(2, 3),
        lut_uflow_priority=bits(4), lut_oflow_priority=bits(5), lut_hybrid_priority=bits(6), lut_cal_sel=bits(7))
    LUT_INFO = Register(0x410C, lut_le_index_select=bits(8, 15), lut_lo_index_select=bits(16, 23))
    LUT_LE_START = Register(0x4110, lut_le_start=signed(0, 31))
    LUT_LE_END = Register(0x4114, lut_le_end=signed(0, 31))
    LUT_LO_START = Register(0x4118, lut_lo_start=signed(0, 31))
    LUT_LO_END = Register(0x411C, lut_lo_end=signed(0, 31))
    LUT_LE_SLOPE_SCALE = Register(0x4120, lut_le_slope_uflow_scale=signed(0, 15),
        lut_le_slope_oflow_scale=signed(16, 31))
    LUT_LE_SLOPE_SHIFT = Register(0x4124, lut_le_slope_uflow_shift=bits(0, 4), lut_le_slope_oflow_shift=bits(5, 9))
    LUT_LO_SLOPE_SCALE = Register(0x4128, lut_lo_slope_uflow_scale=signed(0, 15),
        lut_lo_slope_oflow_scale=signed(16, 31))
    LUT_LO_SLOPE_SHIFT = Register(0x412C, lut_lo_slope_uflow_shift=bits(0, 4), lut_lo_slope_oflow_shift=bits(5, 9))


class DPU_RDMA(Block, target=0x2001):
    """Fetches the DPU's operands, or its input when it runs alone."""

    S_POINTER = Register(0x5004, pointer=bits(0), pointer_pp_en=bits(1), executer_pp_en=bits(2),
        pointer_pp_mode=bits(3), pointer_pp_clear=bits(4), executer_pp_clear=bits(5), executer=bits(16))
    OPERATION_ENABLE = Register(0x5008, op_en=bits(0))
    DATA_CUBE_WIDTH = Register(0x500C, width=bits(0, 12))
    DATA_CUBE_HEIGHT = Register(0x5010, height=bits(0, 12), ew_line_notch_addr=bits(16, 28))
    DATA_CUBE_CHANNEL = Register(0x5014, channel=bits(0, 12))
    SRC_BASE_ADDR = Register(0x5018, src_base_addr=bits(0, 31))
    BRDMA_CFG = Register(0x501C, brdma_data_use=bits(1, 4))
    BS_BASE_ADDR = Register(0x5020, bs_base_addr=bits(0, 31))
    NRDMA_CFG = Register(0x5028, nrdma_data_use=bits(1, 4))
    BN_BASE_ADDR = Register(0x502C, bn_base_addr=bits(0, 31))
    ERDMA_CFG = Register(0x5034, erdma_disable=bits(0), ov4k_bypass=bits(1), erdma_data_size=bits(2, 3),
        erdma_nonalign=bits(28), erdma_surf_mode=bits(29), erdma_data_mode=bits(30, 31))
    EW_BASE_ADDR = Register(0x5038, ew_base_addr=bits(0, 31))
    EW_SURF_STRIDE = Register(0x5040, ew_surf_stride=bits(4, 31))
    FEATURE_MODE_CFG = Register(0x5044, flying_mode=bits(0), conv_mode=bits(1, 2), mrdma_fp16tofp32_en=bits(3),
        mrdma_disable=bits(4), proc_precision=bits(5, 7), comb_use=bits(8, 10), burst_len=bits(11, 14),
        in_precision=bits(15, 17))
    SRC_DMA_CFG = Register(0x5048, kernel_width=bits(0, 2), kernel_height=bits(3, 5), kernel_stride_width=bits(6, 8),
        kernel_stride_height=bits(9, 11), unpooling_en=bits(12), pooling_method=bits(13), line_notch_addr=bits(19, 31))
    SURF_NOTCH = Register(0x504C, surf_notch_addr=signed(4, 31))
    PAD_CFG = Register(0x5064, pad_left=bits(0, 2), pad_top=bits(4, 6), pad_value=signed(16, 31))
    WEIGHT = Register(0x5068, m_weight=bits(0, 7), b_weight=bits(8, 15), n_weight=bits(16, 23), e_weight=bits(24, 31))
    EW_SURF_NOTCH = Register(0x506C, ew_surf_notch=signed(4, 31))


class PPU(Block, target=0x4001):
    """Pools."""

    S_POINTER = Register(0x6004, pointer=bits(0), pointer_pp_en=bits(1), executer_pp_en=bits(2),
        pointer_pp_mode=bits(3), pointer_pp_clear=bits(4), executer_pp_clear=bits(5), executer=bits(16))
    OPERATION_ENABLE = Register(0x6008, op_en=bits(0))
    DATA_CUBE_IN_WIDTH = Register(0x600C, cube_in_width=bits(0, 12))
    DATA_CUBE_IN_HEIGHT = Register(0x6010, cube_in_height=bits(0, 12))
    DATA_CUBE_IN_CHANNEL = Register(0x6014, cube_in_channel=bits(0, 12))
    DATA_CUBE_OUT_WIDTH = Register(0x6018, cube_out_width=bits(0, 12))
    DATA_CUBE_OUT_HEIGHT = Register(0x601C, cube_out_height=bits(0, 12))
    DATA_CUBE_OUT_CHANNEL = Register(0x6020, cube_out_channel=bits(0, 12))
    OPERATION_MODE_CFG = Register(0x6024, pooling_method=bits(0, 1), flying_mode=bits(4), use_cnt=bits(5, 7),
        notch_addr=bits(16, 28), index_en=bits(30))
    POOLING_KERNEL_CFG = Register(0x6034, kernel_width=bits(0, 3), kernel_height=bits(8, 11),
        kernel_stride_width=bits(16, 19), kernel_stride_height=bits(20, 23))
    RECIP_KERNEL_WIDTH = Register(0x6038, recip_kernel_width=bits(0, 16))
    RECIP_KERNEL_HEIGHT = Register(0x603C, recip_kernel_height=bits(0, 16))
    POOLING_PADDING_CFG = Register(0x6040, pad_left=bits(0, 2), pad_top=bits(4, 6), pad_right=bits(8, 10),
        pad_bottom=bits(12, 14))
    PADDING_VALUE_1_CFG = Register(0x6044, pad_value_0=signed(0, 31))
    PADDING_VALUE_2_CFG = Register(0x6048, pad_value_1=signed(0, 2))
    DST_BASE_ADDR = Register(0x6070, dst_base_addr=bits(4, 31))
    DST_SURF_STRIDE = Register(0x607C, dst_surf_stride=bits(4, 31))
    DATA_FORMAT = Register(0x6084, proc_precision=bits(0, 2), dpu_flyin=bits(3), index_add=bits(4, 31))
    MISC_CTRL = Register(0x60DC, burst_len=bits(0, 3), nonalign=bits(7), mc_surf_out=bits(8), surf_len=bits(16, 31))


class PPU_RDMA(Block, target=0x8001):
    """Fetches the pooling unit's input."""

    S_POINTER = Register(0x7004, pointer=bits(0), pointer_pp_en=bits(1), executer_pp_en=bits(2),
        pointer_pp_mode=bits(3), pointer_pp_clear=bits(4), executer_pp_clear=bits(5), executer=bits(16))
    OPERATION_ENABLE = Register(0x7008, op_en=bits(0))
    CUBE_IN_WIDTH = Register(0x700C, cube_in_width=bits(0, 12))
    CUBE_IN_HEIGHT = Register(0x7010, cube_in_height=bits(0, 12))
    CUBE_IN_CHANNEL = Register(0x7014, cube_in_channel=bits(0, 12))
    SRC_BASE_ADDR = Register(0x701C, src_base_addr=bits(0, 31))
    SRC_LINE_STRIDE = Register(0x7024, src_line_stride=bits(4, 31))
    SRC_SURF_STRIDE = Register(0x7028, src_surf_stride=bits(4, 31))
    DATA_FORMAT = Register(0x7030, in_precision=bits(0, 1))


# fmt: on

BLOCKS: tuple[type[Block], ...] = (PC, CNA, CORE, DPU, DPU_RDMA, PPU, PPU_RDMA)
REGISTERS = RegisterMap(BLOCKS)
BY_ADDRESS = REGISTERS.by_address
