"""Seeded single-operation models against TFLite's reference kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from pydelegate.compiler import compile_nodes
from pydelegate.compiler.ops import BY_OP
from pydelegate.compiler.rewrites.fusion import FUSED_BOUND
from pydelegate.graph import Graph
from synthetic.nets import NONE, RELU, RELU6, Net
from tests.support import generators as g
from tests.support.fused_tables import steps_from_nearest_input
from tests.support.generators import SEEDS, channels, check_each_seed, image, pair
from tests.support.running import (
    assert_matches_reference,
    both_chips,
    computing_tasks,
    delegated,
    interpreter_for,
    invoke,
    largest_difference,
    noise,
)
from tests.support.targets import NO_OVERHEADS, retarget

BOTH, SIGNED, FLOAT = None, "int8", "float32"


class Kind(NamedTuple):
    op: str
    build: Callable
    bound: int  # the promise to users; it is spelt out here so that the operator page cannot quietly loosen it
    types: str | None = BOTH  # of those with 8 bits, the ones that TFLite has a kernel for


KINDS = {
    **{op: Kind(op, g.binary(op), 1) for op in ("ADD", "SUB", "MUL")},
    **{op: Kind(op, g.extreme(op), 0) for op in ("MAXIMUM", "MINIMUM")},
    **{op: Kind(op, g.unary(op), 1) for op in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")},
    **{op: Kind(op, g.unary(op), 2) for op in ("LOGISTIC", "TANH", "HARD_SWISH")},
    **{op: Kind(op, g.function(op), 2, SIGNED) for op in ("GELU", "ELU", "EXP")},
    **{op: Kind(op, g.blocks(op), 0) for op in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")},
    **{op: Kind(op, g.reduction(op), 1, SIGNED) for op in ("MEAN", "SUM")},
    **{
        build.__name__.upper(): Kind(build.__name__.upper(), build, bound)
        for bound, builds in (
            (
                0,
                (g.pad, g.padv2, g.resize_nearest_neighbor, g.split, g.strided_slice, g.reshape, g.transpose, g.unpack),
            ),
            (
                1,
                (
                    g.conv_2d,
                    g.depthwise_conv_2d,
                    g.transpose_conv,
                    g.fully_connected,
                    g.quantize,
                    g.leaky_relu,
                    g.prelu,
                ),
            ),
            (1, (g.concatenation, g.pack)),
            (2, (g.resize_bilinear, g.softmax)),
        )
        for build in builds
    },
    "AVERAGE_POOL_2D": Kind("AVERAGE_POOL_2D", g.pool("AVERAGE_POOL_2D"), 1),
    "MAX_POOL_2D": Kind("MAX_POOL_2D", g.pool("MAX_POOL_2D"), 0),
    "REDUCE_MAX": Kind("REDUCE_MAX", g.reduction("REDUCE_MAX"), 0),
    "BATCH_MATMUL": Kind("BATCH_MATMUL", g.batch_matmul, 1, SIGNED),
    "SQUARED_DIFFERENCE": Kind("SQUARED_DIFFERENCE", g.squared_difference, 1, SIGNED),
    "DIV": Kind("DIV", g.divide, 1, "uint8"),
    "RSQRT": Kind("RSQRT", g.function("RSQRT", positive=True), 2, SIGNED),
    "SQRT": Kind("SQRT", g.function("SQRT", positive=True), 2, FLOAT),
    "ABS": Kind("ABS", g.function("ABS"), 1, SIGNED),
    "NEG": Kind("NEG", g.function("NEG"), 1, FLOAT),
    "SQUARE": Kind("SQUARE", g.function("SQUARE"), 1, FLOAT),
    **{build.__name__.upper(): Kind(build.__name__.upper(), build, 0) for build in (g.gather, g.mirror_pad, g.tile)},
    "L2_NORMALIZATION": Kind("L2_NORMALIZATION", g.l2_normalization, 3),
    "ADD_N": Kind("ADD_N", g.add_n, 2, FLOAT),
    "POW": Kind("POW", g.power, 4, FLOAT),
    "approximate GELU": Kind("GELU", g.function("GELU", Approximate=True), 2, SIGNED),
    "spatial mean": Kind("MEAN", g.mean, 1),
    "any reshape": Kind("RESHAPE", g.any_reshape, 0),
    "any bilinear resize": Kind("RESIZE_BILINEAR", g.any_bilinear, 2),
    "short rows": Kind("SOFTMAX", g.short_softmax, 2),
    "groups": Kind("CONV_2D", g.grouped_conv, 1),
    "patches": Kind("CONV_2D", g.patch_conv, 1),
    "batch": Kind("CONV_2D", g.batched_conv, 1),
    "computed weights": Kind("FULLY_CONNECTED", g.computed_dense, 1),
}


# These need half precision or computed weights.
ON_THE_CPU = {
    "rk3576": {
        "SOFTMAX",
        "short rows",
        "L2_NORMALIZATION",
        "SQUARED_DIFFERENCE",
        "DIV",
        "BATCH_MATMUL",
        "computed weights",
        "any bilinear resize",
    }
}


def cases(names, unfit_in_tflite_runtime):
    return [pytest.param(name, marks=[pytest.mark.litert] * (name in unfit_in_tflite_runtime)) for name in names]


# tflite-runtime 2.14 has no reference kernel for ELU, and its 8-bit ones for the others lie up to 255 from LiteRT's.
@pytest.mark.parametrize(
    "name", cases([name for name, kind in KINDS.items() if kind.types != FLOAT], ("ELU", "EXP", "SUM", "BATCH_MATMUL"))
)
@both_chips
def test_an_8_bit_operation_is_within_its_bound(name, chip):
    op, build, bound, dtype = KINDS[name]
    assert BY_OP[op].bound == bound
    seeds = SEEDS if chip == "rk3588" else SEEDS[: len(SEEDS) // 2]
    mostly_ran = len(check_each_seed(build, bound, dtype, seeds, chip)) >= len(seeds) / 2
    assert mostly_ran != (name in ON_THE_CPU.get(chip, ()))


@pytest.mark.parametrize("name", cases([name for name in KINDS if name != "QUANTIZE"], ("ELU",)))
def test_a_float_operation_is_within_its_bound(name):
    """On inputs that half precision holds exactly. A negation keeps a result that is only moved on the NPU."""

    def negated(net):
        outputs = KINDS[name].build(net)
        for tensor in (tensor for tensor in net.model.tensors if tensor.data is not None and tensor.dtype == FLOAT):
            tensor.data = np.asarray(tensor.data.astype(np.float16), np.float32)
        return [net.unary("NEG", output) for output in (outputs if isinstance(outputs, list) else [outputs])]

    # A float's difference is rounded, unlike an integer's, so its square is a product of two activations.
    bound = 2 if name == "SQUARED_DIFFERENCE" else KINDS[name].bound
    check_each_seed(negated, bound, FLOAT, SEEDS[: len(SEEDS) // 2], relative=True, fp16=1)


def test_conversions_run_inside_a_partition():
    check_each_seed(g.quantize_float, 1, FLOAT, fp16=1)
    check_each_seed(g.dequantize, 1, FLOAT, relative=True, fp16=1)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_convolution_without_a_bias_equals_one_with_zeros(dtype):
    """No TFLite runtime loads such a model, so the bias is taken out of the graph."""
    net = Net(0, dtype)
    output = net.conv(net.input((1, 8, 8, 20)), 24)
    net.model.operations[0][1][2].data[:] = 0
    plan = assert_matches_reference(net.build(output), 1)
    (conv,) = plan.graph.operations
    without = Graph((replace(conv, inputs=(*conv.inputs[:2], None)),), plan.graph.outputs)
    program, expected = compile_nodes(without, [0], plan.settings), plan.partitions[0].program
    assert np.array_equal(program.commands, expected.commands)
    assert np.array_equal(program.constants, expected.constants)


def residual(net):
    x = image(net, least=(4, 4))
    result = net.conv(x, channels(net), net.pick((1, 1), (3, 3)), activation=net.pick(NONE, NONE, RELU, RELU6))
    other = net.input(result.shape, scale=net.around(result.scale))
    return net.binary("ADD", *net.pick((result, other), (other, result)), net.pick(NONE, NONE, RELU, RELU6))


def activated(net):
    result = net.conv(image(net), net.pick(None, 24), activation=net.pick(NONE, NONE, RELU6))
    name = net.pick("LOGISTIC", "TANH", "HARD_SWISH", "LEAKY_RELU", "SiLU", "SiLU")
    return net.silu(result) if name == "SiLU" else net.unary(name, result, **{"Alpha": 0.1} if "RELU" in name else {})


def padded(net):
    kernel = net.pick((3, 3), (5, 3))
    x = net.pad(image(net, least=kernel), [(0, 0), pair(net, 0, 2), pair(net, 0, 2), (0, 0)])
    return net.conv(x, net.pick(None, 8), kernel, pair(net, 1, 2), same=False)


@both_chips
def test_a_folded_pad_costs_no_task_and_no_error(chip):
    for plan in check_each_seed(padded, 1, chip=chip):
        assert all(len(task.nodes) == 2 for task in computing_tasks(plan))


@both_chips
def test_silu_is_one_table(chip):
    for plan in check_each_seed(lambda net: net.silu(image(net)), 2, chip=chip):
        assert [task.nodes for task in computing_tasks(plan)] == [(0, 1)] * 2


@both_chips
def test_a_fused_addition_is_within_two_steps(chip):
    """Where the scales forbid fusing, each node is held to its own bound, on the NPU's result for the one before."""
    assert FUSED_BOUND == 2
    fused = 0
    for seed in SEEDS:
        net = Net(seed)
        output = residual(net)
        if len(delegated(net.build(output), policy="all", chip=chip)[1].partitions[0].rewritten.nodes) == 1:
            fused += 1
            check_each_seed(residual, 2, seeds=[seed], chip=chip)
        else:
            check_apart(net, output, chip)
    assert fused >= len(SEEDS) / 2


