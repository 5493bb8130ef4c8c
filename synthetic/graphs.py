"""Writes one of the compiler's board cases as a .tflite file, so that TFLite can run it too."""

from pydelegate.graph import DETECTION_POST_PROCESS
from synthetic.models import SAME, VALID, ModelBuilder


def schema_options(attributes):
    options = {name.title().replace("_", ""): value for name, value in attributes.items()}
    if "SamePadding" in options:
        options["Padding"] = SAME if options.pop("SamePadding") else VALID
    return options


def model_of(graph):
    model, specs = ModelBuilder(), {None: None}
    for op in graph.operations:
        for tensor in (*op.inputs, *op.outputs):
            if tensor not in specs:
                scale, zero = (tensor.scales, tensor.zero_points[0]) if tensor.scales.size else (None, 0)
                specs[tensor] = model.tensor(
                    tensor.shape, tensor.dtype, scale, zero, tensor.quantized_axis, tensor.data
                )
                if tensor.data is None and tensor not in graph.producers:
                    model.inputs.append(specs[tensor])
        options = op.attributes if op.op == DETECTION_POST_PROCESS else schema_options(op.attributes)
        model.op(op.op, [specs[t] for t in op.inputs], [specs[t] for t in op.outputs], **options)
    return model.build([specs[tensor] for tensor in graph.outputs])
