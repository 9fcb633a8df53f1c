"""A porous rock in an in-situ experiment: textured at the pixel scale, rotated continuously, with photon noise.

Import it as `from phantoms.rock import Rock`. It needs torch and numba, which `import phantoms` does not load.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional

from phantoms.rock_deformation import Boundary, Deformation, is_inside_boundary, map_to_reference
from phantoms.rock_events import Events, sample_pore_filling, sample_voids

type Coordinates = tuple[Tensor, Tensor, Tensor]  # (axial, middle, lateral), broadcast against each other


class Scene(NamedTuple):
    """The strains and the slip at time 1, the mean amplitude of the repeated motion, and the type of events."""

    compression: float = 0.0
    expansion: float = 0.0
    barrelling: float = 0.0
    slip: float = 0.0
    bulge: float = 0.0
    events: Literal["voids", "filling"] | None = None
    half_turn_count: int = 12


SCENES = {
    "squeeze": Scene(compression=0.12, barrelling=0.06, slip=0.03),
    "creep": Scene(compression=0.013, expansion=0.004),  # at most about one pixel of motion at 128 pixels
    "breathe": Scene(bulge=0.09, half_turn_count=2),
    "crack": Scene(events="voids"),
    "drain": Scene(events="filling"),
    "still": Scene(),
}
SOURCE_DISTANCE = 4.0  # from the rotation axis, in a fan or cone beam
DETECTOR_DISTANCE = 2.0
PHOTON_COUNT = 5000  # per unattenuated cell

_VIEWS_PER_PIXEL = 4
_ANGLE_INTERLEAVING = 3  # extra angular steps in the schedule, so that successive turns do not repeat their angles
_OVERSAMPLING_FACTOR = 2  # texels per pixel, ray samples per pixel, and rays per cell

_BOUNDARIES = {2: Boundary(1.0, 0.75, 0.75), 3: Boundary(0.0, 0.72, 0.7)}
_INTERIOR_FRACTION = 0.95
_FIXED_HEIGHT = 0.6  # the axial coordinate that compression does not move
_SLIP_START_TIME = 0.4
_BAND_HALF_WIDTH = 0.05
_BAND_ANGLE_RANGE = 0.5, 0.9  # radians from the axial direction to the band's normal
_CYCLE_COUNT = 14
_EXPANSION_PER_BULGE = 0.3
_TRACKING_ITERATION_COUNT = 30

# Pores, grains and fine variation are each a Gaussian random field. Blur sigmas are in pixels, and thresholds are in
# standard deviations of the field.
_PORE_SIGMA = 2.5
_GRAIN_SIGMA = 2.0
_VARIATION_SIGMA = 1.0
_PORE_THRESHOLD = -0.6
_GRAIN_THRESHOLD = 1.6
_EDGE_SHARPNESS = 14
_MATRIX_ATTENUATION = 0.6
_GRAIN_CONTRAST = 0.35
_VARIATION_AMPLITUDE = 0.04
_BLUR_PADDING = 5  # in sigmas
_PORE_STREAM, _GRAIN_STREAM, _VARIATION_STREAM, _PHOTON_STREAM, _EVENT_STREAM = range(5)  # independent random streams

_POINT_CHUNK_SIZE = 2**23
_RAY_CHUNK_SIZE = 2**21


@dataclass(frozen=True)
class Rock:
    """A disc (2D) or cylinder (3D) of rock in [-1, 1] on every axis, for times from 0 to 1. Its peak is about 1.

    `scene` is "squeeze" (12% compression along image axis 0, with barrelling, and a shear band from time 0.4),
    "creep" (1.3% compression), "breathe" (14 cycles of uneven duration and amplitude), "crack" (seven voids open),
    "drain" (the pores fill, each in one jump) or "still". Images have `pixel_count` pixels along each axis, and pores
    are a few pixels wide at any `pixel_count`. `seed` selects the rock and the noise, on every `device` alike.
    Coordinates and components follow the image's axes, and are lengths from the centre.
    """

    scene: str
    pixel_count: int
    ndim: int = 2
    seed: int = 0
    device: torch.device | str = "cpu"

    def __post_init__(self) -> None:
        if self.scene not in SCENES:
            raise ValueError(f"scene must be one of {', '.join(SCENES)}, not {self.scene!r}.")
        if self.ndim not in _BOUNDARIES:
            raise ValueError(f"ndim must be 2 or 3, not {self.ndim!r}.")
        for name, value, min_value in ("pixel_count", self.pixel_count, 1), ("seed", self.seed, 0):
            if not isinstance(value, numbers.Integral) or value < min_value:
                raise ValueError(f"{name} must be an integer of at least {min_value}, not {value!r}.")
        if torch.device(self.device).type not in ("cpu", "cuda"):
            raise ValueError(f"device must be a CPU or CUDA device, not {self.device!r}.")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.pixel_count,) * self.ndim

    @property
    def pixel_size(self) -> float:
        return 2 / self.pixel_count

    @property
    def times(self) -> np.ndarray:
        """The time of each view."""
        return np.linspace(0, 1, _VIEWS_PER_PIXEL * self.pixel_count)

    @property
    def angles(self) -> np.ndarray:
        """The angle of each view in radians: almost six turns at a constant rate, or one turn in "breathe"."""
        view_count = len(self.times)
        half_turn_count = SCENES[self.scene].half_turn_count
        return np.arange(view_count) * math.pi * half_turn_count / (view_count + _ANGLE_INTERLEAVING)

    def compute_phase(self, times: ArrayLike) -> np.ndarray:
        """Return the phase of the cycle in "breathe", in [0, 1). The rock is undeformed at phase 0."""
        times = np.asarray(times)
        return (_CYCLE_COUNT * times + 0.25 * np.sin(5 * times)) % 1

    @cached_property
    def texture(self) -> Tensor:
        """The undeformed attenuation at twice the resolution, without the boundary, padded with one texel of zeros."""
        grain_fraction = self._sample_field(_GRAIN_SIGMA, _GRAIN_STREAM)
        grain_fraction.sub_(_GRAIN_THRESHOLD).mul_(_EDGE_SHARPNESS).sigmoid_()
        attenuation = grain_fraction.mul_(_GRAIN_CONTRAST).add_(_MATRIX_ATTENUATION)
        attenuation.add_(self._sample_field(_VARIATION_SIGMA, _VARIATION_STREAM), alpha=_VARIATION_AMPLITUDE)
        return functional.pad(attenuation.mul_(self._sample_solid_fraction()), (1, 1) * self.ndim).contiguous()

    @cached_property
    def _events(self) -> Events | None:
        """The changes in `texture`, on its padded grid."""
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(_EVENT_STREAM,)))
        match SCENES[self.scene].events:
            case "voids":
                return sample_voids(self.texture.cpu().numpy(), rng)
            case "filling":
                return sample_pore_filling(np.pad(1 - self._sample_solid_fraction().cpu().numpy(), 1), rng)
        return None

    def get_cell_size(self, is_divergent: bool = False) -> float:
        """Return the size of a detector cell, which is one pixel when projected to the rotation axis."""
        return self.pixel_size * (1 + DETECTOR_DISTANCE / SOURCE_DISTANCE if is_divergent else 1)

    def render_image(self, time: float) -> np.ndarray:
        """Return the frame at `time`. Each pixel is the mean of two samples along each axis."""
        deformation = self._get_deformation(time)
        texture = self._get_texture(time)
        pool = functional.avg_pool2d if self.ndim == 2 else functional.avg_pool3d
        slabs = []
        for points in self._iterate_grid(_OVERSAMPLING_FACTOR, torch.float32):
            reference: Coordinates = map_to_reference(*points, deformation)
            grid = self._stack_components(reference).movedim(0, -1).flip(-1)
            grid *= 1 - 2 / len(texture)  # skips the padding
            values = functional.grid_sample(texture[None, None], grid[None], align_corners=False)
            values *= is_inside_boundary(*reference, _BOUNDARIES[self.ndim])
            slabs.append(pool(values, _OVERSAMPLING_FACTOR)[0, 0].cpu())
        return torch.cat(slabs).numpy()

    def compute_displacement(self, t0: float, t1: float) -> np.ndarray:
        """Return the (ndim, *shape) displacement by `t1` of the material at each pixel's centre at `t0`."""
        start_deformation = self._get_deformation(t0)
        end_deformation = self._get_deformation(t1)
        slabs = []
        for start in self._iterate_grid(1, torch.float64):
            target = map_to_reference(*start, start_deformation)
            end: Sequence[Tensor] = start
            for _ in range(_TRACKING_ITERATION_COUNT):  # inverts the map at t1 by fixed-point iteration
                actual = map_to_reference(end[0], end[1], end[2], end_deformation)
                end = [end[axis] + (target[axis] - actual[axis]) for axis in range(3)]
            slabs.append(self._stack_components([end[axis] - start[axis] for axis in range(3)]).float().cpu())
        return torch.cat(slabs, dim=1).numpy()

    def compute_interior_mask(self, time: float) -> np.ndarray:
        """Return whether each pixel's centre is within the inner 95% of the rock at `time`, pores included."""
        deformation = self._get_deformation(time)
        axial_weight, radius, half_height = _BOUNDARIES[self.ndim]
        interior = Boundary(axial_weight, _INTERIOR_FRACTION * radius, _INTERIOR_FRACTION * half_height)
        slabs = []
        for points in self._iterate_grid(1, torch.float64):
            reference: Coordinates = map_to_reference(*points, deformation)
            slabs.append(is_inside_boundary(*reference, interior).cpu())
        return torch.cat(slabs).numpy()

    def compute_line_integrals(self, is_divergent: bool = False) -> np.ndarray:
        """Return noiseless projections at `angles` and `times`, with `pixel_count` cells along each detector axis.

        The beam is parallel, or a fan (2D) or cone (3D) if `is_divergent`. The conventions are ASTRA's.
        """
        march_rays = _get_ray_marcher(torch.device(self.device))
        angles = self.angles
        deformations = [self._get_deformation(time) for time in self.times]
        detector_shape = self.shape[1:]
        projections = torch.empty(len(angles), *detector_shape, dtype=torch.float32)
        for views in self._get_view_chunks():
            texture = self._get_texture(self.times[views.start])
            rays = self._build_rays(angles[views], self.times[views], is_divergent)
            sums = march_rays(texture, _BOUNDARIES[self.ndim], deformations[views], rays)
            step_lengths = rays[:, 3:6].square().sum(1).sqrt()
            integrals = (sums * step_lengths).view(-1, *detector_shape, _OVERSAMPLING_FACTOR)
            projections[views] = integrals.mean(-1)
        return projections.numpy()

    def simulate_projections(self, is_divergent: bool = False) -> np.ndarray:
        """Return `compute_line_integrals(is_divergent)` with the Poisson noise of `PHOTON_COUNT` photons."""
        projections = self.compute_line_integrals(is_divergent)

        def add_noise(view: np.ndarray, rng: np.random.Generator) -> None:
            view[:] = np.log(PHOTON_COUNT / rng.poisson(PHOTON_COUNT * np.exp(-view)))

        self._randomise_slices(projections, _PHOTON_STREAM, add_noise)
        return projections

    def _get_view_chunks(self) -> list[slice]:
        """Return chunks of consecutive views. No event occurs within a chunk, so its views share one texture."""
        view_count = len(self.times)
        views_per_chunk = max(1, _RAY_CHUNK_SIZE // (_OVERSAMPLING_FACTOR * math.prod(self.shape[1:])))
        boundaries = {*range(0, view_count, views_per_chunk), view_count}
        if self._events is not None:
            boundaries.update(np.searchsorted(self.times, np.unique(self._events.times), side="right").tolist())
        return list(itertools.starmap(slice, itertools.pairwise(sorted(boundaries))))

    def _get_texture(self, time: float) -> Tensor:
        """Return `texture` after the events that precede `time`."""
        if self._events is None:
            return self.texture
        change = self._events.jumps * (self._events.times < np.float64(time))
        return self.texture + torch.from_numpy(change).to(self.device)

    def _get_deformation(self, time: float) -> Deformation:
        if not 0 <= time <= 1:
            raise ValueError(f"time must be between 0 and 1, not {time!r}.")
        time = float(time)
        scene = SCENES[self.scene]
        axial_scale = 1 / (1 - scene.compression * time)
        slip = scene.slip * max(0.0, time - _SLIP_START_TIME) / (1 - _SLIP_START_TIME)
        band_angle = np.random.default_rng(self.seed).uniform(*_BAND_ANGLE_RANGE)
        amplitude = scene.bulge * (1 + 0.2 * math.sin(9 * time))
        bulge = amplitude * math.sin(math.pi * self.compute_phase(time)) ** 4
        return Deformation(
            axial_scale=axial_scale,
            axial_offset=_FIXED_HEIGHT * (1 - axial_scale),
            expansion=scene.expansion * time + _EXPANSION_PER_BULGE * bulge,
            barrelling=scene.barrelling * time,
            band_normal_axial=math.cos(band_angle) / _BAND_HALF_WIDTH,
            band_normal_lateral=math.sin(band_angle) / _BAND_HALF_WIDTH,
            slip_axial=slip * math.sin(band_angle),
            slip_lateral=-slip * math.cos(band_angle),
            bulge=bulge,
        )

    def _get_bounding_box(self, time: float) -> list[tuple[float, float]]:
        """Return the deformed rock's lower and upper bounds on the axial, middle and lateral axes."""
        deformation = self._get_deformation(time)
        _, radius, half_height = _BOUNDARIES[self.ndim]
        axial_centre = -deformation.axial_offset / deformation.axial_scale
        axial_extent = half_height / deformation.axial_scale + abs(deformation.slip_axial) + deformation.bulge
        middle_extent = radius * (1 + deformation.expansion + deformation.barrelling)
        lateral_extent = middle_extent + abs(deformation.slip_lateral)
        return [
            (axial_centre - axial_extent, axial_centre + axial_extent),
            (-middle_extent, middle_extent),
            (-lateral_extent, lateral_extent),
        ]

    def _build_rays(self, angles: np.ndarray, times: np.ndarray, is_divergent: bool) -> Tensor:
        """Return the (view, 7, ray) argument of `march_rays`. In 3D, a cell's two rays lie on its diagonal."""

        def to_tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=self.device)[..., None, None, None]

        # Tensors broadcast to (view, row, column, ray of the cell).
        sine = to_tensor(np.sin(angles))
        cosine = to_tensor(np.cos(angles))
        zero = torch.zeros_like(sine)
        offsets = self._get_axis(_OVERSAMPLING_FACTOR, torch.float32).view(self.pixel_count, _OVERSAMPLING_FACTOR)
        if self.ndim == 2:
            centres = [-sine * offsets, zero, cosine * offsets]
            directions = [-cosine, zero, -sine]
        else:
            centres = [offsets[:, None], -sine * offsets, cosine * offsets]
            directions = [zero, -cosine, -sine]
        if is_divergent:
            directions = [directions[axis] + centres[axis] / SOURCE_DISTANCE for axis in range(3)]

        # Samples lie at depths from -1 to 1 along the central ray. Those outside the bounding box are skipped.
        sample_count = _OVERSAMPLING_FACTOR * self.pixel_count
        spacing = 2 / sample_count
        origins = [centres[axis] + (spacing / 2 - 1) * directions[axis] for axis in range(3)]
        steps = [spacing * direction for direction in directions]
        bounds = to_tensor([self._get_bounding_box(time) for time in times])
        first = zero
        last = zero + (sample_count - 1)
        for axis in range(3):
            nonzero_step = torch.where(steps[axis] == 0, 1e-20, steps[axis])
            crossings = [(bounds[:, axis, side] - origins[axis]) / nonzero_step for side in range(2)]
            first = torch.maximum(first, torch.minimum(*crossings).floor())
            last = torch.minimum(last, torch.maximum(*crossings).ceil())
        first = first.clamp(max=sample_count)
        starts = [origins[axis] + first * steps[axis] for axis in range(3)]
        sample_counts = (last - first + 1).clamp(min=0)
        return torch.stack(torch.broadcast_tensors(*starts, *steps, sample_counts), dim=1).flatten(2)

    def _get_axis(self, samples_per_pixel: int, dtype: torch.dtype) -> Tensor:
        sample_count = samples_per_pixel * self.pixel_count
        return (torch.arange(sample_count, dtype=dtype, device=self.device) + 0.5) * (2 / sample_count) - 1

    def _iterate_grid(self, samples_per_pixel: int, dtype: torch.dtype) -> Iterator[Coordinates]:
        """Yield the coordinates of a regular grid, in slabs of whole pixels along the first axis."""
        axis = self._get_axis(samples_per_pixel, dtype)
        points_per_layer = samples_per_pixel * len(axis) ** (self.ndim - 1)
        slab_size = samples_per_pixel * max(1, _POINT_CHUNK_SIZE // points_per_layer)
        for axial in axis.split(slab_size):
            if self.ndim == 2:
                yield axial[:, None], axis.new_zeros(()), axis
            else:
                yield axial[:, None, None], axis[:, None], axis

    def _stack_components(self, components: Sequence[Tensor]) -> Tensor:
        """Return (axial, middle, lateral) components as one (ndim, ...) tensor."""
        return torch.stack(torch.broadcast_tensors(*(components if self.ndim == 3 else components[::2])))

    def _sample_solid_fraction(self) -> Tensor:
        return self._sample_field(_PORE_SIGMA, _PORE_STREAM).sub_(_PORE_THRESHOLD).mul_(_EDGE_SHARPNESS).sigmoid_()

    def _sample_field(self, sigma: float, stream: int) -> Tensor:
        """Return white noise on the texture's grid, blurred by a Gaussian of `sigma` pixels, with unit variance."""
        size = _OVERSAMPLING_FACTOR * self.pixel_count
        noise = np.empty((size,) * self.ndim, np.float32)
        self._randomise_slices(noise, stream, lambda out, rng: rng.standard_normal(dtype=np.float32, out=out))
        sigma_in_texels = _OVERSAMPLING_FACTOR * sigma
        padded_shape = [next_fast_len(size + math.ceil(_BLUR_PADDING * sigma_in_texels), real=True)] * self.ndim
        spectrum = torch.fft.rfftn(torch.from_numpy(noise).to(self.device), padded_shape)
        frequencies = torch.fft.fftfreq(padded_shape[0], dtype=torch.float32, device=self.device)
        response = torch.exp(-2 * (math.pi * sigma_in_texels * frequencies) ** 2)
        response[response < 1e-10] = 0  # avoids subnormal products, which are slow on a CPU
        for axis in range(self.ndim):
            spectrum.movedim(axis, -1).mul_(response[: spectrum.shape[axis]])
        field = torch.fft.irfftn(spectrum, padded_shape)[(slice(size),) * self.ndim]
        return field / field.std()

    def _randomise_slices(
        self, array: np.ndarray, stream: int, update: Callable[[np.ndarray, np.random.Generator], object]
    ) -> None:
        """Call `update(array[index], rng)` in threads. One generator per index makes the result deterministic."""

        def update_slice(index: int) -> None:
            seed = np.random.SeedSequence(self.seed, spawn_key=(stream, index))
            update(array[index], np.random.default_rng(seed))

        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            list(executor.map(update_slice, range(len(array))))


def _get_ray_marcher(device: torch.device) -> Callable[[Tensor, Boundary, list[Deformation], Tensor], Tensor]:
    """Import only the kernel for `device`: Triton is installed only with torch's CUDA builds."""
    if device.type == "cuda":
        from phantoms.rock_triton import march_rays
    else:
        from phantoms.rock_numba import march_rays
    return march_rays
