"""Builds .tflite files.

model = ModelBuilder()
x = model.input((1, 8, 8, 3), "int8", scale=0.02, zero_point=-3)
y = model.op("CONV_2D", [x, weights, bias], model.tensor(...), StrideW=1, StrideH=1)
content = model.build([y])
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import flatbuffers
import numpy as np
import tflite

from synthetic.schema import operator_code, option_fields, quantization_details, table, tables

SAME, VALID = tflite.Padding.SAME, tflite.Padding.VALID


@dataclass(eq=False)
class TensorSpec:
    index: int
    name: str | bytes
    shape: tuple
    dtype: str
    scale: object = None  # one number, or one for each slice of `axis`
    zero_point: object = 0
    axis: int = 0
    data: np.ndarray | None = None
    signature: tuple | None = None  # the shape, with -1 for each size that may change
    variable: bool = False
    sparse: tuple | None = None  # the size of the blocks; each block of `data` that is all zero is left out
    details: tuple | None = None  # a kind of the schema's QuantizationDetails, then what `quantization_details` takes


class OperatorSpec(NamedTuple):
    name: str
    inputs: list  # None for an optional input that is left out
    outputs: list
    options: dict
    version: int
    intermediates: list


@dataclass
class ModelBuilder:
    """One subgraph."""

    tensors: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    operations: list = field(default_factory=list)

    def tensor(self, shape, dtype, scale=None, zero_point=0, axis=0, data=None, name=None):
        index = len(self.tensors)
        shape = tuple(int(size) for size in shape)
        self.tensors.append(TensorSpec(index, name or f"t{index}", shape, dtype, scale, zero_point, axis, data))
        return self.tensors[-1]

    def input(self, *args, **kwargs):
        self.inputs.append(self.tensor(*args, **kwargs))
        return self.inputs[-1]

    def constant(self, data, scale=None, zero_point=0, axis=0):
        return self.tensor(data.shape, data.dtype.name, scale, zero_point, axis, data)

    def integers(self, values):
        return self.constant(np.array(values, np.int32))

    def op(self, name, inputs, outputs, version=1, intermediates=(), **options):
        """Append a node and return `outputs`, a tensor or a list. Options are named as in TFLite's schema."""
        listed = outputs if isinstance(outputs, list) else [outputs]
        self.operations.append(OperatorSpec(name, inputs, listed, options, version, list(intermediates)))
        return outputs

    def build(self, outputs, metadata=None):
        return build_model([(self, outputs)], metadata=metadata)


def _indices(tensors):
    return [-1 if tensor is None else tensor.index for tensor in tensors]


