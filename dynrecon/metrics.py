"""Quality metrics of a result: against a ground truth, or on held-out views."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.ndimage import uniform_filter

from dynrecon.problem.frame_selection import get_uniform_times, subsample_values
from dynrecon.problem.measurements import Measurements
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.scans.scan import Scan
from dynrecon.solvers.residual_sample import compare_views
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_finite_array

_MAX_SCORED_FRAME_COUNT = 21
_MAX_SSIM_WINDOW_SIZE = 7
_SSIM_K1 = 0.01  # stabilises the luminance term, as a fraction of the data range
_SSIM_K2 = 0.03  # stabilises the contrast and structure term, likewise


class FrameSource(Protocol):
    """An object that renders frames, such as a phantom. It may also have `velocity(times, volume)`."""

    def image(self, times: Any, volume: Any) -> Any: ...


class GroundTruth(NamedTuple):
    """The reference frames, and optionally velocities, at the `times` that are scored."""

    times: Floats
    frames: np.ndarray
    velocities: np.ndarray | None

    @classmethod
    def from_arguments(
        cls, truth: FrameSource | ArrayLike, true_velocity: ArrayLike | None, times: Floats, volume: Volume
    ) -> GroundTruth:
        """An array has one frame for each of the scan's distinct `times`, or frames uniformly spaced over them."""
        if hasattr(truth, "image"):
            times = get_uniform_times(times, _MAX_SCORED_FRAME_COUNT)
            if true_velocity is None and hasattr(truth, "velocity"):
                true_velocity = truth.velocity(times, volume)
            truth = truth.image(times, volume)
        frames = validate_finite_array("truth", truth)
        if frames.shape == volume.shape:
            frames = frames[None]
        if frames.shape[1:] != volume.shape or not len(frames):
            raise InputError(f"truth has shape {frames.shape}, but needs frames of volume.shape, {volume.shape}.")
        if frames.max() <= 0:
            raise InputError(f"truth has a maximum of {frames.max():g}, so there is no peak for PSNR and SSIM.")
        if len(frames) != len(times):
            times = np.linspace(times[0], times[-1], len(frames))
        frame_indices = subsample_values(np.arange(len(frames)), _MAX_SCORED_FRAME_COUNT)
        if true_velocity is None:
            return cls(times[frame_indices], frames[frame_indices], None)
        velocities = validate_finite_array("true_velocity", true_velocity)
        expected_shape = (len(frames), volume.ndim, *volume.shape)
        if velocities.shape != expected_shape:
            raise InputError(f"true_velocity has shape {velocities.shape}, but needs {expected_shape}.")
        return cls(times[frame_indices], frames[frame_indices], velocities[frame_indices])

    def score_result(self, result: Result) -> dict[str, float]:
        """Return PSNR, SSIM and the velocity error, where each is defined. The peak is the maximum of `frames`."""
        actual_frames = result.image(self.times).astype(np.float64)
        expected_frames = self.frames.astype(np.float64)
        peak = float(expected_frames.max())
        scores = {"PSNR": compute_psnr(actual_frames, expected_frames, peak)}
        max_odd_size = (min(result.volume.shape) - 1) | 1
        window_size = min(_MAX_SSIM_WINDOW_SIZE, max_odd_size)
        if window_size == 1:
            return scores
        frame_pairs = zip(actual_frames, expected_frames, strict=True)
        scores["SSIM"] = float(np.mean([compute_ssim(*pair, peak, window_size) for pair in frame_pairs]))
        if self.velocities is not None and len(self.times) > 1:
            velocity_error = compute_velocity_error(result.velocity(self.times), self.velocities, expected_frames)
            if velocity_error is not None:
                scores["velocity error"] = velocity_error
        return scores


def compute_psnr(actual: np.ndarray, expected: np.ndarray, peak: float) -> float:
    """Return the peak signal-to-noise ratio in dB, which is infinite for equal arrays."""
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(peak**2 / np.mean((actual - expected) ** 2)))


def compute_ssim(actual: Floats, expected: Floats, data_range: float, window_size: int) -> float:
    """Return the mean structural similarity of two images, over all uniform windows that lie inside them.

    `window_size` is odd, at least 3, and at most the shortest axis. Variances are sample variances.
    """
    sample_count = window_size**actual.ndim
    bessel_correction = sample_count / (sample_count - 1)
    actual_mean = uniform_filter(actual, window_size)
    expected_mean = uniform_filter(expected, window_size)
    actual_variance = bessel_correction * (uniform_filter(actual**2, window_size) - actual_mean**2)
    expected_variance = bessel_correction * (uniform_filter(expected**2, window_size) - expected_mean**2)
    covariance = bessel_correction * (uniform_filter(actual * expected, window_size) - actual_mean * expected_mean)

    c1 = (_SSIM_K1 * data_range) ** 2
    c2 = (_SSIM_K2 * data_range) ** 2
    numerator = (2 * actual_mean * expected_mean + c1) * (2 * covariance + c2)
    denominator = (actual_mean**2 + expected_mean**2 + c1) * (actual_variance + expected_variance + c2)
    margin = window_size // 2
    interior = (slice(margin, -margin),) * actual.ndim
    return float((numerator / denominator)[interior].mean())


def compute_velocity_error(actual: np.ndarray, expected: np.ndarray, frames: np.ndarray) -> float | None:
    """Return the relative error of the velocity along the gradient of `frames`, where `expected` is nonzero.

    A scan constrains only that component. Return None if it is 0 everywhere in `expected`.
    """
    is_moving = expected.any(1, keepdims=True)
    gradient = np.stack(np.gradient(frames, axis=tuple(range(1, frames.ndim))), axis=1) * is_moving
    expected_norm = np.linalg.norm((expected * gradient).sum(1))
    if not expected_norm:
        return None
    return float(np.linalg.norm(((actual - expected) * gradient).sum(1)) / expected_norm)


def score_held_out_views(result: Result, scan: Scan, view_indices: np.ndarray) -> dict[str, float]:
    """Return the weighted RMS error of the predicted views at `view_indices`, each with its exposure in `scan`."""
    exposure = scan.get_exposure()

    def predict_views(chunk_view_indices: np.ndarray) -> torch.Tensor:
        projections = result.project(
            scan.angles[chunk_view_indices],
            scan.times[chunk_view_indices],
            exposure=0 if exposure is None else exposure.durations[chunk_view_indices],
            sweep=0 if exposure is None else exposure.sweeps[chunk_view_indices],
        )
        return torch.from_numpy(projections)

    sample = compare_views(predict_views, Measurements(scan.projections, scan.weights), view_indices)
    return {"held-out RMS": sample.compute_rms()}
