"""Keeps other people's Python programs in environments of their own, under build/."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "interop"
PYDELEGATE = [sys.executable, "-m", "pydelegate"]


def call(*command: str | Path, folder: Path, **variables: str) -> subprocess.CompletedProcess[str]:
    """Run a command that must succeed."""
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr}{shlex.join(map(str, command))} exited with {done.returncode}")
    return done


def environment(folder: Path, from_conda: str, from_pip: str = "") -> Path:
    """Return the bin folder of an environment with these packages. It is reused if it is there.

    conda-forge has every version of Python, and a PyTorch that does not bring gigabytes of CUDA.
    """
    marker, wanted = folder / "installed", f"{from_conda}\n{from_pip}"
    if not marker.exists() or marker.read_text() != wanted:
        if not shutil.which("micromamba"):
            raise SystemExit("this check takes its Python from conda-forge, so it needs micromamba")
        shutil.rmtree(folder, ignore_errors=True)
        call("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", "pip", *from_conda.split(), folder=ROOT)
        if from_pip:
            call(folder / "bin/python", "-m", "pip", "install", "--no-compile", *from_pip.split(), folder=BUILD)
        marker.write_text(wanted)
    return folder / "bin"
