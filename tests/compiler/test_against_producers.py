"""Our registers against Mesa's and the vendor's, for the models that their captures were made from.

Each of our tasks is compared with the most similar one of the producer's, in every field but addresses and
arithmetic constants, which the accuracy tests cover. Every difference is listed here, and none is listed in vain.
"""

import re
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from pydelegate.compiler import plan_graph
from pydelegate.npu.decode import CoreState, load_job
from pydelegate.streams.capture import load_capture
from tests.support.running import delegated, registers_of
from tests.support.shared import SHARED, needs_shared

NOT_COMPARED = re.compile(
    r".*(base_addr|decompress_addr0|_operand|_cmp_dat|_shift_value|_shift_value_neg|(out|op)_cvt_(scale|shift|offset))"
    r"|b[sn]_scalar_addr"
)


class Difference(NamedTuple):
    captures: str
    fields: str
    reason: str

    def covers(self, capture, field):
        return any(fnmatch(capture, p) for p in self.captures.split()) and any(
            fnmatch(field, p) for p in self.fields.split()
        )


ROWS = "datain_height dma_height dataout_height dataout_atomics height height_wdma surf_notch_addr ew_surf_notch"
SURFACES = "surf_stride dst_surf_stride surf_add ew_surf_stride surf_notch_addr ew_surf_notch"
FIELDS = [
    Difference("mesa/*", "feature_grains", "Mesa writes 51 plus the stride; we follow the vendor."),
    Difference(
        "vendor/*dil2 vendor/conv_big_rows vendor/tconv*",
        "feature_grains",
        "The vendor prefetches fewer rows there; ours never falls below the rows plus one (hazard 10).",
    ),
    Difference("mesa/*", "datain_channel_real", "The vendor counts only the last group of 64, and we follow it."),
    Difference("mesa/*", "pad_value", "Mesa fills the second byte for two zero points only, whatever the mode."),
    Difference(
        "mesa/*7x7* mesa/*13x13* mesa/*9x9* mesa/*5x5x128",
        SURFACES,
        "Mesa packs surfaces; like the vendor, we pad them to four pixels.",
    ),
    Difference(
        "vendor/conv_add_relu vendor/conv_deep vendor/conv_pc_1x1_odd vendor/mean_7x7",
        "surf_stride",
        "The vendor pads surfaces to four pixels except in inputs; we pad those too.",
    ),
    Difference(
        "mesa/*", "data_bank weight_bank", "Mesa spares a weight bank; like the vendor, we give it to the rows."
    ),
    Difference("mesa/*56x56* mesa/*112x112*", ROWS, "With that bank, a tile has more rows."),
    Difference(
        "vendor/conv_wide", "data_bank weight_bank", "We keep one split of the banks for all of a layer's tiles."
    ),
    Difference(
        "mesa/*32x32x1*",
        "cvt_* data_sign per_channel_cvt_en",
        "Like the vendor, we subtract 128 on the host; how the converter pads is unknown.",
    ),
    Difference(
        "mesa/*224x224x3*",
        "*height dataout_atomics height_wdma datain_width dma_width conv_?_stride weight_* data_entries *_stride",
        "Over blocks of 2x2 pixels, the kernel is 2x2 and the stride 1.",
    ),
    Difference(
        "mesa/*56x56*",
        "*channel channel_wdma data_entries weight_bytes*",
        "Like the vendor, we split this depthwise layer by channels, so that no row is fetched twice.",
    ),
    Difference("mesa/dw3x3_s2_same_5x5x128", "clip_truncate", "No sum needs truncating, and its rounding is unknown."),
    Difference(
        "mesa/add_* vendor/conv_add_*",
        "bn_* bs_mul_bypass",
        "Before a fused add we round and clamp the convolution's result, as TFLite does.",
    ),
    Difference(
        "vendor/conv_add_*",
        "weight_bytes* weight_height weight_width pad_top pad_left feature_grains",
        "Of the two convolutions, the vendor fuses the add into the earlier and we into the later.",
    ),
    Difference(
        "vendor/*_const_ch",
        "bn_* ew_* edata_size erdma_* nrdma_data_use brdma_data_use bs_mul_*",
        "A constant stays in its 8 bits and is broadcast like a tensor, which is exact; the vendor requantises it.",
    ),
    Difference(
        "vendor/fp16_conv_relu6",
        "orig_channel weight_bytes weight_kernels",
        "Kernels of zeros fill the last atom, so that no lane can hold an infinity.",
    ),
    Difference("vendor/sigmoid vendor/silu", "ew_op_bypass", "The vendor leaves a needless maximum with zero on."),
    Difference(
        "vendor/sigmoid vendor/silu vendor/hardswish vendor/conv_silu",
        "lut_*_slope_*",
        "Our tables span the input's whole range, so nothing is extrapolated.",
    ),
    Difference(
        "vendor/conv_leaky vendor/conv_prelu",
        "bn_* nrdma_data_use",
        "The vendor's fused slope skips the clamp of the convolution's result; a second task keeps it.",
    ),
    Difference(
        "vendor/maxpool_*", "pad_value_0", "Board experiments pad with the lowest value, which is right either way."
    ),
    Difference(
        "vendor/mean_7x7",
        "bs_mul_bypass bs_mul_src ow_src brdma_data_use",
        "Our weights are all 1, so one scale serves every channel.",
    ),
    Difference(
        "vendor/resize_nearest2",
        "height height_wdma surf_add",
        "We unpool all surfaces as the rows of one.",
    ),
    Difference("vendor/resize_bilinear2", "group_line_off line_stride surf_stride", "Whole rows need no window mode."),
    Difference("vendor/resize_bilinear2", "ow_op pad_value", "Our weights need no offset, and nothing is padded."),
    Difference(
        "vendor/resize_bilinear2",
        "width height surf_notch_addr *_wdma",
        "We replicate the last row from the input, without its corner; the vendor leaves stale sizes behind.",
    ),
    Difference(
        "vendor/pad", "height height_wdma surf_notch_addr", "A small tensor is filled whole, not border by border."
    ),
    Difference(
        "vendor/*_3core",
        f"{ROWS} core_split feature_grains weight_bytes weight_kernels *channel channel_wdma",
        "One core takes the whole layer.",
    ),
]

