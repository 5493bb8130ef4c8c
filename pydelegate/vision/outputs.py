"""Gives access to a model's outputs without dequantising more of them than is needed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class StoredOutput(NamedTuple):
    """An output's values for the first picture of the batch, as the model stores them."""

    values: NDArray[Any]
    scale: float  # 0 where it is not quantised
    zero_point: int

    @classmethod
    def of(cls, interpreter: Any, details: Mapping[str, Any], batch: int) -> "StoredOutput":
        """View an output in the interpreter's memory. `details` is an item of `get_output_details()`."""
        whole = interpreter.tensor(details["index"])()
        return cls(whole[0] if whole.shape[:1] == (batch,) else whole.reshape(batch, -1)[0], *details["quantization"])

    def real(self, picked: NDArray[Any] | None = None) -> NDArray[np.float64]:
        """Return a dequantised copy of all the values, or of some that were picked from them."""
        with np.errstate(invalid="ignore"):  # the rows that detection post-processing does not fill hold any bits
            values = (self.values if picked is None else picked).astype(np.float64)
        return (values - self.zero_point) * self.scale if self.scale else values
