"""The division of the last level into overlapping slabs along z, for a volume whose solver does not fit the memory."""

import math

import numpy as np
import torch

from dynrecon.models.template_model import TEMPLATE_BORDER, TemplateModel, allocate_voxels, fill_border, get_interior
from dynrecon.problem.problem import Problem
from dynrecon.projection.rays import Beam
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.solvers.template.layout import LevelLayout, get_covering_slab, get_probe, make_layout
from dynrecon.solvers.template.level_plan import LevelPlan
from dynrecon.utils.memory import check_memory, get_free_memory

_OVERLAP = 4  # voxels on each side of a slab's core
_PROBE_VIEW_COUNT = 32
_PROBE_COLUMN_COUNT = 9
_EXPECTED_MOTION = 0.1  # of the domain's half height, for planning before the motion is known
_MIN_CORE_SIZE = 8  # slices
_FIXED_BYTES = 1 << 28
_WINDOW_SIZE_RANGE = (2, 32)  # keyframes
_HINT = "Pass a volume with fewer voxels, or reconstruct fewer detector rows."


def estimate_level_bytes(layout: LevelLayout, has_change: bool) -> int:
    """Count each array of the template with its gradient and two moments, a frame, and the temporaries."""
    template_count = 4 * 4 + 3 if has_change else 4
    return 4 * (template_count * math.prod(layout.template_volume.shape) + 2 * math.prod(layout.frame_volume.shape))


def _get_free_bytes(problem: Problem) -> int:
    return min(problem.ranks.all_gather(get_free_memory(problem.device))) - _FIXED_BYTES


def plan_window_size(problem: Problem, plan: LevelPlan) -> int:
    """Return the number of keyframes that are solved together: as many as fit half the free memory, within limits."""
    keyframe_bytes = estimate_level_bytes(make_layout(plan, 1), has_change=False)
    size = int(np.clip(_get_free_bytes(problem) / 2 / keyframe_bytes, *_WINDOW_SIZE_RANGE))
    check_memory(problem.device, size * keyframe_bytes + _FIXED_BYTES, "Template, with keyframes,", _HINT)
    return size


def _compute_row_heights(plan: LevelPlan, angles: Floats) -> tuple[Floats, Floats]:
    """Return the lowest and highest z of each detector row's rays within the domain."""
    row_count, column_count = plan.geometry.detector_shape
    view_indices = np.random.default_rng(0).permutation(len(angles))[:_PROBE_VIEW_COUNT]
    rows = torch.arange(row_count, dtype=torch.float64) - (row_count - 1) / 2
    columns = torch.linspace(-column_count / 2, column_count / 2, _PROBE_COLUMN_COUNT, dtype=torch.float64)
    rays = Beam(plan.geometry, angles[view_indices]).get_rays(slice(None), torch.cartesian_prod(rows, columns)[None])
    entries, lengths = rays.intersect_box(torch.from_numpy(plan.volume.half_extent))
    heights = rays.origins[..., 0] + torch.stack([entries, entries + lengths]) * rays.directions[..., 0]
    heights = heights.unflatten(2, (row_count, -1))
    return heights.amin((0, 1, 3)).numpy(), heights.amax((0, 1, 3)).numpy()


