"""Gives our delegate to every Interpreter that is built without one, for `pydelegate.enable` and `pydelegate run`.

Each child process loads this file by its path, through the sitecustomize.py beside it. That Python may belong to
another environment, so this file imports only the standard library, and leaves the rest to the delegate's library.
"""

from __future__ import annotations

import copy
import functools
import json
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

VARIABLE = "PYDELEGATE_ENABLE"  # the delegate's options, as JSON
FOLDER = Path(__file__).absolute().parent
_INTERPRETER_MODULES = (
    "ai_edge_litert.interpreter",
    "tflite_runtime.interpreter",
    "tensorflow.lite.python.interpreter",
)
_DELEGATES_POSITION = 2  # among the arguments of every runtime's Interpreter


def enable_in_children(options: Mapping[str, str]) -> None:
    """Change this process's environment so that every Python started from it enables the delegate."""
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != str(FOLDER)]
    os.environ["PYTHONPATH"] = os.pathsep.join([str(FOLDER), *(others if others != [""] else [])])
    os.environ[VARIABLE] = json.dumps(options)


def enable_here() -> None:
    """Patch each runtime that has been imported, and the others once they are. It replaces any earlier call."""
    patcher = _Patcher(json.loads(os.environ[VARIABLE]))
    sys.meta_path[:] = [patcher, *(finder for finder in sys.meta_path if not hasattr(finder, "pydelegate_options"))]
    for name in _INTERPRETER_MODULES:
        if name in sys.modules:
            patcher.patch(sys.modules[name])


class _Patcher:
    """An import finder that lets the others find a runtime's module, and patches it after it has run."""

    def __init__(self, options: dict[str, str]) -> None:
        self.pydelegate_options = options

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _INTERPRETER_MODULES:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            self.patch(module)

        spec.loader = copy.copy(spec.loader)  # which other modules may share
        spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]

    def patch(self, module: ModuleType) -> None:
        """Change the class itself, so that every name for it and every subclass is served too."""
        original = getattr(module.Interpreter.__init__, "without_pydelegate", module.Interpreter.__init__)

        @functools.wraps(original)
        def construct(interpreter: object, *arguments: Any, **keywords: Any) -> None:
            listed = list(arguments)
            by_position = len(listed) > _DELEGATES_POSITION
            if not (listed[_DELEGATES_POSITION] if by_position else keywords.get("experimental_delegates")):
                ours = [module.load_delegate(str(FOLDER.with_name("libpydelegate.so")), self.pydelegate_options)]
                if by_position:
                    listed[_DELEGATES_POSITION] = ours
                else:
                    keywords["experimental_delegates"] = ours
            original(interpreter, *listed, **keywords)

        vars(construct)["without_pydelegate"] = original
        module.Interpreter.__init__ = construct
