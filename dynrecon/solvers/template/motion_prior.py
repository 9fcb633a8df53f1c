"""The prior on a spline motion: a quadratic form in its second differences, which adapts to the present motion.

A motion is mostly smooth, and where it bends, as in a shear band, it does so along one direction and with one course in
time. So the penalty is reweighted by the local covariance of the bending over directions, and by its global covariance
over time and components. This is iteratively reweighted least squares for a concave function of those covariances.
"""

import itertools

import torch
from torch import Tensor

from dynrecon.models.spline_motion import SplineMotion
from dynrecon.projection.warp import apply_matrices

_BENDING_WEIGHT = 0.03
_BENDING_SCALE = 0.75  # in units of a node's uncertainty: the bending above which the penalty weakens
_DIRECTION_EXPONENT = 0.7
_POOLING_RADIUS = 3.0  # cells
_TIME_EXPONENT = 0.9
_MIN_TIME_VARIANCE = 0.003  # relative to the largest
_ACCELERATION_WEIGHT = 0.004
_ACCELERATION_SCALE = 10.0
_CYCLE_WEIGHT = 6.0  # the velocity that counts as much as a repeated motion of unit amplitude


def _compute_hessians(values: Tensor, spacings: list[float]) -> list[list[Tensor]]:
    """Return the d by d second derivatives of (channels, *nodes) `values`, each (channels, *inner nodes)."""
    ndim = len(spacings)

    def compute_entry(first: int, second: int) -> Tensor:
        result = values
        for axis in range(ndim):
            size = result.shape[axis + 1] - 2
            if axis == first == second:
                result = result.diff(n=2, dim=axis + 1)
            elif axis in (first, second):
                result = result.narrow(axis + 1, 2, size) - result.narrow(axis + 1, 0, size)
            else:
                result = result.narrow(axis + 1, 1, size)
        return result / (spacings[first] * spacings[second] * (1 if first == second else 4))

    entries = {pair: compute_entry(*pair) for pair in itertools.combinations_with_replacement(range(ndim), 2)}
    return [[entries[min(row, column), max(row, column)] for column in range(ndim)] for row in range(ndim)]


def _apply_matrix_function(matrices: Tensor, floor: float | Tensor, exponent: float) -> Tensor:
    """Return (1 + matrices / floor) ** -exponent, for symmetric positive semi-definite matrices."""
    values, vectors = torch.linalg.eigh(matrices.nan_to_num(0, 0, 0))
    return (vectors * (1 + values.clamp_min(0) / floor)[..., None, :] ** -exponent) @ vectors.mT


class MotionPrior:
    """`uncertainty` is about the error of the displacement at one node, in scaled units, were there no prior."""

    def __init__(self, motion: SplineMotion, uncertainty: float) -> None:
        coefficients = motion.coefficients
        spacings = 2 * motion.domain.half_extent / motion.cell_counts
        self._spacings = (spacings / spacings[motion.domain.half_extent.argmax()]).tolist()
        self._interval_count = len(motion.knot_times) - 1
        self._uncertainty = uncertainty
        ndim = motion.domain.ndim
        self.time_metric = torch.eye((len(coefficients) - 1) * ndim).to(coefficients)
        identity = torch.eye(ndim).to(coefficients).view(ndim, ndim, *[1] * ndim)
        self.direction_metric = identity.repeat(1, 1, *(count + 1 for count in motion.cell_counts))
        self._pooling = []
        self._spreading = []
        for cell_count, spacing in zip(motion.cell_counts, self._spacings, strict=True):
            nodes = torch.arange(cell_count + 1).to(coefficients)
            centres = torch.linspace(0, cell_count, cell_count // 2 + 2, dtype=torch.float32).to(coefficients)
            gaussian = (-0.5 * ((nodes[:, None] - centres) * spacing / _POOLING_RADIUS) ** 2).clamp_min(-30).exp()
            self._pooling.append(gaussian / gaussian.sum(0))
            self._spreading.append((1 - (centres[:, None] - nodes).abs() / centres[1]).clamp_min(0))

    def _get_velocities(self, coefficients: Tensor) -> Tensor:
        """Return the velocity in each interval, and then the field of any repeated motion."""
        spline, repeated = coefficients.tensor_split([self._interval_count + 3])
        return torch.cat([spline.diff(dim=0) * self._interval_count, _CYCLE_WEIGHT * repeated]) / self._uncertainty

    def _compute_covariances(self, velocities: Tensor) -> Tensor:
        """Return the (d, d, *inner nodes) covariances of the bending over directions."""
        weighted = torch.tensordot(self.time_metric, velocities.flatten(0, 1), 1)
        hessians = _compute_hessians(weighted, self._spacings)
        ndim = len(hessians)
        entries = {}
        for first, second in itertools.combinations_with_replacement(range(ndim), 2):  # bounds the temporaries
            products = [(left * right).sum(0) for left, right in zip(hessians[first], hessians[second], strict=True)]
            entries[first, second] = entries[second, first] = torch.stack(products).sum(0)
        covariances = torch.stack([entries[pair] for pair in itertools.product(range(ndim), range(ndim))])
        return covariances.unflatten(0, (ndim, ndim)) / (len(velocities) * _BENDING_SCALE**2)

    @torch.no_grad()
    def update_metrics(self, coefficients: Tensor) -> None:
        velocities = self._get_velocities(coefficients)
        hessians = _compute_hessians(velocities.flatten(0, 1), self._spacings)
        samples = [entry.flatten(1) for row in hessians for entry in row]
        covariance = torch.stack([entry @ entry.T for entry in samples]).sum(0).double()
        covariance = covariance / (covariance.trace() + 1e-30)
        metric = _apply_matrix_function(covariance, _MIN_TIME_VARIANCE, _TIME_EXPONENT / 2)
        self.time_metric.copy_(metric / torch.linalg.eigvalsh(metric)[0])
        pooled = apply_matrices(self._compute_covariances(velocities), self._pooling)
        metric = _apply_matrix_function(pooled.movedim((0, 1), (-2, -1)), 1.0, _DIRECTION_EXPONENT)
        self.direction_metric.copy_(apply_matrices(metric.movedim((-2, -1), (0, 1)), self._spreading))

    def evaluate(self, coefficients: Tensor) -> Tensor:
        """Return the mean penalty per node, in units of the negative log-likelihood."""
        velocities = self._get_velocities(coefficients)
        bending = (self.direction_metric * self._compute_covariances(velocities)).sum((0, 1)).mean() / 2
        accelerations = velocities[: self._interval_count + 2].diff(dim=0) * (self._interval_count / 6)
        unsteadiness = (accelerations.square().sum(1) + _ACCELERATION_SCALE**2).sqrt().mean()
        return _BENDING_WEIGHT * bending + _ACCELERATION_WEIGHT * unsteadiness
