"""Runs mutated command streams with the native kernels under AddressSanitizer and UBSan.

    python -m tests.support.mutated_streams --streams 100000 --seed 1

A stream must be refused with StreamError, or leave what it does on the reference engine. The streams come
from every capture, in ../shared and in tests/captures, and one in five runs as under strict:0.
"""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from pydelegate.errors import StreamError
from pydelegate.npu.commands import Command, KernelDriver
from pydelegate.npu.registers import BY_ADDRESS
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.machine import Machine
from pydelegate.streams.capture import load_capture
from pydelegate.streams.listing import list_job
from tests.support.native import (
    all_bytes,
    assert_like_the_reference,
    checked_one_by_one,
    memory_of,
    run,
    sample_jobs,
    sums_in_order,
)
from tests.support.shared import ROOT, SHARED

MODULE = "pydelegate.simulator.engines.native._kernels"
SMALL_CAPTURE_BYTES = 300_000  # a larger capture is drawn less often, in proportion to its size
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def sanitizer_runtime():
    """The path of GCC's libasan, or None."""
    found = Path(subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip())
    return found if found.is_absolute() else None


def run_sanitized(folder, seed, streams):
    """Builds the kernels in `folder`, and returns the counts of a run in a process that uses them."""
    from pydelegate.simulator.engines.native import build

    bindings, library = folder / "bindings.c", folder / "_kernels.so"
    build.write_bindings(bindings)
    # Unoptimised code builds soonest, and keeps every access that the source makes.
    flags = [*build.FLAGS, "-O0", "-g1", "-shared", "-fPIC", *SANITIZERS]
    includes = ["-I", build.FOLDER, "-I", sysconfig.get_path("include")]
    subprocess.run(["gcc", *flags, *includes, bindings, *build.SOURCES, "-lm", "-o", library], check=True)
    # NumPy allocates all the time, and a stack trace for each block would take most of the run.
    options = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16"
    environment = os.environ | {"LD_PRELOAD": str(sanitizer_runtime()), "ASAN_OPTIONS": options}
    command = [sys.executable, "-m", __spec__.name, f"--kernels={library}", f"--seed={seed}", f"--streams={streams}"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def mutate(words, rng):
    """Changes the commands of one task in place."""
    commands = [Command.decode(word) for word in words.tolist()]
    fields = [
        (index, field)
        for index, command in enumerate(commands)
        if command.address in BY_ADDRESS and (len(commands) < 500 or rng.random() < 0.3)
        for field in BY_ADDRESS[command.address].fields.values()
    ]

    def set_field(index, field, value):
        command = commands[index]
        packed = command.value & ~(field.mask << field.low) | (value & field.mask) << field.low
        commands[index] = command._replace(value=packed)
        words[index] = commands[index].encode()

    choice = rng.random()
    if choice < 0.1:
        words[rng.randrange(len(words))] ^= np.uint64(1 << rng.randrange(64))
    elif choice < 0.15:
        words[rng.randrange(len(words))] = rng.choice([0, rng.getrandbits(64), int(rng.choice(words))])
    elif fields:
        # Most fields are zero because their mode is off, and the decoder refuses any other value.
        in_use = [(index, field) for index, field in fields if field.read(commands[index].value)]
        index, field = rng.choice(in_use if in_use and choice > 0.4 else fields)
        old = field.read(commands[index].value)
        near = [old + 1, old - 1, old + 16, old - 16, old * 2, old // 2]
        new = rng.choice([*near, 0, 1, field.minimum, field.maximum, rng.randint(field.minimum, field.maximum)])
        set_field(index, field, new)
        if choice > 0.75 and old > 2:
            # A size stands in several registers, some of them less one, and the decoder checks that they agree.
            for other, other_field in in_use:
                value = other_field.read(commands[other].value)
                if other != index and abs(value - old) <= 1:
                    set_field(other, other_field, value + new - old)


def reference_machine(contents, strict):
    machine = Machine(EngineChoice("reference"), warn=None if strict else lambda warning: None)
    machine.memory.buffers += memory_of(contents).buffers
    return machine


def mutated_machine(capture, strict, rng):
    machine = reference_machine({buffer.address: buffer.data for buffer in capture.buffers}, strict)
    job = list(rng.choice(capture.jobs))
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        stream = rng.choice(job)
        words = machine.memory.view(stream.address, stream.words * 8).view("<u8")
        mutate(words, rng)
        if not strict:
            words[rng.randrange(len(words))] = 0
    if rng.random() < 0.05:  # a listing takes any words at all
        list_job([machine.words(stream) for stream in job], [""] * len(job), KernelDriver.RKNPU)
    if rng.random() < 0.05:
        index = rng.randrange(len(job))
        address, words = job[index].address + rng.choice([0, 0, 8, 16, 1 << 20]), job[index].words + rng.randint(-4, 4)
        job.insert(rng.randrange(len(job) + 1), job.pop(index)._replace(address=address, words=words))
    return machine, job


def tasks_run(machine, job):
    """None if the job is refused."""
    try:
        tasks = machine.describe(job)
        machine.run(job)
    except StreamError:
        return None
    return tasks


@sums_in_order()
def try_streams(seed, streams):
    from pydelegate.simulator.engines.native import NativeEngine, instruction_sets

    def some_engine(rng):
        chosen = rng.choice(instruction_sets.supported())
        return partial(NativeEngine, threads=rng.randint(1, 2), instruction_set=chosen)

    paths = sorted([*SHARED.glob("captures/**/*.npz"), *ROOT.glob("tests/captures/*.npz")])
    captures = list(map(load_capture, paths))
    sizes = [sum(buffer.data.size for buffer in capture.buffers) for capture in captures]
    weights = [min(SMALL_CAPTURE_BYTES / size, 1) for size in sizes]
    counts, drawn = Counter(slowest_seconds=0), set()
    for index in range(streams):
        rng = random.Random(f"{seed}/{index}")
        (number,), strict = rng.choices(range(len(captures)), weights), rng.random() < 0.8
        drawn.add(number)
        machine, job = mutated_machine(captures[number], strict, rng)
        original = {buffer.address: buffer.data.copy() for buffer in machine.memory.buffers}
        make_engine = some_engine(rng)
        machine.engine = make_engine(machine.memory)
        started = time.process_time()
        try:
            tasks = tasks_run(machine, job)
            counts["slowest_seconds"] = max(counts["slowest_seconds"], time.process_time() - started)
            counts["refused" if tasks is None else "ran"] += 1
            if tasks and not np.array_equal(ours := all_bytes(machine.memory), run(original, tasks)):
                assert np.array_equal(ours, checked_one_by_one(original, tasks, make_engine))
        except Exception as error:
            raise RuntimeError(f"stream {index} of seed {seed}, from {paths[number].stem}") from error

    # Descriptions reach combinations of modes that few mutations do.
    rng = random.Random(seed)
    for contents, tasks in sample_jobs(seed, streams // 40):
        assert_like_the_reference(contents, tasks, some_engine(rng))
        counts["descriptions"] += len(tasks)
    return {**counts, "captures": len(drawn), "captures_not_drawn": len(captures) - len(drawn)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kernels", help="a build of the kernels to use in this process")
    args = parser.parse_args()
    if args.kernels:
        sys.modules[MODULE] = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location(MODULE, args.kernels)
        )
        print(json.dumps(try_streams(args.seed, args.streams)))
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(run_sanitized(Path(folder), args.seed, args.streams))


if __name__ == "__main__":
    main()
