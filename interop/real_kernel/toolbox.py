"""Runs Debian's newer programs from a folder, with that folder's C library and without root."""

import os
import shlex
import subprocess
from pathlib import Path

_PROGRAM_FOLDERS = ("usr/bin", "usr/libexec/gcc*", "usr/lib/linux-kbuild-*")
_WRAPPED = ".elf"


class Toolbox:
    """Each program is replaced by a script that starts it through the folder's loader, so that those which start each
    other, as a compiler does, need no chroot.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._loader = next(root.glob("usr/lib/*-linux-gnu/ld-linux*.so.*"))
        for pattern in _PROGRAM_FOLDERS:
            for path in [path for folder in root.glob(pattern) for path in folder.rglob("*")]:
                if path.suffix == _WRAPPED:
                    self._write_script(path.with_suffix(""))  # again, in case the folder has moved
                elif _is_program(path):
                    path.rename(f"{path}{_WRAPPED}")
                    self._write_script(path)

    def path(self, program: str) -> Path:
        return self.root / "usr/bin" / program

    def environment(self) -> dict[str, str]:
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MAKE"))}
        modules = self._loader.parent / "qemu"
        return variables | {"PATH": f"{self.root / 'usr/bin'}:{os.environ['PATH']}", "QEMU_MODULE_DIR": str(modules)}

    def run(self, *command: str | Path, folder: Path | None = None, feed: bytes = b"", **variables: str) -> bytes:
        """Run a command with the folder's programs first on its path, and return its output."""
        done = subprocess.run(command, cwd=folder, env=self.environment() | variables, input=feed, capture_output=True)
        if done.returncode:
            output = (done.stdout + done.stderr).decode(errors="replace")
            raise SystemExit(f"{output}{shlex.join(map(str, command))} exited with {done.returncode}")
        return done.stdout

    def _write_script(self, path: Path) -> None:
        start = shlex.join(map(str, [self._loader, "--library-path", self._loader.parent, "--argv0", path]))
        path.write_text(f'#!/bin/sh\nexec {start} {shlex.quote(f"{path}{_WRAPPED}")} "$@"\n')
        path.chmod(0o755)


def _is_program(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or not os.access(path, os.X_OK) or ".so" in path.suffixes:
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
