"""Axis estimation from conjugate rays, which measure the same line from opposite sides and must be equal.

This method does not require air beside the sample.
"""

import math

import numpy as np
from scipy.ndimage import gaussian_filter1d, map_coordinates
from scipy.optimize import minimize_scalar

from dynrecon.scans.calibration.sinogram import Sinogram
from dynrecon.scans.geometry import Floats

_ANGLE_BIN_WIDTH = np.radians(0.2)
_MAX_VIEW_COUNT = 96
_MAX_COARSE_COLUMN_COUNT = 128
_REFERENCE_COLUMN_COUNT = 400  # on a wider detector, the blur is proportional to the width
_MAX_SEARCH_STEP_COUNT = 200  # on each side of the initial offset
_MIN_OVERLAP_FRACTION = 0.2  # of the detector's width, in a half rotation
_MIN_OVERLAP_WIDTH = 8  # cells, in a full rotation
_SECTOR_COUNT = 8
_MIN_ENERGY_FRACTION = 0.005  # of the squared gradients, in the overlap; less in proportion for a narrow one


class ConjugateRays:
    """Compares the detector gradient of each view with that of its conjugate rays, interpolated between angles.

    A `direction` of -1 negates the angles. `blur` is the standard deviation of the Gaussian derivative, in cells.
    """

    def __init__(self, sinogram: Sinogram, direction: int = 1, blur: float = 1.0) -> None:
        self.sinogram = sinogram
        self.direction = direction
        self.blur = blur * max(1.0, sinogram.column_count / _REFERENCE_COLUMN_COUNT)
        gradients = gaussian_filter1d(sinogram.values, self.blur, order=1, mode="nearest")
        angles, gradients = _bin_by_angle(direction * sinogram.angles, gradients)
        self.table_angles, self.table_gradients = _extend_angular_range(angles, gradients)
        # Use only views that have conjugate rays: in a half rotation, those at its ends.
        fan_angle = 2 * np.arctan(sinogram.column_count / 2 / sinogram.focal_length)
        conjugate_rows = [self._find_table_rows(angles + np.pi + shift) for shift in (-fan_angle, 0, fan_angle)]
        view_indices = np.flatnonzero((np.array(conjugate_rows) >= 0).any(axis=0))
        stride = max(1, math.ceil(len(view_indices) / _MAX_VIEW_COUNT))
        self.angles = angles[view_indices[::stride]]
        self.gradients = gradients[view_indices[::stride]]

    def compute_mismatch(self, offset: float) -> float:
        """Return 0 for a perfect match at `offset`, and about 1 for unrelated rays or an overlap without edges."""
        squared_errors, energies = self._compare_views(offset)
        overlap_fraction = 1 - 2 * abs(offset) / self.sinogram.column_count
        min_energy_fraction = _MIN_ENERGY_FRACTION * min(1.0, max(overlap_fraction, 0) / _MIN_OVERLAP_FRACTION) ** 2
        if energies.sum() > min_energy_fraction * np.square(self.gradients).sum():
            return float(squared_errors.sum() / energies.sum())
        return 1.0

    def compute_sector_mismatches(self, offset: float) -> Floats:
        """Return the mismatch in equal ranges of the scan's angles modulo pi. A range without conjugates gives 1."""
        sector_indices = (self.direction * self.angles % np.pi * _SECTOR_COUNT / np.pi).astype(int) % _SECTOR_COUNT
        squared_errors, energies = (
            np.bincount(sector_indices, values, _SECTOR_COUNT) for values in self._compare_views(offset)
        )
        return np.divide(squared_errors, energies, out=np.ones(_SECTOR_COUNT), where=energies > 0)

    def _compare_views(self, offset: float) -> tuple[Floats, Floats]:
        """Return each view's squared difference from its conjugate rays, and the energy of both."""
        positions = self.sinogram.get_column_positions(offset)
        is_in_overlap = np.abs(positions) <= min(-positions[0], positions[-1]) - 2 * self.blur
        overlap_positions = positions[is_in_overlap]
        ray_angles = np.arctan(overlap_positions / self.sinogram.focal_length)
        rows = self._find_table_rows(self.angles[:, None] + np.pi - 2 * ray_angles)
        columns = np.broadcast_to(-overlap_positions - positions[0], rows.shape)
        has_conjugate = rows >= 0
        gradients = self.gradients[:, is_in_overlap]
        conjugate_gradients = -map_coordinates(self.table_gradients, [rows, columns], order=1, mode="nearest")
        squared_errors = ((gradients - conjugate_gradients) ** 2 * has_conjugate).sum(1)
        return squared_errors, ((gradients**2 + conjugate_gradients**2) * has_conjugate).sum(1)

    def find_best_offset(self) -> float:
        """Return the offset that minimises the mismatch, in cells. A wide detector is searched coarse to fine."""
        factor = math.ceil(self.sinogram.column_count / _MAX_COARSE_COLUMN_COUNT)
        coarse_rays = self if factor == 1 else ConjugateRays(self.sinogram.bin_columns(factor), self.direction)
        column_count = coarse_rays.sinogram.column_count
        min_overlap = _MIN_OVERLAP_FRACTION * column_count
        if not self.sinogram.is_half_rotation:
            min_overlap = min(min_overlap, _MIN_OVERLAP_WIDTH)
        search_radius = (column_count - min_overlap) / 2
        coarse_offset = coarse_rays._search_offset(0, search_radius)
        return coarse_offset if factor == 1 else self._search_offset(factor * coarse_offset, factor)

    def compute_min_mismatch(self) -> float:
        return self.compute_mismatch(self.find_best_offset())

    def _find_table_rows(self, angles: Floats) -> Floats:
        """Return the fractional table row of each of `angles`, or -1 outside the table's range."""
        start_angle = self.table_angles[0]
        wrapped_angles = (angles - start_angle) % (2 * np.pi) + start_angle
        return np.interp(wrapped_angles, self.table_angles, np.arange(len(self.table_angles)), right=-1)

    def _compute_penalised_mismatch(self, offset: float) -> float:
        """Divide the mismatch by the overlap fraction, since a narrow overlap can match by chance."""
        overlap_fraction = max(1 - 2 * abs(offset) / self.sinogram.column_count, 0.01)
        return (self.compute_mismatch(offset) + 0.02) / overlap_fraction

    def _search_offset(self, initial_offset: float, radius: float) -> float:
        """Search a grid within `radius` of `initial_offset`, and refine its best point."""
        step_count = min(math.ceil(radius / self.blur), _MAX_SEARCH_STEP_COUNT)
        candidates = initial_offset + np.linspace(-radius, radius, 2 * step_count + 1)
        best_candidate = min(candidates, key=self._compute_penalised_mismatch)
        step = candidates[1] - candidates[0]
        bounds = (best_candidate - step, best_candidate + step)
        return float(minimize_scalar(self.compute_mismatch, bounds=bounds, options={"xatol": 0.01}).x)