def get_core(volume: Volume, slab_index: int, slab_count: int) -> range:
    """Return the template's slices that a slab is responsible for."""
    return range(slab_index * volume.shape[0] // slab_count, (slab_index + 1) * volume.shape[0] // slab_count)


def _restrict_layout(
    layout: LevelLayout, core: range, row_heights: tuple[Floats, Floats], max_offset: float
) -> LevelLayout:
    """Keep the rows that see `core` at any time, the frames' slices that they cross, and the material in those."""
    template_volume, frame_volume, _, time_bin_count = layout
    lower, upper = (np.array([core.start, core.stop]) - template_volume.shape[0] / 2) * template_volume.pixel_size
    margin = max_offset + _OVERLAP * frame_volume.pixel_size
    lowest, highest = row_heights
    distances = np.maximum(lowest - (upper + margin), (lower - margin) - highest)
    row_indices = np.flatnonzero(distances <= max(0, distances.min()))
    rows = slice(row_indices[0], row_indices[-1] + 1)
    frame_lower = lowest[rows].min() - frame_volume.pixel_size
    frame_upper = highest[rows].max() + frame_volume.pixel_size
    return LevelLayout(
        get_covering_slab(template_volume, min(frame_lower - margin, lower), max(frame_upper + margin, upper)),
        get_covering_slab(frame_volume, frame_lower, frame_upper),
        range(rows.start, rows.stop),
        time_bin_count,
    )


def plan_slab_layout(
    problem: Problem, plan: LevelPlan, layout: LevelLayout, model: TemplateModel, core: range
) -> LevelLayout:
    probe, times = get_probe(model)
    max_offset = float(model.motion.evaluate_offsets(probe.centres(), times)[0][..., 0].abs().max())
    return _restrict_layout(layout, core, _compute_row_heights(plan, problem.angles), max_offset)


def count_trial_levels(problem: Problem, plans: list[LevelPlan]) -> int:
    """Return how many of the levels before the last fit the free memory: at least one."""
    free_bytes = _get_free_bytes(problem)
    return max(1, sum(estimate_level_bytes(make_layout(plan, 1), True) <= free_bytes for plan in plans[:-1]))


def plan_slab_count(problem: Problem, plan: LevelPlan, slab_count: int | None, has_change: bool) -> int:
    """Return the fewest slabs that fit the free memory, unless `slab_count` is given. Refuse a job that cannot fit."""
    free_bytes = _get_free_bytes(problem)
    layout = make_layout(plan, 1)
    level_bytes = estimate_level_bytes(layout, has_change)
    if slab_count == 1 or (slab_count is None and (level_bytes <= free_bytes or problem.volume.ndim == 2)):
        check_memory(problem.device, level_bytes + _FIXED_BYTES, "Template", _HINT)
        return 1

    volume = layout.template_volume
    result_bytes = 4 * (4 if has_change else 1) * math.prod(volume.shape)  # on the host
    check_memory(torch.device("cpu"), result_bytes + _FIXED_BYTES, "The result of Template", _HINT)
    if slab_count is not None:
        return min(slab_count, volume.shape[0])
    reserved_bytes = result_bytes if problem.device.type == "cpu" else 0
    row_heights = _compute_row_heights(plan, problem.angles)
    max_offset = 0.0 if problem.is_static else _EXPECTED_MOTION * problem.volume.half_extent[0]
    for candidate_count in range(2, max(2, volume.shape[0] // _MIN_CORE_SIZE) + 1):
        cores = (get_core(volume, index, candidate_count) for index in range(candidate_count))
        layouts = (_restrict_layout(layout, core, row_heights, max_offset) for core in cores)
        slab_bytes = max(estimate_level_bytes(slab_layout, has_change) for slab_layout in layouts)
        if slab_bytes + reserved_bytes <= free_bytes:
            break
    check_memory(problem.device, slab_bytes + reserved_bytes + _FIXED_BYTES, "Template, even in slabs,", _HINT)
    return candidate_count


def _get_first_slice(volume: Volume, slab: Volume) -> int:
    return round((slab.centres()[0][0] - volume.centres()[0][0]) / volume.pixel_size)


def extract_slab(model: TemplateModel, slab: Volume, device: torch.device) -> TemplateModel:
    """Return the model with a copy of its arrays in `slab`."""
    start = _get_first_slice(model.volume, slab)
    slices = slice(start, start + slab.shape[0] + 2 * TEMPLATE_BORDER)
    return model.replace_arrays((allocate_voxels(slab, device).copy_(array[slices]) for array in model.arrays), slab)


def insert_core(model: TemplateModel, slab_model: TemplateModel, core: range) -> None:
    """Copy the slices `core` of the template from `slab_model`, and the motion there."""
    size = model.volume.shape[0]
    heights = model.motion.get_node_positions()[0, :, 0, 0]
    node_slices = (heights / model.volume.pixel_size + size / 2).clamp(0, size - 1)
    is_in_core = (node_slices >= core.start) & (node_slices < core.stop)
    model.motion.coefficients[:, :, is_in_core] = slab_model.motion.coefficients.cpu()[:, :, is_in_core]
    start = _get_first_slice(model.volume, slab_model.volume)
    for array, slab_array in zip(model.arrays, slab_model.arrays, strict=True):
        get_interior(array)[core.start : core.stop] = get_interior(slab_array)[core.start - start : core.stop - start]
        fill_border(array)
