"""Seeded models of one operation. PYDELEGATE_TEST_SEEDS sets how many each generator makes."""

import math
import os

import numpy as np

from pydelegate.compiler.refusals import HALF_PRECISION_IS_SAFE, HAS_EVIDENCE, WINDOW_FITS
from pydelegate.npu.chip import CHIPS
from synthetic.nets import NONE, Net
from tests.support.running import TARGETS, assert_matches_reference, delegated

SEEDS = range(int(os.environ.get("PYDELEGATE_TEST_SEEDS", "40")))


def lacks_evidence(model, chip):
    """Whether the chip leaves a node to the CPU, and only because nobody has shown that it can run it."""
    rules = {refusal.rule for refusal in delegated(model, policy="all", chip=chip)[1].refusals.values()}
    return bool(rules) and rules <= {HAS_EVIDENCE.text, HALF_PRECISION_IS_SAFE.text, WINDOW_FITS.text}


def check_each_seed(build, bound, dtype=None, seeds=SEEDS, chip="rk3588", **options):
    """Returns the plans of the models that the chip ran."""
    plans = []
    for seed in seeds:
        net = Net(seed, dtype)
        outputs = build(net)
        model = net.build(*(outputs if isinstance(outputs, list) else [outputs]))
        if CHIPS[chip].is_experimental and lacks_evidence(model, chip):
            continue
        try:
            plans.append(assert_matches_reference(model, bound, target=TARGETS[seed % 2], chip=chip, **options))
        except BaseException as error:
            raise AssertionError(f"seed {seed}") from error
    return plans


def channels(net):
    return net.pick(1, 3, 16, 17, 32, 33, 48, net.between(1, 100))


def image(net, least=(1, 1), most=14, depth=None):
    sizes = (net.between(size, size + most) for size in least)
    return net.input((net.pick(1, 1, 1, 2, 3), *sizes, depth or channels(net)))


def pair(net, low, high):
    first = net.between(low, high)
    return first, net.pick(first, net.between(low, high))


def any_convolution(net, kernels):
    kernel, stride = net.pick((1, 1), (3, 3), pair(net, 1, 7)), net.pick((1, 1), (2, 2), pair(net, 1, 7))
    dilation, same = net.pick((1, 1), (1, 1), pair(net, 1, 4)), net.pick(True, False)
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    x = image(net, (1, 1) if same else reach)
    # TFLite's own CONV_2D needs a bias; a test below covers the form without.
    bias, multiplier = bool(kernels) or net.pick(True, False), net.pick(1, 1, 1, 2, 3, 8)
    return net.conv(x, kernels, kernel, stride, dilation, same, net.activation(), bias, multiplier)


def conv_2d(net):
    return any_convolution(net, channels(net))


def depthwise_conv_2d(net):
    return any_convolution(net, None)


def transpose_conv(net):
    x, stride = image(net, most=6), net.pick((2, 2), pair(net, 1, 8))
    return net.transposed(
        x,
        channels(net),
        net.pick(pair(net, 1, 5), pair(net, 1, 16)),
        stride,
        net.pick(True, False),
        net.pick(True, False),
    )


def fully_connected(net):
    options = {"activation": net.activation(), "bias": net.pick(True, False)}
    if net.pick(True, False):
        return net.dense(net.input((net.pick(1, 1, 5), net.between(1, 700))), channels(net), **options)
    x = image(net, most=6)
    depth = int(np.prod(x.shape[1:]))
    return net.dense(
        net.reshape(x, (x.shape[0], depth)) if net.pick(True, False) else x, channels(net), depth, **options
    )


def binary(name):
    def build(net):
        shape = (net.pick(1, 1, 2), net.between(1, 9), net.between(1, 9), channels(net))

        def operand(make):
            own = net.pick(shape, shape, (shape[0], 1, 1, shape[3]), shape[3:], (), [net.pick(1, n) for n in shape])
            return make(tuple(own))

        first = operand(net.input)
        second = net.pick(first, *[None] * 9) or operand(net.pick(net.input, net.constant))
        return net.binary(name, *net.pick((first, second), (second, first)), net.activation())

    return build


def unary(name):
    return lambda net: net.unary(name, image(net))


def quantize(net):
    x, dtype = image(net), net.pick("uint8", "int8")
    if net.pick(True, False):
        return net.unary("QUANTIZE", x, dtype)
    return net.model.op("QUANTIZE", [x], net.tensor(x.shape, x.scale, x.zero_point - 128 * (x.dtype == "uint8"), dtype))


