"""The corrections that apply to each view independently: flat-field correction, invalid rays and binning."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.io.preprocessing.defective_cells import find_stuck_cells
from dynrecon.io.preprocessing.flat_field import FlatField, read_sample_frames
from dynrecon.io.preprocessing.noise_model import NoiseModel
from dynrecon.io.preprocessing.saturation import find_saturation_level
from dynrecon.io.preprocessing.zingers import ZingerDetector
from dynrecon.io.raw import RawScan
from dynrecon.io.scanner import DetectorWindow
from dynrecon.io.stack import FrameStack
from dynrecon.scans.calibration.inpainting import inpaint_rows
from dynrecon.scans.geometry import Floats
from dynrecon.utils.binning import average_blocks, compute_weighted_means
from dynrecon.utils.lazy_array import Indices

_SAMPLE_VIEW_COUNT = 12
_MAX_SAMPLE_ROW_COUNT = 8


class ViewReader:
    """Reads the selected views as binned line integrals and weights. An invalid ray has a weight of 0."""

    def __init__(self, raw: RawScan, view_indices: Indices, window: DetectorWindow) -> None:
        self.raw = raw
        self.view_indices = view_indices
        self.window = window
        self.shape = (len(view_indices), *window.binned_shape)
        self.dtype = np.dtype(np.float64 if raw.frames.dtype == np.float64 else np.float32)

    def read_chunk(self, chunk_indices: Indices) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the line integrals and weights of the views `view_indices[chunk_indices]`."""
        values = self._read_line_integrals(chunk_indices)
        valid_mask = np.isfinite(values)
        weights = valid_mask
        if self.raw.weights is not None:
            weights = valid_mask * self._read_window(self.raw.weights, chunk_indices).astype(self.dtype)
        values = inpaint_rows(values, valid_mask)
        if self.window.bin_shape == (1, 1):
            return values, weights
        return self._bin_cells(values, weights)

    def _read_window(self, stack: FrameStack, chunk_indices: Indices) -> NDArray[Any]:
        return stack.read_frames(self.view_indices[chunk_indices], self.window.rows)[..., self.window.columns]

    def _read_line_integrals(self, chunk_indices: Indices) -> NDArray[Any]:
        """Return a new array, in which an invalid ray is not finite."""
        return self._read_window(self.raw.frames, chunk_indices).astype(self.dtype)

    def _bin_cells(self, values: NDArray[Any], weights: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each bin's weighted mean and mean weight. A bin of zero weight gets the unweighted mean."""
        average_bins = functools.partial(average_blocks, bin_shape=self.window.bin_shape)
        means, mean_weights = compute_weighted_means(values, weights.astype(self.dtype, copy=False), average_bins)
        if not mean_weights.all():
            means = np.where(mean_weights > 0, means, average_bins(values))
        return means, mean_weights


class CountsReader(ViewReader):
    """A `ViewReader` for detector counts. It records the number of invalid rays in each view that it reads."""

    def __init__(self, raw: RawScan, view_indices: Indices, window: DetectorWindow, angles: Floats) -> None:
        super().__init__(raw, view_indices, window)
        self.dtype = np.dtype(np.float32)
        self.rays_per_view = math.prod(window.binned_shape) * math.prod(window.bin_shape)
        self.flat_field = FlatField(raw, view_indices, window)
        self.saturated_ray_counts = np.zeros(len(view_indices), int)
        self.starved_ray_counts = np.zeros(len(view_indices), int)  # measured, but at or below the dark or defective
        self.zinger_counts = np.full(len(view_indices), -1)  # -1 until the view is read

        frames = read_sample_frames(raw.frames, view_indices, window, _SAMPLE_VIEW_COUNT)
        sample_indices = np.unique(np.linspace(0, len(view_indices) - 1, _SAMPLE_VIEW_COUNT).astype(int))
        row_stride = math.ceil(frames.shape[1] / _MAX_SAMPLE_ROW_COUNT)
        sample_rows = [
            self.flat_field.convert_counts(frame[None], np.array([index]))[0, ::row_stride].copy()
            for frame, index in zip(frames, sample_indices, strict=True)
        ]
        self.stuck_rows, self.stuck_columns = np.nonzero(find_stuck_cells(frames))
        self.saturation_level = self.flat_field.saturation_level
        if math.isfinite(self.saturation_level) or any(len(group.frames) > 1 for group in raw.flats):
            self.saturation_level = min(self.saturation_level, find_saturation_level(frames))
        self._sample_indices = sample_indices
        self._sample_rows = np.array(sample_rows)
        self._zinger_detector = ZingerDetector(self._convert_views, NoiseModel(self._sample_rows), angles)

    def estimate_noise_by_level(self, is_usable: NDArray[np.bool_]) -> Floats:
        """Return the noise of a bin from the brightest rays to the darkest, in the views that `is_usable` selects."""
        noise_model = NoiseModel(self._sample_rows[is_usable[self._sample_indices]])
        return noise_model.noise / math.sqrt(math.prod(self.window.bin_shape))

    def _convert_views(self, chunk_indices: Indices) -> NDArray[Any]:
        """Return the line integrals, with NaN for stuck and saturated cells."""
        frames = self._read_window(self.raw.frames, chunk_indices)
        values = self.flat_field.convert_counts(frames, chunk_indices)
        values[:, self.stuck_rows, self.stuck_columns] = np.nan
        measured_counts = _count_in_views(np.isfinite(frames)) if frames.dtype.kind == "f" else self.rays_per_view
        self.starved_ray_counts[chunk_indices] = measured_counts - _count_in_views(np.isfinite(values))
        if np.fmax.reduce(frames, axis=None) >= self.saturation_level:
            is_saturated = (frames >= self.saturation_level) & np.isfinite(values)
            self.saturated_ray_counts[chunk_indices] = _count_in_views(is_saturated)
            values[is_saturated] = np.nan
        return values

    def _read_line_integrals(self, chunk_indices: Indices) -> NDArray[Any]:
        values = self._convert_views(chunk_indices)
        if self.zinger_counts[chunk_indices].any():
            zinger_indices = self._zinger_detector.find_zingers(values, chunk_indices)
            self.zinger_counts[chunk_indices] = np.bincount(zinger_indices[0], minlength=len(values))
            values[zinger_indices] = np.nan
        return values


def _count_in_views(mask: NDArray[np.bool_]) -> NDArray[Any]:
    return np.array([np.count_nonzero(view) for view in mask])  # many times faster than its `axis` argument
