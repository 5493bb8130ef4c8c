"""Run with a chip's name, it prints this CPU's speed: the planner's time for a few layers, over XNNPACK's.

The layers are a block of MobileNetV1, since the planner's rates were fitted to MobileNets.
"""

import importlib
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
import tflite

from pydelegate.compiler.plan.processor import nodes_ms
from pydelegate.compiler.target import Target
from pydelegate.graph import Graph, Operation, Tensor
from pydelegate.host.model import open_model
from pydelegate.npu.chip import CHIPS, Chip
from pydelegate.npu.commands import KernelDriver
from pydelegate.verify.cases.builder import GraphBuilder

_TYPES = ("int8", "float32")
_SECONDS = 0.15  # for each type: enough for the kernel to raise the clock, and to move the thread to a large core
_OPTIONS = {"CONV_2D": "Conv2DOptions", "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions"}


def mobilenet_block(dtype: str) -> Graph:
    builder, channels = GraphBuilder(dtype), 256
    filtered = builder.convolve(builder.value((1, 28, 28, channels)), channels, 3, depthwise=True)
    return builder.graph(builder.convolve(filtered, channels, 1))


def cpu_speed(chip: Chip) -> float:
    stock = Target.of(KernelDriver.ROCKET, chip=chip)
    modelled = replace(stock, timing=replace(stock.timing, cpu_speed=1.0))
    graphs = map(mobilenet_block, _TYPES)
    return statistics.geometric_mean(nodes_ms(graph.operations, modelled) / _quickest_ms(graph) for graph in graphs)


def _quickest_ms(graph: Graph) -> float:
    with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
        file.write(ConvolutionsWriter(graph).model())
        file.flush()
        interpreter = open_model(file.name, num_threads=1)
    (source,) = interpreter.get_input_details()
    interpreter.set_tensor(source["index"], np.ones(source["shape"], source["dtype"]))
    timer = timeit.Timer(interpreter.invoke, timer=time.thread_time)  # other programs' turns do not count
    times: list[float] = []
    while sum(times) < _SECONDS:
        times.append(timer.timeit(1))
    return 1000 * min(times)


class ConvolutionsWriter:
    """Writes a chain of convolutions with a stride of 1 as a .tflite file."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._builder = graph, flatbuffers.Builder()
        self._tensors = list(dict.fromkeys(each for op in graph.operations for each in op.inputs + op.outputs if each))
        self._buffers = [self._table("Buffer")]

    def model(self) -> bytes:
        operations = self._graph.operations
        subgraph = self._table(
            "SubGraph",
            Tensors=self._tables([self._tensor(tensor) for tensor in self._tensors]),
            Inputs=self._indices(operations[0].inputs[:1]),
            Outputs=self._indices(self._graph.outputs),
            Operators=self._tables([self._operator(op) for op in operations]),
        )
        codes = [getattr(tflite.BuiltinOperator, op.op) for op in operations]
        model = self._table(
            "Model",
            Version=3,
            OperatorCodes=self._tables([self._table("OperatorCode", DeprecatedBuiltinCode=code) for code in codes]),
            Subgraphs=self._tables([subgraph]),
            Buffers=self._tables(self._buffers),
        )
        self._builder.Finish(model, file_identifier=b"TFL3")
        return bytes(self._builder.Output())

    def _tensor(self, tensor: Tensor) -> int:
        vector = self._builder.CreateNumpyVector
        fields = {"Shape": vector(np.array(tensor.shape, np.int32))}
        if tensor.data is not None:
            fields["Buffer"] = len(self._buffers)
            self._buffers.append(self._table("Buffer", Data=vector(tensor.data.reshape(-1).view(np.uint8))))
        if tensor.scales.size:
            scales, zero_points = vector(tensor.scales), vector(tensor.zero_points.astype(np.int64))
            fields["Quantization"] = self._table("QuantizationParameters", Scale=scales, ZeroPoint=zero_points)
        return self._table("Tensor", Type=getattr(tflite.TensorType, tensor.dtype.upper()), **fields)

    def _operator(self, op: Operation) -> int:
        multiplier = {"DepthMultiplier": 1} if "depth_multiplier" in op.attributes else {}
        return self._table(
            "Operator",
            OpcodeIndex=op.index,
            Inputs=self._indices(op.inputs),
            Outputs=self._indices(op.outputs),
            BuiltinOptionsType=getattr(tflite.BuiltinOptions, _OPTIONS[op.op]),
            BuiltinOptions=self._table(_OPTIONS[op.op], StrideW=1, StrideH=1, **multiplier),
        )

    def _indices(self, tensors: Sequence[Tensor | None]) -> Any:
        return self._builder.CreateNumpyVector(np.array([self._tensors.index(each) for each in tensors if each], "<i4"))

    def _table(self, kind: str, **fields: int) -> int:
        module = importlib.import_module(f"tflite.{kind}")
        module.Start(self._builder)
        for name, value in fields.items():
            getattr(module, f"Add{name}")(self._builder, value)
        return int(module.End(self._builder))

    def _tables(self, offsets: Sequence[int]) -> int:
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())


if __name__ == "__main__":
    print(cpu_speed(CHIPS[sys.argv[1]]))
