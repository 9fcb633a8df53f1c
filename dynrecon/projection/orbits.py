"""Conversion of per-view vectors to a geometry: a circular one if it fits them, and otherwise a `VectorBeam`."""

import numpy as np

from dynrecon.scans.geometry import ConeBeam, FanBeam, Floats, Geometry, ParallelBeam, VectorBeam, ViewVectors
from dynrecon.utils.errors import InputError

_FIT_TOLERANCE = 0.01  # in cells
_MIN_OFFSET_FRACTION = 1e-4  # of that tolerance; a smaller detector offset is rounding error
_CIRCULARITY_TOLERANCE = 0.05  # in radians, or as a fraction of the source's distance
_MAX_AXIAL_SOURCE_RANGE = 4  # in cells


def to_image_axes(points: Floats) -> Floats:
    """Convert (x, y) to (-y, x), or (x, y, z) to (z, -y, x)."""
    signs = [1, -1, 1][: points.shape[-1]]
    return (points * signs)[..., ::-1].copy()


def to_world_axes(points: Floats) -> Floats:
    """Invert `to_image_axes`."""
    signs = [1, -1, 1][: points.shape[-1]]
    return points[..., ::-1] * signs


def get_column_directions(views: ViewVectors) -> Floats:
    """Return the direction of increasing column index, for a circular geometry at the azimuths of `views`."""
    detector_ndim = views.steps.shape[1]
    return ParallelBeam((1,) * detector_ndim).get_view_vectors(views.azimuths).steps[:, -1]


def is_nearly_circular(views: ViewVectors) -> bool:
    """Return whether all `views` are nearly rotations of one view about the axis, with the detector facing the axis."""
    unrotated_views = views.rotate(-views.azimuths)
    sources = unrotated_views.source
    pitches = np.linalg.norm(unrotated_views.steps, axis=2, keepdims=True)
    expected_axes = np.delete(np.eye(sources.shape[1]), -2, axis=0)
    is_aligned = np.abs(np.abs(unrotated_views.steps / pitches) - expected_axes).max() < _CIRCULARITY_TOLERANCE
    if views.parallel:
        return bool(is_aligned and np.abs(sources[:, :-2]).max(initial=0) < _CIRCULARITY_TOLERANCE)
    relative_source_range = np.ptp(sources, axis=0) / np.linalg.norm(sources[0])
    is_planar = np.ptp(sources[:, :-2], axis=0).max(initial=0) < _MAX_AXIAL_SOURCE_RANGE * pitches.max()
    return bool(is_aligned and is_planar and relative_source_range.max() < _CIRCULARITY_TOLERANCE)


def fit_geometry(cells: tuple[int, ...], views: ViewVectors) -> tuple[Geometry, Floats]:
    """Return the simplest geometry that has the rays of `views`, and the angle of each view."""
    pitch = np.median(np.linalg.norm(views.steps, axis=2), axis=0)
    if not (pitch > 0).all():
        raise InputError(f"The detector's cells have no size: the median lengths of its steps are {pitch.tolist()}.")
    if views.parallel:  # the sign of a ray's direction is arbitrary: choose it so that columns increase to the right
        handedness = views.source[:, -1] * views.steps[:, -1, -2] - views.source[:, -2] * views.steps[:, -1, -1]
        directions = views.source * np.where(handedness < 0, -1, 1)[:, None]
        views = ViewVectors(directions, views.centre, views.steps, views.parallel)
    poses = ViewVectors(views.source, views.centre, views.steps / pitch[:, None], views.parallel).to_poses()
    vector_beam = VectorBeam(cells, tuple(pitch), poses, views.parallel)  # type: ignore[arg-type]
    unrotated_views = vector_beam.get_view_vectors(vector_beam.angles).rotate(-views.azimuths)
    circular_geometry = _fit_circular_geometry(vector_beam, unrotated_views)
    if circular_geometry is None:
        return vector_beam, vector_beam.angles
    return circular_geometry, views.azimuths


def _fit_circular_geometry(vector_beam: VectorBeam, views: ViewVectors) -> Geometry | None:
    """Return the circular geometry whose view at angle 0 equals each of `views`, or None if there is none."""
    source_origin = np.median(views.source[:, -2])
    detector_position, offset = np.median(views.centre[:, -2:], axis=0)
    tolerance = _FIT_TOLERANCE * vector_beam.pitch.min()
    if abs(offset) < _MIN_OFFSET_FRACTION * tolerance:
        offset = 0.0

    geometry: Geometry
    if vector_beam.parallel:
        geometry = ParallelBeam(vector_beam.cells, vector_beam.cell_size, offset)
        distances_along_rays = (views.centre * views.source).sum(1, keepdims=True)
        centres = views.centre - distances_along_rays * views.source
        views = ViewVectors(views.source, centres, views.steps, views.parallel)
    elif source_origin > 0:
        geometry_class = FanBeam if vector_beam.ndim == 2 else ConeBeam
        origin_detector = max(-detector_position, 0)
        geometry = geometry_class(vector_beam.cells, vector_beam.cell_size, source_origin, origin_detector, offset)
    else:
        return None

    # Each vector's error is scaled to the displacement that it causes at the detector's edge.
    detector_width = vector_beam.pitch.max() * max(vector_beam.detector_shape)
    source_scale = detector_width if vector_beam.parallel else 1
    error_scales = np.array([source_scale, 1, *np.divide(vector_beam.detector_shape, 2)])[:, None]
    errors = np.abs(views.to_poses() - geometry.get_view_vectors([0]).to_poses()) * error_scales
    return geometry if errors.max() < tolerance else None
