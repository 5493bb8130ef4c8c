import numpy as np
import pytest

from pydelegate.delegate.devices import open_simulator, open_system
from pydelegate.errors import DeviceError, InputError
from pydelegate.npu import abi
from pydelegate.npu.commands import KernelDriver
from pydelegate.options import Options
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.playback import replay
from pydelegate.streams.capture import load_capture
from tests.support.boards import WatchedBoard, both_targets, program_for, run


@both_targets
@pytest.mark.parametrize("case", ["packed RGB input, odd width", "subtract", "float16 convolution"])
def test_a_programs_first_run_can_be_replayed(target, case, tmp_path):
    program = program_for(target, case)
    loaded = open_simulator(Options(target=target, engine="reference", dump=tmp_path / "new")).load(program)
    first, _ = run(loaded, program), run(loaded, program, 1)
    (path,) = (tmp_path / "new").iterdir()
    capture = load_capture(path)
    (result,) = replay(capture, EngineChoice("native"))
    assert (capture.expected_from, capture.target, result.passed) == ("simulator", target, True)
    np.testing.assert_allclose(result.values, first[0] - 128.0 * (first.dtype == np.uint8), atol=0.02)


def test_a_board_is_credited_and_a_failed_job_expects_nothing(tmp_path):
    (tmp_path / "partition-000.npz").write_text("mine")
    board, program = WatchedBoard(KernelDriver.ROCKET, hangs=1), program_for(KernelDriver.ROCKET)
    board.files[abi.COMPATIBLE_PATH] = b"rockchip,rk3588\0"
    device = open_system(Options(dump=tmp_path), board)
    with pytest.raises(DeviceError):
        run(device.load(program), program)
    run(device.load(program), program)
    failed, finished = (load_capture(tmp_path / f"partition-00{number}.npz") for number in (1, 2))
    assert (failed.expected_from, failed.outputs, "did not finish" in failed.note) == ("nothing", (), True)
    assert (finished.expected_from, finished.outputs[0].tolerance) == ("silicon", 1)
    assert (tmp_path / "partition-000.npz").read_text() == "mine"


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write captures into"):
        open_simulator(Options(dump=tmp_path / "file"))
