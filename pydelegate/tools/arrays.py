"""Reads a model's inputs from NumPy's files, for sound, tokens and models with several inputs."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.vision.photos import some_names

SUFFIXES = (".npy", ".npz")
Details = Mapping[str, Any]  # an item of `get_input_details()`


def read_arrays(path: Path, inputs: Sequence[Details]) -> tuple[list[dict[int, NDArray[Any]]], str]:
    """Read the feeds that a file holds. Also returns a sentence on which array went to which input."""
    arrays = _load(path)
    stacks, notes = {}, []
    for details, key in zip(inputs, _match(path, arrays, inputs), strict=True):
        what = f"{key!r} in {path}" if key else str(path)
        values, how = _convert(_stack(arrays[key], details, what), details, what)
        stacks[details["index"]] = values
        notes.append(f"{details['name']} gets {what}{how}")
    counts = {len(stack) for stack in stacks.values()}
    if len(counts) > 1:
        raise InputError(f"the arrays in {path} hold different numbers of samples: {some_names(sorted(counts))}")
    feeds = [{index: stack[n, ...] for index, stack in stacks.items()} for n in range(max(counts, default=0))]
    return feeds, f"input: {'; '.join(notes)}"


def _load(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (EOFError, RuntimeError, SyntaxError, ValueError, tokenize.TokenError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is not whole arrays of numbers, as numpy.save and numpy.savez write them") from None
    return {key: values for key, values in arrays.items() if isinstance(values, np.ndarray)}


def _names(details: Details) -> list[str]:
    """List an input's names. Converters wrap the one that the author gave, as in "serving_default_tokens:0"."""
    return [details["name"], details["name"].removeprefix("serving_default_").removesuffix(":0")]


def _match(path: Path, arrays: Mapping[str, NDArray[Any]], inputs: Sequence[Details]) -> list[str]:
    """Choose each input's array: by name, or in order if they have none. A lone input takes the one that fits it."""
    keys = list(arrays)
    named = [next((name for name in _names(details) if name in keys), None) for details in inputs]
    if None not in named and len(set(named)) == len(inputs):
        return [name or "" for name in named]
    unnamed = [f"arr_{position}" for position in range(len(inputs))]
    if set(keys) == set(unnamed):
        return unnamed
    if len(inputs) == 1:
        fitting = [key for key in keys if _samples(arrays[key], inputs[0])] or keys
        if len(fitting) == 1:
            return fitting
    held = "one array" if keys == [""] else some_names(keys) or "no arrays"
    raise InputError(
        f"{path} holds {held}, but the model takes {some_names([_names(details)[1] for details in inputs])}; "
        "give numpy.savez the arrays under those names, or without names in that order"
    )


def _samples(values: NDArray[Any], details: Details) -> int:
    """Count the samples in an array, or return 0 if its shape does not fit. Axes of size 1 may differ."""

    def significant(sizes: Sequence[int]) -> list[int]:
        return [size for size in sizes if size != 1]

    wanted = significant(details["shape"])
    if significant(values.shape) == wanted:
        return 1
    return len(values) if values.ndim and significant(values.shape[1:]) == wanted else 0


def _stack(values: NDArray[Any], details: Details, what: str) -> NDArray[Any]:
    """Reshape an array to [samples, *the input's shape]."""
    shape = details["shape"].tolist()
    if samples := _samples(values, details):
        return values.reshape(samples, *shape)
    raise InputError(f"{what} is {list(values.shape)}, but the input {details['name']} is {shape}")


def _convert(values: NDArray[Any], details: Details, what: str) -> tuple[NDArray[Any], str]:
    """Convert an array to the input's type, and say how. Floats are quantised; integers are taken as they are."""
    dtype: np.dtype[Any] = np.dtype(details["dtype"])
    scale, zero_point = details["quantization"]
    if values.dtype == dtype:
        return np.ascontiguousarray(values), ""
    refusal = f"{what} holds {values.dtype} values that the {dtype} input {details['name']} cannot take"
    if values.dtype.kind not in "biuf" or dtype.kind not in "biufc":
        raise InputError(refusal)
    with np.errstate(invalid="ignore", over="ignore"):
        if scale and values.dtype.kind == "f" and dtype.kind in "iu":
            if np.isnan(values).any():
                raise InputError(f"{refusal}: some are NaN")
            limits, steps = np.iinfo(dtype), np.rint(values.astype(np.float64) / scale) + zero_point
            kept = np.clip(steps, limits.min, limits.max)
            clipped = float((kept != steps).mean())
            return kept.astype(
                dtype, order="C"
            ), f", quantised with {clipped:.1%} clipped" if clipped else ", quantised"
        converted = values.astype(dtype, order="C")
    if (np.isfinite(converted) != np.isfinite(values) if dtype.kind in "fc" else converted != values).any():
        raise InputError(f"{refusal}: they run from {values.min():g} to {values.max():g}")
    return converted, f", {values.dtype} as {dtype}"
