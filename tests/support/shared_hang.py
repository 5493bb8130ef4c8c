"""Four processes share an emulated rknpu, and one job hangs. Run as a module, it counts the crashes in many runs.

python -m tests.support.shared_hang 100 [--unguarded]
"""

import argparse
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np

from pydelegate.driver.base import UnfinishedJobError
from pydelegate.driver.device import Device
from pydelegate.driver.leases import TIMEOUT_MS, CoreLeases
from pydelegate.driver.system import Linux
from pydelegate.npu.commands import KernelDriver
from tests.support.boards import program_for, run, run_without_driver
from tests.support.shared import ROOT

CRASH = "left in that core's queue"
PROCESSES = 4
_CORES = [(), (), (), (0,), (1,), (2,)]
_SECONDS = TIMEOUT_MS / 1000 + 0.5  # to beyond the reset


def _invoke_in_a_loop(seed, cores, program, expected, all_ready):
    """Print one letter for each run: right, wrong, or lost."""
    rng = random.Random(seed)
    period, loaded = rng.uniform(0.02, 0.06), Device(Linux(), cores=cores).load(program)
    all_ready.wait()
    time.sleep(rng.uniform(0, 0.05))
    stop, letters = time.monotonic() + _SECONDS, ""
    while time.monotonic() < stop or letters[-1:] != "r" and len(letters) < 200:
        try:
            letters += "r" if np.array_equal(run(loaded, program), expected) else "w"
        except UnfinishedJobError:
            letters += "l"
        time.sleep(period)
    os.write(1, f"{letters}\n".encode())


def share_the_npu(seed, guarded):
    """Runs under `emulate`. Even seeds leave every core to the driver, as the guide recommends."""
    if not guarded:
        CoreLeases.take = lambda self, cores: 0
    program, rng, fork = program_for(KernelDriver.RKNPU, "ReLU"), random.Random(seed), get_context("fork")
    shared = (program, run_without_driver(program), fork.Barrier(PROCESSES))
    workers = [
        fork.Process(target=_invoke_in_a_loop, args=(rng.random(), rng.choice(_CORES) if seed % 2 else (), *shared))
        for _ in range(PROCESSES)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def emulate_a_hang(seed, guarded):
    """The finished command, with each process's letters on stdout and the kernel model's log on stderr."""
    script = f"from tests.support.shared_hang import share_the_npu; share_the_npu({seed}, {guarded})"
    command = [sys.executable, "-m", "pydelegate", "emulate", "--fault", "hang", "-o", "target:rknpu;threads:1", "--"]
    return subprocess.run(
        [*command, sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=90
    )


def only_the_hung_run_was_lost(done):
    lines = done.stdout.split()
    return len(lines) == PROCESSES and "".join(lines).replace("r", "") == "l"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=int)
    parser.add_argument("--unguarded", action="store_true")
    args = parser.parse_args()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda seed: emulate_a_hang(seed, not args.unguarded), range(args.runs)))
    crashes, clean = sum(CRASH in done.stderr for done in results), sum(map(only_the_hung_run_was_lost, results))
    print(f"Of {args.runs} runs, {crashes} would crash the kernel, and {clean} lost only the job that hung.")
    return 0 if clean == args.runs and not crashes else 1


if __name__ == "__main__":
    sys.exit(main())
