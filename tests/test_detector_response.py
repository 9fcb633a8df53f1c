"""A detector response, outliers and photon noise, in the inputs and the diagnostics of a reconstruction."""

import copy

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d

import dynrecon as dr
from dynrecon.output.residual import compute_residual_sinogram
from dynrecon.solvers import residual_sample
from phantoms import blob, moving_balls
from tests.helpers import TIMES, VOLUME, make_drifting_disc, run_reconstruction

GEOMETRY = dr.ParallelBeam(64, 2 / 64)
NOISE = 0.02


def apply_blur(views):
    matrix = gaussian_filter1d(np.eye(views.shape[-1]), 1.5, axis=1, mode="constant")
    return views @ torch.from_numpy(matrix).to(views)


class ExactMethod:
    """Returns the drifting disc itself."""

    steps = 1

    def start(self, problem):
        self.problem = problem
        return self

    def step(self, index):
        return {"data": 0.0}

    def model(self):
        problem = self.problem
        images = make_drifting_disc().image(TIMES, problem.volume) / problem.projection_unit
        return dr.Frames(problem.volume, TIMES, torch.from_numpy(images).float())


def simulate_scan(**options):
    return dr.simulate(make_drifting_disc(), GEOMETRY, "golden", TIMES, **{"noise": NOISE} | options)


def run_exact_method(scan, **options):
    return dr.reconstruct(scan, ExactMethod(), progress=False, **options)


@pytest.fixture(scope="module")
def blurred_scan():
    return simulate_scan(noise=0.004, detector_response=apply_blur)


def test_every_prediction_includes_response(blurred_scan):
    result = run_exact_method(blurred_scan)
    comparison = dr.compare(blurred_scan, {"exact": ExactMethod()}, progress=False)
    errors = [
        result.residual,
        np.std(result.project(blurred_scan.angles, TIMES) - blurred_scan.projections),
        compute_residual_sinogram(result, blurred_scan)[1].std(),
        comparison.scores["exact"]["held-out RMS"],
        np.sqrt(2 * result.evaluate_terms(blurred_scan)["data"]) * result.units.projection,
    ]
    assert errors == pytest.approx([0.004] * 5, rel=0.2)
    unblurred = result.project(blurred_scan.angles, TIMES, detector_response=lambda views: views)
    assert np.std(unblurred - blurred_scan.projections) > 0.01


def test_residual_sinogram_includes_response_across_rows_and_exposure():
    geometry = dr.ParallelBeam((9, 12), 2 / 12)
    options = {"detector_response": lambda views: views.roll(2, 1), "sweep": 0.8, "rays_per_cell": 1}
    scan = dr.simulate(moving_balls(), geometry, "golden", np.zeros(4), **options)
    result = run_reconstruction(copy.replace(scan, detector_response=None), dr.FBP(), volume=None)
    expected = scan.projections - result.project(scan.angles, scan.times, detector_response=scan.detector_response)
    np.testing.assert_allclose(compute_residual_sinogram(result, scan)[1], expected[:, 4], atol=1e-5)


def test_saving_and_loading_report_that_response_is_not_stored(blurred_scan, tmp_path):
    result = run_exact_method(blurred_scan)
    for name, value in ("scan.h5", blurred_scan), ("result.h5", result):
        with pytest.warns(UserWarning, match="function, so it is not stored"):
            value.save(tmp_path / name)
    assert "not stored" in repr(dr.load_scan(tmp_path / "scan.h5").about)
    loaded = dr.load_result(tmp_path / "result.h5")
    with pytest.warns(UserWarning, match="omit it"):
        loaded.project([0], [0])
    np.testing.assert_array_equal(loaded.project([0], [0], detector_response=apply_blur), result.project([0], [0]))


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (np.eye(64), "must be a function"),
        (lambda views: views[:, 1:], r"shape \(2, 63\)"),
        (lambda views: views.double(), "float64"),
        (lambda views: views.detach().numpy(), "must return a tensor"),
        (lambda views: gaussian_filter1d(views, 1), "torch operations"),
        (lambda views: views.mul_(2), "not modify"),
        (lambda views: views.detach(), "differentiable"),
        (lambda views: views + 0.01, "linear"),
        (lambda views: views.relu(), "linear"),
        (lambda views: views.log(), "linear"),
        (lambda views: views.unfold(-1, 3, 1).median(-1).values[:, [0, *range(62), 61]], "linear"),
        (lambda views: views + 0.1 * views.roll(1, 0), "each view alone"),
        (lambda views: 0 * views, "only zeros"),
    ],
)
def test_invalid_response_is_rejected(blurred_scan, response, message):
    with pytest.raises(dr.InputError, match=message):
        copy.replace(blurred_scan, detector_response=response)


