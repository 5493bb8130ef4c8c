"""Every function of one value, at the edges of its domain."""

import numpy as np
import pytest

from pydelegate.compiler.ops.tables import roots_have_no_negative_operand
from pydelegate.delegate import state_of
from synthetic.nets import Net
from tests.support.pair import Pair
from tests.support.running import assert_close, assert_matches_reference, delegated, interpreter_for, invoke

pytestmark = pytest.mark.litert  # tflite-runtime lacks several of these kernels

EVERY_BYTE = np.arange(-128, 128, dtype=np.int8).reshape(1, 4, 4, 16)
FUNCTIONS = ("LOGISTIC", "TANH", "HARD_SWISH", "GELU", "ELU", "EXP", "ABS", "NEG", "SQRT", "RSQRT")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_byte_is_within_the_bound_at_any_zero_point(name):
    for seed, zero in enumerate((-128,) if "SQRT" in name else (-128, -20, 0, 127)):
        net = Net(seed, "int8")
        model = net.build(net.unary(name, net.input(EVERY_BYTE.shape, zero=zero)))
        assert_matches_reference(model, 0 if name == "NEG" else 2, [EVERY_BYTE])


def test_a_negation_of_bytes_is_the_same_after_a_convolution_and_at_the_hosts_edge():
    net = Net(0, "int8")
    x = net.input(EVERY_BYTE.shape, zero=20)
    kept = net.pool("MAX_POOL_2D", net.unary("NEG", x), (1, 1))
    assert_matches_reference(net.build(net.unary("NEG", kept)), 0, [EVERY_BYTE])
    net = Net(0, "int8")
    model = net.build(net.unary("NEG", net.conv(net.input(EVERY_BYTE.shape), 16, scale=0.5, zero=20)))
    ours, theirs = (
        invoke(each, [EVERY_BYTE])[0] for each in (delegated(model, policy="all")[0], interpreter_for(model))
    )
    assert np.abs((ours - theirs).astype(np.int8)).max() <= 1  # -128 and 127 are one step apart before the function


@pytest.mark.parametrize("name", ["SQRT", "RSQRT"])
def test_an_8_bit_root_of_a_negative_number_is_tflites_error(name):
    net = Net(0, "int8")
    interpreter, plan = delegated(net.build(net.unary(name, net.input(EVERY_BYTE.shape, zero=0))), policy="all")
    assert plan.refusals[0].rule == roots_have_no_negative_operand.text
    with pytest.raises(RuntimeError):
        invoke(interpreter, [EVERY_BYTE])


@pytest.mark.parametrize("name", [*FUNCTIONS, "SQUARE"])
@pytest.mark.parametrize("value", [0, 1e-10, -1e-10, -1e-3, 6e-5, 12, -20, 65000, -65000])
def test_a_float_function_is_near_the_cpus_at_the_edges(name, value):
    net = Net(0, "float32")
    pair = Pair(net.build(net.unary(name, net.input((1, 8)))), fp16=1)
    values = [np.full((1, 8), value, np.float32)]
    np.testing.assert_allclose(invoke(pair.ours, values), invoke(pair.cpu, values), rtol=0.01, atol=2e-4)


def test_an_inverse_root_of_a_sum_that_comes_to_zero_is_infinite():
    net = Net(0, "float32")
    pair = Pair(net.build(net.unary("RSQRT", net.binary("ADD", net.input((1, 8)), net.scalar(1)))), fp16=1)
    assert_close(invoke(pair.ours, [np.full((1, 8), -1, np.float32)]), [np.full((1, 8), np.inf)])
    assert pair.on_cpu() == [] and state_of(pair.delegate).overflows == 1
