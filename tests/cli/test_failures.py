"""Names that are not UTF-8, a full disk and a failing device each end in a result or in one line."""

import os
import resource
import subprocess
import sys

import pytest

import pydelegate
from pydelegate.delegate import devices
from pydelegate.simulator.faults import Faults
from pydelegate.simulator.kernel.base import Environment
from synthetic.models import build_model
from synthetic.nets import Net
from tests.support.hosts import DEMO_PHOTO
from tests.support.shared import ROOT
from tests.support.tools import FLAGS, command

LATIN_1 = b"caf\xe9"
RUNNING = [("bench", "--runs", "1"), ("compare",), ("classify", "-i", DEMO_PHOTO, "-m")]
running_commands = pytest.mark.parametrize("words", RUNNING, ids=lambda words: words[0])


def classifier(path, name="scores"):
    net = Net(0, "uint8")
    scores = net.dense(net.conv(net.input((1, 8, 8, 3)), 16), 10, depth=8 * 8 * 16)
    for tensor in net.model.tensors:
        tensor.name = name
    path.write_bytes(build_model([(net.model, [scores])], signatures=[name]))
    return path


@pytest.mark.parametrize("json", [(), ("--json",)], ids=["text", "json"])
@pytest.mark.parametrize("words", [*RUNNING, ("partition",), ("disasm",)], ids=lambda words: words[0])
def test_names_that_are_not_utf_8(words, json, tmp_path, capfd):
    model = classifier(tmp_path / os.fsdecode(LATIN_1 + b".tflite"), LATIN_1)
    folder = tmp_path / os.fsdecode(LATIN_1)
    ran = command(capfd, *words, model, *FLAGS, "-o", f"dump:{folder}", *json)
    assert ran.status == 0, ran.err
    assert bool(list(folder.iterdir())) == (words in RUNNING)


def test_an_unusable_folder_whose_name_is_not_utf_8(tmp_path):
    (taken := tmp_path / os.fsdecode(LATIN_1)).touch()
    with pytest.raises(pydelegate.InputError, match="cannot write captures into .*caf"):
        pydelegate.load(device="sim", dump=taken)


def test_a_dump_that_fills_its_disk(tmp_path):
    words = ["bench", classifier(tmp_path / "model.tflite"), *FLAGS, "-o", f"dump:{tmp_path / 'dump'}"]
    result = subprocess.run(
        [sys.executable, "-m", "pydelegate", *words],
        cwd=ROOT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    lines = [line for line in result.stderr.splitlines() if not line.startswith("INFO: ")]
    assert result.returncode == 2
    assert lines == [f"pydelegate: cannot write captures into {tmp_path / 'dump'}: File too large"]
    assert list((tmp_path / "dump").iterdir()) == []


@running_commands
@pytest.mark.parametrize("target", ["rocket", "rknpu"])
def test_a_device_that_fails_while_running_exits_3(words, target, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(devices, "Environment", lambda choice, chip: Environment(choice, Faults(hangs=99)))
    ran = command(capfd, *words, classifier(tmp_path / "model.tflite"), *FLAGS, "-o", f"target:{target}")
    assert (ran.status, ran.out) == (3, "")
    assert "NPU" in ran.err.splitlines()[-1] and "Node number" not in ran.err


def test_a_models_own_words_do_not_decide_the_kind_of_error(tmp_path, capfd):
    net = Net(0, "int8")
    (tmp_path / "model.tflite").write_bytes(net.build(net.unary("pydelegate: not edgetpu-custom-op", net.input((4,)))))
    assert command(capfd, "partition", tmp_path / "model.tflite", *FLAGS).is_mistake("TFLite cannot run")
