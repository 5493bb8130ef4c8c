"""Folds a STABLEHLO_COMPOSITE whose operands are constants.

Its kernel would run the body in the host's own subgraph. So the body's nodes are run instead, in a sandbox.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing

from pydelegate._shim import ffi, lib
from pydelegate.delegate.context import (
    OMITTED,
    Pointer,
    TfLiteNode,
    form_of,
    inputs_of,
    is_constant,
    read_nodes,
    subgraph_outputs,
    view,
)
from pydelegate.delegate.cpu.folding import Folded, fold
from pydelegate.delegate.cpu.operators import is_pure
from pydelegate.delegate.cpu.sandbox import KernelError, Sandbox, copied


def fold_composite(context: Pointer, outer: Sandbox, node: TfLiteNode, callers: tuple[int, ...] = ()) -> Folded:
    """Return the composite's results, or nothing. `outer` holds the node, and `callers` are the bodies around it."""
    if not node.struct.builtin_data:
        return {}
    index = ffi.cast("TfLiteStablehloCompositeParams *", node.struct.builtin_data).subgraph_index
    body = ffi.new("TfLiteContext **")
    if index in callers or context.AcquireSubgraphContext(context, index, body) != lib.kTfLiteOk:
        return {}
    try:
        return _run_body(body[0], outer, node, (*callers, index))
    except KernelError:
        return {}
    finally:
        context.ReleaseSubgraphContext(context, index)


def _run_body(body: Pointer, outer: Sandbox, call: TfLiteNode, callers: tuple[int, ...]) -> Folded:
    nodes = read_nodes(body)
    with closing(Sandbox(body, nodes)) as inner:
        given = [index for index in inputs_of(nodes) if not is_constant(inner.tensors[index])]
        operands = _pair(given, inner.tensors, call.inputs, outer.tensors)
        outputs = subgraph_outputs(body, nodes)
        results = _pair(call.outputs, outer.tensors, outputs, inner.tensors)
        if operands is None or results is None or len(outputs) != len(call.outputs):
            return {}
        for index, source in operands.items():
            inner.set_constant(index, form_of(outer.tensors[source]), copied(view(outer.tensors[source])))
        made: Folded = {}
        for node in nodes:
            if not (found := _run(body, inner, node, callers)):
                return {}
            for index, (form, memory) in found.items():
                inner.set_constant(index, form, memory)
            made |= found
    return {index: made[source] for index, source in results.items()}


def _run(body: Pointer, inner: Sandbox, node: TfLiteNode, callers: tuple[int, ...]) -> Folded:
    if node.op == "STABLEHLO_COMPOSITE":
        return fold_composite(body, inner, node, callers)
    if not is_pure(node):
        return {}
    inner.prepare(node)
    return fold(inner, node)


def _pair(
    wanted: Iterable[int], tensors: Mapping[int, Pointer], offered: list[int], others: Mapping[int, Pointer]
) -> dict[int, int] | None:
    """Match tensors by type and shape, since a delegate is not told the order of a subgraph's inputs or outputs."""
    pairs = {}
    for index in set(wanted) - {OMITTED}:
        alike = {other for other in set(offered) - {OMITTED} if form_of(others[other]) == form_of(tensors[index])}
        if len(alike) != 1 or tensors[index].is_variable or others[min(alike)].sparsity:
            return None
        pairs[index] = min(alike)
    return pairs if Counter(pairs.values()) <= Counter(offered) else None
