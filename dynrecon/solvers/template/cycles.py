"""A first estimate of a repeated motion's signal, from the residual of a fit that lacks that motion.

The gradient of one view's data term with respect to a coarse motion is about H f s: the motion's field f times its
signal s, times a positive semi-definite matrix that depends on the angle. So its component along f has the signal's
sign at every angle, in any geometry.
"""

import math

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from dynrecon.models.spline_motion import evaluate_signal
from dynrecon.models.template_model import CoordinateMap, TemplateModel, allocate_voxels
from dynrecon.projection.warp import Warp, apply_matrices
from dynrecon.projection.warp_renderer import WarpRenderer
from dynrecon.scans.calibration.sinogram import compute_total_rotation
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.template.data_gradient import DataGradient
from dynrecon.solvers.template.layout import make_layout
from dynrecon.solvers.template.level_setup import LevelSetup

_MIN_CYCLE_COUNT = 3.0
_MIN_TIMES_PER_CYCLE = 5
_INTERVALS_PER_CYCLE = 10
_RELATIVE_BANDWIDTH = 0.1  # of a spectral peak, since the period may be uneven
_MIN_PEAK_RATIO = 3.0  # to the power at half and at twice its frequency
_POLYNOMIAL_COUNT = 3  # along each axis, of the coarse motions
_HARMONIC_COUNT = 6
_MIN_TURN_COUNT = 1.5
_VIEW_CHUNK_SIZE = 64
_OVERSAMPLING = 4  # of a spectrum


def find_signal(setup: LevelSetup, model: TemplateModel, indices: np.ndarray) -> Floats:
    """Return `estimate_signal` for the residuals of `model` in every rank's views at `indices` of `setup.source`."""
    problem = setup.problem
    parts = problem.ranks.all_gather((problem.views[indices], _compute_view_gradients(setup, model, indices)))
    views, gradients = map(np.concatenate, zip(*parts, strict=True))
    return problem.ranks.run_on_first(lambda: estimate_signal(problem.times[views], problem.angles[views], gradients))


def _compute_view_gradients(setup: LevelSetup, model: TemplateModel, indices: np.ndarray) -> Floats:
    """Return the (views, motions) gradients of each view's data term, for some polynomial motions."""
    problem = setup.problem
    plan = setup.plan
    motion = model.motion
    data_gradient = DataGradient(problem, plan, make_layout(plan, 1), setup.source, _VIEW_CHUNK_SIZE, 1)
    warp = Warp(motion.get_axes(plan.volume.centres()))
    map_coordinates = CoordinateMap(motion, model.volume, model.conserves_mass)
    unused_gradient = allocate_voxels(model.volume, problem.device)
    vandermondes = (np.vander(np.linspace(-1, 1, count + 3), _POLYNOMIAL_COUNT, True) for count in motion.cell_counts)
    polynomials = [torch.from_numpy(np.linalg.qr(matrix).Q).to(motion.coefficients) for matrix in vandermondes]
    gradients = []
    for chunk in np.array_split(indices, math.ceil(len(indices) / _VIEW_CHUNK_SIZE)):
        offsets = torch.tensordot(motion.get_time_basis(problem.times[problem.views[chunk]]), motion.coefficients, 1)
        renderer = WarpRenderer(warp, map_coordinates(offsets), model.voxels, unused_gradient)
        views = torch.from_numpy(chunk[:, None]).to(problem.device)
        gradient, _ = data_gradient.accumulate(renderer, views, torch.ones_like(views, dtype=torch.float32))
        gradients.append(apply_matrices(gradient[:, : plan.volume.ndim], polynomials).flatten(1))
    return torch.cat(gradients).double().cpu().numpy()


def _smooth_samples(sums: Floats, counts: Floats, width: float) -> Floats:
    """Return the Gaussian-weighted local mean of samples, from their (bins, channels) sums and their counts."""
    smooth_sums, smooth_counts = (gaussian_filter1d(array, width, axis=0, mode="constant") for array in (sums, counts))
    return smooth_sums / (smooth_counts + 1e-9)


