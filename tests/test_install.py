"""The package as users get it. These tests download packages and compile the C parts: `make test-install`."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from synthetic.nets import Net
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
)
from tests.support.shared import ROOT, needs_shared

pytestmark = pytest.mark.install

ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
PYTHON_HOST = """
import ctypes, sys
create = ctypes.PyDLL("./libteflon.so").tflite_plugin_create_delegate
create.restype = ctypes.c_void_p
assert create(None, None, 0, None)
print(*sys.modules["pydelegate"].__path__)
"""
EACH_RUNTIME = """
import importlib, sys, pydelegate
tflite = importlib.import_module(f"{sys.argv[1]}.interpreter")
interpreter = tflite.Interpreter(sys.argv[2], experimental_delegates=[pydelegate.load(device="sim")])
interpreter.allocate_tensors()
interpreter.invoke()
print(*{"ai_edge_litert", "tflite_runtime"} & sys.modules.keys())
"""


def call(*command, folder):
    result = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pythons():
    """The system's Python, which Debian links statically, and one of each supported version that can be found."""
    found = {"system": Path("/usr/bin/python3")}
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    readable = os.access(pyenv, os.R_OK)  # after `su`, the variable may still name another user's folder
    for version in ("3.10", "3.11", "3.12", "3.13", "3.14"):
        installed = pyenv.glob(f"versions/{version}.*/bin/python") if readable else iter(())
        if path := next(installed, None) or shutil.which(f"python{version}"):
            found[version] = path
    return [pytest.param(path, id=name) for name, path in found.items()]


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """The wheel is built from the sdist, so a file that the sdist lacks shows in both."""
    folder = tmp_path_factory.mktemp("dist")
    call("git", "clone", ROOT, "source", folder=folder)
    call(sys.executable, "-m", "build", "--outdir", ".", "source", folder=folder)
    shutil.rmtree(folder / "source")
    return folder


def recent_model():
    """tflite-runtime 2.14 knows no dense layer with a scale for each channel."""
    net = Net(0, "int8")
    result = net.dense(net.input((1, 32)), 16, spread=4)
    net.model.operations[0] = net.model.operations[0]._replace(version=12)
    return net.build(result)


def pip(*arguments, folder):
    return call(sys.executable, "-m", "pip", "--python", "environment", *arguments, folder=folder)


def check_install(python, requirement, folder):
    call(python, "-m", "venv", "--without-pip", "environment", folder=folder)
    pip("install", "--no-compile", requirement, folder=folder)
    command = folder / "environment/bin/pydelegate"
    files = ["-i", DEMO_PHOTO, "-m", DEMO_MODEL, "-l", DEMO_LABELS]
    classified = json.loads(call(command, "classify", *files, "--delegate", "sim", "--json", folder=folder))
    assert classified["images"][0]["top"][0]["label"] == "military uniform"
    assert "in 1 partition" in classified["ran_on"]  # a fault in the compiler leaves the right label to the CPU

    installed = folder / "environment/bin/python"
    has_both = str(requirement).endswith("[tflite-runtime]")
    for runtime in ["ai_edge_litert", "tflite_runtime"] if has_both else ["ai_edge_litert"]:
        assert call(installed, "-c", EACH_RUNTIME, runtime, DEMO_MODEL, folder=folder) == f"{runtime}\n"
    (folder / "recent.tflite").write_bytes(recent_model())
    report = call(command, "partition", "recent.tflite", "-o", "policy:all", "--html", "page.html", folder=folder)
    assert "FULLY_CONNECTED" in report

    library = Path(call(command, "path", folder=folder).strip())
    assert library.is_relative_to(folder) and library.with_name("py.typed").exists()
    (folder / "libteflon.so").symlink_to(library)
    result = run_c_host(build_c_host(folder), folder / "libteflon.so", "device", "sim")
    assert (result.returncode, result.stdout) == (0, C_HOST_OUTPUT), result.stderr

    # Python programs from outside the environment: one with no packages, and one that may be of another version.
    for host in (python, sys.executable):
        assert call(host, "-c", PYTHON_HOST, folder=folder) == f"{library.parent}\n"
    return library.parent


@pytest.mark.parametrize("python", pythons())
def test_one_wheel_serves_every_python(distributions, python, tmp_path):
    package = check_install(python, next(distributions.glob("*-abi3-*.whl")), tmp_path)
    tracked = call("git", "ls-tree", "-r", "--name-only", "HEAD", folder=ROOT / "pydelegate").splitlines()
    assert [name for name in tracked if "/c/" not in name and not (package / name).exists()] == []
    # The other tests run on one version of Python, so here every strategy is compiled and run.
    doctor = [tmp_path / "environment/bin/pydelegate", "doctor", "--json", "-o", "device:sim;target:rknpu"]
    assert {answer["result"] for answer in json.loads(call(*doctor, folder=tmp_path))["answers"]} == {"passed"}


def test_the_sdist_with_tflite_runtime_where_that_has_wheels(distributions, tmp_path):
    extra = "[tflite-runtime]" if sys.version_info < (3, 12) else ""
    check_install(sys.executable, f"{next(distributions.glob('*.tar.gz'))}{extra}", tmp_path)


def test_an_install_changes_neither_numpy_nor_opencv(distributions, tmp_path):
    """With the system's Python, which on Debian 12 is 3.11."""
    call("/usr/bin/python3", "-m", "venv", "--without-pip", "environment", folder=tmp_path)
    pip("install", "--no-compile", "numpy>=2", "opencv-python-headless>=4.12", folder=tmp_path)
    before = set(pip("freeze", folder=tmp_path).splitlines())
    check_install("/usr/bin/python3", next(distributions.glob("*.whl")), tmp_path)
    assert before < set(pip("freeze", folder=tmp_path).splitlines())
    pip("check", folder=tmp_path)
    call(tmp_path / "environment/bin/python", "-c", "import cv2, pydelegate; pydelegate.load()", folder=tmp_path)


@needs_shared
def test_frigate_with_a_fresh_install_beside_its_own_environment(distributions, tmp_path):
    """Set up as docs/hosts.md says."""
    check_install(sys.executable, next(distributions.glob("*.whl")), tmp_path)
    call(sys.executable, "-m", "venv", "--without-pip", "frigate", folder=tmp_path)
    call(sys.executable, "-m", "pip", "--python", "frigate", "install", "ai-edge-litert", "pillow", folder=tmp_path)
    (tmp_path / "detector.py").write_text(textwrap.dedent(FRIGATE))
    arguments = ["ai_edge_litert.interpreter", tmp_path / "libteflon.so", *FRIGATE_FILES]
    assert call(tmp_path / "frigate/bin/python", "detector.py", *arguments, folder=tmp_path) == TWO_DOGS


def test_a_git_url(tmp_path):
    check_install(sys.executable, f"git+{ROOT.as_uri()}", tmp_path)
