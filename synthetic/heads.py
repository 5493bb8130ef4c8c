"""Detectors' heads, in the nodes that exporters write them in.

Each level's raw values come from a max pool of an input, which the NPU computes exactly. So whatever differs from
TFLite's results is the head's doing.
"""

import numpy as np

from pydelegate.graph import DETECTION_POST_PROCESS
from synthetic.models import VALID

_ALL = slice(None)


def level(net, side, channels, scale=0.2, zero=20):
    return net.pool("MAX_POOL_2D", net.input((1, side, side + 1, channels), scale=scale, zero=zero), (1, 2))


def constant(net, values):
    """Hold values that are not negative, as a converter would."""
    values = np.asarray(values, np.float32)
    if net.dtype == "float32":
        return net.model.constant(values)
    tensor = net.tensor(values.shape, float(values.max()) / 255, -128)
    tensor.data = (np.rint(values / tensor.scale) + tensor.zero_point).astype(net.dtype)
    return tensor


def arithmetic(net, name, first, second, low, high):
    """Add a node whose 8-bit result ranges from `low` to `high`."""
    shape, scale = np.broadcast_shapes(first.shape, second.shape), (high - low) / 255
    return net.model.op(name, [first, second], net.tensor(shape, scale, -128 - round(low / scale)))


def joined(net, parts, axis):
    is_rescaled = [(part.scale, part.zero_point) != (parts[0].scale, parts[0].zero_point) for part in parts]
    parts = [net.rescaled_like(p, parts[0]) if differs else p for p, differs in zip(parts, is_rescaled, strict=True)]
    return net.concat(parts, axis)


def cells(side):
    return np.indices((side, side))[::-1].reshape(2, -1)


def _channels_first(net, x):
    return net.reshape(net.transpose(x, (0, 3, 1, 2)), (1, x.shape[3], x.shape[1] * x.shape[2]))


def distances(net, bins, summed_by):
    """Take the softmax of the last axis, and sum it with the bins' numbers: by a "conv", a "dense" or a "product"."""
    *rows, depth = bins.shape
    probabilities = net.softmax(bins)
    if summed_by == "transposed conv":  # onnx2tf leaves such pairs where it has not cancelled them
        probabilities = net.transpose(net.transpose(probabilities, (0, 3, 2, 1)), (0, 2, 3, 1))
        rows = probabilities.shape[:3]
    result = net.tensor((*rows, 1), depth / 255, -128)
    if summed_by == "product":
        terms = arithmetic(net, "MUL", probabilities, constant(net, np.arange(depth)), 0, depth - 1)
        return net.model.op("SUM", [terms, net.model.integers([3])], result, KeepDims=True)
    shape = (1, depth) if summed_by == "dense" else (1, 1, 1, depth)
    if net.dtype == "float32":
        operands = [constant(net, np.arange(depth).reshape(shape)), constant(net, [0])]
    else:
        scale = (depth - 1) / 127
        weights = net.model.constant(np.rint(np.arange(depth) / scale).astype(net.dtype).reshape(shape), scale)
        operands = [weights, net.model.constant(np.zeros(1, np.int32), scale / 256)]
    if summed_by == "dense":
        result = net.same_as(result, (bins.shape[1] * bins.shape[2], 1))
        return net.model.op("FULLY_CONNECTED", [probabilities, *operands], result)
    result = net.model.op("CONV_2D", [probabilities, *operands], result, Padding=VALID, StrideH=1, StrideW=1)
    return net.transpose(result, (0, 2, 1, 3)) if summed_by == "transposed conv" else result