_PER_TENSOR = "rk3576/*_pt_* rk3576/*_u8_* rk3576/fc rk3576/resize_bilinear2"
_TABLES = "rk3576/*silu rk3576/sigmoid rk3576/hardswish"
FIELDS += [
    Difference(
        _PER_TENSOR,
        "ow_src bs_mul_src bs_mul_bypass scalar_ow channel_ow channel_mul",
        "Every layer has the records for each channel that run whole networks on boards.",
    ),
    Difference(
        "rk3576/dw_pt_* rk3576/dw_u8_* rk3576/resize_bilinear2",
        "weight_bytes weight_kernels_m1 weight_group_atoms offset_?",
        "Every depthwise weight has a second byte for its offset, as in the board tests.",
    ),
    Difference(
        "rk3576/first_*",
        "packed* fold_columns argb_in group_line_off cvt_* data_sign weight_* *_entries dma_* *_stride fetched_atoms "
        "width_?_m1 datain_*",
        "An image is an ordinary tensor, or comes in blocks of 2x2 pixels.",
    ),
    Difference(
        "rk3576/conv_big_rows rk3576/dw_rows",
        "weight_reuse keep_rows fetched_* window_start fetch_start dma_height_m1",
        "Each tile fetches its weights and all of its rows, as in the board tests.",
    ),
    Difference(
        "rk3576/conv_wide rk3576/tconv_2x2_s2",
        "first_weight_bank data_banks data_end",
        "Rows get every bank that the weights leave.",
    ),
    Difference("rk3576/conv_c8", "surf_stride", "We pad the surfaces of inputs too."),
    Difference("rk3576/add_relu", "channel channel_wdma", "The DPU alone works on whole atoms."),
    Difference(
        "rk3576/add_const_ch",
        "bn_* ew_* erdma_* unknown_8 unknown_15 channel_alu",
        "A constant stays in its 8 bits and is broadcast like a tensor.",
    ),
    Difference(
        "rk3576/conv_add_fused",
        "weight_* pad_* bn_* min max scalar_*",
        "We fuse the add into the later convolution, and round and clamp before it.",
    ),
    Difference("rk3576/conv_leaky rk3576/conv_prelu", "bn_* scalar_* channel_mul", "The slope has a task of its own."),
    Difference(_TABLES, "scale_? shift_? value_?", "Our tables span the input's whole range."),
    Difference(_TABLES, "unknown_6", "We set it only where BS has operands to fetch."),
    Difference("rk3576/sigmoid", "min", "The vendor leaves a needless maximum with zero on."),
    Difference("rk3576/maximum", "bs_* unknown_20 scalar_*", "Both operands have one scale, so BS has nothing to do."),
    Difference(
        "rk3576/avgpool_3x3_padded rk3576/avgpool_global8",
        "weight_* *_entries datain_* row_width dma_* pad_* *_stride fetched_atoms width_?_m1",
        "The model's PAD is a copy, and one window averages a whole image.",
    ),
    Difference(
        "rk3576/pad rk3576/resize_bilinear2",
        "height* width notch_addr_0 *_notch surf_notch_addr pad_value group_line_off line_stride",
        "We fill and replicate borders as on the RK3588.",
    ),
    Difference(
        "rk3576/resize_nearest2",
        "unpooling* kernel_* size_e_* channel* height* width* notch_addr_* dst_surf_stride group_notch unknown_11_0",
        "We copy with notches, and do not unpool.",
    ),
]

