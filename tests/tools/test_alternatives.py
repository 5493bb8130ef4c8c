"""Each alternative is the plan that its options give, and no report contradicts itself."""

import re

import pytest

from pydelegate.options import parse_options
from pydelegate.tools import verdict
from pydelegate.tools.alternatives import LEAST_GAIN
from synthetic.nets import Net
from tests.support.board_files import timing_with
from tests.support.checked import board_with, on, submits
from tests.support.hosts import DEMO_MODEL
from tests.support.tools import command, cut_model, float_model, loop_model, saved


def checked_alternatives(capture, model, *flags):
    """Hold a report to its own words, and return the options that each of its alternatives changes."""
    report = command(capture, "partition", model, "--json", *flags).json
    total = report["estimated_total_ms"]
    assert report["estimated_total_four_threads_ms"] <= total
    for reason in report["reasons"]:
        (advice,) = reason["advice"]
        assert not (advice.startswith("Nothing") and re.search(r"pass|replace|elsewhere", advice, re.IGNORECASE))
        assert not (reason["cuts"] and "splits no partition" in advice)
    for row in report["alternatives"]:
        pasted = command(capture, "partition", model, "--json", "--no-alternatives", "-o", row["options"]).json
        for key in ("partitions", "estimated_total_ms", "clock_mhz"):
            assert row[key] == pasted[key], row
        assert row["estimated_total_ms"] < (1 - LEAST_GAIN) * total
        if row["choices"] == ["half precision"]:
            for before, after in zip(report["nodes"], pasted["nodes"], strict=True):
                if before["advice"] and "fp16:1" in before["advice"] and "policy:all" not in before["advice"]:
                    assert after["delegated"] or "Export" in before["advice"]
    return [parse_options(row["options"]) for row in report["alternatives"]]


def large_float_model(folder, signature=None):
    net = Net(0, "float32")
    image = net.input((1, 56, 56, 128))
    image.signature = signature
    return saved(folder, net, net.conv(net.conv(image, 128), 128))


SIM, RKNPU, HALF, THREE = {"device": "sim"}, {"target": "rknpu"}, {"fp16": "1"}, {"cores": "0,1,2"}


def test_a_float_model_gets_each_choice_that_helps_and_them_together(capsys, tmp_path):
    rows = checked_alternatives(capsys, large_float_model(tmp_path), "-o", "device:sim")
    assert SIM | HALF in rows and SIM | RKNPU | HALF in rows and rows[-1] == SIM | RKNPU | HALF | THREE
    assert SIM | RKNPU not in rows  # without half precision, that leaves it on the CPU


def test_the_users_options_and_clock_stay_in_force(capsys):
    rows = checked_alternatives(capsys, DEMO_MODEL, "--clock", "600", "-o", "device:sim;keep_on_cpu:3;target:rknpu")
    assert rows == [SIM | RKNPU | THREE | {"keep_on_cpu": "3", "clock": "600.0"}]


def test_a_plan_that_loses_is_offered_the_default_policy(capsys, tmp_path):
    assert checked_alternatives(capsys, cut_model(tmp_path), "-o", "device:sim;policy:all")[-1]["policy"] == "fast"


def test_loops_and_open_sizes_are_planned_as_the_delegate_does(capsys, tmp_path):
    assert checked_alternatives(capsys, loop_model(tmp_path), "-o", "device:sim;policy:all")
    model = large_float_model(tmp_path, signature=(1, -1, -1, 128))
    assert checked_alternatives(capsys, model, "-o", "device:sim")
    assert command(capsys, "partition", model, "--json", "--no-alternatives").json["policy"] == "fast"


@pytest.mark.parametrize(("flags", "is_said"), [((), True), (("--no-alternatives",), False)])
def test_it_says_that_nothing_helps_only_if_it_has_looked(capsys, tmp_path, flags, is_said):
    ran = command(capsys, "partition", float_model(tmp_path), *flags, "-o", "device:sim;verbose:1")
    assert (verdict.NO_ALTERNATIVE in ran.out, ran.err.count("nodes in")) == (is_said, 1)


def test_on_a_board_they_go_by_its_times_and_run_nothing(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("pydelegate.measure.npu.ROUNDS", 1)
    board, model = board_with("rocket", timing=timing_with("rocket", clock_mhz=400)), large_float_model(tmp_path)
    with on(board):
        command(capsys, "partition", model, "--no-alternatives", "-o", f"cache:{tmp_path}")
        before = submits(board)
        command(capsys, "partition", model, "-o", f"cache:{tmp_path}")
        assert submits(board) == before
        rows = checked_alternatives(capsys, model, "-o", f"cache:{tmp_path}")
    assert rows and all(("target" in row) == ("device" in row) for row in rows)
