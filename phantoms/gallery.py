"""Predefined phantoms. Each stays within [-1, 1] on every axis for times from 0 to 1, and peaks at 1."""

import numpy as np

from phantoms.motions import shift, stretch, turn
from phantoms.phantom import Phantom
from phantoms.shapes import box, ellipse

_TAU = 2 * np.pi

# Centre, semi-axes, value and angle in degrees: Shepp and Logan's head, with Toft's higher contrast.
_SHEPP_LOGAN_ELLIPSES = (
    ((0, 0), (0.69, 0.92), 1.0, 0),
    ((0, -0.0184), (0.6624, 0.874), -0.8, 0),
    ((0.22, 0), (0.11, 0.31), -0.2, -18),
    ((-0.22, 0), (0.16, 0.41), -0.2, 18),
    ((0, 0.35), (0.21, 0.25), 0.1, 0),
    ((0, 0.1), (0.046, 0.046), 0.1, 0),
    ((0, -0.1), (0.046, 0.046), 0.1, 0),
    ((-0.08, -0.605), (0.046, 0.023), 0.1, 0),
    ((0, -0.606), (0.023, 0.023), 0.1, 0),
    ((0.06, -0.605), (0.023, 0.046), 0.1, 0),
)


def two_squares() -> Phantom:
    """Return two squares in a static ellipse, one on a spiral and one on a line, after Arratia et al."""
    spiral = shift(lambda t: (0.2 * t * np.cos(_TAU * t), 0.75 * t * np.sin(_TAU * t)))
    line = shift(lambda t: (0.3 * t, 0.8 * t))
    background = ellipse((0, 0), (0.9, 0.8), 0.25)
    return background + box((-0.35, 0.25), 0.3, 0.75).moved(spiral) + box((0.25, -0.5), 0.3, 0.5).moved(line)


def beating_ellipse(beats: float = 2.0) -> Phantom:
    """Return an ellipse with three inclusions, which contracts by a quarter and relaxes again."""
    body = ellipse((0, 0), (0.8, 0.65), 0.5) + ellipse((-0.3, 0.2), 0.19, 0.5)
    body += ellipse((0.35, 0.15), 0.13, 0.3) + ellipse((0.05, -0.32), 0.15, -0.4)
    return body.moved(stretch(lambda t: 1 - 0.25 * np.sin(np.pi * beats * t) ** 2))


def granular_sample(grains: int = 30, seed: int = 0) -> Phantom:
    """Return a block with `grains` grains and pores, compressed from above so that it shortens, widens and shears."""
    rng = np.random.default_rng(seed)
    sample = box((0, 0), 1.2, 0.35)
    centres = np.empty((0, 2))
    radii = np.empty(0)
    while len(radii) < grains:
        centre = rng.uniform(-0.6, 0.6, 2)
        radius = rng.uniform(0.18, 0.42) / np.sqrt(max(grains, 4))
        is_inside = np.abs(centre).max() < 0.6 - 1.2 * radius
        is_disjoint = (np.hypot(*(centres - centre).T) > 1.1 * (radii + radius)).all()
        if is_inside and is_disjoint:
            centres = np.vstack([centres, centre])
            radii = np.append(radii, radius)
            sample += ellipse(centre, radius, float(rng.choice([-0.35, 0.4, 0.65])))
    return sample.moved(stretch(lambda t: [[1 + 0.12 * t, 0.1 * t], [0, 1 - 0.25 * t]], about=(0, -0.6)))


def shepp_logan() -> Phantom:
    """Return the Shepp-Logan head, with an oscillating rotation and a linear translation."""
    ellipses = [ellipse(centre, axes, value, np.radians(angle)) for centre, axes, value, angle in _SHEPP_LOGAN_ELLIPSES]
    rotation = turn(lambda t: 0.2 * np.sin(_TAU * t))
    translation = shift(lambda t: (0.2 * t - 0.1, 0))
    return sum(ellipses[1:], ellipses[0]).moved(rotation, translation)


def moving_balls() -> Phantom:
    """Return a 3D phantom: a ball on an ascending helix and a descending cube, inside a static ellipsoid."""
    helix = turn(lambda t: np.pi * t), shift(lambda t: (0, 0, 0.5 * t))
    ball = ellipse((0.42, 0, -0.25), 0.2, 0.75).moved(*helix)
    cube = box((-0.2, -0.35, 0.2), 0.3, 0.45).moved(shift(lambda t: (0.3 * t, 0, -0.4 * t)))
    return ellipse((0, 0, 0), (0.85, 0.78, 0.75), 0.25) + ball + cube
