"""`pydelegate.enable()` and `pydelegate run`, which reach programs that pass no delegate."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

import pydelegate
from pydelegate.host import runtime
from tests.support.hosts import run_python
from tests.support.shared import ROOT
from tests.support.tools import command, residual_model

MODULE = runtime.Interpreter.__module__
OPTIONS = "device:sim;policy:all;threads:1"
ENABLE = "pydelegate.enable(device='sim', policy='all', threads=1)"
PRELUDE = f"""
import sys

def is_ours(interpreter):
    return any(node["op_name"] == "DELEGATE" for node in interpreter._get_ops_details())  # XNNPACK comes later

def check():
    from {MODULE} import Interpreter
    print(is_ours(Interpreter(sys.argv[1])), flush=True)
"""


def pydelegate_command(*words):
    return [sys.executable, "-m", "pydelegate", *map(str, words)]


def run(*words, **variables):
    arguments = pydelegate_command("run", "-o", OPTIONS, "--", *words)
    return subprocess.run(arguments, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=60)


def test_enable_serves_a_class_that_was_imported_before_and_leaves_given_delegates_alone(tmp_path):
    script = f"""
import pydelegate
from {MODULE} import Interpreter as Early

class Mine(Early):
    pass

model = sys.argv[1]
print(is_ours(Early(model)))
{ENABLE}
print(*map(is_ours, [Early(model), Mine(model_path=model, experimental_delegates=[]), Early(model, None, None)]))
idle = [pydelegate.load(device="sim", keep_on_cpu="0-9")]
print(is_ours(Early(model, experimental_delegates=idle)), is_ours(Early(model, None, idle)))
pydelegate.enable(device="sim", keep_on_cpu="0-9")
print(is_ours(Early(model)))
"""
    done = run_python(PRELUDE + script, residual_model(tmp_path))
    assert done.stdout == "False\nTrue True True\nFalse False\nFalse\n", done.stderr


def test_enable_imports_no_runtime_and_reaches_later_imports_and_children(tmp_path):
    script = f"""
if __name__ == "__main__":
    import multiprocessing, pydelegate
    {ENABLE}
    print([name for name in ("ai_edge_litert", "tflite_runtime", "tensorflow") if name in sys.modules], flush=True)
    check()
    child = multiprocessing.get_context("spawn").Process(target=check)
    child.start()
    child.join()
"""
    done = run_python(PRELUDE + script, residual_model(tmp_path), folder=tmp_path)
    assert done.stdout == "[]\nTrue\nTrue\n", done.stderr


@pytest.mark.parametrize("name", ["tflite_runtime.interpreter", "tensorflow.lite.python.interpreter"])
def test_every_runtimes_module_is_served(tmp_path, name):
    """Stand-ins, since the runtimes cannot share an environment."""
    source = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
    source.parent.mkdir(parents=True)
    (tmp_path / name.partition(".")[0] / "__init__.py").touch()
    stand_in = """
        def load_delegate(library, options):
            return library, options["policy"]

        class Interpreter:
            def __init__(self, model_path=None, model_content=None, experimental_delegates=None):
                print(*experimental_delegates[0])
    """
    source.write_text(textwrap.dedent(stand_in))
    done = run(sys.executable, "-c", f"import {name}; {name}.Interpreter()", PYTHONPATH=str(tmp_path))
    assert done.stdout == f"{pydelegate.library_path()} all\n", done.stderr


def test_run_keeps_the_users_sitecustomize_and_imports_nothing_more(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    script = """
import sitecustomize
print(sitecustomize.mine, {"ai_edge_litert", "tflite_runtime", "numpy", "pydelegate"} & sys.modules.keys(), flush=True)
check()
"""
    through_a_shell = ["sh", "-c", '"$@"; exit 7', "sh", sys.executable, "-c", PRELUDE + script]
    done = run(*through_a_shell, residual_model(tmp_path), PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout, done.stderr) == (7, "True set()\nTrue\n", "")


def test_the_command_gets_signals_itself():
    words = pydelegate_command("run", "--", "sh", "-c", "grep SigIgn /proc/$$/status; exec sleep 60")
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        ignored = int(child.stdout.readline().split()[1], 16)
        child.send_signal(signal.SIGUSR1)
    assert (child.returncode, ignored >> signal.SIGPIPE - 1 & 1) == (-signal.SIGUSR1, 0)


def test_run_works_inside_emulate(tmp_path):
    program = [sys.executable, "-c", PRELUDE + "check()", residual_model(tmp_path)]
    inner = pydelegate_command("run", "-o", f"device:npu;policy:all;cache:{tmp_path}", "--", *program)
    done = subprocess.run(pydelegate_command("emulate", "--", *inner), cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


def test_our_own_commands_still_run_on_the_cpu_where_they_say_so(tmp_path):
    script = """
import sys
from pydelegate.delegate.state import live_states
from pydelegate.host.model import open_model
interpreter = open_model(sys.argv[1])
print(live_states)
"""
    done = run(sys.executable, "-c", script, residual_model(tmp_path))
    assert done.stdout == "{}\n", done.stderr


def test_mistakes_are_said_at_once(capsys, tmp_path):
    with pytest.raises(pydelegate.InputError, match="polcy"):
        pydelegate.enable(polcy="all")
    assert command(capsys, "run", "-o", "polcy:all", "--", "true").is_mistake("polcy")
    assert command(capsys, "run", "--").is_mistake("give a command")
    # A folder in the caller's PATH that cannot be searched would make it "Permission denied".
    done = run("no-such-program", PATH=str(tmp_path))
    assert (done.returncode, done.stderr) == (
        2,
        "pydelegate: cannot run 'no-such-program': No such file or directory\n",
    )
