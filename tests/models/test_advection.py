import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynrecon.models.advection import Flow
from dynrecon.projection.rays import make_centred_lattice


@given(
    lattice_shape=st.sampled_from([(5, 7), (2, 2), (3, 4, 5)]),
    extra_channel_count=st.integers(0, 1),
    key_count=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_kernels_match_torch_reference(lattice_shape, extra_channel_count, key_count, seed):
    generator = torch.Generator().manual_seed(seed)
    ndim = len(lattice_shape)
    channel_count = ndim + extra_channel_count
    rates = torch.randn(12, *lattice_shape, channel_count, generator=generator, requires_grad=True)
    points = torch.rand(200, ndim + 1, generator=generator) * torch.tensor([3.0] * ndim + [1.0])
    points[:, :-1] -= 1.5
    points[:3, -1] = torch.tensor([0, 0.5, 1])
    output_gradient = torch.randn(200, channel_count, generator=generator)

    flow = Flow(rates, 0.4, key_count)
    actual = flow.advect_points(points, use_fused_kernels=True)
    expected = flow.advect_points(points, use_fused_kernels=False)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    actual_gradient = torch.autograd.grad(actual, rates, output_gradient)
    expected_gradient = torch.autograd.grad(expected, rates, output_gradient)
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-3, rtol=0)


@pytest.mark.parametrize("key_count", [1, 4])
def test_rotation_advects_points_to_key_time(key_count):
    nodes = make_centred_lattice((9, 9)).float().view(9, 9, 2) / 4
    rates = torch.stack([-nodes[..., 1], nodes[..., 0], torch.ones(9, 9)], -1).repeat(256, 1, 1, 1)
    points = torch.rand(100, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([0.6, 0.6, 1])
    actual = Flow(rates, 0.25, key_count).advect_points(points).numpy()

    x, y, times = points.numpy().T
    durations = (np.floor(times * key_count) + 0.5) / key_count - times
    np.testing.assert_allclose(actual[:, 0] + 1j * actual[:, 1], (x + 1j * y) * np.exp(1j * durations), atol=1e-3)
    np.testing.assert_allclose(actual[:, 2], durations, atol=1e-5)


def test_torch_reference_ignores_default_dtype():
    generator = torch.Generator().manual_seed(0)
    flow = Flow(torch.randn(4, 3, 3, 2, generator=generator), 0.5, 1)
    points = torch.rand(10, 3, generator=generator)
    expected = flow.advect_points(points, use_fused_kernels=False)
    torch.set_default_dtype(torch.float64)
    try:
        actual = flow.advect_points(points, use_fused_kernels=False)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
