"""The image and the velocity as two coordinate networks: the options, and the defaults derived from the scan."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import nn

from dynrecon.models.custom_field_model import CustomFieldModel
from dynrecon.models.field_model import FieldModel
from dynrecon.networks.architecture import ENCODINGS, LAYERS, Architecture
from dynrecon.networks.custom import NetworkFactory
from dynrecon.objective.sampled import Spacing
from dynrecon.problem.problem import Problem
from dynrecon.projection.external import validate_projector
from dynrecon.solvers.custom_field_solver import CustomFieldSolver
from dynrecon.solvers.feature_grid.config import FeatureGridConfig
from dynrecon.solvers.feature_grid.solver import FeatureGridSolver
from dynrecon.solvers.stochastic.field_solver import FieldSolver, TrainingConfig
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_choice, validate_float, validate_integer

_FEATURE_GRID_LAYER = "feature_grid"
_FEATURE_GRID_OPTION_NAMES = {"layer", "width", "depth", "steps", "optimizer", "learning_rate", "tuned"}
_DEFAULT_DEPTH = 4
_DEFAULT_STEP_COUNT = 6000
_MAX_RESOLUTION = {2: 256, 3: 96}  # at an effort of 1
_ADAM_LEARNING_RATE = 1e-3
_SOAP_LEARNING_RATES = {"trident": 0.008, "relu": 0.01, "siren": 0.004, "wire": 0.008, "mfn": 0.02}
_SOAP_REFERENCE_STEP_COUNT = 4000  # the run length for which `_SOAP_LEARNING_RATES` apply
_MAX_FULL_RATE_STEP_COUNT = 700  # in a longer run at the full learning rate, the image overfits the noise
_MIN_RAY_RESOLUTION = 32
_MAX_RAY_RESOLUTION = 144
# The scan whose relative resolution is 1.
_REFERENCE_VIEW_COUNT = 100
_REFERENCE_CELL_COUNT = 64
_MIN_CELLS_PER_RELATIVE_RESOLUTION = 40


@dataclass(frozen=True)
class NeuralField:
    """Two networks, fitted by stochastic optimisation. An option that is None is derived from the scan.

    docs/methods.md describes each option.
    """

    supports_distributed: ClassVar[bool] = True

    layer: str = "trident"
    width: int | None = None
    depth: int | None = None
    encoding: str = "scattered"
    bandwidth: float | None = None
    bulk: bool = True
    steps: int | None = None
    batch: str = "rays"
    rays_per_step: int | None = None
    frames_per_step: int = 1
    sampling_rate: float | None = None
    derivatives: str = "differences"
    optimizer: str = "soap"
    learning_rate: float | None = None
    schedule: bool = True
    tuned: bool = True
    projector: str | None = None
    image_network: NetworkFactory | None = None
    velocity_network: NetworkFactory | None = None

    def __post_init__(self) -> None:
        validate_choice("layer", self.layer, (*LAYERS, _FEATURE_GRID_LAYER))
        validate_choice("encoding", self.encoding, ENCODINGS)
        validate_choice("batch", self.batch, ("rays", "frames"))
        validate_projector(self.projector, self.batch)
        validate_choice("derivatives", self.derivatives, ("differences", "autograd"))
        validate_choice("optimizer", self.optimizer, ("soap", "adam"))
        object.__setattr__(self, "frames_per_step", validate_integer("frames_per_step", self.frames_per_step))
        for name in "width", "depth", "steps", "rays_per_step":
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate_integer(name, value))
        for name in "bandwidth", "learning_rate":
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate_float(name, value, greater_than=0))
        if self.sampling_rate is not None:
            object.__setattr__(self, "sampling_rate", validate_float("sampling_rate", self.sampling_rate, min_value=0))
        for name, factory in self._get_network_factories().items():
            if isinstance(factory, nn.Module) or not callable(factory):
                raise InputError(
                    f"{name}_network must be a function (input_count, output_count) that returns a new "
                    f"torch.nn.Module, not an instance of {type(factory).__name__}."
                )
        if self.layer == _FEATURE_GRID_LAYER:
            unused_names = [option.name for option in fields(self) if option.name not in _FEATURE_GRID_OPTION_NAMES]
            self._refuse_options(unused_names, f"layer={_FEATURE_GRID_LAYER!r}")
        if self.image_network is not None:
            self._refuse_options(["width", "depth"], "image_network")
            if self.velocity_network is not None:
                self._refuse_options(["layer", "encoding"], "image_network and velocity_network")

    def _refuse_options(self, names: Iterable[str], context: str) -> None:
        """Raise if any of the options `names`, which are unused with `context`, differs from its default."""
        for name in names:
            if getattr(self, name) != getattr(NeuralField, name):
                raise InputError(f"{name} has no effect with {context}. Leave it at its default.")

    def _get_network_factories(self) -> dict[str, NetworkFactory]:
        factories = {"image": self.image_network, "velocity": self.velocity_network}
        return {name: factory for name, factory in factories.items() if factory is not None}

    @classmethod
    def published(cls, **changes: Any) -> NeuralField:
        """Return the method of Arratia et al.: whole frames, autograd derivatives, and Adam at a constant rate."""
        options = cls(
            width=128,
            depth=3,
            bandwidth=0.7,
            bulk=False,
            steps=150_000,
            batch="frames",
            sampling_rate=0.1,
            derivatives="autograd",
            optimizer="adam",
            schedule=False,
            tuned=False,
        )
        return copy.replace(options, **changes)

    def start(self, problem: Problem) -> FieldSolver | Any:
        """Return a `FeatureGridSolver` for the feature grid, and otherwise a `FieldSolver`."""
        if self.layer != _FEATURE_GRID_LAYER:
            return self.create_field_solver(problem)
        use_soap = self.optimizer == "soap"
        config = FeatureGridConfig(self.width, self.depth, self.steps, self.learning_rate, use_soap, self.tuned)
        return FeatureGridSolver(problem, config)

    def create_field_solver(self, problem: Problem) -> FieldSolver:
        """Return the solver for coordinate networks, which every `layer` but the feature grid has."""
        if self.batch == "rays" and self.bandwidth is None:
            problem = limit_resolution(problem)
        architectures = self.get_architectures(problem)
        config = self.get_training_config(problem)
        factories = self._get_network_factories()
        if not factories:
            return FieldSolver(problem, problem.objective, FieldModel.create_initial(architectures, problem), config)
        if factories.keys() - architectures.keys():
            raise InputError("velocity_network is set, but all views have the same time, so there is no velocity.")
        model = CustomFieldModel.create_initial(architectures, problem)
        model.replace_networks(factories, problem.seed)
        return CustomFieldSolver(problem, model, config)

    def get_architectures(self, problem: Problem) -> dict[str, Architecture]:
        """Return each network's architecture. With fewer rays, estimating the motion needs a smoother image."""
        ndim = problem.volume.ndim
        relative_resolution = estimate_relative_resolution(problem)
        space_bandwidth = self.bandwidth or 0.3 * relative_resolution
        time_bandwidth = 0.0 if problem.is_static else relative_resolution**-0.5
        bandwidths = (*[space_bandwidth] * ndim, time_bandwidth)
        width = self.width or (48 if relative_resolution < 3 else 64)
        depth = self.depth or _DEFAULT_DEPTH
        architectures = {"image": Architecture(self.layer, bandwidths, 1, width, depth, 64, self.encoding, s0=5.0)}
        if problem.is_static:
            return architectures
        velocity_bandwidths = (*[0.3] * ndim, 0.5)
        architectures["velocity"] = Architecture(
            self.layer, velocity_bandwidths, ndim, width=32, depth=3, feature_count=32, encoding=self.encoding, s0=1.0
        )
        if self.bulk:
            architectures["bulk"] = get_time_architecture(output_count=ndim * (ndim + 1))
        return architectures

    def get_training_config(self, problem: Problem) -> TrainingConfig:
        step_count = math.ceil(problem.effort * (self.steps or _DEFAULT_STEP_COUNT))
        detector_ndim = problem.volume.ndim - 1
        if self.sampling_rate is None:
            point_count = 1024 * detector_ndim
        else:
            point_count = math.ceil(self.sampling_rate * math.prod(problem.volume.shape))
        ray_resolution = min(max(problem.resolution, _MIN_RAY_RESOLUTION), _MAX_RAY_RESOLUTION)
        image_resolution = min(problem.resolution, _REFERENCE_CELL_COUNT * estimate_relative_resolution(problem))
        image_learning_rate, motion_learning_rate = self._get_learning_rates(step_count)
        return TrainingConfig(
            step_count=step_count,
            ray_count=self.rays_per_step or 128 * detector_ndim,
            sample_count=round(0.85 * ray_resolution),
            frame_count=self.frames_per_step if self.batch == "frames" else None,
            collocation_point_count=point_count,
            spacing=Spacing(image=3 / image_resolution, velocity=0.05, time=0.03),
            use_autograd=self.derivatives == "autograd",
            use_soap=self.optimizer == "soap",
            learning_rate=image_learning_rate,
            motion_learning_rate=motion_learning_rate,
            use_schedule=self.schedule,
            use_fused_kernels=self.tuned,
            projector_name=self.projector,
        )

    def _get_learning_rates(self, step_count: int) -> tuple[float, float]:
        """Return the learning rates of the image network and of the motion networks."""
        if self.optimizer == "adam":
            learning_rate = self.learning_rate or _ADAM_LEARNING_RATE
            return learning_rate, learning_rate
        if self.learning_rate:
            return self.learning_rate, self.learning_rate / 2
        learning_rate = _SOAP_LEARNING_RATES[self.layer] * min(2.0, (_SOAP_REFERENCE_STEP_COUNT / step_count) ** 0.35)
        image_rate_factor = min(1.0, (_MAX_FULL_RATE_STEP_COUNT / step_count) ** 0.27)
        return image_rate_factor * learning_rate, learning_rate / 2


def get_time_architecture(output_count: int) -> Architecture:
    """Return the architecture of a small network whose only input is the time."""
    return Architecture("trident", (1.0,), output_count, width=16, depth=1, feature_count=16, s0=1.0)


def limit_resolution(problem: Problem) -> Problem:
    """Bin a detector that is finer than the networks can resolve, which reduces the noise of each ray in a batch."""
    return problem.bin_detector(problem.compute_max_resolution(_MAX_RESOLUTION) * max(problem.effort, 1) ** 0.5)


def estimate_relative_resolution(problem: Problem) -> float:
    """Return the resolution along one axis that the scan supports, relative to 100 views of 64 cells."""
    ndim = problem.volume.ndim
    reference_ray_count = _REFERENCE_VIEW_COUNT * _REFERENCE_CELL_COUNT ** (ndim - 1)
    ray_count_limit = (problem.ray_count / problem.fill_fraction / reference_ray_count) ** (1 / ndim)
    detector_limit = problem.resolution / _MIN_CELLS_PER_RELATIVE_RESOLUTION
    return max(1.0, min(ray_count_limit, detector_limit))
