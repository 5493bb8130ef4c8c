"""Reads TFLite's nodes and tensors into a Graph."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate._shim import ffi, lib
from pydelegate.delegate.attributes import read_attributes, read_custom_options
from pydelegate.delegate.compression import CompressedLevel, densify, unpack_int4
from pydelegate.delegate.context import (
    NUMPY_TYPES,
    OMITTED,
    TYPE_NAMES,
    Pointer,
    TfLiteNode,
    address,
    has_plain_quantization,
    integers,
    is_constant,
    text,
    view,
)
from pydelegate.graph import DETECTION_POST_PROCESS, BlockScales, Graph, Operation, Tensor


def read_graph(
    host: Pointer,
    structs: Mapping[int, Pointer],
    nodes: Sequence[TfLiteNode],
    outputs: Iterable[int],
    unknown: Collection[int],
    folded: Mapping[int, NDArray[np.uint8]],
) -> Graph:
    """Build the graph of some nodes of the context `host`, from `structs`, which are private copies of their tensors.

    `unknown` lists the tensors whose shapes have not been worked out. `folded` has the memory of those that were
    computed ahead, which the graph shares.
    """
    indices = {index for node in nodes for index in node.inputs + node.outputs} - {OMITTED}
    tensors = {i: _read_tensor(host, structs[i], i, i in unknown, folded.get(i)) for i in indices}
    operations = tuple(
        Operation(
            node.index,
            node.op,
            tuple(tensors.get(index) for index in node.inputs),
            tuple(tensors[index] for index in node.outputs if index != OMITTED),
            _attributes(node),
            precomputed=any(index in folded for index in node.outputs),
        )
        for node in nodes
    )
    return Graph(operations, tuple(tensors[index] for index in outputs))


def _attributes(node: TfLiteNode) -> dict[str, Any]:
    struct = node.struct
    if node.op == DETECTION_POST_PROCESS and struct.custom_initial_data:
        return read_custom_options(ffi.buffer(struct.custom_initial_data, struct.custom_initial_data_size)[:])
    return read_attributes(node.op, address(struct.builtin_data))


def _read_tensor(host: Pointer, tensor: Pointer, index: int, unknown: bool, memory: NDArray[np.uint8] | None) -> Tensor:
    shape = tuple(integers(tensor.dims))
    dtype = TYPE_NAMES.get(tensor.type, f"type{tensor.type}")
    data = None
    if is_constant(tensor) and (tensor.type in NUMPY_TYPES or dtype == "int4") and not unknown:
        stored = view(tensor).copy() if memory is None else memory  # plans outlive interpreters
        values = unpack_int4(stored) if dtype == "int4" else stored.view(dtype)
        data = _densify(values, shape, tensor.sparsity) if tensor.sparsity else np.ndarray(shape, values.dtype, values)
    return Tensor(
        index,
        text(tensor.name),
        shape,
        dtype,
        data=data,
        dynamic=unknown,
        sparse=bool(tensor.sparsity) and data is None,
        variable=tensor.is_variable,
        **_read_quantization(host, tensor),
    )


def _densify(values: NDArray[Any], shape: tuple[int, ...], sparsity: Pointer) -> NDArray[Any] | None:
    levels = [
        level.dense_size
        if level.format == lib.kTfLiteDimDense
        else CompressedLevel(integers(level.array_segments), integers(level.array_indices))
        for level in sparsity.dim_metadata[0 : sparsity.dim_metadata_size]
    ]
    return densify(values, shape, levels, integers(sparsity.traversal_order), integers(sparsity.block_map))


def _read_quantization(host: Pointer, tensor: Pointer) -> dict[str, Any]:
    """Return the fields of a Tensor that say what its integers stand for."""
    if not has_plain_quantization(tensor):
        blocks = _read_block_scales(host, tensor)
        return {"block_scales": blocks, "unknown_quantization": blocks is None}
    affine = tensor.quantization
    if tensor.quantization_type != lib.kTfLiteAffineQuantization or not affine or not affine.scale:
        return {}
    scales, zero_points = (
        np.frombuffer(ffi.buffer(array.data, array.size * np.dtype(dtype).itemsize), dtype).copy()
        for array, dtype in ((affine.scale, np.float32), (affine.zero_point, np.int32))
    )
    if zero_points.size < scales.size:  # LiteRT keeps one zero point where all are equal
        zero_points = np.resize(zero_points, scales.size)
    return {"scales": scales, "zero_points": zero_points, "quantized_axis": affine.quantized_dimension}


def _read_block_scales(host: Pointer, tensor: Pointer) -> BlockScales | None:
    """Return the scales of symmetric blocks along the last axis, or None for any other quantisation."""
    if tensor.quantization_type != lib.kTfLiteBlockwiseQuantization or not (tensor.quantization and tensor.dims.size):
        return None
    params = ffi.cast("TfLiteBlockwiseQuantization *", tensor.quantization)
    *rows, depth = integers(tensor.dims)
    if params.blocksize < 1 or depth % params.blocksize:
        return None
    shape = (*rows, depth // params.blocksize)

    def one_for_each_block(index: int) -> NDArray[Any] | None:
        if not (0 <= index < host.tensors_size and is_constant(host.tensors[index])):
            return None
        other = host.tensors[index]
        return view(other) if math.prod(integers(other.dims)) == math.prod(shape) else None

    # Older runtimes leave the index of the zero points unset, so it counts only if it names a tensor that fits.
    scales, zero_points = one_for_each_block(params.scale), one_for_each_block(params.zero_point)
    if scales is None or scales.dtype.kind != "f" or (zero_points is not None and zero_points.any()):
        return None
    return BlockScales(params.blocksize, scales[: math.prod(shape)].astype(np.float32).reshape(shape))