def _compressed(builder, data, block):
    """The values that are stored, and their table. As in TFLite's converter, the last axis lists its blocks."""
    blocked = [axis for axis, size in enumerate(block) if size > 1]
    split = data.reshape([part for size, side in zip(data.shape, block, strict=True) for part in (size // side, side)])
    blocks = split.transpose([*range(0, split.ndim, 2), *range(1, split.ndim, 2)])
    kept = blocks.any(axis=tuple(range(data.ndim, split.ndim)))
    listed = table(
        builder,
        "DimensionMetadata",
        Format=tflite.DimensionType.SPARSE_CSR,
        ArraySegments=table(builder, "Int32Vector", Values=np.append(0, kept.sum(axis=-1).cumsum())),
        ArraySegmentsType=tflite.SparseIndexVector.Int32Vector,
        ArrayIndices=table(builder, "Int32Vector", Values=kept.nonzero()[-1]),
        ArrayIndicesType=tflite.SparseIndexVector.Int32Vector,
    )
    outer, inner = (
        [table(builder, "DimensionMetadata", DenseSize=size) for size in sizes]
        for sizes in (kept.shape[:-1], [block[axis] for axis in blocked])
    )
    order, levels = list(range(data.ndim + len(blocked))), tables(builder, [*outer, listed, *inner])
    sparsity = table(builder, "SparsityParameters", TraversalOrder=order, BlockMap=blocked, DimMetadata=levels)
    return blocks[kept], sparsity


def _nibbles(values):
    low, high = (np.resize(values, values.size + values.size % 2).astype(np.uint8) & 15).reshape(-1, 2).T
    return low | high << 4


def _tensor(builder, spec, buffers):
    fields = {"Name": spec.name, "Shape": spec.shape, "Type": getattr(tflite.TensorType, spec.dtype.upper())}
    if spec.signature:
        fields["ShapeSignature"] = spec.signature
    if spec.variable:
        fields["IsVariable"] = True
    if (data := spec.data) is not None:
        if spec.sparse:
            data, fields["Sparsity"] = _compressed(builder, data, spec.sparse)
        raw = _nibbles(data) if spec.dtype == "int4" else np.frombuffer(data.tobytes(), np.uint8)
        builder.Prep(16, raw.size)
        buffers.append(table(builder, "Buffer", Data=raw))
        fields["Buffer"] = len(buffers) - 1
    if spec.scale is not None:
        scales = np.atleast_1d(spec.scale)
        zero_points = np.full(scales.shape, spec.zero_point)
        fields["Quantization"] = table(
            builder, "QuantizationParameters", Scale=scales, ZeroPoint=zero_points, QuantizedDimension=spec.axis
        )
    if spec.details:
        kind, *arguments = spec.details
        details = quantization_details(builder, *arguments)
        fields["Quantization"] = table(builder, "QuantizationParameters", DetailsType=kind, Details=details)
    return table(builder, "Tensor", **fields)


def _operator(builder, spec, codes):
    fields = option_fields(builder, spec.name, spec.options)
    fields |= {"Inputs": _indices(spec.inputs), "Outputs": _indices(spec.outputs)}
    if spec.intermediates:
        fields["Intermediates"] = _indices(spec.intermediates)
    return table(builder, "Operator", OpcodeIndex=codes.index((spec.name, spec.version)), **fields)


def _signature(builder, key, index, graph, outputs):
    def tensor_maps(tensors):
        return tables(builder, [table(builder, "TensorMap", Name=t.name, TensorIndex=t.index) for t in tensors])

    fields = {"Inputs": tensor_maps(graph.inputs), "Outputs": tensor_maps(outputs)}
    return table(builder, "SignatureDef", SignatureKey=key, SubgraphIndex=index, **fields)


def _metadata(builder, name, content, buffers):
    buffers.append(table(builder, "Buffer", Data=np.frombuffer(content, np.uint8)))
    return table(builder, "Metadata", Name=name, Buffer=len(buffers) - 1)


def build_model(subgraphs, signatures=(), metadata=None):
    """`subgraphs` lists (ModelBuilder, output tensors); `signatures` names the first few; `metadata` is named bytes."""
    builder = flatbuffers.Builder(1024)
    buffers = [table(builder, "Buffer")]
    codes = sorted({(spec.name, spec.version) for graph, _ in subgraphs for spec in graph.operations})
    graphs = [
        table(
            builder,
            "SubGraph",
            Tensors=tables(builder, [_tensor(builder, spec, buffers) for spec in graph.tensors]),
            Inputs=_indices(graph.inputs),
            Outputs=_indices(outputs),
            Operators=tables(builder, [_operator(builder, spec, codes) for spec in graph.operations]),
        )
        for graph, outputs in subgraphs
    ]
    signature_tables = [_signature(builder, key, index, *subgraphs[index]) for index, key in enumerate(signatures)]
    entries = [_metadata(builder, *entry, buffers) for entry in (metadata or {}).items()]
    model = table(
        builder,
        "Model",
        Version=3,
        OperatorCodes=tables(builder, [operator_code(builder, *code) for code in codes]),
        Subgraphs=tables(builder, graphs),
        Buffers=tables(builder, buffers),
        SignatureDefs=tables(builder, signature_tables),
        **({"Metadata": tables(builder, entries)} if entries else {}),
    )
    builder.Finish(model, file_identifier=b"TFL3")
    return bytes(builder.Output())
