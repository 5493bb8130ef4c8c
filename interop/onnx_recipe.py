"""Follows docs/rknn.md, as it is printed, from a generated ONNX model to an int8 one on the simulated NPU."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interop.environments import BUILD, ROOT, call, environment
from pydelegate.errors import InputError
from pydelegate.host.model import invoke
from pydelegate.tools.partition import report_plans
from pydelegate.tools.session import open_delegated, plan_model
from pydelegate.tools.wording import why_nothing_is_delegated

FOLDER = BUILD / "onnx"
WORK = FOLDER / "work"
OPTIONS = {"device": "sim", "target": "rknpu", "fp16": "1"}
# The int8 file itself loses about 0.01, on the CPU too.
LEAST_COSINES = {"model_int8.tflite": 0.98, "converted/model_float32.tflite": 0.9999}


def follow_the_page() -> None:
    python = environment(FOLDER / "python", "python=3.12")  # the page makes environments of its own
    path = os.pathsep.join([str(Path(sys.executable).parent), str(python), os.environ["PATH"]])
    page = (ROOT / "docs/rknn.md").read_text()
    install, script, convert = re.findall(r"^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    shutil.rmtree(WORK, ignore_errors=True)
    shutil.copytree(ROOT / "images", WORK / "photos", ignore=shutil.ignore_patterns("*.md"))
    (WORK / "quantise.py").write_text(script)
    call("sh", "-ec", install, folder=WORK, PATH=path)
    call(WORK / "convert/bin/python", ROOT / "interop/onnx_model.py", ROOT / "images/grace_hopper.jpg", folder=WORK)
    call("sh", "-ec", convert, folder=WORK, PATH=path)


def check(name: str, image: NDArray[Any], expected: NDArray[Any]) -> bool:
    delegated = open_delegated(WORK / name, OPTIONS)
    interpreter, report = delegated.interpreter, report_plans(name, delegated.plans)
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = source["quantization"]
    stored = np.clip(np.rint(image / scale) + zero_point, -128, 127) if scale else image
    invoke(WORK / name, interpreter, {source["index"]: stored.astype(source["dtype"])})
    scores = interpreter.get_tensor(result["index"]).astype(np.float64) - result["quantization"][1]
    cosine = float(np.vdot(scores, expected) / np.linalg.norm(scores) / np.linalg.norm(expected))
    print(f"{name}: {report.macs_percent:.0f}% of the MACs on the NPU; cosine to ONNX Runtime's scores {cosine:.5f}")
    return report.partitions == 1 and report.macs_percent == 100 and cosine >= LEAST_COSINES[name]


def float16_file_stays_on_the_cpu() -> bool:
    """The pages advise against that file, and would be out of date if the NPU took it."""
    try:
        reason = why_nothing_is_delegated(plan_model(WORK / "converted/model_float16.tflite", OPTIONS))
    except InputError as error:
        reason = str(error)
    print(f"converted/model_float16.tflite: {reason}")
    return reason is not None


def main() -> int:
    follow_the_page()
    with np.load(WORK / "expected.npz") as expected:
        results = [check(name, expected["image"], expected["scores"]) for name in LEAST_COSINES]
    return 0 if all([*results, float16_file_stays_on_the_cpu()]) else 1


if __name__ == "__main__":
    sys.exit(main())
