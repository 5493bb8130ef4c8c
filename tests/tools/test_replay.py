from dataclasses import replace

import numpy as np
import pytest

from pydelegate.npu.registers import CNA
from pydelegate.streams.capture import load_capture
from pydelegate.tensor_error import absolute_errors
from tests.support.shared import SHARED, needs_shared
from tests.support.tools import SMALL_CAPTURE, capture_with_field, command, saved_capture


def spoilt_capture(folder):
    capture = load_capture(SMALL_CAPTURE)
    values = capture.outputs[0].values.copy()
    values[0, 0, 0] ^= 0x40
    return saved_capture(folder, replace(capture, outputs=(replace(capture.outputs[0], values=values),)))


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_a_good_capture_passes(capsys, engine):
    ran = command(capsys, "replay", SMALL_CAPTURE, "-o", f"engine:{engine}")
    assert ran.status == 0
    assert f"1 of 1 passed on the simulator's {engine} engine" in ran.out
    assert "Estimated NPU time" in ran.out


def test_one_wrong_expected_value_fails_only_its_capture(capsys, tmp_path):
    ran = command(capsys, "replay", "--json", spoilt_capture(tmp_path), SMALL_CAPTURE)
    assert ran.status == 1
    assert [(item["version"], item["passed"]) for item in ran.json] == [(1, False), (1, True)]
    assert ran.json[0]["outputs"][0]["max_error"] >= 63
    assert "is off by up to" in command(capsys, "replay", spoilt_capture(tmp_path)).out


def test_a_refused_stream_fails_and_names_the_task_and_register(capsys, tmp_path):
    ran = command(capsys, "replay", capture_with_field(tmp_path, CNA.CBUF_CON0, fc_data_bank=1))
    assert ran.status == 1
    assert "job 0, task 0: CNA.CBUF_CON0" in ran.out


def test_a_capture_without_outputs_is_not_called_a_pass(capsys, tmp_path):
    ran = command(capsys, "replay", saved_capture(tmp_path, replace(load_capture(SMALL_CAPTURE), outputs=())))
    assert ran.status == 0
    assert ran.out.splitlines()[1].startswith("ran ")
    assert "no outputs to check" in ran.out


def test_a_bad_file_does_not_cost_the_other_results(capsys, tmp_path):
    ran = command(capsys, "replay", "--json", tmp_path / "absent.npz", SMALL_CAPTURE)
    assert (ran.status, len(ran.json), ran.err.count("\n")) == (2, 1, 1)
    assert "absent.npz" in ran.err


@pytest.mark.parametrize(("flags", "cause"), [(("-o", "engine:gpu"), "native"), (("--clock", "0"), "clock")])
def test_a_bad_flag_is_said_once(capsys, flags, cause):
    assert command(capsys, "replay", SMALL_CAPTURE, SMALL_CAPTURE, *flags).is_mistake(cause)


@needs_shared
def test_the_estimate_is_for_the_producers_kernel_unless_told_otherwise(capsys):
    paths = [SHARED / "captures" / name for name in ("mesa/add_10x10x64.npz", "vendor/add.npz")]
    usual = command(capsys, "replay", "--json", *paths).json
    assert [(item["target"], item["clock_mhz"]) for item in usual] == [("rocket", 200), ("rknpu", 1000)]
    told = command(capsys, "replay", "--json", *paths, "-o", "target:rknpu", "--clock", "600").json
    assert [(item["target"], item["clock_mhz"]) for item in told] == [("rknpu", 600)] * 2
    assert told[0]["estimated_ms"] < usual[0]["estimated_ms"]
    assert told[1]["estimated_ms"] > usual[1]["estimated_ms"]


def test_infinities_and_nans_count_only_where_they_are_unexpected():
    values = np.array([np.inf, np.nan, np.nan, 1, 3], np.float16)
    expected = np.array([np.inf, np.nan, 0, np.inf, 1], np.float16)
    assert absolute_errors(values, expected).tolist() == [0, 0, np.inf, np.inf, 2]
    assert absolute_errors(np.int8([-128]), np.int8([127])).tolist() == [255]