def leaky_relu(net):
    return net.unary("LEAKY_RELU", image(net), Alpha=net.pick(0.01, 0.1, 0.2, 0.9, 3.0))


def prelu(net):
    x = image(net)
    return net.prelu(x, net.pick((1, 1, x.shape[3]), (x.shape[3],), (1,)))


def pool(name):
    def build(net):
        window, same = net.pick((2, 2), (3, 3), pair(net, 1, 13)), net.pick(True, False)
        x = image(net, (1, 1) if same else window, most=net.pick(0, 12, 40))
        stride = net.pick((1, 1), (2, 2), window, pair(net, 1, 9))
        return net.pool(name, x, window, stride, same, net.pick(NONE, net.activation()))

    return build


def mean(net):
    x = image(net, most=net.pick(7, 20, 80), depth=net.pick(3, 16, 40))
    axes = net.pick((1, 2), (1, 2), (2, 1), (1,), (2,))
    return net.mean(x, axes, keep=net.pick(True, False), finer=net.pick(1, 0.7, 3, 10))


def concatenation(net):
    shape, axis = [net.pick(1, 2), net.between(1, 7), net.between(1, 7), channels(net)], net.pick(3, 3, -1, 0, 1, 2)
    parts = []
    for _ in range(net.between(2, 4)):
        shape[axis] = net.pick(16, 32, channels(net)) if axis in (3, -1) else net.between(1, 4)
        parts.append(net.input(shape))
        if net.dtype == "int8" or net.pick(True, False):
            parts[-1].scale, parts[-1].zero_point = parts[0].scale, parts[0].zero_point
    return net.concat(parts, axis)


def pad(net):
    amounts = [(0, 0), *([net.pick(0, 1, 1, 3) for _ in range(2)] for _ in range(2))]
    return net.pad(image(net), [*amounts, net.pick((0, 0), (0, 0), (net.between(0, 20), net.between(0, 20)))])


def padv2(net):
    return net.pad(image(net), [(0, 0), pair(net, 0, 3), pair(net, 0, 3), (0, 0)], net.between(-128, 127))


def resize_nearest_neighbor(net):
    x, factor = image(net, most=6), net.pick(2, 2, 3, 4, 1)
    height, width = x.shape[1] * factor, x.shape[2] * factor
    size = net.pick((height, width), (height, width), (max(height - 1, 1), max(width - 1, 1)), pair(net, 1, 20))
    return net.resize("RESIZE_NEAREST_NEIGHBOR", x, size, *net.pick((False, False), (True, False), (False, True)))


def resize_bilinear(net):
    if net.pick(True, False, False, False):
        return net.resize("RESIZE_BILINEAR", image(net, most=0), pair(net, 1, 12), align_corners=net.pick(True, False))
    x = image(net)
    return net.resize("RESIZE_BILINEAR", x, (2 * x.shape[1], 2 * x.shape[2]), half_pixel=net.pick(True, False))


def split(net):
    axis, count = net.pick(3, 3, 3, 1, 2), net.between(2, 3)
    sizes = net.pick([channels(net)] * count, [channels(net) for _ in range(count)])
    shape = [net.pick(1, 2), 3, 5, 20]
    shape[axis] = sum(sizes)
    return net.split(net.input(shape), sizes, axis)


def strided_slice(net):
    x = image(net)

    def cut(size):
        start = net.between(0, size - 1)
        stop, step = net.between(start + 1, size), net.pick(None, None, None, 2, 9)
        return net.pick(slice(None), slice(start, stop, step), slice(start - size, None, step))

    return net.slice(x, [cut(size) for size in x.shape])


def reshape(net):
    x = image(net)
    return net.reshape(
        x, net.pick((int(np.prod(x.shape[:3])), x.shape[3]), (x.shape[2], x.shape[0], x.shape[1], x.shape[3]))
    )


def any_shape(net, least=1, most=6):
    rank = net.between(least, most)
    return tuple(net.pick(1, 2, 3, net.between(1, 40 if rank < 4 else 9), 16 if rank < 5 else 4) for _ in range(rank))


