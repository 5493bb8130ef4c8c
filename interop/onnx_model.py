"""Writes model.onnx: a small classifier with random weights and MobileNetV3's blocks. It runs in onnx2tf's environment.

It also saves what ONNX Runtime gives for the photo that is its argument, and that photo as the converted model's input.
"""

import sys

import cv2
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

SIZE, CLASSES = 224, 100
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class OnnxNet:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def op(self, kind: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name := f"t{len(self.nodes)}"], **attributes))
        return name

    def weights(self, *shape: int, gain: float = 1.5) -> str:
        values = self._random.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape).astype(np.float32)
        self.constants.append(numpy_helper.from_array(values, f"w{len(self.constants)}"))
        return self.constants[-1].name

    def conv(self, x: str, inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> str:
        operands = x, self.weights(outputs, inputs // groups, size, size), self.weights(outputs, gain=0.1)
        return self.op("Conv", *operands, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)

    def block(self, x: str, channels: int) -> str:
        wide = 4 * channels
        y = self.op("HardSwish", self.conv(x, channels, wide))
        y = self.op("Relu", self.conv(y, wide, wide, 3, groups=wide))
        gate = self.op("Sigmoid", self.conv(self.op("GlobalAveragePool", y), wide, wide))
        return self.op("Add", x, self.conv(self.op("Mul", y, gate), wide, channels))


def main() -> None:
    net, x, channels = OnnxNet(), "images", 3
    for wider in (16, 32, 64):
        x, channels = net.block(net.op("Relu", net.conv(x, channels, wider, 3, stride=2)), wider), wider
    features = net.op("Flatten", net.op("GlobalAveragePool", x))
    scores = net.op("Gemm", features, net.weights(CLASSES, channels), net.weights(CLASSES, gain=0.1), transB=1)
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIZE, SIZE])]
    outputs = [helper.make_tensor_value_info(scores, TensorProto.FLOAT, [1, CLASSES])]
    graph = helper.make_graph(net.nodes, "classifier", inputs, outputs, net.constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), "model.onnx")

    pixels = cv2.resize(cv2.imread(sys.argv[1]), (SIZE, SIZE))[None, ..., ::-1]
    image = (pixels / np.float32(255) - MEAN) / STD
    (expected,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": image.transpose(0, 3, 1, 2)})
    np.savez("expected.npz", image=image, scores=expected)


if __name__ == "__main__":
    main()
