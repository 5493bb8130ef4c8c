"""The check as a user meets it: in processes of their own, on a device node."""

import json
import subprocess
import sys

from pydelegate.cli import main
from tests.support.checked import STRIDE_2
from tests.support.hosts import DEMO_LABELS, DEMO_MODEL, DEMO_PHOTO

# Two hosts that start together. The status is 0 only if both of theirs are.
TWICE = '"$@" > first.json & "$@" > second.json && wait $!'


def test_two_hosts_name_the_photo_on_a_board_that_hangs(tmp_path, capsys):
    classify = ["classify", "--json", "-i", str(DEMO_PHOTO), "-m", str(DEMO_MODEL), "-l", str(DEMO_LABELS)]
    pydelegate = [sys.executable, "-m", "pydelegate"]
    host = ["sh", "-c", TWICE, "sh", *pydelegate, *classify, "--delegate", "npu", "-o", f"cache:{tmp_path}"]
    command = [*pydelegate, "emulate", "--fault", f"hang:{STRIDE_2}", "--", *host]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    notices = [line for line in done.stderr.splitlines() if "failed a check" in line]
    assert done.returncode == 0 and len(notices) == 2 and "Nodes on the CPU: 3,7,11,23." in notices[0], done.stderr
    for name in ("first", "second"):
        report = json.loads((tmp_path / f"{name}.json").read_text())
        assert report["images"][0]["top"][0]["label"] == "military uniform" and "partitions" in report["ran_on"]
    (file,) = tmp_path.glob("*/*/report.json")
    assert 1 <= sum(hang["count"] for hang in json.loads(file.read_text())["hangs"]) <= 2
    assert main(["disasm", str(file.parent / "layer-000.npz")]) == 0 and "CNA" in capsys.readouterr().out
