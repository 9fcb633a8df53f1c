"""The data terms. Each is about half the squared residual where that is small, so the default weights suit them all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dynrecon.utils.validation import validate_float

_MIN_RESIDUAL = 1e-3  # line integrals; below it, Poisson's secant is replaced by its tangent
_MAX_EXPONENT = 20.0


def compute_data_fidelity(predicted: Tensor, measured: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return half the mean of the squared residuals, each multiplied by its entry in `weights` if not None."""
    squared_residuals = (predicted - measured).square()
    if weights is not None:
        squared_residuals = squared_residuals * weights
    return 0.5 * squared_residuals.mean()


@dataclass(frozen=True)
class Poisson:
    """The negative log-likelihood of photon counts, where an unattenuated ray has `photon_count` on average."""

    photon_count: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "photon_count", validate_float("photon_count", self.photon_count, greater_than=0))

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "poisson", "photon_count": self.photon_count}

    def estimate_noise(self, measured: np.ndarray) -> float:
        """Return the noise on a ray of the mean count, at which the rays' weights have a mean of 1."""
        transmissions = np.exp(-measured.clip(-_MAX_EXPONENT, _MAX_EXPONENT))
        return float(self.photon_count * (transmissions.mean() if transmissions.size else 1.0)) ** -0.5

    def _get_relative_counts(self, measured: Tensor, noise: float) -> Tensor:
        """Return the measured counts times `noise` squared, which is about 1 on a typical ray."""
        return (self.photon_count * noise**2) * (-measured).clamp_max(_MAX_EXPONENT).exp()

    def compute_losses(self, residuals: Tensor, measured: Tensor, noise: float) -> Tensor:
        exponents = (-residuals).clamp_max(_MAX_EXPONENT)
        return self._get_relative_counts(measured, noise) * (exponents.expm1() - exponents)

    def compute_secant_weights(self, residuals: Tensor, measured: Tensor, noise: float) -> Tensor:
        exponents = torch.where(residuals.abs() < _MIN_RESIDUAL, _MIN_RESIDUAL, -residuals).clamp_max(_MAX_EXPONENT)
        return self._get_relative_counts(measured, noise) * exponents.expm1() / exponents


@dataclass(frozen=True)
class Huber:
    """Quadratic for residuals up to `threshold`, in line integrals, and linear beyond, which tolerates outliers."""

    threshold: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "threshold", validate_float("threshold", self.threshold, greater_than=0))

    def to_dict(self) -> dict[str, Any]:
        return {"kind": "huber", "threshold": self.threshold}

    def compute_losses(self, residuals: Tensor, measured: Tensor, noise: float) -> Tensor:
        clipped = residuals.clamp(-self.threshold, self.threshold)
        return clipped * (residuals - clipped / 2)

    def compute_secant_weights(self, residuals: Tensor, measured: Tensor, noise: float) -> Tensor:
        return self.threshold / residuals.abs().clamp_min(self.threshold)


def deserialise_data_term(stored: dict[str, Any]) -> Poisson | Huber:
    return Poisson(stored["photon_count"]) if stored["kind"] == "poisson" else Huber(stored["threshold"])


@dataclass(frozen=True)
class DataFidelity:
    """A data term in scaled units. `data` of None is least squares."""

    data: Poisson | Huber | None
    unit: float  # the line integral that is 1 in scaled units
    noise: float  # in scaled units

    def evaluate(self, predicted: Tensor, measured: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the mean loss over the rays, each multiplied by its entry in `weights` if not None."""
        if self.data is None:
            return compute_data_fidelity(predicted, measured, weights)
        losses = self.data.compute_losses(*self._to_line_integrals(predicted, measured)) / self.unit**2
        return (losses if weights is None else losses * weights).mean()

    def compute_secant_weights(self, predicted: Tensor, measured: Tensor) -> Tensor:
        """Return each ray's derivative of the loss over its residual: its weight in reweighted least squares."""
        if self.data is None:
            return torch.ones_like(predicted)
        return self.data.compute_secant_weights(*self._to_line_integrals(predicted, measured))

    def _to_line_integrals(self, predicted: Tensor, measured: Tensor) -> tuple[Tensor, Tensor, float]:
        return (predicted - measured) * self.unit, measured * self.unit, self.noise * self.unit
