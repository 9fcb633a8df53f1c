"""`Result.evaluate_terms`, against integrals of an analytic field's exact derivatives."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.autograd.functional import jvp

import dynrecon as dr
from dynrecon.projection import rendering
from dynrecon.projection.rays import make_centred_lattice
from phantoms import blob
from tests.helpers import TIMES, VOLUME, make_drifting_disc, run_reconstruction

DIVERGENCE = dr.Term("divergence", 1e-3, lambda u, v: v.divergence)
SPEED = dr.Term("speed", 0, lambda u, v: v.value, norm="l2")


def compute_image(points):
    return 0.2 + (-4 * (points[..., :-1] - 0.3 * points[..., -1:]).square().sum(-1)).exp()


def compute_velocity(points):
    positions = points[..., :-1]
    return 0.3 * (1.5 * positions.roll(1, -1) + positions + 2 * points[..., -1:]).sin() + 0.2 * positions


class AnalyticModel:
    """Records the largest number of pixels that it is asked for."""

    max_pixel_count = 0

    def get_points(self, volume, time):
        self.max_pixel_count = max(self.max_pixel_count, math.prod(volume.shape))
        axes = np.meshgrid(*volume.centres(), indexing="ij")
        return torch.from_numpy(np.stack([*axes, np.full(volume.shape, time)], -1)).float()

    def image(self, volume, time):
        return compute_image(self.get_points(volume, time))

    def velocity(self, volume, time):
        return compute_velocity(self.get_points(volume, time)).movedim(-1, 0)


def compute_exact_terms(ndim):
    """Integrate over [-1, 1]^ndim and [0, 1] by the midpoint rule, with derivatives from automatic differentiation."""
    size = {2: 30, 3: 13}[ndim]
    points = make_centred_lattice((size,) * (ndim + 1)).roll(-1, 1) * (2 / size)  # the time varies slowest
    points[:, -1] = (points[:, -1] + 1) / 2
    axis_directions = [direction.expand_as(points) for direction in torch.eye(ndim + 1, dtype=torch.float64)]
    image_jacobian, velocity_jacobian = (
        torch.stack([jvp(function, points, directions)[1] for directions in axis_directions], -1)
        for function in (compute_image, compute_velocity)
    )
    velocity = compute_velocity(points)
    tangents = torch.nn.functional.pad(velocity, (0, 1), value=1.0)
    slopes = image_jacobian[:, :-1].norm(dim=-1)
    edge_strength = slopes / slopes.mean()
    homogeneous = torch.nn.functional.pad(points[:, :-1], (0, 1), value=1.0)

    def fit_affine(vectors):
        weights = edge_strength.sqrt()[:, None]
        systems = ((weights * values).unflatten(0, (size, -1)) for values in (homogeneous, vectors))
        return torch.linalg.lstsq(*systems).solution.mT.repeat_interleave(size**ndim, 0)

    def differentiate_twice(directions):
        return jvp(lambda x: jvp(compute_velocity, x, directions, create_graph=True)[1], points, directions)[1]

    affine = fit_affine(velocity)
    affine_jerk = fit_affine(differentiate_twice(axis_directions[-1])) @ homogeneous[..., None]
    affine_jerk += 2 * fit_affine(velocity_jacobian[..., -1])[..., :-1] @ velocity[..., None]
    shear = (velocity_jacobian[..., :-1] - affine[..., :-1]).norm(dim=-1).sum(-1)
    velocity_variation = velocity_jacobian[..., :-1].norm(dim=-1).sum(-1)
    densities = {
        "tv_image": slopes,
        "tv_velocity": velocity_variation,
        "flow": (image_jacobian * tangents).sum(-1).abs(),
        "edge_tv_velocity": edge_strength * velocity_variation,
        "unsteadiness": velocity_jacobian[..., -1].abs().sum(-1),
        "local_shear": edge_strength * shear + 0.25 * affine.abs().sum((1, 2)),
        "jerk": edge_strength * (differentiate_twice(tangents) - affine_jerk[..., 0]).norm(dim=-1),
        "divergence": velocity_jacobian.diagonal(dim1=1, dim2=2).sum(-1).abs(),
        "speed": velocity.square().sum(-1),
    }
    return {name: float(density.mean()) for name, density in densities.items()}


def create_result(model, size, ndim):
    """Return a scan whose domain is [-1, 1]^ndim, and a result of it with `model` on `size` pixels across."""
    geometry = dr.ParallelBeam((16,) * (ndim - 1), 2 / 16)
    scan = dr.simulate(blob((0,) * ndim, 0.15), geometry, "golden", np.linspace(0, 1, 5), rays_per_cell=1)
    volume = dr.Volume((size,) * ndim, 2 / size)
    result = run_reconstruction(scan, dr.FBP(), volume=volume)
    assert result.units.length == 1
    return scan, copy.replace(result, model=model)


@pytest.mark.parametrize(("size", "ndim", "is_array"), [(32, 2, False), (500, 2, False), (64, 2, True), (40, 3, False)])
def test_terms_match_exact_integrals(size, ndim, is_array):
    model = AnalyticModel()
    if is_array:
        model = dr.Frames.from_model(model, dr.Volume((size,) * ndim, 2 / size), TIMES)
    scan, result = create_result(model, size, ndim)
    actual = result.evaluate_terms(scan, dr.Objective(terms=[DIVERGENCE, SPEED]))
    del actual["data"]
    assert actual == pytest.approx(compute_exact_terms(ndim), rel=0.02)


@pytest.mark.parametrize("ndim", [2, 3])
def test_large_volume_is_rendered_in_slabs(ndim, monkeypatch):
    model = AnalyticModel()
    scan, result = create_result(model, {2: 200, 3: 32}[ndim], ndim)
    expected = 0.5 * np.mean((result.project(scan.angles, scan.times) - scan.projections) ** 2)
    monkeypatch.setattr(rendering, "_MAX_SLAB_PIXEL_COUNT", 7000)
    model.max_pixel_count = 0
    assert result.evaluate_terms(scan)["data"] * result.units.projection**2 == pytest.approx(expected, rel=1e-4)
    assert model.max_pixel_count <= 7000


def test_terms_do_not_depend_on_scaling_of_result(scan):
    result = run_reconstruction(scan, dr.Grid(alternations=1))
    units = copy.replace(result.units, length=2 * result.units.length, attenuation=3 * result.units.attenuation)
    frames = result.model
    model = dr.Frames(frames.volume.scale_lengths(0.5), frames.times, frames.images / 3, frames.velocities / 2)
    actual = copy.replace(result, model=model, units=units).evaluate_terms(scan)
    assert actual == pytest.approx(result.evaluate_terms(scan), rel=1e-3)


def test_static_scan_has_no_terms_of_motion(scan):
    static_scan = dr.simulate(make_drifting_disc(), scan.geometry, "golden", np.zeros(20))
    terms = run_reconstruction(static_scan, dr.FBP()).evaluate_terms(static_scan)
    assert {name for name, value in terms.items() if value} == {"data", "tv_image"}


def test_loaded_objective_keeps_terms_and_requires_their_functions(scan, tmp_path):
    objective = dr.Objective(terms=[DIVERGENCE], data=dr.Huber(0.1))
    result = copy.replace(run_reconstruction(scan, dr.FBP()), objective=objective)
    result.save(tmp_path / "result.h5", times=[])
    loaded = dr.load_result(tmp_path / "result.h5")
    assert loaded.objective.data == objective.data
    assert loaded.objective.get_term_weights() == {"divergence": 1e-3}
    assert loaded.evaluate_terms(scan, objective) == result.evaluate_terms(scan)
    with pytest.raises(dr.InputError, match="'divergence' has no residual function"):
        loaded.evaluate_terms(scan)
    with pytest.raises(dr.InputError, match="'divergence' has no residual function"):
        dr.reconstruct(scan, volume=VOLUME, objective=loaded.objective, callbacks=[pytest.fail])
