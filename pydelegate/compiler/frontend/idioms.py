"""Finds the chains of nodes in which exporters spell out one operation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydelegate.compiler.ir.layers import dilated_size, leading_padding
from pydelegate.compiler.ir.values import integers
from pydelegate.compiler.ops.detection import BOXES, DEQUANTIZED, SCORES
from pydelegate.graph import DETECTION_POST_PROCESS, Graph, Operation, Tensor

RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_LONGEST_CHAIN = 6  # an upsampling of both axes

Idiom = tuple[Operation, tuple[int, ...]]  # the operation, and the nodes that it stands for, the last one first


def find_idioms(graph: Graph) -> Iterator[Idiom]:
    """Yield each chain of nodes that stands for one operation. Two chains may share nodes."""
    for first in graph.operations:
        if not first.precomputed and first.op in (*RESHAPES, "SPACE_TO_BATCH_ND"):
            chain = _chain_from(graph, first)
            if found := (_upsampling(chain) if first.op in RESHAPES else _dilated(chain)):
                yield found
        elif first.op == DETECTION_POST_PROCESS and (found := _detection_in_8_bits(graph, first)):
            yield found


def _detection_in_8_bits(graph: Graph, op: Operation) -> Idiom | None:
    """Read the boxes and the scores from before the DEQUANTIZE nodes that an int8 model has for TFLite's kernel."""
    inputs, before = list(op.inputs), dict[int, Operation]()
    for place, tensor in zip((BOXES, SCORES), op.inputs, strict=False):
        if tensor and (producer := graph.producers.get(tensor)) and producer.op == "DEQUANTIZE":
            is_private = graph.consumers[tensor] == [op] and tensor not in graph.results
            if is_private and not producer.precomputed:
                inputs[place], before[place] = producer.input(0), producer
    whole = replace(op, inputs=tuple(inputs), attributes={**op.attributes, DEQUANTIZED: tuple(before)})
    return (whole, (op.index, *{producer.index for producer in before.values()})) if before else None


def _chain_from(graph: Graph, op: Operation) -> list[Operation]:
    """Return the nodes from `op` on that each pass one result to the next alone, and otherwise read constants."""
    chain: list[Operation] = []
    while len(chain) < _LONGEST_CHAIN and len(op.outputs) == 1 and not op.output.dynamic:
        if any(tensor and tensor.data is None for tensor in op.inputs[1:]):
            break
        chain.append(op)
        readers = graph.consumers.get(op.output, [])
        if len(readers) != 1 or op.output in graph.outputs:
            break
        op = readers[0]
    return chain


def _standing_for(op: Operation, chain: Sequence[Operation], *parameters: Tensor | None) -> Idiom:
    *earlier, last = chain
    whole = replace(op, index=last.index, inputs=(chain[0].input(0), *parameters), outputs=last.outputs)
    return whole, (last.index, *(node.index for node in earlier))


def _upsampling(chain: Sequence[Operation]) -> Idiom | None:
    """Match Keras's UpSampling2D: for rows and for columns, a new axis, a TILE, and a reshape that merges it."""
    length = max(_upsampling_lengths(chain), default=0)
    # Pixel centres keep the resize's float arithmetic away from the edges between repeats.
    resize = Operation(0, "RESIZE_NEAREST_NEIGHBOR", (), (), {"half_pixel_centers": True})
    return _standing_for(resize, chain[:length]) if length else None


def _upsampling_lengths(chain: Sequence[Operation]) -> Iterator[int]:
    if not chain or len(chain[0].input(0).shape) != 4:
        return
    image, repeated = list(chain[0].input(0).shape), False
    for length, op in enumerate(chain, 1):
        if op.op == "TILE" and len(op.output.shape) == 5:
            before, after = list(op.input(0).shape), list(op.output.shape)
            axes = (a for a in (2, 3) if before[a] == 1 and _without(before, a) == _without(after, a) == image)
            if (axis := next(axes, None)) is None:
                return
            image[axis - 1] *= after[axis]
            repeated = True
        elif op.op not in RESHAPES:
            return
        elif repeated and list(op.output.shape) == image:
            yield length


def _without(shape: list[int], axis: int) -> list[int]:
    return shape[:axis] + shape[axis + 1 :]


def _dilated(chain: Sequence[Operation]) -> Idiom | None:
    """Match a convolution between SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND. In one dimension, reshapes flank it."""
    rank = len(chain[0].output.shape) if chain else 0
    length = {3: 5, 4: 3}.get(rank, 0)
    if not 0 < length <= len(chain):
        return None
    first, *inner, last = chain[:length]
    conv = inner[len(inner) // 2]
    if last.op != "BATCH_TO_SPACE_ND" or conv.op not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return None
    if conv.attributes["same_padding"] or conv.stride != (1, 1) or conv.dilation != (1, 1):
        return None
    source, result = first.input(0), last.output
    if rank == 3:
        pairs = ((first.output, conv.input(0)), (last.input(0), conv.output))
        one_row = all(image.shape == (*row.shape[:1], 1, *row.shape[1:]) for row, image in pairs)
        if not (one_row and inner[0].op in RESHAPES and inner[2].op in RESHAPES):
            return None
    if not (same_quantisation(source, first.output, conv.input(0)) and same_quantisation(conv.output, result)):
        return None

    blocks, padding, blocks_back, crops = (integers(op.input(position)) for op in (first, last) for position in (1, 2))
    fields = map(dilated_size, conv.input(1).shape[5 - rank : 3], blocks)
    axes = list(zip(source.shape[1:-1], result.shape[1:-1], fields, padding[::2], strict=True))
    valid = all(lead == 0 and outputs == size - field + 1 for size, outputs, field, lead in axes)
    same = all(outputs == size and lead == leading_padding(size, size, field, 1) for size, outputs, field, lead in axes)
    if blocks != blocks_back or any(crops[::2]) or not (valid or same):
        return None
    dilation = {"dilation_h_factor": blocks[0] if rank == 4 else 1, "dilation_w_factor": blocks[-1]}
    dilated = replace(conv, attributes={**conv.attributes, **dilation})
    return _standing_for(dilated, chain[:length], *conv.inputs[1:])


def same_quantisation(*tensors: Tensor) -> bool:
    return len({(tensor.scales.tobytes(), tensor.zero_points.tobytes()) for tensor in tensors}) == 1
