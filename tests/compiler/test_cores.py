"""One inference on several cores: the same bytes, no race, and no loss of time."""

import numpy as np
import pytest

from pydelegate.compiler import emit, pipeline
from pydelegate.compiler.cost import program_estimate
from pydelegate.compiler.emit import link
from pydelegate.compiler.ir.layers import Elementwise, Merge, ScheduledTask, Slot
from pydelegate.compiler.ir.views import new_view
from pydelegate.compiler.passes import allocate, schedule
from pydelegate.compiler.passes.schedule import search
from pydelegate.compiler.plan.processor import host_ms, nodes_ms
from pydelegate.compiler.target import Target
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.elements import INT8
from pydelegate.npu.fields import FieldOverflowError
from pydelegate.program import Region
from pydelegate.tools.jobs import estimate_program
from synthetic.nets import Net
from tests.compiler.test_graphs import computed, random_graph
from tests.support import generators
from tests.support.cores import (
    BANDS,
    GROUPS,
    KERNELS,
    assert_same_bytes,
    chain,
    estimated_ms,
    on,
    output_bytes,
    programs,
)
from tests.support.generators import SEEDS
from tests.support.hazards import broken_as_reported
from tests.support.running import registers_of
from tests.support.targets import NO_OVERHEADS, retarget

ONE_OPERATION = [
    *(generators.conv_2d, generators.depthwise_conv_2d, generators.transpose_conv, generators.fully_connected),
    *(generators.pool("MAX_POOL_2D"), generators.pool("AVERAGE_POOL_2D"), generators.binary("ADD"), generators.mean),
    *(generators.concatenation, generators.pad, generators.resize_nearest_neighbor, generators.any_bilinear),
    *(generators.strided_slice, generators.grouped_conv, generators.transpose, generators.any_reshape),
    *(generators.batch_matmul, generators.softmax, generators.prelu, generators.reduction("REDUCE_MAX")),
]


@pytest.fixture
def eager(monkeypatch):
    """Only computing and barriers cost time, so even tiny layers are shared among the cores."""
    monkeypatch.setattr(pipeline, "refusal_for", lambda error: pytest.fail(f"a piece failed: {error!r}"))

    def barriers_take(ms, **limits):
        retarget(monkeypatch, job_ms=ms, **NO_OVERHEADS, **limits)

    barriers_take(1e-6)
    return barriers_take


def assert_clear_of_hazards(plan):
    tasks = (task for program in programs(plan) for job in registers_of(program) for task in job)
    assert [number for task in tasks for number in broken_as_reported(task)] == []


