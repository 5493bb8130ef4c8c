"""Finds the register streams in a .rknn file from Rockchip's compiler. The file is never trusted."""

import enum
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.npu.alignment import round_up
from pydelegate.npu.chip import RK3576, RK3588, Chip
from pydelegate.npu.commands import TASK_ALIGNMENT, TRAILER_WORDS, WORD_BYTES, Command
from pydelegate.npu.registers import PC

MAGIC = b"RKNN"
# By chip: the name of each list of tasks, and which of a node's counts is its share of that list.
_LISTS = {
    RK3588: {"one core": 0, "core 0 of 2": 1, "core 1 of 2": 2, "core 0 of 3": 3, "core 1 of 3": 4, "core 2 of 3": 5},
    RK3576: {"core 0 alone": 0, "core 1 alone": 0, "core 0 of 2": 1, "core 1 of 2": 2},
}

_HEADER = struct.Struct("<8sQQ40x")
_TASK = struct.Struct("<4xI16xI4xQ")  # node, commands less the trailer, byte offset
_FIRST_ADDRESS = 0x1000_0000  # any would do: the file holds only offsets
_ADDRESS_MASK = 0xFFFF_FFFF
_LONGEST_NAME = 1024
_MARKERS = ("InputOperator", "OutputOperator")  # nodes that stand for the graph's ends
# Lists share commands, but a small file must not unfold into an endless listing.
_MAX_USES_OF_A_COMMAND = 64


# FlatBuffer field numbers. The format has no published schema, so the names are ours.
class _RootField(enum.IntEnum):
    GRAPHS = 2
    COMPILER = 7
    PLATFORM = 8
    BLOBS = 20


class _GraphField(enum.IntEnum):
    TENSORS = 0
    NODES = 1
    RELOCATIONS = 7


class _TensorField(enum.IntEnum):
    KIND = 2
    NAME = 5
    SIZE = 12
    OFFSET = 13
    BLOB = 18


class _NodeField(enum.IntEnum):
    OPERATOR = 1
    TASK_COUNTS = 10
    TABLE_UPLOADS = 11


class _RelocationField(enum.IntEnum):
    TENSOR_NAME = 0
    ENTRIES = 1


class _TensorKind(enum.IntEnum):
    INPUT = 1
    OUTPUT = 2
    INTERNAL = 3
    COMMANDS = 9
    TASKS = 10


_ACTIVATIONS = (_TensorKind.INPUT, _TensorKind.OUTPUT, _TensorKind.INTERNAL)


@dataclass(frozen=True)
class RknnTask:
    operator: str
    offset: int  # bytes into the command blob
    words: tuple[int, ...]  # relocated to addresses of our choosing


@dataclass(frozen=True)
class RknnModel:
    chip: Chip
    compiler: str
    operators: tuple[str, ...]
    command_blob_bytes: int
    lists: tuple[tuple[RknnTask, ...], ...]  # the first is for one core

    @property
    def list_names(self) -> tuple[str, ...]:
        return tuple(_LISTS[self.chip])


class _FlatTable:
    """A FlatBuffer table, read by field number. An absent field is zero or empty."""

    def __init__(self, data: bytes, position: int) -> None:
        self.table = Table(data, position)

    def _offset(self, field: int) -> int:
        offset: int = self.table.Offset(4 + 2 * field)
        return offset

    def number(self, field: int, flags: type = number_types.Uint32Flags) -> int:
        offset = self._offset(field)
        return int(self.table.Get(flags, self.table.Pos + offset)) if offset else 0

    def array(self, field: int, dtype: str) -> NDArray[Any]:
        offset = self._offset(field)
        if not offset:
            return np.empty(0, dtype)
        return np.frombuffer(self.table.Bytes, dtype, self.table.VectorLen(offset), self.table.Vector(offset))

    def text(self, field: int) -> str:
        return self.array(field, "u1")[:_LONGEST_NAME].tobytes().decode(errors="replace")

    def tables(self, field: int) -> list["_FlatTable"]:
        distances = self.array(field, "<u4").tolist()
        start = self.table.Vector(self._offset(field)) if distances else 0
        return [_FlatTable(self.table.Bytes, start + 4 * index + distance) for index, distance in enumerate(distances)]


def read_rknn(content: bytes) -> RknnModel:
    """Read the task lists of a .rknn file. Whatever is wrong with the file raises InputError."""
    if len(content) < _HEADER.size or not content.startswith(MAGIC):
        raise InputError("this is not a .rknn file")
    length = _HEADER.unpack_from(content)[2]
    data = content[_HEADER.size : _HEADER.size + length]
    if len(data) < length:
        raise InputError(f"the .rknn file is cut short: its model takes {length} bytes and {len(data)} are there")
    if data[4:8] != MAGIC:
        raise InputError("the .rknn file holds no model: it is encrypted, damaged or for an older chip")
    try:
        return _read_model(_FlatTable(data, int.from_bytes(data[:4], "little")))
    except InputError:
        raise
    except (struct.error, IndexError, TypeError, ValueError) as error:  # how flatbuffers and NumPy meet a bad offset
        raise InputError("the .rknn file is damaged: an offset or index points outside it") from error


