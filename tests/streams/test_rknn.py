import json
import random
import struct

import flatbuffers
import numpy as np
import pytest

from pydelegate.errors import InputError
from pydelegate.npu.commands import KernelDriver
from pydelegate.streams.listing import list_job
from pydelegate.streams.rknn import read_rknn
from pydelegate.tools.disasm import disassemble
from tests.support.rk3576_recipes import commands, convolution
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


def flat_table(builder, fields):
    """Add a table. By field number, a value is a byte, text, an array, or a list of such tables."""

    def vector(value):
        if not isinstance(value, list):
            return builder.CreateString(value) if isinstance(value, str) else builder.CreateNumpyVector(value)
        tables = [flat_table(builder, each) for each in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()

    vectors = {number: vector(value) for number, value in fields.items() if not isinstance(value, int)}
    builder.StartObject(max(fields) + 1)
    for number, value in fields.items():
        if number in vectors:
            builder.PrependUOffsetTRelativeSlot(number, vectors[number], 0)
        else:
            builder.PrependUint32Slot(number, value, 0)
    return builder.EndObject()


def test_an_rk3576s_file_has_a_list_for_each_core_alone_and_then_the_halves(tmp_path):
    words = commands(convolution(3, 5, 16, 24))
    records = np.array([[0, 0, 0, 0, 0, 0, len(words) - 4, 0, 0, 0]] * 9, np.uint32)
    node = {1: "Conv", 10: np.uint32([2, 1, 2]), 11: np.uint32([1])}
    graph = {0: [{2: 9, 5: "commands", 18: 0}, {2: 10, 5: "tasks", 18: 1}], 1: [node]}
    blobs = [{0: blob.ravel().view(np.uint8)} for blob in (np.array(words, np.uint64), records)]
    builder = flatbuffers.Builder()
    builder.Finish(flat_table(builder, {2: [graph], 8: "rk3576", 20: blobs}), b"RKNN")
    model = builder.Output()
    (path := tmp_path / "model.rknn").write_bytes(struct.pack("<8sQQ40x", b"RKNN", 6, len(model)) + model)
    listing = disassemble(path)
    sizes = {job.name: len(job.tasks) for job in listing.jobs}
    assert sizes == {"core 0 alone": 3, "core 1 alone": 3, "core 0 of 2": 1, "core 1 of 2": 2}
    assert listing.chip == "rk3576" and len(listing.single_core_tasks) == 3
    assert all(task.estimated_ms and not task.undecoded for task in listing.tasks)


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
