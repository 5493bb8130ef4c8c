"""Opens and runs a user's model for a command, so that whatever is wrong with it comes out as one line."""

import inspect
import os
import struct
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tflite.Model import Model
from tflite.TensorType import TensorType

from pydelegate.errors import InputError, PydelegateError
from pydelegate.host import runtime
from pydelegate.host.delegates import ExternalDelegate, take_failure
from pydelegate.host.hooks import Hook, catch_aborts
from pydelegate.host.patching import add_outputs

Feed = Mapping[int, NDArray[Any]]  # a value for each of the model's inputs, by tensor index

FILE_IDENTIFIER = slice(4, 8)
# Where these tables keep a name, as a place in their FlatBuffer vtables.
_NAME_SLOTS = {"OperatorCode": 6, "SignatureDef": 8, "Tensor": 10, "TensorMap": 4}
_EDGE_TPU_OPERATOR = b"edgetpu-custom-op"
_XNNPACKS_OPERATORS = {
    b"Convolution2DTransposeBias",
    b"MaxPoolingWithArgmax2D",
    b"MaxUnpooling2D",
    b"odml.scaled_dot_product_attention",
}


class Kernels(Enum):
    """The set of TFLite's kernels that runs the nodes which no delegate claims."""

    XNNPACK = "XNNPACK"  # with the built-in kernels for what it lacks; a user's program gets these
    BUILT_IN = "built-in"
    REFERENCE = "reference"


_RESOLVERS = {
    Kernels.XNNPACK: runtime.OpResolverType.AUTO,
    Kernels.BUILT_IN: runtime.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    Kernels.REFERENCE: runtime.OpResolverType.BUILTIN_REF,
}


def read_model(path: str | os.PathLike[str]) -> bytes:
    """Read and check a TFLite model's file. Each byte of a name that is not UTF-8 becomes `?`."""
    try:
        with Path(path).open("rb") as file:
            if not file.seekable():  # each interpreter reads it anew
                raise InputError(f"the model {path} is a pipe; save it as a file")
            head = file.read(FILE_IDENTIFIER.stop)
            if head[FILE_IDENTIFIER] != b"TFL3":
                raise InputError(f"{path} is not a TFLite model" if head else f"the model {path} is empty")
            content = head + file.read()
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from None
    try:
        return _checked(content)
    except (struct.error, TypeError):
        raise InputError(f"the model {path} is truncated or damaged") from None


@lru_cache(maxsize=1)  # a command opens one model many times
def _checked(content: bytes) -> bytes:
    repaired = bytearray(content)
    _follow_offsets(Model.GetRootAs(repaired))
    return content if repaired == content else bytes(repaired)


def _follow_offsets(table: Any) -> None:
    """Read to the end of all that a table points to. tflite-runtime checks nothing, and crashes on a short file."""
    scalars, vectors = _fields(table.__class__)
    children = [getattr(table, name)() for name in scalars]
    if slot := _NAME_SLOTS.get(table.__class__.__name__):
        _repair_name(table._tab, slot)
    for name in vectors:
        if length := getattr(table, f"{name}Length")():
            item = getattr(table, name)
            if _is_table(item(length - 1)):
                children += map(item, range(length))
    for child in filter(_is_table, children):
        _follow_offsets(child)


def _repair_name(table: Any, slot: int) -> None:
    """Make a name valid UTF-8, since the runtimes' Python side raises on one that it cannot decode."""
    if offset := table.Offset(slot):
        name = table.String(table.Pos + offset)
        start = table.Vector(offset)
        table.Bytes[start : start + len(name)] = name.decode(errors="surrogateescape").encode(errors="replace")


def _is_table(value: object) -> bool:
    return hasattr(value, "Init")


@cache
def _fields(kind: object) -> tuple[list[str], list[str]]:
    """List the accessors that flatbuffers generated for a table: those of single values, and those of vectors."""
    methods = [name for name, member in vars(kind).items() if inspect.isfunction(member) and name != "Init"]
    vectors = [name for name in methods if f"{name}Length" in methods]
    helpers = {name + suffix for name in vectors for suffix in ("", "Length", "IsNone", "AsNumpy")}
    return [name for name in methods if name not in helpers], vectors


