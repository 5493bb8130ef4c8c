import json
import random

import pytest

from pydelegate.errors import InputError
from pydelegate.npu.commands import KernelDriver
from pydelegate.streams.listing import list_job
from pydelegate.streams.rknn import read_rknn
from pydelegate.tools.disasm import disassemble
from tests.support.shared import SHARED, needs_shared, shared_files
from tests.support.tools import command

FOLDER = SHARED / "captures" / "vendor" / "rknn"
FILES = shared_files("captures/vendor/rknn/*.rknn")


@pytest.mark.parametrize("path", FILES)
def test_counts_match_the_published_ones(capsys, path):
    counts = json.loads((FOLDER / "counts.json").read_text())[path.name]
    found = command(capsys, "disasm", "--json", path).json
    assert {key: found[key] for key in counts} == counts
    assert sum(len(task["commands"]) for job in found["jobs"] for task in job["tasks"]) == counts["commands"]


@pytest.mark.parametrize("path", shared_files("**/*.rknn"))
def test_every_task_for_one_core_is_simulated_and_estimated(path):
    tasks = disassemble(path).single_core_tasks
    assert tasks and all(task.estimated_ms and not (task.undecoded or task.hazards) for task in tasks)


@needs_shared
def test_relocated_addresses_connect_each_layer_to_the_next():
    def address(task, name):
        return next(command.value for command in task.commands if command.name == name)

    first, second = disassemble(FOLDER / "residual.rknn").tasks[:2]
    assert address(first, "DPU.DST_BASE_ADDR") == address(second, "CNA.FEATURE_DATA_ADDR") != 0
    assert address(first, "CNA.DCOMP_ADDR0") != address(second, "CNA.DCOMP_ADDR0")


@needs_shared
def test_layout_changes_are_named_and_listed_with_their_registers(capsys):
    ran = command(capsys, "disasm", FOLDER / "softmax.rknn")
    assert ran.status == 0
    assert "task 0: int8 to fp16 convert 4x4x32 -> 4x4x32 (exSoftmax13; 73 commands; estimated" in ran.out
    assert "task 2: fp16 max over channels 1x16x32 -> 16 values" in ran.out
    assert "task 12: scatter 8x2x8 atoms -> 8 surfaces" in ran.out
    assert "task 13: 8-bit transpose 8x16x1 atoms -> 8 squares" in ran.out
    assert "tp_en=1" in ran.out
    assert "DPU.LUT_ACCESS_DATA x513" in ran.out


@needs_shared
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content[:5000], "cut short"),
        (lambda content: content[:20], "not a .rknn"),
        (lambda content: content.replace(b"rk3588", b"rk3568"), "for 'rk3568'"),
        (lambda content: content[:64] + bytes(len(content)), "encrypted"),
    ],
)
def test_an_unusable_file_is_one_line(capsys, tmp_path, change, cause):
    path = tmp_path / "model.rknn"
    path.write_bytes(change((FOLDER / "conv_pc_3x3.rknn").read_bytes()))
    assert command(capsys, "disasm", path).is_mistake(cause)


@pytest.mark.parametrize("path", FILES)
def test_a_mutated_file_gives_a_listing_or_a_clean_error(path):
    rng, content = random.Random(path.name), path.read_bytes()
    outcomes = set()
    for _ in range(60):
        mutant = bytearray(content)
        for _ in range(rng.choice((1, 8, 64))):
            start = rng.randrange(len(mutant) - 4)
            patch = rng.choice((rng.randbytes(1), rng.randbytes(4), b"\xff\xff\xff\x7f", bytes(4)))
            mutant[start : start + len(patch)] = patch
        try:
            tasks = read_rknn(bytes(mutant)).lists[0]
        except InputError as error:
            assert "\n" not in str(error)
            outcomes.add("refused")
            continue
        listed = list_job([task.words for task in tasks], [""] * len(tasks), KernelDriver.RKNPU)
        assert [tuple(c.encode() for c in task.commands) for task in listed] == [task.words for task in tasks]
        outcomes.add("listed")
    assert outcomes == {"refused", "listed"}
