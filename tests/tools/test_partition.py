import re

import pytest

from pydelegate.tools import units, verdict
from pydelegate.tools.disasm import disassemble
from pydelegate.tools.page import render_page
from pydelegate.tools.partition import partition
from synthetic.nets import Net
from tests.support.hosts import DEMO_MODEL
from tests.support.shared import corpus_model, needs_shared, shared_files
from tests.support.tools import FLAGS, OPTIONS, command, cut_model, float_model, on_cpu_only, residual_model, saved


@pytest.mark.parametrize("path", shared_files("corpus/models/*.tflite"))
def test_every_corpus_model_is_accounted_for(path):
    report = partition(path, {"device": "sim"})
    on_cpu = [node for node in report.nodes if not node.delegated]
    assert all(node.rule and node.value and node.advice and node.value in node.reason for node in on_cpu)
    assert sorted(n for reason in report.reasons for n in reason.nodes) == [(n.subgraph, n.index) for n in on_cpu]
    assert report.macs_delegated + sum(reason.macs for reason in report.reasons) == report.macs_total
    assert sum(len(part.nodes) for part in report.partition_details) == report.ops_total - len(on_cpu)
    assert render_page(report).count('class="node"') == report.ops_total
    tasks = disassemble(path, {"device": "sim", "policy": "fast"}).tasks
    assert len(tasks) == sum(part.tasks for part in report.partition_details)
    assert not any(task.hazards or task.undecoded for task in tasks)


def test_the_demo_model_as_json(capsys):
    report = command(capsys, "partition", "--json", DEMO_MODEL, "-o", "device:sim").json
    assert (report["version"], report["partitions"], len(report["nodes"])) == (1, 1, 31)
    assert report["macs_delegated"] == report["macs_total"] == 568_741_376
    first, last = report["nodes"][0], report["nodes"][-1]
    assert [first[key] for key in ("index", "op", "delegated", "reason")] == [0, "CONV_2D", True, None]
    assert (last["op"], last["delegated"], "quicker" in last["reason"]) == ("SOFTMAX", False, True)
    npu, host, nodes = (report[f"estimated_{part}ms"] for part in ("", "host_", "cpu_nodes_"))
    assert min(npu, host, nodes) > 0
    assert report["estimated_total_ms"] == npu + host + nodes < report["estimated_cpu_only_ms"] / 3
    assert [report["partition_details"][0][key] for key in ("bytes_in", "bytes_out")] == [224 * 224 * 3, 1001]


def test_the_report_leads_with_its_verdict(capsys):
    lines = command(capsys, "partition", "--summary", DEMO_MODEL, "-o", "device:sim").out.splitlines()[3:]
    assert re.fullmatch(r"About [\d.]+ ms an inference, against [\d.]+ ms on one CPU core: .* as fast\.", lines[0])
    assert "on four CPU cores" in lines[1]
    assert lines[2].startswith("NPU") and len(re.findall(r"CONV_2D \(node \d+\)", lines[2])) == 3
    assert lines[4].startswith("CPU nodes") and "SOFTMAX (node 30)" in lines[4]
    assert lines[6].startswith("Quicker with") and lines[7].endswith("-o 'device:sim;cores:0,1,2'")
    assert lines[8].endswith("-o 'device:sim;target:rknpu'")


def test_a_plan_that_loses_says_so(tmp_path):
    assert "times SLOWER" in verdict.verdict(partition(cut_model(tmp_path), OPTIONS))
    report = partition(float_model(tmp_path), OPTIONS)
    assert report.estimated_total_ms == report.estimated_cpu_only_ms > 0
    assert "The CPU runs it all" in verdict.verdict(report)


def test_four_threads_speed_up_only_the_cpus_nodes():
    report = partition(DEMO_MODEL, {"device": "sim", "keep_on_cpu": "0-9"})
    assert report.estimated_cpu_only_four_threads_ms == pytest.approx(report.estimated_cpu_only_ms / 3)
    saved_ms = report.estimated_total_ms - report.estimated_total_four_threads_ms
    assert saved_ms == pytest.approx(report.estimated_cpu_nodes_ms * 2 / 3)


def test_a_rule_and_its_advice_are_printed_once(capfd):
    ran = command(capfd, "partition", DEMO_MODEL, "--no-alternatives", "-o", "device:sim;keep_on_cpu:0-30;verbose:1")
    (reason,) = partition(DEMO_MODEL, {"device": "sim", "keep_on_cpu": "0-30"}).reasons
    assert [ran.out.count(text) for text in (reason.rule, reason.advice[0], "reason 1: keep_on_cpu")] == [1, 1, 31]
    assert ran.err.count(reason.rule) == 1


def test_large_float_edges_are_worth_a_word(tmp_path):
    net = Net(0, "int8")
    x = net.conv(net.input((1, 100, 100, 16)), 64, (1, 1))
    model = saved(tmp_path, net, net.model.op("DEQUANTIZE", [x], net.tensor(x.shape, dtype="float32")))
    assert "2.6 MB of floats" in verdict.shares(partition(model, OPTIONS | {"target": "rknpu"}))[1][2]


