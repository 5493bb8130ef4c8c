"""What the check finds, and what the delegate then does without."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pydelegate.errors import StreamError
from pydelegate.npu import abi
from pydelegate.npu.chip import RK3588
from pydelegate.npu.description import Convolution, Cube, DpuTask
from pydelegate.simulator import faults
from pydelegate.simulator.engines.reference import run_task
from pydelegate.verify import shadow
from pydelegate.verify.cases import CASES
from synthetic.graphs import model_of
from synthetic.nets import Net
from tests.support.boards import both_targets
from tests.support.checked import STRIDE_2, board_with, on, start, strided_model, submits, table_model
from tests.support.running import assert_close, interpreter_for, random_values, resize_and_invoke, simulator
from tests.support.targets import retarget
from tests.support.tools import command

BOUND = 2


def strategies_of(plan):
    return {name for part in plan.partitions for task in part.program.tasks for name in task.strategies}


@both_targets
def test_a_healthy_board_is_checked_once_and_in_silence(target, tmp_path, capsys):
    board = board_with(target)
    first, later = (start(board, strided_model(), tmp_path) for _ in range(2))
    assert (first.submits > 5, later.submits, later.on_cpu) == (True, 0, [])
    assert max(first.error, later.error) <= BOUND and not board.log and not capsys.readouterr().err
    assert start(board, strided_model(seed=1), tmp_path).submits == first.submits  # other weights
    assert start(board, strided_model(seed=2), tmp_path, verify=0).submits == 0


@both_targets
def test_an_invoke_makes_the_same_calls_with_and_without_the_check(target, tmp_path):
    board, calls = board_with(target), []
    for verify in (0, 1):
        interpreter = start(board, strided_model(), tmp_path, verify=verify).interpreter
        del board.requests[:]
        interpreter.invoke()
        calls.append((board.requests.copy(), [bytes(submit)[:16] for submit in board.submits[-1:]]))
    assert calls[0] == calls[1] and calls[0][0]


def test_the_simulator_of_this_process_is_not_checked(tmp_path):
    interpreter_for(strided_model(), simulator(cache=tmp_path))
    assert not list(tmp_path.iterdir())


@both_targets
@pytest.mark.parametrize("kind", ["wrong", "hang"])
@pytest.mark.parametrize("strides", [(1, 2, 1, 2, 1), (2, 1, 2, 2, 2, 1)], ids=["second", "first"])
def test_only_the_nodes_at_fault_go_to_the_cpu(target, kind, strides, tmp_path, capsys):
    board = board_with(target, f"{kind}:{STRIDE_2}")
    first, later = (start(board, strided_model(strides), tmp_path) for _ in range(2))
    assert first.on_cpu == later.on_cpu == [node for node, stride in enumerate(strides) if stride == 2]
    assert max(first.error, later.error) <= BOUND and later.submits == 0 and len(board.log) <= 2
    notice, again = capsys.readouterr().err.splitlines()
    assert notice == again and "weights" in notice


def test_another_strategy_serves_where_there_is_one(tmp_path):
    model = model_of(CASES["max pool 4x4"].graph())
    started = start(board_with("rknpu", "wrong:PPU.POOLING_KERNEL_CFG.kernel_width=3"), model, tmp_path)
    assert (started.error, started.on_cpu, list(started.state.turned_off)) == (0, [], ["strategy other-pool"])
    assert "shifted-maxima" in strategies_of(started.plan)


@both_targets
def test_the_report_replays_and_holds_one_layers_weights(target, tmp_path, capsys):
    started = start(board_with(target, f"wrong:{STRIDE_2}"), strided_model((1, 2, 1)), tmp_path)
    (file,) = tmp_path.glob("*/*/report.json")
    assert str(file.parent) in capsys.readouterr().err
    report = json.loads(file.read_text())
    (failure,) = report["failures"]
    assert (failure["nodes"], failure["outcome"], "convolution" in failure["strategies"]) == ([1], "wrong", True)
    assert report["machine"]["driver"].startswith(target) and "weights" in report["note"]
    replayed = command(capsys, "replay", file.parent / failure["capture"], "--json")
    assert replayed.status == 1 and '"max_error"' in replayed.out
    with np.load(file.parent / failure["capture"]) as capture:
        weights = started.plan.graph.operations[1].inputs[1].data
        assert 0.9 * weights.size < np.count_nonzero(capture["constants"]) < 1.2 * weights.size


def transposed_by_three():
    net = Net(0, "int8")
    return net.build(net.transposed(net.input((1, 5, 5, 16), zero=0), 16, (3, 3), (3, 3)))


@both_targets
@pytest.mark.parametrize("known", [True, False], ids=["as a hazard", "to nobody"])
def test_a_transposed_stride_that_boards_ignore_is_survived_without_the_guard(target, known, tmp_path, monkeypatch):
    def ignore_stride(machine, task):
        run_task(machine.memory, replace(task, source=replace(task.source, upsampling=(1, 1))))

    board = board_with(target, "wrong:CNA.CONV_CON3.deconv_x_stride=2")
    monkeypatch.setattr(faults, "_spoil", ignore_stride)
    retarget(monkeypatch, transposed_pads=RK3588.transposed_pads | {3: 15})
    if not known:
        monkeypatch.setitem(RK3588.transposed_pads, 3, 15)
        assert start(board, transposed_by_three(), tmp_path, verify=0).error > BOUND
    started = start(board, transposed_by_three(), tmp_path)
    assert (started.on_cpu, list(started.state.turned_off), board.log) == ([], ["strategy transposed-stride"], [])
    assert started.error <= BOUND


def test_ping_pong_over_a_table_is_survived_without_the_guard(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pydelegate.driver.rknpu.may_ping_pong", lambda job: True)
    board = board_with("rknpu")
    for _ in range(2):
        started = start(board, table_model(), tmp_path)
        assert (started.on_cpu, list(started.state.turned_off), board.log) == ([], ["ping-pong"], [])
        assert started.error <= BOUND and "Turned off: ping-pong" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="ping-pong"):
        start(board, table_model(), tmp_path, verify=0)


def flattened(result):
    result.scale *= 1000
    return result


def spoil_long_jobs(board, monkeypatch, when=lambda: True):
    """The first task of a job of several layers gives wrong values, as if the next had started too early."""

    def plant(machine, job):
        steps = [machine.engine.prepare([task]) for task in job.tasks]
        if len(job.tasks) > 2:
            steps.insert(1, lambda: when() and faults._spoil(machine, job.tasks[0]))
        job.runner = lambda: [step() for step in steps]

    board.faults.odd_ties = True  # or the board would not call `plant`
    monkeypatch.setattr(board.faults, "plant", plant)


def test_a_whole_run_that_is_wrong_is_submitted_more_plainly(tmp_path, monkeypatch):
    board = board_with("rknpu")
    spoil_long_jobs(board, monkeypatch, lambda: board.submits[-1].flags & abi.JobFlag.PING_PONG)
    started = start(board, strided_model((1, 1)), tmp_path)
    assert (started.error <= BOUND, started.on_cpu, list(started.state.turned_off)) == (True, [], ["ping-pong"])
    assert start(board, strided_model((1, 1)), tmp_path, verify=0).error > BOUND


@both_targets
def test_a_whole_run_that_stays_wrong_goes_to_the_cpu_though_its_output_is_flat(target, tmp_path, monkeypatch):
    net, board = Net(0, "int8"), board_with(target)
    varied = net.conv(net.input((1, 8, 8, 16), zero=0), 16, zero=0, spread=0)
    model = net.build(flattened(net.conv(varied, 16, zero=0, spread=0)))
    spoil_long_jobs(board, monkeypatch)
    assert start(board, model, tmp_path).on_cpu == [0, 1]


def behind_a_flat_layer():
    """On noise, node 0 gives only zeros, and so node 1 would give the same at any stride."""
    net = Net(0, "int8")
    flat = flattened(net.conv(net.input((1, 8, 8, 16), zero=0), 16, zero=0, spread=0))
    return net.build(net.conv(flat, 16, (1, 1), (2, 2), zero=0, spread=0))


@pytest.mark.parametrize(("enough", "on_cpu"), [(shadow.ENOUGH_VARIETY, [1]), (0, [])])
def test_a_layer_whose_results_are_flat_gets_noise_of_its_own(enough, on_cpu, tmp_path, monkeypatch):
    def ignore_stride(machine, task):
        run_task(machine.memory, replace(task, source=replace(task.source, stride=(1, 1))))

    monkeypatch.setattr(faults, "_spoil", ignore_stride)
    monkeypatch.setattr("pydelegate.verify.verifier.ENOUGH_VARIETY", enough)
    assert start(board_with("rocket", f"wrong:{STRIDE_2}"), behind_a_flat_layer(), tmp_path).on_cpu == on_cpu


@pytest.mark.parametrize(("needed", "on_cpu"), [(True, [1]), (False, [])])
def test_a_write_outside_the_output_counts_if_those_bytes_are_needed(needed, on_cpu, tmp_path, monkeypatch):
    def overwrite_input(machine, task):
        machine.memory.scatter(Cube.of_bytes(task.features.start, 16), np.full(16, 99, np.uint8))

    net = Net(0, "int8")
    trunk = net.conv(net.input((1, 8, 8, 16), zero=0), 16, zero=0, spread=0)
    results = [net.conv(trunk, 16, stride=(stride, stride), zero=0, spread=0) for stride in (2, 1)[: 1 + needed]]
    monkeypatch.setattr(faults, "_spoil", overwrite_input)
    started = start(board_with("rknpu", f"wrong:{STRIDE_2}"), net.build(*results), tmp_path)
    assert started.on_cpu == on_cpu and started.error <= BOUND


@pytest.mark.parametrize(("steps", "on_cpu"), [(1, []), (2, [0])])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_one_step_in_one_value_passes_and_two_do_not(dtype, steps, on_cpu, tmp_path, monkeypatch):
    def nudge(machine, task):
        assert isinstance(task, DpuTask) and isinstance(task.source, Convolution)
        values = machine.memory.gather(task.output).view(task.types.output.dtype)
        place = np.unravel_index(values.argmax(), values.shape)
        values[place] -= steps if dtype == "int8" else values[place] * 0.75 * steps / 256
        machine.memory.scatter(task.output, values.view(np.uint8))

    net = Net(0, dtype)
    model = net.build(net.conv(net.input((1, 8, 8, 16), zero=0), 16, stride=(2, 2), zero=0, spread=0))
    monkeypatch.setattr(faults, "_spoil", nudge)
    assert start(board_with("rknpu", f"wrong:{STRIDE_2}"), model, tmp_path, fp16=1).on_cpu == on_cpu


def test_what_silicon_leaves_in_unused_lanes_is_no_fault(tmp_path, monkeypatch):
    def scribble(machine, task):
        values = machine.memory.gather(task.output)
        values[..., task.fill.first :] = np.random.default_rng(submits(board)).integers(256)
        machine.memory.scatter(task.output, values)

    net, board = Net(0, "int8"), board_with("rknpu", f"wrong:{STRIDE_2}")
    few = net.conv(net.input((1, 8, 8, 16), zero=0), 6, stride=(2, 2), zero=0, spread=0)
    monkeypatch.setattr(faults, "_spoil", scribble)
    started = start(board, net.build(net.conv(few, 6, stride=(2, 2), zero=0, spread=0)), tmp_path)
    assert started.on_cpu == [] and started.error <= BOUND


@both_targets
def test_a_resize_is_checked_too(target, tmp_path):
    model, board = strided_model((1, 2)), board_with(target, "wrong:CNA.DATA_SIZE0.datain_width=12")
    started, values = start(board, model, tmp_path), random_values((1, 24, 12, 16))
    assert started.on_cpu == []
    with on(board):
        results = resize_and_invoke(started.interpreter, values)
    assert_close(results, resize_and_invoke(interpreter_for(model), values), BOUND)
    assert started.on_cpu == [0, 1]


@pytest.mark.parametrize(
    ("fault", "cores", "masks", "left_out"),
    [
        ({"dead_cores": (1, 2)}, "1", {1}, "core 1"),
        ({"dead_cores": (0,)}, "auto", {2}, "core 0"),
        ({"dead_cores": (1, 2)}, "0,1,2", {1}, "core 1"),
        ({"dead_cores": (2,)}, "0,1,2", {1, 3}, "core 2"),
        ({"two_cores": True}, "0,1,2", {1, 3}, "core 2"),
    ],
)
def test_a_core_that_fails_is_left_out(fault, cores, masks, left_out, tmp_path, capsys):
    board = board_with("rknpu", **fault)
    start(board, strided_model(), tmp_path, cores=cores)
    assert f"Turned off: {left_out}." in capsys.readouterr().err
    del board.submits[:]
    later = start(board, strided_model(), tmp_path, cores=cores)
    assert later.error <= BOUND and later.on_cpu == [] and len(board.log) <= 1
    assert {submit.core_mask for submit in board.submits} <= masks


@pytest.mark.parametrize("kind", ["wrong", "hang"])
@pytest.mark.parametrize(("core", "masks"), [(1, {1}), (2, {1, 3})])
def test_a_core_that_fails_only_on_a_layer_is_left_out(kind, core, masks, tmp_path, monkeypatch):
    def fail_there(machine, task):
        if machine._core == core and kind == "hang":
            raise StreamError("the core hung")
        if machine._core == core:
            spoil(machine, task)

    board, spoil = board_with("rknpu", "wrong:CNA.WEIGHT_SIZE2.weight_width=5"), faults._spoil
    model = model_of(CASES["bands of rows on several cores"].graph())
    monkeypatch.setattr(faults, "_spoil", fail_there)
    assert list(start(board, model, tmp_path, cores="0,1,2").state.turned_off) == [f"core {core}"]
    del board.submits[:]
    later = start(board, model, tmp_path, cores="0,1,2")
    assert later.error <= BOUND and later.on_cpu == [] and len(board.log) == (kind == "hang")
    assert max(masks) in {submit.core_mask for submit in board.submits} <= masks


def test_no_memory_for_the_check_leaves_no_verdict(tmp_path, capsys):
    board = board_with("rknpu", allocations_left=3)
    assert start(board, strided_model(), tmp_path).on_cpu == [0, 1, 2, 3, 4]
    assert "5 nodes run on the CPU" in capsys.readouterr().err
    board.faults.allocations_left = 1000
    assert start(board, strided_model(), tmp_path).on_cpu == []


def test_a_check_that_does_not_fit_the_free_memory_is_not_begun(tmp_path, monkeypatch, capsys):
    board = board_with("rknpu")
    monkeypatch.setattr("pydelegate.driver.device.available_bytes", lambda: 1000 if submits(board) else 1 << 30)
    assert start(board, strided_model(), tmp_path).on_cpu == [0, 1, 2, 3, 4]
    assert "the check needs" in capsys.readouterr().err and not list(tmp_path.glob("*/verdicts.json"))


def test_a_dump_holds_the_hosts_run_and_not_the_checks(tmp_path):
    start(board_with("rocket"), strided_model(), tmp_path, dump=tmp_path / "dump")
    assert len(list((tmp_path / "dump").iterdir())) == 1


def test_the_reports_show_what_was_turned_off_and_why(tmp_path, capsys):
    (model := tmp_path / "pool.tflite").write_bytes(model_of(CASES["max pool 4x4"].graph()))
    flags, why = ("-o", f"policy:all;cache:{tmp_path}"), "a layer of node 0 gave wrong values"
    with on(board_with("rknpu", "wrong:PPU.POOLING_KERNEL_CFG.kernel_width=3")):
        for tool in (["partition"], ["bench", "--runs", "1"]):
            assert f"Turned off: strategy other-pool, since {why}" in command(capsys, *tool, model, *flags).out
            report = command(capsys, *tool, model, *flags, "--json").json
            assert (report if tool == ["partition"] else report[0])["turned_off"]["strategy other-pool"].startswith(why)
        logged = command(capsys, "partition", model, *flags, "-o", "verbose:1", "--html", tmp_path / "page.html").err
    assert f"turned off: strategy other-pool, since {why}" in logged
    assert "strategy other-pool" in (tmp_path / "page.html").read_text()
