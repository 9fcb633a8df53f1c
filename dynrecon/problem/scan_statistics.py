"""Estimates from a random sample of views: the noise, the domain that contains the material, and its typical peak."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.objective.data_terms import Huber, Poisson
from dynrecon.problem.measurements import Measurements
from dynrecon.problem.noise import estimate_scan_noise, remove_outliers
from dynrecon.projection.binning import bin_projections
from dynrecon.projection.footprints import compute_footprints
from dynrecon.projection.projector import Projector
from dynrecon.projection.rays import Beam, make_centred_lattice
from dynrecon.projection.sirt import reconstruct_sirt
from dynrecon.projection.truncation import estimate_width_ratio
from dynrecon.scans.geometry import Floats, Geometry, Volume
from dynrecon.scans.scan import Scan
from dynrecon.utils.errors import InputError

_MIN_SAMPLE_VIEW_COUNT = 16
_MAX_SAMPLE_VIEW_COUNT = 128
_MAX_SAMPLE_RAY_COUNT = 2**26  # _MIN_SAMPLE_VIEW_COUNT takes precedence
_MAX_BINNED_SIZE = {2: 64, 3: 32}  # cells or pixels along one axis, by ndim

_MAX_NOISE_ROW_COUNT = 8  # in each view of a 3D scan

# A ray intersects material if its projection exceeds both of these thresholds.
_MATERIAL_MAX_FRACTION = 0.04  # times the largest projection
_MATERIAL_NOISE_FACTOR = 6  # times the noise
_MIN_TRUNCATION_MARGIN = 1.4  # times the field of view, for a sample that extends beyond it
_UNBOUNDED_EXTENT_FACTOR = 1e6
_PADDING_TOLERANCE = 1e-3  # in pixels

_MIN_UNCLIPPED_MATERIAL_WEIGHT = 0.7

_SIRT_ITERATION_COUNT = 20
_PEAK_MASS_QUANTILE = 0.97
_MIN_NORMALISED_PEAK = 0.1
_EMPTY_SCAN_PEAK = 1e-30  # scales the image to 0 if all projections are 0
_MIN_NEGATIVE_CONTRAST = 0.1  # times the largest projection
_MIN_NEGATIVE_RAY_FRACTION = 0.01
_MAX_NEGATIVE_RATIO = 0.8  # of -sum(projections) to sum(abs(projections))


class ScanStatistics(NamedTuple):
    """Estimates in the user's units."""

    noise: float  # the standard deviation on a ray of the mean weight
    domain: Volume
    is_contained: bool  # whether the sample has a support, and is inside the requested volume
    peak: float
    is_signed: bool  # whether the sample has negative attenuation
    max_weight: float  # the limit on the weights, relative to their mean; infinite if there is none
    clipped_mean_weight: float  # after that limit, relative to the mean before it
    material_weight: float  # the mean clipped weight of the rays through the material, relative to that of all rays


class _BinnedViews(NamedTuple):
    projections: Floats
    weights: Floats
    angles: Floats
    geometry: Geometry


