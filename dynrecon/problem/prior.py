"""A prior image, such as a dense scan from before the experiment. It is added to the problem as synthetic views."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dynrecon.problem.prior_source import EarlierResult, PlacedImage
from dynrecon.problem.problem import Problem
from dynrecon.problem.units import Units
from dynrecon.projection.projector import Projector
from dynrecon.scans.exposure import Exposure
from dynrecon.scans.geometry import Volume
from dynrecon.scans.scan import Scan
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import Indices, LazyArray
from dynrecon.utils.validation import validate_finite_array, validate_float, validate_real_array, validate_type

_MIN_VIEW_COUNT = 16
_MAX_RAY_COUNT = 1 << 25
_MAX_BOUNDARY_RATIO = 0.3  # the smallest mean of a lateral boundary, relative to the image's mean magnitude


@dataclass(frozen=True, eq=False)
class Prior:
    """An `image` of the entire sample, in attenuation per unit length, at `time`, which defaults to the scan's first.

    `image` may also be a `Scan` of the static sample, or a `Result`, whose last frame is used.
    `volume` defaults to the reconstruction's for an array, and otherwise to the field of view of the scan or result.
    The image acts as a dense scan with `weight` times the mean ray weight.
    """

    image: Any = field(repr=False)
    time: float | None = None
    volume: Volume | None = None
    weight: float = 1.0

    def __post_init__(self) -> None:
        image = self.image
        if not isinstance(image, Scan | EarlierResult):
            with np.errstate(over="ignore"):  # values that overflow float32 are rejected as infinite
                image = validate_real_array("prior.image", image).astype(np.float32)
            image = validate_finite_array("prior.image", image)
        if self.volume is not None:
            validate_type("prior.volume", self.volume, Volume, "a Volume")
        time = None if self.time is None else validate_float("prior.time", self.time)
        weight = validate_float("prior.weight", self.weight, greater_than=0)
        vars(self).update(image=image, time=time, weight=weight)

    def fill_defaults(self, volume: Volume, times: np.ndarray) -> Prior:
        """Return the prior with `volume` and `time` set, and validate it against the scan's `times`."""
        scan_volume = volume
        volume = self.volume or volume
        time = float(times.min()) if self.time is None else self.time
        if self.image.shape != volume.shape:
            raise InputError(
                f"prior.image has shape {self.image.shape}, but the volume has {volume.shape}. "
                "Pass the image's volume: Prior(image, volume=...)."
            )
        scan_duration = np.ptp(times)
        if max(times.min() - time, time - times.max()) > scan_duration:
            raise InputError(
                f"prior.time, {time:g}, is further from the scan than the scan's duration, {scan_duration:g}. "
                "If the sample did not move in that interval, omit time."
            )
        boundary_mean = min(self.image.take(index, axis).mean() for axis in (-2, -1) for index in (0, -1))
        if volume.ndim == 3 and volume.pixel_size < _measure_overhang(scan_volume, volume):
            boundary_mean = max(boundary_mean, self.image[0].mean(), self.image[-1].mean())
        limit = _MAX_BOUNDARY_RATIO * np.abs(self.image).mean()
        if boundary_mean > limit:
            raise InputError(
                f"prior.image is truncated: its mean on the boundary is {boundary_mean:g}, above the limit of "
                f"{limit:g}. Pass an image that contains the whole sample, with its volume: Prior(image, volume=...)."
            )
        return copy.replace(self, volume=volume, time=time)

    def _list_parts(self) -> list[PlacedImage]:
        """Return the images whose sum is the prior."""
        assert self.volume is not None
        return [(self.image, self.volume)]

    def append_views(self, problem: Problem, units: Units) -> Problem:
        """Return `problem` with instantaneous views of the prior image appended to the measured views."""
        measurements = problem.measurements
        measured_view_count = len(problem.times)
        view_count = _get_prior_view_count(measured_view_count, problem.geometry.detector_shape)
        angles = np.arange(view_count) * 2 * np.pi / view_count
        prior_projections = np.zeros((view_count, *problem.geometry.detector_shape), np.float32)
        for image, volume in self._list_parts():
            projector = Projector(problem.geometry, angles, volume.scale_lengths(1 / units.length))
            prior_projections += projector(image / units.attenuation) * measurements.unit
        if problem.detector_response is not None:
            recorded_projections = problem.detector_response(torch.from_numpy(prior_projections).to(problem.device))
            prior_projections = recorded_projections.detach().cpu().numpy()
        prior_weights = np.broadcast_to(self.weight * measurements.weight_unit, prior_projections.shape)
        measured_weights = measurements.weights
        if measured_weights is None:
            measured_weights = np.broadcast_to(1.0, measurements.projections.shape)
        combined_measurements = copy.replace(
            measurements,
            projections=_concatenate_views(measurements.projections, prior_projections),
            weights=_concatenate_views(measured_weights, prior_weights),
        )
        exposure = problem.exposure
        if exposure is not None:
            exposure = Exposure(np.pad(exposure.durations, (0, view_count)), np.pad(exposure.sweeps, (0, view_count)))
        local_view_indices = measured_view_count + np.arange(view_count)[problem.ranks.index :: problem.ranks.size]
        return copy.replace(
            problem,
            measurements=combined_measurements,
            angles=np.append(problem.angles, angles),
            times=np.append(problem.times, units.scale_times(np.full(view_count, self.time))),
            views=np.append(problem.views, local_view_indices),
            ray_count=problem.ray_count + prior_projections.size,
            exposure=exposure,
            prior_view_count=view_count,
        )


@dataclass(frozen=True, eq=False)
class RenderedPrior(Prior):
    """The image of a scan or a result. For a region it is coarse, and `corrections` add the detail there."""

    corrections: Sequence[PlacedImage] = field(default=(), repr=False)

    def _list_parts(self) -> list[PlacedImage]:
        return [*super()._list_parts(), *self.corrections]


def _measure_overhang(volume: Volume, prior_volume: Volume) -> float:
    """Return how far `volume` extends beyond `prior_volume` along the rotation axis."""
    return float(abs(volume.centre[0] - prior_volume.centre[0]) + volume.half_extent[0] - prior_volume.half_extent[0])


def _get_prior_view_count(measured_view_count: int, detector_shape: tuple[int, ...]) -> int:
    """Return the number of synthetic views. It is odd, so that no two of them are opposite."""
    max_count = min(2 * detector_shape[-1], _MAX_RAY_COUNT // math.prod(detector_shape))
    return max(min(measured_view_count, max_count), _MIN_VIEW_COUNT) | 1


def _concatenate_views(measured: Any, appended: np.ndarray) -> LazyArray:
    """Concatenate along the view axis, without reading `measured` into memory."""
    measured_count = measured.shape[0]

    def read_views(view_indices: Indices) -> np.ndarray:
        """`view_indices` are in ascending order."""
        is_measured = view_indices < measured_count
        chunks = [storage.read_rows(measured, view_indices[is_measured])] if is_measured.any() else []
        chunks.append(appended[view_indices[~is_measured] - measured_count])
        return np.concatenate(chunks)

    shape = (measured_count + len(appended), *measured.shape[1:])
    return LazyArray(shape, np.result_type(measured.dtype, appended.dtype), read_views)