# Where our tasks are of other kinds, or in another number.
SEQUENCES = {
    "vendor/resize_nearest2": "The vendor unpools each surface; our one task takes them all.",
    "mesa/*224x224x3*": "On rocket an RGB image comes in blocks of 2x2 pixels, which fit one task.",
    "vendor/*_3core": "One core takes the whole layer.",
    "vendor/avgpool_*": "Averages are depthwise convolutions, which rocket can run too, and which leave out padding.",
    "vendor/concat*": "The convolutions write in place, so the copies go.",
    "vendor/conv_leaky": "The slope has a task of its own, which is quicker than uploading a table.",
    "vendor/conv_prelu": "The slopes have a task of their own.",
    "vendor/maxpool_3x3_same": "The vendor first copies its input, to pad the surfaces.",
    "vendor/tconv_2x2_s2": "The vendor first copies its input, to pad the surfaces.",
    "vendor/pad": "A small tensor is filled whole, not border by border.",
    "vendor/silu": "One table computes both operations.",
    **{
        f"rk3576/{name}": "As on the RK3588."
        for name in ["concat", "conv_leaky", "conv_prelu", "maxpool_3x3_same", "pad", "resize_nearest2", "tconv_2x2_s2"]
    },
    "rk3576/avgpool_3x3_padded": "The model's PAD is a copy.",
    "rk3576/avgpool_global8": "The vendor averages in two steps.",
}


def differing_fields(ours, theirs):
    return {
        name
        for register, value in ours.values.items()
        for name, field in register.fields.items()
        if field.read(value) != field.read(theirs.values.get(register, 0)) and not NOT_COMPARED.fullmatch(name)
    }


def model_of(capture):
    """The model that a capture was made from. Most of the RK3576's are from the RK3588's models."""
    folders = (capture.parent, capture.parents[1] / "models", SHARED / "captures/vendor")
    return next(filter(Path.exists, (folder / f"{capture.stem}.tflite" for folder in folders)), None)


CAPTURES = [
    *(model.with_suffix(".npz") for model in sorted(SHARED.glob("captures/*/*.tflite"))),
    *(
        path
        for path in sorted(SHARED.glob("rk3576/captures/vendor/*.npz"))
        if model_of(path) and "fp16" not in path.stem
    ),
]


def name_of(path):
    return f"{'rk3576' if path.parents[2].name == 'rk3576' else path.parent.name}/{path.stem}"


@cache
def compare(path):
    """The capture's name, whether the tasks are of the same kinds, and the fields that differ."""
    capture = load_capture(path)
    chip, target = capture.chip, "rocket" if path.parent.name == "mesa" else "rknpu"
    theirs = [task for job in capture.jobs for task in load_job(map(capture.words, job), CoreState(chip=chip))]
    _, plan = delegated(model_of(path), policy="all", fp16=1, target=target, chip=chip.name)
    # Rows as surfaces turn a layer into other ones, of which the producers have nothing to say.
    plain = replace(plan.settings.target, turned_off=frozenset({"row-pairs", "row-bands"}))
    plan = plan_graph(plan.graph, replace(plan.settings, target=plain))
    assert not plan.refusals
    (partition,) = plan.partitions
    ours = [task for job in registers_of(partition.program) for task in job[:-1]]  # less the receipt
    fields = set()
    for task in ours:
        fields |= min(
            (differing_fields(task, other) for other in theirs if other.enable == task.enable), key=len, default=set()
        )
    return name_of(path), [t.enable for t in ours] == [t.enable for t in theirs], fields


@needs_shared
@pytest.mark.parametrize("path", CAPTURES or [None], ids=lambda path: path and name_of(path))
def test_our_registers_are_the_producers(path):
    name, same_kinds, fields = compare(path)
    assert same_kinds != any(fnmatch(name, pattern) for pattern in SEQUENCES)
    assert {field for field in fields if not any(listed.covers(name, field) for listed in FIELDS)} == set()


@needs_shared
def test_every_listed_pattern_matches_a_difference():
    results = list(map(compare, CAPTURES))
    found = [(name, field) for name, _, fields in results for field in fields]
    narrowed = [listed._replace(captures=one) for listed in FIELDS for one in listed.captures.split()]
    narrowed += [listed._replace(fields=one) for listed in FIELDS for one in listed.fields.split()]
    assert [one[:2] for one in narrowed if not any(one.covers(*difference) for difference in found)] == []