def anchor_free(net, sides=(20, 10, 5), classes=80, bins=16, summed_by="conv", joined_first=True):
    """Return YOLOv8's [1, 4 + classes, anchors]. Older exporters join boxes and scores first, and slice them again."""
    boxes, scores = ([level(net, side, depth, zero=120) for side in sides] for depth in (4 * bins, classes))
    if joined_first:
        whole = net.concat([_channels_first(net, net.concat(pair)) for pair in zip(boxes, scores, strict=True)], 2)
        boxes, scores = (net.slice(whole, (_ALL, cut, _ALL)) for cut in (slice(4 * bins), slice(4 * bins, None)))
    else:
        boxes, scores = (net.concat([_channels_first(net, x) for x in each], 2) for each in (boxes, scores))
    anchors, reach = boxes.shape[2], sides[0] + bins
    by_side = net.transpose(net.reshape(boxes, (1, 4, bins, anchors)), (0, 1, 3, 2))
    near, far = net.split(net.reshape(distances(net, by_side, summed_by), (1, 4, anchors)), (2, 2), 1)
    centres = constant(net, np.concatenate([cells(side) + 0.5 for side in sides], 1)[None])
    first = arithmetic(net, "SUB", centres, near, -bins, sides[0])
    last = arithmetic(net, "ADD", far, centres, 0, reach)
    twice = arithmetic(net, "ADD", first, last, -bins, sides[0] + reach)
    middle = arithmetic(net, "MUL", twice, constant(net, [0.5]), -bins, reach)
    box = joined(net, [middle, arithmetic(net, "SUB", last, first, -bins, reach)], 1)
    shares = constant(net, np.concatenate([np.full(side * side, 1 / side) for side in sides])[None, None])
    return joined(net, [arithmetic(net, "MUL", box, shares, -0.5, 3), net.unary("LOGISTIC", scores)], 1)


def with_best_scores(net, rows):
    """Go on from `anchor_free` as YOLOv10 does, before it picks the best anchors: boxes, scores and their maxima."""
    boxes, scores = net.split(net.transpose(rows, (0, 2, 1)), (4, rows.shape[1] - 4), 2)
    return boxes, scores, net.reduce("REDUCE_MAX", scores, (2,), keep=False)


def anchor_based(net, sides=(20, 10, 5), classes=80):
    """Return YOLOv5's [1, anchors, 5 + classes]."""
    levels = []
    for side in sides:
        x = net.reshape(level(net, side, 3 * (5 + classes), 0.05), (1, side * side, 3, 5 + classes))
        place, size, scores = (net.unary("LOGISTIC", each) for each in net.split(x, (2, 2, 1 + classes)))
        place = arithmetic(net, "MUL", place, constant(net, [2]), 0, 2)
        place = arithmetic(net, "ADD", place, constant(net, cells(side).T[None, :, None]), 0, side + 1)
        place = arithmetic(net, "DIV" if net.dtype == "float32" else "MUL", place, constant(net, [0.5]), 0, side)
        size = arithmetic(net, "MUL", size, size, 0, 1)
        size = arithmetic(net, "MUL", size, constant(net, np.arange(1, 7).reshape(3, 2)), 0, 6)
        levels.append(net.reshape(joined(net, [place, size, scores], 3), (1, 3 * side * side, 5 + classes)))
    return joined(net, levels, 1)


def single_shot(net, sides=(10, 5, 1), per_cell=3, classes=20, background=1, box_depth=4, curve="LOGISTIC", **options):
    """Return the four results of TFLite's detection node. An int8 model dequantises its operands, as converters do."""

    def rows(depth, scale):
        levels = [level(net, side, per_cell * depth, scale) for side in sides]
        return net.concat([net.reshape(x, (1, x.shape[1] * x.shape[2] * per_cell, depth)) for x in levels], 1)

    boxes, scores = rows(box_depth, 0.02), rows(background + classes, 0.08)
    scores = net.unary(curve, scores) if curve else scores
    anchors = constant(net, net.rng.uniform(0, 1, (boxes.shape[1], 4)))
    if net.dtype == "int8":
        boxes, scores = (net.model.op("DEQUANTIZE", [x], net.tensor(x.shape, dtype="float32")) for x in (boxes, scores))
        anchors = net.model.constant(np.float32((anchors.data + 128.0) * anchors.scale))
    usual = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": classes, "nms_iou_threshold": 0.5}
    usual |= {"nms_score_threshold": 0.1, "y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    results = [net.tensor((), dtype="float32") for _ in range(4)]
    return net.model.op(DETECTION_POST_PROCESS, [boxes, scores, anchors], results, **usual | options)
