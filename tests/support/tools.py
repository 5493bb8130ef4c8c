"""Runs the reporting commands, and builds small models for them."""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pydelegate.cli import main
from pydelegate.npu.commands import WORD_BYTES, write
from pydelegate.streams.capture import load_capture, save_capture
from synthetic.models import build_model
from synthetic.nets import Net
from tests.support.shared import ROOT

OPTIONS = {"device": "sim", "policy": "all", "threads": "1"}
FLAGS = ("-o", ";".join(f"{key}:{value}" for key, value in OPTIONS.items()))
SMALL_CAPTURE = ROOT / "tests" / "captures" / "conv3x3_same.npz"


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)

    def is_mistake(self, cause):
        return (self.status, self.out, self.err.count("\n"), cause in self.err) == (2, "", 1, True)


def command(capture, *arguments):
    """`capture` is pytest's capsys or capfd."""
    status = main([str(argument) for argument in arguments])
    return Ran(status, *capture.readouterr())


def saved(folder, net, *outputs):
    path = folder / "model.tflite"
    path.write_bytes(net.build(*outputs))
    return path


def residual_model(folder):
    """Convolutions 0, 1, 2 and 4, of which 2 is fused with the ADD that is node 3."""
    net = Net(0, "int8")
    trunk = net.conv(net.input((1, 8, 8, 16), zero=0), 16, zero=0, spread=4)
    branch = net.conv(net.conv(trunk, zero=0, spread=4), 16, (1, 1), zero=0, spread=4)
    return saved(folder, net, net.conv(net.binary("ADD", trunk, branch, zero=0), 8, zero=0, spread=4))


def softmax(net, x):
    return net.softmax(x)


def on_cpu_only(net, x):
    return net.model.op("REVERSE_V2", [x, net.model.integers([1])], net.same_as(x, x.shape))


def cut_model(folder, name="scores"):
    """Two partitions of one convolution each, cut by a REVERSE_V2 whose result has this name."""
    net = Net(0, "int8")
    middle = on_cpu_only(net, net.conv(net.input((1, 8, 8, 16)), 32))
    middle.name = name
    return saved(folder, net, net.conv(middle, 8, (1, 1)))


def loop_model(folder, turns=3):
    """All its work is one convolution in the body of a WHILE."""

    def subgraph():
        net = Net(0, "int8")
        return net, net.model.input((1,), "int32"), net.input((1, 16, 16, 16), scale=0.05, zero=0)

    main, count, image = subgraph()  # noise starts the count at 1
    results = [main.model.tensor((1,), "int32"), main.same_as(image, image.shape)]
    main.model.op("WHILE", [count, image], results, CondSubgraphIndex=1, BodySubgraphIndex=2)
    condition, count, _ = subgraph()
    more = condition.model.op(
        "LESS", [count, condition.model.integers([1 + turns])], condition.model.tensor((1,), "bool")
    )
    body, count, image = subgraph()
    count = body.model.op("ADD", [count, body.model.integers([1])], body.model.tensor((1,), "int32"))
    image = body.conv(image, 16, scale=0.05, zero=0)
    path = folder / "model.tflite"
    path.write_bytes(build_model([(main.model, results), (condition.model, [more]), (body.model, [count, image])]))
    return path


def float_model(folder):
    net = Net(0, "float32")
    return saved(folder, net, net.reshape(net.conv(net.input((1, 8, 8, 8)), 8), (1, 64, 1, 8)))


def saved_capture(folder, capture):
    path = folder / "changed.npz"
    with path.open("wb") as file:
        save_capture(capture, file)
    return path


def capture_with_field(folder, register, **fields):
    """SMALL_CAPTURE, with some fields of one register changed."""
    capture = load_capture(SMALL_CAPTURE)
    stream = capture.jobs[0][0]
    words = capture.words(stream)
    position = max(index for index, word in enumerate(words) if word & 0xFFFF == register.address)
    value = register.pack(**vars(register.unpack(words[position] >> 16)) | fields)
    buffers = []
    for buffer in capture.buffers:
        data, start = buffer.data.copy(), stream.address + position * WORD_BYTES - buffer.address
        if 0 <= start < data.size:
            data[start : start + WORD_BYTES] = np.array([write(register, value)], "<u8").view(np.uint8)
        buffers.append(replace(buffer, data=data))
    return saved_capture(folder, replace(capture, buffers=tuple(buffers)))
