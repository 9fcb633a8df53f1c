"""Coarse reconstructions of a few slices, from powers of the line integrals.

Every load needs them, so they use NumPy alone: `dynrecon.projection` would import torch and compile its kernels.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.interpolate import make_interp_spline

from dynrecon.scans.geometry import Floats
from dynrecon.scans.scan import Scan
from dynrecon.utils.lazy_array import Indices

_SIZE_RANGE = (16, 64)  # pixels across the sample
_ANGLE_COUNT = 96
_VIEW_COUNT_RANGE = (48, 192)
_TARGET_RAY_COUNT = 1 << 25
_MAX_SLICE_COUNT = 3
_GAP_TOLERANCES = {np.pi: np.pi / 40, 2 * np.pi: np.pi / 12}  # by the period of the angles
_MAX_ANGULAR_GAP = np.pi / 6
_MATERIAL_FRACTION = 0.1  # of the largest line integral
_MAX_TRUNCATED_FRACTION = 0.25  # of the views
_OVERSAMPLING = 4  # of a filtered view, so that its nearest sample needs no interpolation
_MARGIN_FACTOR = 1.15


class CoarseSlices(NamedTuple):
    images: Floats  # (size, size, slices, powers), from the powers 1, 2, ... of the scaled line integrals
    max_line_integral: float  # the scale of the line integrals


def reconstruct_powers(scan: Scan, degree: int) -> CoarseSlices | None:
    """Return the filtered backprojections of the first rotation, or None if it does not determine the sample."""
    view_indices, powers, max_line_integral = _read_powers(scan, _select_views(scan), degree)
    if max_line_integral <= 0 or _find_max_gap(scan.angles[view_indices], np.pi) > _MAX_ANGULAR_GAP:
        return None
    powers /= max_line_integral ** np.arange(1, degree + 1)
    ray_angles, ray_offsets = _compute_rays(scan, view_indices)
    distances = np.abs(ray_offsets)
    has_material = powers[..., 0].max(2) > _MATERIAL_FRACTION
    is_truncated = np.take_along_axis(has_material, distances.argmax(1)[:, None], axis=1)
    if not has_material.any() or is_truncated.mean() > _MAX_TRUNCATED_FRACTION:
        return None
    radius = min(_MARGIN_FACTOR * distances[has_material].max(), distances.max(1).min())
    size = min(int(2 * radius / np.abs(np.diff(ray_offsets)).max(initial=1e-30)), _SIZE_RANGE[1])
    if size < _SIZE_RANGE[0]:
        return None
    sinogram = _rebin_to_parallel(powers, ray_angles, ray_offsets, np.linspace(-radius, radius, size + 1))
    return CoarseSlices(_backproject_filtered(sinogram), max_line_integral)


def _find_max_gap(angles: Floats, period: float) -> float:
    sorted_angles = np.sort(angles % period)
    return float(np.diff(sorted_angles, append=sorted_angles[0] + period).max())


def _select_views(scan: Scan) -> Indices:
    """Return a subset of the earliest views that cover the scan's angles, during which the sample moves least."""
    order = np.argsort(scan.times, kind="stable")
    max_gaps = {period: _find_max_gap(scan.angles, period) + tolerance for period, tolerance in _GAP_TOLERANCES.items()}
    view_count = _VIEW_COUNT_RANGE[0]
    while any(_find_max_gap(scan.angles[order[:view_count]], period) > gap for period, gap in max_gaps.items()):
        view_count += view_count // 16
    candidates = order[:view_count]
    candidates = candidates[np.argsort(scan.angles[candidates] % (2 * np.pi), kind="stable")]
    max_count = np.clip(_TARGET_RAY_COUNT // np.prod(scan.geometry.detector_shape), *_VIEW_COUNT_RANGE)
    return np.unique(candidates[np.linspace(0, len(candidates) - 1, max_count).round().astype(int)])


def _read_powers(scan: Scan, view_indices: Indices, degree: int) -> tuple[Indices, Floats, float]:
    """Return the views with weight, their (views, columns, slices, powers), and the largest line integral."""
    row_count, column_count = (1, *scan.geometry.detector_shape)[-2:]
    slice_count = min(row_count, _MAX_SLICE_COUNT)
    thickness = np.clip(column_count // _SIZE_RANGE[1], 1, max(1, row_count // (2 * slice_count)))
    centres = row_count * (0.25 + (np.arange(slice_count) + 0.5) / slice_count / 2)
    rows = (centres - thickness / 2).round().astype(int)[:, None] + np.arange(thickness)
    valid_indices = []
    powers = []
    maxima = [0.0]
    for view_index in view_indices.tolist():
        frame = np.reshape(scan.projections[view_index], (row_count, column_count))
        if scan.weights is None or np.any(scan.weights[view_index]):
            values = frame[rows].astype(np.float64)
            valid_indices.append(view_index)
            powers.append(np.cumprod(np.broadcast_to(values, (degree, *values.shape)), axis=0).mean(2).T)
            maxima.append(float(frame.max()))
    return np.array(valid_indices, int), np.array(powers), float(np.quantile(maxima, 0.9))


def _compute_rays(scan: Scan, view_indices: Indices) -> tuple[Floats, Floats]:
    """Return each column's ray in the plane of rotation, as a direction angle and a signed distance from the axis."""
    vectors = scan.geometry.get_view_vectors(scan.angles[view_indices])
    sources, centres, steps = (
        (points[:, -2] + 1j * points[:, -1])[:, None]
        for points in (vectors.source, vectors.centre, vectors.steps[:, -1])
    )
    column_count = scan.geometry.detector_shape[-1]
    cells = centres + (np.arange(column_count) - (column_count - 1) / 2) * steps
    directions = np.broadcast_to(sources, cells.shape) if vectors.parallel else cells - sources
    angles = np.unwrap(np.angle(directions))
    return angles, (cells * np.exp(-1j * angles)).imag


def _rebin_to_parallel(values: Floats, ray_angles: Floats, ray_offsets: Floats, bin_edges: Floats) -> Floats:
    """Return (bins, angles, ...) means between the symmetric `bin_edges`, at uniform angles in a half turn."""
    columns = np.arange(values.shape[1])
    bin_count = len(bin_edges) - 1
    binned_values = np.empty((len(values), bin_count, *values.shape[2:]))
    binned_angles = np.empty((len(values), bin_count))
    for index, offsets in enumerate(ray_offsets):
        order = np.argsort(offsets)
        edge_columns = np.interp(bin_edges, offsets[order], columns[order], left=np.nan, right=np.nan)
        cumulative_values = np.cumsum(values[index], axis=0)
        integrals = make_interp_spline(columns + 0.5, cumulative_values, k=1, check_finite=False)(edge_columns)
        binned_values[index] = np.diff(integrals, axis=0) / np.diff(edge_columns)[:, None, None]
        binned_angles[index] = np.interp((edge_columns[1:] + edge_columns[:-1]) / 2, columns, ray_angles[index])

    # A ray is also the ray of the opposite direction and offset.
    all_angles = np.concatenate([binned_angles, binned_angles[:, ::-1] + np.pi]) % (2 * np.pi)
    all_values = np.concatenate([binned_values, binned_values[:, ::-1]])
    target_angles = np.arange(_ANGLE_COUNT) * np.pi / _ANGLE_COUNT
    sinogram = np.zeros((bin_count, _ANGLE_COUNT, *values.shape[2:]))
    for bin_index in np.flatnonzero(np.isfinite(all_angles).any(0)):
        is_measured = np.isfinite(all_angles[:, bin_index])
        angles = all_angles[is_measured, bin_index]
        samples = all_values[is_measured, bin_index]
        sinogram[bin_index] = np.apply_along_axis(
            functools.partial(np.interp, target_angles, angles, period=2 * np.pi), 0, samples
        )
    return sinogram


def _backproject_filtered(sinogram: Floats) -> Floats:
    """Return the image of a (bins, angles, ...) parallel-beam `sinogram`, with a Hann window and pixels of size 1."""
    size = len(sinogram)
    padded_size = 4 * size
    distances = np.abs(fft.fftfreq(padded_size, 1 / padded_size)).round()
    ramp_kernel = np.where(distances % 2, -1 / (np.pi * distances.clip(1)) ** 2, 0.25 * (distances == 0))
    gains = fft.rfft(ramp_kernel).real * np.cos(np.pi * fft.rfftfreq(padded_size)) ** 2
    positions = np.arange(size) - (size - 1) / 2
    points = positions[:, None] + 1j * positions
    images = np.zeros((size, size, *sinogram.shape[2:]))
    for angle_index in range(_ANGLE_COUNT):
        spectrum = fft.rfft(sinogram[:, angle_index], padded_size, axis=0) * gains[:, None, None]
        filtered = fft.irfft(spectrum, _OVERSAMPLING * padded_size, axis=0)
        offsets = (points * np.exp(-1j * np.pi * angle_index / _ANGLE_COUNT)).imag
        images += filtered[np.rint(_OVERSAMPLING * (offsets + (size - 1) / 2)).astype(int)]
    images[np.abs(points) > size / 2] = 0
    return images * _OVERSAMPLING * np.pi / _ANGLE_COUNT
