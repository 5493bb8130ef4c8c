"""8-bit attention as each exporter spells it, calibrated on its own inputs, beside the float arithmetic."""

import numpy as np

from synthetic.nets import Net


class Calibrated:
    """Builds nodes whose ranges are those of their float values, as a converter would. It keeps those values."""

    def __init__(self, seed=0):
        self.net, self.floats, self.inputs = Net(seed, "int8"), {}, []

    def _tensor(self, values):
        low, high = min(values.min(), 0), max(values.max(), 0)
        scale = float(np.float32((high - low) / 255))
        return self.net.tensor(values.shape, scale, int(np.rint(-128 - low / scale)))

    def _stored(self, values):
        tensor = self._tensor(values)
        stored = np.clip(np.rint(values / tensor.scale) + tensor.zero_point, -128, 127)
        return self._noted(tensor, (stored - tensor.zero_point) * tensor.scale), stored.astype(np.int8)

    def _noted(self, tensor, values):
        self.floats[id(tensor)] = values
        return tensor

    def __getitem__(self, tensor):
        return self.floats[id(tensor)]

    def input(self, values):
        tensor, stored = self._stored(values)
        self.net.model.inputs.append(tensor)
        self.inputs.append(stored)
        return tensor

    def constant(self, values):
        tensor, tensor.data = self._stored(np.asarray(values))
        return tensor

    def op(self, name, inputs, values, like=None, **options):
        result = self._tensor(values if like is None else like)
        result.shape = values.shape
        return self._noted(self.net.model.op(name, inputs, result, **options), values)

    def times(self, x, factor):
        number = self.constant([factor])
        return self.op("MUL", [x, number], self[x] * self[number])

    def plus(self, x, other):
        return self.op("ADD", [x, other], self[x] + self[other])

    def matmul(self, a, b, adj_y=False):
        return self.op("BATCH_MATMUL", [a, b], self[a] @ (self[b].swapaxes(-1, -2) if adj_y else self[b]), AdjY=adj_y)

    def dense_by_head(self, firsts, seconds):
        """A FULLY_CONNECTED for each pair, all with one range, and then a PACK."""
        results = [self[a] @ self[b].T for a, b in zip(firsts, seconds, strict=True)]
        whole = np.stack(results)
        parts = [
            self.op("FULLY_CONNECTED", [a, b, None], result, like=whole)
            for a, b, result in zip(firsts, seconds, results, strict=True)
        ]
        return self._noted(self.net.pack(parts, 0), whole)

    def softmax(self, x, beta=1.0):
        powers = np.exp(beta * (self[x] - self[x].max(-1, keepdims=True)))
        return self._noted(self.net.softmax(x, beta), powers / powers.sum(-1, keepdims=True))

    def reshape(self, x, shape):
        return self._noted(self.net.reshape(x, shape), self[x].reshape(shape))

    def transpose(self, x, order):
        return self._noted(self.net.transpose(x, order), self[x].transpose(order))

    def heads(self, x):
        parts = zip(self.net.split(x, [1] * x.shape[0], 0), self[x], strict=True)
        return [self.reshape(self._noted(part, values), values.shape) for part, values in parts]


# Each takes stacks of queries, keys and values, [head, token, channel], and gives such a stack.


def scaled_before(c, queries, keys, values):
    """PyTorch's scaled_dot_product_attention, from tensors whose heads lie side by side."""
    root = queries.shape[-1] ** -0.25
    q, k, v = (c.transpose(c.input(x.transpose(1, 0, 2)), (1, 0, 2)) for x in (queries, keys, values))
    scores = c.matmul(c.times(q, root), c.transpose(c.times(k, root), (0, 2, 1)))
    return c.matmul(c.reshape(c.softmax(c.reshape(scores, (1, *scores.shape))), scores.shape), v)


def scaled_after(c, queries, keys, values):
    scores = c.times(c.matmul(c.input(queries), c.input(keys), adj_y=True), queries.shape[-1] ** -0.5)
    return c.matmul(c.softmax(scores), c.input(values))


def einsum(c, queries, keys, values):
    """Keras, whose products have a row for each key."""
    scores = c.transpose(c.matmul(c.input(keys), c.input(queries), adj_y=True), (0, 2, 1))
    weights = c.transpose(c.softmax(scores, queries.shape[-1] ** -0.5), (0, 2, 1))
    return c.transpose(c.matmul(c.input(values.transpose(0, 2, 1)), weights), (0, 2, 1))


def by_head(c, queries, keys, values):
    """onnx2tf, as in YOLO11."""
    scores = c.dense_by_head(c.heads(c.input(queries)), c.heads(c.input(keys)))
    weights = c.transpose(c.softmax(c.times(scores, queries.shape[-1] ** -0.5)), (0, 2, 1))
    rows = [c.transpose(each, (1, 0)) for each in c.heads(weights)]
    return c.transpose(c.dense_by_head(c.heads(c.input(values.transpose(0, 2, 1))), rows), (0, 2, 1))


def shared_keys(c, queries, keys, values):
    """Multi-query attention."""
    scores = c.matmul(c.input(queries), c.input(keys[:1]), adj_y=True)
    return c.matmul(c.softmax(scores, queries.shape[-1] ** -0.5), c.input(values[:1]))


def with_bias(c, queries, keys, values):
    scores = c.matmul(c.times(c.input(queries), queries.shape[-1] ** -0.5), c.input(keys), adj_y=True)
    return c.matmul(c.softmax(c.plus(scores, c.constant(c.net.rng.normal(size=scores.shape[1:])))), c.input(values))


def with_open_mask(c, queries, keys, values):
    """Hugging Face's, which adds a mask even where it closes nothing."""
    scores = c.matmul(c.input(queries), c.input(keys), adj_y=True)
    zeros = c.net.model.constant(np.full((1, 1, *scores.shape[1:]), -128, np.int8), 1e-6, -128)
    weights = c.softmax(c.op("ADD", [scores, zeros], c[scores][None]), queries.shape[-1] ** -0.5)
    return c.matmul(c.reshape(weights, scores.shape), c.input(values))


SPELLINGS = (scaled_before, scaled_after, einsum, by_head, shared_keys, with_bias, with_open_mask)


def random_operands(rng, heads, queries, keys, depth, width, spread):
    """The scores' deviation is about `spread`. Each tensor is off centre, so that it gets a zero point."""
    shapes = ((queries, depth), (keys, depth), (keys, width))
    q, k, v = (rng.normal(rng.uniform(-0.7, 0.7), 1, (heads, *shape)) for shape in shapes)
    return q * spread, k, v
