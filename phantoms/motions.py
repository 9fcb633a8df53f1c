"""Affine motions. A motion takes a time and the number of dimensions, and returns a homogeneous matrix."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.floating]
type Motion = Callable[[float, int], Floats]


def _build_affine_matrix(linear: Floats, centre: ArrayLike) -> Floats:
    """Return the homogeneous matrix that applies `linear` and leaves `centre` fixed."""
    fixed_point = np.broadcast_to(np.asarray(centre, float), len(linear))
    matrix = np.eye(len(linear) + 1)
    matrix[:-1, :-1] = linear
    matrix[:-1, -1] = fixed_point - linear @ fixed_point
    return matrix


def shift(path: Callable[[float], ArrayLike]) -> Motion:
    """Translate by the displacement `path(t)`."""

    def compute_matrix(time: float, ndim: int) -> Floats:
        matrix = np.eye(ndim + 1)
        matrix[:-1, -1] = path(time)
        return matrix

    return compute_matrix


def turn(angle: Callable[[float], float], about: ArrayLike = 0.0) -> Motion:
    """Rotate from x towards y by `angle(t)` radians, around the point `about`."""

    def compute_matrix(time: float, ndim: int) -> Floats:
        cosine = np.cos(angle(time))
        sine = np.sin(angle(time))
        linear = np.eye(ndim)
        linear[:2, :2] = [[cosine, -sine], [sine, cosine]]
        return _build_affine_matrix(linear, about)

    return compute_matrix


def stretch(factors: Callable[[float], ArrayLike], about: ArrayLike = 0.0) -> Motion:
    """Scale around the point `about` by `factors(t)`: a scalar, one per axis, or a matrix. Values are unchanged."""

    def compute_matrix(time: float, ndim: int) -> Floats:
        scale = np.asarray(factors(time), float)
        linear = scale if scale.ndim == 2 else np.eye(ndim) * scale
        return _build_affine_matrix(linear, about)

    return compute_matrix
