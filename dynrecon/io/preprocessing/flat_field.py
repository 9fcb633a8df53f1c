"""Flat-field correction: line integrals from counts, with flats and darks that are interpolated in time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.io.preprocessing.defective_cells import find_defective_cells
from dynrecon.io.preprocessing.reference_mean import compute_reference_mean
from dynrecon.io.preprocessing.saturation import find_clipped_flat_cells, find_saturation_level
from dynrecon.io.raw import RawScan, ReferenceGroup
from dynrecon.io.scanner import DetectorWindow
from dynrecon.io.stack import FrameStack
from dynrecon.scans.geometry import Floats
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import Indices

_OPEN_BEAM_QUANTILE = 0.98  # of a typical view, which estimates the flat if there is none
_SAMPLE_FRAME_COUNT = 5
_MAX_CACHED_VALUE_COUNT = 1 << 24  # of the mean flats, and of the mean darks
_CACHED_FRAME_COUNT_RANGE = (4, 16)


def read_sample_frames(stack: FrameStack, indices: Indices, window: DetectorWindow, max_count: int) -> NDArray[Any]:
    """Return `window` of at most `max_count` frames, at uniformly spaced `indices`."""
    positions = np.unique(np.linspace(0, len(indices) - 1, max_count).astype(int))
    return stack.read_frames(indices[positions], window.rows)[..., window.columns]


class _ReferenceInterpolator:
    """One frame for each group of flats or darks, computed on demand and interpolated between the groups' times."""

    def __init__(
        self, groups: list[ReferenceGroup], compute_frame: Callable[[FrameStack], NDArray[Any]], cache_size: int
    ) -> None:
        self._groups = sorted(groups, key=lambda group: group.time)
        self.times = np.array([group.time for group in self._groups])
        self._get_frame = functools.lru_cache(cache_size)(compute_frame)

    def interpolate_frames(self, times: Floats) -> NDArray[Any]:
        """Return an array that broadcasts to one frame for each of `times`."""
        fractional_indices = np.interp(times, self.times, np.arange(len(self.times)))
        lower_indices = np.floor(fractional_indices).astype(int)
        upper_weights = (fractional_indices - lower_indices).astype(np.float32)[:, None, None]
        lower_frames = self._stack_frames(lower_indices)
        upper_frames = self._stack_frames(np.ceil(fractional_indices).astype(int))
        if upper_frames is lower_frames:
            return lower_frames
        return lower_frames + (upper_frames - lower_frames) * upper_weights

    def _stack_frames(self, group_indices: Indices) -> NDArray[Any]:
        unique_indices, positions = np.unique(group_indices, return_inverse=True)
        frames = [self._get_frame(self._groups[index].frames) for index in unique_indices]
        return frames[0] if len(frames) == 1 else np.stack(frames)[positions]