def estimate_scan_statistics(
    scan: Scan,
    measurements: Measurements,
    view_indices: np.ndarray,
    volume: Volume,
    has_support: bool,
    data_term: Poisson | Huber | None,
) -> ScanStatistics:
    """Estimate from a subset of `view_indices`. The subset is random, because a fixed stride could repeat one angle.

    With `has_support`, the material lies inside `volume`, unless rays that miss that volume show some.
    With `Huber`, isolated extreme values are excluded from every estimate. With `Poisson`, the noise is that of the
    mean count.
    """
    geometry = scan.geometry
    sample_view_count = np.clip(
        _MAX_SAMPLE_RAY_COUNT // math.prod(geometry.detector_shape), _MIN_SAMPLE_VIEW_COUNT, _MAX_SAMPLE_VIEW_COUNT
    )
    sample_view_indices = np.sort(np.random.default_rng(0).permutation(view_indices)[:sample_view_count])
    binned_shape = tuple(min(size, _MAX_BINNED_SIZE[geometry.ndim]) for size in geometry.detector_shape)
    row_stride = math.ceil(geometry.detector_shape[0] / _MAX_NOISE_ROW_COUNT) if geometry.ndim == 3 else 1

    chunks = []
    for _, projections, weights in measurements.iterate_chunks(sample_view_indices):
        if weights is None:
            weights = torch.ones_like(projections)
        noise_weights = weights
        if isinstance(data_term, Huber):
            projections, is_outlier = remove_outliers(projections, weights)
            noise_weights = weights * ~is_outlier
        binned_geometry, *binned_tensors = bin_projections(geometry, projections, weights, binned_shape)
        tensors = (projections[:, ::row_stride], noise_weights[:, ::row_stride], *binned_tensors)
        chunks.append([tensor.double().cpu().numpy() for tensor in tensors])
    row_projections, row_weights, binned_projections, binned_weights = map(np.concatenate, zip(*chunks, strict=True))

    if isinstance(data_term, Poisson):
        noise = data_term.estimate_noise(row_projections[row_weights > 0] * measurements.unit)
    else:
        noise = estimate_scan_noise(row_projections, row_weights, scan)
        noise *= measurements.unit
    views = _BinnedViews(
        binned_projections * measurements.unit, binned_weights, scan.angles[sample_view_indices], binned_geometry
    )
    binned_noise = noise * math.sqrt(math.prod(binned_shape) / math.prod(geometry.detector_shape))
    is_signed = _has_negative_contrast(views, binned_noise)
    has_material = _detect_material(views, noise, is_signed)
    is_contained = has_support and not (has_material & _find_missing_rays(views, volume)).any()
    domain = volume.cover_from_origin()
    if has_material.any() and not is_contained:
        domain = _estimate_domain(views, domain, has_material, is_signed)
    peak = _estimate_peak(views, domain, is_signed)
    max_weight = _get_max_weight(row_projections, row_weights)
    if math.isinf(max_weight):
        return ScanStatistics(noise, domain, is_contained, peak, is_signed, max_weight, 1.0, 1.0)
    clipped_weights = row_weights.clip(max=max_weight)
    mean_weight = float(clipped_weights.mean() / row_weights.mean())
    material_weight = _compute_material_weight(row_projections, clipped_weights)
    return ScanStatistics(
        noise / math.sqrt(mean_weight), domain, is_contained, peak, is_signed, max_weight, mean_weight, material_weight
    )


def _get_max_weight(projections: Floats, weights: Floats) -> float:
    """Return the mean weight of the rays through the material, if air has more weight, as with photon counts.

    The rays that graze the sample would otherwise dominate, although the discretisation error exceeds their noise.
    """
    material_weight = _compute_material_weight(projections, weights)
    if material_weight > _MIN_UNCLIPPED_MATERIAL_WEIGHT:
        return math.inf
    return material_weight * float(weights[weights > 0].mean())


def _has_negative_contrast(views: _BinnedViews, noise: float) -> bool:
    """Return whether more projections are negative than the noise or an error in the flats can explain."""
    has_weight = views.weights > 0
    projections = views.projections[has_weight]
    is_significant = projections * np.sqrt(views.weights[has_weight]) < -_MATERIAL_NOISE_FACTOR * noise
    is_strong = projections < -_MIN_NEGATIVE_CONTRAST * np.abs(projections).max()
    return bool(np.mean(is_significant & is_strong) > _MIN_NEGATIVE_RAY_FRACTION)


def _compute_material_weight(projections: Floats, weights: Floats) -> float:
    """Return the mean of the nonzero `weights` in proportion to `projections`, divided by their plain mean."""
    has_weight = weights > 0
    magnitudes = np.abs(projections[has_weight])
    if not magnitudes.any():
        return 1.0
    return float(np.average(weights[has_weight], weights=magnitudes) / weights[has_weight].mean())


def _get_magnitudes(views: _BinnedViews, is_signed: bool) -> Tensor:
    projections = torch.from_numpy(views.projections).flatten(1)
    return projections.abs() if is_signed else projections


def _detect_material(views: _BinnedViews, noise: float, is_signed: bool) -> Tensor:
    """Return the (views, cells) mask of the rays that intersect material."""
    projections = _get_magnitudes(views, is_signed)
    return projections > max(_MATERIAL_MAX_FRACTION * float(projections.max()), _MATERIAL_NOISE_FACTOR * noise)


