"""Python imports this as it starts, if this folder is on PYTHONPATH. It enables the delegate, and steps aside."""

import importlib.util
import os
import sys
from pathlib import Path


def _enable(folder: Path) -> None:
    spec = importlib.util.spec_from_file_location("pydelegate_startup", folder / "__init__.py")
    assert spec and spec.loader
    startup = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(startup)
    if startup.VARIABLE in os.environ:
        startup.enable_here()


if __name__ == "sitecustomize":
    _folder = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _folder]
    _enable(_folder)
    # The user's own, or the system's, which this one hides. Python ignores the ImportError if there is none.
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")
