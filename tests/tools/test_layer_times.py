"""bench --layers"""

import numpy as np
import pytest

from pydelegate.host.model import Kernels, invoke, open_model
from pydelegate.host.single_nodes import SingleNodes
from pydelegate.simulator.faults import parse_settings
from pydelegate.tools.bench import bench
from synthetic.nets import Net
from tests.support.board_files import board_file, report_of, timing_with
from tests.support.boards import both_targets
from tests.support.checked import STRIDE_2, board_with, on, strided_model
from tests.support.tools import FLAGS, OPTIONS, command, cut_model, loop_model, residual_model, saved


def layers_on(board, model, folder, **options):
    """The file of the board's times saves measuring them."""
    kernel = "rknpu" if board.clock.timing.clock_mhz == 1000 else "rocket"
    options |= {"device": "npu", "cache": str(folder), "board": str(board_file(folder, report_of(kernel)))}
    with on(board):
        return bench(model, OPTIONS | options, runs=3, layers=True).layers


@both_targets
def test_a_slow_layer_comes_first_though_its_estimate_is_not_the_highest(target, tmp_path):
    (model := tmp_path / "model.tflite").write_bytes(strided_model((1, 1, 2, 1)))
    board = board_with(target, timing=timing_with(target), slow_tasks=[parse_settings(STRIDE_2)])
    slow, *others = layers_on(board, model, tmp_path)
    assert slow.index == 2 and slow.npu_ms > 5 * slow.estimated_npu_ms < 5 * others[0].estimated_npu_ms
    assert [each.npu_ms for each in others] == pytest.approx([each.estimated_npu_ms for each in others], rel=0.01)
    assert board.log == []


@pytest.mark.parametrize("cores", ["auto", "0,1,2"])
def test_shared_tables_and_shared_layers_are_timed_as_they_are_estimated(cores, tmp_path):
    net = Net(0, "int8")
    value = net.input((1, 64, 64, 32), zero=0)
    for _ in range(3):
        value = net.silu(net.conv(value, 32, zero=0, spread=0))
    model, board = saved(tmp_path, net, value), board_with("rknpu", timing=timing_with("rknpu"))
    layers = layers_on(board, model, tmp_path, cores=cores)
    assert [each.npu_ms for each in layers] == pytest.approx([each.estimated_npu_ms for each in layers], rel=0.15)
    assert any(submit.core_mask == 7 for submit in board.submits) == (cores != "auto")


def test_off_a_board_it_gives_the_estimate_and_this_cpu_and_says_so(capsys, tmp_path):
    arguments = ("bench", residual_model(tmp_path), "--layers", "--runs", 2, *FLAGS)
    layers = command(capsys, *arguments, "--json").json[0]["layers"]
    assert sorted(each["index"] for each in layers) == [0, 1, 2, 3, 4] and layers[-1]["op"] == "ADD"
    assert all(each["npu_ms"] is None and each["cpu_ms"] > 0 for each in layers)
    estimates = [each["estimated_npu_ms"] for each in layers]
    assert estimates == sorted(estimates, reverse=True)
    shown = command(capsys, *arguments).out
    assert "No layer was timed on a board" in shown and "NPU, in 2" in shown


def test_nodes_on_the_cpu_and_in_a_loop_have_rows_too(tmp_path):
    cut = {each.op: each for each in bench(cut_model(tmp_path), OPTIONS, runs=1, layers=True).layers}["REVERSE_V2"]
    assert (cut.delegated, cut.estimated_npu_ms, cut.cpu_ms > 0) == (False, None, True)
    looped = {each.op: each for each in bench(loop_model(tmp_path), OPTIONS, runs=1, layers=True).layers}
    assert looped["CONV_2D"].subgraph and looped["CONV_2D"].cpu_ms > 0 and looped["WHILE"].cpu_ms is None


def test_a_node_alone_runs_on_xnnpack_and_gives_what_it_gives_in_the_model(tmp_path):
    net = Net(0, "float32")
    model = saved(tmp_path, net, net.conv(net.conv(net.input((1, 8, 8, 8)), 8), 4))
    nodes = open_model(model, kernels=Kernels.BUILT_IN)._get_ops_details()
    source, middle, result = (
        int(each) for each in (nodes[0]["inputs"][0], nodes[1]["inputs"][0], *nodes[1]["outputs"])
    )
    whole = open_model(model, keep=[middle])
    invoke(model, whole, {source: np.ones((1, 8, 8, 8), np.float32)})
    feed, single_nodes = {middle: whole.get_tensor(middle)}, SingleNodes(model.read_bytes())
    alone = single_nodes.open([1], feed, [result], threads=1)
    invoke(model, alone, feed)
    assert [node["op_name"] for node in alone._get_ops_details()] == ["CONV_2D", "DELEGATE"]
    assert np.array_equal(alone.get_tensor(result), whole.get_tensor(result))
    single_nodes.close()
