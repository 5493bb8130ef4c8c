"""Ultralytics' own `yolo predict`, unedited, finds on a virtual board what it finds on the CPU.

It lives in an environment without pydelegate, and is reached through `pydelegate run`.
"""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tflite.Model import Model
from tflite.TensorType import TensorType

from interop.environments import BUILD, PYDELEGATE, ROOT, call, environment

FOLDER = BUILD / "ultralytics"
SHARED = ROOT.parent / "shared"
# The delegate's library takes its packages from our environment only for the same version of Python.
FROM_CONDA = f"python={sys.version_info.major}.{sys.version_info.minor} pytorch-cpu torchvision libgl"
FROM_PIP = "ultralytics==8.4.190 ai-edge-litert"
OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(FOLDER)}
POSE_RECORD = {
    "task": "pose",
    "stride": 32,
    "batch": 1,
    "imgsz": [192, 192],
    "kpt_shape": [17, 3],
    "names": {0: "person"},
}
_TENSOR_TYPE = 6  # the field's place in its FlatBuffer vtable

# Weak boxes come and go with any change of rounding, so each side's sure objects are sought among all the other's.
SURE, LISTED = 0.6, 0.25
LEAST_OVERLAP = 0.75  # intersection over union; COCO's strict level
MOST_KEYPOINT_ERROR = 0.05  # the mean distance, as a share of the box's height. One step of the pose model's is 0.02.


def pose_model() -> Path:
    """Give the pose model what Ultralytics' exporter would: an int8 input in place of uint8, and its record."""
    content = bytearray((SHARED / "applications/yolov8n_192_pose_int8.tflite").read_bytes())
    graph = Model.GetRootAs(content).Subgraphs(0)
    image = graph.Tensors(graph.Inputs(0))
    content[image._tab.Pos + image._tab.Offset(_TENSOR_TYPE)] = TensorType.INT8
    image.Quantization().ZeroPointAsNumpy()[:] -= 128
    (path := FOLDER / "pose.tflite").write_bytes(content)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("metadata.json", json.dumps(POSE_RECORD))
    return path


def predict(prefix: list[str], yolo: Path, model: Path, task: str, photo: Path) -> tuple[NDArray[np.float64], str]:
    """Return the rows that `yolo predict` saves, and its log. A row is a class, a box, keypoints and a score."""
    results = FOLDER / "results"
    shutil.rmtree(results, ignore_errors=True)
    settings = [f"model={model}", f"source={photo}", f"conf={LISTED}", f"project={FOLDER}", f"name={results.name}"]
    done = call(
        *prefix, yolo, task, "predict", *settings, "save=False", "save_txt", "save_conf", folder=FOLDER, **OFFLINE
    )
    return np.loadtxt(results / "labels" / f"{photo.stem}.txt", ndmin=2), done.stderr


def match(sure: NDArray[np.float64], others: NDArray[np.float64]) -> tuple[float, float]:
    """Return an object's overlap with the nearest of its class, and the error of its keypoints."""
    others = others[others[:, 0] == sure[0]]
    if not len(others):
        return 0, np.inf
    starts, ends = (
        pick(sure[1:3] + side * sure[3:5] / 2, others[:, 1:3] + side * others[:, 3:5] / 2)
        for pick, side in ((np.maximum, -1), (np.minimum, 1))
    )
    shared = np.maximum(ends - starts, 0).prod(axis=1)
    overlaps = shared / (sure[3:5].prod() + others[:, 3:5].prod(axis=1) - shared)
    moves = (others[overlaps.argmax()] - sure)[5:-1].reshape(-1, 3)[:, :2]
    return overlaps.max(), np.hypot(*moves.T).mean() / sure[4] if len(moves) else 0


def check(yolo: Path, model: Path, task: str, photo: Path) -> bool:
    options = f"device:npu;verbose:1;cache:{FOLDER / 'verdicts'}"
    board = [*PYDELEGATE, "emulate", "-o", "target:rknpu", "--", *PYDELEGATE, "run", "-o", options, "--"]
    (cpu, _), (npu, log) = (predict(prefix, yolo, model, task, photo) for prefix in ([], board))
    pairs = ((cpu, npu), (npu, cpu))
    overlaps, errors = zip(*(match(row, other) for own, other in pairs for row in own if row[-1] > SURE), strict=True)
    (placed,) = (line.removeprefix("pydelegate: ") for line in log.splitlines() if "partition(s) for rknpu" in line)
    counts = " and ".join(str((rows[:, -1] > SURE).sum()) for rows in (cpu, npu))
    print(f"yolo {task} predict: {placed}; {counts} sure objects on the CPU and the NPU")
    print(f"  least overlap {min(overlaps):.2f}, largest keypoint error {max(errors):.3f}", flush=True)
    agrees = min(overlaps) >= LEAST_OVERLAP and max(errors) <= MOST_KEYPOINT_ERROR
    return agrees and " in 1 partition(s) " in placed and "runs on the CPU" not in log


def main() -> int:
    if not SHARED.is_dir():
        raise SystemExit(f"this check reads its models from {SHARED}, which is absent")
    programs = environment(FOLDER / "environment", FROM_CONDA, FROM_PIP)
    (photo,) = {path.resolve() for path in programs.parent.glob("lib/*/site-packages/ultralytics/assets/bus.jpg")}
    models = {"detect": SHARED / "corpus/recent/yolo11n_640_int8.tflite", "pose": pose_model()}
    results = [check(programs / "yolo", model, task, photo) for task, model in models.items()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
