import numpy as np
import pytest
from scipy import fft

import dynrecon as dr
from dynrecon.io import corrections
from dynrecon.problem.noise import estimate_scan_noise

_WAVELENGTH = 1.239842e-6 / 25  # mm
_DELTA_BETA = 500
_PIXEL_SIZE = 0.005  # mm
_RADIUS = 0.1
_ATTENUATION = 0.5  # per mm
_OPTIONS = {"delta_beta": _DELTA_BETA, "energy": 25, "length_unit": "mm"}


def get_positions(sample_count, spacing):
    return (np.arange(sample_count) - (sample_count - 1) / 2) * spacing


def project_ball(radii):
    return 2 * _ATTENUATION * np.sqrt((_RADIUS**2 - radii**2).clip(0))


def propagate_wave(wave, spacing, distance):
    """Return the intensity at `distance`, by Fresnel's integral as a convolution."""
    frequencies = np.meshgrid(*(fft.fftfreq(size, spacing) for size in wave.shape), indexing="ij", sparse=True)
    propagator = np.exp(-1j * np.pi * _WAVELENGTH * distance * sum(axis**2 for axis in frequencies))
    return np.abs(fft.ifftn(fft.fftn(wave) * propagator)) ** 2


def transmit_wave(line_integrals):
    return np.exp(-line_integrals / 2 * (1 + 1j * _DELTA_BETA))


def load_transmissions(directory, transmissions, **options):
    np.save(directory / "scan.npy", transmissions)
    defaults = {"flats": 1, "keep_drift": True, "angle_step": 1, "static": True, "detector_offset": 0, "align": "off"}
    return dr.load_scan(directory / "scan.npy", **defaults | options)


@pytest.fixture(scope="module")
def ball_transmissions():
    positions = get_positions(64 * 12, _PIXEL_SIZE / 12)
    wave = transmit_wave(project_ball(np.hypot(positions, positions[:, None])))
    intensity = propagate_wave(wave, _PIXEL_SIZE / 12, 100)
    return np.tile(intensity.reshape(64, 12, 64, 12).mean((1, 3)), (2, 1, 1))


def test_ball_is_retrieved_within_3_percent(tmp_path, ball_transmissions):
    scan = load_transmissions(tmp_path, ball_transmissions, cell_size=_PIXEL_SIZE, propagation=100, **_OPTIONS)
    positions = get_positions(64, _PIXEL_SIZE)
    radii = np.hypot(positions, positions[:, None])
    is_bulk = radii < 0.8 * _RADIUS
    expected = project_ball(radii[is_bulk])
    assert np.abs(-np.log(ball_transmissions[0, is_bulk]) / expected - 1).max() > 0.1
    np.testing.assert_allclose(scan.projections[0, is_bulk], expected, rtol=0.03)


@pytest.mark.parametrize("max_in_memory_count", [1 << 20, 2000, 10])
def test_cropped_rows_match_full_detector(tmp_path, ball_transmissions, monkeypatch, max_in_memory_count):
    options = _OPTIONS | {"cell_size": _PIXEL_SIZE, "propagation": 100}
    expected = load_transmissions(tmp_path, ball_transmissions, **options).projections[:, 20, 10:50]
    monkeypatch.setattr(corrections, "_MAX_IN_MEMORY_VALUE_COUNT", max_in_memory_count)
    actual = load_transmissions(tmp_path, ball_transmissions, rows=20, columns="10:50", **options).projections
    np.testing.assert_allclose(actual[:], expected, atol=3e-4)


def test_magnification_of_point_source_is_accounted_for(tmp_path):
    source_origin, origin_detector, magnification = 100, 200, 3
    samples_per_cell = 1 << 11
    spacing = magnification * _PIXEL_SIZE / samples_per_cell
    positions = get_positions(128 * samples_per_cell, spacing)
    aperture = np.exp(-((positions / (50 * _PIXEL_SIZE)) ** 20))
    incident_wave = aperture * np.exp(1j * np.pi * positions**2 / (_WAVELENGTH * source_origin))
    view, flat = (
        propagate_wave(wave, spacing, origin_detector).reshape(128, -1).mean(1)[24:-24]
        for wave in (incident_wave * transmit_wave(project_ball(positions)), incident_wave)
    )
    distances = {"source_origin": source_origin, "origin_detector": origin_detector}
    transmissions = np.tile(view / flat, (2, 1))
    scan = load_transmissions(tmp_path, transmissions, cell_size=magnification * _PIXEL_SIZE, **distances, **_OPTIONS)
    expected = project_ball(get_positions(80, _PIXEL_SIZE))
    np.testing.assert_allclose(scan.projections[0, 24:-24], expected[24:-24], rtol=0.03)


@pytest.mark.parametrize("shape", [(200, 128), (8, 64, 64)])
@pytest.mark.parametrize("propagation", [10, 300])
def test_noise_estimate_accounts_for_filter(tmp_path, shape, propagation):
    transmissions = np.random.default_rng(0).normal(1, 0.01, shape)
    scan = load_transmissions(tmp_path, transmissions, cell_size=_PIXEL_SIZE, propagation=propagation, **_OPTIONS)
    scan.save(tmp_path / "saved.h5")
    scan = dr.load_scan(tmp_path / "saved.h5")
    actual = estimate_scan_noise(scan.projections, np.ones(shape), scan)
    assert actual == pytest.approx(scan.projections.std(), rel=0.15)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"energy": None}, "requires --energy"),
        ({"propagation": None}, "requires --propagation"),
        ({"length_unit": None}, "physical unit"),
        ({"cell_size": None}, "physical unit"),
        ({"delta_beta": -1}, "greater than 0"),
        ({"delta_beta": None}, "Set --delta-beta"),
        ({"propagation": 1e5}, "same unit"),
    ],
)
def test_invalid_parameters_are_rejected(tmp_path, overrides, message):
    options = _OPTIONS | {"cell_size": _PIXEL_SIZE, "propagation": 100} | overrides
    with pytest.raises(dr.InputError, match=message):
        load_transmissions(tmp_path, np.ones((2, 16)), **options)
