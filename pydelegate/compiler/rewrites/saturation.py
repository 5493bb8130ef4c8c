"""Clamps the floats that stand for int16 tensors to their ranges, as TFLite's kernels do."""

import math
from dataclasses import replace

import numpy as np

from pydelegate.compiler.ir.network import Network, Node
from pydelegate.compiler.ir.values import MAX_FLOAT16
from pydelegate.compiler.ops.activations import Saturate
from pydelegate.compiler.rewrites.peaks import own_peak, result_peak
from pydelegate.compiler.target import Target


def saturate_int16(network: Network, target: Target) -> Network:
    """Add a clamp after each node that could leave its range. The host clamps a result that only it reads."""
    changes: dict[Node, list[Node]] = {}
    for node in network.nodes:
        result = node.output
        if result.limit == math.inf or result not in network.readers:
            continue
        # As half precision rounds them: a logistic function ends at 1, and its int16 one step below.
        peak = min(result_peak(node, [own_peak(value) for value in node.inputs]), MAX_FLOAT16)
        if np.float16(peak) > np.float16(result.limit):
            unclamped = result.like(result.shape)
            clamp = replace(node, op=Saturate(result.limit), inputs=(unclamped,), strategies=())
            changes[node] = [replace(node, outputs=(unclamped,)), clamp]
    return network.replaced(changes)
