"""The programs that people load the delegate into."""

import errno
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pydelegate
from pydelegate.delegate import devices, state_of
from pydelegate.host import runtime
from pydelegate.npu.commands import KernelDriver
from pydelegate.simulator.board import Board
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.kernel.base import DrmFile, Environment, fail
from tests.support.hosts import (
    C_HOST_OUTPUT,
    DEMO_LABELS,
    DEMO_MODEL,
    DEMO_PHOTO,
    FRIGATE,
    FRIGATE_FILES,
    TWO_DOGS,
    build_c_host,
    run_c_host,
    run_python,
)
from tests.support.shared import ROOT, needs_shared


def test_label_images_sequence():
    options = dict(map(str.strip, pair.split(":")) for pair in ["device: sim", " threads: 1"])
    delegate = runtime.load_delegate(pydelegate.library_path(), options)
    interpreter = runtime.Interpreter(model_path=str(DEMO_MODEL), experimental_delegates=[delegate], num_threads=None)
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    photo = Image.open(DEMO_PHOTO).resize((source["shape"][2], source["shape"][1]))
    interpreter.set_tensor(source["index"], np.expand_dims(photo, axis=0))
    interpreter.invoke()
    best = np.squeeze(interpreter.get_tensor(result["index"])).argsort()[-1]
    assert DEMO_LABELS.read_text().splitlines()[best] == "military uniform"
    (partition,) = state_of(delegate).plans[0].partitions
    names = [operation.op for operation in partition.operations]
    assert (sum(name.endswith("CONV_2D") for name in names), names.count("AVERAGE_POOL_2D")) == (28, 1)


ELF_MACHINE, ELF_AARCH64 = 18, 183  # a byte of the header, and its value


@needs_shared
def test_frigates_sequence_through_a_link(tmp_path):
    link = tmp_path / "libteflon.so"
    link.symlink_to(pydelegate.library_path())
    # Without PYTHONPATH: the library has to find its package.
    arguments = {"folder": tmp_path, "PYTHONPATH": "", "PYDELEGATE_OPTIONS": "verbose:1"}
    result = run_python(FRIGATE, runtime.Interpreter.__module__, link, *FRIGATE_FILES, **arguments)
    assert (result.returncode, result.stdout) == (0, TWO_DOGS), result.stderr
    assert "in 1 partition" in result.stderr


def test_a_copy_of_the_library_uses_the_hosts_package(tmp_path):
    """As when the one file is mounted into a container."""
    copy = shutil.copy(pydelegate.library_path(), tmp_path / "libteflon.so")
    source = """
        import ctypes, sys
        create = ctypes.PyDLL(sys.argv[1]).tflite_plugin_create_delegate
        create.restype = ctypes.c_void_p
        sys.path = [entry for entry in sys.path if entry]
        sys.modules.update(dict.fromkeys(sys.argv[2:]))
        print([bool(create(None, None, 0, None)) for _ in range(2)])
    """
    result = run_python(source, copy)
    assert (result.stdout, result.stderr.count("the simulator stands in")) == ("[True, True]\n", 1)
    result = run_python(source, copy, "numpy")
    assert result.stdout == "[False, False]\n"
    assert re.match(r"pydelegate: cannot start in /.*python.*: ModuleNotFoundError: .*numpy", result.stderr)


def board_with(node):
    board = Board(KernelDriver.ROCKET, Environment(EngineChoice()))
    board.openers = {"/dev/accel/accel0": lambda: node(board.environment)} if node else {}
    return board


