"""Works out which head a detector has, and refuses one that it cannot be sure of.

Shapes alone cannot tell: [1, 56, 8400] may hold 52 classes or a pose, and [1, 8400, 85] may be raw or decoded. So the
graph decides. Where it is silent, Ultralytics' record and the output's values do.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.vision.heads import (
    BOX_VALUES,
    LIKELY_SCORE,
    BoxFormat,
    GridHead,
    Head,
    PostProcessHead,
    RankedHead,
    UnknownHeadError,
    are_in_pixels,
)
from pydelegate.vision.metadata import Metadata, PostProcess
from pydelegate.vision.preprocessing import ImageShape
from pydelegate.vision.tracing import Derivation, Tracer

Levels = tuple[tuple[int, int], ...]  # the height and width of each grid, in cells

_SCORE, _CLASS = BOX_VALUES, BOX_VALUES + 1  # their columns in a ranked head
_RANKED_COLUMNS = _CLASS + 1
_MOST_RANKED = 300  # Ultralytics' default `max_det`
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))  # strides: the usual, P6, P2 and tiny models
_V5_ANCHORS = 3  # in each cell
_COCO_CLASSES = 80
_SCORE_DERIVATIONS = (Derivation.SIGMOID, Derivation.SIGMOID_PRODUCT)
_KNOWN = "it knows TFLite's detection post-processing, YOLOX, and YOLOv5 to YOLO26"


def recognise(
    tracer: Tracer, outputs: Sequence[int], image: ImageShape, metadata: Metadata, run: Callable[[], NDArray[Any]]
) -> Head:
    """Return the head that gives the tensors `outputs`, or raise UnknownHeadError with the cause.

    `run` returns the first output for a blank photo. It is only called where the graph cannot be followed.
    """
    shapes, record = [tracer.shape(output) for output in outputs], metadata.ultralytics
    if len(shapes) == 1 and sum(size != 1 for size in shapes[0][1:]) == 1 and record.get("task") != "detect":
        raise UnknownHeadError("for a classifier, use `pydelegate classify`")
    if record.get("task", "detect") != "detect":
        raise UnknownHeadError(f"it is Ultralytics' model for the task {record['task']!r}")
    if record.get("head") == "RTDETRDecoder":
        raise UnknownHeadError("it is an RT-DETR")
    if len(shapes) == 1 and len(shapes[0]) == 3 and all(shapes[0]):
        return _yolo_head(tracer, outputs[0], image, record, run)
    if sorted(map(len, shapes)) == [3, 4]:
        raise UnknownHeadError("those may be a segmenter's boxes and masks")
    return _post_process_head(tracer, outputs, metadata.post_process)


def has_a_row_for_each_anchor(shapes: Sequence[Sequence[int]], image: ImageShape) -> bool:
    """Tell whether any of these output shapes is a YOLO's, whatever its task."""
    tables = [shape[1:] for shape in shapes if len(shape) == 3 and min(shape[1:]) > BOX_VALUES]
    return any(_anchors_per_cell(size, image) for table in tables for size in table)


def _post_process_head(tracer: Tracer, outputs: Sequence[int], node: PostProcess | None) -> PostProcessHead:
    firsts = np.concatenate([tracer.trace(output, np.zeros(1, int)) for output in outputs])
    sources = np.where(firsts["derivation"] == Derivation.ARITHMETIC, -1, firsts["source"]).tolist()
    if node and set(node.outputs) <= set(sources):
        order = tuple(map(sources.index, node.outputs))
        return PostProcessHead(order=order, classes=node.classes, score_step=firsts["step"][order[2]], certain=True)
    if node and set(node.outputs) <= set(firsts["source"]):
        raise UnknownHeadError("it changes the results of TFLite's detection post-processing")
    # Other nodes stand in for it. TensorFlow 1 and 2 each have their order.
    for order in ((0, 1, 2, 3), (1, 3, 0, 2)):
        if len(outputs) == len(order):
            boxes, classes, scores, count = (tracer.shape(outputs[position]) for position in order)
            if len(scores) == 2 and (boxes, classes, count) == ((*scores, BOX_VALUES), scores, scores[:1]):
                step, count_of_classes = firsts["step"][order[2]], node.classes if node else None
                return PostProcessHead(order=order, classes=count_of_classes, score_step=step, certain=False)
    raise UnknownHeadError(_KNOWN)


