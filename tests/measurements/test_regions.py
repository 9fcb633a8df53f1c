"""The curves of labelled material, against an analytic flow."""

import numpy as np
import pytest

import dynrecon as dr
from dynrecon.projection import rendering
from tests.measurements.flows import LinearFlow, get_radii, make_result

GRADIENT = np.array([[-0.2, 0.1, 0], [0, 0.05, -0.1], [0.1, 0, 0.02]])


def make_labels(volume, length=1.0):
    """Return two halves of the sample's core as 3 and 70, and a corner of air as 5."""
    points = volume.get_points() / length
    return np.where(points[..., 0] < 0, 3, 70) * (get_radii(volume) < 0.4 * length) + 5 * (points > 0.8).all(-1)


@pytest.mark.parametrize(("ndim", "size"), [(2, 64), pytest.param(3, 48, marks=pytest.mark.slow)])
def test_curves_follow_the_material(ndim, size):
    length = 7.0
    flow = LinearFlow(GRADIENT[:ndim, :ndim], shift=0.1, uptake=0.5)
    result = make_result(flow, size, length)
    labels = make_labels(result.volume, length)
    times = np.array([0.2, 1.0, 0.0])
    curves = result.measure_regions(labels, times)

    assert curves.labels.tolist() == [3, 5, 70]
    assert curves.is_valid.tolist() == [[True] * 3, [False] * 3, [True] * 3]
    assert (curves.centroid_error[1, 1:] > 10 * curves.centroid_error[0, 1:]).all()
    for row in 0, 2:
        mask = labels == curves.labels[row]
        first_mean = result.image(0.2)[0][mask].mean()
        first_centroid = result.volume.get_points()[mask].mean(0) / length
        expected_centroids = [length * flow.move_points(first_centroid, time - 0.2) for time in times]
        np.testing.assert_allclose(curves.mean_attenuation[row], first_mean * (1 + 0.5 * times) / 1.1, rtol=1e-3)
        np.testing.assert_allclose(curves.volume_ratio[row], np.exp(flow.gradient.trace() * (times - 0.2)), rtol=1e-3)
        np.testing.assert_allclose(curves.centroid[row], expected_centroids, atol=1e-3 * length)


def test_mean_of_a_small_region_does_not_depend_on_its_sub_pixel_offset():
    result = make_result(LinearFlow(np.zeros((2, 2)), shift=2 / 48), 48)
    labels = (result.image(0)[0] > 0.75) & (get_radii(result.volume) < 0.4)
    means = result.measure_regions(labels, np.linspace(0, 1, 11)).mean_attenuation[0]
    assert np.ptp(means) < 0.003  # linear interpolation loses 0.02 at half a pixel


def test_slabs_and_an_off_centre_volume_give_the_same_curves(monkeypatch):
    result = make_result(LinearFlow(GRADIENT[:2, :2]), 40)
    labels = make_labels(result.volume) == 70
    expected = result.measure_regions(labels, [0, 1])
    monkeypatch.setattr(rendering, "_MAX_SLAB_PIXEL_COUNT", 100)
    actual = result.measure_regions(labels[20:, 4:], [0, 1], dr.Volume((20, 36), 0.05, centre=(0.5, 0.1)))
    for name in "mean_attenuation", "volume_ratio", "centroid", "centroid_error":
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "times", "message"),
    [
        (np.ones((8, 7)), [0, 1], r"shape \(8, 8\)"),
        (np.full((8, 8), 0.5), [0, 1], "not 0.5"),
        (np.full((8, 8), np.nan), [0, 1], "not nan"),
        (np.full((8, 8), -1), [0, 1], "not -1"),
        (np.zeros((8, 8)), [0, 1], "no region"),
        (np.ones((8, 8)), [], "times is empty"),
        (np.ones((8, 8)), [0, 2], "times"),
    ],
)
def test_invalid_input_is_named(labels, times, message):
    with pytest.raises(dr.InputError, match=message):
        make_result(LinearFlow(np.zeros((2, 2))), 8).measure_regions(labels, times)