@pytest.mark.parametrize("device", ["auto", "npu"])
@pytest.mark.parametrize(
    ("node", "message"),
    [
        (None, "there is no node in /dev/accel"),
        (lambda environment: fail(errno.EACCES), "no permission to open /dev/accel/accel0"),
        (lambda environment: DrmFile(environment, "habanalabs", (1, 0, 0)), "accel0 belongs to habanalabs"),
    ],
)
def test_an_rk3588_whose_npu_cannot_be_opened_says_why_and_never_simulates(monkeypatch, device, node, message):
    monkeypatch.setattr(devices, "Linux", lambda: board_with(node))
    with pytest.raises(ValueError, match=f"Failed to load delegate.*\npydelegate: .*{message}"):
        runtime.load_delegate(pydelegate.library_path(), {"device": device})
    with pytest.raises(pydelegate.DeviceError, match=f"^[^\n]*{message}"):
        pydelegate.load(device=device)


@pytest.fixture(scope="module")
def c_host(tmp_path_factory):
    return build_c_host(tmp_path_factory.mktemp("host"))


@pytest.fixture
def installed(tmp_path):
    """The library in a new environment, whose other packages are those of the running one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "my envïronment"], check=True)
    packages = next(tmp_path.glob("*/lib/python3.*/site-packages"))
    (packages / "others.pth").write_text(sysconfig.get_path("platlib"))
    (packages / "pydelegate").mkdir()
    for path in set((ROOT / "pydelegate").iterdir()) - set(ROOT.glob("pydelegate/*.so.python")):
        copy = shutil.copy if path.name == "libpydelegate.so" else os.symlink
        copy(path, packages / "pydelegate" / path.name)
    return packages / "pydelegate" / "libpydelegate.so"


def test_a_c_host_starts_the_environment_of_a_linked_library(c_host, installed, tmp_path):
    (tmp_path / "libteflon.so").symlink_to(installed)
    (tmp_path / "sysconfig.py").write_text("raise SystemExit('imported from the current folder')")
    result = run_c_host(c_host, "./libteflon.so", "device", "sim", folder=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, C_HOST_OUTPUT, "")


def test_a_c_host_starts_the_environment_that_built_a_checkout(c_host):
    result = run_c_host(c_host, pydelegate.library_path(), "device", "sim")
    assert (result.returncode, result.stdout, result.stderr) == (0, C_HOST_OUTPUT, "")


def test_a_c_host_is_told_on_stderr_why_there_is_no_delegate(c_host, installed, tmp_path):
    def reason(library, *option, **variables):
        result = run_c_host(c_host, library, *option, **variables)
        assert result.returncode == 2
        return result.stderr.splitlines()[-1]

    assert reason(installed, "devise", "npu").startswith("pydelegate: unknown option 'devise'")
    assert reason(installed, PYTHONHOME=str(tmp_path)).endswith(" does not run")
    stray = shutil.copy(installed, tmp_path)
    assert reason(stray, PATH=str(tmp_path)) == "pydelegate: cannot start python3: No such file or directory"
    (installed.parents[1] / "others.pth").unlink()
    assert "No module named" in reason(installed)


def test_importing_the_package_loads_nothing_heavy():
    result = run_python("import pydelegate, sys; print(pydelegate.__version__, {'numpy', 'cffi'} & set(sys.modules))")
    assert result.stdout == f"{pydelegate.__version__} set()\n"


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="needs the package gcc-aarch64-linux-gnu")
def test_the_shim_cross_compiles_for_aarch64(tmp_path, monkeypatch):
    (tmp_path / "delegate_shim").symlink_to(ROOT / "delegate_shim")
    monkeypatch.chdir(tmp_path)
    # Debian's pyconfig.h includes one for each machine. This machine's suits any other with 64 bits.
    Path("include").mkdir()
    Path("include/aarch64-linux-gnu").symlink_to(f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}")
    for extension in runpy.run_path("delegate_shim/build.py")["extensions"]():
        includes = [*extension.include_dirs, "include", sysconfig.get_path("include")]
        command = ["aarch64-linux-gnu-gcc", "-shared", "-fPIC", "-O1", *extension.extra_compile_args, "-o", "out.so"]
        subprocess.run([*command, *(f"-I{folder}" for folder in includes), *extension.sources], check=True)
        assert Path("out.so").read_bytes()[ELF_MACHINE] == ELF_AARCH64
