"""Long-running programs: several interpreters, threads, forks and leaks."""

import gc
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pydelegate import compiler
from pydelegate.delegate import devices, state_of
from pydelegate.simulator.faults import Faults
from pydelegate.simulator.kernel.base import Environment
from tests.support.hosts import run_python
from tests.support.running import assert_close, interpreter_for, random_values, resize_and_invoke, simulator
from tests.support.small_models import tiny_model

PRELUDE = """
import gc, os, signal, sys, threading, time
import numpy as np
from tests.support.running import *
from tests.support.small_models import *
content, delegate = tiny_model(), simulator(threads=2)
interpreter = interpreter_for(content, delegate)
expected = resize_and_invoke(interpreter, random_values())[0]
"""


def script(source, **arguments):
    """Run `source` after the prelude, and return its output. It must end well, and without a word on stderr."""
    result = run_python(PRELUDE.replace("\n", "\n        ") + source, **arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def on_cpu(seed, values):
    return resize_and_invoke(interpreter_for(tiny_model(seed)), values)


def test_one_model_after_another_on_one_delegate():
    delegate = simulator()
    for seed in range(3):
        assert_close(
            resize_and_invoke(interpreter_for(tiny_model(seed), delegate), random_values()),
            on_cpu(seed, random_values()),
        )
        assert len(state_of(delegate).plans) == 1


@pytest.mark.parametrize("shared", [True, False])
def test_interpreters_in_parallel_give_the_serial_results(shared):
    delegate = simulator()

    def work(seed):
        interpreter = interpreter_for(tiny_model(seed), delegate if shared else simulator(target="rknpu"))
        return [resize_and_invoke(interpreter, random_values(seed=step))[0] for step in range(20)]

    with ThreadPoolExecutor(3) as pool:
        parallel = list(pool.map(work, range(3)))
    assert np.array_equal(parallel, [work(seed) for seed in range(3)])
    assert_close(parallel[2][:1], on_cpu(2, random_values()))


@pytest.fixture
def opened(monkeypatch):
    """The simulator's environment for each device that is opened."""
    environments = []
    monkeypatch.setattr(
        devices, "Environment", lambda choice, chip: environments.append(Environment(choice)) or environments[-1]
    )
    return environments


def test_each_interpreter_has_its_own_open_file(opened):
    delegate = simulator()
    opened.clear()
    first, second = (interpreter_for(tiny_model(seed), delegate) for seed in range(2))
    resize_and_invoke(second, random_values())
    assert [environment.busy_seconds > 0 for environment in opened] == [False, True]
    assert_close(resize_and_invoke(first, random_values()), on_cpu(0, random_values()))


@pytest.mark.parametrize("order", list(itertools.permutations(["first", "second", "delegate"])), ids="-".join)
def test_any_order_of_destruction(order):
    delegate = simulator()
    alive = {name: interpreter_for(tiny_model(), delegate) for name in ("first", "second")}
    for name in order:
        if name == "delegate":
            delegate.__del__()  # as a C host may; an Interpreter would otherwise keep it alive
        alive.pop(name, None)
        gc.collect(0)
        for interpreter in alive.values():
            assert_close(resize_and_invoke(interpreter, random_values()), on_cpu(0, random_values()))


def test_exit_with_everything_alive():
    assert (
        script("""
        other = interpreter_for(tiny_model(1), delegate)
        cycle = [interpreter_for(content, simulator())]
        cycle.append(cycle)
        started = threading.Event()
        def work():
            while True:
                other.invoke()
                started.set()
        threading.Thread(target=work, daemon=True).start()
        print(started.wait())
    """)
        == "True\n"
    )


def test_an_invoke_from_an_exit_handler_works():
    assert (
        script("""
        import atexit
        atexit.register(lambda: print(np.array_equal(resize_and_invoke(interpreter, random_values())[0], expected)))
    """)
        == "True\n"
    )


def test_memory_and_descriptors_stay_flat():
    output = script("""
        import ctypes
        mallinfo = ctypes.CDLL(None).mallinfo
        mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [("ints", ctypes.c_int * 10)]})
        ARENAS, MAPPED_BLOCKS, IN_USE = 0, 4, 7

        # Not the resident size, nor malloc's arenas: both also grow for a while as malloc rearranges its free space.
        def usage():
            gc.collect()
            mapped = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
            heap = mallinfo().ints
            sizes = mapped - heap[ARENAS], heap[MAPPED_BLOCKS] + heap[IN_USE], sys.getallocatedblocks()
            counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]
            return np.array([*sizes, len(gc.get_objects()), *counts])

        def cycle():
            interpreter_for(content, simulator(threads=2)).invoke()

        def on_a_new_thread():
            thread = threading.Thread(target=interpreter.invoke)
            thread.start()
            thread.join()

        sizes = iter(range(10**6))
        def resize():
            resize_and_invoke(interpreter, random_values((1 + next(sizes) % 2, 6, 6, 4)))

        for step, count in ((cycle, 1000), (interpreter.invoke, 10000), (on_a_new_thread, 1000), (resize, 200)):
            for _ in range(100):
                step()
            readings = [usage()]
            for _ in range(5):
                for _ in range(count // 5):
                    step()
                time.sleep(0.01)  # a joined thread takes a moment to leave the kernel's list
                readings.append(usage())
            # A leak grows in every fifth. Python's own tables grow once, by up to a megabyte, whatever the count.
            steps = np.diff(readings, axis=0).T
            print(*5 * np.median(steps[:3], axis=1).astype(int), *steps[3:].sum(axis=1))
    """)
    growth = np.array([line.split() for line in output.splitlines()], int)
    mapped, heap, blocks, objects, descriptors, threads = growth.max(axis=0)
    assert len(growth) == 4 and mapped < 750_000 and heap < 100_000, output
    # One object lost in each cycle would be 1,000.
    assert blocks < 750 and objects < 100 and max(descriptors, threads) <= 0, output


def test_a_forked_child_works_and_leaves_its_parent_working():
    assert (
        script("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, about forking with threads
        busy = interpreter_for(content, delegate)
        threading.Thread(target=lambda: [busy.invoke() for _ in range(300)]).start()
        for _ in range(3):
            if os.fork() == 0:
                signal.alarm(60)
                fresh = interpreter_for(content, delegate)
                results = [resize_and_invoke(each, random_values())[0] for each in (interpreter, fresh)]
                del interpreter
                sys.exit(0 if np.array_equal(results, [expected] * 2) else 1)
            status = os.wait()[1]
            print(status, np.array_equal(resize_and_invoke(interpreter, random_values())[0], expected), flush=True)
    """)
        == "0 True\n" * 3
    )


def test_three_processes_give_the_serial_results(tmp_path):
    assert (
        script(
            """
        import multiprocessing
        def work(seed):
            return resize_and_invoke(interpreter, random_values(seed=seed))[0]
        if __name__ == "__main__":
            with multiprocessing.get_context("forkserver").Pool(3) as pool:
                print(np.array_equal(pool.map(work, range(9), 1), [work(seed) for seed in range(9)]))
    """,
            folder=tmp_path,
        )
        == "True\n"
    )


def test_an_exception_becomes_a_tflite_error_with_its_message(monkeypatch):
    monkeypatch.setattr(compiler, "plan_graph", lambda graph, settings: {}["100%s lost"])
    with pytest.raises(RuntimeError, match=r"pydelegate: KeyError: '100%s lost' \(.*test_lifetimes.py:\d+\)"):
        interpreter_for(tiny_model(), simulator())


@pytest.mark.parametrize("faults", [Faults(hangs=1), Faults(silences=1), Faults(stalls=math.inf)], ids=str)
def test_a_job_that_never_finishes_fails_the_invoke_and_the_next_one_works(opened, faults):
    interpreter = interpreter_for(tiny_model(), simulator())
    vars(opened[-1].faults).update(vars(faults))
    with pytest.raises(RuntimeError, match="pydelegate: .*NPU"):
        resize_and_invoke(interpreter, random_values())
    opened[-1].faults.stalls = 0
    assert_close(resize_and_invoke(interpreter, random_values()), on_cpu(0, random_values()))


def test_a_program_that_the_npu_has_no_room_for_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(devices, "Environment", lambda choice, chip: Environment(choice, Faults(allocations_left=2)))
    delegate = simulator()
    assert_close(
        resize_and_invoke(interpreter_for(tiny_model(), delegate), random_values()), on_cpu(0, random_values()), steps=0
    )
    assert "on the CPU: cannot get" in capsys.readouterr().err
    assert "NPU memory" in state_of(delegate).plans[0].refusals[0].value
