"""Reads the struct in which TFLite keeps a built-in operator's attributes.

Each lists the leading members, as far as the compiler needs them, under the names that the file format gives them.
"""

import ctypes
from ctypes import c_bool, c_float, c_int
from typing import Any

from flatbuffers import flexbuffers

from pydelegate.graph import Activation

_PADDING_SAME = 1  # of TfLitePadding, whose numbers differ from the file format's


def _struct(**members: Any) -> type[ctypes.Structure]:
    return type("Parameters", (ctypes.Structure,), {"_fields_": list(members.items())})


_WINDOW = {"padding": c_int, "stride_w": c_int, "stride_h": c_int}
_ACTIVATION = {"fused_activation_function": c_int}
_DILATION = {"dilation_w_factor": c_int, "dilation_h_factor": c_int}
_MASKS = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), c_int)
_POOL = _struct(**_WINDOW, filter_width=c_int, filter_height=c_int, **_ACTIVATION)
_RESIZE = _struct(align_corners=c_bool, half_pixel_centers=c_bool)

_STRUCTS = {
    **dict.fromkeys(("ADD", "DIV", "MUL", "SUB"), _struct(**_ACTIVATION)),
    **dict.fromkeys(("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), _struct(block_size=c_int)),
    "AVERAGE_POOL_2D": _POOL,
    "BATCH_MATMUL": _struct(adj_x=c_bool, adj_y=c_bool),
    "CONCATENATION": _struct(axis=c_int, **_ACTIVATION),
    "CONV_2D": _struct(**_WINDOW, **_ACTIVATION, **_DILATION),
    "DEPTHWISE_CONV_2D": _struct(**_WINDOW, depth_multiplier=c_int, **_ACTIVATION, **_DILATION),
    "FULLY_CONNECTED": _struct(**_ACTIVATION, weights_format=c_int),
    "GATHER": _struct(axis=c_int, batch_dims=c_int),
    "GELU": _struct(approximate=c_bool),
    "LEAKY_RELU": _struct(alpha=c_float),
    "MAX_POOL_2D": _POOL,
    "MIRROR_PAD": _struct(mode=c_int),
    "PACK": _struct(values_count=c_int, axis=c_int),
    "RESIZE_BILINEAR": _RESIZE,
    "RESIZE_NEAREST_NEIGHBOR": _RESIZE,
    "SOFTMAX": _struct(beta=c_float),
    "STRIDED_SLICE": _struct(**_MASKS, offset=c_bool),
    "TRANSPOSE_CONV": _struct(**_WINDOW, **_ACTIVATION),
    "UNPACK": _struct(num=c_int, axis=c_int),
}


def read_attributes(op: str, address: int) -> dict[str, Any]:
    if op not in _STRUCTS or not address:
        return {}
    struct = _STRUCTS[op].from_address(address)
    attributes = {name: getattr(struct, name) for name, *_ in struct._fields_}
    if "padding" in attributes:
        attributes["same_padding"] = attributes.pop("padding") == _PADDING_SAME
    if "fused_activation_function" in attributes:
        attributes["fused_activation_function"] = Activation(attributes["fused_activation_function"])
    return attributes


def read_custom_options(options: bytes) -> dict[str, Any]:
    """Read the FlexBuffer map that TFLite's own custom operators keep their options in. A damaged one holds none."""
    try:
        return dict(flexbuffers.Loads(options))
    except Exception:  # the library has no error of its own
        return {}
