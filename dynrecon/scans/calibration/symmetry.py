"""Estimation of the rotation axis's orientation and of a cone's central row, from the symmetry about the axis.

The mean of the views of a full rotation is symmetric about the axis, in any beam. In a parallel beam, so are the even
angular harmonics, and the odd ones are antisymmetric. In a half rotation, the sum and the difference of the end views
take their roles.
"""

import copy
import math
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.optimize import minimize, minimize_scalar

from dynrecon.scans.calibration.conjugate_rays import ConjugateRays
from dynrecon.scans.calibration.view_sample import ViewSample
from dynrecon.scans.geometry import Floats

_MIN_BIN_COUNT = 12  # along each axis
_BLUR = 1.5  # bins
_EDGE_WIDTH = 2  # bins that the blur contaminates
_CANDIDATE_TILTS = np.radians(np.linspace(-15, 15, 11))
_MAX_ASYMMETRY = 0.3
_MAX_ASYMMETRY_RATIO = 0.4  # with and without the correction
_MIN_DISPLACEMENT = 0.3  # cells; a smaller effect is not corrected
_MIN_EXPLAINED_FRACTION = 0.5
_CENTRE_ROW_ITERATION_COUNT = 4
_MIN_ROW_OFFSET = 1.5  # bins


class _ParityImages(NamedTuple):
    """Blurred (images, rows, columns) that are symmetric and antisymmetric about the axis."""

    even: Floats
    odd: Floats


def _has_sufficient_data(sample: ViewSample) -> bool:
    sinogram = sample.sinogram
    is_large_enough = min(sample.harmonics.shape[1:]) >= _MIN_BIN_COUNT
    return is_large_enough and sinogram.has_sufficient_data and sinogram.has_conjugate_rays


def _compute_parity_images(sample: ViewSample) -> _ParityImages:
    even, odd = gaussian_filter(sample.harmonics[:2], _BLUR, mode="nearest", axes=(1, 2))
    return _ParityImages(even.real[None], np.stack([odd.real, odd.imag]))


