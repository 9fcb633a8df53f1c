import numpy as np
import pytest
import torch

import dynrecon as dr
import phantoms
from dynrecon.networks.architecture import LAYERS
from tests.helpers import TIMES, compute_disc_psnr, compute_psnr, compute_relative_error, run_reconstruction


@pytest.mark.slow
def test_two_squares_image_and_normal_velocity_are_accurate(squares):
    volume = dr.Volume((64, 64), 2 / 64)
    phantom = phantoms.two_squares()
    result = run_reconstruction(squares, dr.NeuralField(), volume=volume, effort=0.25)
    assert compute_psnr(result.image(squares.times), phantom.image(squares.times, volume)) > 36

    times = np.linspace(0.05, 0.95, 19)
    fine_volume = dr.Volume((128, 128), 2 / 128)
    actual_velocity = result.velocity(times, fine_volume)
    expected_velocity = phantom.velocity(times, fine_volume)
    for square in phantom.parts[1:]:
        coverage = phantoms.Phantom((square,)).image(times, fine_volume) / square.value(0)
        gradient = np.stack(np.gradient(coverage, axis=(1, 2)), axis=1)
        gradient_norm = np.linalg.norm(gradient, axis=1)
        edge_mask = (gradient_norm > 0.2) & (coverage > 0.8)
        actual, expected = (
            (v * gradient).sum(1)[edge_mask] / gradient_norm[edge_mask] for v in (actual_velocity, expected_velocity)
        )
        assert compute_relative_error(actual, expected) < 0.25
        assert np.mean((actual * expected > 0)[np.abs(expected) > 0.2]) > 0.97


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.slow
def test_every_layer_reconstructs_and_round_trips(scan, layer, tmp_path):
    result = run_reconstruction(scan, dr.NeuralField(layer=layer, steps=400))
    assert compute_disc_psnr(result) > 27
    result.save(tmp_path / "result.h5", times=[0])
    np.testing.assert_array_equal(dr.load_result(tmp_path / "result.h5").image([0.3]), result.image([0.3]))


@pytest.mark.parametrize(
    "method",
    [
        dr.NeuralField.published(width=32, steps=400, frames_per_step=3, learning_rate=0.005),
        dr.NeuralField.published(width=32, steps=400, frames_per_step=3, learning_rate=0.005, sampling_rate=0),
        dr.NeuralField(steps=200, encoding="axes", derivatives="autograd"),
        dr.NeuralField(steps=200, batch="frames", frames_per_step=4),
    ],
)
@pytest.mark.slow
def test_non_default_training_options_reconstruct(scan, method):
    assert compute_disc_psnr(run_reconstruction(scan, method)) > 21


@pytest.mark.parametrize("layer", LAYERS)
def test_every_layer_reduces_data_term(scan, layer):
    data_terms = run_reconstruction(scan, dr.NeuralField(layer=layer, steps=30)).history["data"]
    assert data_terms[-1] < 0.3 * data_terms[0]


@pytest.mark.parametrize("method", [dr.NeuralField(steps=20), dr.Transport(steps=16)], ids=["field", "transport"])
def test_short_3d_run_reduces_data_term(method):
    scan = dr.simulate(phantoms.moving_balls(), dr.ConeBeam((8, 8), 0.44, 3.0, 2.0), "golden", TIMES[::4])
    result = run_reconstruction(scan, method, volume=dr.Volume((8, 8, 8), 0.25))
    assert result.history["data"][-1] < 0.5 * result.history["data"][0]
    assert result.velocity([0.5]).shape == (1, 3, 8, 8, 8)


def test_fused_and_reference_steps_agree(scan):
    fused, reference = (
        run_reconstruction(scan, dr.NeuralField(steps=10, optimizer="adam", tuned=tuned)) for tuned in (True, False)
    )
    for term in "data", "tv_image", "flow":
        np.testing.assert_allclose(fused.history[term], reference.history[term], rtol=1e-3)


@pytest.mark.parametrize("method", [dr.NeuralField(steps=600), dr.Transport(steps=1000)])
@pytest.mark.slow
def test_3d_scan_is_reconstructed(method):
    times = np.linspace(0, 1, 40)
    volume = dr.Volume((20, 20, 20), 0.1)
    phantom = phantoms.moving_balls()
    scan = dr.simulate(phantom, dr.ConeBeam((20, 20), 0.175, 3.0, 2.0), "golden", times)
    result = run_reconstruction(scan, method, volume=volume)
    assert compute_psnr(result.image(times[::8]), phantom.image(times[::8], volume)) > 30
    assert result.velocity([0.5]).shape == (1, 3, 20, 20, 20)
    assert len(result.plot().axes) > 10


@pytest.mark.parametrize("learning_rate", [30.0, 1e30])
def test_excessive_learning_rate_raises_divergence_error(scan, learning_rate):
    with pytest.raises(dr.DivergenceError, match="diverged"):
        run_reconstruction(scan, dr.NeuralField(steps=200, learning_rate=learning_rate))


def test_thread_count_does_not_change_result(scan):
    original_thread_count = torch.get_num_threads()
    frames = []
    try:
        for thread_count in 1, 2:
            torch.set_num_threads(thread_count)
            frames.append(run_reconstruction(scan, dr.NeuralField(steps=3, optimizer="adam")).image(TIMES[:1]))
            assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(original_thread_count)
    np.testing.assert_allclose(*frames, rtol=1e-5)


@pytest.mark.cuda
def test_cuda_graph_matches_eager_steps(scan):
    replayed, eager = (
        run_reconstruction(scan, dr.NeuralField(steps=600, tuned=tuned), device="cuda") for tuned in (True, False)
    )
    np.testing.assert_allclose(replayed.history["data"][:4], eager.history["data"][:4], rtol=0.02)
    assert compute_disc_psnr(replayed) > 31
