"""Holds a convolution and the function after it to their bound, by TFLite's own kernels."""

from dataclasses import replace

import numpy as np

from tests.support.running import interpreter_for, invoke


def steps_from_nearest_input(net, output, inputs, found):
    """How far `found` lies from TFLite's function of any value within one step of TFLite's convolution.

    `output` is the function's result. Its nodes directly follow the convolution in `net`.
    """
    operations = net.model.operations
    last = next(index for index, node in enumerate(operations) if output in node.outputs)
    first = max(index for index in range(last) if "CONV" in operations[index].name)
    (middle,) = operations[first].outputs
    layer = replace(net.model, operations=operations[: first + 1]).build([middle])
    function = replace(net.model, operations=operations[first + 1 : last + 1], inputs=[middle]).build([output])
    (sums,), limits = invoke(interpreter_for(layer), inputs), np.iinfo(middle.dtype)
    shifted = [np.clip(sums.astype(int) + step, limits.min, limits.max).astype(sums.dtype) for step in (-1, 0, 1)]
    results = np.array([invoke(interpreter_for(function), [values])[0] for values in shifted], int)
    return np.abs(results - found).min(axis=0).max()
