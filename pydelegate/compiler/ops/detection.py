"""TFLite_Detection_PostProcess, which the host computes from the NPU's 8-bit results."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import QUANTIZED_TYPES, constant, is_float, quant_of
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.support import Support, at
from pydelegate.compiler.refusals import OnlyInTheMiddle, Rule, rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import DETECTION_POST_PROCESS, Operation
from pydelegate.head import BOX_VALUES, PostProcessing

BOXES, SCORES, ANCHORS = range(3)  # the places of the operands
DEQUANTIZED = "dequantized"  # the attribute with the places of those that are read from before a DEQUANTIZE
_DIVISORS = ("y_scale", "x_scale", "h_scale", "w_scale")
_COUNTS = ("max_detections", "max_classes_per_detection", "num_classes")
_THRESHOLDS = ("nms_score_threshold", "nms_iou_threshold")
_AS_USUAL = OnlyInTheMiddle("Export the model in 8 bits, with this node last and with its usual options.")

HOST_DETECTION = Strategy(
    "host-detection",
    "The host finds each anchor's best 8-bit score where the NPU left it, and decodes only the boxes that it visits.",
    Proof.BOARD,
    "It adds no mode of the NPU's, which at most copies the operands. The host's results are held to TFLite's kernel.",
)
DETECTION_COMES_LAST = Rule("No node that the NPU runs reads its results in the same partition.", _AS_USUAL)


@dataclass(frozen=True, eq=False)
class Detect(Operator):
    """Its inputs are the scores and then the boxes."""

    kernel: PostProcessing

    def lower(self, builder: Builder, node: Node) -> None:
        """Only a node that the host could not take gets this far."""
        builder.target.require(HOST_DETECTION)
        raise DETECTION_COMES_LAST.error("the NPU would read its results")


def _anchors(op: Operation) -> NDArray[np.float32]:
    anchors = op.input(ANCHORS)
    values = constant(anchors).astype(np.float32)
    return values if is_float(anchors) else (values - np.float32(anchors.zero_points[0])) * anchors.scales[0]


def _read(op: Operation) -> Detect:
    options, scores, boxes = op.attributes, quant_of(op.input(SCORES)), quant_of(op.input(BOXES))
    detection = PostProcessing(
        depth=options["num_classes"],
        score_scale=scores.scale,
        score_zero=scores.zero,
        box_depth=op.input(BOXES).shape[-1],
        box_scale=boxes.scale,
        box_zero=boxes.zero,
        divisors=tuple(options[name] for name in _DIVISORS),
        anchors=_anchors(op),
        least_score=options["nms_score_threshold"],
        most_overlap=options["nms_iou_threshold"],
        most_detections=options["max_detections"],
    )
    return Detect(detection)


@rule(advice=_AS_USUAL)
def operands_have_8_bits(op: Operation) -> str | None:
    """The scores and the boxes are computed, and each is uint8 or comes from a DEQUANTIZE that nothing else reads."""
    if (len(op.inputs), len(op.outputs)) != (3, 4) or None in op.inputs:
        return f"it has {len(op.inputs)} inputs and {len(op.outputs)} outputs"
    for place, name in ((SCORES, "scores"), (BOXES, "boxes")):
        tensor, types = op.input(place), QUANTIZED_TYPES if place in op.attributes.get(DEQUANTIZED, ()) else ("uint8",)
        if tensor.data is not None or tensor.dtype not in types:
            return f"the {name} are {tensor.dtype if tensor.data is None else 'constant'}"
    return None


@rule(advice="Export it with use_regular_nms off, and max_classes_per_detection of 1.")
def suppression_is_fast(op: Operation) -> str | None:
    """It suppresses boxes regardless of their class, and gives each box one class."""
    if op.attributes.get("use_regular_nms"):
        return "use_regular_nms is set"
    classes = op.attributes.get("max_classes_per_detection")
    return None if classes == 1 else f"max_classes_per_detection is {classes}"


@rule(advice=_AS_USUAL)
def options_are_sound(op: Operation) -> str | None:
    """Its options are all given, its scales are positive, and its threshold of overlap is above 0 and at most 1."""
    options = op.attributes
    for name in (*_COUNTS, *_DIVISORS, *_THRESHOLDS):
        if not isinstance(options.get(name), int if name in _COUNTS else int | float):
            return f"{name} is {options.get(name)!r}"
    wrong = [name for name in (*_COUNTS, *_DIVISORS) if not 0 < options[name] < math.inf]
    wrong += [] if 0 < options["nms_iou_threshold"] <= 1 else ["nms_iou_threshold"]
    return f"{wrong[0]} is {options[wrong[0]]:g}" if wrong else None


@rule(advice=_AS_USUAL)
def shapes_agree(op: Operation) -> str | None:
    """It takes one image, with a box and a score for each class at each anchor, and at most one background class."""
    boxes, scores, anchors = (op.input(place).shape for place in (BOXES, SCORES, ANCHORS))
    agree = (
        len(boxes) == len(scores) == 3
        and boxes[:2] == scores[:2] == (1, *anchors[:1])
        and anchors[1:] == (BOX_VALUES,)
        and boxes[2] >= BOX_VALUES
        and scores[2] - op.attributes["num_classes"] in (0, 1)
    )
    return None if agree else f"the boxes, scores and anchors are {list(boxes)}, {list(scores)} and {list(anchors)}"


@rule(advice=_AS_USUAL)
def anchors_are_sound(op: Operation) -> str | None:
    """The anchors have the type that the node is given its boxes in, and no negative size."""
    anchors, dtype = op.input(ANCHORS), "float32" if BOXES in op.attributes.get(DEQUANTIZED, ()) else "uint8"
    if anchors.dtype != dtype or len(anchors.scales) != (0 if is_float(anchors) else 1):
        return f"the anchors are {anchors.dtype}, with {len(anchors.scales)} scales"
    return None if (_anchors(op)[:, 2:] >= 0).all() else "an anchor's size is negative"


SUPPORTS = (
    Support(
        (DETECTION_POST_PROCESS,),
        _read,
        0,
        "The host computes it while it unpacks the NPU's results, and gives TFLite's boxes in TFLite's order. The "
        "places after the last detection are zero, where TFLite leaves them as they were.",
        (HOST_DETECTION,),
        (shapes_agree, anchors_are_sound, DETECTION_COMES_LAST),
        at(SCORES, BOXES),
        converts=True,
        first_rules=(suppression_is_fast, options_are_sound, operands_have_8_bits),
    ),
)
