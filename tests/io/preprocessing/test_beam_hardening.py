import numpy as np
import pytest
from skimage.transform import iradon

import dynrecon as dr
import phantoms
from dynrecon.io import corrections
from tests.io.preprocessing.simulation import (
    DEGREES,
    DISCS,
    find_notes,
    load_datasets,
    project_discs,
    simulate_detector,
)

_CYLINDER = [(0, 0, 0.75, 0.8)]
_GOLDEN_DEGREES = np.arange(240) * 137.508
_TIMES = np.linspace(0, 1, len(_GOLDEN_DEGREES))
_SAMPLES = {
    "cylinder": (_CYLINDER, DEGREES),
    "inclusions": (DISCS, DEGREES),
    "tube": ([(0, 0, 0.8, 1), (0, 0, 0.5, -1)], DEGREES),
    "moving": ([(0.2 * _TIMES - 0.1, 0, 0.7, 0.8), (0.5 * _TIMES - 0.3, 0.2, 0.15, 0.8)], _GOLDEN_DEGREES),
}


def harden_beam(integrals):
    """Return the line integrals for equal fluxes at two energies, whose attenuations differ by a factor of 5."""
    return -np.log((np.exp(-3 * integrals) + np.exp(-0.6 * integrals)) / 2)


def get_coefficients(scan):
    (note,) = find_notes(scan, "coefficients")
    return note.removesuffix(".").split()[-1]


def measure_cylinder_cupping(coefficients):
    """Return by how much the centre of a hardened cylinder is darker than its rim, in scikit-image's FBP."""
    polynomial = np.polynomial.Polynomial([0, *map(float, coefficients.split(","))])
    image = iradon(polynomial(harden_beam(project_discs(_CYLINDER)[:, 0])).T, DEGREES, filter_name="hann")
    radii = np.hypot(*np.mgrid[:96, :96] - 48) / 36
    return 1 - image[radii < 0.2].mean() / image[(radii > 0.75) & (radii < 0.85)].mean()


@pytest.mark.parametrize("name", _SAMPLES)
def test_two_energy_cupping_falls_below_2_percent(scan_path, name):
    discs, degrees = _SAMPLES[name]
    datasets = simulate_detector(harden_beam(project_discs(discs, degrees)))
    uncorrected = load_datasets(scan_path, datasets, degrees)
    corrected = load_datasets(scan_path, datasets, degrees, beam_hardening="auto")

    assert find_notes(uncorrected, "beam hardening is likely")
    assert not find_notes(corrected, "beam hardening is likely")
    assert measure_cylinder_cupping("1") > 0.15
    assert abs(measure_cylinder_cupping(get_coefficients(corrected))) < 0.02
    repeated = load_datasets(scan_path, datasets, degrees, beam_hardening=get_coefficients(corrected))
    np.testing.assert_allclose(repeated.projections, corrected.projections, rtol=2e-3)


@pytest.mark.parametrize(
    ("geometry", "rotation_degrees"),
    [
        (dr.FanBeam(96, 0.036, 3, 2, 0.1), 360),
        (dr.FanBeam(96, 0.036, 3, 2), 220),
        (dr.ParallelBeam(56, 0.02, 0.4), 360),
        (dr.ConeBeam((8, 64), 0.05, 4, 2), 360),
    ],
    ids=["fan", "short scan", "half acquisition", "cone"],
)
def test_hardening_is_found_in_each_geometry(scan_path, geometry, rotation_degrees):
    extra_ndim = geometry.ndim - 2
    phantom = phantoms.ellipse((0,) * extra_ndim + (0.1, -0.05), 0.7, 0.85)
    angles = np.radians(np.arange(90) * rotation_degrees / 90)
    simulated = dr.simulate(phantom, geometry, angles, np.zeros(90), noise=0)
    dr.Scan(harden_beam(simulated.projections), angles, simulated.times, geometry).save(scan_path)
    assert abs(measure_cylinder_cupping(get_coefficients(dr.load_scan(scan_path, beam_hardening="auto")))) < 0.02


@pytest.mark.parametrize("name", _SAMPLES)
def test_monochromatic_scan_is_unchanged(scan_path, name):
    discs, degrees = _SAMPLES[name]
    datasets = simulate_detector(project_discs(discs, degrees))
    expected = load_datasets(scan_path, datasets, degrees)
    actual = load_datasets(scan_path, datasets, degrees, beam_hardening="auto")
    assert not find_notes(expected, "hardening")
    np.testing.assert_array_equal(actual.projections, expected.projections)


@pytest.mark.parametrize("coefficients", ["1, 0.2, 0.05", [1, 0.2, 0.05], np.array([1, 0.2, 0.05])])
@pytest.mark.parametrize("max_in_memory_count", [100, 1 << 20])
def test_coefficients_are_applied(scan_path, monkeypatch, coefficients, max_in_memory_count):
    monkeypatch.setattr(corrections, "_MAX_IN_MEMORY_VALUE_COUNT", max_in_memory_count)
    integrals = project_discs()
    scan = load_datasets(scan_path, {"data": integrals}, beam_hardening=coefficients)
    np.testing.assert_allclose(scan.projections[:], (integrals + 0.2 * integrals**2 + 0.05 * integrals**3)[:, 0])


@pytest.mark.parametrize(
    ("setting", "message"),
    [("yes", "must be auto"), (0.2, "must be auto"), ("0,2", "must be auto"), ("1,nan", "NaN"), ("1,-1", "decreases")],
)
def test_invalid_coefficients_are_rejected(scan_path, setting, message):
    with pytest.raises(dr.InputError, match=message):
        load_datasets(scan_path, {"data": project_discs()}, beam_hardening=setting)


@pytest.mark.parametrize("options", [{"columns": "25:70"}, {"views": ":40"}], ids=["truncated", "limited angle"])
def test_auto_rejects_scan_that_does_not_determine_hardening(scan_path, options):
    with pytest.raises(dr.InputError, match="Give coefficients"):
        load_datasets(scan_path, {"data": harden_beam(project_discs())}, beam_hardening="auto", **options)
