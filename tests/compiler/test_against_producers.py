"""Our registers against Mesa's and the vendor's, for the models that their captures were made from.

Each of our tasks is compared with the most similar one of the producer's, in every field but addresses and
arithmetic constants, which the accuracy tests cover. Every difference is listed here, and none is listed in vain.
"""

import re
from dataclasses import replace
from fnmatch import fnmatch
from typing import NamedTuple

import pytest

from pydelegate.compiler import plan_graph
from pydelegate.npu.decode import load_job
from pydelegate.streams.capture import load_capture
from tests.support.running import delegated, registers_of
from tests.support.shared import SHARED, needs_shared, shared_files

NOT_COMPARED = re.compile(
    r".*(base_addr|decompress_addr0|_operand|_cmp_dat|_shift_value|_shift_value_neg|(out|op)_cvt_(scale|shift|offset))"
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
}


def differing_fields(ours, theirs):
    return {
        name
        for register, value in ours.values.items()
        for name, field in register.fields.items()
        if field.read(value) != field.read(theirs.values.get(register, 0)) and not NOT_COMPARED.fullmatch(name)
    }


def compare(path):
    """The capture's name, whether the tasks are of the same kinds, and the fields that differ."""
    capture = load_capture(path.with_suffix(".npz"))
    theirs = [task for job in capture.jobs for task in load_job([capture.words(stream) for stream in job])]
    _, plan = delegated(path, policy="all", fp16=1, target="rocket" if path.parent.name == "mesa" else "rknpu")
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
    return f"{path.parent.name}/{path.stem}", [t.enable for t in ours] == [t.enable for t in theirs], fields


@pytest.mark.parametrize("path", shared_files("captures/*/*.tflite"))
def test_our_registers_are_the_producers(path):
    name, same_kinds, fields = compare(path)
    assert same_kinds != any(fnmatch(name, pattern) for pattern in SEQUENCES)
    assert {field for field in fields if not any(listed.covers(name, field) for listed in FIELDS)} == set()


@needs_shared
def test_every_listed_pattern_matches_a_difference():
    results = [compare(path) for path in SHARED.glob("captures/*/*.tflite")]
    found = [(name, field) for name, _, fields in results for field in fields]
    narrowed = [listed._replace(captures=one) for listed in FIELDS for one in listed.captures.split()]
    narrowed += [listed._replace(fields=one) for listed in FIELDS for one in listed.fields.split()]
    assert [one[:2] for one in narrowed if not any(one.covers(*difference) for difference in found)] == []
