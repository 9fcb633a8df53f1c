import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynrecon.networks.architecture import LAYERS, Architecture
from dynrecon.networks.encodings import FourierFeatures
from dynrecon.networks.fused import accelerate_network
from dynrecon.networks.layers import Trident, Wire
from dynrecon.solvers.stochastic.optimisers import Adam, Soap


def create_generator():
    return torch.Generator().manual_seed(0)


def get_parameter_arrays(network):
    return [parameter.detach().numpy().astype(float) for parameter in network.parameters()]


def test_trident_matches_published_formula():
    sigma = 10.0
    frequency_count = 4
    s0 = 5.0
    encoding = FourierFeatures.from_geometric_series([sigma, sigma], frequency_count, [1, 1])
    network = Trident(encoding, 1, 8, 2, create_generator(), s0)
    x = np.random.default_rng(0).random((9, 2))

    frequencies = sigma ** (np.arange(frequency_count) / frequency_count)
    turns = np.concatenate([x[:, [axis]] * frequencies for axis in range(2)], axis=1)
    hidden = np.concatenate([x, np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)], axis=1)
    *layers, head = get_parameter_arrays(network)
    for layer in layers:
        hidden = np.exp(-s0 * np.abs(hidden @ layer[:-1] + layer[-1]) ** 2)
    expected = hidden @ head[:-1] + head[-1]
    np.testing.assert_allclose(network(torch.tensor(x).float()).detach(), expected, atol=1e-4)


def test_wire_matches_complex_gabor_network():
    network = Wire(2, 1, 6, 2, create_generator(), omega=2.0, s0=1.5)
    x = np.random.default_rng(0).random((9, 2))
    second_layer, head, first_layer = get_parameter_arrays(network)
    hidden = x
    for layer in first_layer, second_layer[:, :3] + 1j * second_layer[:, 3:]:
        z = hidden @ layer[:-1] + layer[-1]
        hidden = np.exp(2j * z - np.abs(1.5 * z) ** 2)
    expected = np.hstack([hidden.real, hidden.imag]) @ head[:-1] + head[-1]
    np.testing.assert_allclose(network(torch.tensor(x).float()).detach(), expected, atol=1e-5)


@given(
    input_count=st.integers(1, 4),
    output_count=st.integers(1, 3),
    width=st.integers(1, 70),
    depth=st.integers(1, 4),
    feature_count=st.integers(6, 70),
    point_count=st.integers(1, 1500),
)
def test_fused_trident_matches_torch_module(input_count, output_count, width, depth, feature_count, point_count):
    architecture = Architecture("trident", (1.0,) * input_count, output_count, width, depth, feature_count, s0=2.0)
    network = architecture.build_network(create_generator())
    x = torch.rand(point_count, input_count, generator=create_generator()).requires_grad_()
    output_gradient = torch.rand(point_count, output_count, generator=create_generator())

    def compute_output_and_gradients(function):
        output = function(x)
        return [output, *torch.autograd.grad(output, [x, *network.parameters()], output_gradient)]

    actual_tensors = compute_output_and_gradients(accelerate_network(network))
    expected_tensors = compute_output_and_gradients(network)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).abs().max() <= 2e-4 * expected.abs().max() + 1e-6


def test_fused_trident_propagates_nan():
    network = Architecture("trident", (1.0, 1.0), 1, 16, 2).build_network(create_generator())
    network.layers[0].weight.data[0, 0] = math.nan
    assert accelerate_network(network)(torch.ones(3, 2)).isnan().all()


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_fits_smooth_signal(layer):
    step_count = 300
    network = Architecture(layer, (0.5, 0.5), 1, 32, 2, 32).build_network(create_generator())
    x = 2 * torch.rand(500, 2, generator=create_generator()) - 1
    target = torch.sin(3 * x[:, :1]) * x[:, 1:]
    parameters = list(network.parameters())
    evaluate_network = accelerate_network(network)
    optimiser = Soap(parameters, [0.005] * len(parameters), network.weight_decay)
    for step in range(step_count):
        loss = (evaluate_network(x) - target).square().mean()
        learning_rate_factor = optimiser.compute_bias_correction(step) * (1 - step / step_count)
        optimiser.apply_gradients(torch.autograd.grad(loss, parameters), torch.tensor(learning_rate_factor))
        optimiser.finish_step(step)
    assert loss < 0.005 * target.square().mean()


def test_adam_matches_torch():
    actual = torch.linspace(1, 2, 6).view(2, 3).requires_grad_()
    expected = actual.detach().clone().requires_grad_()
    optimiser = Adam([actual], [0.01])
    reference_optimiser = torch.optim.Adam([expected], 0.01)
    for step in range(20):
        optimiser.apply_gradients([actual.detach() ** 3], torch.tensor(optimiser.compute_bias_correction(step)))
        expected.grad = expected.detach() ** 3
        reference_optimiser.step()
    torch.testing.assert_close(actual, expected)