def _yolo_head(
    tracer: Tracer, output: int, image: ImageShape, record: Mapping[str, Any], run: Callable[[], NDArray[Any]]
) -> Head:
    names = record.get("names")
    named = len(names) if isinstance(names, dict | list) and names else None
    tables = [_BoxRows(tracer, output, transposed, image, run) for transposed in (True, False)]
    for table in reversed(tables):
        if table.columns == _RANKED_COLUMNS and _is_ranked(table, record):
            return _ranked_head(table, named, certain=bool(record))
    # The rows are the axis that the record or the input's size explains, or else the longer one.
    table = max(tables, key=lambda each: (each.fits(named), each.anchors_per_cell > 0, each.rows >= each.columns))
    if table.columns <= BOX_VALUES:
        raise UnknownHeadError(_KNOWN)
    return _grid_head(table, named)


@dataclass(frozen=True)
class _BoxRows:
    """A model's one output, seen as a row for each box."""

    tracer: Tracer
    tensor: int
    transposed: bool  # the rows are its last axis
    image: ImageShape
    run: Callable[[], NDArray[Any]]

    @property
    def rows(self) -> int:
        return self.tracer.shape(self.tensor)[2 if self.transposed else 1]

    @property
    def columns(self) -> int:
        return self.tracer.shape(self.tensor)[1 if self.transposed else 2]

    @property
    def anchors_per_cell(self) -> int:
        return _anchors_per_cell(self.rows, self.image)

    def fits(self, classes: int | None) -> bool:
        """Tell whether a row has room for just a box and this many classes, with or without an objectness."""
        return classes is not None and self.columns - BOX_VALUES - classes in (0, 1)

    @cached_property
    def first_row(self) -> NDArray[Any]:
        return self._trace(1, self.columns).ravel()

    @cached_property
    def boxes(self) -> NDArray[Any]:
        """The traces of every row's box."""
        return self._trace(self.rows, BOX_VALUES)

    @cached_property
    def values(self) -> NDArray[Any]:
        """The table for a blank photo."""
        return self.run().T if self.transposed else self.run()

    def comes_from_a_convolution(self, column: int) -> bool:
        return self.tracer.operation(self.first_row["source"][column]) == "CONV_2D"

    def _trace(self, rows: int, columns: int) -> NDArray[Any]:
        row, column = np.indices((rows, columns))
        positions = column * self.rows + row if self.transposed else row * self.columns + column
        return self.tracer.trace(self.tensor, positions)


def _usual_levels(cells: int, image: ImageShape) -> Levels:
    """Return the usual pyramid of grids that has this many cells in all, or () if there is none."""
    for strides in _PYRAMIDS:
        levels = tuple((math.ceil(image.height / stride), math.ceil(image.width / stride)) for stride in strides)
        if sum(map(math.prod, levels)) == cells:
            return levels
    return ()