def _read_model(root: _FlatTable) -> RknnModel:
    platform = root.text(_RootField.PLATFORM)
    if (chip := next((chip for chip in _LISTS if chip.name in platform.lower()), None)) is None:
        known = "only the RK3588's and the RK3576's registers are known"
        raise InputError(f"the .rknn file is for {platform[:40]!r}, and {known}")
    graph = root.tables(_RootField.GRAPHS)[0]
    tensors, blobs = graph.tables(_GraphField.TENSORS), root.tables(_RootField.BLOBS)
    commands, records = (_blob(tensors, blobs, kind) for kind in (_TensorKind.COMMANDS, _TensorKind.TASKS))
    if len(commands) % WORD_BYTES or len(records) % _TASK.size:
        raise InputError("the .rknn file is damaged: its commands or task records end in the middle of one")
    words = _relocate(np.frombuffer(commands, "<u8").tolist(), graph, tensors)

    nodes = graph.tables(_GraphField.NODES)
    sizes = [sum(_task_count(node, place) for node in nodes) for place in _LISTS[chip].values()]
    entries = list(_TASK.iter_unpack(records))
    if sum(sizes) != len(entries):
        raise InputError(f"the .rknn file is damaged: its nodes claim {sum(sizes)} tasks and it holds {len(entries)}")
    if sum(amount for _, amount, _ in entries) > _MAX_USES_OF_A_COMMAND * len(words):
        raise InputError("the .rknn file is damaged: its tasks claim far more commands than it holds")
    operators = [node.text(_NodeField.OPERATOR) for node in nodes]
    tasks: list[RknnTask] = []
    for node, amount, offset in entries:
        stream = words[offset // WORD_BYTES : offset // WORD_BYTES + amount + TRAILER_WORDS]
        if offset % WORD_BYTES or len(stream) != amount + TRAILER_WORDS:
            raise InputError(f"the .rknn file is damaged: task {len(tasks)} lies outside the commands")
        tasks.append(RknnTask(operators[node], offset, tuple(stream)))
    return RknnModel(
        chip=chip,
        compiler=root.text(_RootField.COMPILER).partition("(")[0],  # the version, without its build
        operators=tuple(operator for operator in operators if operator not in _MARKERS),
        command_blob_bytes=len(commands),
        lists=tuple(tuple(tasks[sum(sizes[:index]) : sum(sizes[: index + 1])]) for index in range(len(sizes))),
    )


def _kind(tensor: _FlatTable) -> int:
    return tensor.number(_TensorField.KIND, number_types.Uint8Flags)


def _blob(tensors: list[_FlatTable], blobs: list[_FlatTable], kind: _TensorKind) -> bytes:
    for tensor in tensors:
        if _kind(tensor) == kind:
            return blobs[tensor.number(_TensorField.BLOB)].array(0, "u1").tobytes()
    raise InputError(f"the .rknn file holds no NPU {kind.name.lower()}")


def _task_count(node: _FlatTable, place: int) -> int:
    """Read one of the node's counts of tasks. The first, which is for one core, leaves out the uploads of tables."""
    uploads = 0 if place else int(node.array(_NodeField.TABLE_UPLOADS, "<u4")[:1].sum())
    return int(node.array(_NodeField.TASK_COUNTS, "<u4")[place : place + 1].sum()) + uploads


def _relocate(words: list[int], graph: _FlatTable, tensors: list[_FlatTable]) -> list[int]:
    """Lay the commands, the constants and the activations out in turn, and write their addresses in."""
    addresses, free = {}, _FIRST_ADDRESS + len(words) * WORD_BYTES
    for tensor in tensors:
        if _kind(tensor) not in _ACTIVATIONS:
            free = addresses[tensor.text(_TensorField.NAME)] = round_up(free, TASK_ALIGNMENT)
            free += tensor.number(_TensorField.SIZE)
    for tensor in tensors:
        if _kind(tensor) in _ACTIVATIONS:
            addresses[tensor.text(_TensorField.NAME)] = round_up(free, TASK_ALIGNMENT) + tensor.number(
                _TensorField.OFFSET
            )

    def set_value(index: int, value: int) -> None:
        words[index] = Command.decode(words[index])._replace(value=value & _ADDRESS_MASK).encode()

    for index, command in enumerate(map(Command.decode, words)):
        if (command.target, command.address) == (PC.target, PC.BASE_ADDRESS.address):
            set_value(index, command.value + _FIRST_ADDRESS)
    remaining = len(words)
    for relocation in graph.tables(_GraphField.RELOCATIONS):
        name, entries = (
            relocation.text(_RelocationField.TENSOR_NAME),
            relocation.array(_RelocationField.ENTRIES, "<u4,<u4"),
        )
        remaining -= len(entries)
        if name not in addresses or remaining < 0:
            raise InputError(f"the .rknn file is damaged: the addresses of tensor {name[:40]!r} cannot be filled in")
        for offset, index in entries.tolist():
            set_value(index, addresses[name] + offset)
    return words
