import random
from dataclasses import replace

import pytest

from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.registers import BY_ADDRESS, CNA, DPU
from pydelegate.streams.capture import load_capture
from pydelegate.streams.diff import diff_tasks
from pydelegate.streams.listing import decode_command, list_job
from pydelegate.tools.disasm import disassemble
from pydelegate.tools.jobs import capture_jobs
from tests.support.shared import SHARED, needs_shared, shared_files
from tests.support.tools import (
    FLAGS,
    OPTIONS,
    SMALL_CAPTURE,
    capture_with_field,
    command,
    float_model,
    residual_model,
    saved_capture,
)

VENDOR = SHARED / "captures" / "vendor"


@pytest.mark.parametrize("path", shared_files("captures/**/*.npz"))
def test_a_capture_decodes_cleanly_and_encodes_back(path):
    listing = disassemble(path)
    encoded = [[[command.encode() for command in task.commands] for task in job.tasks] for job in listing.jobs]
    assert encoded == capture_jobs(load_capture(path))
    assert not any(task.hazards or task.undecoded for task in listing.tasks)
    assert "UNKNOWN" not in {command.name for task in listing.tasks for command in task.commands}


def test_any_word_encodes_back():
    rng = random.Random(0)
    words = [
        r.target << 48 | rng.getrandbits(32) << 16 | address for address, r in BY_ADDRESS.items() for _ in range(8)
    ]
    words += [0, *(rng.getrandbits(64) for _ in range(200))]
    assert [decode_command(word).encode() for word in words] == words


def test_a_register_is_encoded_from_its_fields():
    listed = decode_command(0x0201_0007_0005_1020)
    assert (listed.name, listed.fields) == ("CNA.DATA_SIZE0", {"datain_height": 5, "datain_width": 7})
    assert replace(listed, fields={"datain_height": 6, "datain_width": 7}).encode() == 0x0201_0007_0006_1020


@needs_shared
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("first_rgb_s2", ("conv 3x3 stride 2 ", "x3 -> ")),
        ("dw_pc_c48_dil2", ("depthwise 3x3 dilation 2 ", "per-channel scale")),
        ("tconv_3x3_s2", ("upsampling 2",)),
        ("maxpool_2x2", ("max pool 2x2 stride 2",)),
        ("fp16_conv_relu6", ("fp16 conv", "clamp")),
        ("mul", ("multiply tensor",)),
        ("sigmoid", ("with a table upload", "scale, table")),
        ("resize_nearest2", ("upsample x2",)),
    ],
)
def test_summaries_name_what_a_task_does(name, words):
    summaries = " | ".join(task.summary for task in disassemble(VENDOR / f"{name}.npz").tasks)
    assert [word for word in words if word not in summaries] == []


def test_a_model_is_listed_with_its_nodes_and_named_fields(capsys, tmp_path):
    ran = command(capsys, "disasm", residual_model(tmp_path), *FLAGS)
    assert "task 2: conv 1x1 8x8x16 -> 8x8x16" in ran.out
    assert "add tensor (CONV_2D 2 + ADD 3; " in ran.out
    assert "datain_height=8 datain_width=8" in ran.out
    assert "datain_height" not in command(capsys, "disasm", "--summary", residual_model(tmp_path), *FLAGS).out


def test_a_model_without_tasks_says_why(capsys, tmp_path):
    ran = command(capsys, "disasm", float_model(tmp_path), *FLAGS)
    assert ran.status == 0
    assert "nothing delegated" in ran.out and "float32" in ran.out


def test_a_hazard_is_flagged(capsys, tmp_path):
    out = command(capsys, "disasm", "--summary", capture_with_field(tmp_path, CNA.CBUF_CON0, fc_data_bank=1)).out
    assert "1 hazard\n" in out
    assert "HAZARD CNA.CBUF_CON0" in out and "hazard 12" in out


@needs_shared
def test_pooling_is_a_hazard_only_on_rocket():
    (task,) = disassemble(VENDOR / "maxpool_2x2.npz", {"target": "rocket"}).tasks
    assert [hazard[:9] for hazard in task.hazards] == ["hazard 29"]


@needs_shared
def test_a_tolerated_hazard_is_a_warning():
    (task,) = disassemble(SHARED / "captures/extended/boards/pool_fp16_max_unread_row.npz").tasks
    assert not task.hazards and len(task.warnings) == 1 and "hazard 28" in task.warnings[0]


def test_a_broken_task_does_not_hide_the_next():
    words = capture_jobs(load_capture(SMALL_CAPTURE))[0][0]
    cut, stray, whole = list_job([words[:-4], [0x1234, *words], words], [""] * 3, KernelDriver.ROCKET)
    assert "hazard 3" in cut.hazards[0]
    assert (stray.commands[0].name, "no known register" in stray.undecoded) == ("UNKNOWN", True)
    assert (whole.index, whole.undecoded, whole.summary[:8]) == (2, None, "conv 3x3")


def test_text_from_the_file_cannot_steer_the_terminal(capsys, tmp_path):
    path = saved_capture(tmp_path, replace(load_capture(SMALL_CAPTURE), note="[bold]a[/red]\x1b[2J :smile:"))
    assert "[bold]a[/red]\\x1b[2J :smile:" in command(capsys, "disasm", path).out


def test_diff_names_the_one_field_that_changed(capsys, tmp_path):
    changed = capture_with_field(tmp_path, DPU.OUT_CVT_OFFSET, out_cvt_offset=-77)
    for arguments in ((SMALL_CAPTURE, "--diff", changed), ("--diff", SMALL_CAPTURE, changed)):
        ((field,),) = [task["fields"] for task in command(capsys, "disasm", "--json", *arguments).json["differences"]]
        assert (field["register"], field["field"], field["right"]) == ("DPU.OUT_CVT_OFFSET", "out_cvt_offset", -77)
    assert "-> -77\n" in command(capsys, "disasm", SMALL_CAPTURE, "--diff", changed).out
    assert "No differences." in command(capsys, "disasm", changed, "--diff", changed).out


def test_diff_can_leave_out_addresses(capsys, tmp_path):
    arguments = ("disasm", SMALL_CAPTURE, "--diff", capture_with_field(tmp_path, DPU.DST_BASE_ADDR, dst_base_addr=64))
    assert "dst_base_addr" in command(capsys, *arguments).out
    assert "No differences." in command(capsys, *arguments, "--ignore-addresses").out


def test_a_missing_task_does_not_shift_the_others(tmp_path):
    tasks = disassemble(residual_model(tmp_path), OPTIONS).tasks
    assert [(task.left, task.right) for task in diff_tasks(tasks, [tasks[0], *tasks[2:]])] == [(1, None)]


@needs_shared
def test_diff_counts_inherited_registers_and_table_entries():
    short = next(task for task in disassemble(VENDOR / "avgpool_global20.npz").tasks if task.inherited)
    assert diff_tasks([short], [replace(short, commands=short.inherited + short.commands, inherited=())]) == []
    tables = (disassemble(VENDOR / f"{name}.npz").tasks for name in ("sigmoid", "hardswish"))
    assert any(field.field == "entry 700" for task in diff_tasks(*tables) for field in task.fields)


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"hello", "is not a"), (b"PK\x03\x04", "damaged")])
def test_another_kind_of_file_is_one_line(capsys, tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    assert command(capsys, "disasm", tmp_path / "file").is_mistake(cause)
