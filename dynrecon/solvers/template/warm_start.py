"""A template and a spline motion that approximate any other model."""

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.ensemble import get_motion_model
from dynrecon.models.keyframe_model import KeyframeModel
from dynrecon.models.rescaled import RescaledModel
from dynrecon.models.spline_motion import SplineMotion
from dynrecon.models.template_model import TemplateModel, allocate_voxels, fill_border, get_interior
from dynrecon.models.tracking import track_points
from dynrecon.problem.model_protocol import Model
from dynrecon.projection.warp import apply_matrices
from dynrecon.scans.geometry import Volume, make_grid_points
from dynrecon.solvers.template.selection import KEYFRAMES

_POINTS_PER_CELL = 1.5
_PROBE_SIZE = 8


def has_motion(model: Model, domain: Volume) -> bool:
    return bool(model.velocity(domain.resampled(_PROBE_SIZE), 0.5).any())


def _unwrap_model(initial: Model | None) -> object:
    return get_motion_model(initial.model if isinstance(initial, RescaledModel) else initial)


def is_unchanging_template(initial: Model) -> bool:
    return isinstance(model := _unwrap_model(initial), TemplateModel) and model.change is None


def get_fit_name(initial: Model | None) -> str:
    """Return the name of the fit that continues `initial`, if `Template` made it, and otherwise an empty string."""
    model = _unwrap_model(initial)
    if isinstance(model, TemplateModel):
        return "motion" if model.motion.coefficients.any() else "change"
    return KEYFRAMES if isinstance(model, KeyframeModel) else ""


def get_reference_time(motion: SplineMotion) -> float:
    """Return the time at which the offsets vanish."""
    return float(np.median(motion.knot_times))


def sample_voxels(model: Model, volume: Volume, time: float, device: torch.device) -> Tensor:
    voxels = allocate_voxels(volume, device)
    get_interior(voxels).copy_(model.image(Volume(volume.shape, volume.pixel_size), time).clamp_min(0))
    fill_border(voxels)
    return voxels


def fit_coefficients(model: Model, motion: SplineMotion) -> Tensor:
    """Return the coefficients, shaped like those of `motion`, that best fit the paths of the material in `model`."""
    axes = zip(motion.domain.half_extent, motion.cell_counts, strict=True)
    positions = [np.linspace(-half, half, round(_POINTS_PER_CELL * count) + 4) for half, count in axes]
    points = torch.from_numpy(make_grid_points(positions)).to(motion.coefficients)
    knots = np.arange(len(motion.knot_times))
    times = np.interp(np.linspace(0, knots[-1], len(knots) + 4), knots, motion.knot_times)
    offsets = []
    for time in times.tolist():
        _, reference_points = track_points(model, motion.domain, points, [time, get_reference_time(motion)])
        offsets.append((reference_points - points).movedim(-1, 0))
    inverses = [torch.linalg.pinv(axis.basis) for axis in motion.get_axes(positions)]
    return torch.tensordot(
        torch.linalg.pinv(motion.get_time_basis(times)), apply_matrices(torch.stack(offsets), inverses), 1
    )