def _compute_spectrum(values: Floats) -> tuple[Floats, Floats]:
    """Return the frequencies, in cycles per scan, and the power of (bins, channels) `values`."""
    power = np.square(np.abs(np.fft.rfft(values, _OVERSAMPLING * len(values), axis=0))).sum(1)
    return np.arange(len(power)) / _OVERSAMPLING, power


def _find_cycle_count(values: Floats, max_count: float) -> float | None:
    """Return the frequency of the strongest band, if it stands out from the spectrum on both sides."""
    frequencies, power = _compute_spectrum(values)
    cumulative_power = np.cumsum(power)

    def average_bands(centres: Floats) -> Floats:
        radii = np.maximum(_RELATIVE_BANDWIDTH * centres, 0.5)
        lower, upper = (np.interp(centres + sign * radii, frequencies, cumulative_power) for sign in (-1, 1))
        return (upper - lower) / radii

    candidates = frequencies[(frequencies >= _MIN_CYCLE_COUNT) & (frequencies <= max_count)]
    if not len(candidates):
        return None
    peak = candidates[[np.argmax(average_bands(candidates) * candidates)]]
    background = np.maximum(average_bands(0.6 * peak), average_bands(1.5 * peak))
    return float(peak[0]) if average_bands(peak)[0] > _MIN_PEAK_RATIO * background[0] else None


def _remove_harmonics(angles: Floats, gradients: Floats) -> Floats:
    """Remove what depends on the angle alone, as far as the scan's repeated turns tell it from a motion."""
    turn_count = compute_total_rotation(angles) / (2 * np.pi)
    phases = angles[:, None] * np.arange(1 + (_HARMONIC_COUNT if turn_count > _MIN_TURN_COUNT else 0))
    harmonics = np.hstack([np.cos(phases), np.sin(phases)])
    return gradients - harmonics @ np.linalg.lstsq(harmonics, gradients)[0]


def estimate_signal(times: Floats, angles: Floats, gradients: Floats) -> Floats:
    """Return the spline coefficients of a signal of unit variance, or none if `gradients` have no period."""
    time_count = len(np.unique(times))
    bin_count = 2 * time_count
    bins = np.minimum(times * bin_count, bin_count - 1).astype(int)
    counts = np.bincount(bins, minlength=bin_count)[:, None].astype(float)
    sums = np.zeros((bin_count, gradients.shape[1]))
    order = np.argsort(times, kind="stable")
    np.add.at(sums, bins[order], _remove_harmonics(angles[order], gradients[order]))
    cycle_count = _find_cycle_count(sums, time_count / _MIN_TIMES_PER_CYCLE)
    if cycle_count is None:
        return np.zeros(0)
    period = bin_count / cycle_count
    band = _smooth_samples(sums, counts, period / 14) - _smooth_samples(sums, counts, period / 2)
    signal = band @ np.linalg.svd(band, full_matrices=False).Vh[:1].T
    signal /= np.sqrt(_smooth_samples(signal**2, np.ones_like(signal), period)) + 1e-30
    interval_count = min(round(_INTERVALS_PER_CYCLE * cycle_count), time_count)
    node_bins = (np.arange(interval_count + 3) - 1) * bin_count / interval_count - 0.5
    return np.interp(node_bins, np.arange(bin_count), signal[:, 0])


def count_cycles(signal: Tensor) -> float:
    """Return the mean frequency of the strongest band of a signal's spline, in cycles per scan."""
    values = evaluate_signal(signal.cpu().double(), torch.linspace(0, 1, 2 * len(signal), dtype=torch.float64)).numpy()
    frequencies, power = _compute_spectrum(((values - values.mean()) * np.hanning(len(values)) ** 0.25)[:, None])
    is_in_band = np.abs(frequencies / max(frequencies[power.argmax()], 1) - 1) < 2 * _RELATIVE_BANDWIDTH
    return float(np.average(frequencies[is_in_band], weights=power[is_in_band] + 1e-30)) if is_in_band.any() else 0.0
