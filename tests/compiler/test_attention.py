"""Attention in 8 bits as one block: what it matches, and how near it is to float arithmetic."""

from dataclasses import replace

import numpy as np
import pytest

from pydelegate.compiler import pipeline, plan_graph
from pydelegate.compiler.cost import program_estimate
from pydelegate.compiler.ops import attention as block
from pydelegate.compiler.ops.attention import Attention, AttentionBlock, Probabilities
from pydelegate.compiler.ops.softmax import Softmax
from pydelegate.compiler.rewrites import attention as finding
from pydelegate.tools.compare import compare_on
from tests.support import attention
from tests.support.attention import SPELLINGS, Calibrated, random_operands
from tests.support.running import assert_matches_reference, delegated, interpreter_for, invoke
from tests.support.shared import SHARED, needs_shared

OPTIONS = {"policy": "all", "target": "rknpu"}


def operators(plan, kind):
    return [node.op for part in plan.partitions for node in part.rewritten.nodes if isinstance(node.op, kind)]


def errors_in_steps(spelling, operands, **options):
    """Ours and TFLite's, against float arithmetic on the same 8-bit inputs."""
    c = Calibrated()
    result = spelling(c, *operands)
    model = c.net.build(result)
    ours, plan = delegated(model, **OPTIONS | options)
    assert not plan.refusals and not operators(plan, Softmax)
    assert {len(op.operands) for op in operators(plan, Attention)} == {2 if spelling is attention.with_bias else 3}
    exact = c[result] / result.scale + result.zero_point
    return [np.abs(invoke(each, c.inputs)[0] - exact) for each in (ours, interpreter_for(model))]


def assert_no_further(ours, theirs):
    assert ours.mean() <= theirs.mean() and ours.max() <= theirs.max()


@pytest.mark.parametrize("spread", [0.3, 2, 6])
@pytest.mark.parametrize("spelling", [each for each in SPELLINGS if each is not attention.by_head])
def test_each_spelling_is_one_block_and_no_further_from_floats_than_tflite(spelling, spread):
    rng = np.random.default_rng(int(spread))
    sizes = (*rng.integers(150, 200, 2), *rng.choice([8, 24, 32, 64], 2))
    ours, theirs = errors_in_steps(spelling, random_operands(rng, 2, *sizes, spread))
    assert_no_further(ours, theirs)
    assert spelling is attention.with_bias or ours.max() < 1


@pytest.mark.parametrize("spread", [0.3, 2])
def test_heads_with_products_of_their_own_keep_the_rounding_of_their_probabilities(spread):
    """So an 8-bit YOLO11 stays as near to the CPU as tests/test_yolo_drift.py asks."""
    c = Calibrated()
    result = attention.by_head(c, *random_operands(c.net.rng, 2, 200, 210, 32, 64, spread))
    ours, plan = delegated(model := c.net.build(result), **OPTIONS)
    assert [len(op.parts) for op in operators(plan, Probabilities)] == [2]
    found, expected = (invoke(each, c.inputs)[0].astype(float) for each in (ours, interpreter_for(model)))
    exact = c[result] / result.scale + result.zero_point
    assert np.abs(found - expected).mean() < 0.7 * np.abs(exact - expected).mean()
    assert np.abs(found - exact).mean() <= 1.01 * np.abs(expected - exact).mean()


@pytest.mark.parametrize("lead", [6.5, 8, 10])
def test_many_faint_keys_keep_their_weight_beside_a_strong_one(lead):
    """Each faint key has under 1/510 of the strong one's weight, so exponentials of 8 bits would drop them all."""
    rng = np.random.default_rng(0)
    queries, keys, values = random_operands(rng, 1, 60, 1500, 16, 16, 0.3)
    queries[..., 0], keys[..., 0], keys[:, 0, 0] = 4, 0, lead
    ours, theirs = errors_in_steps(attention.scaled_after, (queries, keys, values))
    assert_no_further(ours, theirs)
    assert ours.max() < 1.5


@pytest.mark.parametrize("shift", [-300, 300])
def test_scores_far_from_zero_lose_nothing_to_the_rounding_of_their_maximum(shift):
    queries, keys, values = random_operands(np.random.default_rng(0), 1, 150, 200, 16, 16, 2)
    queries[..., :4], keys[..., :4] = 12, shift / 12
    ours, _ = errors_in_steps(attention.scaled_after, (queries, keys, values))
    assert ours.max() < 1


@pytest.mark.parametrize(("queries", "keys", "target"), [(1, 333, "rocket"), (13, 5, "rknpu"), (521, 1100, "rknpu")])
def test_odd_sizes(queries, keys, target, monkeypatch):
    monkeypatch.setattr(finding._Times, "of", lambda _, nodes: [1] * len(nodes))  # so that the block always wins
    operands = random_operands(np.random.default_rng(1), 2, queries, keys, 20, 56, 2)
    assert errors_in_steps(attention.scaled_after, operands, target=target)[0].max() < 1


def test_three_cores_each_take_a_head_with_no_barrier_and_give_the_same_bytes():
    c = Calibrated()
    model = c.net.build(attention.scaled_before(c, *random_operands(c.net.rng, 3, 197, 197, 64, 64, 2)))
    (one, _), (three, plan) = delegated(model, **OPTIONS), delegated(model, **OPTIONS, cores="0,1,2")
    assert list(plan.partitions[0].program.job_cores) == [0, 1, 2]
    np.testing.assert_array_equal(invoke(one, c.inputs), invoke(three, c.inputs))


