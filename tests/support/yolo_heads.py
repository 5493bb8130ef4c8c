"""YOLOs whose heads have the nodes that exporters write: convolutions, sigmoids, and the arithmetic of their boxes.

They take `image_models.scene()`. As there, a cell scores its red and its blue, and its box is three cells a side.
"""

import numpy as np

from synthetic.models import VALID, TensorSpec
from tests.support.image_models import HEIGHT, STRIDES, WIDTH, YoloBuilder

# Weights for red, green and blue of 0 to 1, and a bias.
RED, BLUE, ANY_COLOUR = (12, -12, 0, -8), (0, -12, 12, -8), (16, -32, 16, -9)
CLASSES = [RED, BLUE]


def fixed(*values):
    return [(0, 0, 0, value) for value in values]


class HeadBuilder(YoloBuilder):
    def __init__(self, strides=STRIDES, takes_plain_bgr=False):
        super().__init__()
        self.image, self.strides = self.input((1, HEIGHT, WIDTH, 3), "float32"), strides
        self.takes_plain_bgr = takes_plain_bgr
        cells = [(x, y, s) for s in strides for y in range(HEIGHT // s) for x in range(WIDTH // s)]
        self.grid, self.cell_size = np.split(np.float32([cells]), [2], axis=2)

    def apply(self, name, source, *others):
        others = [
            each if isinstance(each, TensorSpec) else self.constant(np.asarray(each, np.float32)) for each in others
        ]
        return self.floats(name, [source, *others], source.shape)

    def branch(self, kernels, activation=None):
        """A convolution for each stride, joined as [1, cells, kernels]."""
        weights, bias = np.float32(kernels)[:, :3], np.float32(kernels)[:, 3]
        weights = weights[:, ::-1] / 255 if self.takes_plain_bgr else weights
        levels = []
        for stride in self.strides:
            spread = np.broadcast_to(weights[:, None, None], (len(bias), stride, stride, 3)) / stride**2
            operands = [self.image, self.constant(spread), self.constant(bias)]
            shape = (1, HEIGHT // stride, WIDTH // stride, len(bias))
            cells = self.floats("CONV_2D", operands, shape, StrideW=stride, StrideH=stride, Padding=VALID)
            cells = self.apply(activation, cells) if activation else cells
            levels.append(self.reshape(cells, 1, shape[1] * shape[2], len(bias)))
        return self.join(levels, 1)

    def columns(self, source, start, end):
        shape = (*source.shape[:2], end - start)
        return self.floats("SLICE", [source, self.integers([0, 0, start]), self.integers(shape)], shape)

    def place(self, offsets):
        """From offsets in cells to pixels."""
        return self.apply("MUL", self.apply("ADD", offsets, self.grid), self.cell_size)

    def finish(self, rows, anchors_last, step=None):
        rows = self.transpose(rows, 0, 2, 1) if anchors_last else rows
        return self.build([self.op("QUANTIZE", [rows], self.tensor(rows.shape, "int8", step, -128)) if step else rows])


def yolox(decoded, anchors_last=False, strides=STRIDES, classes=CLASSES, step=None):
    model = HeadBuilder(strides, takes_plain_bgr=True)
    boxes = model.branch(fixed(0.5, 0.5, np.log(3), np.log(3)))
    rows = model.join([boxes, model.branch([ANY_COLOUR], "LOGISTIC"), model.branch(classes, "LOGISTIC")], 2)
    if decoded:
        sizes = model.apply("MUL", model.apply("EXP", model.columns(rows, 2, 4)), model.cell_size)
        rows = model.join([model.place(model.columns(rows, 0, 2)), sizes, model.columns(rows, 4, rows.shape[2])], 2)
    return model.finish(rows, anchors_last, step)


def anchor_free(more=None, corners=False, placed=True, activation="LOGISTIC", y_first=False, ones=False, step=None):
    """YOLOv8's head. `more(model)` gives the columns that follow the scores. `ones` is YOLOv6's objectness."""
    model = HeadBuilder()
    model.grid = model.grid[..., ::-1] if y_first else model.grid
    first, second = (model.branch(fixed(value, value)) for value in ((-1, 2) if corners else (0.5, 3)))
    if placed:
        first, second = (
            model.place(first),
            model.place(second) if corners else model.apply("MUL", second, model.cell_size),
        )
    objectness = [model.constant(np.ones_like(model.cell_size))] if ones else []
    columns = [first, second, *objectness, model.branch(CLASSES, activation), *(more(model) if more else [])]
    return model.finish(model.join(columns, 2), anchors_last=not ones, step=step)


def keypoints(model, count=17, with_visibility=True):
    place = model.apply("DIV", model.place(model.branch(fixed(0.5, 0.5))), [WIDTH, HEIGHT])
    return [place, model.branch(fixed(1), "LOGISTIC")] * count if with_visibility else [place] * count


def angle(model):
    return [model.apply("MUL", model.apply("SUB", model.branch(fixed(0), "LOGISTIC"), 0.25), np.pi)]


def mask_coefficients(model):
    return [model.branch(fixed(*np.linspace(0, 0.2, 32)))]


def opaque(rows):
    """Gives these rows for any photo, from behind a node that tells nothing of how they are computed."""
    model = HeadBuilder()
    nothing = model.apply("MUL", model.floats("MEAN", [model.image, model.integers([1, 2, 3])], (1,)), 0)
    table = model.floats("ADD", [nothing, model.constant(np.float32([rows]))], (1, *rows.shape))
    return model.build([model.apply("ABS", table)])
