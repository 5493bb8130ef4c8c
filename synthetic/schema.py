"""Writes the tables of TFLite's schema, with fields named as the `tflite` package names them."""

import importlib
from types import SimpleNamespace

import numpy as np
import tflite
from flatbuffers import flexbuffers, number_types

# An operator's options are in one of two unions, and their table is named after the operator unless several share it.
_UNIONS = {
    kind: (union, number)
    for union in ("BuiltinOptions", "BuiltinOptions2")
    for kind, number in vars(getattr(tflite, union)).items()
    if kind.endswith("Options")
}
_OWN_TABLES = {kind.removesuffix("Options").upper(): kind for kind in _UNIONS}
_OTHER_TABLES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimumOptions"),
    **dict.fromkeys(("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"), "RandomOptions"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY"), "ReducerOptions"),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "ReducerOptions"),
    "CONV_3D_TRANSPOSE": "Conv3DOptions",
    "L2_NORMALIZATION": "L2NormOptions",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNNOptions",
}


def table(builder, kind, **fields):
    """A field is a number, text, a sequence of numbers, or the offset of what has been written already."""
    module = importlib.import_module(f"tflite.{kind}")
    fields = {name: _field(builder, getattr(module, kind), name, value) for name, value in fields.items()}
    getattr(module, f"{kind}Start")(builder)
    for name, value in fields.items():
        getattr(module, f"{kind}Add{name}")(builder, value)
    return getattr(module, f"{kind}End")(builder)


def tables(builder, offsets):
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def quantization_details(builder, scales, zero_points, block_size, sizes=None):
    """The table of blockwise or multi-axis quantisation, which the `tflite` package is too old to have.

    The first two are indices of tensors. `sizes` is a block's shape, or the axes that have scales.
    """
    vector = builder.CreateNumpyVector(np.array(sizes, np.int32)) if sizes else 0
    builder.StartObject(4)
    for slot, value in enumerate((scales, zero_points, block_size)):
        builder.PrependInt32Slot(slot, value, 0)
    builder.PrependUOffsetTRelativeSlot(3, vector, 0)
    return builder.EndObject()


def _field(builder, reader, name, value):
    if isinstance(value, str | bytes):
        return builder.CreateString(value)
    if np.ndim(value):
        return builder.CreateNumpyVector(np.asarray(value, _element_type(reader(), name)))
    return value


def _element_type(reader, name):
    """The generated code states a vector's type only where it reads one."""
    reader._tab = SimpleNamespace(Offset=lambda slot: slot, GetVectorAsNumpy=lambda flags, offset: flags)
    return number_types.to_numpy_type(getattr(reader, f"{name}AsNumpy")())


def operator_code(builder, name, version):
    """A name that is not a builtin's makes a custom operator."""
    code = getattr(tflite.BuiltinOperator, name, tflite.BuiltinOperator.CUSTOM)
    fields = {"DeprecatedBuiltinCode": min(code, 127), "BuiltinCode": code, "Version": version}
    custom = {"CustomCode": name} if code == tflite.BuiltinOperator.CUSTOM else {}
    return table(builder, "OperatorCode", **fields, **custom)


def option_fields(builder, name, options):
    """The fields of an Operator that hold its options. A custom operator's are a FlexBuffer map, or `raw` bytes."""
    if not hasattr(tflite.BuiltinOperator, name):
        content = options.get("raw") or flexbuffers.Dumps(options)
        return {"CustomOptions": np.frombuffer(content, np.uint8)} if options else {}
    kind = _OTHER_TABLES.get(name) or _OWN_TABLES.get(name.replace("_", ""))
    if kind is None:
        if options:
            raise ValueError(f"{name} has no options, but got {', '.join(options)}")
        return {}
    union, number = _UNIONS[kind]
    return {union: table(builder, kind, **options), f"{union}Type": number}
