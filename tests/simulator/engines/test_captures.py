from contextlib import closing

import pytest

from pydelegate.npu.access import constants_read, cubes_read, is_order_free
from pydelegate.npu.description import DpuTask, Fetch
from pydelegate.npu.elements import INT4, INT16, TFLOAT32
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.engines.native.fields import Batch
from pydelegate.simulator.playback import load_machine, run_capture
from pydelegate.streams.capture import load_capture
from tests.support.native import assert_like_the_reference, every_instruction_set
from tests.support.shared import shared_files

CAPTURES = shared_files("captures/**/*.npz")


def tasks_of(capture, machine):
    return [task for job in capture.jobs for task in machine.describe(job)]


@pytest.mark.parametrize("engine", ["reference", "native"])
@pytest.mark.parametrize("path", CAPTURES)
def test_a_capture_gives_its_expected_outputs(path, engine):
    results = run_capture(load_capture(path), EngineChoice(engine), spoils_unused_lanes=True)
    assert results and all(result.passed for result in results)
    if path.stem.startswith("silicon"):
        assert all(result.max_error == 0 for result in results)


@pytest.mark.parametrize("path", CAPTURES)
def test_every_instruction_set_leaves_the_references_bytes_in_all_of_memory(path):
    capture = load_capture(path)
    contents = {buffer.address: buffer.data for buffer in capture.buffers}
    tasks = tasks_of(capture, load_machine(capture, EngineChoice("reference")))
    assert_like_the_reference(contents, tasks, *every_instruction_set())


@pytest.mark.parametrize("path", CAPTURES)
def test_the_kernels_take_every_task_but_the_rarest(path):
    capture = load_capture(path)
    with closing(load_machine(capture, EngineChoice("native"))) as machine:
        tasks = [task for task in tasks_of(capture, machine) if not is_rare(task)]
        assert all(map(machine.engine.accepts, tasks))
        assert all(isinstance(step, Batch) for step in machine.engine.lower(tasks))


def is_rare(task):
    """As docs/internals/simulator.md lists them."""
    if not is_order_free(task):
        return True
    if not isinstance(task, DpuTask):
        return False
    if isinstance(task.source, Fetch):
        return task.types.input is INT16 and bool(constants_read(task) or cubes_read(task)[1:])
    return task.types.input in (INT4, INT16, TFLOAT32) or bool(task.source.converter and task.source.converter.signed)
