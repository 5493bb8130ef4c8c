"""Small classifiers and detectors whose answers can be worked out by hand, with metadata as exporters write it."""

import json
import zipfile

import flatbuffers
import numpy as np
from PIL import Image

from synthetic.models import VALID, ModelBuilder
from synthetic.schema import tables

HEIGHT, WIDTH, STRIDES = 64, 96, (8, 16, 32)
NAMES = ["red", "blue"]
# The boxes of the scene's three coloured cells, in its own pixels.
RED_BOXES, BLUE_BOX = ([64, 0, 160, 96], [96, 0, 192, 96]), [256, 32, 352, 128]


def normalization_metadata(mean, std):
    """A ModelMetadata whose first input has one NormalizationOptions. The numbers are the schema's field ids."""
    builder = flatbuffers.Builder()

    def table(offsets, options_type=0):
        builder.StartObject(max(offsets) + 1)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        builder.PrependUint8Slot(0, options_type, 0)
        return builder.EndObject()

    options = table({field: builder.CreateNumpyVector(np.float32(row)) for field, row in enumerate((mean, std))})
    tensor = table({4: tables(builder, [table({1: options}, options_type=1)])})
    builder.Finish(table({3: tables(builder, [table({2: tables(builder, [tensor])})])}), file_identifier=b"M001")
    return {"TFLITE_METADATA": bytes(builder.Output())}


def save(path, content, packed=None):
    path.write_bytes(content)
    if packed:
        with zipfile.ZipFile(path, "a") as archive:
            for name, text in packed.items():
                archive.writestr(name, text)
    return path


def echo_model(shape, dtype="float32", scale=None, zero_point=0, metadata=None):
    """A classifier whose scores are its input's values, in the order of their storage."""
    model, size = ModelBuilder(), int(np.prod(shape[1:]))
    source, scores = (
        model.input(shape, dtype, scale, zero_point),
        model.tensor((shape[0], size), dtype, scale, zero_point),
    )
    return model.build([model.op("RESHAPE", [source, model.integers(scores.shape)], scores)], metadata)


def ultralytics_record(**more):
    return {"metadata.json": json.dumps({"stride": 32, "task": "detect", "names": dict(enumerate(NAMES)), **more})}


def scene():
    """Four times as wide as the YOLOs' input, and half as high for that. Red fills two of their cells, and blue one."""
    photo = Image.new("RGB", (4 * WIDTH, 2 * HEIGHT), "grey")
    photo.paste((255, 0, 0), (96, 32, 160, 64))
    photo.paste((0, 0, 200), (288, 64, 320, 96))
    return photo


class YoloBuilder(ModelBuilder):
    """Each cell scores how much redder, and bluer, it is than green. Its box is three cells wide and high."""

    def floats(self, name, inputs, shape, **options):
        return self.op(name, inputs, self.tensor(shape, "float32"), **options)

    def reshape(self, source, *shape):
        return self.floats("RESHAPE", [source, self.integers(shape)], shape)

    def transpose(self, source, *order):
        return self.floats("TRANSPOSE", [source, self.integers(order)], [source.shape[axis] for axis in order])

    def join(self, parts, axis):
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.floats("CONCATENATION", parts, shape, Axis=axis)

    def scores(self, channels_first):
        image = self.input((1, 3, HEIGHT, WIDTH) if channels_first else (1, HEIGHT, WIDTH, 3), "float32")
        image = self.transpose(image, 0, 2, 3, 1) if channels_first else image
        levels = []
        for stride in STRIDES:
            weights = np.broadcast_to(np.float32([[1, -1, 0], [0, -1, 1]])[:, None, None], (2, stride, stride, 3))
            operands = [image, self.constant(weights / stride**2), self.constant(np.zeros(2, np.float32))]
            shape = (1, HEIGHT // stride, WIDTH // stride, 2)
            cells = self.floats("CONV_2D", operands, shape, StrideW=stride, StrideH=stride, Padding=VALID)
            levels.append(self.reshape(cells, 1, shape[1] * shape[2], 2))
        return self.join(levels, 1)

    def boxes(self, corners, in_pixels):
        cells = [(x, y, s) for s in STRIDES for y in range(0, HEIGHT, s) for x in range(0, WIDTH, s)]
        rows = [
            (x - s, y - s, x + 2 * s, y + 2 * s) if corners else (x + s / 2, y + s / 2, 3 * s, 3 * s)
            for x, y, s in cells
        ]
        return self.constant(np.float32([rows]) / np.float32(1 if in_pixels else [WIDTH, HEIGHT] * 2))


def yolov8(channels_first=False, in_pixels=False, anchors_last=True):
    model = YoloBuilder()
    rows = model.join([model.boxes(False, in_pixels), model.scores(channels_first)], 2)
    return model.build([model.transpose(rows, 0, 2, 1) if anchors_last else rows])


def yolov5():
    """Of each cell's three anchors, only the second has any objectness."""
    model = YoloBuilder()
    boxes, scores = model.boxes(False, False), model.scores(False)
    objectness = [model.constant(np.full((1, boxes.shape[1], 1), value, np.float32)) for value in (0, 0.9, 0)]
    return model.build([model.join([model.join([boxes, each, scores], 2) for each in objectness], 1)])


def yolo26(channels_first=False, in_pixels=False, most=20):
    model = YoloBuilder()
    scores = model.scores(channels_first)
    cells, last_axis = scores.shape[1], model.integers([2])
    best = model.floats("REDUCE_MAX", [scores, last_axis], (1, cells))
    kind = model.op("ARG_MAX", [scores, last_axis], model.tensor((1, cells), "int32"), OutputType=2)
    columns = [model.reshape(each, 1, cells, 1) for each in (best, model.floats("CAST", [kind], (1, cells)))]
    ranked = [model.tensor((1, most), "float32"), model.tensor((1, most), "int32")]
    _, chosen = model.op("TOPK_V2", [best, model.integers(most)], ranked)
    rows = model.reshape(model.join([model.boxes(True, in_pixels), *columns], 2), cells, 6)
    return model.build([model.floats("GATHER", [rows, chosen], (1, most, 6), Axis=0)])


def ssd(order, copied=False):
    """TFLite's detection node with two anchors, which score the photo's mean red and its mean blue, of -1 to 1."""
    model = YoloBuilder()
    means = model.floats("MEAN", [model.input((1, HEIGHT, WIDTH, 3), "float32"), model.integers([1, 2])], (1, 3))
    picks = np.zeros((6, 3), np.float32)  # for each anchor: the background, red and blue
    picks[1, 0] = picks[5, 2] = 1
    scores = model.reshape(model.floats("FULLY_CONNECTED", [means, model.constant(picks), None], (1, 6)), 1, 2, 3)
    anchors = model.constant(np.float32([[0.5, 0.25, 0.5, 0.25], [0.25, 0.75, 0.25, 0.5]]))  # y, x, height, width
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2, "nms_score_threshold": 0.1}
    options |= dict.fromkeys(("nms_iou_threshold", "y_scale", "x_scale", "h_scale", "w_scale"), 1.0)
    outputs = [model.tensor(shape, "float32") for shape in ((1, 3, 4), (1, 3), (1, 3), (1,))]
    offsets = model.constant(np.zeros((1, 2, 4), np.float32))
    model.op("TFLite_Detection_PostProcess", [offsets, scores, anchors], outputs, **options)
    outputs = [model.reshape(each, *each.shape) for each in outputs] if copied else outputs
    return model.build([outputs[position] for position in order])
