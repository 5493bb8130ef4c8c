"""Random graphs that no exporter would write, of every operation that the NPU takes."""

import math

import numpy as np

from tests.support.transformers import layer_norm

_MOST_VALUES = 6000


def odd_graph(net, nodes, start=lambda x: x):
    """Returns the outputs. A node mostly reads the one before it, and sometimes any earlier one."""
    tensors = [start(net.input(_shape(net)))]
    nodes += len(net.model.operations)
    while len(net.model.operations) < nodes:
        x = tensors[-1] if net.pick(1, 1, 1, 0) else net.pick(*tensors)
        result = net.pick(*_STEPS, *(_FLOAT_STEPS if net.dtype == "float32" else ()))(net, x, tensors)
        tensors += [each for each in (result if isinstance(result, list) else [result]) if each]
    read = {tensor for node in net.model.operations for tensor in node.inputs}
    return [tensor for tensor in tensors[1:] if tensor not in read or not net.between(0, 7)]


def _shape(net):
    rank = net.pick(1, 2, 3, 3, 4, 4, 4, 5, 6)
    while _size(shape := [net.pick(1, 2, 3, 4, 8, 16, net.between(1, 40)) for _ in range(rank)]) > _MOST_VALUES:
        pass
    return tuple(shape)


def _size(shape):
    return math.prod(shape)


def _axis(net, x):
    return net.between(0, len(x.shape) - 1)


def _when(condition):
    return lambda step: lambda net, x, tensors: step(net, x, tensors) if condition(x) else None


_has_axes = _when(lambda x: x.shape)
_may_grow = _when(lambda x: x.shape and _size(x.shape) <= _MOST_VALUES)
_is_image = _when(lambda x: len(x.shape) == 4 and _size(x.shape) <= _MOST_VALUES and x.shape[3] <= 200)


def _partner(net, x, tensors):
    """Something that broadcasts with x."""

    def fits(other):
        pairs = list(zip(x.shape[::-1], other.shape[::-1], strict=False))
        return all(a == b or 1 in (a, b) for a, b in pairs) and _size(x.shape) * _size(other.shape) < 1e9

    earlier = [t for t in tensors if fits(t) and _size(np.broadcast_shapes(x.shape, t.shape)) <= 4 * _MOST_VALUES]
    if earlier and net.pick(1, 0):
        return net.pick(*earlier)
    shape = [net.pick(1, size) if size > 1 else net.pick(1, 1, 1, 3) for size in x.shape]
    shape = shape[net.pick(0, net.between(0, len(shape))) :] if _size(x.shape) <= _MOST_VALUES else ()
    return net.pick(net.input, net.constant)(tuple(shape))


def _binary(net, x, tensors):
    operands = net.rng.permutation([x, _partner(net, x, tensors)]).tolist()
    return net.binary(net.pick("ADD", "SUB", "MUL"), *operands, net.activation())


