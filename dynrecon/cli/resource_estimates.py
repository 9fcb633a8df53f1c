"""Approximate time, memory and disk requirements of a run. Those that `dynrecon info` prints need no torch."""

import math
import os
from typing import NamedTuple

import numpy as np
import psutil

import dynrecon as dr
from dynrecon.problem import frame_selection, region_plan, size_estimates
from dynrecon.projection.footprints import DetectorWindows
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.scans.scan import Scan

_FLOAT32_BYTES = 4
_LIBRARY_BYTES = 0.6 * 2**30  # the resident memory of the imported libraries
_SIDECAR_BYTES = 2**24  # the summary figure and the HTML report
_MAX_NETWORK_ARRAY_BYTES = 2**30  # the networks' ray pool and lattices
# The default method holds the template, its gradient and two moments, and a frame with its temporaries.
_TEMPLATE_VOLUME_COUNT = 7  # float32 arrays of the volume's size, with the template's margins
_CHANGING_TEMPLATE_COUNT = 20  # arrays of the template's size
_TEMPLATE_ARRAY_COUNT = 4  # in a result: the voxels, and a change's amounts, start times and end times
_MAX_TEMPLATE_OVERSAMPLING = 1.5
_OVERSAMPLED_VOXEL_COUNT = 2**23  # a template is finer than the volume up to this size
_TEMPLATE_BASE_BYTES = 0.5 * 2**30
_TEMPLATE_SECONDS_PER_VOXEL_AND_VIEW = 50e-9  # on one CPU thread, at an effort of 1
_TEMPLATE_FIXED_SECONDS = {2: 40, 3: 100}  # of the first levels and the selection among fits, by ndim
_MIN_COVERED_FRACTION = 0.9  # of the field of view, by a volume that is taken to contain the sample
_TYPICAL_MOTION_FRACTION = 0.25  # of the largest margin for motion around a region


class MemoryEstimate(NamedTuple):
    template_bytes: float
    network_bytes: float
    grid_bytes: float


def get_projection_bytes(scan: Scan) -> int:
    """Return the size of the projections and their weights, if any, as float32."""
    array_count = 1 if scan.weights is None else 2
    return _FLOAT32_BYTES * math.prod(scan.projections.shape) * array_count


def _get_image_bytes(volume: Volume) -> int:
    return _FLOAT32_BYTES * math.prod(volume.shape)


def _get_template_bytes(volume: Volume) -> int:
    voxel_count = math.prod(volume.shape)
    oversampled_count = min(voxel_count * _MAX_TEMPLATE_OVERSAMPLING**volume.ndim, _OVERSAMPLED_VOXEL_COUNT)
    return _FLOAT32_BYTES * max(voxel_count, round(oversampled_count))


def get_thread_count() -> int:
    """Return the CPU threads that a run can use: one for each available core, or fewer if OMP_NUM_THREADS says so."""
    thread_limits = [psutil.cpu_count(logical=False), os.process_cpu_count()]
    if (requested_count := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        thread_limits.append(int(requested_count))
    return min(filter(None, thread_limits), default=1)


def _list_fitted_volumes(scan: Scan, volume: Volume) -> list[Volume]:
    """Return the volume of each fit, if the sample fills the field of view. A region has a coarse and a fine one."""
    field_of_view = scan.geometry.default_volume()
    if (volume.half_extent >= _MIN_COVERED_FRACTION * field_of_view.half_extent).all():
        return [volume]
    covering_volume = volume.cover_from_origin()
    missing_counts = (field_of_view.half_extent - covering_volume.half_extent) / volume.pixel_size
    domain = covering_volume.pad(np.ceil(missing_counts).clip(0))
    coarse_volume = region_plan.plan_coarse_volume(volume, domain, scan.geometry)
    if coarse_volume is None:
        return [domain]
    margin = region_plan.MIN_MARGIN + round(_TYPICAL_MOTION_FRACTION * region_plan.get_max_motion_margin(volume))
    return [coarse_volume, region_plan.plan_fine_volume(volume, domain, margin)]


def estimate_template_seconds(scan: Scan, volume: Volume, thread_count: int) -> float:
    volumes = _list_fitted_volumes(scan, volume)
    voxel_count = sum(math.prod(fitted_volume.shape) for fitted_volume in volumes)
    fixed_seconds = len(volumes) * _TEMPLATE_FIXED_SECONDS[volume.ndim]
    return fixed_seconds + _TEMPLATE_SECONDS_PER_VOXEL_AND_VIEW * voxel_count * len(scan) / thread_count


def estimate_memory(scan: Scan, volume: Volume) -> MemoryEstimate:
    *coarse_volumes, volume = _list_fitted_volumes(scan, volume)
    ray_count = math.prod(scan.projections.shape)
    if coarse_volumes:
        angles = scan.angles[:, None]
        ray_count = len(scan) * math.prod(DetectorWindows.cover_volume(scan.geometry, angles, volume).shape)
    volume = max([volume, *coarse_volumes], key=_get_image_bytes)
    frame_count = frame_selection.get_grid_frame_count(scan.times, volume)
    array_bytes = size_estimates.estimate_grid_bytes(ray_count, frame_count, volume)
    is_small = math.prod(volume.shape) <= _OVERSAMPLED_VOXEL_COUNT  # then it always has the arrays of a change
    change_bytes = is_small * _CHANGING_TEMPLATE_COUNT * _get_template_bytes(volume)
    return MemoryEstimate(
        template_bytes=_TEMPLATE_BASE_BYTES + max(_TEMPLATE_VOLUME_COUNT * _get_image_bytes(volume), change_bytes),
        network_bytes=_LIBRARY_BYTES + min(array_bytes, _MAX_NETWORK_ARRAY_BYTES),
        grid_bytes=_LIBRARY_BYTES + array_bytes,
    )


def estimate_output_bytes(
    scan: Scan, volume: Volume, times: Floats | None, representation: dr.Representation | None
) -> float:
    """Return the total size of the frames stored at `times`, the model (unless it is a network) and the sidecars."""
    stored_volume = volume
    if times is None:
        times = frame_selection.get_stored_times(np.unique(scan.times), volume, len(scan))
        stored_volume = frame_selection.get_stored_volume(volume, len(times))
    frame_bytes = len(times) * size_estimates.get_frame_bytes(stored_volume)
    volumes = _list_fitted_volumes(scan, volume)
    model_bytes = sum(_estimate_model_bytes(scan, fitted_volume, representation) for fitted_volume in volumes)
    return frame_bytes + model_bytes + _SIDECAR_BYTES


def _estimate_model_bytes(scan: Scan, volume: Volume, representation: dr.Representation | None) -> int:
    from dynrecon.representations.direct import select_window_centres

    match representation:
        case dr.FBP() | dr.SIRT():
            window_size = min(representation.window or len(scan), len(scan))
            return len(select_window_centres(scan.times, window_size)) * _get_image_bytes(volume)
        case dr.Grid():
            frame_bytes = size_estimates.get_frame_bytes(volume) if representation.motion else _get_image_bytes(volume)
            return frame_selection.get_grid_frame_count(scan.times, volume, representation.motion) * frame_bytes
        case None | dr.Template():
            return _TEMPLATE_ARRAY_COUNT * _get_template_bytes(volume)
    return 0
