"""Simulated scans, computed from a phantom's exact line integrals without discretising it."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from dynrecon.projection.binning import DetectorResponse
from dynrecon.projection.rays import Beam
from dynrecon.scans.detector_response import validate_detector_response
from dynrecon.scans.exposure import Exposure
from dynrecon.scans.geometry import Floats, Geometry
from dynrecon.scans.scan import Scan, validate_views
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_choice, validate_float, validate_integer, validate_type, validate_vector
from phantoms.phantom import Phantom, convert_to_world_axes

_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)
_EXPOSURE_SAMPLE_COUNT = 24
_DEFAULT_NOISE = 0.01
_DEFAULT_RAYS_PER_CELL = {2: 8, 3: 3}  # by ndim
_MIN_PHOTON_COUNT = 0.5  # keeps the logarithm finite


def view_angles(order: str, views: int, *, step: float = np.pi / 20, seed: int = 0) -> Floats:
    """Return `views` angles in radians. `order` is "random", "sequential" (`step` apart) or "golden"."""
    validate_choice("The order of angles", order, ("random", "sequential", "golden"))
    view_count = validate_integer("views", views)
    if order == "random":
        generator = np.random.default_rng([validate_integer("seed", seed, min_value=0), 1])
        return generator.uniform(0, 2 * np.pi, view_count)
    step = validate_float("step", step) if order == "sequential" else _GOLDEN_ANGLE
    return np.arange(view_count, dtype=np.float64) * step


def simulate(
    phantom: Phantom,
    geometry: Geometry,
    angles: ArrayLike | str,
    times: ArrayLike,
    noise: float | None = None,
    seed: int = 0,
    *,
    photons: float | None = None,
    rays_per_cell: int | None = None,
    exposure: ArrayLike | None = None,
    sweep: ArrayLike | None = None,
    detector_response: DetectorResponse | None = None,
) -> Scan:
    """Return a scan of `phantom`. `angles` are in radians, or an `order` for `view_angles`.

    `noise` is the standard deviation of Gaussian noise. It defaults to 0.01, or to 0 if `photons` is given.
    `photons` is the mean count in an unattenuated cell. It adds Poisson noise, and the counts become the weights.
    Each cell is the mean of `rays_per_cell` rays along each of its axes: by default, 8 in 2D and 3 in 3D.
    Each view is averaged over `exposure` and `sweep`, as in `Scan`. `detector_response` precedes the noise.
    """
    validate_type("phantom", phantom, Phantom, "a Phantom, such as phantoms.two_squares()")
    validate_type("geometry", geometry, Geometry, "a ParallelBeam, FanBeam or ConeBeam")
    if phantom.ndim != geometry.ndim:
        raise InputError(f"phantom is {phantom.ndim}D, but geometry is {geometry.ndim}D.")
    if isinstance(angles, str):
        angles = view_angles(angles, len(validate_vector("times", times)), seed=seed)
    angles, times = validate_views(angles, times)
    if noise is None:
        noise = _DEFAULT_NOISE if photons is None else 0
    noise = validate_float("noise", noise, min_value=0)
    if photons is not None:
        photons = validate_float("photons", photons, greater_than=0)
    if rays_per_cell is None:
        rays_per_cell = _DEFAULT_RAYS_PER_CELL[geometry.ndim]
    rays_per_cell = validate_integer("rays_per_cell", rays_per_cell)
    generator = np.random.default_rng(validate_integer("seed", seed, min_value=0))
    view_exposure = Exposure.from_arguments(exposure, sweep, angles, times)

    projections = _project_phantom(phantom, geometry, angles, times, view_exposure, rays_per_cell)
    if detector_response is not None:
        validate_detector_response(detector_response, geometry.detector_shape)
        projections = detector_response(torch.from_numpy(projections).float()).detach().double().numpy()
    photon_counts = None
    if photons is not None:
        photon_counts = generator.poisson(photons * np.exp(-projections)).clip(_MIN_PHOTON_COUNT)
        projections = np.log(photons / photon_counts)
    projections += noise * generator.standard_normal(projections.shape)
    return Scan(
        projections,
        angles,
        times,
        geometry,
        photon_counts,
        exposure,
        sweep,
        angle_unit="radians",
        line_integrals=True,
        detector_response=detector_response,
    )


def _project_phantom(
    phantom: Phantom, geometry: Geometry, angles: Floats, times: Floats, exposure: Exposure | None, rays_per_cell: int
) -> Floats:
    """Return noise-free (views, *detector) line integrals, averaged over each cell and each view's `exposure`."""
    if exposure is None:
        sample_angles = angles[:, None]
        sample_times = times[:, None]
    else:
        sample_angles, sample_times = exposure.get_exposure_samples(angles, times, _EXPOSURE_SAMPLE_COUNT)
    samples_per_view = sample_times.shape[1]
    beam = Beam(geometry, sample_angles.ravel())
    projections = np.zeros((len(angles), *geometry.detector_shape))
    for sample_index, time in enumerate(sample_times.ravel()):
        rays = beam.get_all_rays(slice(sample_index, sample_index + 1), rays_per_cell)
        origins = convert_to_world_axes(rays.origins[0].numpy())
        directions = convert_to_world_axes(rays.directions[0].numpy())
        integrals = phantom.compute_line_integrals(origins, directions, time).reshape(*geometry.detector_shape, -1)
        projections[sample_index // samples_per_view] += integrals.mean(-1) / samples_per_view
    return projections
