"""The RK3576's registers, decoder and hazards, and the simulator on its captures."""

import csv
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from pydelegate.errors import InputError, StreamError
from pydelegate.npu.chip import RK3576, RK3588
from pydelegate.npu.decode import CoreState, decode_job, load_job
from pydelegate.npu.description import is_unusual
from pydelegate.npu.hazards import Standing, find_hazards
from pydelegate.npu.rk3576.registers import CNA, DPU, DPU_RDMA
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.playback import load_machine, run_capture
from pydelegate.streams.capture import CaptureFolder, load_capture
from pydelegate.tools.jobs import capture_jobs
from tests.support.boards import with_fields
from tests.support.opencl import every_engine
from tests.support.shared import ROOT, SHARED, needs_shared, shared_files

FOLDER = SHARED / "rk3576/captures"
# Tables that do not span ±16384, and an average that skips its padding.
FOR_THE_REFERENCE_ENGINE = {"table_asymmetric", "table_sigmoid", "table_step_16", "pool_average_exclude_padding"}


def has_floats(path):
    return path.stem.startswith("fp16") or path.stem == "conv_deep_sparse"


def first_job(name):
    return capture_jobs(load_capture(FOLDER / f"{name}.npz"))[0]


@needs_shared
def test_every_field_is_where_the_published_map_has_it():
    with (SHARED / "rk3576/registers.csv").open() as file:
        rows = list(csv.DictReader(file))
    published = {(int(r["address"], 16), r["field"].lower(), int(r["low_bit"]), int(r["high_bit"])) for r in rows}
    ours = {
        (address, name, field.low, field.low + field.mask.bit_length() - 1)
        for address, register in RK3576.registers.by_address.items()
        for name, field in register.fields.items()
    }
    assert set(RK3576.registers.by_address) == {address for address, *_ in published}
    # A register that is always zero has no fields here. The vendor's YOLOv8n has the notch.
    assert {field for field in published - ours if field[1] != "value"} == {(0x4104, "lut_access_data", 0, 31)}
    assert ours - published == {(0x4104, "lut_access_data", 0, 15), (0x6024, "notch_addr", 16, 28)}


@every_engine
@pytest.mark.parametrize("path", shared_files("rk3576/captures/**/*.npz"))
def test_an_8_bit_capture_gives_its_outputs_and_any_other_is_refused(path, engine):
    capture = load_capture(path)
    assert capture.chip is RK3576
    if has_floats(path):
        with pytest.raises(StreamError, match="hazard 101|modelled"):
            run_capture(capture, EngineChoice(engine), spoils_unused_lanes=True)
        return
    results = run_capture(capture, EngineChoice(engine), spoils_unused_lanes=True)
    assert results and all(result.passed for result in results)
    if engine != "reference":
        with closing(load_machine(capture, EngineChoice(engine))) as machine:
            declined = [task for task in machine.describe(capture.jobs[0]) if not machine.engine.accepts(task)]
        assert all(map(is_unusual, declined)) and bool(declined) == (path.stem in FOR_THE_REFERENCE_ENGINE)


@needs_shared
def test_a_changed_scalar_operand_reaches_a_job_that_has_run():
    capture = load_capture(FOLDER / "vendor/add.npz")
    (job,), (output,) = capture.jobs, capture.outputs
    with closing(load_machine(capture, EngineChoice("native"))) as machine:
        results = []
        for _ in range(2):
            machine.run(job)
            results.append(machine.memory.view(output.address, 64).copy())
            multiplier = machine.describe(job)[0].scalars[1]
            machine.write(*machine.memory.locate(multiplier.start, 2), np.zeros(2, np.uint8))
    assert not np.array_equal(*results)


@needs_shared
@pytest.mark.parametrize(
    ("number", "register", "fields", "standing"),
    [
        (101, DPU.DATA_FORMAT, {"out_precision": 2}, Standing.REFUSED),
        (104, CNA.CBUF_CON1, {"data_entries": 1}, Standing.REFUSED),
        (104, CNA.CBUF_CON0, {"data_end": 64}, Standing.REFUSED),
        (104, CNA.CBUF_WEIGHTS, {"end_weight_bank": 4}, Standing.REFUSED),
        (104, CNA.CBUF_CON0, {"data_end": 4352}, Standing.TOLERATED),
        (106, CNA.DATA_SIZE1, {"datain_channel_m1": 8192}, Standing.REFUSED),
        (108, DPU.UNKNOWN_40D0, {"value": 0xFFFF}, Standing.REFUSED),
        (110, DPU_RDMA.BRDMA_CFG, {"scalar_mul": 1}, Standing.TOLERATED),
        (111, DPU.BS_CFG_2, {"size_e_last": 0}, Standing.REFUSED),
        (112, CNA.DMA_CON3, {"fetched_atoms": 5}, Standing.TOLERATED),
        (26, CNA.CBUF_SPLIT, {"keep_rows": 1}, Standing.REFUSED),
    ],
)
def test_a_hazard_is_found_in_a_sound_task_that_is_changed(number, register, fields, standing):
    (words,) = first_job("boards/conv_3x3")
    sound, changed = (
        next(load_job([each], CoreState(chip=RK3576))) for each in (words, with_fields(words, register, **fields))
    )
    assert list(find_hazards(sound, Standing.TOLERATED)) == []
    assert number in [hazard.number for hazard in find_hazards(changed, standing)]
    assert bool(list(find_hazards(changed))) == (standing == Standing.REFUSED)


@needs_shared
def test_one_chips_commands_are_refused_by_the_other():
    with pytest.raises(StreamError, match="no known register of the RK3588"):
        decode_job(first_job("boards/conv_3x3"))
    (job,) = capture_jobs(load_capture(ROOT / "tests/captures/conv3x3_same.npz"))
    with pytest.raises(StreamError, match="no known register of the RK3576"):
        decode_job(job, CoreState(chip=RK3576))


def test_a_capture_records_its_chip_and_an_old_one_is_the_rk3588s(tmp_path):
    old, folder = load_capture(ROOT / "tests/captures/conv3x3_same.npz"), CaptureFolder(tmp_path, "capture")
    assert old.chip is RK3588
    assert load_capture(folder.add(replace(old, chip=RK3576))).chip is RK3576
    with pytest.raises(InputError, match="for the chip 'rk3562', and this pydelegate knows only rk3588 and rk3576"):
        load_capture(folder.add(replace(old, chip=replace(RK3588, name="rk3562"))))
