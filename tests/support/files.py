"""A model that three of rocket's files share in several stages."""

from functools import cache

from synthetic.nets import Net
from tests.support.cores import on, programs


def _staged_model():
    """Layers that are shared by rows, and then two of many weights, which are shared by kernels."""
    net = Net(0, "int8")
    x = net.input((1, 160, 160, 16), zero=0)
    for kernels, stride in ((16, 1), (16, 1), (32, 4), (384, 4), (384, 1), (512, 1)):
        x = net.conv(x, kernels, (3, 3), stride=(stride, stride), zero=0, spread=0)
    return net.build(x)


STAGED = _staged_model()


@cache
def staged_program(cores="0,1,2"):
    (program,) = programs(on(cores, STAGED, target="rocket")[1])
    return program
