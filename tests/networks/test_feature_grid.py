import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator

from dynrecon.networks.feature_grid import FeatureGrid, FeatureGridArchitecture

HALF_EXTENT = 0.3, 1.0, 0.7
CELL_SIZES = 0.9, 0.31, 0.1


def make_grid(ndim, max_row_count, level_count, generator):
    grid = FeatureGrid(FeatureGridArchitecture(HALF_EXTENT[:ndim], CELL_SIZES, max_row_count, 1, 16, 1))
    grid.extend_levels(level_count)
    grid.table.detach().normal_(generator=generator)
    return grid


@pytest.mark.parametrize("ndim", [2, 3])
def test_dense_levels_match_scipy_interpolation(ndim):
    generator = torch.Generator().manual_seed(0)
    grid = make_grid(ndim, 2**20, 3, generator)
    points = (2 * torch.rand(50, ndim, generator=generator) - 1) * torch.tensor(HALF_EXTENT[:ndim])
    expected = []
    for (first_row, row_count, *shape), cell_size in zip(grid.levels, CELL_SIZES, strict=True):
        axes = [(np.arange(size) - (size - 1) / 2) * cell_size for size in shape]
        nodes = grid.table.detach().numpy()[first_row : first_row + row_count].reshape(*shape, -1)
        expected.append(RegularGridInterpolator(axes, nodes)(points.numpy()))
    np.testing.assert_allclose(grid(points).detach(), np.hstack(expected), atol=1e-5)


@given(st.sampled_from([2, 3]), st.sampled_from([32, 2**20]), st.integers(1, 3), st.integers(1, 5000))
def test_kernels_match_reference_values_and_gradients(ndim, max_row_count, level_count, point_count):
    generator = torch.Generator().manual_seed(point_count)
    grid = make_grid(ndim, max_row_count, level_count, generator)
    points = 0.7 * torch.randn(point_count, ndim, generator=generator)  # many are outside the box
    d_features = torch.randn(point_count, grid.feature_count, generator=generator)
    actual, expected = (grid(points, use_fused_kernels) for use_fused_kernels in (True, False))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
    gradients = [torch.autograd.grad(features, grid.table, d_features)[0] for features in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_extending_levels_preserves_features():
    generator = torch.Generator().manual_seed(0)
    grid = make_grid(3, 64, 1, generator)
    points = torch.randn(20, 3, generator=generator)
    expected = grid(points)
    grid.extend_levels(3)
    assert len(grid.table) == grid.levels[:, 1].sum()
    torch.testing.assert_close(grid(points), expected)
