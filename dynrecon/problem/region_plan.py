"""The volumes of a region's reconstruction: a coarse one for the entire sample, and a fine one around the region."""

import math

import numpy as np
from numpy.typing import ArrayLike

from dynrecon.projection.footprints import compute_footprints
from dynrecon.scans.geometry import Floats, Geometry, Volume
from dynrecon.utils.errors import InputError

MIN_MARGIN = 6  # pixels around the region, in which the fit absorbs the errors of the coarse surroundings
_MAX_MOTION_MARGIN = 0.5  # of the region's longest side
_MAX_REGION_FRACTION = 0.3  # of the voxels in the field of view; a larger region saves too little for two fits
_MAX_SINGLE_FIT_VOXEL_COUNT = 2**18  # up to this size, one fit of everything takes no longer than two small ones
_MIN_COARSE_VOXEL_COUNT = {2: 128**2, 3: 48**3}
_MIN_COARSE_RATIO = 2  # of the pixel sizes
_ALIGNMENT_TOLERANCE = 1e-3  # pixels


def validate_region(region: Volume, geometry: Geometry, angles: Floats) -> None:
    """Raise `InputError` if an off-centre `region` is outside the field of view."""
    radius = geometry.default_volume().half_extent[-1]
    lateral_distance = np.linalg.norm((np.abs(region.centre) - region.half_extent)[-2:].clip(0))
    lower, upper = compute_footprints(geometry.get_view_vectors(angles), region)
    half_sizes = np.divide(geometry.detector_shape, 2)
    is_seen = ((lower < half_sizes) & (upper > -half_sizes)).all(1).any()
    if any(region.centre) and (lateral_distance >= radius or not is_seen):
        raise InputError(
            f"The volume around the centre {region.centre} is outside the field of view, which is {2 * radius:g} wide. "
            "Give the centre as lengths from the rotation axis and the middle slice, not as pixel indices."
        )


def get_max_motion_margin(region: Volume) -> int:
    """Return the limit on the pixels that are added to each side of `region`, for material that enters or leaves it."""
    return math.ceil(_MAX_MOTION_MARGIN * max(region.shape))


def plan_fine_volume(region: Volume, domain: Volume, margins: ArrayLike = MIN_MARGIN) -> Volume:
    """Return `region` with `margins` more pixels on each side, as far as they are within `domain`."""
    padded = region.pad(margins)
    return padded.crop(*padded.find_slices(*domain.bounds))


def plan_coarse_volume(region: Volume, domain: Volume, geometry: Geometry) -> Volume | None:
    """Return `domain` with about as many voxels as the region has, or None if one fit of `domain` costs little more.

    Both volumes have the same pixel size.
    """
    fine_count = math.prod(plan_fine_volume(region, domain).shape)
    field_of_view = geometry.default_volume().half_extent[-1] / domain.pixel_size
    *slice_counts, row_count, column_count = domain.shape
    visible_count = math.prod(slice_counts) * min(row_count * column_count, (2 * field_of_view) ** 2)
    if math.prod(domain.shape) <= _MAX_SINGLE_FIT_VOXEL_COUNT or fine_count > _MAX_REGION_FRACTION * visible_count:
        return None
    max_count = max(fine_count, _MIN_COARSE_VOXEL_COUNT[domain.ndim])
    sizes = range(math.ceil(max(domain.shape) / _MIN_COARSE_RATIO), 0, -1)
    return next(volume for volume in map(domain.resampled, sizes) if math.prod(volume.shape) <= max_count)


def is_aligned(region: Volume, domain: Volume) -> bool:
    """Return whether the pixels of `region` are pixels of `domain`, which have the same size."""
    offsets = (region.bounds[0] - domain.bounds[0]) / domain.pixel_size
    return bool(np.abs(offsets - offsets.round()).max() < _ALIGNMENT_TOLERANCE)