@both_chips
def test_a_fused_function_is_within_one_step_before_the_function(monkeypatch, chip):
    retarget(monkeypatch, **NO_OVERHEADS)  # or a leaky ReLU would rather run apart than upload a table
    fused = 0
    for seed in SEEDS:
        net = Net(seed)
        output = activated(net)
        ours, plan = delegated(net.build(output), policy="all", chip=chip)
        fused += len(plan.partitions[0].rewritten.nodes) == 1
        inputs = noise(ours)
        assert steps_from_nearest_input(net, output, inputs, invoke(ours, inputs)[0]) <= 2, seed
    assert fused >= 0.8 * len(SEEDS)


def check_apart(net, output, chip):
    whole, (middle,) = net.build(output), net.model.operations[0][2]
    first = replace(net.model, operations=net.model.operations[:1]).build([middle])
    rest = replace(net.model, operations=net.model.operations[1:], inputs=[*net.model.inputs, middle]).build([output])
    inputs = noise(interpreter_for(whole))
    assert_matches_reference(first, 1, inputs, chip=chip)
    between = invoke(delegated(first, policy="all", chip=chip)[0], inputs)
    ours = invoke(delegated(whole, policy="all", chip=chip)[0], inputs)
    assert largest_difference(ours, invoke(interpreter_for(rest), inputs + between)) <= 2
