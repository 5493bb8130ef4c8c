"""A TensorFlow Lite delegate for the Rockchip RK3588 NPU.

delegate = pydelegate.load(device="auto")
interpreter = Interpreter("model.tflite", experimental_delegates=[delegate])
"""

import importlib
import os
from pathlib import Path
from typing import Any

from pydelegate.errors import DeviceError, InputError, PydelegateError
from pydelegate.host.delegates import ExternalDelegate

__all__ = ["DeviceError", "InputError", "PydelegateError", "__version__", "enable", "library_path", "load"]
__version__ = "0.2.0"


def library_path() -> str:
    """Return the path of the delegate's shared library, for programs that take one."""
    path = Path(__file__).absolute().with_name("libpydelegate.so")
    if not path.exists():
        raise PydelegateError(f"{path} has not been built; run `pip install .` or `make` in the checkout")
    return str(path)


def load(**options: str | int | bool | os.PathLike[str] | None) -> Any:
    """Make a delegate for the `experimental_delegates` of an Interpreter, from any TFLite runtime.

    An option that is None keeps its default. Raises InputError for a bad option, and DeviceError when the device
    cannot be opened.
    """
    library = library_path()
    # Not at the top, so that `import pydelegate` does not wait for NumPy; nor left to the library, which could not
    # pass on a Ctrl-C.
    importlib.import_module("pydelegate.delegate.callbacks")
    return ExternalDelegate(library, {key: value for key, value in options.items() if value is not None})


def enable(**options: str | int | bool | os.PathLike[str] | None) -> None:
    """Give the delegate to every Interpreter that is built without one from now on, here and in child processes.

    The options are those of `load`, and replace those of an earlier call. Raises InputError for a bad option.
    """
    from pydelegate import startup
    from pydelegate.options import resolve_options  # not at the top, as above

    library_path()
    given = {key: str(value) for key, value in options.items() if value is not None}
    resolved = resolve_options(given)
    # A program may change its folder before it builds an Interpreter.
    given |= {key: str(value) for key in given if isinstance(value := getattr(resolved, key.strip()), Path)}
    startup.enable_in_children(given)
    startup.enable_here()
