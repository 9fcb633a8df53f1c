"""Primitive shapes. Each is 2D or 3D according to its `centre`, and its `value` may be a function of time."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from phantoms.motions import Floats, shift, stretch, turn
from phantoms.phantom import Part, Phantom, UnitShape

type Value = float | Callable[[float], float]


def _compute_squared_norms(vectors: Floats) -> Floats:
    return np.einsum("...i,...i", vectors, vectors)


def _compute_squared_distances(origins: Floats, directions: Floats) -> Floats:
    """Return each line's squared distance from the centre."""
    line_parameters = np.einsum("...i,...i", origins, directions) / _compute_squared_norms(directions)
    return _compute_squared_norms(origins - line_parameters[..., None] * directions)


def _integrate_ball(origins: Floats, directions: Floats) -> Floats:
    squared_half_chords = (1 - _compute_squared_distances(origins, directions)).clip(0)
    return 2 * np.sqrt(squared_half_chords / _compute_squared_norms(directions))


def _integrate_cube(origins: Floats, directions: Floats) -> Floats:
    inverse_directions = 1 / np.where(directions == 0, 1e-200, directions)
    midpoints = -origins * inverse_directions
    half_widths = np.abs(inverse_directions)
    entries = (midpoints - half_widths).max(-1)
    exits = (midpoints + half_widths).min(-1)
    return (exits - entries).clip(0)


def _integrate_gaussian(origins: Floats, directions: Floats) -> Floats:
    peaks = np.exp(-_compute_squared_distances(origins, directions) / 2)
    return peaks * np.sqrt(2 * np.pi / _compute_squared_norms(directions))


_BALL = UnitShape(lambda points: 1.0 * (_compute_squared_norms(points) <= 1), _integrate_ball, half_extent=1.001)
_CUBE = UnitShape(lambda points: 1.0 * (np.abs(points).max(-1) <= 1), _integrate_cube, half_extent=1.001)
_GAUSSIAN = UnitShape(lambda points: np.exp(-_compute_squared_norms(points) / 2), _integrate_gaussian, half_extent=6)


def _build_phantom(shape: UnitShape, centre: ArrayLike, half_sizes: ArrayLike, value: Value, angle: float) -> Phantom:
    centre = np.asarray(centre, float)
    scales = np.asarray(half_sizes, float)
    if centre.shape not in ((2,), (3,)):
        raise ValueError(f"centre must be (x, y) or (x, y, z), not {centre.tolist()}.")
    if scales.shape not in ((), centre.shape) or not (scales > 0).all():
        raise ValueError(f"A shape takes one positive size, or one per axis. Its half sizes are {scales.tolist()}.")
    motions = stretch(lambda _: scales), turn(lambda _: angle), shift(lambda _: centre)
    return Phantom((Part(shape, len(centre), value if callable(value) else lambda _: value, motions),))


def ellipse(centre: ArrayLike, semi_axes: ArrayLike, value: Value = 1.0, angle: float = 0.0) -> Phantom:
    """Return an ellipse or ellipsoid, rotated from x towards y by `angle`."""
    return _build_phantom(_BALL, centre, semi_axes, value, angle)


def box(centre: ArrayLike, sides: ArrayLike, value: Value = 1.0, angle: float = 0.0) -> Phantom:
    """Return a rectangle or cuboid, rotated from x towards y by `angle`."""
    return _build_phantom(_CUBE, centre, np.divide(sides, 2), value, angle)


def blob(centre: ArrayLike, deviations: ArrayLike, value: Value = 1.0, angle: float = 0.0) -> Phantom:
    """Return a Gaussian with standard deviations `deviations` and peak `value`."""
    return _build_phantom(_GAUSSIAN, centre, deviations, value, angle)