def test_a_table_that_holds_the_exponentials_too_is_uploaded_once_and_changes_no_byte(monkeypatch):
    c = Calibrated()
    queries, keys, values = random_operands(c.net.rng, 1, 150, 150, 16, 32, 4)
    x = attention.scaled_after(c, queries, keys, 8 * values)  # so that some lie below the shared table's start
    first = c.op("HARD_SWISH", [x], np.maximum(c[x], -0.4))
    model = c.net.build(c.plus(first, c.op("HARD_SWISH", [first], c[first])))

    def run():
        interpreter, plan = delegated(model, **OPTIONS)
        return invoke(interpreter, c.inputs), sum(task.loads_table for task in plan.partitions[0].program.tasks)

    paired, uploads = run()
    monkeypatch.setattr(pipeline, "pair_tables", lambda layers, target: layers)
    unpaired, more_uploads = run()
    np.testing.assert_array_equal(paired, unpaired)
    assert (uploads, more_uploads) == (1, 2)


def also_an_output(c, scores, values):
    return c.matmul(weights := c.softmax(scores), values), weights


def summed_over_queries(c, scores, values):
    return (c.matmul(c.transpose(c.softmax(scores), (0, 2, 1)), values),)


def times_themselves(c, scores, _):
    return (c.matmul(weights := c.softmax(scores), weights, adj_y=True),)


def heads_swapped_with_rows(c, scores, values):
    return (c.matmul(c.reshape(c.transpose(c.softmax(scores), (1, 0, 2)), scores.shape), values),)


@pytest.mark.parametrize("ending", [also_an_output, summed_over_queries, times_themselves, heads_swapped_with_rows])
def test_what_only_looks_like_attention_keeps_its_probabilities(ending):
    c = Calibrated()
    queries, keys, values = map(c.input, random_operands(c.net.rng, 2, 40, 40, 16, 16, 0.5))
    model = c.net.build(*ending(c, c.matmul(queries, keys, adj_y=True), values))
    assert not operators(assert_matches_reference(model, 8, c.inputs, target="rknpu"), Attention)


def test_scores_that_something_else_reads_are_stored():
    c = Calibrated()
    queries, keys, values = map(c.input, random_operands(c.net.rng, 2, 90, 90, 16, 16, 0.5))
    scores = c.matmul(queries, keys, adj_y=True)
    plan = delegated(c.net.build(c.matmul(c.softmax(scores), values), scores), **OPTIONS)[1]
    assert [len(op.operands) for op in operators(plan, Attention)] == [2]


def test_the_block_is_taken_only_where_it_is_quicker():
    def plans(tokens, depth):
        c = Calibrated()
        model = c.net.build(attention.scaled_after(c, *random_operands(c.net.rng, 2, tokens, tokens, depth, depth, 1)))
        plan = delegated(model, **OPTIONS)[1]
        apart = replace(plan.settings.target, turned_off=frozenset({block.ATTENTION.name}))
        return plan, plan_graph(plan.graph, replace(plan.settings, target=apart))

    fused, apart = (program_estimate(p.partitions[0].program, p.settings.target).ms for p in plans(300, 32))
    assert fused < 0.7 * apart
    assert not operators(plans(16, 1024)[0], Attention)


@needs_shared
@pytest.mark.litert
@pytest.mark.parametrize("name", ["deit_tiny_int8", "whisper_tiny_encoder_int8"])
def test_on_rocket_the_products_stay_on_the_npu_while_the_cpu_takes_the_softmax(name):
    plan = delegated(SHARED / "corpus" / "recent" / f"{name}.tflite", target="rocket")[1]
    on_cpu = {op.op for op in plan.graph.operations if op.index in plan.refusals}
    claimed = {op.op for part in plan.partitions for op in part.operations}
    assert "SOFTMAX" in on_cpu and "BATCH_MATMUL" in claimed


def compared(tmp_path, spelling):
    c = Calibrated()
    path = tmp_path / "attention.tflite"
    path.write_bytes(c.net.build(spelling(c, *random_operands(c.net.rng, 2, 150, 170, 32, 32, 2))))
    options = {"device": "sim", **OPTIONS}
    feed = {details["index"]: x for details, x in zip(interpreter_for(path).get_input_details(), c.inputs, strict=True)}
    return compare_on(path, [feed], options, delegated(path, **OPTIONS)[1])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_compare_holds_the_whole_block_to_exact_arithmetic(spelling, tmp_path):
    result = compared(tmp_path, spelling)
    softmax = next(layer.index for layer in result.layers if layer.op == "SOFTMAX")
    blocks = [layer for layer in result.layers if layer.fused_with and softmax in (layer.index, *layer.fused_with)]
    assert result.passed and blocks
    assert all("exact arithmetic" in layer.note and layer.isolated.max <= 1 for layer in blocks)


@pytest.mark.parametrize("fault", ["gain", "sums"])
def test_compare_finds_a_block_that_is_a_few_percent_off(fault, tmp_path, monkeypatch):
    if fault == "gain":
        exponential = block._exponential
        monkeypatch.setattr(block, "_exponential", lambda gain, keys: exponential(1.05 * gain, keys))
    else:
        monkeypatch.setattr(block, "constant_view", lambda v, e, view=block.constant_view: view(1.04 * v, e))
    assert not compared(tmp_path, attention.scaled_after).passed


@needs_shared
@pytest.mark.litert
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("deit_tiny_int8", [3] * 12),
        ("whisper_tiny_encoder_int8", [3] * 4),
        ("yolo11n_640_int8", [4]),
        ("minilm_2_layers_int8", [2] * 2),
    ],
)
def test_real_exports_match(name, inputs):
    plan = delegated(SHARED / "corpus" / "recent" / f"{name}.tflite", target="rknpu")[1]
    nodes = [node for part in plan.partitions for node in part.rewritten.nodes]
    assert [len(node.inputs) for node in nodes if isinstance(node.op, AttentionBlock)] == inputs
