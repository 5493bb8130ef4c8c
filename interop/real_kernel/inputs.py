"""Makes the scenarios' inputs, and the answers that this machine's simulator gives for them."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np

import pydelegate
from interop.real_kernel.build import ROOT
from interop.real_kernel.guest import DEMO_ARGUMENTS
from pydelegate.compiler import compile_nodes
from pydelegate.compiler.plan import Settings
from pydelegate.compiler.target import Target
from pydelegate.host.model import open_model
from pydelegate.npu.abi import PAGE_BYTES
from pydelegate.npu.commands import WORD_BYTES, KernelDriver
from pydelegate.program import Region
from pydelegate.verify.cases import CASES
from synthetic.nets import Net


def write_all(folder: Path) -> None:
    (folder / "demo.json").write_bytes(_demo_report())
    (folder / "copy.json").write_text(json.dumps(_copy_task()))
    _write_model(folder / "small", (1, 16, 16, 16), [(32, 1), (16, 1)])
    # Its first layers are shared by rows, and its last by kernels, with a barrier before each.
    _write_model(folder / "staged", (1, 160, 160, 16), [(16, 1), (16, 1), (32, 4), (384, 4), (384, 1), (512, 1)])


@cache
def _demo_report() -> bytes:
    command = [sys.executable, "-m", "pydelegate", *DEMO_ARGUMENTS, "--delegate", "sim", "-o", "target:rocket"]
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout


def _copy_task() -> list[int]:
    """Return the commands that copy 16 bytes from the second page to the third: the task that ends each of our jobs."""
    graph = CASES["ReLU"].graph()
    program = compile_nodes(graph, range(len(graph.operations)), Settings(Target.of(KernelDriver.ROCKET), "all"))
    # Each region is placed so that the token, or its copy, falls at the start of that page.
    addresses = dict.fromkeys(Region, 0) | {
        Region.INPUT: PAGE_BYTES - program.token_offset,
        Region.OUTPUT: 2 * PAGE_BYTES - program.jobs[-1].receipt_offset,
    }
    task = program.tasks[-1]
    return program.linked_commands(addresses)[task.offset // WORD_BYTES :][: task.words].tolist()


def _write_model(stem: Path, shape: tuple[int, ...], layers: list[tuple[int, int]]) -> None:
    """Write convolutions with these kernels and strides, and three inputs with the outputs that one core gives."""
    net = Net(seed=0, dtype="int8")
    value = net.input(shape)
    for kernels, stride in layers:
        value = net.conv(value, kernels, (3, 3), stride=(stride, stride))
    stem.with_suffix(".tflite").write_bytes(net.build(value))
    delegate = pydelegate.load(device="sim", target="rocket", policy="all")
    interpreter = open_model(stem.with_suffix(".tflite"), delegates=[delegate])
    inputs, outputs = np.random.default_rng(0).integers(-128, 128, (3, *shape), np.int8), []
    for values in inputs:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], values)
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    np.savez(stem.with_suffix(".npz"), inputs=inputs, outputs=outputs)
