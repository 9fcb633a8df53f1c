"""Conversion of a user's scan to a scaled problem."""

import copy
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from dynrecon.objective.data_terms import Poisson
from dynrecon.objective.terms import Objective
from dynrecon.problem.measurements import Measurements
from dynrecon.problem.prior import Prior
from dynrecon.problem.problem import Problem
from dynrecon.problem.scan_statistics import estimate_scan_statistics
from dynrecon.problem.support import Support, validate_support
from dynrecon.problem.units import Units, plan_pauses
from dynrecon.scans.detector_response import validate_detector_response
from dynrecon.scans.geometry import Volume
from dynrecon.scans.scan import Scan, iterate_validated_chunks
from dynrecon.utils import storage
from dynrecon.utils.distributed import Ranks
from dynrecon.utils.errors import InputError
from dynrecon.utils.lazy_array import LazyArray


class PreparedProblem(NamedTuple):
    problem: Problem
    units: Units
    checksums: list[int]  # of each rank's views
    support: Support | None  # not yet in `problem`, whose volume may be too large for a mask


class _ViewSummary(NamedTuple):
    """The result of one pass over a rank's views."""

    view_indices: np.ndarray  # the views with nonzero weight
    ray_count: int  # the rays with nonzero weight
    weight_sum: float
    max_magnitude: float  # of the projections
    checksum: int


def prepare_problem(
    scan: Scan,
    volume: Volume,
    device: torch.device,
    ranks: Ranks,
    support: Any = None,
    prior: Prior | None = None,
    user_objective: Objective | None = None,
    **settings: Any,
) -> PreparedProblem:
    """Return `scan` in scaled units, and those units. `settings` are passed to `Problem` unchanged."""
    user_objective = user_objective or Objective()
    if isinstance(user_objective.data, Poisson):
        scan = _convert_weights_to_mask(scan)
    if scan.detector_response is not None and device.type != "cpu":  # `Scan` has validated it on the CPU
        validate_detector_response(scan.detector_response, scan.geometry.detector_shape, device)
    support_mask = None if support is None else validate_support(support, volume).to(device)
    if prior is not None:
        prior = prior.fill_defaults(volume, scan.times)

    local_view_indices = np.sort(np.argsort(scan.times, kind="stable")[ranks.index :: ranks.size])
    summaries = ranks.run_on_each(lambda: _summarise_views(scan, local_view_indices))
    ray_counts = [summary.ray_count for summary in summaries]
    if not any(ray_counts):
        raise InputError("The scan is empty: all its weights are 0.")
    if not all(ray_counts):
        raise InputError(f"The scan has too few views with nonzero weight for {ranks.size} ranks.")
    view_indices = summaries[ranks.index].view_indices
    mean_weight = sum(summary.weight_sum for summary in summaries) / math.prod(scan.projections.shape)
    max_magnitude = max(summary.max_magnitude for summary in summaries)

    normalised_measurements = Measurements(scan.projections, scan.weights, max_magnitude or 1.0, mean_weight)
    statistics = ranks.run_on_first(
        lambda: estimate_scan_statistics(
            scan,
            normalised_measurements,
            view_indices,
            volume,
            has_support=support_mask is not None,
            data_term=user_objective.data,
        )
    )
    times = scan.times if prior is None else np.append(scan.times, prior.time or 0.0)
    pauses, pause_duration = plan_pauses(times)
    units = Units(
        length=float(statistics.domain.half_extent.max()),
        attenuation=statistics.peak,
        duration=float(np.ptp(times)),
        start=float(times.min()),
        pauses=pauses,
        pause_duration=pause_duration,
    )
    weights = _clip_weights(scan.weights, statistics.max_weight * mean_weight)
    weight_unit = statistics.clipped_mean_weight * mean_weight
    problem = Problem(
        measurements=Measurements(scan.projections, weights, units.projection, weight_unit, device),
        angles=scan.angles,
        times=units.scale_times(scan.times),
        geometry=scan.geometry.scale_lengths(1 / units.length),
        volume=statistics.domain.scale_lengths(1 / units.length),
        views=view_indices,
        ray_count=sum(ray_counts),
        noise=statistics.noise / units.projection,
        user_objective=user_objective,
        exposure=units.scale_exposure(scan.get_exposure()),
        ranks=ranks,
        projection_unit=units.projection,
        detector_response=scan.detector_response,
        is_signed=statistics.is_signed,
        material_weight=statistics.material_weight,
        **settings,
    )
    if prior is not None:
        problem = prior.append_views(problem, units)
    scaled_volume = volume.scale_lengths(1 / units.length)
    scaled_support = None if support_mask is None else Support(support_mask, scaled_volume, statistics.is_contained)
    return PreparedProblem(problem, units, [summary.checksum for summary in summaries], scaled_support)


def _clip_weights(weights: Any, max_weight: float) -> Any:
    if math.isinf(max_weight):
        return weights

    def read_weights(view_indices: np.ndarray) -> np.ndarray:
        return np.minimum(storage.read_rows(weights, view_indices), max_weight, dtype=np.float64)

    return LazyArray(tuple(weights.shape), np.dtype(np.float64), read_weights)


def _convert_weights_to_mask(scan: Scan) -> Scan:
    """Return `scan` with weights of 0 or 1. A likelihood already weights each ray by its inverse variance."""
    if scan.weights is None:
        return scan

    def read_mask(view_indices: np.ndarray) -> np.ndarray:
        return np.concatenate([chunk > 0 for chunk in iterate_validated_chunks("weights", scan.weights, view_indices)])

    mask = LazyArray(tuple(scan.weights.shape), np.dtype(bool), read_mask)
    return copy.replace(scan, weights=mask, line_integrals=True)


def _summarise_views(scan: Scan, view_indices: np.ndarray) -> _ViewSummary:
    """Validate and summarise the views at `view_indices`, in one chunked pass."""
    chunk_ray_counts = [np.zeros(0, int)]
    weight_sum = 0.0
    max_magnitude = 0.0
    checksum = 0
    weight_chunks = None if scan.weights is None else iterate_validated_chunks("weights", scan.weights, view_indices)
    for projections in iterate_validated_chunks("projections", scan.projections, view_indices):
        if weight_chunks is None:
            chunk_ray_counts.append(np.full(len(projections), projections[0].size))
            weight_sum += projections.size
        else:
            weights = next(weight_chunks)
            chunk_ray_counts.append(np.count_nonzero(weights.reshape(len(weights), -1), axis=1))
            weight_sum += float(weights.sum(dtype=np.float64))
            checksum = zlib.crc32(np.ascontiguousarray(weights).data, checksum)
            projections = np.where(weights, projections, 0)
        max_magnitude = max(max_magnitude, float(projections.max()), -float(projections.min()))
        checksum = zlib.crc32(np.ascontiguousarray(projections).data, checksum)
    ray_counts = np.concatenate(chunk_ray_counts)
    return _ViewSummary(view_indices[ray_counts > 0], int(ray_counts.sum()), weight_sum, max_magnitude, checksum)
