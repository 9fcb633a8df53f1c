"""Curves of labelled material: its mean attenuation, its volume and its centroid over time."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import map_coordinates

from dynrecon.measurements.lattice import interpolate_cubically, interpolate_linearly
from dynrecon.measurements.motion_analysis import MotionAnalysis
from dynrecon.measurements.strain import compute_strain
from dynrecon.projection.rendering import split_into_slabs
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_real_array

_SPLINE_ORDER = 2  # linear interpolation would blur, and so bias a region's mean by its sub-voxel offset
_SPLINE_MARGIN = 4  # voxels
_MIN_VALID_FRACTION = 0.5
_SCALAR_SUM_COUNT = 5


@dataclass(frozen=True, eq=False)
class RegionCurves:
    """Each array has one row for each label, and one column for each time."""

    labels: NDArray[np.int64]  # sorted, without the background's 0
    times: Floats = field(repr=False)
    mean_attenuation: Floats = field(repr=False)  # over the volume that the material occupies at that time
    volume_ratio: Floats = field(repr=False)  # of that volume to the one at the first time
    centroid: Floats = field(repr=False)  # (labels, times, d): of that volume, along the image's axes
    centroid_error: Floats = field(repr=False)  # the region's mean error bar, which is an upper bound
    is_valid: NDArray[np.bool_] = field(repr=False)  # whether the data support the motion of most of the region


def validate_labels(labels: ArrayLike, volume: Volume) -> tuple[np.ndarray, NDArray[np.int64]]:
    """Return `labels` as an array, and its distinct values other than 0."""
    array = validate_real_array("labels", labels)
    if array.shape != volume.shape:
        raise InputError(f"labels must have the volume's shape {volume.shape}, not {array.shape}.")
    values = np.unique(np.concatenate([np.unique(array[index]) for index, _ in split_into_slabs(volume)]))
    is_invalid = ~np.isfinite(values) | (values < 0) | (values != np.floor(values.astype(np.float64)))
    if is_invalid.any():
        raise InputError(f"labels must be integers from 0, which is the background, not {values[is_invalid][0]}.")
    if not values.any():
        raise InputError("labels has no region: every value is 0, which is the background.")
    return array, values[values > 0].astype(np.int64)


def _sample_image(analysis: MotionAnalysis, time: float, positions: Floats, volume: Volume) -> np.ndarray:
    """Return the image at (d, points) `positions`, from the block of the voxel grid of `volume` that contains them."""
    origin = np.array([centres[0] for centres in volume.centres()])[:, None]
    indices = (positions - origin) / volume.pixel_size
    limits = np.array(volume.shape)[:, None]
    if np.allclose(indices, rounded := indices.round(), rtol=0, atol=1e-3):
        indices, order, margin = rounded, 0, 0
    else:
        order, margin = _SPLINE_ORDER, _SPLINE_MARGIN
    indices = indices.clip(-limits, 2 * limits)
    lower = np.floor(indices.min(1, keepdims=True)) - margin
    upper = np.ceil(indices.max(1, keepdims=True)) + margin
    centre = origin + (lower + upper) / 2 * volume.pixel_size
    block = Volume(tuple((upper - lower + 1).ravel()), volume.pixel_size, centre.ravel())
    return map_coordinates(analysis.source.image(time, block)[0], indices - lower, order=order, mode="mirror")


def measure_regions(analysis: MotionAnalysis, labels: ArrayLike, times: Floats, volume: Volume) -> RegionCurves:
    """Follow the material that has `labels` on `volume` at `times[0]`, one slab and one time at a time."""
    if not len(times):
        raise InputError("times is empty. times[0] must be the time at which the material has these labels.")
    label_image, label_values = validate_labels(labels, volume)
    lattice = analysis.plan_lattice(volume)
    sums = np.zeros((len(times), _SCALAR_SUM_COUNT + volume.ndim, len(label_values)))
    for time_sums, time, displacement in zip(sums, times, analysis.iterate_displacements(lattice, times), strict=True):
        jacobians = 1 + compute_strain(displacement, lattice, lattice, lattice.pixel_size).volumetric
        error = analysis.estimate_error(times[0], time, interpolate_cubically(displacement, lattice, analysis.lattice))
        for index, slab in split_into_slabs(volume):
            if not (is_labelled := label_image[index] > 0).any():
                continue
            rows = np.searchsorted(label_values, label_image[index][is_labelled])
            starts = [axis[indices] for axis, indices in zip(slab.centres(), is_labelled.nonzero(), strict=True)]
            positions = starts + interpolate_cubically(displacement, lattice, slab).numpy()[:, is_labelled]
            weights = interpolate_linearly(torch.from_numpy(jacobians), lattice, slab).numpy()[is_labelled]
            columns = [
                None,
                error.render_mask(slab)[is_labelled],
                error.render_values(slab)[is_labelled],
                weights,
                weights * _sample_image(analysis, time, positions, volume),
                *(weights * positions),
            ]
            time_sums += [np.bincount(rows, column, len(label_values)) for column in columns]
    counts, valid_counts, errors, volumes, masses, *moments = sums.transpose(1, 2, 0)
    divisors = volumes.clip(np.finfo(float).tiny)
    return RegionCurves(
        labels=label_values,
        times=times,
        mean_attenuation=masses / divisors,
        volume_ratio=volumes / counts,
        centroid=np.stack(moments, -1) / divisors[..., None],
        centroid_error=errors / counts,
        is_valid=valid_counts >= _MIN_VALID_FRACTION * counts,
    )
