import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr
from dynrecon.projection.binning import bin_projections
from dynrecon.scans.calibration.sinogram import Sinogram


@given(st.integers(1, 12), st.integers(1, 12))
def test_binned_projections_equal_weighted_means_of_subdivided_cells(old_size, new_size):
    values, weights = np.random.default_rng(0).random((2, 3, old_size))
    weights[0] = 0
    _, actual, actual_weights = bin_projections(
        dr.ParallelBeam(old_size), torch.tensor(values), torch.tensor(weights), (new_size,)
    )
    subdivided_values, subdivided_weights = np.repeat([values, weights], new_size, -1).reshape(2, 3, new_size, -1)
    np.testing.assert_allclose(actual[1:], np.average(subdivided_values[1:], 2, subdivided_weights[1:]))
    np.testing.assert_allclose(actual_weights, subdivided_weights.mean(2))
    assert not actual[0].any()


def test_binning_is_differentiable_after_use_in_inference_mode():
    with torch.inference_mode():
        bin_projections(dr.ParallelBeam(26), torch.ones(1, 26), None, (13,))
    values = torch.ones(1, 26, requires_grad=True)
    bin_projections(dr.ParallelBeam(26), values, None, (13,))[1].sum().backward()
    np.testing.assert_allclose(values.grad, 0.5)


@given(st.integers(8, 30), st.integers(1, 4))
def test_binned_sinogram_keeps_its_centre(column_count, factor):
    positions = np.arange(column_count) - (column_count - 1) / 2
    binned = Sinogram(positions[None], np.zeros(1), np.zeros(1), np.inf).bin_columns(factor)
    np.testing.assert_allclose(binned.values[0], factor * binned.get_column_positions(0), atol=1e-12)
