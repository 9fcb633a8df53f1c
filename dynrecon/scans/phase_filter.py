"""The transfer function of Paganin's phase retrieval, which filters a scan's noise along with its fringes."""

from collections.abc import Sequence

import numpy as np

from dynrecon.scans.geometry import Floats

# The entry of `Scan.about` with the filter's decay lengths in cells, along the detector's rows and columns.
FILTER_LENGTHS_KEY = "phase_filter_lengths"


def get_angular_frequencies(cell_count: int) -> Floats:
    """Return the frequencies of a discrete cosine transform, in radians per cell."""
    return np.pi * np.arange(cell_count) / cell_count


def compute_transfer_function(shape: Sequence[int], filter_lengths: Sequence[float]) -> Floats:
    """Return the filter's gain on the discrete cosine transform of a frame of `shape`."""
    row_terms, column_terms = (
        (length * get_angular_frequencies(size)) ** 2 for size, length in zip(shape, filter_lengths, strict=True)
    )
    return 1 / (1 + row_terms[:, None] + column_terms)
