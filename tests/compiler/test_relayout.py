"""A transpose beside a flatten takes weights that grow with the tensor, or stays on the CPU."""

import numpy as np
import pytest

from pydelegate.compiler.lower import relayout
from pydelegate.compiler.refusals import RELAYOUT_PAYS
from synthetic.relayouts import MODELS, flatten_and_transpose, unflatten
from tests.support.generators import SEEDS
from tests.support.running import assert_close, assert_matches_reference, delegated, interpreter_for, invoke, noise


def constant_bytes(plan):
    return sum(partition.program.constants.nbytes for partition in plan.partitions)


@pytest.mark.parametrize("name", MODELS)
def test_a_transpose_beside_a_flatten_takes_few_weights(name):
    plan = assert_matches_reference(MODELS[name](), 4, relative=name.endswith(("channels", "norm")), fp16=1)
    assert constant_bytes(plan) < 24 << 20


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_random_transposes_beside_flattens_are_right(seed):
    model = flatten_and_transpose(seed)
    interpreter, plan = delegated(model, policy="all", fp16=1)
    inputs = noise(interpreter)
    expected = invoke(interpreter_for(model), inputs)
    assert_close(invoke(interpreter, inputs), expected, 0.01 if expected[0].dtype == np.float32 else 2)
    assert constant_bytes(plan) < 48 << 20


def test_a_relayout_that_cannot_pay_leaves_the_transpose_on_the_cpu_and_its_reader_on_the_npu(monkeypatch):
    monkeypatch.setattr(relayout, "_WEIGHT_BUDGETS", ((1000, 0),))
    _, plan = delegated(unflatten(97, 13), policy="all")
    assert {index: refusal.rule for index, refusal in plan.refusals.items()} == {2: RELAYOUT_PAYS.text}
