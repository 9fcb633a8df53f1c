"""Users' terms, data terms, detector responses and warm starts in the methods that store arrays."""

import copy

import numpy as np
import pytest
import torch

import dynrecon as dr
from tests.helpers import TIMES, VOLUME, compute_disc_psnr, make_drifting_disc, make_problem, run_reconstruction

SHORT_GRID = dr.Grid(frames=10, alternations=8)
DIVERGENCE = dr.Term("divergence", 1e-3, lambda u, v: v.divergence)
ITERATIVE_METHODS = pytest.mark.parametrize(
    "method", [pytest.param(SHORT_GRID, marks=pytest.mark.slow), dr.SIRT(window=30)], ids=["grid", "sirt"]
)


def measure_psnr(scan, method, **objective_options):
    return compute_disc_psnr(run_reconstruction(scan, method, objective=dr.Objective(**objective_options)))


def measure_mean_divergence(result):
    velocity = result.velocity(TIMES)
    return np.abs(sum(np.gradient(velocity[:, axis], VOLUME.pixel_size, axis=axis + 1) for axis in range(2))).mean()


def apply_blur(views):
    kernel = torch.exp(-0.5 * (torch.arange(-5, 6) / 1.5) ** 2).to(views)
    return torch.nn.functional.conv1d(views[:, None], (kernel / kernel.sum())[None, None], padding=5)[:, 0]


@pytest.fixture(scope="module")
def grid_result(scan):
    return run_reconstruction(scan, SHORT_GRID)


def test_incompressibility_term_reduces_divergence_tenfold(scan, grid_result):
    result = run_reconstruction(scan, SHORT_GRID, objective=dr.Objective(terms=[DIVERGENCE]))
    assert measure_mean_divergence(result) < measure_mean_divergence(grid_result) / 10
    assert compute_disc_psnr(result) > compute_disc_psnr(grid_result) - 2
    assert result.history["divergence"][-1] == pytest.approx(measure_mean_divergence(result), rel=0.5)


@pytest.mark.slow
def test_smoothness_reduces_jerk(scan):
    def measure_jerk(smoothness):
        objective = dr.Objective(coherence=3e-5, smoothness=smoothness, inertia=0, edge_beta=0)
        return run_reconstruction(scan, dr.Grid(frames=10, alternations=3), objective=objective).history["jerk"][-1]

    assert measure_jerk(1e-5) < measure_jerk(1e-12) / 5


def test_user_flow_term_estimates_velocity_without_builtin_flow_term(scan):
    term = dr.Term("advection", 2e-3, lambda u, v: u.time_derivative + (u.gradient * v.value).sum(-1))
    method = dr.Grid.published(frames=10, alternations=4, iterations=30)
    result = run_reconstruction(scan, method, objective=dr.Objective(gamma=0, terms=[term]))
    disc_mask = make_drifting_disc().image([0.5], VOLUME)[0] > 0.9
    actual = result.velocity([0.5])[0][:, disc_mask].mean(1)
    expected = make_drifting_disc().velocity([0.5], VOLUME)[0][:, disc_mask].mean(1)
    assert actual @ expected > 0.95 * np.linalg.norm(actual) * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        (lambda u, v: u.value**2, "not affine in the image"),
        (lambda u, v: (u.value - 5).clamp_min(0), "not affine in the image"),
        (lambda u, v: 2 * u.value - u.value.detach(), "not affine in the image"),
        (lambda u, v: v.value.norm(dim=-1), "not affine in the velocity"),
        (lambda u, v: u.value.detach(), "has no derivative"),
        (lambda u, v: v.curl, "failed on samples"),
        (lambda u, v: u.value.mean(), "leading axes"),
        (None, "no residual function"),
    ],
)
def test_grid_rejects_unsupported_term_by_name_before_first_step(scan, residual, message):
    objective = dr.Objective(terms=[dr.Term("custom", 1e-3, residual)])
    problem = make_problem(scan, VOLUME, scan.projections, None, user_objective=objective)
    with pytest.raises(dr.InputError, match=f"'custom'.*{message}"):
        dr.Grid().start(problem)


