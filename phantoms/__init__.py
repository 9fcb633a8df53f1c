"""Moving objects with exact images, velocities and line integrals.

Build one from shapes, with `+` and `.moved(motion)`. Positions are (x, y) or (x, y, z), with z the rotation axis.
"""

from phantoms.gallery import beating_ellipse, granular_sample, moving_balls, shepp_logan, two_squares
from phantoms.motions import Motion, shift, stretch, turn
from phantoms.phantom import Phantom
from phantoms.shapes import blob, box, ellipse

__all__ = [
    "Motion",
    "Phantom",
    "beating_ellipse",
    "blob",
    "box",
    "ellipse",
    "granular_sample",
    "moving_balls",
    "shepp_logan",
    "shift",
    "stretch",
    "turn",
    "two_squares",
]
