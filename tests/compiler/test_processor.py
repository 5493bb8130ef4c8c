"""The model of the CPU tells TFLite's plain loops from its vector kernels. `make bench` times them all."""

import pytest

from benchmarks.kinds import one_node_model
from pydelegate.compiler.plan.processor import four_core_gain, node_ms, nodes_ms
from pydelegate.compiler.target import Target
from pydelegate.npu.commands import KernelDriver
from tests.support.running import delegated
from tests.support.shared import corpus_model, needs_shared

pytestmark = pytest.mark.litert


def only_node(kind, dtype):
    (op,) = delegated(one_node_model(kind, dtype), keep_on_cpu="0")[1].graph.operations
    return op


@pytest.mark.parametrize(
    ("slow", "quick"),
    [
        (("CONV_2D 3x3", "int16"), ("CONV_2D 3x3", "int8")),
        (("TRANSPOSE_CONV", "int16"), ("TRANSPOSE_CONV", "int8")),
        (("MUL", "int16"), ("MUL", "int8")),
        (("MAX_POOL_2D", "int16"), ("MAX_POOL_2D", "int8")),
        (("PRELU", "int8"), ("PRELU", "float32")),
        (("GATHER of channels", "int8"), ("GATHER of rows", "int8")),
    ],
)
def test_a_plain_loop_is_ten_times_slower_and_gains_nothing_from_threads(slow, quick):
    slow, quick = only_node(*slow), only_node(*quick)
    target = Target.of(KernelDriver.ROCKET)
    assert node_ms(slow, target) > 10 * node_ms(quick, target)
    assert (four_core_gain(slow), four_core_gain(quick)) == (1, 3)


def test_the_default_policy_claims_an_int16_layer_that_it_leaves_in_int8():
    plans = [delegated(one_node_model("DEPTHWISE_CONV_2D", dtype), fp16=1)[1] for dtype in ("int8", "int16")]
    assert [len(plan.partitions) for plan in plans] == [0, 1]


@needs_shared
@pytest.mark.parametrize(
    "name, board_ms",
    [("mobilenet_v1_1.0_224_quant", 72), ("mobilenet_v2_1.0_224_quant", 45), ("tf2_mobilenet_v2_1.0_224_ptq", 45)],
)
def test_the_rk3576s_cpu_takes_its_published_times_and_gains_nothing_from_int8(name, board_ms):
    _, plan = delegated(corpus_model(name), chip="rk3576")
    assert nodes_ms(plan.graph.operations, plan.settings.target) == pytest.approx(board_ms, rel=0.2)
