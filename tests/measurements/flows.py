"""Results of an analytic model, whose motion and image are known exactly."""

import numpy as np
import torch
from scipy.linalg import expm
from scipy.special import expit

import dynrecon as dr
from dynrecon.problem.units import Units

SAMPLE_RADIUS = 0.65


class LinearFlow:
    """A disc or ball that v = A x + b carries, and whose attenuation grows by `uptake`.

    It is textured where `is_textured(reference_points)`. Its `velocity` is `velocity_ratio` times the true one.
    """

    def __init__(self, gradient, shift=0.0, uptake=0.0, is_textured=lambda points: True, velocity_ratio=1.0):
        self.gradient = np.array(gradient, float)
        self.shift = np.broadcast_to(shift, len(self.gradient))
        self.uptake = uptake
        self.is_textured = is_textured
        self.velocity_ratio = velocity_ratio

    def move_points(self, points, duration):
        generator = np.vstack([np.column_stack([self.gradient, self.shift]), np.zeros(len(self.shift) + 1)])
        matrix = expm(generator * duration)
        return points @ matrix[:-1, :-1].T + matrix[:-1, -1]

    def image(self, volume, time):
        points = self.move_points(volume.get_points(), -time)
        texture = 0.1 * np.sin(22 * points).sum(-1) * self.is_textured(points)
        sample = expit((SAMPLE_RADIUS - np.linalg.norm(points, axis=-1)) / 0.015)
        return torch.tensor(sample * (0.6 + texture) * (1 + self.uptake * time), dtype=torch.float32)

    def velocity(self, volume, time):
        return self.velocity_ratio * torch.tensor(volume.get_points() @ self.gradient.T + self.shift).movedim(-1, 0)


def make_result(model, size, length=1.0, noise=0.02, view_count=200):
    """Return a result on [-length, length]^d, with times from 0 to 1."""
    ndim = len(model.gradient)
    volume = dr.Volume((size,) * ndim, 2 * length / size)
    return dr.Result(
        model=model,
        units=Units(length, 1 / length, 1.0, 0.0),
        volume=volume,
        domain=volume,
        geometry=dr.ParallelBeam(size if ndim == 2 else (size, size), volume.pixel_size),
        times=np.linspace(0, 1, view_count),
        objective=dr.Objective(),
        history={},
        stop_reason=dr.StopReason.COMPLETED,
        noise=noise,
        residual_source=noise,
        held_out_error=None,
        choices={},
        settings={"view_count": view_count},
    )


def get_radii(volume):
    return np.linalg.norm(volume.get_points(), axis=-1)
