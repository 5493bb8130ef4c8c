from contextlib import closing

import numpy as np
import pytest

from pydelegate.npu.commands import KernelDriver
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.playback import load_machine, run_capture
from pydelegate.simulator.recorder import Recorder
from pydelegate.streams.capture import CaptureFolder, load_capture
from tests.support.shared import SHARED, needs_shared


@needs_shared
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("boards/matmul_fp16_to_fp32", np.float32),
        ("boards/matmul_int8_to_int32_row_major", np.int8),
        ("boards/pool_fp16_min_130_channels", np.float16),
        ("vendor/transpose_ch", np.int8),
        ("vendor/reduce_max_channels", np.int8),
        ("vendor/fp16_matmul_qk", np.float16),
    ],
)
def test_a_recording_of_any_mode_expects_its_results_and_replays(tmp_path, name, dtype):
    original = load_capture(SHARED / "captures" / "extended" / f"{name}.npz")
    recorder = Recorder(CaptureFolder(tmp_path, "submit"), "a test", KernelDriver.RKNPU)
    with closing(load_machine(original, EngineChoice())) as machine, recorder.watch(machine, original.jobs):
        for job in original.jobs:
            machine.run(job)
    recorded = load_capture(tmp_path / "submit-000.npz")
    (last,) = (output for output in recorded.outputs if output.address == original.outputs[-1].address)
    assert last.values.dtype == dtype and len(recorded.outputs) < 20
    assert all(result.max_error == 0 for result in run_capture(recorded, EngineChoice(), True))
    assert all(result.passed for result in run_capture(recorded, EngineChoice("reference"), True))
