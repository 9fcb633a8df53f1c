"""A scan in scaled units, which is the input of every representation."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.objective.data_terms import DataFidelity
from dynrecon.objective.default_weights import DEFAULT_WEIGHTS
from dynrecon.objective.terms import Objective
from dynrecon.problem.measurements import Measurements
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.model_samples import evaluate_model_terms
from dynrecon.projection.binning import DetectorResponse, bin_detector_response
from dynrecon.projection.prediction import get_projection_volume, predict_model_views
from dynrecon.scans.calibration.sinogram import is_single_rotation
from dynrecon.scans.exposure import Exposure
from dynrecon.scans.geometry import Floats, Geometry, Volume
from dynrecon.utils.distributed import Ranks
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_integer

_MAX_FULL_EFFORT_SAMPLE_COUNT = 3e7  # samples in one forward projection of all views
MIN_BINNING_FACTOR = 1.5
MODEL_ERROR = 0.005  # added to the noise in quadrature, so that a noise-free scan is still regularised

# The noise and ray count at which `regularisation_scale` is 1.
_REFERENCE_NOISE = 0.0225
_REFERENCE_RAY_COUNT = 6400


class TimeBatch(NamedTuple):
    """Some of a scan's distinct `times`, and the indices of all its `views` at those times. Both are sorted."""

    times: Floats
    views: np.ndarray


