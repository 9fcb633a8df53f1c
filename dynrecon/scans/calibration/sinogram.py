"""A scan averaged over its detector rows, with lengths in cells."""

import copy
import math
from dataclasses import dataclass

import numpy as np

from dynrecon.scans.geometry import Floats
from dynrecon.scans.pauses import find_pauses
from dynrecon.utils.binning import compute_overlaps

_MIN_CALIBRATION_SIZE = 12  # distinct angles, and columns
_MIN_CONJUGATE_RANGE = 0.97 * np.pi
_MAX_SINGLE_ROTATION = 2.02 * np.pi


@dataclass(frozen=True)
class Sinogram:
    values: Floats  # (views, columns): the mean of the rows
    angles: Floats
    times: Floats
    focal_length: float  # from the source to the detector, in cells; infinite for a parallel beam

    @property
    def column_count(self) -> int:
        return self.values.shape[1]

    @property
    def is_parallel(self) -> bool:
        return math.isinf(self.focal_length)

    @property
    def _unique_angles(self) -> Floats:
        return np.unique((self.angles % (2 * np.pi)).round(4))

    @property
    def has_sufficient_data(self) -> bool:
        """Whether there are enough angles and columns for calibration, and the values are not constant."""
        is_large_enough = min(len(self._unique_angles), self.column_count) >= _MIN_CALIBRATION_SIZE
        return is_large_enough and bool(np.ptp(self.values))

    @property
    def has_conjugate_rays(self) -> bool:
        return self.angular_range >= _MIN_CONJUGATE_RANGE

    @property
    def is_half_rotation(self) -> bool:
        """Whether most rays have no conjugate."""
        return self.angular_range < 1.5 * np.pi

    @property
    def angular_range(self) -> float:
        """The angle that the views cover, with the largest gap replaced by the second largest."""
        angles = self._unique_angles
        gaps = np.sort(np.diff(angles, append=angles[0] + 2 * np.pi))
        return float(gaps[:-1].sum() + gaps[-2]) if len(gaps) > 2 else 0.0

    def get_column_positions(self, offset: float) -> Floats:
        """Return each column's signed distance from the axis, for a detector `offset` in cells."""
        return np.arange(self.column_count) - (self.column_count - 1) / 2 + offset

    def select_largest_step(self) -> Sinogram:
        """Return the longest run of views without a pause."""
        step_indices = find_pauses(self.times).cumsum()
        mask = step_indices == np.bincount(step_indices).argmax()
        return copy.replace(self, values=self.values[mask], angles=self.angles[mask], times=self.times[mask])

    def bin_columns(self, factor: int) -> Sinogram:
        """Return the sinogram averaged over bins of `factor` columns, with the same centre."""
        bin_count = self.column_count // factor
        bin_edges = (np.arange(bin_count + 1) - bin_count / 2) * factor + self.column_count / 2
        values = self.values @ compute_overlaps(self.column_count, bin_edges) / factor
        return copy.replace(self, values=values, focal_length=self.focal_length / factor)


def compute_total_rotation(angles: Floats) -> float:
    """Return the sum of the absolute steps between consecutive `angles`, each wrapped to at most pi."""
    wrapped_steps = np.angle(np.exp(1j * np.diff(angles)))
    return np.abs(wrapped_steps).sum()


def is_single_rotation(angles: Floats) -> bool:
    """Return whether `angles`, in acquisition order, cover at most one rotation."""
    return bool(compute_total_rotation(angles) < _MAX_SINGLE_ROTATION)
