"""Combinations of views that are symmetric or antisymmetric about the rotation axis."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dynrecon.scans.geometry import Floats

_HARMONIC_COUNT = 4
_MAX_ANGLE_GAP = np.radians(45)  # in a full rotation
_EXTRAPOLATION_ANGLE_COUNT = 3


class HarmonicFactors(NamedTuple):
    """In a parallel beam, the sum of the views with row k of `factors` has the parity of k."""

    factors: NDArray[np.complex128]  # (harmonics, views)
    is_full_rotation: bool


def compute_harmonic_factors(angles: Floats) -> HarmonicFactors:
    """Return the Fourier basis for a full rotation, and otherwise the sum and the difference of two opposite views."""
    unique_angles, indices, counts = np.unique((angles % (2 * np.pi)).round(4), return_inverse=True, return_counts=True)
    gaps = np.diff(unique_angles, append=unique_angles[0] + 2 * np.pi)
    if gaps.max() <= _MAX_ANGLE_GAP:
        weights = ((gaps + np.roll(gaps, 1)) / (4 * np.pi) / counts)[indices]
        phases = np.outer(np.arange(_HARMONIC_COUNT), angles)
        return HarmonicFactors(np.asarray(weights * np.exp(1j * phases), np.complex128), True)

    # The view opposite the first is fitted linearly to its nearest views, since a half rotation may omit it.
    first_index = (gaps.argmax() + 1) % len(gaps)
    distances = (unique_angles - unique_angles[first_index]) % (2 * np.pi) - np.pi
    nearest_indices = np.argsort(np.abs(distances))[:_EXTRAPOLATION_ANGLE_COUNT]
    factors = np.zeros((2, len(gaps)), np.complex128)
    factors[:, nearest_indices] = np.outer([1, -1], np.linalg.pinv(np.vander(distances[nearest_indices], 2))[1])
    factors[:, first_index] += 1
    return HarmonicFactors((factors / counts)[:, indices], False)
