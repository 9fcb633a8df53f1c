import copy
import json

import numpy as np
import pytest
import torch

import dynrecon as dr
import phantoms
from dynrecon.models.feature_grid_model import FeatureGridModel
from tests.helpers import TIMES, VOLUME, compute_disc_psnr, compute_psnr, run_reconstruction

GEOMETRY = dr.ParallelBeam(32, 2.2 / 32)
SHORT_FIT = dr.NeuralField(layer="feature_grid", steps=12)
FIT = dr.NeuralField(layer="feature_grid", steps=120)


@pytest.fixture(scope="module")
def fitted(scan):
    return run_reconstruction(scan, FIT)


def make_fading_disc():
    return phantoms.ellipse((0, 0), (0.8, 0.7), 0.3) + phantoms.ellipse((0.2, 0.1), 0.3, lambda t: 0.7 * (1 - t))


@pytest.mark.slow
def test_drifting_disc_and_its_displacement_are_recovered(fitted):
    assert compute_disc_psnr(fitted) > 27
    start, end = fitted.track([0.1, -0.3], [0, 1])
    np.testing.assert_allclose(end - start, [-0.3, 0.5], atol=0.1)  # axis 0 points along -y


@pytest.mark.slow
def test_model_and_result_round_trip(fitted, tmp_path):
    settings, arrays = fitted.model.serialise()
    restored = copy.replace(fitted, model=FeatureGridModel.deserialise(json.loads(json.dumps(settings)), arrays))
    np.testing.assert_array_equal(restored.image([0.3]), fitted.image([0.3]))
    np.testing.assert_array_equal(restored.velocity([0.3]), fitted.velocity([0.3]))
    fitted.save(tmp_path / "result.h5", times=[0])
    loaded = dr.load_result(tmp_path / "result.h5")
    assert isinstance(loaded.model, FeatureGridModel)
    np.testing.assert_allclose(loaded.image(TIMES[::9]), fitted.image(TIMES[::9]), atol=1e-5)


@pytest.mark.slow
def test_warm_start_beats_cold_start(scan, fitted):
    warm = run_reconstruction(scan, SHORT_FIT, initial=fitted)
    assert compute_disc_psnr(warm) > compute_disc_psnr(run_reconstruction(scan, SHORT_FIT)) + 4


@pytest.mark.slow
def test_change_in_place_is_recovered_and_user_term_suppresses_it():
    phantom = make_fading_disc()
    scan = dr.simulate(phantom, GEOMETRY, "golden", TIMES)
    result = run_reconstruction(scan, FIT)
    assert compute_psnr(result.image(TIMES), phantom.image(TIMES, VOLUME)) > 30
    objective = dr.Objective(terms=[dr.Term("constancy", 1.0, lambda u, v: u.time_derivative, "l2")])
    constant = run_reconstruction(scan, FIT, objective=objective)
    free_change, constrained_change = (np.abs(np.diff(r.image([0, 1]), axis=0)).mean() for r in (result, constant))
    assert constrained_change < 0.2 * free_change


@pytest.mark.slow
def test_divergence_term_reduces_divergence(scan, fitted):
    objective = dr.Objective(terms=[dr.Term("divergence", 3e-2, lambda u, v: v.divergence)])
    constrained = run_reconstruction(scan, FIT, objective=objective)
    velocities = [result.velocity([0.2, 0.5, 0.8]) for result in (constrained, fitted)]
    actual, reference = (np.abs(np.gradient(v[:, 0], axis=1) + np.gradient(v[:, 1], axis=2)).mean() for v in velocities)
    assert actual < 0.1 * reference


@pytest.mark.parametrize("stop_step", [3, 9])
def test_resumed_run_equals_uninterrupted_run(scan, tmp_path, stop_step):
    options = {"volume": dr.Volume((48, 48), 2 / 48)}  # two resolutions
    expected = run_reconstruction(scan, SHORT_FIT, **options)
    options["checkpoint"] = tmp_path / "checkpoint.h5"
    run_reconstruction(scan, SHORT_FIT, callbacks=[lambda result: result.history["step"][-1] >= stop_step], **options)
    np.testing.assert_array_equal(run_reconstruction(scan, SHORT_FIT, **options).image([0.3]), expected.image([0.3]))


def test_fused_and_reference_steps_agree(scan):
    method = copy.replace(SHORT_FIT, optimizer="adam", steps=6)
    fused, reference = (run_reconstruction(scan, copy.replace(method, tuned=tuned)) for tuned in (True, False))
    np.testing.assert_allclose(fused.history["data"], reference.history["data"], rtol=1e-2)


def test_static_scan_with_support_is_reconstructed_under_float64_default():
    phantom = phantoms.ellipse((0, 0), (0.6, 0.5), 1.0)
    scan = dr.simulate(phantom, GEOMETRY, "golden", np.zeros(40))
    support = np.hypot(*np.meshgrid(*VOLUME.centres())) < 0.8
    torch.set_default_dtype(torch.float64)
    try:
        result = run_reconstruction(scan, copy.replace(FIT, steps=60), support=support)
    finally:
        torch.set_default_dtype(torch.float32)
    assert compute_psnr(result.image([0]), phantom.image([0], VOLUME)) > 28
    assert not result.image([0])[0][~support].any()
    assert not result.velocity([0]).any()


def test_short_3d_run_that_conserves_mass_reduces_data_term():
    scan = dr.simulate(phantoms.moving_balls(), dr.ConeBeam((8, 8), 0.44, 3.0, 2.0), "golden", TIMES[::4])
    method = copy.replace(FIT, steps=30)
    result = run_reconstruction(scan, method, volume=dr.Volume((8, 8, 8), 0.25), objective=dr.Objective(motion="mass"))
    assert result.history["data"][-1] < 0.3 * result.history["data"][0]
    assert result.velocity([0.5]).shape == (1, 3, 8, 8, 8)


@pytest.mark.parametrize("options", [{"bandwidth": 2}, {"batch": "frames"}, {"image_network": torch.nn.Linear}])
def test_option_without_effect_is_refused(options):
    with pytest.raises(dr.InputError, match=f"{next(iter(options))} has no effect with layer='feature_grid'"):
        dr.NeuralField(layer="feature_grid", **options)


@pytest.mark.slow
def test_huber_data_term_tolerates_outliers(scan):
    is_outlier = np.random.default_rng(0).random(scan.projections.shape) < 0.02
    corrupted = copy.replace(scan, projections=scan.projections + 2 * is_outlier)
    method = copy.replace(FIT, steps=50)
    robust = run_reconstruction(corrupted, method, objective=dr.Objective(data=dr.Huber(0.05)))
    assert compute_disc_psnr(robust) > compute_disc_psnr(run_reconstruction(corrupted, method)) + 2
