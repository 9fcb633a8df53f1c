"""`Result.project` on fly scans, and the stored exposure."""

import copy

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.projection.prediction import ScanExposure
from phantoms import blob, shift
from tests.helpers import VOLUME, compute_relative_error

GEOMETRY = dr.ParallelBeam(32, 2 / 32)
TIMES = 10 + np.arange(12) / 11
ANGLES = 0.9 * np.arange(12)
PHANTOM = blob((0.5, -0.2), 0.12).moved(shift(lambda time: (-0.7 * (time - 10), 0.7 * (time - 10))))
MAX_RELATIVE_ERROR = 0.04  # from the pixel size


def simulate_scan(angles=ANGLES, times=TIMES, **exposure_options):
    return dr.simulate(PHANTOM, GEOMETRY, angles, times, noise=0, **exposure_options)


def create_exact_result(scan):
    """Return a result of `scan` whose model is the phantom."""
    result = dr.reconstruct(scan, dr.FBP(), volume=VOLUME, progress=False)
    frame_times = np.linspace(scan.times.min(), scan.times.max(), 23)
    images = torch.from_numpy(PHANTOM.image(frame_times, VOLUME) / result.units.attenuation).float()
    model = dr.Frames(VOLUME.scale_lengths(1 / result.units.length), result.units.scale_times(frame_times), images)
    return copy.replace(result, model=model)


@pytest.fixture(scope="module")
def fly_scan():
    """A scan in which the exposure and the sweep differ between views."""
    return simulate_scan(exposure=np.tile([0.0, 0.08, 0.04], 4), sweep=np.tile([0.9, -0.7, 0.0], 4))


@pytest.fixture(scope="module")
def fly_result(fly_scan):
    return create_exact_result(fly_scan)


def test_project_reproduces_fly_scan(fly_scan, fly_result):
    assert compute_relative_error(fly_result.project(ANGLES, TIMES), fly_scan.projections) < MAX_RELATIVE_ERROR


def test_project_with_zero_exposure_returns_instantaneous_views(fly_scan, fly_result):
    actual = fly_result.project(ANGLES, TIMES, exposure=0)
    assert compute_relative_error(actual, simulate_scan().projections) < MAX_RELATIVE_ERROR
    assert compute_relative_error(actual, fly_scan.projections) > 2 * MAX_RELATIVE_ERROR


def test_project_uses_exposure_of_nearest_view(fly_result):
    view_indices = [7, 2, 3]
    actual = fly_result.project(ANGLES[view_indices] + 1e-7, TIMES[view_indices] - 1e-7)
    np.testing.assert_allclose(actual, fly_result.project(ANGLES, TIMES)[view_indices], atol=1e-5)


def test_simultaneous_views_are_matched_by_angle():
    scan_exposure = ScanExposure(np.array([0.0, 1.0, 1.0]), np.zeros(3), np.zeros(3), np.array([0.1, 0.2, 0.3]))
    assert scan_exposure.find_exposure(np.array([0.9, 0.1]), np.zeros(2)).sweeps.tolist() == [0.2, 0.1]
    assert scan_exposure.find_exposure(scan_exposure.angles, scan_exposure.times).sweeps.tolist() == [0.1, 0.2, 0.3]


@pytest.mark.parametrize(
    "exposure_options",
    [{"exposure": 0.06}, {"sweep": 1.2}, {"exposure": 0.4, "sweep": 0}],
    ids=["inferred_sweep", "sweep_only", "exposure_only"],
)
def test_project_arguments_override_stored_exposure(fly_result, exposure_options):
    angles = 0.3 + 1.3 * np.arange(8)
    times = np.linspace(10.25, 10.75, 8)
    expected = simulate_scan(angles, times, **exposure_options).projections
    actual = fly_result.project(angles, times, **exposure_options)
    instantaneous = fly_result.project(angles, times, exposure=0)
    assert (
        compute_relative_error(actual, expected) < MAX_RELATIVE_ERROR < compute_relative_error(instantaneous, expected)
    )


def test_exposure_may_exceed_span_of_requested_times(fly_result):
    options = {"exposure": 0.2, "sweep": 0.5}
    actual = fly_result.project([1, 2], [10.5, 10.51], **options)
    np.testing.assert_array_equal(actual[:1], fly_result.project([1], [10.5], **options))


@pytest.mark.parametrize(
    ("exposure_options", "message"),
    [({"exposure": -1}, "negative"), ({"sweep": [0.1, 0.2]}, "sweep has 2 values"), ({"sweep": np.nan}, "NaN")],
)
def test_project_rejects_invalid_exposure(fly_result, exposure_options, message):
    with pytest.raises(dr.InputError, match=message):
        fly_result.project(ANGLES, TIMES, **exposure_options)


def test_exposure_is_saved_and_loaded(fly_result, tmp_path):
    fly_result.save(tmp_path / "result.h5", times=[])
    loaded_result = dr.load_result(tmp_path / "result.h5")
    np.testing.assert_array_equal(loaded_result.exposure, fly_result.exposure)
    np.testing.assert_array_equal(loaded_result.project(ANGLES, TIMES), fly_result.project(ANGLES, TIMES))


def test_instantaneous_scan_stores_no_exposure(tmp_path):
    create_exact_result(simulate_scan()).save(tmp_path / "result.h5", times=[])
    assert dr.load_result(tmp_path / "result.h5").exposure is None


def test_static_result_is_rendered_once(monkeypatch):
    scan = simulate_scan(times=np.full(12, 10.5), sweep=0.9)
    result = dr.reconstruct(scan, dr.FBP(), volume=VOLUME, progress=False)
    rendered_times = []

    def render_uniform_image(self, volume, time):
        rendered_times.append(time)
        return torch.ones(volume.shape)

    monkeypatch.setattr(dr.Frames, "image", render_uniform_image)
    result.project(ANGLES, TIMES, exposure=0.05)
    assert rendered_times == [0]
