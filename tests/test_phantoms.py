import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr
import phantoms
from phantoms import blob, box, ellipse, shift, stretch, turn
from tests.helpers import compute_relative_error

GALLERY_NAMES = ["two_squares", "beating_ellipse", "granular_sample", "shepp_logan", "moving_balls"]


@given(st.sampled_from([ellipse, box, blob]), st.sampled_from([2, 3]), st.integers(0, 1000))
def test_line_integrals_match_dense_quadrature(make_shape, ndim, seed):
    rng = np.random.default_rng(seed)
    part = make_shape(rng.uniform(-0.2, 0.2, ndim), rng.uniform(0.3, 0.6, ndim), lambda t: 1 + t, rng.uniform(0, 3))
    phantom = part.moved(turn(lambda t: 2 * t, about=0.1), stretch(lambda t: 1 + t / 3), shift(lambda t: t / 5))
    origin = rng.uniform(-0.3, 0.3, ndim)
    direction = rng.normal(size=ndim)
    time = rng.random()
    distances = np.linspace(-6, 6, 120_001)
    values = phantom.compute_values(origin + distances[:, None] * direction / np.linalg.norm(direction), time)
    assert phantom.compute_line_integrals(origin, direction, time) == pytest.approx(
        np.trapezoid(values, distances), abs=5e-4
    )


@pytest.mark.parametrize("ndim", [2, 3])
def test_image_and_velocity_satisfy_optical_flow_equation(ndim):
    gaussian = blob([0.1, -0.2, 0.1][:ndim], [0.2, 0.3, 0.25][:ndim])
    phantom = gaussian.moved(turn(lambda t: t), shift(lambda t: 0.3 * t**2))
    volume = dr.Volume((64,) * ndim, 2 / 64)
    previous_frame, frame, next_frame = phantom.image([0.499, 0.5, 0.501], volume, samples=1)
    advection_term = (phantom.velocity([0.5], volume)[0] * np.gradient(frame, volume.pixel_size)).sum(0)
    assert compute_relative_error(-advection_term, (next_frame - previous_frame) / 0.002) < 0.06


def test_row_zero_is_at_positive_y():
    frame = ellipse((0.5, 0.5), 0.2).image([0], dr.Volume((2, 2), 1.0), samples=200)[0]
    np.testing.assert_allclose(frame, [[0, np.pi * 0.04], [0, 0]], atol=1e-3)


@pytest.mark.parametrize("name", GALLERY_NAMES)
def test_gallery_phantom_moves_within_unit_box(name):
    phantom = getattr(phantoms, name)()
    frames = phantom.image(np.linspace(0, 1, 9), dr.Volume((44,) * phantom.ndim, 0.05), samples=2)
    unit_box = (slice(None), *[slice(2, -2)] * phantom.ndim)
    assert frames.min() > -1e-9
    assert frames.max() == pytest.approx(1)
    assert frames.sum() == pytest.approx(frames[unit_box].sum())
    assert np.abs(frames[2] - frames[0]).max() > 0.3


def test_parts_with_different_dimensions_are_rejected():
    with pytest.raises(ValueError, match="all be 2D or all be 3D"):
        ellipse((0, 0), 1) + ellipse((0, 0, 0), 1)


@pytest.mark.parametrize(
    ("centre", "semi_axes", "message"),
    [((0,), 1, "centre must be"), ((0, 0), -1, "positive size"), ((0, 0), (1, 1, 1), "one per axis")],
)
def test_invalid_shape_arguments_are_rejected(centre, semi_axes, message):
    with pytest.raises(ValueError, match=message):
        ellipse(centre, semi_axes)


def test_simulated_noise_has_requested_standard_deviation():
    arguments = phantoms.two_squares(), dr.ParallelBeam(64, 0.03), "random", np.linspace(0, 1, 200)
    noiseless_projections = dr.simulate(*arguments, noise=0).projections
    gaussian_noise = dr.simulate(*arguments, noise=0.05).projections - noiseless_projections
    assert np.std(gaussian_noise) == pytest.approx(0.05, rel=0.03)
    poisson_scan = dr.simulate(*arguments, photons=1e4)
    poisson_noise = poisson_scan.projections - noiseless_projections
    assert np.std(poisson_noise * np.sqrt(poisson_scan.weights)) == pytest.approx(1, rel=0.03)
    assert np.isfinite(dr.simulate(*arguments, photons=0.1).projections).all()
    first_scan, second_scan = (dr.simulate(*arguments, seed=3) for _ in range(2))
    np.testing.assert_array_equal(first_scan.projections, second_scan.projections)


def test_view_angles_follow_requested_order():
    np.testing.assert_allclose(np.degrees(dr.view_angles("golden", 3)), [0, 137.5078, 275.0155], atol=1e-3)
    np.testing.assert_allclose(dr.view_angles("sequential", 3, step=0.1), [0, 0.1, 0.2])
    quadrant_counts, _ = np.histogram(dr.view_angles("random", 4000), 4, (0, 2 * np.pi))
    assert quadrant_counts.min() > 900
