"""Volumes whose centre is not the origin, in the operators and the bridges."""

import pickle

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.projection.fbp import reconstruct_fbp
from phantoms import ellipse
from tests.helpers import compute_relative_error

ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
GEOMETRIES = [
    dr.ParallelBeam(24, 0.1),
    dr.FanBeam(24, 0.15, 4.0, 2.0),
    dr.ParallelBeam((10, 24), 0.1),
    dr.ConeBeam((10, 24), 0.15, 4.0, 2.0),
]
WINDOW = slice(1, 6), slice(2, 11), slice(13, 20)


@pytest.mark.parametrize("centre", [(1.0,), (0, 0, 0), (np.nan, 0), "0,0", [[0, 0]]])
def test_invalid_centre_is_rejected(centre):
    with pytest.raises(dr.InputError, match="centre"):
        dr.Volume((4, 4), 1.0, centre)


def test_volume_methods_keep_centre():
    volume = dr.Volume((2, 4), 0.5, centre=np.array([1, -2]))
    np.testing.assert_allclose(volume.centres()[0], [0.75, 1.25])
    assert volume.scale_lengths(2) == dr.Volume((2, 4), 1.0, (2, -4))
    assert volume.resampled(2) == dr.Volume((1, 2), 1.0, (1, -2))
    assert volume.crop(slice(1, 2)) == dr.Volume((1, 4), 0.5, (1.25, -2))
    assert dr.Volume.from_dict(volume.to_dict()) == volume == pickle.loads(pickle.dumps(volume))
    assert dr.Volume((2, 4), 0.5, (0, -0.0)).to_dict() == {"shape": (2, 4), "pixel_size": 0.5}


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_projector_of_crop_equals_projector_of_zero_padded_image(geometry, dtype):
    volume = geometry.default_volume()
    window = WINDOW[-geometry.ndim :]
    generator = np.random.default_rng(0)
    image = np.zeros(volume.shape, dtype)
    image[window] = generator.random(image[window].shape)
    full_projector = dr.Projector(geometry, ANGLES, volume)
    projector = dr.Projector(geometry, ANGLES, volume.crop(*window))
    projections = full_projector(image)
    assert compute_relative_error(projector(image[window]), projections) < 1e-4
    assert compute_relative_error(projector.T(projections), full_projector.T(projections)[window]) < 1e-4


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_fbp_of_crop_equals_crop_of_fbp(geometry):
    volume = geometry.default_volume()
    window = WINDOW[-geometry.ndim :]
    image = np.random.default_rng(0).random(volume.shape, np.float32)
    image *= np.hypot(*np.meshgrid(*volume.centres()[-2:])) < 0.9
    projections = torch.from_numpy(dr.Projector(geometry, ANGLES, volume)(image))
    expected = reconstruct_fbp(projections, None, geometry, ANGLES, volume, "ramp")[window]
    actual = reconstruct_fbp(projections, None, geometry, ANGLES, volume.crop(*window), "ramp")
    assert compute_relative_error(actual, expected) < 1e-3


def test_source_inside_off_centre_volume_is_rejected():
    with pytest.raises(dr.InputError, match="source is inside"):
        dr.Projector(GEOMETRIES[1], ANGLES, dr.Volume((4, 4), 0.1, (4, 0)))


def test_astra_window_is_in_world_axes():
    volume = dr.Volume((2, 4, 6), 0.5, centre=(1, 2, 3))
    fields = dr.to_astra(volume)
    assert [fields["option"][f"WindowMin{axis}"] for axis in "XYZ"] == [1.5, -3.0, 0.5]
    assert dr.from_astra(fields) == volume


def test_astra_projector_uses_centre():
    pytest.importorskip("astra")
    from dynrecon.projection.external import AstraProjector

    volume = dr.Volume((9, 7), 0.1, (-0.5, 0.3))
    image = np.ones(volume.shape, np.float32)
    actual, expected = (cls(GEOMETRIES[0], ANGLES, volume)(image) for cls in (AstraProjector, dr.Projector))
    assert compute_relative_error(actual, expected) < 0.01


def test_phantom_renders_crop():
    phantom = ellipse((0.2, -0.1), (0.5, 0.7), 1.0)
    volume = dr.Volume((24, 24), 0.1)
    expected = phantom.image([0], volume)[0][WINDOW[1:]]
    np.testing.assert_allclose(phantom.image([0], volume.crop(*WINDOW[1:]))[0], expected, atol=1e-9)
