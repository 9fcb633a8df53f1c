"""The warp's CPU kernels against their torch definition, and that definition against SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BSpline
from scipy.ndimage import map_coordinates

from dynrecon.projection.warp import SplineAxis, Warp, allocate_template, sample_template

CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(7, 9), (6, 7, 8)])
def test_template_is_a_quadratic_b_spline(shape):
    generator = np.random.default_rng(0)
    voxels = generator.random(shape)
    coordinates = generator.uniform(0.6, np.array(shape) - 1.6, (50, len(shape)))
    actual = sample_template(torch.from_numpy(voxels), torch.from_numpy(coordinates))
    np.testing.assert_allclose(actual, map_coordinates(voxels, coordinates.T, order=2, prefilter=False), atol=1e-12)


def test_basis_is_a_cubic_b_spline():
    positions = np.linspace(0, 5, 41)
    expected = BSpline.design_matrix(positions, np.arange(-3.0, 9), 3).toarray().T
    np.testing.assert_allclose(SplineAxis.from_positions(torch.from_numpy(positions), 5).basis, expected, atol=1e-6)


@given(
    shape=st.lists(st.integers(1, 21), min_size=2, max_size=3),
    cell_count=st.integers(1, 6),
    has_gain=st.booleans(),
    amplitude=st.sampled_from([0.5, 30.0]),
    seed=st.integers(0, 100),
)
def test_kernels_match_definition_for_any_deformation(shape, cell_count, has_gain, amplitude, seed):
    ndim = len(shape)
    generator = torch.Generator().manual_seed(seed)
    warp = Warp([SplineAxis.from_positions(torch.linspace(0, cell_count, size), cell_count) for size in shape])
    voxels = torch.rand([size + 4 for size in shape], generator=generator).requires_grad_()
    coefficients = 2.2 + amplitude * torch.randn(2, ndim + has_gain, *[cell_count + 3] * ndim, generator=generator)
    coefficients[:, ndim:] /= 1 + amplitude
    expected_frames = warp.apply_reference(voxels, coefficients.requires_grad_())
    frame_gradient = torch.randn(expected_frames.shape, generator=generator)
    expected_gradients = torch.autograd.grad(expected_frames, (voxels, coefficients), frame_gradient)

    template = allocate_template(voxels.shape, CPU).copy_(voxels.detach())
    template_gradient = allocate_template(voxels.shape, CPU)
    frames = warp.allocate_frames(2)
    warp.apply(template, coefficients.detach(), frames)
    np.testing.assert_allclose(frames, expected_frames.detach(), atol=2e-4)
    frames.copy_(frame_gradient)
    coefficient_gradient = warp.backpropagate(template, coefficients.detach(), frames, template_gradient)
    for actual, expected in zip((template_gradient, coefficient_gradient), expected_gradients, strict=True):
        assert (actual - expected).norm() <= 1e-2 * expected.norm() + 1e-4


def test_gradients_do_not_depend_on_the_thread_count():
    generator = torch.Generator().manual_seed(0)
    warp = Warp([SplineAxis.from_positions(torch.linspace(0, 2, size), 2) for size in (20, 9, 11)])
    template = allocate_template((12, 13, 14), CPU).uniform_(generator=generator)
    coefficients = 14 * torch.rand(2, 3, 5, 5, 5, generator=generator)
    frames = warp.allocate_frames(2).normal_(generator=generator)
    results = []
    original_thread_count = torch.get_num_threads()
    try:
        for thread_count in 1, 3:
            torch.set_num_threads(thread_count)
            gradient = allocate_template(template.shape, CPU)
            results.append((warp.backpropagate(template, coefficients, frames, gradient), gradient))
    finally:
        torch.set_num_threads(original_thread_count)
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=1e-6)
