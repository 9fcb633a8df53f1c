"""Statistics of an initial fit that characterise the motion in a scan."""

import copy
import math

import torch

from dynrecon.models.transport_model import sample_flow
from dynrecon.objective.sampled import Collocation, estimate_velocity_terms
from dynrecon.solvers.stochastic.field_solver import FieldSolver

_POINT_COUNT = 1 << 14
_MAX_SINGLE_BODY_SHEAR = 0.4
_MAX_STRETCH = 2.0  # the factor by which advection to a key time may distort the template
_STRETCH_QUANTILE = 0.95
_STRETCH_SEGMENT_LENGTH = 0.05
_KEY_COUNTS = 1, 2, 4, 8
_MIN_KEY_COUNT_FOR_SEPARATE_BODIES = 4


class MotionStatistics:
    """Evaluates a fit that has a velocity, at collocation points concentrated on the image's edges."""

    def __init__(self, initial_fit: FieldSolver) -> None:
        _, velocity = initial_fit.networks.get_fields()
        assert velocity is not None
        self.initial_fit = initial_fit
        self.velocity = velocity
        self.spacing = initial_fit.config.spacing
        generator = torch.Generator(initial_fit.problem.device).manual_seed(0)
        batches = initial_fit.edge_map.sample_collocation(1, _POINT_COUNT, generator, 1.0)
        self.collocation = Collocation(*(tensor[0] for tensor in batches))

    @torch.no_grad()
    def estimate_local_shear(self) -> float:
        """Return the deviation of the edges' motion from an affine motion, integrated over the scan."""
        local_velocity = copy.replace(self.velocity, bulk=None)
        terms, _ = estimate_velocity_terms(local_velocity, self.collocation, self.collocation, self.spacing, ())
        return float(terms["local_shear"])

    def has_separate_bodies(self) -> bool:
        return self.estimate_local_shear() > _MAX_SINGLE_BODY_SHEAR

    @torch.no_grad()
    def select_key_count(self) -> int:
        """Return the smallest count of key times for which 95% of the edges stretch by less than `_MAX_STRETCH`."""
        flow = sample_flow(self.velocity, self.initial_fit.networks, cells=16, intervals=32, keys=1, mass=False)
        min_key_count = _MIN_KEY_COUNT_FOR_SEPARATE_BODIES if self.has_separate_bodies() else 1
        endpoints = self.collocation.get_difference_endpoints(_STRETCH_SEGMENT_LENGTH)
        for key_count in _KEY_COUNTS[_KEY_COUNTS.index(min_key_count) : -1]:
            keyed_flow = flow._replace(key_count=key_count)
            segment_ends, segment_starts = (keyed_flow.advect_points(points) for points in endpoints)
            stretches = (segment_ends - segment_starts).norm(dim=1) / _STRETCH_SEGMENT_LENGTH
            if stretches.log().abs().quantile(_STRETCH_QUANTILE) < math.log(_MAX_STRETCH):
                return key_count
        return _KEY_COUNTS[-1]
