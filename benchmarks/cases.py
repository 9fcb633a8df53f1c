"""Simulated scans with their ground truth. Each has one view per time."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

import dynrecon as dr
import phantoms
from phantoms import Phantom, blob, box, ellipse, shift, stretch, turn


def compute_psnr(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the PSNR in dB with peak 1, over all elements."""
    return float(-10 * np.log10(np.mean((actual - expected) ** 2)))


def get_central_slice(frame: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the central slice of a 3D `frame` along `axis`. A 2D frame is returned unchanged."""
    return frame if frame.ndim == 2 else frame.take(frame.shape[axis] // 2, axis)


@dataclass(frozen=True)
class Case:
    make_phantom: Callable[[], Phantom]
    angle_order: str = "random"
    view_count: int = 100
    pixel_count: int = 64
    noise: float = 0.01
    is_fan_beam: bool = True

    @cached_property
    def volume(self) -> dr.Volume:
        return dr.Volume((self.pixel_count,) * self.make_phantom().ndim, 2 / self.pixel_count)

    @property
    def is_small(self) -> bool:
        return self.pixel_count <= 128 and self.volume.ndim == 2

    @property
    def geometry(self) -> dr.Geometry:
        cell_count = self.pixel_count
        if self.volume.ndim == 3:
            return dr.ConeBeam((cell_count, cell_count), 3.5 / cell_count, 3.0, 2.0)
        if self.is_fan_beam:
            return dr.FanBeam(cell_count, 3.5 / cell_count, 3.0, 2.0)
        return dr.ParallelBeam(cell_count, 2.2 / cell_count)

    @property
    def truth_times(self) -> np.ndarray:
        return np.linspace(0, 1, 34 if self.is_small else 7)

    @cached_property
    def truth(self) -> np.ndarray:
        return self.make_phantom().image(self.truth_times, self.volume, samples=8 if self.is_small else 4)

    def simulate_scan(self, seed: int = 1) -> dr.Scan:
        phantom = self.make_phantom()
        times = np.linspace(0, 1, self.view_count)
        ray_count = 8 if self.is_small else self.volume.ndim
        return dr.simulate(phantom, self.geometry, self.angle_order, times, self.noise, seed, rays_per_cell=ray_count)

    def score_frames(self, frames: np.ndarray) -> float:
        """Return the PSNR of `frames` at `truth_times`."""
        return compute_psnr(frames, self.truth)

    def score_result(self, result: dr.Result) -> float:
        return self.score_frames(result.image(self.truth_times))

    def get_display_image(self, frames: np.ndarray) -> np.ndarray:
        """Return the frame at about time 0.4, or its central slice."""
        return get_central_slice(frames[2 * len(frames) // 5])


def make_static_phantom() -> Phantom:
    body = ellipse((0, 0), (0.85, 0.75), 0.3) + box((-0.35, 0.2), (0.35, 0.25), 0.7, 0.4)
    return body + ellipse((0.35, 0.2), (0.12, 0.22), 0.4) + ellipse((0.1, -0.4), 0.15, -0.3)


def make_rotating_phantom() -> Phantom:
    return make_static_phantom().moved(turn(lambda t: np.pi / 2 * t))


def make_textured_phantom() -> Phantom:
    sample = ellipse((0, 0), 0.75, 0.45)
    blob_parameters = np.random.default_rng(3).uniform((0, 0, 0.025, -0.3), (0.4, 2 * np.pi, 0.06, 0.35), (70, 4))
    for squared_radius, angle, size, value in blob_parameters:
        sample += blob(np.sqrt(squared_radius) * np.array([np.cos(angle), np.sin(angle)]), size, value)
    return sample.moved(stretch(lambda t: [[1 + 0.15 * t, 0.2 * t], [0, 1 - 0.2 * t]]))


def make_fine_grained_phantom() -> Phantom:
    """Return grains three to ten pixels wide at 512², in a disc that is compressed, sheared and rotated."""
    sample = ellipse((0, 0), 0.78, 0.45)
    grain_parameters = np.random.default_rng(4).uniform((0, 0, 0.006, -0.4), (0.55, 2 * np.pi, 0.02, 0.5), (400, 4))
    for squared_radius, angle, size, value in grain_parameters:
        sample += ellipse(np.sqrt(squared_radius) * np.array([np.cos(angle), np.sin(angle)]), size, value)
    return sample.moved(stretch(lambda t: [[1 + 0.1 * t, 0.1 * t * t], [0, 1 - 0.2 * t]]), turn(lambda t: 0.1 * t))


def make_cracking_phantom() -> Phantom:
    def compute_half_width(t: float) -> float:
        return 0.12 * max(0.0, t - 0.3) / 0.7

    left = box((-0.3, 0), (0.6, 1.1), 0.6) + ellipse((-0.3, 0.25), 0.13, 0.4)
    right = box((0.3, 0), (0.6, 1.1), 0.6) + ellipse((0.33, -0.2), 0.15, -0.4)
    left_motion = shift(lambda t: (-compute_half_width(t), 0))
    right_motion = shift(lambda t: (compute_half_width(t), compute_half_width(t) / 2))
    return left.moved(left_motion) + right.moved(right_motion)


def make_filling_phantom() -> Phantom:
    def make_ramp(start_time: float) -> Callable[[float], float]:
        return lambda t: -0.4 + 0.9 * float(np.clip((t - start_time) / 0.4, 0, 1))

    body = ellipse((0, 0), 0.8, 0.5)
    return body + ellipse((-0.3, -0.25), 0.22, make_ramp(0.1)) + box((0.3, 0.25), 0.3, make_ramp(0.45))


CASES = {
    "squares": Case(phantoms.two_squares),
    "squares_sequential": Case(phantoms.two_squares, "sequential"),
    "beating": Case(phantoms.beating_ellipse),
    "grains": Case(phantoms.granular_sample, "golden", 400, 128, is_fan_beam=False),
    "filling": Case(make_filling_phantom, "golden", 200, is_fan_beam=False),
    "head": Case(phantoms.shepp_logan, "golden", 200),
    "rotation": Case(make_rotating_phantom),
    "texture": Case(make_textured_phantom, "golden", 200, is_fan_beam=False),
    "crack": Case(make_cracking_phantom, "golden"),
    "fast_beating": Case(lambda: phantoms.beating_ellipse(beats=5), view_count=200),
    "noisy": Case(phantoms.two_squares, noise=0.1),
    "clean": Case(phantoms.two_squares, noise=0.001),
    "balls": Case(phantoms.moving_balls, "golden", 100, 32),
    "still": Case(make_static_phantom),
}
ALL_CASES = CASES | {
    "beating_sequential": Case(phantoms.beating_ellipse, "sequential"),
    "large": Case(make_fine_grained_phantom, "golden", 2000, 512, is_fan_beam=False),
}


@cache  # a case caches its ground truth
def get_case(name: str, size: int | None = None) -> Case:
    """Return the case called `name`, with `size` pixels and detector cells across if that is not None."""
    return ALL_CASES[name] if size is None else copy.replace(ALL_CASES[name], pixel_count=size)