def _bin_by_angle(angles: Floats, rows: Floats) -> tuple[Floats, Floats]:
    """Sort the views by angle, starting after the largest gap, and average those in the same angle bin."""
    sorted_angles = np.sort(angles % (2 * np.pi))
    gaps = np.diff(sorted_angles, prepend=sorted_angles[-1] - 2 * np.pi)
    start_angle = sorted_angles[gaps.argmax()] - _ANGLE_BIN_WIDTH / 2
    relative_angles = (angles - start_angle) % (2 * np.pi)
    bins = relative_angles // _ANGLE_BIN_WIDTH
    _, bin_indices, view_counts = np.unique(bins, return_inverse=True, return_counts=True)
    row_sums = np.zeros((len(view_counts), rows.shape[1]))
    np.add.at(row_sums, bin_indices, rows)
    mean_angles = start_angle + np.bincount(bin_indices, relative_angles) / view_counts
    return mean_angles, row_sums / view_counts[:, None]


def _extend_angular_range(angles: Floats, rows: Floats) -> tuple[Floats, Floats]:
    """Extend a full rotation periodically, or extrapolate a partial one by slightly over one step at each end."""
    step = np.quantile(np.diff(angles), 0.75)
    gap = 2 * np.pi - np.ptp(angles)
    if gap <= max(6 * step, np.radians(5)) and gap < np.pi / 2:
        return np.append(angles, angles[0] + 2 * np.pi), np.vstack([rows, rows[:1]])
    margin = max(1.1 * step, min(np.pi - np.ptp(angles) + 1e-3, 3 * step))

    def extrapolate_row(end_index: int, sign: int) -> Floats:
        inner_index = np.abs(angles - (angles[end_index] - sign * margin)).argmin()
        factor = margin / max(abs(angles[end_index] - angles[inner_index]), margin / 2)
        return rows[end_index] + factor * (rows[end_index] - rows[inner_index])

    extended_angles = np.r_[angles[0] - margin, angles, angles[-1] + margin]
    extended_rows = np.vstack([extrapolate_row(0, sign=-1), rows, extrapolate_row(-1, sign=1)])
    return extended_angles, extended_rows