def grouped_conv(net):
    groups, depth, kernels = net.pick(2, 3, 4, 8), net.pick(1, 2, 4, 16, 20), net.pick(1, 4, 16, 5)
    x = image(net, depth=groups * depth)
    one_group = net.tensor((*x.shape[:3], depth), x.scale, x.scale and 0)
    output = net.conv(
        one_group, groups * kernels, net.pick((1, 1), (3, 3)), pair(net, 1, 2), activation=net.activation()
    )
    net.model.operations[-1][1][0] = x
    return output


def patch_conv(net):
    side, same = net.pick((14, 14), (16, 16), (32, 32), (4, 4), pair(net, 3, 20)), net.pick(True, False)
    x = image(net, side, most=net.pick(0, 40), depth=net.pick(3, 3, 1, 16, 20))
    return net.conv(x, channels(net), side, side, same=same, activation=net.activation())


def batched_conv(net):
    x = net.input((net.between(4, 9), net.between(3, 9), net.between(3, 9), channels(net)))
    return net.conv(x, net.pick(None, 24), pair(net, 1, 3), pair(net, 1, 2), same=net.pick(True, False))


def any_bilinear(net):
    x, factor = image(net, most=9, depth=net.pick(3, 16, 21)), net.pick(3, 4, 5, 8, 16)
    size = net.pick(*[(factor * x.shape[1], factor * x.shape[2])] * 3, pair(net, 1, 40))
    return net.resize("RESIZE_BILINEAR", x, size, *net.pick((False, False), (True, False), (False, True)))


def transpose(net):
    x = net.input(any_shape(net, 2))
    return net.transpose(x, net.rng.permutation(len(x.shape)))


def any_reshape(net):
    x = net.input(any_shape(net))
    return net.reshape(x, net.factors_of(math.prod(x.shape)))


def pack(net):
    x = net.input(any_shape(net, most=4))
    parts = [x, *(net.input_like(x) for _ in range(net.between(1, 3)))]
    return net.pack(parts, net.between(0, len(x.shape)))


def unpack(net):
    x = net.input(any_shape(net, 2, 4))
    return net.unpack(x, net.between(0, len(x.shape) - 1))


def blocks(name):
    def build(net):
        side, small = net.pick(2, 2, 3, 4), (net.pick(1, 2), net.between(1, 6), net.between(1, 6))
        depth = net.pick(1, 3, 16, 24)
        shapes = [(*small, depth * side * side), (small[0], small[1] * side, small[2] * side, depth)]
        before, after = shapes if name == "DEPTH_TO_SPACE" else shapes[::-1]
        x = net.input(before)
        return net.model.op(name, [x], net.same_as(x, after), BlockSize=side)

    return build


def batch_matmul(net):
    rows, depth, columns = (net.pick(1, 16, 32, 64, net.between(1, 100)) for _ in range(3))
    batch, adjoint = net.pick((), (1,), (3,), (2, 3)), (net.pick(False, False, True), net.pick(False, True))
    first, second = (tuple(net.pick(n, n, n, 1) for n in batch) for _ in range(2))
    a = net.input((*first, *(rows, depth)[:: -1 if adjoint[0] else 1]))
    shape = (*net.pick(second, second, ()), *(depth, columns)[:: -1 if adjoint[1] else 1])
    b = net.input(shape) if net.pick(1, 1, 1, 0) else net.constant(shape, zero=net.pick(0, 0, 5))
    return net.matmul(a, b, *adjoint)


def computed_dense(net):
    x = net.input((net.between(1, 40), net.between(1, 100)))
    output = net.dense(x, channels(net), activation=net.activation(), bias=net.pick(True, False), spread=0)
    weights = net.model.operations[-1][1][1]
    weights.data = None
    net.model.inputs.append(weights)
    return output


def softmax(net):
    shape = (*any_shape(net, 0, 2), net.pick(1, 2, 16, 21, 197, net.between(1, 400)))
    return net.softmax(net.input(shape, scale=net.around(0.08)), net.pick(1.0, 1.0, 0.7, 3.0))


def short_softmax(net):
    shape = (net.pick(1, 4), net.pick(1024, 1040, 2112), net.pick(2, 5, 8, 13, 16, 16))
    return net.softmax(net.input(shape, scale=net.around(0.08)))


def reduction(name):
    def build(net):
        x = net.input(any_shape(net, most=5))
        axes = [axis for axis in range(len(x.shape)) if net.pick(True, False)] or [len(x.shape) - 1]
        return net.reduce(name, x, axes, keep=net.pick(True, False))

    return build


