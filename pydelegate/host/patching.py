"""Changes the main subgraph of a .tflite file in its bytes, without rebuilding the file."""

import struct
from collections.abc import Collection

import numpy as np
from tflite.Model import Model

_SUBGRAPH_OUTPUTS = 8  # the field's place in its FlatBuffer vtable


def add_outputs(content: bytearray, tensors: Collection[int]) -> None:
    """Make tensors outputs, so that they outlive a run.

    TFLite's own option to preserve tensors will not do: LiteRT then gives a delegate one node at a time, and under
    tflite-runtime an ADD still writes over its input.
    """
    subgraph = Model.GetRootAs(content).Subgraphs(0)
    outputs = list(dict.fromkeys([*map(subgraph.Outputs, range(subgraph.OutputsLength())), *sorted(tensors)]))
    # The longer list goes at the end of the file, and the subgraph's field is pointed at it.
    if offset := subgraph._tab.Offset(_SUBGRAPH_OUTPUTS):
        field = subgraph._tab.Pos + offset
        content += bytes(-len(content) % 4)
        struct.pack_into("<I", content, field, len(content) - field)
        content += np.array([len(outputs), *outputs], "<i4").tobytes()
