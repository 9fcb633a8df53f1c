"""Abrupt changes in the rock's texture. Arrays are on the texture's grid, and lengths are in texels."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

_FLUID_ATTENUATION = 0.4
_THROAT_RADIUS = {2: 2, 3: 4}  # by ndim: the erosions that separate the pore bodies
_FRONT_TIMES = 1.15, -0.15  # when the fluid's front reaches the first and the last layer along axis 0
_FILL_TIME_DEVIATION = 0.12

_VOID_TIMES = np.linspace(0.2, 0.8, 7)
_VOID_RADIUS = 10.0
_VOID_HALF_THICKNESS = 4.0
_VOID_CENTRE_RANGE = 0.29, 0.71  # as fractions of the grid


class Events(NamedTuple):
    """Each texel's attenuation changes by `jumps` just after its entry in `times`, which may be infinite."""

    jumps: np.ndarray
    times: np.ndarray


def sample_pore_filling(pore_fraction: np.ndarray, rng: np.random.Generator) -> Events:
    """Return events in which each pore body fills with fluid at once, when a rough front passes it."""
    cores = ndimage.binary_erosion(pore_fraction > 0.5, iterations=_THROAT_RADIUS[pore_fraction.ndim])
    labels, core_count = ndimage.label(cores)
    heights = [0.0] + [box[0].start / len(labels) for box in ndimage.find_objects(labels)]
    times = np.interp(heights, (0, 1), _FRONT_TIMES) + rng.normal(0, _FILL_TIME_DEVIATION, core_count + 1)
    nearest_core_indices = ndimage.distance_transform_edt(~cores, return_distances=False, return_indices=True)
    return Events(_FLUID_ATTENUATION * pore_fraction, times.astype(np.float32)[labels[*nearest_core_indices]])


def sample_voids(attenuation: np.ndarray, rng: np.random.Generator) -> Events:
    """Return events in which seven randomly oriented oblate voids open, one after another."""
    times = np.full_like(attenuation, np.inf)
    indices: tuple[np.ndarray, ...] = np.indices(attenuation.shape, np.float32, sparse=True)
    for time in _VOID_TIMES:
        centre = rng.uniform(*_VOID_CENTRE_RANGE, attenuation.ndim) * len(attenuation)
        normal = rng.standard_normal(attenuation.ndim)
        normal /= np.linalg.norm(normal)
        offsets = [index - float(coordinate) for index, coordinate in zip(indices, centre, strict=True)]
        squared_height = sum(offset * float(component) for offset, component in zip(offsets, normal, strict=True)) ** 2
        squared_radius = sum(offset**2 for offset in offsets) - squared_height
        is_void = squared_radius / _VOID_RADIUS**2 + squared_height / _VOID_HALF_THICKNESS**2 < 1
        np.minimum(times, time, out=times, where=is_void)
    return Events(-attenuation, times)
