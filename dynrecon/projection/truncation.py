"""The size of a sample that is wider than the field of view."""

import math

_MAX_WIDTH_RATIO = 2.5  # material farther out changes the image by little more than a constant


def estimate_width_ratio(edge_projection: float, central_projection: float) -> float:
    """Return the sample's width over the field of view's, for the uniform cylinder that has these line integrals."""
    if edge_projection <= 0:
        return 1.0
    if edge_projection >= central_projection:
        return _MAX_WIDTH_RATIO
    return min(1 / math.sqrt(1 - (edge_projection / central_projection) ** 2), _MAX_WIDTH_RATIO)
