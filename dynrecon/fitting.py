"""Fitting of one coordinate network to measurements, through any differentiable operator."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dynrecon.networks.architecture import ENCODINGS, LAYERS, Architecture
from dynrecon.networks.fused import accelerate_network
from dynrecon.networks.layers import Network
from dynrecon.objective.data_terms import compute_data_fidelity
from dynrecon.solvers.base import Solver
from dynrecon.solvers.loop import SolveLoop
from dynrecon.solvers.stochastic.optimisers import Soap
from dynrecon.solvers.stochastic.solver import compute_learning_rate_factor
from dynrecon.utils.errors import InputError
from dynrecon.utils.memory import check_memory, resolve_device
from dynrecon.utils.validation import validate_choice, validate_finite_array, validate_float, validate_integer

type Operator = Callable[[Tensor], Tensor]

_DEFAULT_LEARNING_RATES = {"trident": 0.008, "relu": 0.02, "siren": 0.002, "wire": 0.004, "mfn": 0.02}
_UNKNOWNS_PER_CYCLE = 100  # along one axis, at the default bandwidth
_MIN_DEFAULT_BANDWIDTH = 0.5
_MAX_GAIN = 25  # above it, a step at the full learning rate would randomise the first layer's phases
_MIN_OFFSET_TO_DEVIATION_RATIO = 5  # a larger mean is subtracted from direct measurements
_POINT_CHUNK_SIZE = 2**16
_FLOAT32_BYTES = 4
_OPTIMISER_MATRICES_PER_LAYER = 12
_SAVED_ACTIVATIONS_PER_LAYER = 4
# At this interval, refreshing the optimiser's eigenbases takes under a tenth of the run time.
_POINTS_PER_BASIS_REFRESH = 2**17
_MIN_BASIS_REFRESH_INTERVAL = 2
_MAX_BASIS_REFRESH_INTERVAL = 40
_FLOAT64_PATTERN = re.compile("double|float64", re.IGNORECASE)  # in torch's messages for a dtype mismatch


@dataclass(frozen=True, eq=False)
class FittedField:
    """A callable that maps points of shape (..., axes) to values of shape (..., channels).

    The field is `offset + scale * network((points - centre) / radius)`.
    """

    network: Network
    centre: NDArray[np.float64]
    radius: float
    scale: float
    offset: NDArray[np.float64]

    def __call__(self, points: ArrayLike) -> NDArray[np.float64]:
        points = _validate_float64_array("points", points)
        axis_count = len(self.centre)
        if points.shape[-1:] != (axis_count,):
            raise InputError(f"points must have shape (..., {axis_count}), not {points.shape}.")
        inputs = self.normalise_points(points).view(-1, axis_count)
        forward = accelerate_network(self.network)
        with torch.no_grad():
            outputs = torch.cat([forward(chunk) for chunk in inputs.split(_POINT_CHUNK_SIZE)])
        return self.offset + self.scale * outputs.cpu().numpy().reshape(*points.shape[:-1], outputs.shape[-1])

    def normalise_points(self, points: NDArray[np.float64]) -> Tensor:
        """Return the network's inputs for `points`."""
        inputs = np.ascontiguousarray((points - self.centre) / self.radius, np.float32)
        return torch.from_numpy(inputs).to(self.network.head.weight.device)


