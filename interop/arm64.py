"""Builds the package in an arm64 Python under qemu-user, and runs it there with each TFLite runtime's arm64 wheel.

As each chip's CPU, it names the demo photo on the simulator, and after the check through `emulate`, on both targets.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from interop.debian import unpack
from pydelegate.npu.commands import KernelDriver
from pydelegate.simulator.emulate.launch import CROSS_COMPILER

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "interop" / "python-arm64"
SUITE, PYTHON = "bookworm", "python3.11"  # the last Python that tflite-runtime has wheels for
QEMU = "qemu-aarch64"


class Processor(NamedTuple):
    """A chip's large cores."""

    name: str  # as qemu spells it
    chip: str
    kernels: str  # that the simulator's native engine must choose
    part: int
    extensions: str

    def cpuinfo(self, index: int) -> str:
        return (
            f"processor\t: {index}\nFeatures\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 {self.extensions}\n"
            f"CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {self.part:#x}\n"
            "CPU revision\t: 0\n\n"
        )


PROCESSORS = (
    Processor("cortex-a76", "rk3588", "neon", 0xD0B, "atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"),
    Processor("cortex-a72", "rk3576", "portable", 0xD08, "cpuid"),
)
RUNTIMES = ("ai-edge-litert", "tflite-runtime")

CLASSIFY = ["-m", "pydelegate", "classify", "--json", "-i", ROOT / "images/grace_hopper.jpg"]
CLASSIFY += ["-m", ROOT / "models/mobilenet_v1_1.0_224_quant.tflite"]
CLASSIFY += ["-l", ROOT / "models/labels_mobilenet_quant_v1_224.txt"]
EXPECTED_LABEL = "military uniform"
DESCRIBE = """
import platform, numpy
from pydelegate.host import runtime
from pydelegate.simulator.engines.native.instruction_sets import supported
print(platform.machine(), runtime.name, supported()[0].name, runtime.version, numpy.__version__)
"""


def call(*command: str | Path, **variables: str) -> str:
    """Away from the checkout, whose own package would otherwise be imported."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYDELEGATE"))}
    done = subprocess.run(command, cwd=BUILD, env=environment | variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr}{shlex.join(map(str, command))} exited with {done.returncode}")
    return done.stdout


def pip(python: Path, *arguments: str | Path, **variables: str) -> None:
    """pip runs in the arm64 Python, so it chooses wheels as it would on a board."""
    call(sys.executable, "-m", "pip", "--python", python, "--quiet", *arguments, **variables)


def become(processor: Processor, system: Path) -> None:
    """Choose what qemu emulates. Version 7.2 shows the host's /proc/cpuinfo, on which LiteRT's XNNPACK crashes."""
    os.environ["QEMU_CPU"] = processor.name
    (system / "proc").mkdir(exist_ok=True)
    (system / "proc/cpuinfo").write_text("".join(map(processor.cpuinfo, range(os.cpu_count() or 1))))


def create_environment(system: Path, name: str) -> Path:
    """Its Python is a script that starts qemu, so that programs can start `sys.executable` without binfmt_misc."""
    python = BUILD / name / "bin" / "python"
    python.parent.mkdir(parents=True, exist_ok=True)
    (BUILD / name / "pyvenv.cfg").write_text(f"home = {system / 'usr/bin'}\ninclude-system-site-packages = false\n")
    command = shlex.join(map(str, [QEMU, "-L", system, "-0", python, system / "usr/bin" / PYTHON]))
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)
    return python


def build_wheel(system: Path) -> Path:
    """From a copy, since a build leaves its objects beside the sources. Only the C compiler is this machine's."""
    source, wheels = BUILD / "source", BUILD / "wheels"
    for folder in (source, wheels):
        shutil.rmtree(folder, ignore_errors=True)
    for name in call("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    compiler = shlex.join([CROSS_COMPILER, f"--sysroot={system}"])
    pip(create_environment(system, "builder"), "wheel", "--no-deps", "--wheel-dir", wheels, source, CC=compiler)
    return next(wheels.glob("*aarch64.whl"))


def install(system: Path, wheel: Path, runtime: str) -> Path:
    python = create_environment(system, runtime)
    shutil.rmtree(BUILD / runtime / "lib", ignore_errors=True)
    if runtime == "tflite-runtime":
        pip(python, "install", "--no-compile", f"{wheel}[tflite-runtime]")
        pip(python, "uninstall", "--yes", "ai-edge-litert")  # which the commands would prefer
    else:
        pip(python, "install", "--no-compile", wheel)
    return python


def check(python: Path, runtime: str, processor: Processor) -> bool:
    machine, found, kernels, version, numpy = call(python, "-c", DESCRIBE).split()
    print(
        f"{processor.name}, {processor.chip}: {machine}, {found} {version}, NumPy {numpy}, {kernels} kernels",
        flush=True,
    )
    passed = (machine, found, kernels) == ("aarch64", runtime, processor.kernels)
    for target in KernelDriver:
        board, cache = f"chip:{processor.chip};target:{target}", Path(tempfile.mkdtemp(dir=BUILD))
        emulator = [python, "-m", "pydelegate", "emulate", "-o", board, "--"]
        runs = {
            "the simulator": [python, *CLASSIFY, "--delegate", "sim", "-o", f"{board};engine:native"],
            "emulate": [*emulator, python, *CLASSIFY, "--delegate", "npu", "-o", f"cache:{cache}"],
        }
        tops = []
        for name, command in runs.items():
            report = json.loads(call(*command))
            passed &= report["ran_on"].endswith("in 1 partition")  # the CPU alone would name the photo too
            tops.append(top := report["images"][0]["top"])
            print(
                f"  {target}, {name}: {top[0]['score']:.6f}: {top[0]['label']}; ran on {report['ran_on']}", flush=True
            )
        passed &= tops[0] == tops[1] and tops[0][0]["label"] == EXPECTED_LABEL
        passed &= any(cache.iterdir())  # the check has left its verdict
        shutil.rmtree(cache)
    return passed


def main() -> int:
    if missing := [name for name in (QEMU, CROSS_COMPILER) if not shutil.which(name)]:
        raise SystemExit(f"{missing[0]} is missing; install qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    system = unpack([PYTHON, f"lib{PYTHON}-dev", "libstdc++6"], BUILD / "debian", "arm64", SUITE)
    become(PROCESSORS[0], system)
    wheel = build_wheel(system)
    print(f"Built {wheel.name}", flush=True)
    results = []
    for runtime in RUNTIMES:
        python = install(system, wheel, runtime)
        for processor in PROCESSORS:
            become(processor, system)
            results.append(check(python, runtime, processor))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
