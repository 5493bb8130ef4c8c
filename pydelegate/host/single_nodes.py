"""Opens a few nodes of a model as a model of their own, since XNNPACK lets nothing time one node among others."""

import os
import struct
import tempfile
from collections.abc import Sequence
from typing import Any

from tflite.Model import Model

from pydelegate.host import runtime
from pydelegate.host.hooks import Hook
from pydelegate.host.model import Feed

_INPUTS, _OUTPUTS, _OPERATORS = 6, 8, 10  # the fields' places in a subgraph's FlatBuffer vtable
_ORDERS_NODES = b"model_control_dependencies"  # metadata with the nodes' numbers, which TFLite does not check


class SingleNodes:
    """Changes the main subgraph's lists in one copy of the file. TFLite maps that, so the weights are copied once."""

    def __init__(self, content: bytes) -> None:
        subgraph = Model.GetRootAs(content).Subgraphs(0)
        self._table = subgraph._tab
        self._operators = [subgraph.Operators(index)._tab.Pos for index in range(subgraph.OperatorsLength())]
        self._can_be_cut = _ORDERS_NODES not in content and all(map(self._table.Offset, (_INPUTS, _OUTPUTS)))
        self._file = tempfile.NamedTemporaryFile(suffix=".tflite")  # noqa: SIM115
        self._end = self._file.write(content) + self._file.write(bytes(-len(content) % 4))
        self._file.flush()

    def open(self, nodes: Sequence[int], feed: Feed, outputs: Sequence[int], threads: int) -> Any:
        """Return an allocated Interpreter for these nodes, which serves until the next call. Raises as TFLite does."""
        if not self._can_be_cut:
            raise ValueError("its nodes cannot be run alone")
        first = self._table.Vector(self._table.Offset(_OPERATORS))
        offsets = [self._operators[node] - (first + 4 * place) for place, node in enumerate(nodes)]
        self._write(first - 4, len(nodes), *offsets)
        position = self._end
        for slot, tensors in ((_INPUTS, list(feed)), (_OUTPUTS, outputs)):
            field = self._table.Pos + self._table.Offset(slot)
            self._write(field, position - field)
            position += self._write(position, len(tensors), *tensors)
        nothing = Hook(lambda context: None)  # `pydelegate run` would fill an empty list
        interpreter = runtime.Interpreter(self._file.name, experimental_delegates=[nothing], num_threads=threads)
        for index, values in feed.items():
            interpreter.resize_tensor_input(index, values.shape)
        interpreter.allocate_tensors()
        return interpreter

    def close(self) -> None:
        self._file.close()

    def _write(self, position: int, *words: int) -> int:
        return os.pwrite(self._file.fileno(), struct.pack(f"<{len(words)}I", *words), position)