def extreme(name):
    def build(net):
        x = net.input(any_shape(net, most=4))
        other = net.input_like(x, net.pick(x.shape, x.shape[-1:], tuple(net.pick(1, n) for n in x.shape)))
        return net.model.op(name, net.pick([x, other], [other, x]), net.same_as(x, x.shape))

    return build


def squared_difference(net):
    x = net.input(any_shape(net, most=4))
    other = net.input(net.pick(x.shape, (*x.shape[:-1], 1)))
    scale = x.scale and net.around((x.scale + other.scale) ** 2 * 60)
    return net.model.op("SQUARED_DIFFERENCE", [x, other], net.tensor(x.shape, scale, -128))


def divide(net):
    x = net.input(any_shape(net, most=4))
    divisor = net.constant(net.pick(x.shape, x.shape[-1:], ()), zero=0)
    if x.scale:  # TFLite's kernel fails on zero, and shifts by over 31 bits where a quotient is below 1/32
        steps = net.rng.choice([*range(-31, 0), *range(1, 32)], divisor.shape)
        divisor.data = np.asarray(divisor.zero_point + steps).astype(x.dtype)
    else:
        divisor.data = np.asarray(divisor.data + np.copysign(0.5, divisor.data), np.float32)
    return net.model.op("DIV", [x, divisor], net.tensor(x.shape, x.scale and x.scale / divisor.scale / 20))


def function(name, positive=False, **options):
    def build(net):
        x = net.input(any_shape(net, most=4), zero=-128 if positive else None)
        if positive and not x.scale:
            x = net.binary("ADD", net.unary("ABS", x), net.scalar(2.0**-16))
        scale = x.scale and net.around({"RSQRT": 0.01, "SQRT": 0.015, "EXP": 0.1, "SQUARE": 0.1}.get(name, x.scale))
        return net.model.op(name, [x], net.tensor(x.shape, scale), **options)

    return build


def quantize_float(net):
    x = net.unary("NEG", net.input(any_shape(net)))
    return net.model.op("QUANTIZE", [x], net.tensor(x.shape, net.around(0.02), dtype=net.pick("uint8", "int8")))


def dequantize(net):
    x = net.input(any_shape(net), dtype=net.pick("uint8", "int8"))
    x = net.model.op("MAXIMUM", [x, x], net.same_as(x, x.shape))
    return net.unary("NEG", net.model.op("DEQUANTIZE", [x], net.tensor(x.shape)))


def gather(net):
    x = net.input(any_shape(net, most=4))
    axis = net.between(0, len(x.shape) - 1)
    size = x.shape[axis]
    scattered = net.rng.integers(0, size, net.pick((), (net.between(1, 20),), (2, 3)))
    indices = np.asarray(net.pick(scattered, scattered, np.arange(net.between(0, size - 1), size, net.between(1, 3))))
    output = net.same_as(x, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return net.model.op("GATHER", [x, net.model.integers(indices)], output, Axis=net.pick(axis, axis - len(x.shape)))


def mirror_pad(net):
    x, mode = net.input(any_shape(net, most=4)), net.between(0, 1)
    amounts = [[net.between(0, min(size - 1 + mode, 4)) for _ in range(2)] for size in x.shape]
    output = net.same_as(x, [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)])
    return net.model.op("MIRROR_PAD", [x, net.model.integers(amounts)], output, Mode=mode)


def tile(net):
    x = net.input(any_shape(net, most=4))
    times = [net.pick(1, 1, 2, 3) for _ in x.shape]
    return net.model.op("TILE", [x, net.model.integers(times)], net.same_as(x, np.multiply(x.shape, times).tolist()))


def l2_normalization(net):
    x = net.input(any_shape(net, most=4))
    return net.model.op("L2_NORMALIZATION", [x], net.tensor(x.shape, 1 / 128, 0))


def add_n(net):
    shape = any_shape(net, most=4)
    terms = [net.input(shape)] + [net.pick(net.input, net.constant)(shape) for _ in range(net.pick(1, 2, 4, 15))]
    return net.model.op("ADD_N", terms, net.tensor(shape))


def power(net):
    x, exponent = (
        net.input(any_shape(net, most=4)),
        net.pick(1, 2, 3, 4, net.between(1, 16) / 4, -net.between(1, 16) / 4),
    )
    if exponent < 0 or exponent % 1:
        x = net.binary("ADD", net.unary("ABS", x), net.scalar(0.25))
    return net.model.op("POW", [x, net.model.constant(np.array(exponent, np.float32))], net.tensor(x.shape))
