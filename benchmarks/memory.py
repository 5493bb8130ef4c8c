"""Prints the peak resident bytes of a process that runs a model ten times, and does nothing else."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import pydelegate
from pydelegate.host.runtime import Interpreter


def peak_megabytes(model: Path, *arguments: str) -> float:
    """Run this module on a model in a process of its own, and return what it prints, in megabytes."""
    command = [sys.executable, "-m", __name__, model, *arguments]
    return int(subprocess.check_output(command, cwd=Path(__file__).parents[1], stderr=subprocess.DEVNULL)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("options", nargs="*", help="of the delegate, each as name:value")
    args = parser.parse_intermixed_args()
    options = dict(option.split(":") for option in args.options)
    delegates = [pydelegate.load(device="sim", engine="native", **options)] if args.simulate else []
    interpreter = Interpreter(args.model, experimental_delegates=delegates, num_threads=1)
    interpreter.allocate_tensors()
    for _ in range(10):
        interpreter.invoke()
    # getrusage would report the parent's peak, which a process inherits.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(int(kilobytes) * 1024)


if __name__ == "__main__":
    main()
