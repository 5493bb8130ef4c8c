import csv
from dataclasses import replace
from functools import cache

import pytest

from pydelegate.errors import InputError
from pydelegate.npu.chip import RK3576
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.decode import decode_job
from pydelegate.npu.elements import FLOAT32, INT4, INT8, INT16, INT32, TFLOAT32
from pydelegate.npu.latency import compute_cycles, estimate, traffic_bytes
from pydelegate.npu.timing import stock_timing
from pydelegate.options import resolve_options
from pydelegate.streams.capture import load_capture
from pydelegate.tools.jobs import capture_jobs, program_jobs
from tests.support.recipes import convolution
from tests.support.running import delegated
from tests.support.shared import ROOT, SHARED, needs_shared


def jobs_of(name):
    return capture_jobs(load_capture(SHARED / "captures" / f"{name}.npz"))


def own_jobs(name):
    return capture_jobs(load_capture(ROOT / "tests" / "captures" / f"{name}.npz"))


@needs_shared
@pytest.mark.parametrize(
    ("name", "target", "published_ms"),
    [
        ("mesa/mobilenet_v2_1.0_224", KernelDriver.ROCKET, 15),
        ("vendor/mobilenet_v2", KernelDriver.RKNPU, 2.2188),
    ],
)
def test_whole_networks_are_within_a_quarter_of_the_published_times(name, target, published_ms):
    assert estimate(jobs_of(name), stock_timing(target)).ms == pytest.approx(published_ms, rel=0.25)


@needs_shared
def test_cycles_and_traffic_follow_the_vendors_own_estimate():
    with (SHARED / "hardware" / "vendor-estimates.csv").open() as file:
        total = list(csv.DictReader(file))[-1]
    found = estimate(jobs_of("vendor/mobilenet_v2"), stock_timing(KernelDriver.RKNPU))
    assert sum(task.compute_cycles for task in found.tasks) == int(total["npu_cycles"])
    assert found.cycles == pytest.approx(int(total["total_cycles"]), rel=0.02)
    assert found.traffic_bytes == pytest.approx(int(total["ddr_cycles"]) * 23.6, rel=0.02)


@needs_shared
def test_a_broadcast_operand_is_fetched_once():
    (task,) = decode_job(jobs_of("vendor/add_bcast")[0])
    surfaces, pixels = len(task.output.surfaces), task.output.height * task.output.width
    assert traffic_bytes(task) == 16 * surfaces * (2 * pixels + 1)