def test_random_branching_graphs_give_the_same_bytes(eager):
    shared = barriers = 0
    for seed in (seeds := SEEDS[: len(SEEDS) // 2]):
        eager((1e-6, 3e-4, 1e-3, 3e-3)[seed % 4])  # from a barrier after each layer to none
        try:
            _, plan = assert_same_bytes(random_graph(seed, computed), [GROUPS[seed % 5 > 0]])
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        shared += any(programs(plan)[0].job_cores)
        barriers += len(programs(plan)[0].submits) > 1
    assert shared > 0.8 * len(seeds) and barriers > 0.3 * len(seeds)


@pytest.mark.parametrize("build", ONE_OPERATION, ids=range(len(ONE_OPERATION)))
def test_each_kind_of_layer_gives_the_same_bytes_in_pieces(build, eager):
    shared = 0
    for seed in SEEDS[: len(SEEDS) // 8]:
        net = Net(seed, "float32" if seed % 3 == 2 else "int8")
        try:
            _, plan = assert_same_bytes(net.build(build(net)), ["0,1,2"], runs=1)
            assert_clear_of_hazards(plan)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        shared += any(any(program.job_cores) for program in programs(plan))
    assert shared


@pytest.mark.parametrize(("channels", "kernels", "size", "stride"), [(3, 16, 3, 1), (3, 32, 7, 4), (8, 8, 3, 1)])
def test_a_thin_float_layer_adds_its_terms_in_one_order_on_any_cores(channels, kernels, size, stride):
    net = Net(0, "float32")
    thin = net.conv(net.input((1, 130, 128, channels)), kernels, (size, size), (stride, stride))
    for plan in assert_same_bytes(net.build(net.conv(net.conv(thin, 64), 64)), runs=1)[1:]:
        (program,) = programs(plan)
        assert any(program.job_cores) and any("row-pairs" in task.strategies for task in program.tasks)


def nodes_by_core(plan):
    """For each submit and core, the nodes that it works on."""
    (program,) = programs(plan)
    return [[sorted({task.nodes[0] for task in job.tasks[:-1]}) for job in submit] for submit in program.submits]


def test_bands_go_through_several_layers_without_a_barrier():
    one, two, three = assert_same_bytes(BANDS)
    assert [nodes_by_core(plan) for plan in (two, three)] == [[[[0, 1, 2, 3, 4]] * count] for count in (2, 3)]
    assert estimated_ms(three) < estimated_ms(two) < estimated_ms(one)


def test_layers_of_many_weights_are_shared_by_kernels():
    one, _, three = assert_same_bytes(KERNELS)
    assert nodes_by_core(three) == [[[0]] * 3, [[1]] * 3]
    assert programs(three)[0].constants.size == programs(one)[0].constants.size


def branches(inputs):
    """Three branches of two layers, which read so many inputs between them."""
    net = Net(0, "int8")
    sources = [net.input((1, 1, 1, 768)) for _ in range(inputs)]
    firsts = (net.conv(sources[branch % inputs], 768, (1, 1)) for branch in range(3))
    return net.build(*(net.conv(first, 768, (1, 1)) for first in firsts))


def test_each_core_takes_a_branch():
    (submit,) = nodes_by_core(assert_same_bytes(branches(inputs=3), ["0,1,2"])[1])
    assert sorted(submit) == [[0, 1], [2, 3], [4, 5]]


def test_branches_whose_first_layers_merge_are_shared_as_well():
    merged, apart = (assert_same_bytes(branches(inputs), ["0,1,2"])[1] for inputs in (1, 3))
    assert [len(submit) for submit in nodes_by_core(merged)] == [3]
    assert estimated_ms(merged) <= estimated_ms(apart)


@pytest.mark.parametrize("kind", ["batch", "heads"])
def test_each_core_takes_an_entry_of_a_batch_or_a_head(kind):
    net = Net(0, "int8")
    if kind == "batch":
        result = net.conv(net.conv(net.input((3, 12, 12, 64)), 64, (7, 7)), 64, (7, 7))
    else:
        queries, keys, values = (net.input((3, 128, 64)) for _ in range(3))
        result = net.matmul(net.softmax(net.matmul(queries, keys, adj_y=True)), values)
    one, three = (estimate_program(*programs(plan)) for plan in assert_same_bytes(net.build(result), ["0,1,2"]))
    assert len(three.jobs) == 3
    assert sum(task.compute_cycles for task in three.tasks) < 1.1 * sum(task.compute_cycles for task in one.tasks)


def test_what_would_not_repay_a_barrier_stays_on_one_core():
    one, three = assert_same_bytes(chain((1, 12, 12, 16), 16, 16), ["0,1,2"])
    np.testing.assert_array_equal(programs(one)[0].commands, programs(three)[0].commands)


def test_each_core_loads_its_own_table_once():
    net = Net(0, "int8")
    (program,) = programs(assert_same_bytes(net.build(net.silu(net.conv(net.input((1, 200, 200, 32)), 16))))[2])
    assert all(sum(task.table for task in job.tasks) > 2 for job in program.jobs)
    assert [sum(task.loads_table for task in job.tasks) for job in program.jobs] == [1, 1, 1]


def test_long_stages_and_long_networks_are_cut(eager, monkeypatch):
    monkeypatch.setattr(search, "_WINDOW", 3)
    monkeypatch.setattr(search, "_LONGEST_WINDOW", 5)
    eager(3e-4, max_job_tasks=7)
    for seed in SEEDS[: len(SEEDS) // 8]:
        assert_same_bytes(random_graph(seed, computed), ["0,1,2"], runs=1)


def test_a_program_too_large_for_several_cores_runs_on_one_and_says_so(monkeypatch, capfd):
    one, three = (programs(on(cores, BANDS)[1])[0] for cores in ("auto", "0,1,2"))
    assert "one core" not in capfd.readouterr().err
    monkeypatch.setattr(link, "MAX_PROGRAM_BYTES", sum(three.sizes.values()) - 1)
    for choice in ("all", "fast"):
        np.testing.assert_array_equal(programs(on("0,1,2", BANDS, policy=choice)[1])[0].commands, one.commands)
        assert capfd.readouterr().err.count("runs on one core, since it does not compile for several: ") == 1


def priced_ms(plan):
    return program_estimate(*programs(plan), plan.settings.target).ms


def test_the_policy_claims_the_same_nodes_on_any_number_of_cores(monkeypatch):
    """Here the CPU would beat one core, and lose to three."""
    plan = on("auto", BANDS)[1]
    cpu_ms = nodes_ms(plan.graph.operations, plan.settings.target)
    retarget(monkeypatch, clock_mhz=1000 * estimated_ms(plan) / (1.5 * cpu_ms))
    one, three = (on(cores, BANDS)[1] for cores in ("auto", "0,1,2"))
    assert priced_ms(three) + host_ms(*programs(three), three.settings.target) < cpu_ms < priced_ms(one)
    assert [len(on(cores, BANDS, policy="fast")[1].refusals) for cores in ("auto", "0,1,2")] == [5, 5]


@pytest.mark.parametrize("model", [BANDS, KERNELS], ids=["bands", "kernels"])
def test_the_search_reckons_as_the_latency_model_does(model, monkeypatch):
    found = []
    monkeypatch.setattr(schedule, "find_stages", lambda *given: found.extend(search.find_stages(*given)) or found)
    ms = estimated_ms(on("0,1,2", model)[1])
    assert sum(stage.ms for stage in found) == pytest.approx(ms, rel=0.03)


def test_a_node_that_fails_only_in_emission_stays_on_the_cpu_on_any_number_of_cores(monkeypatch):
    def overflowing(conv, *others, emit_convolution=emit.emit_convolution):
        if conv.kernel[1] == 5:
            raise FieldOverflowError("planted")
        return emit_convolution(conv, *others)

    net = Net(0, "int8")
    model = net.build(net.conv(net.conv(net.input((1, 60, 60, 64)), 64), 16, (5, 5)))
    monkeypatch.setitem(emit._EMITTERS, "rk3588", emit._EMITTERS["rk3588"]._replace(convolution=overflowing))
    *_, three = assert_same_bytes(model, ["0,1,2"], runs=1, policy="fast")
    assert (list(three.refusals), programs(three)[0].job_cores) == ([1], (0, 1, 2))


def drop_barriers(monkeypatch):
    def without_barriers(*given):
        pieces = sorted(schedule.schedule(*given), key=lambda piece: piece.slot.core)
        return [piece._replace(slot=Slot(0, piece.slot.core)) for piece in pieces]

    monkeypatch.setattr(pipeline, "schedule", without_barriers)
    return KERNELS


def reuse_memory_across_cores(monkeypatch):
    monkeypatch.setattr(allocate, "_place_scratch", lambda _, *rest: allocate._first_fit(*rest))
    return BANDS


@pytest.mark.parametrize("plant", [drop_barriers, reuse_memory_across_cores])
def test_a_program_with_a_race_is_never_loaded(plant, monkeypatch, capfd):
    _, three = assert_same_bytes(plant(monkeypatch), ["0,1,2"], runs=1)
    assert len(programs(three)[0].jobs) == 1
    assert "races with task" in capfd.readouterr().err


@pytest.mark.parametrize("plant", [drop_barriers, reuse_memory_across_cores])
def test_the_simulator_refuses_a_race_too(plant, monkeypatch):
    monkeypatch.setattr(pipeline, "check_races", lambda _: None)
    with pytest.raises(RuntimeError, match=r"a race: task \d+ of core \d writes "):
        output_bytes(on("0,1,2", plant(monkeypatch))[0])


def test_a_layer_too_deep_for_a_whole_group_of_kernels_is_shared_without_a_race():
    net = Net(0, "float32")
    _, three = assert_same_bytes(net.build(net.conv(net.input((1, 7, 7, 2048)), 96)), ["0,1,2"], runs=1)
    assert len(set(programs(three)[0].job_cores)) > 1


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 8])
def test_random_graphs_of_very_deep_layers_give_the_same_bytes(seed):
    net = Net(seed, "float32" if seed % 3 else "int8")
    size = net.pick(1, 3, 5)
    inputs_to_a_kernel = net.between(9_000, 24_000) * (1 if net.dtype == "float32" else 2)
    x = net.input((1, net.between(2, 6), net.between(2, 6), min(inputs_to_a_kernel // size**2, 8000)))
    deep = net.conv(x, net.between(17, 100), (size, size))
    result = net.pick(deep, net.binary("ADD", deep, net.conv(x, deep.shape[3], (1, 1))))
    _, shared = assert_same_bytes(net.build(net.conv(result)), [GROUPS[seed % 2]], runs=1)
    assert [program.sharing_failure for program in programs(shared)] == [""]


def test_random_networks_of_real_sizes_are_never_slower():
    gains = []
    for seed in SEEDS[: len(SEEDS) // 2]:
        model = random_graph(seed, computed, sides=(12, 60))
        one, three = (estimated_ms(on(cores, model)[1]) for cores in ("auto", "0,1,2"))
        assert three <= one, seed
        gains.append(one / three)
    assert min(gains) == 1 and max(gains) > 1.5


def test_a_concatenation_within_another_is_placed_whichever_core_meets_it_first():
    """Core 0 has a part of the outer one alone."""
    inner, outer, part, other = (new_view(1, 4, channels, INT8) for channels in (32, 48, 16, 16))
    outer.storage.region = Region.OUTPUT

    def on_core(core, source, output, merge=None):
        return ScheduledTask(Elementwise.copy(source, output, merge), (), frozenset(), slot=Slot(0, core))

    into_outer, into_inner = Merge(inner.storage, outer.storage, 64, None), Merge(part.storage, inner.storage, 64, None)
    tasks = [
        on_core(0, other, inner.channel_range(0, 16)),
        on_core(0, inner.channel_range(0, 16), outer.channel_range(16, 16), into_outer),
        on_core(1, other, part),
        on_core(1, part, inner.channel_range(16, 16), into_inner),
        on_core(1, inner.channel_range(16, 16), outer.channel_range(32, 16), into_outer),
    ]
    kept, memory = allocate.allocate(tasks, [outer], Target.of(KernelDriver.RKNPU))
    assert (len(kept), memory.address(part)) == (2, (Region.OUTPUT, 128))