def test_a_cut_names_its_cause_and_the_bytes_that_cross(capsys, tmp_path):
    report = partition(cut_model(tmp_path), OPTIONS)
    found = [(part.nodes, part.bytes_in, part.bytes_out, part.ended_by) for part in report.partition_details]
    assert found == [((0,), 1024, 2048, (1,)), ((2,), 2048, 512, ())]
    (reason,) = report.reasons
    assert (reason.ops, reason.cuts, reason.boundary_bytes) == ({"REVERSE_V2": 1}, 1, 4096)
    out = command(capsys, "partition", cut_model(tmp_path), *FLAGS).out
    assert "1. REVERSE_V2: 1 node, 4.1 kB crossing, 1 cut" in out
    assert "Times are estimates" in out
    assert "\x1b" not in out and " \n" not in out


def test_tiny_islands_are_declined_with_a_reason(tmp_path):
    report = partition(cut_model(tmp_path), {"device": "sim"})
    assert not report.nodes[2].delegated
    assert "policy:all" in report.nodes[2].advice


def test_equal_reasons_are_grouped_and_the_costliest_comes_first(tmp_path):
    net = Net(0, "int8")
    tiny = on_cpu_only(net, on_cpu_only(net, net.input((1, 4))))
    heavy = net.conv(net.input((1, 200, 200, 32)), 64, stride=(50, 50))
    first, second = partition(saved(tmp_path, net, tiny, heavy), OPTIONS).reasons
    assert (first.ops, second.ops) == ({"CONV_2D": 1}, {"REVERSE_V2": 2})
    assert "50" in next(iter(first.values))
    assert (first.macs, second.cuts) == (16 * 64 * 9 * 32, 0)


def test_a_fused_node_leaves_its_time_with_the_convolution(tmp_path):
    report = partition(residual_model(tmp_path), OPTIONS)
    assert [node.fused_into for node in report.nodes] == [None, None, None, 2, None]
    assert [node.estimated_ms > 0 for node in report.nodes] == [True, True, True, False, True]
    assert sum(node.estimated_ms for node in report.nodes) < report.estimated_ms


def test_options_and_clock_reach_the_estimate(tmp_path):
    model, options = residual_model(tmp_path), OPTIONS | {"target": "rknpu"}
    rocket, slow, fast = partition(model, OPTIONS), partition(model, options, 200), partition(model, options)
    assert rocket.estimated_ms > slow.estimated_ms > fast.estimated_ms
    assert (fast.target, fast.clock_mhz) == ("rknpu", 1000)


def test_min_macs_is_a_gate(capsys, tmp_path):
    assert command(capsys, "partition", cut_model(tmp_path), "--min-macs", "100", *FLAGS).status == 0
    ran = command(capsys, "partition", "--json", float_model(tmp_path), "--min-macs", "0.5", *FLAGS)
    assert (ran.status, ran.json["macs_delegated"]) == (1, 0)
    assert "0% of the MACs, below 0.5%" in ran.err


@needs_shared
def test_a_float_model_says_why_nothing_is_delegated(capsys):
    out = command(capsys, "partition", "--summary", corpus_model("pretrainedResnet"), "-o", "device:sim").out
    assert "float32" in next(line for line in out.splitlines() if line.startswith("nothing delegated: "))


@needs_shared
def test_every_subgraph_is_reported():
    assert {node.subgraph for node in partition(corpus_model("multi_subgraphs_while"), OPTIONS).nodes} == {0, 1, 2}


@pytest.mark.parametrize("name", ["partition", "bench", "compare", "disasm"])
def test_a_model_without_operations_is_said_to_have_none(capsys, tmp_path, name):
    net = Net(0, "int8")
    ran = command(capsys, name, saved(tmp_path, net, net.input((1, 4))), *FLAGS)
    assert (ran.status, "the model has no operations" in ran.out + ran.err) == (2 if name == "compare" else 0, True)


@pytest.mark.parametrize("name", ["partition", "bench", "compare", "disasm"])
def test_a_users_mistake_is_one_line(capfd, tmp_path, name):
    model = residual_model(tmp_path)
    assert command(capfd, name, model, "-o", "polcy:all").is_mistake("polcy")
    assert command(capfd, name, tmp_path / "absent.tflite").is_mistake("absent.tflite")
    model.write_bytes(model.read_bytes()[:900])
    assert command(capfd, name, model).is_mistake("truncated")


@pytest.mark.parametrize(("flag", "value"), [("--min-macs", "101"), ("--min-macs", "nan"), ("--clock", "-1")])
def test_a_bad_number_is_one_line(capsys, tmp_path, flag, value):
    assert command(capsys, "partition", cut_model(tmp_path), flag, value, *FLAGS).is_mistake(value)


def test_the_page_never_replaces_the_model(capsys, tmp_path):
    model = cut_model(tmp_path).rename(tmp_path / "model")
    content = model.read_bytes()
    assert command(capsys, "partition", model, "--html", model).is_mistake("write over")
    assert model.read_bytes() == content


def test_a_share_is_whole_only_when_exact():
    assert [units.share(part, 10**6) for part in (0, 1, 10**6 - 1, 10**6)] == ["0%", "0.1%", "99.9%", "100%"]
    assert units.ranges([0, 1, 2, 5, 7, 8]) == "0-2, 5, 7-8"
