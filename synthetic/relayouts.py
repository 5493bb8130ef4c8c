"""Models that transpose what a flatten has put into the channels of a few pixels."""

import math

from synthetic.nets import Net


def unflatten(channels, side, dtype="int8"):
    """A decoder from PyTorch: a dense layer, whose result is taken for planes, and a convolution."""
    net = Net(0, dtype)
    planes = net.reshape(net.dense(net.input((1, 8)), channels * side * side, spread=0), (1, channels, side, side))
    return net.build(net.conv(net.transpose(planes, (0, 2, 3, 1)), 8))


def group_norm(side, channels, groups=32):
    """As PyTorch exports it: planes, each group flattened into one row, and back."""
    net = Net(0, "float32")
    planes = net.transpose(net.conv(net.input((1, side, side, 4)), channels, (1, 1)), (0, 3, 1, 2))
    rows = net.reshape(planes, (1, groups, channels // groups * side * side))
    centred = net.binary("SUB", rows, net.reduce("MEAN", rows, (2,)))
    variance = net.reduce("MEAN", net.binary("MUL", centred, centred), (2,))
    root = net.unary("RSQRT", net.binary("ADD", variance, net.scalar(1e-5)))
    planes = net.reshape(net.binary("MUL", centred, root), planes.shape)
    return net.build(net.conv(net.transpose(planes, (0, 2, 3, 1)), 4, (1, 1)))


def flatten_and_transpose(seed):
    """A random transpose, which has a flat row before it, after it, or on both sides."""
    net = Net(seed, "float32" if seed % 2 else "int8")
    shape = [1]
    while not 4000 < math.prod(shape) < 30_000:
        shape = [net.pick(2, 3, 7, 16, 48, 64, net.between(2, 100)) for _ in range(net.between(2, 4))]
    flat = (1, math.prod(shape))
    before, after = net.pick((flat, shape), (shape, flat), (flat, flat))
    x = net.unary("RELU", net.input(tuple(before)))
    moved = net.transpose(net.reshape(x, tuple(shape)), net.rng.permutation(len(shape)))
    moved = net.reshape(moved, flat) if after == flat else moved
    return net.build(net.binary("ADD", moved, net.input(moved.shape)))


MODELS = {
    "unflatten": lambda: unflatten(96, 16),
    "unflatten odd planes": lambda: unflatten(64, 19),
    "unflatten odd channels": lambda: unflatten(97, 13, "float32"),
    "group norm": lambda: group_norm(64, 64),
}
