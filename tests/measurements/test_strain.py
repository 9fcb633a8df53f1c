"""Strain over a gauge length, and its invariants, against closed forms and LAPACK."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm

import dynrecon as dr
from dynrecon.measurements.lattice import plan_lattice
from dynrecon.measurements.strain import compute_strain
from tests.measurements.flows import LinearFlow, get_radii, make_result


@given(st.sampled_from([2, 3]), st.integers(0, 2**16), st.sampled_from([0.0, 1e-5, 1e-2, 0.2]), st.booleans())
def test_invariants_match_linear_algebra(ndim, seed, scale, is_uniaxial):
    perturbations = scale * np.random.default_rng(seed).uniform(-1, 1, (4, 5, ndim, ndim))
    if is_uniaxial:  # two eigenvalues coincide in 3D
        perturbations = perturbations[..., :1] * perturbations[..., :1].mT
    gradients = np.eye(ndim) + perturbations
    tensors = (gradients.mT @ gradients - np.eye(ndim)) / 2
    strain = dr.Strain(np.ascontiguousarray(np.moveaxis(tensors, (2, 3), (0, 1)), np.float32), 1.0)

    eigenvalues = np.linalg.eigvalsh(tensors)[..., ::-1]
    deviations = eigenvalues - eigenvalues.mean(-1, keepdims=True)
    tolerance = 1e-6 * scale + 1e-15
    np.testing.assert_allclose(np.moveaxis(strain.principal, 0, -1), eigenvalues, atol=tolerance)
    np.testing.assert_allclose(strain.volumetric, np.linalg.det(gradients) - 1, atol=tolerance)
    np.testing.assert_allclose(strain.equivalent, np.sqrt(2 / 3 * (deviations**2).sum(-1)), atol=tolerance)
    deviators = np.moveaxis(strain.deviatoric, (0, 1), (2, 3))
    np.testing.assert_allclose(np.linalg.eigvalsh(deviators)[..., ::-1], deviations, atol=tolerance)


@pytest.mark.parametrize("gauge_length", [0.02, 0.25, 0.6])
def test_gauge_averages_a_sinusoidal_strain(gauge_length):
    volume = dr.Volume((100, 60), 0.02)
    rows = volume.get_points()[..., 0]
    displacement = torch.tensor(np.stack([0.001 * np.sin(2 * np.pi * rows), 0 * rows]), dtype=torch.float32)
    strain = compute_strain(displacement, volume, volume, gauge_length)
    slope = 0.002 * np.pi * np.cos(2 * np.pi * rows) * np.sinc(gauge_length)
    is_interior = abs(rows) < 1 - gauge_length / 2
    np.testing.assert_allclose(strain.tensor[0, 0][is_interior], (slope + slope**2 / 2)[is_interior], atol=2e-6)
    np.testing.assert_allclose(strain.tensor[1], 0, atol=1e-7)


def test_rigid_rotation_has_no_strain():
    result = make_result(LinearFlow([[0, -0.6], [0.6, 0]]), 32)
    assert abs(result.strain(0, 1)[..., get_radii(result.volume) < 0.65]).max() < 1e-4


def test_one_slice_has_the_strain_across_it():
    gradient = np.array([[-0.1, 0.02, 0], [0.03, 0.04, 0], [-0.05, 0, 0.02]])
    result = make_result(LinearFlow(gradient), 16, length=5.0)
    strain = result.measure_strain(0, 1, dr.Volume((1, 4, 3), 0.3, centre=(1.0, -0.5, 0.2)), gauge_length=1.0)
    expected = (expm(gradient).T @ expm(gradient) - np.eye(3)) / 2
    assert strain.gauge_length == 1.0
    np.testing.assert_allclose(strain.tensor.reshape(3, 3, -1) - expected[..., None], 0, atol=1e-3)


@pytest.mark.parametrize("slice_count", [2, 3, 5])
def test_thin_result_has_the_strain_across_its_slices(slice_count):
    result = make_result(LinearFlow(np.diag([-0.1, 0, 0])), 16)
    result = copy.replace(result, volume=dr.Volume((slice_count, 16, 16), result.volume.pixel_size))
    np.testing.assert_allclose(result.strain(0, 1)[0, 0], (np.exp(-0.2) - 1) / 2, atol=1e-4)


def test_default_gauge_length_does_not_depend_on_the_rendered_volume():
    result = make_result(LinearFlow(np.zeros((2, 2))), 32)
    assert result.measure_strain(0, 1, dr.Volume((4, 4), 0.5)).gauge_length == 4 * result.volume.pixel_size


@pytest.mark.parametrize("gauge_length", [0, -1, np.nan, "4", 1e-9])
def test_invalid_gauge_length_is_named(gauge_length):
    with pytest.raises(dr.InputError, match="gauge_length"):
        make_result(LinearFlow(np.zeros((2, 2))), 8).strain(0, 1, gauge_length=gauge_length)


@given(st.lists(st.integers(1, 3000), min_size=2, max_size=3), st.floats(1e-6, 1e3), st.floats(-50, 50))
def test_lattice_covers_both_volumes_with_few_nodes(shape, pixel_size, offset):
    volume = dr.Volume(shape, pixel_size)
    other = volume.translate(offset * pixel_size)
    lattice = plan_lattice(volume, other)
    assert np.prod(lattice.shape) <= 64**3
    assert plan_lattice(volume, volume) == plan_lattice(volume)
    for covered in volume, other:
        assert (abs(np.array(covered.bounds) - lattice.centre) <= lattice.half_extent + 1e-3 * pixel_size).all()