@pytest.mark.parametrize("method", [dr.Grid(frames=1), dr.Grid(motion=False, frames=2)])
def test_terms_apply_without_motion(scan, method):
    terms = [DIVERGENCE, dr.Term("offset", 10, lambda u, v: u.value, "l2")]
    result = run_reconstruction(scan, method, objective=dr.Objective(terms=terms, coherence=1, smoothness=1))
    assert result.history["divergence"][-1] == 0
    assert result.image(TIMES).max() < 0.1


def test_resumed_run_with_user_terms_matches_uninterrupted_run(scan, tmp_path):
    method = dr.Grid(frames=6, alternations=2, iterations=3)
    terms = [DIVERGENCE, dr.Term("slope", 1e-4, lambda u, v: u.gradient, "l2")]
    options = {"objective": dr.Objective(terms=terms, coherence=1e-5, smoothness=1e-6)}
    expected = run_reconstruction(scan, method, **options)
    options["checkpoint"] = tmp_path / "checkpoint.h5"
    run_reconstruction(scan, method, callbacks=[lambda result: len(result.history["step"]) == 3], **options)
    actual = run_reconstruction(scan, method, **options)
    np.testing.assert_array_equal(actual.image(TIMES), expected.image(TIMES))


@ITERATIVE_METHODS
def test_huber_with_outliers_is_within_one_decibel_of_clean_scan(scan, method):
    generator = np.random.default_rng(0)
    outliers = generator.uniform(0, 3, scan.projections.shape)
    projections = np.where(generator.random(outliers.shape) < 0.01, outliers, scan.projections)
    corrupted_scan = copy.replace(scan, projections=projections)
    clean_psnr = measure_psnr(scan, method)
    assert measure_psnr(corrupted_scan, method) < clean_psnr - 3
    assert measure_psnr(corrupted_scan, method, data=dr.Huber(0.02)) > clean_psnr - 1  # twice the noise


@ITERATIVE_METHODS
def test_detector_response_increases_psnr_of_blurred_scan(scan, method):
    exact_scan = dr.simulate(make_drifting_disc(), scan.geometry, scan.angles, TIMES, noise=0)
    projections = apply_blur(torch.tensor(exact_scan.projections)).numpy() + scan.projections - exact_scan.projections
    blurred_scan = copy.replace(scan, projections=projections)
    gain = measure_psnr(copy.replace(blurred_scan, detector_response=apply_blur), method) - measure_psnr(
        blurred_scan, method
    )
    assert gain > (2 if method is SHORT_GRID else 0.3)


@pytest.mark.parametrize("method", [dr.Grid(frames=12, alternations=2), dr.SIRT(window=10, iterations=1)])
def test_warm_start_increases_psnr_of_short_run(scan, grid_result, method):
    warm_psnr = compute_disc_psnr(run_reconstruction(scan, method, initial=grid_result))
    assert warm_psnr > compute_disc_psnr(run_reconstruction(scan, method)) + 2


@pytest.mark.parametrize(
    ("method", "objective", "message"),
    [
        (dr.FBP(), dr.Objective(terms=[DIVERGENCE]), "FBP cannot take the term 'divergence'"),
        (dr.SIRT(), dr.Objective(terms=[DIVERGENCE]), "SIRT cannot take the term 'divergence'"),
        (dr.FBP(), dr.Objective(data=dr.Huber(0.1)), "FBP cannot take the data term Huber"),
    ],
)
def test_baselines_reject_unsupported_objective_by_name(scan, method, objective, message):
    with pytest.raises(dr.InputError, match=message):
        run_reconstruction(scan, method, objective=objective)


def test_fbp_rejects_initial_and_warns_of_detector_response(scan, grid_result):
    with pytest.raises(dr.InputError, match="initial"):
        run_reconstruction(scan, dr.FBP(), initial=grid_result)
    with pytest.warns(dr.FitWarning, match="detector_response"):
        dr.FBP().start(make_problem(scan, VOLUME, scan.projections, None, detector_response=apply_blur))
