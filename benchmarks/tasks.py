"""TRIDENT's tasks. Each simulates measurements, calls `fit_field` (`dr.fit_field` with options bound), and scores."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from skimage import metrics, transform

import dynrecon as dr
from benchmarks.cases import compute_psnr
from benchmarks.signals import Signals, compute_ornament_distance

type FitFunction = Callable[..., dr.FittedField]

_PHOTON_COUNT = 30  # at white
_READ_NOISE = 2
_AUDIO_PLOT_STRIDE = 20


class TaskResult(NamedTuple):
    score: float  # higher is better
    expected: np.ndarray
    actual: np.ndarray


def get_pixel_indices(shape: tuple[int, ...]) -> np.ndarray:
    """Return the (rows, columns, 2) indices of the first two axes of `shape`."""
    return np.moveaxis(np.indices(shape[:2]), 0, -1)


def score_image(expected: np.ndarray, actual: np.ndarray) -> TaskResult:
    psnr = metrics.peak_signal_noise_ratio(expected, actual.clip(0, 1).astype(float), data_range=1)
    return TaskResult(psnr, expected, actual)


def run_sparse_ct(fit_field: FitFunction, signals: Signals, view_count: int) -> TaskResult:
    """Score by SSIM, from noiseless views. The ramp filter's square root weights all spatial frequencies equally."""
    size = 256 // signals.reduction_factor
    expected = transform.resize(signals.load_image("chest")[..., 0], (size, size))
    cell_count = round(1.42 * size)
    angles = np.arange(view_count) * np.pi / view_count
    projector = dr.Projector(dr.ParallelBeam(cell_count, 1.0), angles, dr.Volume(expected.shape, 1.0))
    filter_response = (torch.fft.rfftfreq(cell_count) + 0.5 / cell_count).sqrt()

    def apply_operator(values: torch.Tensor) -> torch.Tensor:
        spectrum = torch.fft.rfft(projector(values[0, ..., 0]))
        return torch.fft.irfft(spectrum * filter_response.to(values.device), cell_count)[None]

    points = get_pixel_indices(expected.shape)
    measurements = apply_operator(torch.tensor(expected).float()[None, ..., None])
    field = fit_field(points[None], measurements, apply_operator)
    actual = field(points)[..., 0].clip(0, 1).astype(float)
    return TaskResult(metrics.structural_similarity(expected, actual, data_range=1), expected, actual)


def run_denoising(fit_field: FitFunction, signals: Signals, image_name: str) -> TaskResult:
    """Score by PSNR, with photon and read noise. The parrot is downscaled by 2, as in WIRE's experiment."""
    expected = signals.load_image(image_name, 2 if image_name == "parrot" else 1)
    rng = np.random.default_rng(0)
    counts = rng.poisson(_PHOTON_COUNT * expected) + rng.normal(0, _READ_NOISE, expected.shape)
    points = get_pixel_indices(expected.shape)
    field = fit_field(points, counts / _PHOTON_COUNT)
    return score_image(expected, field(points))


def run_super_resolution(fit_field: FitFunction, signals: Signals, image_name: str) -> TaskResult:
    """Score by PSNR, from the means of blocks of 4 x 4 pixels. Each mean is modelled by 2 x 2 Gaussian quadrature."""
    expected = signals.load_image(image_name)
    block_means = transform.downscale_local_mean(expected, (4, 4, 1))
    nodes = 1.5 + 1.25**0.5 * np.array([-1, 1])
    block_corners = 4 * get_pixel_indices(block_means.shape).reshape(-1, 1, 2)
    points = block_corners + np.array([(row, column) for row in nodes for column in nodes])
    field = fit_field(points, block_means.reshape(-1, 3), lambda values: values.mean(1), channels=3)
    return score_image(expected, field(get_pixel_indices(expected.shape)))


def run_audio_fitting(fit_field: FitFunction, signals: Signals) -> TaskResult:
    """Score by PSNR, which at a peak of 1 is -10 log10 of the paper's loss."""
    expected = signals.load_audio()
    times = np.arange(len(expected))[:, None]
    field = fit_field(times, expected)
    actual = field(times)[:, 0]
    return TaskResult(compute_psnr(actual, expected), expected[::_AUDIO_PLOT_STRIDE], actual[::_AUDIO_PLOT_STRIDE])


def run_occupancy_fitting(fit_field: FitFunction, signals: Signals) -> TaskResult:
    """Score by IoU in percent, on random voxels of 512³. The training voxels are separate, most near the surface."""
    training_points, training_labels = signals.sample_voxels(near_surface=True)
    test_points, expected = signals.sample_voxels(near_surface=False)
    field = fit_field(training_points, training_labels)
    actual = field(test_points)[:, 0] > 0.5
    iou = 100 * (expected & actual).sum() / (expected | actual).sum()
    slice_points = np.insert(get_pixel_indices((200, 200)) / 100 - 1, 1, 0.25, axis=-1)
    return TaskResult(iou, 1.0 * (compute_ornament_distance(slice_points) < 0), field(slice_points)[..., 0])
