"""Follows single values of a model's output back through its graph, to learn how each one is computed.

A detector's head ends in a few nodes that move values about and do simple arithmetic on them. A trace passes through
those. It stops at any other node, such as a convolution, whose output is then the value's *source*.
"""

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite
from flatbuffers import number_types
from numpy.typing import NDArray


class Derivation(enum.IntEnum):
    """What becomes of a value on the way from its source."""

    CONSTANT = 0  # it has no source
    COPY = 1  # nothing but moves, conversions and clamps
    SIGMOID = 2  # a sigmoid comes last
    SIGMOID_PRODUCT = 3
    INDEX = 4  # it has been an integer, as a class's number has
    ARITHMETIC = 5


TRACE = np.dtype(
    [
        ("derivation", np.uint8),
        ("source", np.int32),  # a tensor's index, or -1 for a constant
        ("at_zero", np.float64),  # the value when every source is 0; for a box, that leaves its anchor
        ("exponential", np.bool_),  # it has passed through EXP
        ("step", np.float32),  # the largest quantisation scale since it was last computed, or 0
    ]
)

_MOST_NODES = 250  # in one trace. A head takes under 100, but a graph's paths can double at every node.
_PADDING = -1
_BUILTIN_CODE = 10  # the field's place in its FlatBuffer vtable
_COPIES = ("CAST", "DEQUANTIZE", "EXPAND_DIMS", "QUANTIZE", "RESHAPE", "SQUEEZE")
_CLAMPS: dict[str, Callable[..., NDArray[Any]]] = {
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU_0_TO_1": lambda x: np.clip(x, 0, 1),
}
_ARITHMETIC: dict[str, Callable[..., NDArray[Any]]] = {
    "ADD": np.add,
    "DIV": np.divide,
    "EXP": np.exp,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "MUL": np.multiply,
    "NEG": np.negative,
    "POW": np.power,
    "SQUARE": np.square,
    "SUB": np.subtract,
    **_CLAMPS,
}


