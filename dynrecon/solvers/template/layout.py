"""The extent of a level's arrays, which depends on the motion found before it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.findings import MATERIAL_THRESHOLD
from dynrecon.models.spline_motion import SplineMotion
from dynrecon.models.template_model import TemplateModel
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.solvers.template.level_plan import LevelPlan

_MAX_BIN_MOTION = 0.4  # voxels, among the views that share a frame
_MIN_TIME_BIN_COUNT = 64
_MAX_TIME_BIN_COUNT = 128  # or half the resolution, if that is more
_PROBE_SIZE = 24  # points along the longest axis, at which the motion is measured
_SPEED_QUANTILE = 0.98
_MAX_MARGIN = 0.25  # of the domain's half extent


class LevelLayout(NamedTuple):
    """A level covers the whole domain and detector, or one slab of the domain and the rows that see it."""

    template_volume: Volume
    frame_volume: Volume
    rows: range  # of the detector's first axis
    time_bin_count: int

    def to_tensor(self) -> Tensor:
        volumes = [(volume.pixel_size, volume.centre[0], *volume.shape) for volume in self[:2]]
        values = [self.rows.start, self.rows.stop, self.time_bin_count, *volumes[0], *volumes[1]]
        return torch.tensor(values, dtype=torch.float64)

    @classmethod
    def from_array(cls, values: Floats) -> LevelLayout:
        first_row, last_row, time_bin_count = values[:3].astype(int).tolist()
        template_volume, frame_volume = (
            Volume(tuple(map(int, shape)), pixel_size, [height] + [0.0] * (len(shape) - 1))
            for pixel_size, height, *shape in values[3:].reshape(2, -1).tolist()
        )
        return cls(template_volume, frame_volume, range(first_row, last_row), time_bin_count)


def make_layout(plan: LevelPlan, time_bin_count: int, margins: Floats | float = 0.0) -> LevelLayout:
    """Cover the whole domain, with a template that is extended by `margins` on both sides of each axis."""
    volume = plan.volume.resampled(round(plan.oversampling * max(plan.volume.shape)))
    margin_sizes = np.round(np.divide(margins, volume.pixel_size)).astype(int)
    return LevelLayout(volume.pad(margin_sizes), plan.volume, range(plan.geometry.detector_shape[0]), time_bin_count)


def _count_signal_bins(motion: SplineMotion) -> int:
    return 0 if motion.signal is None else len(motion.signal)


def make_initial_layout(plan: LevelPlan, is_dynamic: bool, motion: SplineMotion | None = None) -> LevelLayout:
    bin_count = max(_MIN_TIME_BIN_COUNT, 0 if motion is None else _count_signal_bins(motion))
    return make_layout(plan, bin_count if is_dynamic else 1)


def get_probe(model: TemplateModel) -> tuple[Volume, Floats]:
    """Return a coarse lattice and times that resolve the motion."""
    return model.motion.domain.resampled(_PROBE_SIZE), np.linspace(
        0, 1, 2 * len(model.motion.knot_times) + 16 * (model.motion.signal is not None)
    )


def plan_layout(plan: LevelPlan, model: TemplateModel, is_dynamic: bool) -> LevelLayout:
    """Give the template room for the material that crosses the domain's faces, and the frames enough time bins."""
    if not is_dynamic:
        return make_layout(plan, 1)
    probe, times = get_probe(model)
    is_material = torch.stack([model.image(probe, time) for time in times]) > MATERIAL_THRESHOLD
    if not is_material.any():
        return make_layout(plan, _MIN_TIME_BIN_COUNT)

    speeds = model.motion.evaluate_velocities(probe.centres(), times)[is_material].norm(dim=1).nan_to_num()
    path_length = float(speeds.quantile(_SPEED_QUANTILE)) * plan.resolution / 2
    max_bin_count = max(_MAX_TIME_BIN_COUNT, plan.resolution / 2, 4 * _count_signal_bins(model.motion))
    time_bin_count = math.ceil(np.clip(path_length / _MAX_BIN_MOTION, _MIN_TIME_BIN_COUNT, max_bin_count))

    points = torch.from_numpy(probe.get_points()).to(speeds)
    positions = (points + model.motion.evaluate_offsets(probe.centres(), times)[0])[is_material]
    extents = positions.nan_to_num().abs().amax(0).cpu().numpy() + probe.pixel_size / 2
    margins = (extents - probe.half_extent).clip(0, _MAX_MARGIN * model.motion.domain.half_extent)
    return make_layout(plan, time_bin_count, margins)


def get_covering_slab(volume: Volume, lower: float, upper: float) -> Volume:
    """Return the slices of a centred `volume` that overlap the heights from `lower` to `upper`: at least one."""
    size = volume.shape[0]
    start = int(np.clip(math.floor(lower / volume.pixel_size + size / 2), 0, size - 1))
    stop = int(np.clip(math.ceil(upper / volume.pixel_size + size / 2), start + 1, size))
    return volume.crop(slice(start, stop))
