"""No step may act on a sample's own features, motion or change."""

import numpy as np
import pytest

from tests.io.preprocessing.simulation import (
    CELL_SIZE,
    DEGREES,
    DISCS,
    find_notes,
    get_weights,
    load_datasets,
    project_discs,
    simulate_detector,
)

_TIMES = np.linspace(0, 1, len(DEGREES))
_SAMPLES = {
    "discs": DISCS,
    "wire on the axis": [(CELL_SIZE / 2, 0, CELL_SIZE / 2, 100)],
    "wire in a sample": [*DISCS, (0, 0, CELL_SIZE / 3, 60)],
    "wires with a gap": [(0, 0.04, 0.025, 30), (0, -0.04, 0.025, 30)],
    "crack": [(0, 0, 0.7, 1.5), *[(x, 0.11, CELL_SIZE / 2, -1.5) for x in np.arange(-0.5, 0.5, CELL_SIZE)]],
    "plate": [(x, 0, 0.03, 4) for x in np.arange(-0.7, 0.7, 0.06)],
    "plate wider than the view": [(x, 0, 0.06, 1) for x in np.arange(-1.5, 1.5, 0.03)],
    "dense moving inclusion": [DISCS[0], (_TIMES - 0.5, 0.3, 0.12, 14)],
    "metal that enters": [*DISCS, (0.2, 0, 0.3, 6 * (_TIMES > 0.8))],
    "transient bolus": [*DISCS, (0.2, 0, 0.3, 3 * (abs(_TIMES - 0.5) < 0.1))],
    "sample that reaches the edge": [(0.5, 0, 0.6, 2)],
    "wide sample that densifies at once": [(0, 0, 1.3, 0.5 + 0.3 * (_TIMES > 0.5))],
    "bath that densifies": [*DISCS, (0, 0, 1.4, 0.15 + 0.2 * _TIMES)],
}


@pytest.mark.parametrize("photon_count", [20000, 1000])
@pytest.mark.parametrize("degrees", [DEGREES, np.arange(len(DEGREES)) * 137.508], ids=["sequential", "golden"])
@pytest.mark.parametrize("name", _SAMPLES)
def test_clean_scan_equals_plain_flat_field_correction(scan_path, name, degrees, photon_count):
    datasets = simulate_detector(project_discs(_SAMPLES[name], degrees), photon_count)
    dark = datasets["data_dark"].mean(0)
    is_valid = datasets["data"] > dark
    expected = np.log((datasets["data_white"].mean(0) - dark) / np.where(is_valid, datasets["data"] - dark, 1))

    scan = load_datasets(scan_path, datasets, degrees)

    assert not [
        note
        for keyword in ("zinger", "cells", "views", "corrected by")
        for note in find_notes(scan, keyword)
        if not note.startswith("Rays left")
    ]
    np.testing.assert_allclose(scan.projections[is_valid[:, 0]], expected[is_valid], atol=1e-3)
    np.testing.assert_array_equal(get_weights(scan) > 0, is_valid)


@pytest.mark.parametrize("seed", range(24))
def test_random_clean_scan_is_not_corrected(scan_path, seed):
    generator = np.random.default_rng(seed)
    degrees = 137.508 * np.arange(generator.choice([3, 12, 40]))
    discs = generator.uniform((-0.25, -0.25, 0.01, 0), (0.25, 0.25, 0.25, 3), (6, 4))
    photon_count = generator.choice([3000, 50000])
    datasets = simulate_detector(project_discs(discs, degrees), photon_count, generator.choice([1, 2]), seed)
    scan = load_datasets(scan_path, datasets, degrees)
    assert scan.weights is None
    assert not find_notes(scan, "corrected by")


def test_pores_and_cracks_in_3d_are_kept(scan_path):
    integrals = np.tile(project_discs(), (1, 8, 1))
    integrals[::3, 4:6, 40:42] -= 0.11
    integrals[7, :, 50] -= 0.8
    assert load_datasets(scan_path, simulate_detector(integrals)).weights is None
