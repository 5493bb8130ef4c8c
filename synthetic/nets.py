"""Networks with random weights, whose scales are chosen so that results spread over their range."""

import math

import numpy as np

from synthetic.models import SAME, VALID, ModelBuilder

NONE, RELU, RELU_N1_TO_1, RELU6 = range(4)
_BYTE_SPREAD = 74  # the standard deviation of random bytes


class Net:
    def __init__(self, seed, dtype=None, model=None):
        """With `model`, the layers are added to that subgraph."""
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype or self.pick("uint8", "int8")
        self.model = model or ModelBuilder()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def around(self, value, factor=2):
        return float(value * factor ** self.rng.uniform(-1, 1))

    def activation(self):
        return self.pick(NONE, NONE, RELU, RELU6, RELU_N1_TO_1)

    def build(self, *outputs):
        return self.model.build(list(outputs))

    def _offset(self, dtype=None):
        return 128 if (dtype or self.dtype) == "uint8" else 0

    def tensor(self, shape, scale=None, zero=None, dtype=None):
        """`zero` is signed, for both types."""
        dtype = dtype or self.dtype
        if dtype == "float32":
            return self.model.tensor(shape, dtype)
        zero = self.pick(self.between(-30, 30), self.between(-128, 127), -128) if zero is None else zero
        return self.model.tensor(shape, dtype, scale or self.around(0.04), zero + self._offset(dtype))

    def input(self, shape, **quantisation):
        self.model.inputs.append(self.tensor(shape, **quantisation))
        return self.model.inputs[-1]

    def constant(self, shape, **quantisation):
        tensor = self.tensor(shape, **quantisation)
        values = self.rng.normal(size=shape) if self.dtype == "float32" else self.rng.integers(0, 256, shape)
        tensor.data = np.asarray(values).astype(self.dtype)
        return tensor

    def scalar(self, value):
        return self.model.constant(np.float32([value]))

    def input_like(self, x, shape=None):
        self.model.inputs.append(self.same_as(x, x.shape if shape is None else shape))
        return self.model.inputs[-1]

    def same_as(self, x, shape):
        return self.model.tensor(shape, x.dtype, x.scale, x.zero_point)

    def _weighted(self, x, shape, axis, terms, bias, spread, scale=None):
        """Weights, bias and the output's scale. `spread` is how far per-channel scales lie apart; 0 for per-tensor."""
        kernels = shape[axis]
        if self.dtype == "float32":
            weights = self.model.constant((self.rng.normal(size=shape) / math.sqrt(terms)).astype(np.float32))
            return weights, self.constant((kernels,)) if bias else None, None
        scale = scale or self.around(0.05)
        largest = scale * 100 / (x.scale * math.sqrt(terms) * _BYTE_SPREAD**2) * self.around(0.7)
        if self.dtype == "uint8":
            scales, zero = np.float32(largest), self.between(118, 138) if terms > 50 else self.between(0, 255)
            values = self.rng.integers(0, 256, shape).astype(np.uint8)
        else:
            spread = self.pick(0, 4, 4, 1e4) if spread is None else spread
            scales, zero = np.float32(largest * (spread ** -self.rng.random(kernels) if spread else 1)), 0
            values = self.rng.integers(-127, 128, shape).astype(np.int8)
        weights = self.model.constant(values, scales, zero, axis)
        if not bias:
            return weights, None, scale
        units = np.float32(x.scale) * scales
        biases = np.clip(self.rng.normal(0, 30, kernels) * scale / units, -(2**30), 2**30).astype(np.int32)
        return weights, self.model.constant(biases, units), scale

    def _windowed(self, x, channels, kernel, stride, dilation, same):
        sizes = [
            -(-(size if same else size - (k - 1) * d) // s)
            for size, k, s, d in zip(x.shape[1:3], kernel, stride, dilation, strict=True)
        ]
        options = {"Padding": SAME if same else VALID, "StrideH": stride[0], "StrideW": stride[1]}
        return (x.shape[0], *sizes, channels), options

    def conv(self, x, kernels=None, kernel=(3, 3), stride=(1, 1), dilation=(1, 1), same=True, activation=NONE,
             bias=True, multiplier=1, spread=None, zero=None, scale=None):  # fmt: skip
        """Without `kernels`, depthwise."""
        depth = x.shape[3]
        if kernels:
            parts = self._weighted(x, (kernels, *kernel, depth), 0, math.prod(kernel) * depth, bias, spread, scale)
        else:
            parts = self._weighted(x, (1, *kernel, depth * multiplier), 3, math.prod(kernel), bias, spread, scale)
        shape, options = self._windowed(x, kernels or depth * multiplier, kernel, stride, dilation, same)
        options |= {
            "DilationHFactor": dilation[0],
            "DilationWFactor": dilation[1],
            "FusedActivationFunction": activation,
        }
        options |= {} if kernels else {"DepthMultiplier": multiplier}
        inputs = [x, *parts[:2]] if bias else [x, parts[0]]
        return self.model.op(
            "CONV_2D" if kernels else "DEPTHWISE_CONV_2D", inputs, self.tensor(shape, parts[2], zero), **options
        )

    def transposed(self, x, kernels, kernel, stride, same=True, bias=True):
        terms = max(math.prod(kernel) // math.prod(stride), 1) * x.shape[3]
        weights, biases, scale = self._weighted(x, (kernels, *kernel, x.shape[3]), 0, terms, bias, None)
        sizes = [n * s + (0 if same else max(k - s, 0)) for n, k, s in zip(x.shape[1:3], kernel, stride, strict=True)]
        output = self.tensor((x.shape[0], *sizes, kernels), scale)
        inputs = [self.model.integers(output.shape), weights, x] + [biases] * bias
        return self.model.op(
            "TRANSPOSE_CONV", inputs, output, Padding=SAME if same else VALID, StrideH=stride[0], StrideW=stride[1]
        )

    def dense(self, x, kernels, depth=None, activation=NONE, bias=True, spread=None):
        depth = depth or x.shape[-1]
        weights, biases, scale = self._weighted(x, (kernels, depth), 0, depth, bias, spread)
        output = self.tensor((math.prod(x.shape) // depth, kernels), scale)
        return self.model.op("FULLY_CONNECTED", [x, weights, biases], output, FusedActivationFunction=activation)

    def binary(self, name, a, b, activation=NONE, zero=None):
        scale = None
        if self.dtype != "float32":
            scale = self.around(a.scale * b.scale * 100 if name == "MUL" else a.scale + b.scale)
        output = self.tensor(np.broadcast_shapes(a.shape, b.shape), scale, zero)
        return self.model.op(name, [a, b], output, FusedActivationFunction=activation)

    def unary(self, name, x, dtype=None, **options):
        fixed = {"LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}.get(name)
        scale, zero = fixed or (x.scale and self.around(x.scale), None)
        return self.model.op(name, [x], self.tensor(x.shape, scale, zero, dtype), **options)

    def prelu(self, x, shape):
        slopes = self.constant(shape, scale=self.around(0.005, 8))
        return self.model.op("PRELU", [x, slopes], self.tensor(x.shape, x.scale and self.around(x.scale)))

    def silu(self, x):
        return self.model.op(
            "MUL", [x, self.unary("LOGISTIC", x)], self.tensor(x.shape, x.scale and self.around(x.scale))
        )

    def pool(self, name, x, window, stride=(1, 1), same=False, activation=NONE):
        shape, options = self._windowed(x, x.shape[3], window, stride, (1, 1), same)
        options |= {"FilterHeight": window[0], "FilterWidth": window[1], "FusedActivationFunction": activation}
        return self.model.op(name, [x], self.same_as(x, shape), **options)

    def mean(self, x, axes=(1, 2), keep=True, finer=1):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
        output = self.tensor(shape, x.scale and x.scale / finer, self.between(-20, 20))
        return self.model.op("MEAN", [x, self.model.integers(axes)], output, KeepDims=keep)

    def reshape(self, x, shape):
        return self.model.op("RESHAPE", [x, self.model.integers(shape)], self.same_as(x, shape))

    def factors_of(self, size, most=6):
        """A random shape of that size."""
        shape = []
        for _ in range(self.between(0, most - 1)):
            shape.append(self.pick(*(n for n in range(1, min(size, 200) + 1) if size % n == 0)))
            size //= shape[-1]
        return tuple(self.rng.permutation([*shape, size]).tolist())

    def transpose(self, x, order):
        return self.model.op("TRANSPOSE", [x, self.model.integers(order)], self.same_as(x, [x.shape[a] for a in order]))

    def pack(self, parts, axis):
        shape = (*parts[0].shape[:axis], len(parts), *parts[0].shape[axis:])
        return self.model.op("PACK", parts, self.same_as(parts[0], shape), ValuesCount=len(parts), Axis=axis)

    def unpack(self, x, axis):
        outputs = [self.same_as(x, x.shape[:axis] + x.shape[axis + 1 :]) for _ in range(x.shape[axis])]
        return self.model.op("UNPACK", [x], outputs, Num=len(outputs), Axis=axis)

    def matmul(self, a, b, adj_x=False, adj_y=False):
        rows, depth = a.shape[-2:][:: -1 if adj_x else 1]
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, b.shape[-2 if adj_y else -1])
        scale = a.scale and self.around(a.scale * b.scale * math.sqrt(depth) * _BYTE_SPREAD**2 / 20)
        return self.model.op("BATCH_MATMUL", [a, b], self.tensor(shape, scale), AdjX=adj_x, AdjY=adj_y)

    def softmax(self, x, beta=1.0):
        return self.model.op("SOFTMAX", [x], self.tensor(x.shape, 1 / 256, -128), Beta=beta)

    def reduce(self, name, x, axes, keep=True):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
        count = math.prod(x.shape[axis] for axis in axes)
        scale = x.scale and self.around(x.scale * (count if name == "SUM" else 1))
        output = self.same_as(x, shape) if name == "REDUCE_MAX" else self.tensor(shape, scale, self.between(-20, 20))
        return self.model.op(name, [x, self.model.integers(axes)], output, KeepDims=keep)

    def rescaled_like(self, x, other):
        return self.model.op("QUANTIZE", [x], self.same_as(other, x.shape))

    def concat(self, parts, axis=3):
        """int8 parts must share their quantisation; uint8 ones need not."""
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.model.op("CONCATENATION", parts, self.same_as(parts[0], shape), Axis=axis)

    def pad(self, x, amounts, value=None):
        output = self.same_as(x, [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)])
        if value is None:
            return self.model.op("PAD", [x, self.model.integers(amounts)], output)
        fill = self.model.constant(np.array([value + self._offset()], self.dtype), x.scale, x.zero_point)
        return self.model.op("PADV2", [x, self.model.integers(amounts), fill], output)

    def resize(self, name, x, size, align_corners=False, half_pixel=False):
        output = self.same_as(x, (x.shape[0], *size, x.shape[3]))
        return self.model.op(
            name, [x, self.model.integers(size)], output, AlignCorners=align_corners, HalfPixelCenters=half_pixel
        )

    def split(self, x, sizes, axis=3):
        outputs = [self.same_as(x, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes]
        if len(set(sizes)) == 1:
            return self.model.op("SPLIT", [self.model.integers(axis), x], outputs, NumSplits=len(sizes))
        return self.model.op(
            "SPLIT_V", [x, self.model.integers(sizes), self.model.integers(axis)], outputs, NumSplits=len(sizes)
        )

    def slice(self, x, cuts):
        """SLICE where it can express the Python slices, else STRIDED_SLICE."""
        ranges = [range(size)[cut] for size, cut in zip(x.shape, cuts, strict=True)]
        output, integers = self.same_as(x, map(len, ranges)), self.model.integers
        if all(cut.step is None and (cut.start or 0) >= 0 for cut in cuts):
            return self.model.op(
                "SLICE", [x, integers([r.start for r in ranges]), integers(list(map(len, ranges)))], output
            )
        bounds = [integers([getattr(cut, end) or 0 for cut in cuts]) for end in ("start", "stop")]
        masks = [
            sum(1 << axis for axis, cut in enumerate(cuts) if getattr(cut, end) is None) for end in ("start", "stop")
        ]
        inputs = [x, *bounds, integers([r.step for r in ranges])]
        return self.model.op("STRIDED_SLICE", inputs, output, BeginMask=masks[0], EndMask=masks[1])