def fit_field(
    points: ArrayLike,
    measured: ArrayLike,
    operator: Operator | None = None,
    *,
    channels: int | None = None,
    layer: str = "trident",
    bandwidth: float | None = None,
    width: int = 128,
    depth: int = 3,
    features: int = 128,
    encoding: str = "scattered",
    s0: float = 5.0,
    steps: int = 2000,
    points_per_step: int = 2048,
    learning_rate: float | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> FittedField:
    """Fit a field whose values at `points[i]`, passed through `operator`, approximate `measured[i]`.

    `points` has shape (rows, ..., axes). `operator` receives the values for a batch of rows, as a tensor of shape
    (batch, ..., channels), and predicts those rows of `measured`. It defaults to the identity.
    docs/extending.md describes each option.
    """
    points = _validate_float64_array("points", points)
    measured = _validate_float64_array("measured", measured)
    if points.ndim < 2 or not points.size or not measured.size or points.shape[:1] != measured.shape[:1]:
        raise InputError(
            f"points must have shape (rows, ..., axes) and measured (rows, ...), with the same rows, not "
            f"{points.shape} and {measured.shape}. If each measurement depends on all the points, pass one row: "
            "points[None] and measured[None]."
        )
    offset = np.zeros(1)
    if operator is None:
        points, measured, offset = _prepare_direct_measurements(points, measured)
        operator = torch.nn.Identity()
    elif not callable(operator):
        raise InputError(f"operator must be a function of the field's values, not {type(operator).__name__}.")

    axis_count = points.shape[-1]
    channels = validate_integer("channels", len(offset) if channels is None else channels)
    validate_choice("layer", layer, LAYERS)
    validate_choice("encoding", encoding, ENCODINGS)
    width = validate_integer("width", width)
    depth = validate_integer("depth", depth)
    features = validate_integer("features", features, min_value=axis_count)
    if bandwidth is None:
        unknown_count = min(measured.size / channels, depth * width**2)
        bandwidth = max(_MIN_DEFAULT_BANDWIDTH, 2 * unknown_count ** (1 / axis_count) / _UNKNOWNS_PER_CYCLE)
    bandwidth = validate_float("bandwidth", bandwidth, greater_than=0)
    s0 = validate_float("s0", s0, greater_than=0)
    if learning_rate is None:
        learning_rate = _DEFAULT_LEARNING_RATES[layer]
    learning_rate = validate_float("learning_rate", learning_rate, greater_than=0)
    steps = validate_integer("steps", steps)
    points_per_step = validate_integer("points_per_step", points_per_step)
    seed = validate_integer("seed", seed, min_value=0)
    device = resolve_device(device)

    points_per_row = math.prod(points.shape[1:-1])
    batch_size = min(len(points), max(1, points_per_step // points_per_row))
    required_bytes = _estimate_fit_bytes(max(width, features), depth, batch_size * points_per_row)
    check_memory(device, required_bytes, "The fit", "Use a smaller network, or fewer points in a row and in a step.")

    architecture = Architecture(layer, (bandwidth,) * axis_count, channels, width, depth, features, encoding, s0)
    lower_bounds = points.reshape(-1, axis_count).min(0)
    upper_bounds = points.reshape(-1, axis_count).max(0)
    centre = (lower_bounds + upper_bounds) / 2
    radius = (upper_bounds - lower_bounds).max() / 2 or 1.0
    generator = torch.Generator().manual_seed(seed)
    with torch.inference_mode(False), torch.enable_grad():
        targets = torch.tensor(measured, dtype=torch.float32, device=device)
        probe = 2 * torch.rand(batch_size, *points.shape[1:-1], channels, generator=generator, dtype=torch.float32)
        probe = probe.to(device).requires_grad_()
        operator, probe_response = _probe_operator(operator, probe)
        scale = _estimate_field_scale(probe, probe_response, targets)
        field = FittedField(architecture.build_network(generator).to(device), centre, radius, scale, offset)
        inputs = field.normalise_points(points)
        solver = _FitSolver(field, inputs, targets, operator, steps, batch_size, learning_rate, generator)
        SolveLoop(solver).run_steps(lambda: None, progress)
    return field


def _validate_float64_array(name: str, values: ArrayLike) -> NDArray[np.float64]:
    array = validate_finite_array(name, values.detach().cpu() if isinstance(values, Tensor) else values)
    return array.astype(np.float64, copy=False)


def _prepare_direct_measurements(
    points: NDArray[np.float64], values: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """Return the points and the values with one row for each point, and the offset subtracted from each channel."""
    if points.shape[:-1] not in (values.shape, values.shape[:-1]):
        raise InputError(
            f"With no operator, each point needs a value: measured must have shape {points.shape[:-1]}, "
            f"with an optional last axis of channels, not {values.shape}."
        )
    points = points.reshape(-1, points.shape[-1])
    values = values.reshape(len(points), -1)
    means = values.mean(0)
    offset = means * (np.abs(means) > _MIN_OFFSET_TO_DEVIATION_RATIO * values.std(0))
    return points, values - offset, offset


def _estimate_fit_bytes(width: int, depth: int, point_count: int) -> int:
    values_per_layer = width * (_OPTIMISER_MATRICES_PER_LAYER * width + _SAVED_ACTIVATIONS_PER_LAYER * point_count)
    return _FLOAT32_BYTES * (depth + 1) * values_per_layer


def _probe_operator(operator: Operator, probe: Tensor) -> tuple[Operator, object]:
    """Return an equivalent of `operator` that accepts float32, and its output for the float32 tensor `probe`."""
    try:
        return operator, operator(probe)
    except (RuntimeError, TypeError, ValueError) as error:
        if not _FLOAT64_PATTERN.search(str(error)):
            raise

    def apply_in_float64(values: Tensor) -> Tensor:
        return operator(values.double())

    return apply_in_float64, apply_in_float64(probe)


def _estimate_field_scale(probe: Tensor, probe_response: object, measured: Tensor) -> float:
    """Return a typical peak value of the field, from the operator's response to `probe`, whose mean is 1."""
    if not isinstance(probe_response, Tensor) or not probe_response.requires_grad:
        raise InputError("operator must return a tensor that has a gradient. Compute it with torch's functions.")
    expected_shape = (len(probe), *measured.shape[1:])
    if probe_response.shape != expected_shape:
        raise InputError(
            f"Values of shape {tuple(probe.shape)} give predictions of shape {tuple(probe_response.shape)}, but "
            f"measured needs {expected_shape}. Check operator and channels."
        )
    operator_gain = _compute_rms(probe_response)
    if not operator_gain > 0:
        raise InputError("operator returns only zeros, or NaN, for values between 0 and 2.")
    return 2 * _compute_rms(measured) / operator_gain


def _compute_rms(values: Tensor) -> float:
    return float(values.detach().double().square().mean().sqrt())


@dataclass
class _FitSolver(Solver):
    """Minibatch SOAP steps, with the rows reshuffled in each epoch."""

    field: FittedField
    inputs: Tensor
    measured: Tensor
    operator: Operator
    steps: int
    batch_size: int  # in rows
    learning_rate: float
    generator: torch.Generator

    def __post_init__(self) -> None:
        network = self.field.network
        self.parameters = list(network.parameters())
        self.forward = accelerate_network(network)
        points_per_step = self.inputs[: self.batch_size, ..., 0].numel()
        refresh_interval = _POINTS_PER_BASIS_REFRESH // points_per_step
        refresh_interval = max(_MIN_BASIS_REFRESH_INTERVAL, min(_MAX_BASIS_REFRESH_INTERVAL, refresh_interval))
        learning_rates = [self.learning_rate * min(1, _MAX_GAIN / gain) for gain in network.get_parameter_gains()]
        self.optimiser = Soap(self.parameters, learning_rates, network.weight_decay, refresh_interval)
        network.head.weight.detach().zero_()  # so that the component in the operator's null space starts at 0
        self.measurement_scale = float(self.measured.abs().max()) or 1.0

    def step(self, index: int) -> dict[str, Tensor]:
        batches_per_epoch = len(self.inputs) // self.batch_size
        start = index % batches_per_epoch * self.batch_size
        if start == 0:
            self.row_order = torch.randperm(len(self.inputs), generator=self.generator).to(self.inputs.device)
        row_indices = self.row_order[start : start + self.batch_size]
        predicted = self.operator(self.field.scale * self.forward(self.inputs[row_indices]))
        data_term = compute_data_fidelity(
            (predicted / self.measurement_scale).float(), self.measured[row_indices] / self.measurement_scale
        )
        rate_factor = compute_learning_rate_factor(index, self.steps) * self.optimiser.compute_bias_correction(index)
        gradients = torch.autograd.grad(data_term, self.parameters)
        self.optimiser.apply_gradients(gradients, data_term.new_tensor(rate_factor))
        self.optimiser.finish_step(index)
        return {"data": data_term}