def _sample_about_axis(images: Floats, offset: float, tilt: float = 0.0, aspect_ratio: float = 1.0) -> Floats:
    """Return `images` on a grid whose middle column is the axis, with NaN outside. `offset` is in bins."""
    _, row_count, column_count = images.shape
    heights = (np.arange(row_count)[:, None] - (row_count - 1) / 2) * aspect_ratio
    distances = np.arange(-(column_count // 2), column_count // 2 + 1)
    rows = (heights * math.cos(tilt) - distances * math.sin(tilt)) / aspect_ratio + (row_count - 1) / 2
    columns = distances * math.cos(tilt) + heights * math.sin(tilt) + (column_count - 1) / 2 - offset
    interior = images[:, _EDGE_WIDTH:-_EDGE_WIDTH, _EDGE_WIDTH:-_EDGE_WIDTH]
    coordinates = np.array([rows, columns]) - _EDGE_WIDTH
    return np.array([map_coordinates(image, coordinates, order=1, cval=np.nan) for image in interior])


def _compute_asymmetry(centred_images: Floats, parity: int) -> float:
    """Return 0 if the gradients have the mirror symmetry of `parity`, and about 1 if their two sides are unrelated."""
    gradients = np.array(np.gradient(centred_images, axis=(1, 2)))
    mirrored = np.array(np.gradient(parity * centred_images[..., ::-1], axis=(1, 2)))
    energy = np.nansum(gradients**2 + mirrored**2)
    return float(np.nansum((gradients - mirrored) ** 2) / energy) if energy > 0 else 1.0


def _convert_offset_to_bins(offset: float, cell_count: int, bin_size: int) -> float:
    return (offset - cell_count % bin_size / 2) / bin_size


def is_axis_horizontal(sample: ViewSample) -> bool:
    """Return whether the rotation axis is along the rows of the frames."""
    if not _has_sufficient_data(sample):
        return False
    profiles = sample.sinogram.values, sample.row_profiles
    horizontal_transport, vertical_transport = (_compute_transport_variance(values) for values in profiles)
    if vertical_transport <= horizontal_transport:
        return False
    images = _compute_parity_images(sample)
    transposed_images = _ParityImages(images.even.mT, images.odd.mT)
    asymmetries = []
    for (even, odd), values, bin_size in zip(
        (images, transposed_images), profiles, sample.bin_shape[::-1], strict=True
    ):
        offset = ConjugateRays(copy.replace(sample.sinogram, values=values, focal_length=math.inf)).find_best_offset()
        offset = _convert_offset_to_bins(offset, values.shape[1], bin_size)
        even_asymmetry = _compute_asymmetry(_sample_about_axis(even, offset), parity=1)
        asymmetries.append(max(even_asymmetry, _compute_asymmetry(_sample_about_axis(odd, offset), parity=-1)))
    upright_asymmetry, transposed_asymmetry = asymmetries
    return transposed_asymmetry < min(_MAX_ASYMMETRY, _MAX_ASYMMETRY_RATIO * upright_asymmetry)


def _compute_transport_variance(profiles: Floats) -> float:
    """Return how far the mass moves along `profiles` between views. A rotation moves none along its axis."""
    centred_profiles = profiles - profiles.mean(1, keepdims=True)
    return float(centred_profiles.cumsum(1).var(0).mean())


def estimate_axis_tilt(sample: ViewSample, offset: float) -> float:
    """Return the tilt in radians, or 0 without clear evidence. `offset` is an approximate detector offset in cells."""
    sinogram = sample.sinogram
    if not _has_sufficient_data(sample) or not (sinogram.is_parallel or sample.is_full_rotation):
        return 0.0
    images = _compute_parity_images(sample).even
    aspect_ratio = sample.cell_aspect_ratio * sample.bin_shape[0] / sample.bin_shape[1]
    radius = max(images.shape[1] * aspect_ratio, images.shape[2]) / 2  # scales the tilt to a displacement in bins

    def compute_asymmetry(offset: float, displacement: float = 0.0) -> float:
        return _compute_asymmetry(_sample_about_axis(images, offset, displacement / radius, aspect_ratio), parity=1)

    offset = _convert_offset_to_bins(offset, sinogram.column_count, sample.bin_shape[1])
    upright_fit = minimize_scalar(compute_asymmetry, bounds=(offset - 3, offset + 3), options={"xatol": 0.01})
    displacement = min(_CANDIDATE_TILTS * radius, key=lambda candidate: compute_asymmetry(upright_fit.x, candidate))
    simplex = np.array([upright_fit.x, displacement]) + np.array([[0, 0], [0.5, 0], [0, 1]])
    tilted_fit = minimize(
        lambda parameters: compute_asymmetry(*parameters),
        simplex[0],
        method="Nelder-Mead",
        options={"initial_simplex": simplex, "xatol": 0.01, "fatol": 1e-4},
    )
    is_significant = tilted_fit.fun < min(_MAX_ASYMMETRY, _MAX_ASYMMETRY_RATIO * upright_fit.fun)
    is_visible = abs(tilted_fit.x[1]) * sample.bin_shape[1] > _MIN_DISPLACEMENT
    return float(tilted_fit.x[1] / radius) if is_significant and is_visible else 0.0


def estimate_centre_row(sample: ViewSample, offset: float, assumed_row: float) -> float | None:
    """Return the row of a cone's central ray, from the detector's centre, if it clearly differs from `assumed_row`.

    Conjugate rays coincide only in the central plane. To first order, the horizontal derivative of their difference is
    the height above that plane, over the focal length, times the derivative of the views in the angle and the height.
    """
    sinogram = sample.sinogram
    if not (sample.is_full_rotation and _has_sufficient_data(sample)):
        return None
    row_bin_size, column_bin_size = sample.bin_shape
    offset = _convert_offset_to_bins(offset, sinogram.column_count, column_bin_size)
    harmonics = gaussian_filter(sample.harmonics[1:], _BLUR, mode="nearest", axes=(1, 2))
    harmonics = _sample_about_axis(harmonics.real, offset) + 1j * _sample_about_axis(harmonics.imag, offset)
    column_count = harmonics.shape[2]
    focal_length = sinogram.focal_length / column_bin_size
    fan_angles = np.arctan((np.arange(column_count) - column_count // 2) / focal_length)
    orders = np.arange(1, len(sample.harmonics))[:, None, None]
    harmonics = harmonics * np.exp(-1j * orders * fan_angles)
    conjugates = (-1.0) ** orders * harmonics[..., ::-1]
    differences = np.gradient(harmonics - conjugates, axis=2)
    predictors = np.gradient(1j * orders * (harmonics + conjugates), axis=1)
    is_valid = np.isfinite(differences + predictors)
    row_sums = [
        np.where(is_valid, (first * second.conj()).real, 0).sum((0, 2))
        for first, second in ((differences, predictors), (predictors, predictors), (differences, differences))
    ]
    root = _find_zero_crossing(*row_sums)
    if root is None:
        return None
    centre_row = root * row_bin_size - sample.row_profiles.shape[1] % row_bin_size / 2
    relative_depth = column_count / 2 / focal_length
    min_difference = max(_MIN_ROW_OFFSET * row_bin_size, _MIN_DISPLACEMENT / relative_depth)
    return centre_row if abs(centre_row - assumed_row) > min_difference else None


def _find_zero_crossing(products: Floats, predictor_energies: Floats, difference_energies: Floats) -> float | None:
    """Fit a line to each row's ratio of differences to predictors. Return its root, or None if it fits poorly."""
    row_count = len(products)
    design = np.vander(np.arange(row_count) - (row_count - 1) / 2, 2)
    root = 0.0
    for _ in range(_CENTRE_ROW_ITERATION_COUNT):
        window = np.exp(-0.5 * ((design[:, 0] - root) / (row_count / 3)) ** 2)  # the model is linear near the root
        normal_matrix = design.T * (window * predictor_energies) @ design
        moments = design.T @ (window * products)
        slope, intercept = coefficients = np.linalg.lstsq(normal_matrix, moments)[0]
        if abs(intercept) >= row_count * abs(slope):
            return None
        root = -intercept / slope
    return float(root) if coefficients @ moments > _MIN_EXPLAINED_FRACTION * window @ difference_energies else None