def _find_missing_rays(views: _BinnedViews, volume: Volume) -> Tensor:
    """Return the (views, cells) mask of the cells that do not overlap the projection of `volume`."""
    lower, upper = compute_footprints(views.geometry.get_view_vectors(views.angles), volume)
    cells = make_centred_lattice(views.geometry.detector_shape).numpy()
    return torch.from_numpy(((cells + 1 < lower[:, None]) | (cells - 1 > upper[:, None])).any(-1))


def _estimate_domain(views: _BinnedViews, volume: Volume, has_material: Tensor, is_signed: bool) -> Volume:
    """Return the centred `volume`, padded to contain all the material that the rays intersect."""
    projections = _get_magnitudes(views, is_signed)
    has_weight = torch.from_numpy(views.weights).flatten(1) > 0
    rays = Beam(views.geometry, views.angles).get_all_rays(slice(None))
    cell_size = views.geometry.pitch / views.geometry.magnification  # at the rotation axis
    ray_radii = rays.origins[..., -2:].norm(dim=-1)
    material_radius = float(ray_radii[has_material].max())
    field_of_view_radius = float(ray_radii[has_weight].max())

    half_extent = volume.half_extent
    required_half_extent = half_extent.copy()
    if material_radius > field_of_view_radius - cell_size[-1] / 2:
        is_at_edge = has_weight & (ray_radii > field_of_view_radius - cell_size[-1] / 2)
        is_central = has_weight & (ray_radii <= ray_radii[has_weight].min() + field_of_view_radius / 4)
        width_ratio = estimate_width_ratio(float(projections[is_at_edge].mean()), float(projections[is_central].mean()))
        required_half_extent[-2:] = max(_MIN_TRUNCATION_MARGIN, width_ratio) * material_radius
    else:
        lateral_half_extent = half_extent.copy()  # unbounded along the rotation axis
        lateral_half_extent[:-2] = _UNBOUNDED_EXTENT_FACTOR * half_extent.max()
        _, intersection_lengths = rays.intersect_box(torch.from_numpy(lateral_half_extent))
        if (intersection_lengths[has_material] == 0).any():
            required_half_extent[-2:] = material_radius + 2 * cell_size[-1]
    if volume.ndim == 3:
        heights = rays.origins[..., 0].abs()[has_material] + cell_size[0] / 2
        if float(heights.max()) > half_extent[0] - cell_size[0] / 2:
            slopes = rays.directions[..., 0].abs()[has_material]
            required_half_extent[0] = float((heights + slopes * max(material_radius, required_half_extent[-1])).max())
    padding = np.ceil((required_half_extent - half_extent) / volume.pixel_size - _PADDING_TOLERANCE).clip(0).astype(int)
    return volume.pad(padding)


def _estimate_peak(views: _BinnedViews, domain: Volume, is_signed: bool) -> float:
    """Return the attenuation at a high mass-weighted quantile of a coarse, static SIRT image."""
    max_magnitude = float(np.abs(views.projections).max())
    if max_magnitude == 0:
        return _EMPTY_SCAN_PEAK
    if views.projections.sum() < -_MAX_NEGATIVE_RATIO * np.abs(views.projections).sum():
        raise InputError(
            "projections are negative, but attenuation is not. Pass the line integrals -log(I / I0). "
            "If the scan is a difference in which the attenuation only decreases, negate it."
        )
    length_unit = float(domain.half_extent.max())
    coarse_size = min(max(domain.shape), _MAX_BINNED_SIZE[domain.ndim])
    coarse_volume = domain.resampled(coarse_size).scale_lengths(1 / length_unit)
    projector = Projector(views.geometry.scale_lengths(1 / length_unit), views.angles, coarse_volume, rays_per_cell=1)
    projections = torch.from_numpy(views.projections / max_magnitude).float()
    ray_mask = torch.from_numpy(views.weights > 0).float()
    if not projector.T(ray_mask).any():
        raise InputError("No ray crosses the volume. Check detector_offset, cell_size and pixel_size.")
    image = reconstruct_sirt(projector, projections, ray_mask, _SIRT_ITERATION_COUNT, nonnegative=not is_signed)
    sorted_values = image.abs().flatten().sort().values
    cumulative_mass = sorted_values.cumsum(0)
    peak_index = torch.searchsorted(cumulative_mass, _PEAK_MASS_QUANTILE * cumulative_mass[-1])
    return max(float(sorted_values[peak_index]), _MIN_NORMALISED_PEAK) * max_magnitude / length_unit