def _anchors_per_cell(rows: int, image: ImageShape) -> int:
    """Return 1 or 3 if one of the usual pyramids gives this many rows with as many anchors in a cell, or else 0."""
    return next((n for n in (1, _V5_ANCHORS) if rows % n == 0 and _usual_levels(rows // n, image)), 0)


def _is_ranked(table: _BoxRows, record: Mapping[str, Any]) -> bool:
    """Tell six columns that end in a class's number from six that end in a class's score."""
    derivation, arguments = table.first_row["derivation"][_CLASS], record.get("args")
    if derivation == Derivation.INDEX:
        return True
    if derivation in _SCORE_DERIVATIONS or table.comes_from_a_convolution(_CLASS):
        return False
    if record.get("end2end") or (isinstance(arguments, dict) and arguments.get("nms")):
        return True
    if table.transposed or "end2end" in record:  # older exporters do not say
        return False
    return table.anchors_per_cell == 0 or (table.anchors_per_cell == 1 and table.rows <= _MOST_RANKED)


def _ranked_head(table: _BoxRows, classes: int | None, certain: bool) -> RankedHead:
    derivations = table.first_row["derivation"]
    if (derivations[:_CLASS] == Derivation.INDEX).any():
        raise UnknownHeadError("its columns are not a box, a score and a class, in that order")
    if (derivations[:BOX_VALUES] == Derivation.SIGMOID).all():
        raise UnknownHeadError("its boxes come straight from a sigmoid, as a DETR's do")
    step = table.first_row["step"][_SCORE]
    return RankedHead(boxes_last=table.transposed, classes=classes, score_step=step, certain=certain)


def _grid_head(table: _BoxRows, named: int | None) -> GridHead:
    scores = table.first_row[BOX_VALUES:]
    certain = _scores_are_sigmoids(table)
    if not (certain or table.anchors_per_cell or table.fits(named)):
        raise UnknownHeadError(_KNOWN)
    if named and not table.fits(named):
        raise UnknownHeadError(f"its record names {named} classes, but {len(scores)} values follow each box")
    objectness = len(scores) > named if named else _has_objectness(table)
    # YOLOv6 has the same columns, but its objectness is a constant 1.
    is_yolox = objectness and not named and _has_one_row_a_cell(table) and not _is_always_one(scores[0])
    box_format = _box_format(table, is_yolox, has_record=bool(named))
    return GridHead(
        classes=len(scores) - objectness,
        score_step=scores["step"].max(),
        certain=certain,
        anchors_last=table.transposed,
        objectness=objectness,
        box_format=box_format,
        is_yolox=is_yolox,
        levels=_levels(table) if box_format is BoxFormat.CELL_OFFSETS else (),
    )


def _is_always_one(trace: NDArray[Any]) -> bool:
    return bool(trace["derivation"] == Derivation.CONSTANT and math.isclose(trace["at_zero"], 1, rel_tol=0.05))


def _scores_are_sigmoids(table: _BoxRows) -> bool:
    """Tell whether sigmoids give all that follows a box. A row that mixes them with other results is refused."""
    derivations = table.first_row["derivation"]
    computed = BOX_VALUES + np.flatnonzero(derivations[BOX_VALUES:] != Derivation.CONSTANT)
    if not np.isin(derivations[computed], _SCORE_DERIVATIONS).any():
        return False
    others = computed[derivations[computed] != derivations[computed[0]]]
    if not others.size:
        return bool((derivations[_SCORE + 1 :] != Derivation.CONSTANT).all())  # only an objectness is ever constant
    if np.isin(derivations[others], _SCORE_DERIVATIONS).all():
        raise UnknownHeadError("what follows each box is not a plain score for each class")
    if others[0] == table.columns - 1:
        raise UnknownHeadError("the last value of each box is no score, and may be the angle of a rotated box")
    raise UnknownHeadError(
        f"the last {table.columns - others[0]} values of each box are not all scores, "
        "and may be a pose's keypoints or a mask's coefficients"
    )


def _levels(table: _BoxRows) -> Levels:
    """Return the grids of a head with one row a cell, in the rows' order. Any other head gets ()."""
    layers = dict.fromkeys(table.boxes["source"][:, 0].tolist())
    if all(table.tracer.operation(layer) == "CONV_2D" for layer in layers):
        levels = tuple((shape[1], shape[2]) for shape in map(table.tracer.shape, layers))
        if sum(map(math.prod, levels)) < table.rows:
            return ()
        if sum(map(math.prod, levels)) == table.rows and min(map(min, levels)) > 1:
            return levels
    return _usual_levels(table.rows, table.image)


def _has_one_row_a_cell(table: _BoxRows) -> bool:
    return bool(_levels(table))


def _has_objectness(table: _BoxRows) -> bool:
    """Tell whether the first value after a box is an objectness, or the first class's score."""
    traces = table.first_row
    if table.columns == BOX_VALUES + 1 or traces["derivation"][_SCORE] == Derivation.SIGMOID_PRODUCT:
        return False
    box, width, first = traces[0], traces[2], traces[_SCORE]
    if table.anchors_per_cell == _V5_ANCHORS or _is_always_one(first) or width["exponential"]:
        return True
    other_sources = set(traces["source"][_SCORE + 1 :])
    if len(other_sources) == 1 and first["source"] not in other_sources:  # as in YOLOX, it has a layer of its own
        return not table.transposed or bool(box["derivation"] == Derivation.COPY)
    if table.comes_from_a_convolution(_SCORE):
        if first["source"] != box["source"]:
            return False
        # One layer gives the whole row, as in YOLOv5 with any anchors, or in a YOLOX whose layers were merged.
        return not _has_one_row_a_cell(table) or (box["derivation"] == Derivation.COPY and not table.transposed)
    if table.transposed or (first["derivation"] == Derivation.SIGMOID and box["source"] != first["source"]):
        return False  # YOLOv8's order, or its separate branches
    # An objectness is never high alone: some class is high with it.
    high = table.values[:, _SCORE:] >= LIKELY_SCORE
    if high[:, 0].any():
        return bool(high[high[:, 0], 1:].any(axis=1).all())
    if table.fits(_COCO_CLASSES):
        return table.columns - BOX_VALUES > _COCO_CLASSES
    raise UnknownHeadError("its graph does not show whether each box is followed by an objectness or a class's score")


def _box_format(table: _BoxRows, is_yolox: bool, has_record: bool) -> BoxFormat:
    """Work out what the first four values of a row mean, from where the graph puts a box when its layers give 0."""
    boxes, derivations = table.boxes["at_zero"], table.first_row["derivation"][:BOX_VALUES]
    are_constant = bool((derivations == Derivation.CONSTANT).all())
    adds_anchors = _vary_in_place(boxes) and not are_constant
    if not (adds_anchors or are_constant):
        if table.comes_from_a_convolution(0) and not has_record:
            if is_yolox and (derivations == Derivation.COPY).all():
                return BoxFormat.CELL_OFFSETS
            raise UnknownHeadError("its boxes are not placed on their anchors; export it with its decoding")
        if (derivations == Derivation.SIGMOID).all() and not has_record:
            raise UnknownHeadError("its first four values come straight from a sigmoid, as a DETR's boxes do")
        boxes = table.values[:, :BOX_VALUES]
    is_corners = _vary_in_place(boxes) and np.mean(boxes[:, 2:] >= boxes[:, :2]) > 0.99
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 if is_corners else boxes[:, :2]
    if is_yolox and not adds_anchors and not are_in_pixels(centres):
        if ((boxes[:, 2:] > 0) & (boxes[:, 2:] <= 1)).all():
            raise UnknownHeadError("its graph does not show whether its boxes are in fractions or in cells")
        return BoxFormat.CELL_OFFSETS
    if not (has_record or are_constant):
        _check_grid(centres, table.image)
    return BoxFormat.CORNERS if is_corners else BoxFormat.CENTRE_AND_SIZE


def _vary_in_place(boxes: NDArray[Any]) -> bool:
    """Tell whether the boxes lie at many places, in both directions."""
    low, high = np.quantile(boxes[:, :2], (0.1, 0.9), axis=0)
    return bool((low < high).all())


def _check_grid(centres: NDArray[Any], image: ImageShape) -> None:
    """Refuse boxes that do not cover the input row by row, x first, in its pixels or in fractions of it."""
    across, down = np.abs(np.diff(centres, axis=0)).sum(axis=0)
    if across < down:
        raise UnknownHeadError("its boxes have y before x")
    size = np.array([image.width, image.height])
    middle = centres.mean(axis=0) / (size if are_in_pixels(centres) else 1)
    # YOLOX's anchors are at the cells' corners, which is up to 16 pixels from their centres.
    if not (np.abs(middle - 0.5) <= 0.05 + 16 / size).all():
        raise UnknownHeadError("its boxes are neither in the input's pixels nor in fractions of its size")
