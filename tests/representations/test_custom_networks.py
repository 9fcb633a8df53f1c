import functools

import numpy as np
import pytest
import torch
from torch import nn

import dynrecon as dr
from dynrecon.models.frames import Frames
from tests.helpers import TIMES, compute_disc_psnr, run_reconstruction


class Sine(nn.Module):
    def forward(self, values):
        return torch.sin(5 * values)


def build_perceptron(input_count, output_count, width=32, activation=nn.ReLU):
    layers = nn.Linear(input_count, width), Sine(), nn.Linear(width, width), activation()
    return nn.Sequential(*layers, nn.Linear(width, output_count))


class StatefulNetwork(nn.Module):
    """Has float64, scalar, frozen, unused and complex parameters, buffers that change, and a random layer."""

    def __init__(self, input_count, output_count):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(input_count, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Tanh()).double()
        self.matrix = nn.Parameter(torch.randn(8, output_count, dtype=torch.complex128))
        self.gain = nn.Parameter(torch.tensor(0.1, dtype=torch.float64))
        self.frozen = nn.Parameter(torch.ones(output_count, dtype=torch.float64), requires_grad=False)
        self.unused = nn.Parameter(torch.zeros(2, 2, 2, dtype=torch.float64))

    def forward(self, points):
        points = points.double()
        return self.gain * self.frozen * (self.layers(points).to(self.matrix.dtype) @ self.matrix).real


STATEFUL_FIELD = dr.NeuralField(
    image_network=StatefulNetwork, velocity_network=StatefulNetwork, steps=12, rays_per_step=16, sampling_rate=0.05
)


@pytest.mark.slow
def test_perceptrons_reconstruct_and_load_as_frames(scan, tmp_path):
    method = dr.NeuralField(image_network=build_perceptron, velocity_network=build_perceptron, steps=300)
    result = run_reconstruction(scan, method)
    assert compute_disc_psnr(result) > 24
    result.save(tmp_path / "result.h5", times=[0])
    loaded = dr.load_result(tmp_path / "result.h5")
    assert isinstance(loaded.model, Frames)
    np.testing.assert_allclose(loaded.image(TIMES[::9]), result.image(TIMES[::9]), atol=1e-5)
    np.testing.assert_allclose(loaded.velocity(TIMES[::9]), result.velocity(TIMES[::9]), atol=1e-5)


def test_seed_determines_result_and_global_random_state_is_unchanged(scan):
    frames = []
    for seed in 0, 0, 1:
        torch.rand(1)
        random_state = torch.get_rng_state()
        frames.append(run_reconstruction(scan, STATEFUL_FIELD, seed=seed).image([0.5]))
        assert torch.equal(torch.get_rng_state(), random_state)
    np.testing.assert_array_equal(frames[0], frames[1])
    assert not np.array_equal(frames[0], frames[2])


def test_resumed_run_equals_uninterrupted_run(scan, tmp_path):
    path = tmp_path / "checkpoint.h5"
    stopped = run_reconstruction(scan, STATEFUL_FIELD, checkpoint=path, callbacks=[lambda r: r.history["step"][-1] > 4])
    assert stopped.stop_reason == "callback"
    actual = run_reconstruction(scan, STATEFUL_FIELD, checkpoint=path)
    expected = run_reconstruction(scan, STATEFUL_FIELD)
    np.testing.assert_array_equal(actual.image([0.5]), expected.image([0.5]))
    np.testing.assert_array_equal(actual.velocity([0.5]), expected.velocity([0.5]))


@pytest.mark.parametrize("changes", [{"width": 16}, {"activation": nn.Tanh}])
def test_checkpoint_of_another_module_is_refused(scan, tmp_path, changes):
    factory = functools.partial(build_perceptron)
    method = dr.NeuralField(image_network=factory, steps=2)
    run_reconstruction(scan, method, checkpoint=tmp_path / "checkpoint.h5")
    factory.keywords.update(changes)
    with pytest.raises(dr.InputError, match="checkpoint"):
        run_reconstruction(scan, method, checkpoint=tmp_path / "checkpoint.h5")


def test_module_that_factory_returns_is_not_modified(scan):
    module = nn.Linear(3, 1)
    expected = module.weight.detach().clone()
    run_reconstruction(scan, dr.NeuralField(image_network=lambda *_: module, steps=2))
    assert torch.equal(module.weight, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_network": nn.Linear(3, 1)}, "image_network must be a function"),
        ({"velocity_network": "siren"}, "velocity_network must be a function"),
        ({"image_network": lambda: nn.Linear(3, 1)}, r"image_network\(3, 1\) raised TypeError"),
        ({"image_network": lambda *_: None}, "must return a torch.nn.Module, not NoneType"),
        ({"image_network": lambda *_: nn.Linear(2, 1)}, r"shape \(17, 3\).*image_network.*RuntimeError"),
        ({"velocity_network": lambda *_: nn.Linear(3, 1)}, r"velocity_network.*\(17, 2\).*\(17, 1\)"),
        ({"image_network": lambda *_: nn.Linear(3, 1).requires_grad_(False)}, "image_network has no parameter"),
        ({"image_network": nn.Linear, "width": 8}, "width has no effect with image_network"),
    ],
)
def test_invalid_network_is_refused_by_name(scan, options, message):
    with pytest.raises(dr.InputError, match=message):
        run_reconstruction(scan, dr.NeuralField(steps=2, **options))
