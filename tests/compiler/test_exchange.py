"""One inference in several of rocket's files: the same bytes, and no loss of time."""

import numpy as np
import pytest

from pydelegate.compiler import cost, host_cost, pipeline
from pydelegate.compiler.emit import exchange
from pydelegate.compiler.plan.processor import host_ms
from pydelegate.program import HOST, Region, buffer_bytes
from synthetic.nets import Net
from tests.compiler.test_cores import ONE_OPERATION, drop_barriers
from tests.compiler.test_graphs import computed, random_graph
from tests.support.cores import GROUPS, assert_same_bytes, chain, on, programs
from tests.support.files import STAGED, staged_program
from tests.support.generators import SEEDS
from tests.support.hosts import DEMO_MODEL
from tests.support.targets import NO_OVERHEADS, retarget


@pytest.fixture
def eager(monkeypatch):
    """The host takes no time, so even tiny layers are shared, and every gap parts two sections."""
    monkeypatch.setattr(pipeline, "refusal_for", lambda error: pytest.fail(f"a piece failed: {error!r}"))
    monkeypatch.setattr(exchange, "_LEAST_GAP", 0)
    return lambda ms, **limits: retarget(monkeypatch, job_ms=ms, cpu_speed=1e6, **NO_OVERHEADS, **limits)


def copies_between_files(program):
    copies = (copy for own in program.exchange.handovers for copy in own) if program.exchange else ()
    return [copy for copy in copies if HOST not in (copy.source.file, copy.destination.file)]


def whole_ms(plan):
    target = plan.settings.target
    return sum(cost.program_estimate(program, target).ms + host_ms(program, target) for program in programs(plan))


def test_random_branching_graphs_give_the_same_bytes(eager):
    copying = renumbered = 0
    for seed in (seeds := SEEDS[: len(SEEDS) // 5]):
        eager((1e-6, 1e-3, 5e-3)[seed % 3], **({"max_job_tasks": 3} if seed % 2 else {}))
        try:
            _, plan = assert_same_bytes(random_graph(seed, computed), [GROUPS[seed % 5 > 0]], target="rocket")
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        copying += bool(copies_between_files(programs(plan)[0]))
        renumbered += any(job.core != job.file for job in programs(plan)[0].jobs)
    assert copying > 0.4 * len(seeds) and renumbered


@pytest.mark.parametrize("build", ONE_OPERATION, ids=range(len(ONE_OPERATION)))
def test_each_kind_of_layer_gives_the_same_bytes_in_files(build, eager):
    eager(1e-6)
    for seed in SEEDS[: len(SEEDS) // 16]:
        net = Net(seed, "float32" if seed % 2 else "int8")
        assert_same_bytes(net.build(build(net)), ["0,1,2"], runs=1, target="rocket")


def test_the_demo_gives_the_same_bytes_sooner():
    one, two, three = assert_same_bytes(DEMO_MODEL, target="rocket", policy="fast")
    assert [programs(plan)[0].files for plan in (one, two, three)] == [1, 2, 3]
    assert whole_ms(three) < whole_ms(two) < whole_ms(one)


def test_each_band_gets_only_its_part_of_the_input():
    (program,) = programs(on("0,1,2", chain((1, 200, 200, 16), 32, 32), target="rocket")[1])
    (inputs, _), whole = program.exchange.handovers, program.sizes[Region.INPUT]
    held = sum(section.size for section in program.exchange.buffer_of if section.region is Region.INPUT)
    assert whole < sum(copy.runs * copy.size for copy in inputs) < 1.1 * whole and held < 1.1 * whole


def test_only_what_crosses_a_barrier_is_synced_in_one_buffer_of_each_file():
    program = staged_program()
    copies = copies_between_files(program)
    assert max(map(buffer_bytes, program.exchange.synced_for(copies))) < program.sizes[Region.SCRATCH] / 10
    assert [len(program.exchange.synced_for(each)) for each in program.exchange.handovers] == [3] * 4


def test_random_networks_of_real_sizes_are_never_slower():
    gains = []
    for seed in SEEDS[: len(SEEDS) // 6]:
        model = random_graph(seed, computed, sides=(12, 60))
        one, three = (whole_ms(on(cores, model, target="rocket")[1]) for cores in ("auto", "0,1,2"))
        gains.append(one / three)
    assert min(gains) == 1 and max(gains) > 1.1


def test_a_program_that_does_not_repay_its_copies_is_the_one_for_one_core(monkeypatch):
    assert staged_program().exchange
    monkeypatch.setattr(host_cost, "_FOR_EACH_COPY", host_cost.COPY_BYTES_PER_MS)  # which the search does not foresee
    one, three = (programs(on(cores, STAGED, target="rocket")[1])[0] for cores in ("auto", "0,1,2"))
    np.testing.assert_array_equal(one.commands, three.commands)


def test_a_race_is_found_although_the_files_would_hide_it(monkeypatch, capfd):
    drop_barriers(monkeypatch)
    _, three = assert_same_bytes(STAGED, ["0,1,2"], runs=1, target="rocket")
    assert not programs(three)[0].exchange and "races with task" in capfd.readouterr().err