class Tracer:
    """Traces values in a model's main subgraph. The model's `interpreter` supplies the constants."""

    def __init__(self, content: bytes, interpreter: Any) -> None:
        self._model = tflite.Model.GetRootAs(content)
        self._graph, self._interpreter = self._model.Subgraphs(0), interpreter
        nodes = map(self._graph.Operators, range(self._graph.OperatorsLength()))
        self._producers = {node.Outputs(n): node for node in nodes for n in range(node.OutputsLength())}
        self._nodes_left = 0

    def shape(self, tensor: int) -> tuple[int, ...]:
        stored = self._graph.Tensors(tensor)
        return tuple(map(stored.Shape, range(stored.ShapeLength())))

    def operation(self, tensor: int) -> str:
        """Return the name of the operation that gives this tensor, or "" for an input or a constant."""
        if tensor not in self._producers:
            return ""
        entry = self._model.OperatorCodes(self._producers[tensor].OpcodeIndex())
        # TFLite takes the larger of two fields. The `tflite` package misreads a file that fills only the newer one.
        code = max(entry.DeprecatedBuiltinCode(), entry._tab.GetSlot(_BUILTIN_CODE, 0, number_types.Int32Flags))
        return str(tflite.BUILTIN_OPCODE2NAME.get(code, "CUSTOM"))

    def trace(self, tensor: int, positions: NDArray[Any]) -> NDArray[Any]:
        """Return a `TRACE` for each of these positions in the flattened tensor."""
        self._nodes_left = _MOST_NODES
        with np.errstate(all="ignore"):
            return self._trace(tensor, positions.ravel()).reshape(positions.shape)

    def _trace(self, tensor: int, positions: NDArray[Any]) -> NDArray[Any]:
        stored = self._graph.Tensors(tensor)
        quantization = stored.Quantization()
        is_quantised = quantization and quantization.ScaleLength() and quantization.ZeroPointLength()
        scale, zero_point = (quantization.Scale(0), quantization.ZeroPoint(0)) if is_quantised else (0, 0)
        try:
            if tensor in self._producers or tensor in self._graph.InputsAsNumpy():
                traces = self._through_producer(tensor, positions)
            else:
                values = self._interpreter.get_tensor(tensor).flat[positions].astype(np.float64)
                traces = _constants((values - zero_point) * (scale or 1))
        except (LookupError, ValueError):  # an operation that is not followed, or shapes that only a run would give
            traces = np.zeros(len(positions), TRACE)
            traces["derivation"], traces["source"] = Derivation.COPY, tensor
        if stored.Type() in (tflite.TensorType.INT32, tflite.TensorType.INT64):
            traces["derivation"][traces["derivation"] != Derivation.CONSTANT] = Derivation.INDEX
        traces["step"] = np.maximum(traces["step"], scale)
        return traces

    def _through_producer(self, tensor: int, positions: NDArray[Any]) -> NDArray[Any]:
        self._nodes_left -= 1
        if self._nodes_left < 0:
            raise LookupError("the trace is too long")
        name, inputs = self.operation(tensor), self._producers[tensor].InputsAsNumpy().tolist()
        if name in _COPIES:
            return self._trace(inputs[0], positions)
        if name in _ARITHMETIC:
            spread = (np.broadcast_to(_numbered(self.shape(each)), self.shape(tensor)) for each in inputs)
            operands = [self._trace(each, at.flat[positions]) for each, at in zip(inputs, spread, strict=True)]
            return _computed(name, operands)

        # The node only moves values. Moving numbers in their place shows where each value comes from.
        starts = np.cumsum([0, *(math.prod(self.shape(each)) for each in inputs)]).tolist()
        moved = self._move(tensor, lambda n: _numbered(self.shape(inputs[n]), starts[n]), inputs)
        if moved.size != math.prod(self.shape(tensor)):
            raise ValueError("the stored shape is not the result's")
        origins, traces = moved.flat[positions], _constants(np.zeros(len(positions)))
        for each, start, end in zip(inputs, starts, starts[1:], strict=False):
            if (taken := (start <= origins) & (origins < end)).any():
                traces[taken] = self._trace(each, origins[taken] - start)
        return traces

    def _move(self, tensor: int, numbers: Callable[[int], NDArray[Any]], inputs: list[int]) -> Any:
        """Apply the node that gives `tensor` to `numbers(n)`, which stands in for its input n."""
        node, shape = self._producers[tensor], self.shape(tensor)
        which = node.OutputsAsNumpy().tolist().index(tensor)

        def integers(n: int) -> NDArray[Any]:
            traces = self._trace(inputs[n], _numbered(self.shape(inputs[n])).ravel())
            return traces["at_zero"].astype(np.int64).reshape(self.shape(inputs[n]))

        match self.operation(tensor):
            case "TRANSPOSE":
                return numbers(0).transpose(integers(1))
            case "CONCATENATION":
                axis = _options(node, tflite.ConcatenationOptions).Axis()
                return np.concatenate([numbers(n) for n in range(len(inputs))], axis)
            case "PACK":
                return np.stack([numbers(n) for n in range(len(inputs))], _options(node, tflite.PackOptions).Axis())
            case "UNPACK":
                return numbers(0).take(which, _options(node, tflite.UnpackOptions).Axis())
            case "SLICE":
                return numbers(0)[_window(integers(1), shape)]
            case "STRIDED_SLICE":
                options = _options(node, tflite.StridedSliceOptions)
                return numbers(0)[_strided_window(integers(1), integers(2), integers(3), options)]
            case "SPLIT":
                return np.split(numbers(1), node.OutputsLength(), integers(0).item())[which]
            case "SPLIT_V":
                axis = integers(2).item()
                sizes = [self.shape(output)[axis] for output in node.OutputsAsNumpy().tolist()]
                return np.split(numbers(0), np.cumsum(sizes), axis)[which]
            case "GATHER":
                return numbers(0).take(integers(1), _options(node, tflite.GatherOptions).Axis())
            case "GATHER_ND":
                return numbers(0)[tuple(np.moveaxis(integers(1), -1, 0))]
            case "BROADCAST_TO":
                return np.broadcast_to(numbers(0), shape)
            case "TILE":
                return np.tile(numbers(0), integers(1))
            # Converters write an assignment to a slice, such as YOLOX's `out[..., :2] = centres`, with the following.
            case "PAD" | "PADV2":
                return np.pad(numbers(0), integers(1), constant_values=numbers(2).item() if inputs[2:] else _PADDING)
            case "SELECT" | "SELECT_V2":
                return np.where(integers(0), numbers(1), numbers(2))
            case "SCATTER_ND":
                result = np.full(shape, _PADDING, np.int32)
                result[tuple(np.moveaxis(integers(0), -1, 0))] = numbers(1)
                return result
            case "DYNAMIC_UPDATE_SLICE":
                result = numbers(0)
                result[_window(integers(2), self.shape(inputs[1]))] = numbers(1)
                return result
        raise LookupError("the operation is not followed")