def _float_binary(net, x, tensors):
    name, other = net.pick("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "DIV"), _partner(net, x, tensors)
    if name == "DIV":
        operands = [x, net.binary("ADD", net.unary("ABS", other), net.model.constant(np.float32([0.5])))]
    else:
        operands = net.rng.permutation([x, other]).tolist()
    return net.model.op(name, operands, net.tensor(np.broadcast_shapes(*(each.shape for each in operands))))


def _function(net, x, tensors):
    name = net.pick("RELU", "RELU6", "RELU_N1_TO_1", "LOGISTIC", "TANH", "HARD_SWISH", "LEAKY_RELU", "SiLU")
    return net.silu(x) if name == "SiLU" else net.unary(name, x, **{"Alpha": 0.2} if name == "LEAKY_RELU" else {})


def _float_function(net, x, tensors):
    name = net.pick("GELU", "ELU", "NEG", "ABS", "SQUARE", "EXP", "SQRT", "RSQRT", "QUANTIZE")
    if name == "QUANTIZE":
        return net.unary("DEQUANTIZE", net.model.op(name, [x], net.tensor(x.shape, 0.03, dtype="int8")), "float32")
    if name == "RSQRT":
        x = net.binary("ADD", net.unary("ABS", x), net.model.constant(np.float32([0.01])))
    return net.unary(name, net.unary("TANH", x) if name == "EXP" else net.unary("ABS", x) if name == "SQRT" else x)


@_has_axes
def _transpose(net, x, tensors):
    return net.transpose(x, net.rng.permutation(len(x.shape)))


def _reshape(net, x, tensors):
    return net.reshape(x, net.factors_of(_size(x.shape), net.pick(4, 6)))


@_has_axes
def _reduce(net, x, tensors):
    axes = [axis for axis in range(len(x.shape)) if net.pick(1, 0, 0)] or [_axis(net, x)]
    return net.reduce(net.pick("MEAN", "SUM", "REDUCE_MAX"), x, axes, net.pick(True, True, False))


@_when(lambda x: 2 <= len(x.shape) <= 5 and _size(x.shape) <= _MOST_VALUES and max(x.shape[-2:]) <= 200)
def _matmul(net, x, tensors):
    adj_x, adj_y = net.pick(False, True), net.pick(False, True)
    if net.pick(1, 0, 0):
        return net.matmul(x, x, adj_x, not adj_x)
    batch = net.pick((), tuple(net.pick(size, size, 1) for size in x.shape[:-2]))
    sides = (x.shape[-2 if adj_x else -1], net.pick(1, 8, net.between(1, 20)))[:: -1 if adj_y else 1]
    return net.matmul(x, net.pick(net.input, net.constant)((*batch, *sides), zero=0), adj_x, adj_y)


@_may_grow
def _dense(net, x, tensors):
    depth = _size(x.shape[_axis(net, x) :])
    return net.dense(x, net.pick(1, 8, net.between(1, 20)), depth, net.activation(), spread=0)


@_has_axes
def _softmax(net, x, tensors):
    return net.softmax(x, net.pick(1.0, 0.5))


@_when(lambda x: x.shape and x.shape[-1] >= 8)
def _norm(net, x, tensors):
    return layer_norm(net, x)


@_may_grow
def _concatenate(net, x, tensors):
    axis = _axis(net, x)
    other = net.input_like(x, (*x.shape[:axis], net.between(1, 9), *x.shape[axis + 1 :]))
    return net.concat(net.pick([x, other], [other, x], [x, other, x]), axis)


@_when(lambda x: 1 <= len(x.shape) <= 5)
def _cut(net, x, tensors):
    def part(size):
        start = net.between(0, size - 1)
        return net.pick(slice(None), slice(None), slice(start, net.between(start + 1, size), net.pick(None, None, 2)))

    axis = _axis(net, x)
    if x.shape[axis] > 1 and net.pick(1, 0):
        first = net.between(1, x.shape[axis] - 1)
        few = x.shape[axis] <= 4
        return net.unpack(x, axis) if few else net.split(x, [first, x.shape[axis] - first], axis)
    return net.slice(x, list(map(part, x.shape)))


@_when(lambda x: len(x.shape) <= 4 and _size(x.shape) <= _MOST_VALUES)
def _pack(net, x, tensors):
    return net.pack([x, net.pick(x, None) or net.input_like(x)], net.between(0, len(x.shape)))


@_when(lambda x: 1 <= len(x.shape) <= 4 and _size(x.shape) <= _MOST_VALUES)
def _pad(net, x, tensors):
    return net.pad(x, [(net.pick(0, 0, 1), net.pick(0, 0, 2)) for _ in x.shape])


@_is_image
def _convolve(net, x, tensors):
    kernel, stride = net.pick((1, 1), (3, 3), (2, 3)), net.pick((1, 1), (1, 1), (2, 2), (3, 1))
    if not net.between(0, 4):
        return net.transposed(x, net.between(1, 9), kernel, net.pick((1, 1), (2, 2)))
    return net.conv(x, net.pick(None, net.between(1, 20)), kernel, stride, activation=net.activation(), spread=4)


@_is_image
def _resample(net, x, tensors):
    if net.pick(1, 0):
        window, stride = net.pick((2, 2), (3, 3), (1, 5)), net.pick((1, 1), (2, 2))
        return net.pool(net.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), x, window, stride, same=True)
    size = [net.pick(2 * side, net.between(1, 9)) for side in x.shape[1:3]]
    return net.resize(net.pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), x, size, half_pixel=net.pick(True, False))


_STEPS = (_binary, _binary, _function, _transpose, _transpose, _reshape, _reshape, _reduce, _matmul, _dense, _softmax)
_STEPS += (_concatenate, _cut, _pack, _pad, _convolve, _convolve, _resample)
_FLOAT_STEPS = (_float_binary, _float_function, _norm)
