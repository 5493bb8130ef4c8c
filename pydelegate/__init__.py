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

__all__ = ["DeviceError", "InputError", "PydelegateError", "__version__", "library_path", "load"]
__version__ = "0.2.0"


def library_path() -> str:
    """The delegate's shared library, for programs that take a path."""
    path = Path(__file__).absolute().with_name("libpydelegate.so")
    if not path.exists():
        raise PydelegateError(f"{path} has not been built; run `pip install .` or `make` in the checkout")
    return str(path)


def load(**options: str | int | bool | os.PathLike[str] | None) -> Any:
    """A delegate for the `experimental_delegates` of an Interpreter, from any TFLite runtime.

    An option that is None keeps its default. Raises InputError for a bad option, and DeviceError when the device
    cannot be opened.
    """
    library = library_path()
    # Not at the top, so that `import pydelegate` does not wait for NumPy; nor left to the library, which could not
    # pass on a Ctrl-C.
    importlib.import_module("pydelegate.delegate.callbacks")
    return ExternalDelegate(library, {key: value for key, value in options.items() if value is not None})
