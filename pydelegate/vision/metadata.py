"""Reads what a model's file says about its use: TFLite's metadata, and the record that Ultralytics appends."""

import ast
import json
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flatbuffers import flexbuffers, number_types
from flatbuffers.table import Table
from tflite.Model import Model

from pydelegate.errors import InputError
from pydelegate.host.model import read_model

MAX_PACKED_BYTES = 16 << 20  # ImageNet-21k's names take 0.5 MB

# Places in the vtables of TFLite's metadata schema, for which the `tflite` package has no readers.
_SUBGRAPHS, _INPUT_TENSORS, _PROCESS_UNITS, _OPTIONS_TYPE, _OPTIONS, _MEAN, _STD = 10, 8, 12, 4, 6, 4, 6
_NORMALIZATION_OPTIONS = 1
_POST_PROCESS = b"TFLite_Detection_PostProcess"
_DAMAGED = (struct.error, IndexError, KeyError, TypeError, ValueError)

Numbers = tuple[float, ...]  # one for all channels, or one for each


@dataclass(frozen=True)
class PostProcess:
    """TFLite's detection node."""

    outputs: tuple[int, ...]  # the tensors of its boxes, classes, scores and count
    classes: int


@dataclass(frozen=True)
class Metadata:
    normalization: tuple[Numbers, Numbers] | None  # the first input's mean and std
    texts: Mapping[str, bytes]  # the packed files that may hold class names
    ultralytics: Mapping[str, Any]  # empty for another exporter's model
    post_process: PostProcess | None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Metadata":
        """Read a model's metadata. A damaged part counts as absent, since the model runs without it."""
        content, texts = read_model(path), _packed_texts(path)
        records = (parse_literal(text.decode(errors="replace")) for text in texts.values())
        record = next((each for each in records if isinstance(each, dict) and {"names", "stride"} <= each.keys()), {})
        return cls(_normalization(content), texts, record, _post_process(Model.GetRootAs(content)))


def parse_literal(text: str) -> Any:
    """Parse a list or dictionary, in JSON or as Python prints it. Returns None for any other text."""
    if text.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
                return parse(text.strip())
    return None


def parse_yaml(text: str) -> Any:
    """Parse YAML with every value as text, since a class may be called `no` or `007`."""
    import yaml  # which takes longer to import than most label files take to read

    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"is not valid JSON or YAML: {' '.join(str(error).split())}") from None


def _packed_texts(path: str | os.PathLike[str]) -> dict[str, bytes]:
    texts = {}
    unreadable = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError
    with suppress(*unreadable), zipfile.ZipFile(path) as archive:
        for packed in archive.infolist():
            if packed.filename.lower().endswith((".txt", ".json")) and packed.file_size <= MAX_PACKED_BYTES:
                texts[packed.filename] = archive.read(packed)
    return texts


def _post_process(model: Model) -> PostProcess | None:
    graph = model.Subgraphs(0)
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        if model.OperatorCodes(operator.OpcodeIndex()).CustomCode() == _POST_PROCESS:
            with suppress(*_DAMAGED, AttributeError):
                options = flexbuffers.Loads(operator.CustomOptionsAsNumpy().tobytes())
                return PostProcess(tuple(operator.OutputsAsNumpy().tolist()), int(options["num_classes"]))
    return None


def _normalization(content: bytes) -> tuple[Numbers, Numbers] | None:
    model = Model.GetRootAs(content)
    entries = {entry.Name(): entry.Buffer() for entry in map(model.Metadata, range(model.MetadataLength()))}
    with suppress(*_DAMAGED):
        stored = model.Buffers(entries[b"TFLITE_METADATA"])
        data = stored.DataAsNumpy().tobytes() if stored.DataLength() else content[stored.Offset() :][: stored.Size()]
        root = Table(data, int.from_bytes(data[:4], "little"))
        for unit in _tables(_tables(_tables(root, _SUBGRAPHS)[0], _INPUT_TENSORS)[0], _PROCESS_UNITS):
            if unit.GetSlot(_OPTIONS_TYPE, 0, number_types.Uint8Flags) == _NORMALIZATION_OPTIONS:
                options = Table(data, unit.Indirect(unit.Pos + unit.Offset(_OPTIONS)))
                mean, std = _floats(options, _MEAN), _floats(options, _STD)
                if mean and std and all(map(math.isfinite, mean + std)) and all(std):
                    return mean, std
    return None


def _tables(table: Table, slot: int) -> list[Table]:
    if not (offset := table.Offset(slot)):
        return []
    start = table.Vector(offset)
    return [Table(table.Bytes, table.Indirect(start + 4 * item)) for item in range(table.VectorLen(offset))]


def _floats(table: Table, slot: int) -> Numbers:
    offset = table.Offset(slot)
    return tuple(table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist()) if offset else ()
