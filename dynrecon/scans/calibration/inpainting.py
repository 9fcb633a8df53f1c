"""Interpolation of missing rays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def inpaint_rows(values: NDArray[Any], is_valid: NDArray[np.bool_]) -> NDArray[Any]:
    """Interpolate the invalid cells of `values` along each row, in place. A row with no valid cell becomes 0."""
    for row_index in zip(*np.nonzero(~is_valid.all(-1)), strict=True):
        row = values[row_index]
        valid_indices = np.flatnonzero(is_valid[row_index])
        invalid_indices = np.flatnonzero(~is_valid[row_index])
        if len(valid_indices):
            row[invalid_indices] = np.interp(invalid_indices, valid_indices, row[valid_indices])
        else:
            row[:] = 0
    return values
