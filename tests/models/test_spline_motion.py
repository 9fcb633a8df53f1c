"""A spline motion against an affine motion, which it represents exactly."""

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.models.spline_motion import SplineMotion


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("knot_times", [[0, 0.5, 1], [0, 0.1, 1]])
def test_velocity_displacement_and_tracks_match_affine_motion(ndim, knot_times):
    """The offset is (s - 1) A x, where s counts the intervals in time. A includes a rotation by over 45 degrees."""
    matrix = np.random.default_rng(ndim).normal(0, 0.1, (ndim, ndim))
    matrix[-2:, -2:] += [[0, -1.2], [1.2, 0]]
    domain = dr.Volume((40,) * ndim, 0.05)
    motion = SplineMotion(domain, np.array(knot_times), torch.zeros(5, ndim, *[6] * ndim))
    node_offsets = torch.tensordot(torch.tensor(matrix).float(), motion.get_node_positions(), 1)
    motion.coefficients[:] = torch.stack([(node - 2) * node_offsets for node in range(5)])

    def get_map(time):
        return np.eye(ndim) + (np.interp(time, knot_times, [0, 1, 2]) - 1) * matrix

    volume = dr.Volume((12,) * ndim, 0.05)
    positions = np.stack(np.meshgrid(*volume.centres(), indexing="ij"))
    expected_velocity = np.tensordot(-np.linalg.solve(get_map(0.8), matrix) / (1 - knot_times[1]), positions, 1)
    np.testing.assert_allclose(motion.render_velocities(volume, np.array([0.8]))[0], expected_velocity, atol=1e-3)

    expected_positions = np.tensordot(np.linalg.solve(get_map(0.9), get_map(0.05)), positions, 1)
    np.testing.assert_allclose(motion.render_displacement(volume, 0.05, 0.9), expected_positions - positions, atol=1e-4)
    _, actual_points = motion.track_points(torch.from_numpy(positions).movedim(0, -1), [0.05, 0.9])
    np.testing.assert_allclose(actual_points.movedim(-1, 0), expected_positions, atol=1e-4)