class FlatField:
    """The flats and darks of `raw` within `window`. The flat of a defective cell is NaN."""

    def __init__(self, raw: RawScan, view_indices: Indices, window: DetectorWindow) -> None:
        for name, groups in ("darks", raw.darks), ("flats", raw.flats):
            for _, frames in groups:
                if frames.shape[1:] != raw.frames.shape[1:]:
                    raise InputError(
                        f"The {name} have shape {frames.shape[1:]}, but the projections {raw.frames.shape[1:]}."
                    )
        self._raw = raw
        self._view_indices = view_indices
        self._window = window
        times = raw.interpolation_times
        self._view_times = (np.arange(len(raw.frames), dtype=np.float64) if times is None else times)[view_indices]
        self._defect_indices: dict[FrameStack, Indices] = {}
        self.zinger_counts: dict[FrameStack, int] = {}  # of the groups that have been read
        self.saturation_level = math.inf  # the lowest among the flats that have been read
        cell_count = math.prod(window.binned_shape) * math.prod(window.bin_shape)
        cache_size = int(np.clip(_MAX_CACHED_VALUE_COUNT // cell_count, *_CACHED_FRAME_COUNT_RANGE))
        darks = raw.darks or [self._create_constant_group(0)]
        self._flat_groups = raw.flats or [self._estimate_open_beam()]
        self._darks = _ReferenceInterpolator(darks, self._compute_mean, cache_size)
        self._flats = _ReferenceInterpolator(self._flat_groups, self._compute_flat, cache_size)

    def convert_counts(self, frames: NDArray[Any], chunk_indices: Indices) -> NDArray[np.float32]:
        """Return the line integrals of the `frames` of `view_indices[chunk_indices]`. Invalid rays are not finite."""
        times = self._view_times[chunk_indices]
        with np.errstate(all="ignore"):
            dark = self._darks.interpolate_frames(times)
            values = np.subtract(frames, dark, dtype=np.float32)
            np.divide(self._flats.interpolate_frames(times) - dark, values, out=values)
            return np.log(values, out=values)

    def compute_flat_delays(self) -> Floats:
        """Return the time between each view and the nearest group of flats."""
        flat_times = self._flats.times
        nearest_indices = np.interp(self._view_times, flat_times, np.arange(len(flat_times))).round().astype(int)
        return np.abs(self._view_times - flat_times[nearest_indices])

    def compute_relative_variance(self) -> float:
        """Return the noise variance of the noisiest mean flat, relative to that of one frame."""
        return max((1 / len(group.frames) for group in self._raw.flats), default=0.0)

    def count_defective_cells(self) -> int:
        """Return the number of cells that are defective in any group of flats that has been read."""
        return len(np.unique(np.concatenate(list(self._defect_indices.values()))))

    def _create_constant_group(self, intensity: float) -> ReferenceGroup:
        frames = np.broadcast_to(np.float64(intensity), (1, *self._raw.frames.shape[1:]))
        return ReferenceGroup(self._view_times[0], FrameStack.from_array("intensity", frames))

    def _estimate_open_beam(self) -> ReferenceGroup:
        self._raw.notes.append("There are no flats, so the open beam is estimated from the brightest cells.")
        views = read_sample_frames(self._raw.frames, self._view_indices, self._window, _SAMPLE_FRAME_COUNT)
        quantiles = np.quantile(np.nan_to_num(views.astype(np.float32)), _OPEN_BEAM_QUANTILE, axis=(1, 2))
        return self._create_constant_group(float(np.median(quantiles)))

    def _compute_mean(self, frames: FrameStack) -> NDArray[np.float32]:
        mean, self.zinger_counts[frames] = compute_reference_mean(frames, self._window)
        return mean

    def _compute_flat(self, frames: FrameStack) -> NDArray[np.float32]:
        flat = self._compute_mean(frames)
        if frames not in self._defect_indices:
            self._defect_indices[frames] = np.flatnonzero(self._find_defects(frames, flat))
        flat.flat[self._defect_indices[frames]] = np.nan
        return flat

    def _find_defects(self, frames: FrameStack, flat: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Return the cells that are clipped or defective in one group of flats, whose mean is `flat`."""
        time = np.mean([group.time for group in self._flat_groups if group.frames is frames])
        nearby_view_count = max(_SAMPLE_FRAME_COUNT, len(self._view_times) // len(self._flat_groups))
        nearby_indices = np.sort(np.argsort(np.abs(self._view_times - time))[:nearby_view_count])
        read_sample = functools.partial(read_sample_frames, window=self._window, max_count=_SAMPLE_FRAME_COUNT)
        flats = read_sample(frames, np.arange(len(frames)))
        is_clipped: Any = False
        is_detector_type = frames.dtype.kind in "iu" and frames.dtype.itemsize < 8
        is_given_intensity = len(frames) == 1 and not is_detector_type and np.ptp(flat) == 0
        if not is_given_intensity:
            saturation_level = find_saturation_level(flats, is_open_beam=True)
            self.saturation_level = min(self.saturation_level, saturation_level)
            is_clipped = find_clipped_flat_cells(flats, saturation_level)
        dark = self._darks.interpolate_frames(np.array([time])).reshape(flat.shape)
        return is_clipped | find_defective_cells(
            flat, dark, lambda: read_sample(self._raw.frames, self._view_indices[nearby_indices])
        )
