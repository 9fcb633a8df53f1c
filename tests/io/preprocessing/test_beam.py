import numpy as np
import pytest

import dynrecon as dr
from tests.io.preprocessing.simulation import (
    DEGREES,
    DISCS,
    compute_errors,
    find_notes,
    get_weights,
    load_datasets,
    project_discs,
    simulate_detector,
)

_VIEW_INDICES = np.arange(len(DEGREES))
_WIDE_SAMPLE = [(0, 0, 1.15, 0.5), *DISCS[1:]]
_JUMPS = {
    "drop": 0.8 * (_VIEW_INDICES > 45),
    "large drop": 2.5 * (_VIEW_INDICES > 30),
    "rise": -0.5 * (_VIEW_INDICES > 80),
    "top-up": -0.1 * (_VIEW_INDICES // 40),
    "dip": 1.0 * (abs(_VIEW_INDICES - 60) < 2),
}


def compute_max_view_offset(scan, integrals):
    return np.abs(compute_errors(scan, integrals).mean((1, 2))).max()


@pytest.mark.parametrize("discs", [DISCS, _WIDE_SAMPLE], ids=["in air", "wide"])
@pytest.mark.parametrize("has_darks", [True, False])
@pytest.mark.parametrize("views", [[0], [60, 61, 62], range(40, 120)])
def test_views_without_beam_get_zero_weight(scan_path, views, has_darks, discs):
    integrals = project_discs(discs)
    is_lost = np.isin(_VIEW_INDICES, views)
    datasets = simulate_detector(integrals + 30 * is_lost[:, None, None])
    if not has_darks:
        del datasets["data_dark"]
    scan = load_datasets(scan_path, datasets)
    np.testing.assert_array_equal(get_weights(scan).mean((1, 2)), ~is_lost)
    assert compute_max_view_offset(scan, integrals) < 0.03
    assert find_notes(scan, "beam is lost")


@pytest.mark.parametrize(
    "post", [(5, 0, 0.4, 20), (5, 0, 0.4, 2.5), (0, 5, 0.2, 10), (-4, 4, 1.5, 5), (0, 12, 0.1, 30)], ids=str
)
def test_views_behind_post_get_zero_weight(scan_path, post):
    integrals = project_discs()
    shadows = project_discs([post])
    scan = load_datasets(scan_path, simulate_detector(integrals + shadows))
    assert get_weights(scan)[~shadows.any((1, 2))].all()
    assert np.abs(compute_errors(scan, integrals)).mean((1, 2)).max() < 0.03
    assert find_notes(scan, "views left out")


@pytest.mark.parametrize(
    "discs", [DISCS, _WIDE_SAMPLE, [*DISCS, (0, 0, 1.4, 0.15)]], ids=["in air", "wide", "in a bath"]
)
@pytest.mark.parametrize("name", _JUMPS)
def test_flux_jumps_are_corrected(scan_path, name, discs):
    integrals = project_discs(discs)
    scan = load_datasets(scan_path, simulate_detector(integrals + _JUMPS[name][:, None, None]))
    assert compute_max_view_offset(scan, integrals) < 0.025
    assert find_notes(scan, "flux is corrected")


@pytest.mark.parametrize("columns", [slice(None), slice(40, None)], ids=["whole", "half acquisition"])
@pytest.mark.parametrize("exposure_ratio", [0.1, 0.5, 0.9, 1.1, 3])
def test_flats_of_another_exposure_are_rescaled(scan_path, exposure_ratio, columns):
    integrals = project_discs()[..., columns]
    scan = load_datasets(scan_path, simulate_detector(integrals - np.log(exposure_ratio)))
    assert compute_max_view_offset(scan, integrals) < 0.015


@pytest.mark.parametrize("bath", [(0, 0, 1.1, 0.2), (0, 0, 1.4, 0.15), (0.2, 0, 2, 0.08), (0, 0, 3, 0.2)], ids=str)
def test_bath_keeps_its_attenuation(scan_path, bath):
    integrals = project_discs([*DISCS, bath])
    scan = load_datasets(scan_path, simulate_detector(integrals))
    assert compute_max_view_offset(scan, integrals) < 0.015


def test_note_names_option_that_keeps_flat_walled_tank(scan_path):
    integrals = project_discs() + 0.4
    datasets = simulate_detector(integrals)
    (note,) = find_notes(load_datasets(scan_path, datasets), "tank")
    assert "33% darker" in note
    assert "keep_drift" in note
    assert compute_max_view_offset(load_datasets(scan_path, datasets, keep_drift=True), integrals) < 0.015


def test_drift_is_corrected_in_bath(scan_path):
    integrals = project_discs([*DISCS, (0, 0, 1.4, 0.15)])
    scan = load_datasets(scan_path, simulate_detector(integrals + np.linspace(0, 0.2, len(DEGREES))[:, None, None]))
    assert compute_max_view_offset(scan, integrals) < 0.015
    assert find_notes(scan, "bath")


def test_dim_views_get_less_weight(scan_path):
    scan = load_datasets(
        scan_path, simulate_detector(project_discs() + np.log(16) * (_VIEW_INDICES > 99)[:, None, None])
    )
    np.testing.assert_allclose(get_weights(scan).mean((1, 2)), np.where(_VIEW_INDICES > 99, 0.25, 1), rtol=0.05)


def test_closed_first_view_does_not_set_estimated_open_beam(scan_path):
    integrals = project_discs()
    counts = np.random.default_rng(0).poisson(1e4 * np.exp(-integrals) * (_VIEW_INDICES > 0)[:, None, None])
    scan = load_datasets(scan_path, {"data": counts}, counts=True)
    assert compute_max_view_offset(scan, integrals) < 0.03


def test_opaque_shadow_inside_view_gets_zero_weight(scan_path):
    integrals = project_discs()
    integrals[50:60, :, 30:45] += 6
    weights = get_weights(load_datasets(scan_path, simulate_detector(integrals)))
    np.testing.assert_array_equal(np.flatnonzero(~weights.any((1, 2))), range(50, 60))


def test_only_photon_starved_scan_is_weighted_by_transmission(scan_path):
    integrals = 2.5 * project_discs()
    assert load_datasets(scan_path, simulate_detector(integrals, 50000)).weights is None
    weights = get_weights(load_datasets(scan_path, simulate_detector(integrals, 1500)))
    assert np.median(weights / np.exp(-integrals)) == pytest.approx(1, abs=0.05)


def test_steps_of_series_are_corrected_with_their_own_flats(tmp_path):
    integrals = [project_discs([*DISCS, (0.2, 0, 0.3, attenuation)]) for attenuation in (0, 1, 3)]
    for index, photon_count in enumerate([5000, 50000, 20000]):
        datasets = simulate_detector(integrals[index] + 0.3 * index, photon_count, seed=index)
        datasets["data"][index] = datasets["data_dark"][0]
        load_datasets(tmp_path / f"step_{index}.h5", datasets)
    scan = dr.load_scan(tmp_path / "step_*.h5", detector_offset=0, align="off")
    np.testing.assert_array_equal(np.flatnonzero(~get_weights(scan).all((1, 2))), [0, 121, 242])
    assert compute_max_view_offset(scan, np.concatenate(integrals)) < 0.025


def test_darker_edges_do_not_make_air_negative(scan_path):
    integrals = project_discs([(0, 0, 0.4, 1)]) + 0.08 * np.linspace(-1, 1, 96) ** 2
    scan = load_datasets(scan_path, simulate_detector(integrals + 0.4))
    assert scan.projections.mean(0).min() == pytest.approx(0, abs=0.015)
