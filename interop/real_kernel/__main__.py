"""Runs the arm64 package on the real rocket driver under QEMU. Each scenario boots the guest afresh."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from interop.real_kernel import inputs
from interop.real_kernel.build import GUEST_SCRIPTS, OLD_SOURCE, ROOT, Guest
from interop.real_kernel.qemu import boot

_ON_OLD_DRIVER = "-on-7.2"  # after a scenario's name
SCENARIOS = (
    *("ioctls", "demo", "doctor", "three-interpreters", "three-cores", "hang", "dead-core", "memory-limit"),
    *("kill", "kill-on-7.2", "kill-three-cores-on-7.2"),
)
_POISON = "slub_debug=FZP"
_UNSIGNED_MODULE = "12288"  # the taint of a module from outside the tree. A warning would add to it.
_COMPLAINT = re.compile(r"WARNING:|BUG\b|Oops|Call trace|Kernel panic|not clean during takedown")
# Where the model refuses a caller's mistake that the kernel lets pass: its answer, by the probe's name.
_STRICTER = {"CREATE_BO, shorter": "EINVAL"}


def run_scenario(guest: Guest, name: str, driver: Path, folder: Path) -> list[str]:
    """Boot the guest for one scenario, and return what went wrong."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    inputs.write_all(folder)
    if name.endswith(_ON_OLD_DRIVER):
        (folder / "osrelease").write_text("7.2.0\n")
    boot(guest, driver, folder, name.removesuffix(_ON_OLD_DRIVER), _POISON if name.startswith("kill") else "")
    results = {file: _text(folder / file) for file in ("console", "output", "status", "tainted", "events")}
    problems = [line for line in results["console"].splitlines() if _COMPLAINT.search(line)]
    problems += [line for line in results["events"].splitlines() if line.startswith("hang") and "injected" not in line]
    if results["status"] != "0":
        problems.append(results["output"] or "the guest stopped before the scenario's end")
    elif results["tainted"] != _UNSIGNED_MODULE:
        problems.append(f"the kernel's taint is {results['tainted']}")
    elif name == "ioctls":
        problems += _compare_with_the_model(folder)
    else:
        print(f"  {results['output'].splitlines()[-1]}")
    return problems


def _text(path: Path) -> str:
    return path.read_text(errors="replace").strip() if path.exists() else ""


def _compare_with_the_model(folder: Path) -> list[str]:
    command = [sys.executable, "-m", "pydelegate", "emulate", "--fault", "dead:2", "--"]
    command += [sys.executable, str(GUEST_SCRIPTS / "probes.py"), str(folder / "copy.json")]
    emulated = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if emulated.returncode:
        return [emulated.stderr]
    real, model = (
        dict(line.split(": ", 1) for line in text.splitlines()) for text in (_text(folder / "answers"), emulated.stdout)
    )
    print(f"  {len(real)} answers compared; the model is stricter on purpose in {len(_STRICTER)}")
    return [
        f"{name}: the kernel answers {real[name]}, and the model {model[name]}"
        for name in real
        if model[name] != _STRICTER.get(name, real[name])
    ]


def _clocks() -> tuple[float, float]:
    return time.monotonic(), sum(os.times()[:4])


def _time_since(start: tuple[float, float]) -> str:
    wall, cpu = (now - then for now, then in zip(_clocks(), start, strict=True))
    return f"{wall:.0f} s, {cpu:.0f} s of CPU"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m interop.real_kernel", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/kernel", help="for downloads, builds and logs")
    args = parser.parse_args()
    if unknown := set(args.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {min(unknown)!r}; choose from {', '.join(SCENARIOS)}")
    sys.stdout.reconfigure(line_buffering=True)
    started, passed, failed = _clocks(), 0, 0
    guest = Guest(args.folder.absolute())
    driver = guest.driver()
    print(f"Linux {guest.release} is ready, after {_time_since(started)}")
    for name in args.scenarios or SCENARIOS:
        print(f"{name}:")
        start, folder = _clocks(), guest.folder / "runs" / name
        module = guest.old_driver() if name.endswith(_ON_OLD_DRIVER) else driver
        if module is None:
            print(f"  skipped, since Debian no longer has {OLD_SOURCE}")
        elif problems := run_scenario(guest, name, module, folder):
            print(*problems, f"FAILED; the logs are in {folder}", sep="\n")
            failed += 1
        else:
            print(f"  passed in {_time_since(start)}")
            passed += 1
    print(f"In all {_time_since(started)}\n{passed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