@needs_shared
def test_a_pool_costs_its_input():
    (task,) = decode_job(jobs_of("vendor/maxpool_2x2")[0])
    atoms = len(task.features.surfaces) * task.features.height * task.features.width
    assert (compute_cycles(task), traffic_bytes(task)) == (2 * atoms, 16 * (atoms + atoms // 4))


@needs_shared
@pytest.mark.parametrize(
    ("name", "cycles_an_atom", "atoms"),
    [("transpose_to_nhwc", 4, 384), ("transpose_hw", 2, 120), ("fp16_gelu", 8, 240)],
)
def test_layout_changes_and_conversions_cost_a_pass_over_their_wider_side(name, cycles_an_atom, atoms):
    tasks = estimate(jobs_of(f"extended/vendor/{name}"), stock_timing(KernelDriver.RKNPU)).tasks
    uploads = 2 * (name == "fp16_gelu")  # a copy of one atom carries the table
    assert sum(task.compute_cycles for task in tasks) == cycles_an_atom * atoms + uploads


@pytest.mark.parametrize(
    ("read", "written", "cycles_a_pixel"),
    [(INT4, INT16, 16), (INT8, INT8, 8), (INT8, INT32, 32), (INT16, INT16, 16), (TFLOAT32, FLOAT32, 32)],
    ids=str,
)
def test_a_convolutions_cycles_follow_its_types(read, written, cycles_a_pixel):
    (task,) = decode_job([convolution((4, 8, 128), 64, read, written).words()])
    assert compute_cycles(task) == 32 * cycles_a_pixel


@needs_shared
def test_only_the_task_that_uploads_a_table_pays_for_it():
    tasks = estimate(jobs_of("extended/vendor/fp16_gelu"), stock_timing(KernelDriver.RKNPU)).tasks
    assert [task.compute_cycles for task in tasks if task.ms > stock_timing(KernelDriver.RKNPU).table_upload_ms] == [2]


def test_weights_that_are_kept_are_not_fetched_again():
    (task,) = decode_job(own_jobs("conv3x3_same")[0])
    keeping = replace(task, source=replace(task.source, keeps_weights=True))
    assert traffic_bytes(task) - traffic_bytes(keeping) == task.source.weight_bytes


@pytest.mark.parametrize(("target", "more_submits"), [(KernelDriver.ROCKET, 0), (KernelDriver.RKNPU, 1)])
def test_a_second_job_pays_for_a_submit_only_where_it_needs_one(target, more_submits):
    job = own_jobs("conv3x3_same")[0]
    apart, together = estimate([job, job], stock_timing(target)), estimate([job + job], stock_timing(target))
    assert apart.ms - together.ms == pytest.approx(more_submits * stock_timing(target).submit_ms)
    assert apart.cycles == together.cycles


def test_chained_tasks_start_sooner():
    job = own_jobs("conv3x3_same")[0]
    assert (
        estimate([3 * job], stock_timing(KernelDriver.RKNPU).at_clock(200)).ms
        < estimate([3 * job], stock_timing(KernelDriver.ROCKET)).ms - 0.09
    )


@pytest.mark.parametrize("target", KernelDriver)
def test_a_tiny_job_takes_its_published_time(target):
    tiny = convolution((1, 1, 16), 16, INT8, INT8).words()
    assert estimate([[tiny]], stock_timing(target)).ms == pytest.approx(0.054, abs=0.001)


def test_the_clock_speeds_up_work_until_memory_limits_it():
    jobs = own_jobs("conv3x3_split_rows")
    slow, fast, faster, fastest = (
        estimate(jobs, stock_timing(KernelDriver.RKNPU).at_clock(mhz)).ms for mhz in (200, None, 1e6, 1e7)
    )
    assert slow > 2 * fast > 2 * faster
    assert faster == fastest


@pytest.mark.parametrize("clock", [0, -5, float("nan"), float("inf")])
def test_a_senseless_clock_is_refused(clock):
    with pytest.raises(InputError, match="clock"):
        resolve_options({"clock": clock})


def rk3576_ms(jobs):
    return estimate(jobs, stock_timing(KernelDriver.RKNPU, RK3576), chip=RK3576).ms


@cache
def vendors_rk3576_ms(name):
    return rk3576_ms(capture_jobs(load_capture(SHARED / f"vendor-programs/rk3576-{name}.npz")))


@needs_shared
@pytest.mark.parametrize("name, board_ms", [("mobilenet_v2", 2.14), ("resnet50_v2", 10.10), ("yolov8n_zoo", 11.09)])
def test_the_rk3576s_networks_are_within_15_percent_of_the_published_times(name, board_ms):
    assert vendors_rk3576_ms(name) == pytest.approx(board_ms, rel=0.15)


@needs_shared
@pytest.mark.parametrize(
    "model, theirs",
    [("models/tf2_mobilenet_v2_1.0_224_ptq", "mobilenet_v2"), ("recent/yolov8n_640_int8", "yolov8n_zoo")],
)
def test_our_rk3576_programs_are_no_slower_than_the_vendors(model, theirs):
    _, plan = delegated(SHARED / f"corpus/{model}.tflite", chip="rk3576", target="rknpu")
    (partition,) = plan.partitions
    assert sum(op.macs for op in partition.operations) >= 0.99 * sum(op.macs for op in plan.graph.operations)
    assert rk3576_ms(program_jobs(partition.program)) <= vendors_rk3576_ms(theirs)