@pytest.mark.parametrize("is_noise_blurred", [False, True])
@pytest.mark.parametrize("noise", [0.005, 0.05])
def test_noise_estimate_survives_blur(is_noise_blurred, noise):
    clean_scan = simulate_scan(noise=0, detector_response=apply_blur)
    errors = noise * np.random.default_rng(0).standard_normal(clean_scan.projections.shape)
    if is_noise_blurred:
        errors = apply_blur(torch.from_numpy(errors)).numpy()
    result = run_exact_method(copy.replace(clean_scan, projections=clean_scan.projections + errors))
    assert result.noise == pytest.approx(errors.std(), rel=0.15, abs=0.0025 * is_noise_blurred)  # edges add a bias


@pytest.mark.parametrize("outlier_fraction", [0.01, 0.08])
def test_outliers_with_huber_change_no_estimate_and_give_no_warning(outlier_fraction):
    scan = simulate_scan()
    expected = run_exact_method(scan)
    generator = np.random.default_rng(0)
    is_outlier = generator.random(scan.projections.shape) < outlier_fraction
    scan = copy.replace(
        scan, projections=np.where(is_outlier, generator.uniform(0, 4, is_outlier.shape), scan.projections)
    )
    objective = dr.Objective(data=dr.Huber(0.05))
    actual = run_exact_method(scan, objective=objective)
    assert actual.domain == expected.domain
    assert actual.noise == pytest.approx(expected.noise, rel=0.1)
    assert actual.units.attenuation == pytest.approx(expected.units.attenuation, rel=0.05)
    assert actual.residual > 5 * actual.noise
    with pytest.warns(dr.FitWarning):
        run_exact_method(copy.replace(scan, times=TIMES[::-1]), objective=objective)


def test_poisson_uses_weights_only_as_mask():
    scan = simulate_scan(noise=0, photons=30)
    objective = dr.Objective(data=dr.Poisson(30))
    weights = scan.weights * (np.arange(64) != 20)
    actual = run_exact_method(copy.replace(scan, weights=weights), objective=objective)
    expected = run_exact_method(copy.replace(scan, weights=weights > 0), objective=objective)
    assert (actual.noise, actual.residual) == (expected.noise, expected.residual)


@pytest.mark.slow
@pytest.mark.parametrize("response", [None, lambda views: 2 * views], ids=["ideal", "gain"])
def test_residual_along_single_rays_matches_whole_views(response, monkeypatch):
    scan = dr.simulate(blob((0.2, 0), 0.2), dr.ParallelBeam(32, 2 / 32), "golden", TIMES[::10], photons=1e4)
    result = run_reconstruction(scan, dr.NeuralField(steps=3, width=8), volume=VOLUME.resampled(16))
    other_scan = copy.replace(scan, projections=2 * scan.projections, detector_response=response)
    data_terms = []
    for max_pixel_count in 1 << 18, 1:
        monkeypatch.setattr(residual_sample, "_MAX_FIELD_PIXEL_COUNT", max_pixel_count)
        data_terms.append(result.evaluate_terms(other_scan)["data"])
    assert data_terms[1] == pytest.approx(data_terms[0], rel=0.02)
