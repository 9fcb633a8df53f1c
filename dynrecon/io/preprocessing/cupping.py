"""Estimation of beam hardening: the polynomial of the line integrals that flattens the sample's uniform material."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.optimize import nnls

from dynrecon.io.preprocessing.coarse_slices import reconstruct_powers
from dynrecon.scans.geometry import Floats
from dynrecon.scans.scan import Scan

# Cubics of the scaled line integral, one in each column, whose positive sums are increasing and convex on [0, 1].
# The slopes of the last two rise from 1 to 5, one mostly at small and the other at large line integrals.
_BASIS_POLYNOMIALS = np.array([[1, 1, 1], [0, 4, 0], [0, -4 / 3, 4 / 3]])
_MATERIAL_FRACTION = 0.25  # of the peak
_PEAK_QUANTILE = 0.9
_MAX_RELATIVE_GRADIENT = 0.08  # per pixel; a larger one is an edge
_SMOOTHING_WIDTH = 3.0  # in pixels. Noise in the basis images would bias the fit towards no correction.
_MIN_PIXEL_COUNT = 40
_REWEIGHTING_COUNT = 20
_MIN_RESIDUAL = 1e-5
_CUPPING_QUANTILES = (0.01, 0.99)


class Cupping(NamedTuple):
    coefficients: Floats  # of the correction, from the linear one, which is 1
    depth: float  # the fraction by which the uncorrected image is too low where it is lowest
    explained_fraction: float  # of the median gradient in the uniform material


def estimate_cupping(scan: Scan) -> Cupping | None:
    """Return the correction, or None if the scan is truncated, lacks angles or shows no uniform material."""
    slices = reconstruct_powers(scan, len(_BASIS_POLYNOMIALS))
    if slices is None:
        return None
    is_uniform = _find_uniform_material(slices.images[..., 0])
    if np.count_nonzero(is_uniform) < _MIN_PIXEL_COUNT:
        return None
    basis_images = slices.images @ _BASIS_POLYNOMIALS
    pixels = _smooth_within_mask(basis_images, is_uniform)
    gradients = np.stack([_smooth_within_mask(part, is_uniform) for part in np.gradient(basis_images, axis=(0, 1))])
    means = pixels.mean(0)
    amplitudes = _minimise_gradients(gradients, means)

    low_ratio, high_ratio = np.quantile(pixels[:, 0] / (pixels @ amplitudes), _CUPPING_QUANTILES)
    scaled_coefficients = _BASIS_POLYNOMIALS @ amplitudes / amplitudes.sum()
    coefficients = scaled_coefficients / slices.max_line_integral ** np.arange(len(amplitudes))
    initial_gradient = max(_MIN_RESIDUAL, np.median(np.hypot(*gradients[..., 0])) / means[0])
    explained_fraction = 1 - np.median(np.hypot(*gradients @ amplitudes)) / initial_gradient
    return Cupping(coefficients, float(1 - low_ratio / high_ratio), float(explained_fraction))


def _find_uniform_material(images: Floats) -> NDArray[np.bool_]:
    """Return the pixels of (size, size, slices) `images` that are in material and away from edges."""
    peak = abs(np.quantile(images[images >= images.mean()], _PEAK_QUANTILE))
    gradients = np.hypot(*np.gradient(images, axis=(0, 1)))
    is_uniform = (images > _MATERIAL_FRACTION * peak) & (gradients < _MAX_RELATIVE_GRADIENT * images)
    return ndimage.binary_erosion(is_uniform, ndimage.generate_binary_structure(2, 1)[..., None])


def _smooth_within_mask(images: Floats, mask: NDArray[np.bool_]) -> Floats:
    """Return the local means of (size, size, slices, basis) `images` over `mask`, at the pixels of `mask`."""
    sums = ndimage.gaussian_filter(images * mask[..., None], _SMOOTHING_WIDTH, axes=(0, 1), truncate=2)
    counts = ndimage.gaussian_filter(mask.astype(float), _SMOOTHING_WIDTH, axes=(0, 1), truncate=2)
    return sums[mask] / counts[mask, None]


def _minimise_gradients(gradients: Floats, means: Floats) -> Floats:
    """Return the non-negative amplitudes that minimise the (2, pixels, basis) `gradients`, at a mean image of 1.

    The fit is reweighted to ignore the pixels that stay sloped, as at weak inclusions and in motion artefacts.
    """
    weights = np.ones(gradients.shape[1])
    for _ in range(_REWEIGHTING_COUNT):
        rows = (gradients * np.sqrt(weights / weights.sum())[:, None]).reshape(-1, len(means))
        amplitudes = nnls(np.vstack([rows, means]), np.append(np.zeros(len(rows)), 1))[0]
        amplitudes /= amplitudes @ means  # the mean's row only sets the scale
        residuals = np.hypot(*gradients @ amplitudes)
        weights = 1 / (1 + (residuals / max(_MIN_RESIDUAL, np.median(residuals))) ** 2) ** 2
    return amplitudes
