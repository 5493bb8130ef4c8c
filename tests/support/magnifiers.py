"""Float models in which a later node magnifies the smallest values of an earlier one."""


def squares_summed(net, x):
    return net.reduce("SUM", net.unary("SQUARE", x), (len(x.shape) - 1,))


def l2_norm(net, x, epsilon=1e-12):
    """As TensorFlow spells it."""
    total = squares_summed(net, x)
    return net.binary("MUL", x, net.unary("RSQRT", larger(net, total, net.scalar(epsilon))))


def l2_norm_by_division(net, x):
    """As PyTorch spells it."""
    return quotient(net, x, larger(net, net.unary("SQRT", squares_summed(net, x)), net.scalar(1e-12)))


def bare_l2_norm(net, x):
    return net.binary("MUL", x, net.unary("RSQRT", squares_summed(net, x)))


def moments_norm(net, x, axis, clamp="MAXIMUM"):
    """As Flax spells it: the mean of the squares less the square of the mean, clamped at zero."""
    mean = net.reduce("MEAN", x, (axis,))
    moments = net.reduce("MEAN", net.binary("MUL", x, x), (axis,)), net.binary("MUL", mean, mean)
    variance = net.binary("SUB", *moments, activation=int(clamp == "fused"))
    if clamp == "MAXIMUM":
        variance = larger(net, net.scalar(0), variance)
    elif clamp == "RELU":
        variance = net.unary("RELU", variance)
    return net.binary(
        "MUL", net.binary("SUB", x, mean), net.unary("RSQRT", net.binary("ADD", variance, net.scalar(1e-5)))
    )


def larger(net, first, second):
    return net.model.op("MAXIMUM", [first, second], net.tensor(max(first.shape, second.shape, key=len)))


def quotient(net, x, divisor):
    return net.model.op("DIV", [x, divisor], net.tensor(x.shape))


def scaled(net, x, factor):
    return net.binary("MUL", x, net.scalar(factor))


def log_plus(net, x, epsilon):
    return net.unary("LOG", net.binary("ADD", x, net.scalar(epsilon)))


def cosine(net, x, divide):
    """The cosine between x and |x|, where `divide` gets their dot product and their two sums of squares."""
    other = net.unary("ABS", x)
    dot = net.reduce("SUM", net.binary("MUL", x, other), (len(x.shape) - 1,))
    return divide(net, dot, net.binary("MUL", squares_summed(net, x), squares_summed(net, other)))


def by_root(net, x, squares):
    return quotient(net, x, net.unary("SQRT", squares))


def by_inverse_root(net, x, squares):
    return net.binary("MUL", net.unary("RSQRT", squares), x)


def by_reciprocal(net, x, squares):
    reciprocal = net.model.op("DIV", [net.scalar(1), net.unary("SQRT", squares)], net.tensor(squares.shape))
    return net.binary("MUL", x, net.transpose(reciprocal, (0, 1, 2, 3)))


def by_power(net, x, squares):
    return net.binary("MUL", x, net.model.op("POW", [squares, net.scalar(-0.5)], net.tensor(squares.shape)))


def linear_attention(net, x):
    """Weighs x by products of tiny queries, each of which is made twice, as an exporter may leave it."""
    queries = net.unary("RELU", scaled(net, x, 1e-4))
    weights, same_weights = (net.matmul(queries, queries, adj_y=True) for _ in range(2))
    total = net.binary("ADD", net.reduce("SUM", same_weights, (3,)), net.scalar(1e-15))
    return quotient(net, net.matmul(weights, x), total)


MAGNIFIERS = {
    "linear attention": linear_attention,
    "cosine by a root": lambda net, x: cosine(net, scaled(net, x, 1e-4), by_root),
    "cosine by an inverse root": lambda net, x: cosine(net, scaled(net, x, 1e-4), by_inverse_root),
    "cosine by a reciprocal": lambda net, x: cosine(net, scaled(net, x, 1e-4), by_reciprocal),
    "cosine by a power": lambda net, x: cosine(net, scaled(net, x, 1e-4), by_power),
    "square over a small value": lambda net, x: quotient(
        net,
        net.unary("SQUARE", small := scaled(net, x, 1e-4)),
        net.binary("ADD", net.unary("ABS", small), net.scalar(1e-5)),
    ),
    "log of a softmax": lambda net, x: net.unary("LOG", net.softmax(x, 4.0)),
    "log of a sigmoid": lambda net, x: net.unary("LOG", net.unary("LOGISTIC", scaled(net, x, 8))),
    "log of a moved exponential": lambda net, x: net.unary(
        "LOG", net.transpose(net.unary("EXP", scaled(net, x, 8)), (0, 2, 1, 3))
    ),
    "log with a tiny epsilon": lambda net, x: log_plus(net, net.unary("RELU", x), 1e-10),
    "log of a softmax with an epsilon": lambda net, x: log_plus(net, net.softmax(x, 4.0), 1e-5),
    "log of one plus a tanh": lambda net, x: log_plus(net, net.unary("TANH", x), 1),
    "log of one plus an elu": lambda net, x: log_plus(net, net.unary("ELU", scaled(net, x, 2)), 1),
    "log of a negated sigmoid plus one": lambda net, x: log_plus(
        net, scaled(net, net.unary("LOGISTIC", scaled(net, x, 2)), -1), 1
    ),
    "log of a tanh's slope": lambda net, x: log_plus(
        net, net.binary("SUB", net.scalar(1), net.unary("SQUARE", net.unary("TANH", scaled(net, x, 2)))), 1e-5
    ),
    "log of a product of softmaxes": lambda net, x: net.unary(
        "LOG", net.matmul(weights := net.softmax(x, 4.0), weights, adj_y=True)
    ),
    "l2 norm": lambda net, x: l2_norm(net, scaled(net, x, 1e-4)),
    "length": lambda net, x: net.unary("SQRT", squares_summed(net, scaled(net, x, 1e-4))),
    "l2 norm by division": lambda net, x: l2_norm_by_division(net, scaled(net, x, 1e-4)),
    "bare l2 norm": lambda net, x: bare_l2_norm(net, scaled(net, x, 1e-4)),
    "bare l2 norm of less": lambda net, x: bare_l2_norm(net, scaled(net, x, 1e-5)),
    "share of tiny exponentials": lambda net, x: quotient(
        net, tiny := net.unary("EXP", net.binary("SUB", x, net.scalar(18))), net.reduce("SUM", tiny, (3,))
    ),
    "two large factors": lambda net, x: scaled(net, scaled(net, net.unary("SQUARE", scaled(net, x, 1e-4)), 1e4), 1e4),
    "huge factor": lambda net, x: scaled(net, net.unary("SQUARE", scaled(net, x, 1e-4)), 1e8),
}
