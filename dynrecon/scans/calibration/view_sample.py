"""A bounded sample of a scan's views, reduced to what calibration needs."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dynrecon.scans.calibration.harmonics import compute_harmonic_factors
from dynrecon.scans.calibration.inpainting import inpaint_rows
from dynrecon.scans.calibration.sinogram import Sinogram
from dynrecon.scans.geometry import Floats, Geometry
from dynrecon.utils.lazy_array import Indices

# The random sample of views has about _TARGET_RAY_COUNT rays, within these bounds.
_MIN_SAMPLE_VIEW_COUNT = 96
_MAX_SAMPLE_VIEW_COUNT = 1024
_TARGET_RAY_COUNT = 1 << 26
_END_VIEW_COUNT = 8  # views added at each end of the angular range
_MAX_BIN_COUNT = 160  # along each axis of a frame


class Views(NamedTuple):
    """The leading arguments of `Scan`."""

    projections: Any
    angles: Floats
    times: Floats
    geometry: Geometry
    weights: Any


class ViewSample(NamedTuple):
    """The views that have any weight, in acquisition order. A 2D scan has one row."""

    view_indices: Indices
    sinogram: Sinogram
    row_profiles: Floats  # (views, rows): the mean of the columns
    harmonics: NDArray[np.complex128]  # (harmonics, rows, columns), binned, without the cells that do not fill a bin
    is_full_rotation: bool
    bin_shape: tuple[int, int]
    cell_aspect_ratio: float  # height over width, before binning


def sample_views(views: Views, candidate_indices: Indices | None = None) -> ViewSample:
    """Read a bounded number of the views at `candidate_indices`, or of all views."""
    if candidate_indices is None:
        candidate_indices = np.arange(len(views.angles))
    view_indices = _select_view_indices(views.angles[candidate_indices], get_sample_view_count(views.geometry))
    return read_views(views, candidate_indices[view_indices])


def get_sample_view_count(geometry: Geometry) -> int:
    view_count = _TARGET_RAY_COUNT // math.prod(geometry.detector_shape)
    return int(np.clip(view_count, _MIN_SAMPLE_VIEW_COUNT, _MAX_SAMPLE_VIEW_COUNT))


def read_views(views: Views, view_indices: Indices, max_bin_count: int = _MAX_BIN_COUNT) -> ViewSample:
    """Read the views at `view_indices` one by one. Rays of weight 0 are interpolated."""
    geometry = views.geometry
    row_count, column_count = (1, *geometry.detector_shape)[-2:]
    bin_shape = math.ceil(row_count / max_bin_count), math.ceil(column_count / max_bin_count)
    binned_shape = row_count // bin_shape[0], column_count // bin_shape[1]
    column_profiles = np.zeros((len(view_indices), column_count))
    row_profiles = np.zeros((len(view_indices), row_count))
    factors, is_full_rotation = compute_harmonic_factors(views.angles[view_indices])
    harmonics = np.zeros((len(factors), *binned_shape), np.complex128)
    frame_sum = np.zeros(binned_shape)
    has_weight = np.zeros(len(view_indices), bool)
    for sample_index, view_index in enumerate(view_indices.tolist()):
        frame = _read_frame(views, view_index, (row_count, column_count))
        if frame is None:
            continue
        has_weight[sample_index] = True
        column_profiles[sample_index] = frame.mean(0)
        row_profiles[sample_index] = frame.mean(1)
        cropped_frame = frame[: binned_shape[0] * bin_shape[0], : binned_shape[1] * bin_shape[1]]
        row_means = cropped_frame.reshape(binned_shape[0], bin_shape[0], -1).mean(1)
        binned_frame = row_means.reshape(*binned_shape, bin_shape[1]).mean(2)
        harmonics += np.multiply.outer(factors[:, sample_index], binned_frame)
        frame_sum += binned_frame
    mean_frame = frame_sum / max(1, has_weight.sum())  # it replaces the views without weight
    harmonics += np.multiply.outer(factors[:, ~has_weight].sum(1), mean_frame)

    view_indices = view_indices[has_weight]
    source_detector_distance = getattr(geometry, "source_origin", math.inf) * geometry.magnification
    focal_length = source_detector_distance / geometry.pitch[-1]
    sinogram = Sinogram(
        column_profiles[has_weight], views.angles[view_indices], views.times[view_indices], focal_length
    )
    aspect_ratio = float(geometry.pitch[0] / geometry.pitch[-1])
    return ViewSample(
        view_indices, sinogram, row_profiles[has_weight], harmonics, is_full_rotation, bin_shape, aspect_ratio
    )


def _read_frame(views: Views, view_index: int, shape: tuple[int, int]) -> NDArray[Any] | None:
    """Return one view, or None if it has no weight."""
    frame = np.reshape(views.projections[view_index], shape)
    frame = frame.astype(np.result_type(frame.dtype, np.float32), copy=False)
    if views.weights is None:
        return frame
    is_valid = np.reshape(views.weights[view_index], shape) > 0
    if is_valid.all():
        return frame
    is_valid_row = is_valid.any(1)
    if not is_valid_row.any():
        return None
    frame = inpaint_rows(frame.copy(), is_valid)
    if not is_valid_row.all():
        inpaint_rows(frame.T, np.broadcast_to(is_valid_row, frame.T.shape))
    return frame


def _select_view_indices(angles: Floats, sample_view_count: int) -> Indices:
    """Return random views, their opposite views, and those at both ends, which are opposite in a half rotation."""
    if len(angles) <= sample_view_count:
        return np.arange(len(angles))
    shuffled_indices = np.random.default_rng(0).permutation(len(angles))
    random_indices = shuffled_indices[: sample_view_count // 2]
    wrapped_angles = angles[shuffled_indices] % (2 * np.pi)
    opposite_indices = [
        shuffled_indices[np.abs((wrapped_angles - angle) % (2 * np.pi) - np.pi).argmin()]
        for angle in angles[random_indices]
    ]
    order = np.argsort(angles, kind="stable")
    end_indices = np.r_[order[:_END_VIEW_COUNT], order[-_END_VIEW_COUNT:]]
    selected_indices = np.unique(np.concatenate([random_indices, opposite_indices, end_indices]))
    remaining_indices = shuffled_indices[~np.isin(shuffled_indices, selected_indices)]
    return np.union1d(selected_indices, remaining_indices[: max(0, sample_view_count - len(selected_indices))])
