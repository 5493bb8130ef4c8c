"""Turns a float network into one with int16 activations and int8 weights, as a converter would."""

import numpy as np

_WEIGHTED = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}
_UNIT_RANGE = ("LOGISTIC", "TANH", "SOFTMAX")


def with_int16_activations(net, limit):
    """Every activation saturates at ±limit, but for those whose scale TFLite fixes."""
    for node in net.model.operations:
        for tensor in node.outputs + [each for each in node.inputs if each and each.data is None]:
            if tensor.dtype == "float32":
                is_fixed = node.name in _UNIT_RANGE and tensor in node.outputs
                tensor.dtype, tensor.scale = "int16", 2**-15 if is_fixed else limit / 32767
        if node.name in _WEIGHTED:
            source, bias, axis = _WEIGHTED[node.name]
            weights = node.inputs[1]
            others = tuple(each for each in range(weights.data.ndim) if each != axis)
            scales = np.abs(weights.data).max(axis=others, keepdims=True) / 127
            _quantise(weights, scales, "int8")
            _quantise(node.inputs[bias], scales.ravel() * np.float32(node.inputs[source].scale), "int64")
            weights.axis = axis
        for tensor in node.inputs:
            if tensor and tensor.dtype == "float32":
                _quantise(tensor, np.abs(tensor.data).max() / 32767, "int16")
    return net


def _quantise(constant, scales, dtype):
    constant.data = np.asarray(np.rint(constant.data / scales), dtype)
    constant.dtype, constant.scale = dtype, np.ravel(scales)