def _numbered(shape: tuple[int, ...], start: int = 0) -> NDArray[Any]:
    return np.arange(start, start + math.prod(shape), dtype=np.int32).reshape(shape)


def _constants(values: NDArray[Any]) -> NDArray[Any]:
    traces = np.zeros(len(values), TRACE)
    traces["source"], traces["at_zero"] = -1, values
    return traces


def _computed(name: str, operands: list[NDArray[Any]]) -> NDArray[Any]:
    """Return the traces of an arithmetic operation's results. Each keeps the source of its first variable operand."""
    first, last = operands[0], operands[-1]
    first_is_constant = first["derivation"] == Derivation.CONSTANT
    traces, other = np.where(first_is_constant, last, first), np.where(first_is_constant, first, last)
    traces["at_zero"] = _ARITHMETIC[name](*(operand["at_zero"] for operand in operands))
    traces["exponential"] |= other["exponential"] | (name == "EXP")
    if name in _CLAMPS:
        return traces

    # A mask multiplies by 0 or 1, and its result adds 0. That computes nothing.
    constant = np.where(other["derivation"] == Derivation.CONSTANT, other["at_zero"], np.nan)
    changed = (traces["derivation"] != Derivation.CONSTANT) & (
        constant != {"ADD": 0, "MUL": 1, "DIV": 1}.get(name, np.nan)
    )
    traces["derivation"][changed] = Derivation.SIGMOID if name == "LOGISTIC" else Derivation.ARITHMETIC
    traces["step"][changed] = 0
    if name == "MUL":
        traces["derivation"][
            (first["derivation"] == Derivation.SIGMOID) & (last["derivation"] == Derivation.SIGMOID)
        ] = Derivation.SIGMOID_PRODUCT
        traces[constant == 0] = _constants(np.zeros(1))
    return traces


def _options(node: Any, kind: Any) -> Any:
    if (table := node.BuiltinOptions()) is None:
        raise LookupError("the node has no options")
    options = kind()
    options.Init(table.Bytes, table.Pos)
    return options


def _window(starts: NDArray[Any], sizes: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _strided_window(starts: NDArray[Any], ends: NDArray[Any], strides: NDArray[Any], options: Any) -> tuple[Any, ...]:
    """Return the NumPy index that does what a STRIDED_SLICE does."""
    index: list[Any] = []
    for axis, (start, end, stride) in enumerate(zip(starts, ends, strides, strict=True)):
        bit = 1 << axis
        if options.EllipsisMask() & bit:
            index.append(...)
        elif options.NewAxisMask() & bit:
            index.append(np.newaxis)
        elif options.ShrinkAxisMask() & bit:
            index.append(start)
        else:
            first, last = None if options.BeginMask() & bit else start, None if options.EndMask() & bit else end
            index.append(slice(first, last, stride))
    return tuple(index)
