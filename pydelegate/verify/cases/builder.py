"""Builds small graphs with random weights, for the strategies' test cases and for measuring a board."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler import compile_nodes
from pydelegate.compiler.ir.values import Shape
from pydelegate.compiler.plan import Settings
from pydelegate.compiler.target import Target
from pydelegate.driver.device import Device
from pydelegate.graph import Graph, Operation, Tensor
from pydelegate.program import Program

SCALE, ZERO = 0.04, -7
IMAGE = (1, 10, 10, 32)
_WEIGHT_SCALE = 0.004
_SUM_SPREAD = 110  # makes a sum of products of random bytes spread over about 50 steps either way


class GraphBuilder:
    """Adds nodes with random weights, and scales that spread each result over most of its range."""

    def __init__(self, dtype: str = "int8") -> None:
        self.dtype, self._random = dtype, np.random.default_rng(0)
        self._operations: list[Operation] = []
        self._tensors = 0

    def graph(self, *outputs: Tensor) -> Graph:
        return Graph(tuple(self._operations), outputs)

    def tensor(self, shape: Shape, dtype: str, scale: Any = (), zero: int = 0, **more: Any) -> Tensor:
        self._tensors += 1
        scales = np.array(() if dtype == "float32" else scale, np.float32).reshape(-1)
        zeros = np.full(scales.shape, zero + (128 if dtype == "uint8" else 0), np.int32)
        return Tensor(self._tensors, f"t{self._tensors}", shape, dtype, scales, zeros, **more)

    def value(self, shape: Shape = IMAGE, scale: float = SCALE, zero: int = ZERO) -> Tensor:
        return self.tensor(shape, self.dtype, scale, zero)

    def constant(self, shape: Shape, scale: Any = SCALE, axis: int = 0) -> Tensor:
        data = random_values(self._random, shape, self.dtype)
        zero = -3 if self.dtype == "uint8" else 0
        return self.tensor(shape, self.dtype, scale, zero, data=data, quantized_axis=axis)

    def integers(self, values: Any) -> Tensor:
        data = np.array(values, np.int32)
        return self.tensor(data.shape, "int32", data=data)

    def node(self, op: str, inputs: Sequence[Tensor | None], *outputs: Tensor, **attributes: Any) -> Tensor:
        self._operations.append(Operation(len(self._operations), op, tuple(inputs), outputs, attributes))
        return outputs[0]

    def parameters(self, x: Tensor, shape: Shape, axis: int = 0, spread: float = 1) -> tuple[Tensor, Tensor, float]:
        """Return weights, a bias, and a scale for their result. Per-channel scales lie up to `spread` apart."""
        count = shape[axis]
        scales = _WEIGHT_SCALE * (spread ** -self._random.random(count) if spread > 1 else np.ones(1))
        unit = scale_of(x)
        if self.dtype == "float32":
            bias = self.constant((count,))
        else:
            bias = self.tensor(
                (count,), "int32", unit * scales, data=self._random.integers(-9000, 9000, count, np.int32)
            )
        result = unit * _WEIGHT_SCALE * _SUM_SPREAD * math.sqrt(math.prod(shape) / count)
        return self.constant(shape, scales, axis), bias, result

    def convolve(
        self,
        x: Tensor,
        kernels: int = 32,
        size: int = 3,
        stride: int = 1,
        dilation: int = 1,
        depthwise: bool = False,
        spread: float = 1,
        same_padding: bool = True,
        **attributes: Any,
    ) -> Tensor:
        batch, *sides, channels = x.shape
        shape = (1, size, size, kernels) if depthwise else (kernels, size, size, channels)
        weights, bias, scale = self.parameters(x, shape, 3 if depthwise else 0, spread)
        lost = 0 if same_padding else (size - 1) * dilation
        output = self.value((batch, *(math.ceil((side - lost) / stride) for side in sides), kernels), scale)
        attributes |= {"depth_multiplier": kernels // channels} if depthwise else {}
        attributes |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation}
        op = "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D"
        return self.node(op, [x, weights, bias], output, **window(stride, same_padding), **attributes)


def compile_graph(graph: Graph, device: Device, cores: int = 1, without: frozenset[str] = frozenset()) -> Program:
    settings = Settings(Target.of(device.target, without, device.chip), "all", fp16=True, cores=cores)
    return compile_nodes(graph, range(len(graph.operations)), settings)


def scale_of(tensor: Tensor) -> float:
    return float(tensor.scales[0]) if tensor.scales.size else 1.0


def random_values(random: np.random.Generator, shape: Shape, dtype: str) -> NDArray[Any]:
    if dtype == "float32":
        return np.asarray(random.uniform(-1, 1, shape), np.float32)
    if dtype == "int16":
        return random.integers(-32767, 32768, shape, np.int16)
    return np.asarray(random.integers(-127, 128, shape) + (128 if dtype == "uint8" else 0), dtype)


def window(stride: int, same_padding: bool = True) -> dict[str, Any]:
    return {"stride_h": stride, "stride_w": stride, "same_padding": same_padding}
