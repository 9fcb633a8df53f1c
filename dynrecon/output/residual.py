"""The residual sinogram: measured minus predicted projections."""

import math

import numpy as np
from matplotlib.figure import Figure

from dynrecon.output.frames import MIN_DISPLAY_RANGE, get_central_slice_volume
from dynrecon.problem.frame_selection import subsample_values
from dynrecon.projection.prediction import get_projection_volume
from dynrecon.result import Result
from dynrecon.scans.exposure import Exposure
from dynrecon.scans.geometry import VectorBeam, Volume
from dynrecon.scans.scan import Scan
from dynrecon.utils.chunks import split_into_chunks
from dynrecon.utils.errors import InputError

_MAX_VIEW_COUNT = 400
_TARGET_PIXEL_COUNT = 1 << 23  # in all rendered frames together
_MIN_FRAME_COUNT = 16
_RAY_CHUNK_SIZE = 1 << 24
_MAX_SLICE_SIZE = 1024
_MAX_VOLUME_SIZE = 96
_COLOUR_LIMIT_QUANTILE = 0.995
_MIN_COLOUR_LIMIT = 3  # in standard deviations of the noise


def compute_residual_sinogram(result: Result, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """Return the central detector row of a subset of views, sorted by time, and that row minus its prediction.

    Rays of weight 0 are NaN. The view count is bounded, so that the cost is small relative to the reconstruction.
    """
    geometry = result.geometry
    if scan.geometry.detector_shape != geometry.detector_shape:
        raise InputError(f"The scan has {scan.geometry.cells} cells, but the result was made from {geometry.cells}.")
    response = result.resolve_detector_response(scan.detector_response)
    volume = _get_render_volume(result, has_response=response is not None)
    if geometry.ndim == 3 and response is None:
        geometry = geometry.changed(cells=(1, geometry.detector_shape[-1]))

    render_times = scan.times.clip(result.times[0], result.times[-1])  # a static result is rendered only once
    view_indices = _select_views(scan, render_times, volume)
    measured = _read_central_rows(scan.projections, view_indices).mean(1)
    if scan.weights is not None:
        has_zero_weight = (_read_central_rows(scan.weights, view_indices) == 0).any(1)
        measured[has_zero_weight] = np.nan
    exposure = scan.get_exposure()
    predicted_rows = []
    for indices in split_into_chunks(view_indices, geometry.detector_shape, _RAY_CHUNK_SIZE):
        chunk_exposure = None if exposure is None else Exposure(exposure.durations[indices], exposure.sweeps[indices])
        views = result.predict_views(
            volume, geometry, scan.angles[indices], scan.times[indices], chunk_exposure, response
        )
        predicted_rows.append(_read_central_rows(views, np.arange(len(views))).mean(1))
    return measured, measured - np.concatenate(predicted_rows)


def _get_render_volume(result: Result, has_response: bool) -> Volume:
    """Return a volume that contains the rays on which the central detector row depends."""
    volume = get_projection_volume(result.model, result.domain)
    # A detector response may mix rows, and the rays of a `VectorBeam` may leave the central slice.
    if volume.ndim == 3 and (has_response or isinstance(result.geometry, VectorBeam)):
        return volume.limit_size(_MAX_VOLUME_SIZE)
    oversampled_size = getattr(result.model, "oversampling_factor", 1) * max(result.domain.shape)
    return get_central_slice_volume(result.domain.resampled(oversampled_size), _MAX_SLICE_SIZE)


def _select_views(scan: Scan, render_times: np.ndarray, volume: Volume) -> np.ndarray:
    """Return at most `_MAX_VIEW_COUNT` view indices, sorted by time, at a bounded number of `render_times`."""
    exposure = scan.get_exposure()
    samples_per_view = 1 if exposure is None else exposure.get_sample_count(max(volume.shape))
    max_frame_count = max(_MIN_FRAME_COUNT, _TARGET_PIXEL_COUNT // (samples_per_view * math.prod(volume.shape)))
    selected_times = subsample_values(np.unique(render_times), max_frame_count)
    sorted_indices = np.argsort(scan.times, kind="stable")
    is_selected = np.isin(render_times[sorted_indices], selected_times)
    return subsample_values(sorted_indices[is_selected], _MAX_VIEW_COUNT)


def _read_central_rows(views: np.ndarray, view_indices: np.ndarray) -> np.ndarray:
    """Return a (views, rows, columns) array of the central row, or of the central two if the row count is even."""
    row_count, column_count = (1, *views.shape[1:])[-2:]
    central_rows = slice((row_count - 1) // 2, row_count // 2 + 1)
    # The rows are copied, so that each full view is freed before the next is read.
    rows = [np.reshape(views[index], (row_count, column_count))[central_rows].copy() for index in view_indices.tolist()]
    return np.array(rows, np.float64)


def plot_residual(measured: np.ndarray, residual: np.ndarray, noise: float) -> Figure:
    """Plot the two sinograms. `noise` is the standard deviation of the measurements."""
    is_finite = np.isfinite(residual)
    finite_residuals = residual[is_finite] if is_finite.any() else np.zeros(1)
    residual_quantile = float(np.quantile(np.abs(finite_residuals), _COLOUR_LIMIT_QUANTILE))
    colour_limit = max(residual_quantile, _MIN_COLOUR_LIMIT * noise, MIN_DISPLAY_RANGE)
    rms_residual = np.sqrt(np.mean(finite_residuals**2))

    figure = Figure(figsize=(11, 4), layout="constrained")
    measured_axes, residual_axes = figure.subplots(1, 2, sharey=True)
    figure.colorbar(measured_axes.imshow(measured, cmap="gray", aspect="auto"))
    figure.colorbar(residual_axes.imshow(residual, cmap="RdBu_r", vmin=-colour_limit, vmax=colour_limit, aspect="auto"))
    measured_axes.set(title="measured", xlabel="column", ylabel=f"{len(measured)} views, sorted by time")
    residual_axes.set(title=f"measured minus predicted: RMS {rms_residual:.3g}, noise {noise:.3g}", xlabel="column")
    return figure
