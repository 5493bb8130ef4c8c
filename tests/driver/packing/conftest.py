import shutil
import subprocess
from pathlib import Path

import pytest

from pydelegate.driver.packing import build

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.fixture(scope="session")
def under_qemu(tmp_path_factory):
    """Gives a function that starts run_transfers.c, built for arm64, with some arguments."""
    if not (shutil.which(COMPILER) and shutil.which(QEMU)):
        pytest.skip("needs gcc-aarch64-linux-gnu and qemu-user")
    path = tmp_path_factory.mktemp("arm64") / "run_transfers"
    sources = [*build.SOURCES, Path(__file__).with_name("run_transfers.c")]
    subprocess.run([COMPILER, *build.FLAGS, "-static", "-I", build.FOLDER, *sources, "-lm", "-o", path], check=True)
    command = [QEMU, "-cpu", "cortex-a76", path]
    return lambda *arguments: subprocess.Popen([*command, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
