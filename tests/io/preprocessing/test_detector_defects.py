import numpy as np
import pytest

import dynrecon as dr
from tests.io.preprocessing.simulation import (
    compute_errors,
    find_notes,
    get_weights,
    load_datasets,
    project_discs,
    simulate_detector,
)

_MAX_NOISE = 0.1


@pytest.mark.parametrize("row_count", [1, 2, 8])
@pytest.mark.parametrize(("added_count", "width"), [(65535, 1), (30000, 2), (9000, 1)])
def test_zingers_in_views_get_zero_weight(scan_path, row_count, added_count, width):
    integrals = np.tile(project_discs(), (1, row_count, 1))
    datasets = simulate_detector(integrals)
    is_zinger = np.random.default_rng(1).random(integrals.shape) < 0.003
    is_zinger |= np.roll(is_zinger, width - 1, axis=2)
    datasets["data"][is_zinger] = (datasets["data"][is_zinger].astype(int) + added_count).clip(max=65535)

    scan = load_datasets(scan_path, datasets)

    is_omitted = get_weights(scan) == 0
    assert not is_omitted[~is_zinger].any()
    assert is_omitted[is_zinger].mean() > 0.85
    assert find_notes(scan, "zingers in the views")


@pytest.mark.parametrize("frame_count", [1, 2, 10])
@pytest.mark.parametrize(("name", "value"), [("data_white", 65535), ("data_white", 35000), ("data_dark", 3000)])
def test_zingers_in_references_leave_no_stripe(scan_path, name, value, frame_count):
    integrals = project_discs()
    datasets = simulate_detector(integrals, flat_count=frame_count)
    datasets[name][-1, 0, [30, 60]] = value
    datasets[name][frame_count // 4 - 1, 0, 60] = value

    scan = load_datasets(scan_path, datasets)

    assert np.abs(compute_errors(scan, integrals).mean(0)).max() < 0.025
    assert (scan.weights is None) == (frame_count > 1)
    assert find_notes(scan, "flats and darks")


@pytest.mark.parametrize("value", [65535, 20000, 3000])
@pytest.mark.parametrize("names", [["data"], ["data", "data_white"], ["data", "data_white", "data_dark"]])
def test_stuck_cells_get_zero_weight(scan_path, names, value):
    datasets = simulate_detector(project_discs())
    for name in names:
        datasets[name][..., [5, 35, 36]] = value
    weights = get_weights(load_datasets(scan_path, datasets))
    np.testing.assert_array_equal(np.flatnonzero(~weights.all((0, 1))), [5, 35, 36])
    assert not weights[..., [5, 35, 36]].any()


@pytest.mark.parametrize(
    ("photon_count", "level", "dtype"),
    [(1e5, 65535, "u2"), (1e5, 65535, "f4"), (6000, 4095, "u2"), (50000, 50000, "u2"), (1e5, 65535, "i2")],
)
def test_clipped_flats_are_rejected(scan_path, photon_count, level, dtype):
    datasets = simulate_detector(project_discs(), photon_count)
    with pytest.raises(dr.InputError, match="saturated"):
        load_datasets(scan_path, {name: frames.clip(max=level).astype(dtype) for name, frames in datasets.items()})


def test_clipped_views_are_rejected_unless_flux_is_trusted(scan_path):
    datasets = simulate_detector(project_discs() - 1.5)
    with pytest.raises(dr.InputError, match="views are saturated"):
        load_datasets(scan_path, datasets)
    scan = load_datasets(scan_path, datasets, keep_drift=True)
    np.testing.assert_array_equal(get_weights(scan) == 0, datasets["data"] == 65535)


@pytest.mark.parametrize("photon_count", [32000, 45000, 60000])
def test_signed_overflow_is_undone(scan_path, photon_count):
    datasets = simulate_detector(project_discs(), photon_count)
    expected = load_datasets(scan_path, datasets)
    actual = load_datasets(scan_path, {name: frames.astype(np.int16) for name, frames in datasets.items()})
    np.testing.assert_array_equal(actual.projections, expected.projections)
    assert find_notes(actual, "overflowed int16")


def test_small_negative_counts_are_not_overflow(scan_path):
    integrals = project_discs()
    datasets = {name: frames.astype(np.int16) - 105 for name, frames in simulate_detector(integrals).items()}
    datasets["data"][0] = datasets["data_dark"][0]
    scan = load_datasets(scan_path, datasets)
    assert not find_notes(scan, "overflow")
    assert np.abs(compute_errors(scan, integrals)).max() < _MAX_NOISE