def open_model(
    path: str | os.PathLike[str],
    delegates: Sequence[Any] = (),
    *,
    kernels: Kernels = Kernels.XNNPACK,
    keep: Collection[int] = (),
    **arguments: Any,
) -> Any:
    """Build an Interpreter and allocate its tensors. `arguments` are the Interpreter's own.

    The tensors in `keep` become outputs, so that they outlive a run. The built-in and the reference kernels are for
    checks, so one of those that aborts gives an InputError. A model that only XNNPACK can run always gets XNNPACK.
    """
    content = bytearray(read_model(path))
    if keep:
        add_outputs(content, keep)
    guards = [] if kernels is Kernels.XNNPACK else [Hook(catch_aborts)]
    listed = [*guards, *delegates] or [Hook(lambda context: None)]  # `pydelegate run` would fill an empty list
    resolver = _RESOLVERS[Kernels.XNNPACK if needs_xnnpack(content) else kernels]
    arguments.setdefault("experimental_op_resolver_type", resolver)
    with tflite_errors(path):
        interpreter = runtime.Interpreter(model_content=bytes(content), experimental_delegates=listed, **arguments)
        interpreter.allocate_tensors()
    return interpreter


def check_model(path: str | os.PathLike[str]) -> Any:
    """Raise InputError unless TFLite can load the model, before anything prints a notice. Returns the Interpreter."""
    return open_model(path, kernels=Kernels.BUILT_IN)


def invoke(path: str | os.PathLike[str], interpreter: Any, feed: Feed) -> float:
    """Run one inference of the model at `path`. Returns its milliseconds, without those of setting the inputs."""
    with tflite_errors(path):
        for index, values in feed.items():
            interpreter.set_tensor(index, values)
        start = time.perf_counter()
        interpreter.invoke()
        return 1000 * (time.perf_counter() - start)


def needs_xnnpack(content: bytes | bytearray) -> bool:
    """Tell whether a model has float16 activations or a custom operator that XNNPACK runs and TFLite itself cannot."""
    return _takes_float16(content) or not _XNNPACKS_OPERATORS.isdisjoint(_custom_operators(content))


def _takes_float16(content: bytes | bytearray) -> bool:
    model = Model.GetRootAs(content)
    if not model.SubgraphsLength():
        return False
    graph = model.Subgraphs(0)
    inputs = {graph.Inputs(number) for number in range(graph.InputsLength())} & set(range(graph.TensorsLength()))
    return any(graph.Tensors(index).Type() == TensorType.FLOAT16 for index in inputs)


def _custom_operators(content: bytes | bytearray) -> set[bytes | None]:
    model = Model.GetRootAs(content)
    return {model.OperatorCodes(number).CustomCode() for number in range(model.OperatorCodesLength())}


def load_external(path: str, options: dict[str, str]) -> Any:
    """Load any TFLite external delegate, by the path of its library."""
    # The loader does not look for a bare name in the current folder.
    library = str(Path(path).absolute()) if Path(path).is_file() else path
    try:
        return ExternalDelegate(library, options)
    except InputError as error:
        raise InputError(f"cannot load the delegate: {error}") from None


@contextmanager
def tflite_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn what an interpreter of the model at `path` raises into our own errors."""
    take_failure()
    try:
        yield
    except PydelegateError:
        raise
    except (RuntimeError, ValueError) as error:
        if failure := take_failure():
            raise failure from None
        if _EDGE_TPU_OPERATOR in _custom_operators(read_model(path)):
            raise InputError(f"{path} is compiled for the Edge TPU; use the model that it was compiled from") from None
        reason = " ".join(str(error).split())
        if _takes_float16(read_model(path)):
            reason += " It takes float16, which few kernels do; use a float32 export with the option fp16:1."
        raise InputError(f"TFLite cannot run {path}: {reason}") from None
