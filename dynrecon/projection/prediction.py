"""Prediction of views from a rendered model, averaged over each view's exposure."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.projection.frame_projector import get_default_rays_per_cell
from dynrecon.projection.projector import Projector
from dynrecon.projection.rendering import split_into_slabs
from dynrecon.scans.exposure import Exposure
from dynrecon.scans.geometry import Floats, Geometry, Volume
from dynrecon.scans.scan import Scan
from dynrecon.utils.chunks import get_chunk_slices, split_into_chunks

type ImageRenderer = Callable[[Volume, float], Tensor]

# Pixels along the longest axis, by ndim. Above this, oversampling does not improve a network's projections.
_MAX_OVERSAMPLED_SIZE = {2: 512, 3: 96}
_PIXEL_CHUNK_SIZE = 1 << 20
_RAY_CHUNK_SIZE = 1 << 23


class ScanExposure(NamedTuple):
    """The angle, time, exposure time and sweep of each view of a fly scan, in the user's units."""

    angles: Floats
    times: Floats
    durations: Floats
    sweeps: Floats

    @classmethod
    def from_scan(cls, scan: Scan) -> ScanExposure | None:
        """Return None if the views of `scan` are instantaneous."""
        exposure = scan.get_exposure()
        return None if exposure is None else cls(scan.angles, scan.times, exposure.durations, exposure.sweeps)

    def to_dict(self) -> dict[str, Floats]:
        """Return the arrays under their stored keys."""
        return {"angles": self.angles, "times": self.times, "durations": self.durations, "sweeps": self.sweeps}

    @classmethod
    def from_dict(cls, arrays: dict[str, Floats]) -> ScanExposure:
        return cls(arrays["angles"], arrays["times"], arrays["durations"], arrays["sweeps"])

    def find_exposure(self, angles: Floats, times: Floats) -> Exposure:
        """Return, for each requested view, the exposure of the scan's nearest view: by time, and then by angle."""
        if np.array_equal(angles, self.angles) and np.array_equal(times, self.times):
            return Exposure(self.durations, self.sweeps)  # also exact for views that share an angle and a time
        view_indices = [self._find_nearest_view(angle, time) for angle, time in zip(angles, times, strict=True)]
        return Exposure(self.durations[view_indices], self.sweeps[view_indices])

    def _find_nearest_view(self, angle: float, time: float) -> int:
        time_distances = np.abs(self.times - time)
        candidate_indices = np.flatnonzero(time_distances == time_distances.min())
        return int(candidate_indices[np.abs(self.angles[candidate_indices] - angle).argmin()])


def get_projection_volume(model: object, domain: Volume) -> Volume:
    """Return `domain`, oversampled by the `oversampling_factor` of `model` if it has one."""
    size = max(domain.shape)
    oversampled_size = min(getattr(model, "oversampling_factor", 1) * size, _MAX_OVERSAMPLED_SIZE[domain.ndim])
    return domain.resampled(oversampled_size) if oversampled_size > size else domain


def split_image(model: Any, volume: Volume) -> list[tuple[ImageRenderer, Volume]]:
    """Return images whose sum is that of `model` on `volume`. A model may define cheaper parts than that image."""
    return model.split_image(volume) if hasattr(model, "split_image") else [(model.image, volume)]


def predict_model_views(
    model: object,
    volume: Volume,
    geometry: Geometry,
    angles: Floats,
    times: Floats,
    exposure: Exposure | None,
    use_slabs: bool = False,
) -> Tensor:
    """Return `predict_views` of the image of `model`."""
    parts = (predict_views(*part, geometry, angles, times, exposure, use_slabs) for part in split_image(model, volume))
    return functools.reduce(lambda total, part: total.to(part) + part, parts)


def predict_views(
    render_image: ImageRenderer,
    volume: Volume,
    geometry: Geometry,
    angles: Floats,
    times: Floats,
    exposure: Exposure | None,
    use_slabs: bool = False,
) -> Tensor:
    """Return differentiable (views, *detector) line integrals in scaled units, each the mean over its `exposure`.

    Times are clamped to [0, 1], and each distinct time is rendered once, so a static model costs one frame.
    With `use_slabs`, a large frame is rendered and projected one slab at a time.
    """
    if exposure is None:
        sample_angles = angles[:, None]
        sample_times = times[:, None]
    else:
        sample_count = exposure.get_sample_count(max(volume.shape))
        sample_angles, sample_times = exposure.get_exposure_samples(angles, times, sample_count)
    samples_per_view = sample_times.shape[1]
    slabs = [slab for _, slab in split_into_slabs(volume)] if use_slabs else [volume]
    rays_per_cell = get_default_rays_per_cell(geometry, volume)

    projections = None
    for slab in slabs:
        for frames, frame_indices, sample_indices in _render_frames(render_image, slab, sample_times.ravel(), geometry):
            projector = Projector(geometry, sample_angles.ravel()[sample_indices], slab, rays_per_cell)
            pair_indices = torch.arange(len(sample_indices), device=frames.device)
            operator = projector.get_paired_operator(frame_indices, pair_indices, len(frames))
            if projections is None:
                projections = frames.new_zeros(len(angles), *geometry.detector_shape)
            view_indices = torch.from_numpy(sample_indices // samples_per_view).to(frames.device)
            projections.index_add_(0, view_indices, operator(frames), alpha=1 / samples_per_view)
    assert projections is not None
    return projections


def _render_frames(
    render_image: ImageRenderer, volume: Volume, times: Floats, geometry: Geometry
) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
    """Yield chunks of (frames, sorted indices into the frames, the corresponding indices into `times`)."""
    frame_times, frame_indices = np.unique(times.clip(0, 1), return_inverse=True)
    order = np.argsort(frame_indices, kind="stable")
    for chunk in get_chunk_slices((len(frame_times), math.prod(volume.shape)), _PIXEL_CHUNK_SIZE):
        frames = torch.stack([render_image(volume, time).float() for time in frame_times[chunk].tolist()])
        start, stop = np.searchsorted(frame_indices[order], [chunk.start, chunk.stop])
        for time_indices in split_into_chunks(order[start:stop], geometry.detector_shape, _RAY_CHUNK_SIZE):
            yield frames, torch.from_numpy(frame_indices[time_indices] - chunk.start).to(frames.device), time_indices
