"""Random branching graphs: tiling, writing in place and reusing memory must change no byte."""

import os

import numpy as np
import pytest

from pydelegate.compiler.passes import allocate
from pydelegate.compiler.plan.grouping import group_nodes
from pydelegate.program import Region
from synthetic.nets import Net
from tests.support.running import (
    TARGETS,
    assert_matches_reference,
    computing_tasks,
    delegated,
    interpreter_for,
    invoke,
    largest_difference,
    noise,
)
from tests.support.targets import retarget
from tests.support.tools import on_cpu_only

SEEDS = range(int(os.environ.get("PYDELEGATE_TEST_SEEDS", "40")))


def alike(net, x, tensors, dimensions=4):
    return net.pick(*[other for other in tensors if other.shape[:dimensions] == x.shape[:dimensions]])


def concatenated(net, x, tensors):
    others = [alike(net, x, tensors, 3) for _ in range(net.between(1, 2))]
    same = [other if (other.scale, other.zero_point) == (x.scale, x.zero_point) else None for other in others]
    return net.concat([x, *(kept or net.rescaled_like(other, x) for kept, other in zip(same, others, strict=True))])


def branches(net, x):
    parts = [net.conv(x, net.pick(16, 32, 24, 64), net.pick((1, 1), (3, 3))) for _ in range(net.between(2, 3))]
    for part in parts:
        part.scale, part.zero_point = parts[0].scale, parts[0].zero_point
    return [*parts[1:], net.concat(parts)]


def moved(net, x, tensors):
    """Only operations that are exact, so that the whole graph is."""
    half = x.shape[3] // 2
    return net.pick(
        lambda: net.pool("MAX_POOL_2D", x, (3, 3), net.pick((1, 1), (2, 2)), same=True),
        lambda: net.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)]),
        lambda: net.resize(
            "RESIZE_NEAREST_NEIGHBOR", x, (2 * x.shape[1], 2 * x.shape[2]) if x.shape[1] < 16 else (9, 9)
        ),
        lambda: net.split(x, [x.shape[3] - half, half]) if half else x,
        lambda: net.slice(x, [slice(None)] * 3 + [slice(16 * (x.shape[3] > 16), None)]),
        lambda: net.concat([x, net.pick(*[t for t in tensors if t.shape[:3] == x.shape[:3] and t.scale == x.scale])]),
    )()


def computed(net, x, tensors):
    return net.pick(
        lambda: net.conv(x, net.pick(8, 16, 32, 40), net.pick((1, 1), (3, 3)), activation=net.activation()),
        lambda: net.conv(x, None, stride=net.pick((1, 1), (1, 1), (2, 2))),
        lambda: net.binary("ADD", net.conv(x, x.shape[3], (1, 1)), alike(net, x, tensors)),
        lambda: net.binary(net.pick("ADD", "SUB", "MUL"), x, alike(net, x, tensors), net.activation()),
        lambda: net.binary("MUL", x, net.unary("LOGISTIC", net.mean(x))),
        lambda: net.conv(net.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), net.pick(None, 16), same=False),
        lambda: net.silu(x),
        lambda: concatenated(net, x, tensors),
        lambda: branches(net, x),
        lambda: moved(net, x, tensors),
    )()


def with_cpu_nodes(net, x, tensors):
    return on_cpu_only(net, x) if net.pick(0, 0, 1) else moved(net, x, tensors)


def random_graph(seed, grow, dtype=None, sides=(6, 14)):
    net = Net(seed, dtype)
    tensors = [net.input((net.pick(1, 1, 2), net.between(*sides), net.between(*sides), net.pick(3, 16, 32, 40)))]
    for _ in range(net.between(6, 12)):
        made = grow(net, net.pick(tensors[-1], *[t for t in tensors if t.shape[3] < 200]), tensors)
        tensors += [t for t in (made if isinstance(made, list) else [made]) if t not in tensors]
    read = {tensor for operation in net.model.operations for tensor in operation[1]}
    return net.build(*[tensor for tensor in tensors[1:] if tensor not in read or net.pick(0, 0, 0, 1)])


def without_reuse(slots, lifetimes, sizes):
    return allocate._first_fit(dict.fromkeys(lifetimes, (0, len(slots))), sizes)


def test_tiling_and_memory_reuse_change_no_byte(monkeypatch):
    tasks, scratch = np.zeros(2, int), np.zeros(2, int)
    for seed in SEEDS:
        model, options = random_graph(seed, computed), {"policy": "all", "target": TARGETS[seed % 2]}
        with monkeypatch.context() as patch:
            patch.setattr(allocate, "_place_scratch", without_reuse)
            patch.setattr(allocate, "_is_merged_away", lambda *_: False)
            plain = delegated(model, **options)
        usual = delegated(model, **options)
        with monkeypatch.context() as patch:
            retarget(patch, max_input_rows=15, max_task_atoms=60, max_task_channels=64)
            tiled = delegated(model, **options)
        assert not plain[1].refusals and not usual[1].refusals and not tiled[1].refusals, seed
        for inputs in (noise(plain[0], 1), noise(plain[0], 2)):
            expected = invoke(plain[0], inputs)
            assert largest_difference(invoke(usual[0], inputs), expected) == 0, seed
            assert largest_difference(invoke(tiled[0], inputs), expected) == 0, seed
        tasks += [len(computing_tasks(plan)) for _, plan in (usual, tiled)]
        scratch += [plan.partitions[0].program.sizes[Region.SCRATCH] for _, plan in (usual, plain)]
    assert tasks[1] > 2 * tasks[0]
    assert scratch[1] > 1.3 * scratch[0]


def test_a_graph_of_exact_operations_is_exact():
    for seed in SEEDS:
        assert_matches_reference(random_graph(seed, moved), 0, target=TARGETS[seed % 2])


def test_partitions_are_the_ones_that_tflite_makes():
    for seed in SEEDS:
        model = random_graph(seed, with_cpu_nodes)
        interpreter, plan = delegated(model, policy="all")
        kernels = [op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE"]
        made = [{tensor.index for tensor in partition.outputs} for partition in plan.partitions]
        assert made == [set(kernel["outputs"]) for kernel in kernels], seed
        assert len(group_nodes(plan.graph, plan.refusals)) == len(kernels)
        inputs = noise(interpreter)
        assert largest_difference(invoke(interpreter, inputs), invoke(interpreter_for(model), inputs)) == 0, seed


@pytest.mark.parametrize(("widths", "copies"), [((32, 64, 20), 0), ((16, 32), 1), ((24, 32), 1)])
def test_a_concatenation_is_written_in_place_where_nothing_spills(widths, copies):
    """16 kernels may write 32 channels. 24 leave a gap, which one selecting convolution closes."""
    net = Net(0, "int8")
    x = net.input((1, 5, 5, 8))
    parts = [net.conv(x, width) for width in widths]
    for part in parts:
        part.scale, part.zero_point = parts[0].scale, parts[0].zero_point
    plan = assert_matches_reference(net.build(net.pool("MAX_POOL_2D", net.concat(parts), (2, 2))), 1)
    assert sum(task.nodes[0] <= len(widths) for task in computing_tasks(plan)) == len(widths) + copies
