"""The variance of a fitted displacement, in pixels², as a sum over its affine part and its spatial scales.

At each scale, a regularised fit acts like a Wiener filter on a signal of variance p in noise of variance n. The noise
follows from the information. The fit's local energy is e = p² / (p + n), which gives p, and its error is p - e.
Where the fit bends at its finest scales, as in a shear band, the true motion has finer detail still.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.polynomial.legendre import legvander
from scipy.ndimage import distance_transform_edt, grey_closing
from torch import Tensor

from dynrecon.measurements.error_map import UNOBSERVED_STRAIN
from dynrecon.measurements.lattice import apply_gaussian
from dynrecon.scans.geometry import Floats, make_grid_points

_TIME_DEGREE = 2
_MIN_INFORMATION = 1e-6
_MIN_WEIGHT = 1e-9  # of the mean
# Windows are the deviations of Gaussians, in pixels.
_FINEST_WINDOW = 2.0
_MIN_WINDOW_SPACINGS = 0.7  # a narrower window would hold one node
_FEATURE_WINDOW = 1.5
_MIN_FEATURE_INFORMATION = 10.0  # in that window
_FEATURE_RANGE = 2.0  # pixels from a feature, within which it determines the motion
_CLOSING_RADIUS = 4.0  # pixels: a pore up to this size moves with the material around it
# These are fitted to the true errors in simulated rocks.
_NOISE_RATIO = 0.45  # to the variance of independent windows
_UNRESOLVED_RATIOS = (3.0, 0.25)  # of the detail that the fit lacks to its energy at the finest scales
_MIN_VARIANCES = {2: 8e-6, 3: 3e-5}  # by ndim, per unit of the time factor: a 3D fit takes fewer steps


def compute_time_factor(scan_times: Floats, start_time: float, end_time: float) -> float:
    """Return the variance of a polynomial's change between two times, relative to that of the mean of all views."""
    degree = min(_TIME_DEGREE, len(scan_times) - 1)
    clock = np.linspace(-1, 1, len(scan_times))  # it advances with the views, and so skips pauses
    start_values, end_values = legvander(np.interp([start_time, end_time], scan_times, clock), degree)
    view_weights = (end_values - start_values) @ np.linalg.pinv(legvander(clock, degree))
    return len(scan_times) * float(view_weights @ view_weights)


def _close_pores(attenuation: Tensor, radius: int) -> Tensor:
    """Return the morphological closing. The padding keeps the air between the sample and the faces open."""
    closed = grey_closing(np.pad(attenuation.numpy(), radius), 2 * radius + 1)
    return torch.from_numpy(closed[tuple(slice(radius, radius + size) for size in attenuation.shape)])


def _invert_information(matrices: Tensor) -> Tensor:
    return torch.linalg.inv(matrices + _MIN_INFORMATION * torch.eye(matrices.shape[-1], dtype=matrices.dtype))


def _compute_affine_variance(information: Tensor, basis: Tensor) -> Tensor:
    """Return the Cramér-Rao bound at each node, for (d, d, nodes) `information` and an (d + 1, nodes) `basis`."""
    products = basis[:, None] * basis
    normal = torch.einsum("ijn,abn->iajb", information, products)
    covariance = _invert_information(normal.flatten(2).flatten(0, 1)).reshape(normal.shape)
    return torch.einsum("iaib,abn->n", covariance, products)


class ErrorModel:
    """What the image at one time says about the error of any displacement of its material.

    `information` is (d, d, *shape), on nodes that are `spacing` pixels apart. `attenuation` is above 1 in material.
    """

    def __init__(self, information: Tensor, attenuation: Tensor, spacing: float) -> None:
        self._shape = shape = tuple(attenuation.shape)
        traces = information.diagonal().sum(-1)
        window = _FEATURE_WINDOW / spacing
        window_sums = apply_gaussian(torch.ones_like(traces), shape, window)
        is_material = apply_gaussian(attenuation, shape, window) > window_sums
        window_size = (math.sqrt(2 * math.pi) * window) ** len(shape)
        feature_information = apply_gaussian(traces, shape, window) * window_size / window_sums
        is_feature = ((feature_information > _MIN_FEATURE_INFORMATION) & is_material).numpy()
        distances = distance_transform_edt(~is_feature) if is_feature.any() else np.full(shape, float(max(shape)))
        self.extrapolation_error = UNOBSERVED_STRAIN * torch.from_numpy(distances * spacing - _FEATURE_RANGE).relu()

        self.closed_attenuation = _close_pores(attenuation, round(_CLOSING_RADIUS / spacing))

        self._weights = (traces / traces.mean()).nan_to_num() + _MIN_WEIGHT
        coordinates = make_grid_points([np.linspace(-1, 1, size) * (size > 1) for size in shape])
        self._basis = torch.nn.functional.pad(torch.from_numpy(coordinates).flatten(0, -2), (0, 1), value=1.0).T
        self._affine_variance = _compute_affine_variance(information.flatten(2), self._basis).view(shape)
        finest_window = max(_FINEST_WINDOW / spacing, _MIN_WINDOW_SPACINGS)
        self._windows = finest_window * 2.0 ** np.arange(max(1, math.log2(max(shape) / 2 / finest_window)))
        self._noise_variances = [self._compute_window_variance(information, window) for window in self._windows]

    def _compute_window_variance(self, information: Tensor, window: float) -> Tensor:
        """Return the variance of a translation that is fitted with Gaussian weights."""
        sums = apply_gaussian(information, self._shape, window) * 2 ** (len(self._shape) / 2)
        return _invert_information(sums.movedim((0, 1), (-2, -1))).diagonal(dim1=-2, dim2=-1).sum(-1)

    def _compute_local_mean(self, values: Tensor, window: float) -> Tensor:
        """Weight by the information, so that the motion of air, which is arbitrary, does not count."""
        weight_sums = apply_gaussian(self._weights, self._shape, window)
        return apply_gaussian(values * self._weights, self._shape, window) / weight_sums

    def _iterate_band_energies(self, displacement: Tensor) -> Iterator[Tensor]:
        """Yield the local mean square at each scale, from the finest, of what is not affine in `displacement`."""
        weighted_basis = self._basis * self._weights.flatten()
        coefficients = displacement.flatten(1) @ weighted_basis.T @ torch.linalg.pinv(weighted_basis @ self._basis.T)
        finer = remainder = displacement - (coefficients @ self._basis).view(displacement.shape)
        for window in self._windows:
            coarser = self._compute_local_mean(remainder, window)
            yield self._compute_local_mean((finer - coarser).square().sum(0), window)
            finer = coarser

    def compute_variance(self, displacement: Tensor, time_factor: float) -> Tensor:
        """Return the variance of a (d, *shape) `displacement` in pixels, without the `extrapolation_error`."""
        noise_factor = _NOISE_RATIO * time_factor
        variance = noise_factor * self._affine_variance + time_factor * _MIN_VARIANCES[len(self._shape)]
        energies = self._iterate_band_energies(displacement.double())
        ratios = itertools.chain(_UNRESOLVED_RATIOS, itertools.repeat(0.0))
        for energy, noise, unresolved_ratio in zip(energies, self._noise_variances, ratios, strict=False):
            signal = (energy + (energy * (energy + 4 * noise_factor * noise)).sqrt()) / 2
            variance += signal - energy + unresolved_ratio * energy
        return variance.clamp_min(0)