@dataclass(frozen=True, eq=False)
class Problem:
    """A scan in scaled units: the volume's longest axis is [-1, 1], times are in [0, 1], and the typical peak is 1."""

    measurements: Measurements
    angles: Floats
    times: Floats
    geometry: Geometry
    volume: Volume  # contains the entire sample, so it may be larger than the requested volume
    views: np.ndarray  # sorted indices of the views to fit: this rank's, with nonzero weight, and not held out
    ray_count: int  # the rays with nonzero weight, over all ranks
    noise: float = 0.0  # the estimated standard deviation of the noise on a ray of weight 1
    user_objective: Objective = field(default_factory=Objective)  # the weights that the user set
    effort: float = 1.0
    seed: int = 0
    exposure: Exposure | None = None
    support: Tensor | None = None  # shaped like `volume`: 1 where there may be material, and 0 elsewhere
    prior_view_count: int = 0  # the number of trailing views that are projections of a prior image
    ranks: Ranks = field(default_factory=Ranks)
    projection_unit: float = 1.0  # the line integral that is 1 in scaled units
    detector_response: DetectorResponse | None = None  # applies to predicted views on this `geometry`'s detector
    initial: Model | None = None  # the solution to start from
    coarse_model: Model | None = None  # in a region's problem: a fit of the entire sample at a lower resolution
    is_signed: bool = False  # whether the projections show negative attenuation, so that images must not be clipped
    material_weight: float = 1.0  # the typical weight of a ray through the material; with counts, air has more

    @property
    def data_fidelity(self) -> DataFidelity:
        """The objective's data term."""
        return DataFidelity(self.user_objective.data, self.projection_unit, self.noise or MODEL_ERROR)

    @property
    def projections(self) -> Tensor:
        """(views, *detector), float32, on `device`. Accessing it reads the entire scan into memory."""
        return self.measurements.tensors[0]

    @cached_property
    def weights(self) -> Tensor | None:
        """Shaped like `projections`, with mean 1, and 0 outside `views`."""
        weights = self.measurements.tensors[1]
        if len(self.views) == len(self.times):
            return weights
        masked_weights = torch.zeros_like(self.projections)
        masked_weights[self.views] = 1.0 if weights is None else weights[self.views]
        return masked_weights / masked_weights.mean()

    @property
    def measured_views(self) -> np.ndarray:
        """`views` without those of a prior image."""
        return self.views[self.views < len(self.times) - self.prior_view_count]

    @property
    def device(self) -> torch.device:
        return self.measurements.device

    @property
    def size(self) -> int:
        """The number of elements in `projections`."""
        return math.prod(self.measurements.projections.shape)

    @property
    def is_static(self) -> bool:
        """Whether all views have the same time, so that there is no motion to estimate."""
        return not self.times.any()

    @cached_property
    def is_single_rotation(self) -> bool:
        """Whether each direction is measured about once, so that an error in one view looks like a change in time."""
        view_count = len(self.times) - self.prior_view_count
        return is_single_rotation(self.angles[np.argsort(self.times[:view_count], kind="stable")])

    @property
    def resolution(self) -> float:
        """The resolution elements along the volume's longest axis, limited by the pixel size and the detector pitch."""
        return 2 / max(self.volume.pixel_size, self.geometry.pitch[-1] / self.geometry.magnification)

    @property
    def fill_fraction(self) -> float:
        """The fraction of [-1, 1]^ndim that `volume` fills. At equal cost, a thin slab has a higher resolution."""
        return float(self.volume.half_extent.prod())

    def compute_max_resolution(self, resolution_by_ndim: Mapping[int, int]) -> float:
        """Return the resolution that costs as much as `resolution_by_ndim[ndim]` at a `fill_fraction` of 1.

        It is at most the 2D entry.
        """
        ndim = self.volume.ndim
        return min(resolution_by_ndim[ndim] / self.fill_fraction ** (1 / ndim), resolution_by_ndim[2])

    @property
    def projection_effort(self) -> float:
        """`effort` for a method whose cost is projection. It is raised towards 1 if the full run takes seconds."""
        sample_count = self.size * max(self.volume.shape)
        return max(self.effort, min(1.0, _MAX_FULL_EFFORT_SAMPLE_COUNT / sample_count))

    @property
    def objective(self) -> Objective:
        """`user_objective`, with each unset weight derived from the data."""
        return self.user_objective.fill_defaults(DEFAULT_WEIGHTS["field"].scale_weights(self.regularisation_scale))

    @property
    def material_noise(self) -> float:
        """The standard deviation of the noise on a typical ray through the material."""
        return self.noise / math.sqrt(self.material_weight)

    @property
    def regularisation_scale(self) -> float:
        """The factor on the default weights: 1 for 6,400 rays whose noise is about 2% of the typical peak."""
        relative_noise = self.material_weight * math.hypot(self.material_noise, MODEL_ERROR) / _REFERENCE_NOISE
        return relative_noise * math.sqrt(_REFERENCE_RAY_COUNT / self.ray_count)

    def plan_binning(self, resolution: float) -> tuple[int, ...]:
        """Return the shape of the detector binned to about `resolution` cells across the volume."""
        factors = 2 / resolution / (self.geometry.pitch / self.geometry.magnification)
        factors = np.where(factors < MIN_BINNING_FACTOR, 1, factors)
        return tuple(np.maximum(1, np.round(self.geometry.detector_shape / factors)).astype(int).tolist())

    def bin_detector(self, resolution: float, in_memory: bool = False) -> Problem:
        """Return the problem on a detector binned to about `resolution` cells across the volume.

        Binned views are in memory. With `in_memory`, the views are loaded even if no binning is needed.
        """
        detector_shape = self.plan_binning(resolution)
        if detector_shape[-1] == self.geometry.detector_shape[-1] and not in_memory:
            return self
        geometry, measurements = self.measurements.bin_views(self.geometry, detector_shape, self.views)
        response = bin_detector_response(self.detector_response, self.geometry, detector_shape)
        return copy.replace(self, geometry=geometry, measurements=measurements, detector_response=response)

    def get_exposure_samples(self, resolution: float) -> tuple[Floats, Floats]:
        """Return the (views, samples) angles and times that each view averages, for an image of `resolution` pixels."""
        if self.exposure is None:
            return self.angles[:, None], self.times[:, None]
        return self.exposure.get_exposure_samples(self.angles, self.times, self.exposure.get_sample_count(resolution))

    def sample_batch(self, step_index: int, time_count: int = 8) -> TimeBatch:
        """Return `time_count` random times of `views`. They depend only on `seed` and `step_index`."""
        times = np.unique(self.times[self.views])
        generator = np.random.default_rng([self.seed, step_index, 3])
        times = np.sort(generator.permutation(times)[: validate_integer("time_count", time_count)])
        return TimeBatch(times, self.views[np.isin(self.times[self.views], times)])

    def project_model(
        self, model: Model, views: np.ndarray | None = None, volume: Volume | None = None, use_slabs: bool = False
    ) -> Tensor:
        """Return the line integrals of `model` in `views`, or in all views, averaged over each view's exposure.

        They are differentiable, and precede the detector response. `model` is rendered on `volume`, which by
        default is oversampled as the model asks. `use_slabs` bounds the memory of rendering.
        """
        selection = slice(None) if views is None else views
        exposure = None if self.exposure is None else self.exposure.select_views(selection)
        volume = volume or get_projection_volume(model, self.volume)
        angles = self.angles[selection]
        times = self.times[selection]
        return predict_model_views(model, volume, self.geometry, angles, times, exposure, use_slabs).to(self.device)

    def apply_detector_response(self, line_integrals: Tensor) -> Tensor:
        return line_integrals if self.detector_response is None else self.detector_response(line_integrals)

    def compute_data_term(self, line_integrals: Tensor, views: np.ndarray | None = None) -> Tensor:
        """Return the objective's data term, with the detector response and the weights, which exclude held-out views.

        `line_integrals` are the predictions of all views, or of `views` if that is a batch.
        """
        selection = slice(None) if views is None else views
        measured = self.projections[selection]
        if line_integrals.shape != measured.shape:
            raise InputError(
                f"line_integrals have shape {tuple(line_integrals.shape)}, but the views have {tuple(measured.shape)}."
            )
        weights = None if self.weights is None else self.weights[selection]
        data_term = self.data_fidelity.evaluate(self.apply_detector_response(line_integrals), measured, weights)
        return data_term if views is None else data_term * (len(self.views) / len(self.times))

    def estimate_regularisers(self, model: Model, step_index: int, time_count: int = 2) -> dict[str, Tensor]:
        """Return each regulariser of `objective` that has a weight, unweighted and differentiable through `model`.

        They are estimated at `time_count` random times, which depend only on `seed` and `step_index`.
        """
        objective = self.objective
        terms = [term for term in (*objective.get_builtin_terms(), *objective.terms) if term.weight]
        generator = np.random.default_rng([self.seed, step_index, 4])
        time_count = validate_integer("time_count", time_count)
        times = (np.arange(time_count) + generator.random(time_count)) / time_count
        return evaluate_model_terms(terms, model, self.volume, times, self.is_static, generator)
