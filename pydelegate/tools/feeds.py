"""The inputs that `compare` and `bench` run a model on: photos, arrays, or seeded noise."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.errors import InputError
from pydelegate.host.model import Feed, check_model
from pydelegate.tools.arrays import SUFFIXES, read_arrays
from pydelegate.vision.model import ImageModel
from pydelegate.vision.preprocessing import ImageInput, Preprocessing


class Feeds:
    """The inputs that some files hold, or without files `samples` inputs of noise. Each pass gives the same ones.

    Every file is read at once, so that a bad one is found before minutes of work on the others.
    """

    def __init__(
        self, model: Path, files: Sequence[Path], samples: int = 1, seed: int = 0, asked: Preprocessing | None = None
    ) -> None:
        self._model, self._interpreter, self._asked = model, check_model(model), asked or Preprocessing()
        self._files, self._samples, self._seed = list(map(Path, files)), samples, seed
        if not files and samples < 1:
            raise InputError(f"there must be at least 1 sample, not {samples}")
        self._has_photos = any(file.suffix.lower() not in SUFFIXES for file in self._files)
        if self._asked != Preprocessing() and not self._has_photos:
            raise InputError("--input_mean, --input_std and --crop apply to photos, and -i gives none")
        inputs = self._interpreter.get_input_details()
        self._arrays = {file: read_arrays(file, inputs) for file in self._files if file.suffix.lower() in SUFFIXES}
        self._count = sum(1 for _ in self)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Feed]:
        if not self._files:
            yield from noise_feeds(self._interpreter, self._samples, self._seed)
        for file in self._files:
            if file in self._arrays:
                yield from self._arrays[file][0]
            else:
                yield {self._image.index: self._image.prepare_photo(file)[0]}

    @property
    def notes(self) -> list[str]:
        """Sentences that say how the files became inputs."""
        return [*([str(self._image)] if self._has_photos else []), *(note for _, note in self._arrays.values())]

    @cached_property
    def _image(self) -> ImageInput:
        if (count := len(self._interpreter.get_input_details())) != 1:
            raise InputError(f"the model has {count} inputs, so an image cannot feed it; give a .npz file, or none")
        return ImageModel.inspect(self._model, self._asked).input


def noise_feeds(interpreter: Any, count: int, seed: int) -> Iterator[Feed]:
    if seed < 0:
        raise InputError(f"the seed cannot be negative, and is {seed}")
    random, inputs = np.random.default_rng(seed), interpreter.get_input_details()
    return ({details["index"]: _noise(details, random) for details in inputs} for _ in range(count))


def _noise(details: Mapping[str, Any], random: np.random.Generator) -> NDArray[Any]:
    dtype, shape = np.dtype(details["dtype"]), tuple(details["shape"])
    if dtype.kind in "fc":
        return np.asarray(random.uniform(-1, 1, shape), dtype)
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        return np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True), dtype)
    if dtype.kind in "iub":  # wider integers are indices or sizes, which must stay in range
        return np.ones(shape, dtype)
    raise InputError(f"the model's input {details['name']!r} is text, for which there is no noise")
