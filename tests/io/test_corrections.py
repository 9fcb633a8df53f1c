import numpy as np
import pytest

import dynrecon as dr
import phantoms
from tests.helpers import compute_relative_error
from tests.io.writers import (
    ANGLES_IN_DEGREES,
    DARK_INTENSITY,
    FLAT_INTENSITY,
    assert_scan_matches,
    compute_counts,
    compute_line_integrals,
    compute_open_beam,
    create_flats_and_darks,
    write_exchange,
    write_nxtomo,
)


def test_flats_are_interpolated_in_time(scan_path):
    final_gain = 1 + 0.2 * np.sin(np.arange(48) / 3)  # varies by column, so drift correction cannot compensate

    def interpolate_beam(time_fraction):
        return compute_open_beam() * (1 + (final_gain - 1) * np.reshape(time_fraction, (-1, 1, 1)))

    _, darks = create_flats_and_darks()
    timestamps = np.arange(64.0) ** 2
    time_fraction = (timestamps[3:63] - timestamps[2]) / (timestamps[63] - timestamps[2])
    frames = interpolate_beam(time_fraction) * np.exp(-compute_line_integrals())
    overrides = {
        "instrument/detector/data": np.concatenate([0 * darks, interpolate_beam(0), frames, interpolate_beam(1)]),
        "instrument/detector/image_key": np.repeat([2, 1, 0, 1], [2, 1, 60, 1]),
        "instrument/detector/start_time": timestamps,
        "sample/rotation_angle": np.pad(ANGLES_IN_DEGREES, (3, 1)),
    }
    assert_scan_matches(dr.load_scan(write_nxtomo(scan_path, overrides)))
    data = interpolate_beam(np.arange(60) / 59) * np.exp(-compute_line_integrals()) + DARK_INTENSITY
    write_exchange(
        scan_path,
        data=data,
        data_white=interpolate_beam([0, 1]) + DARK_INTENSITY,
        theta_white=ANGLES_IN_DEGREES[[0, -1]],
    )
    assert_scan_matches(dr.load_scan(scan_path))
    write_exchange(
        scan_path,
        data=interpolate_beam((np.arange(60) + 0.5) / 60) * np.exp(-compute_line_integrals()) + DARK_INTENSITY,
    )
    assert_scan_matches(
        dr.load_scan(
            scan_path, flats=interpolate_beam(0) + DARK_INTENSITY, flats_after=interpolate_beam(1) + DARK_INTENSITY
        )
    )


def test_flux_drift_is_corrected(scan_path):
    flux = np.linspace(1, 0.8, 60) * np.random.default_rng(0).normal(1, 0.02, 60)
    write_exchange(scan_path, data=(compute_counts() - DARK_INTENSITY) * flux[:, None, None] + DARK_INTENSITY)
    assert_scan_matches(dr.load_scan(scan_path))
    assert_scan_matches(
        dr.load_scan(scan_path, keep_drift=True), compute_line_integrals() - np.log(flux)[:, None, None]
    )


@pytest.mark.parametrize("columns", [slice(13, 35), slice(10, 38), slice(0, 30)])
def test_sample_at_detector_edge_is_not_corrected_as_drift(scan_path, columns):
    assert_scan_matches(
        dr.load_scan(write_exchange(scan_path), columns=columns), compute_line_integrals()[..., columns]
    )


def test_counts_are_normalised_without_flat_images(tmp_path):
    np.save(tmp_path / "counts.npy", FLAT_INTENSITY * np.exp(-compute_line_integrals()))
    assert_scan_matches(dr.load_scan(tmp_path / "counts.npy", angle_step=3, counts=True))
    assert_scan_matches(dr.load_scan(tmp_path / "counts.npy", angle_step=3, flats=str(FLAT_INTENSITY), keep_drift=True))


def test_zero_counts_and_dead_cells_get_zero_weight(scan_path):
    data = compute_counts()
    flats, _ = create_flats_and_darks()
    invalid_mask = np.zeros((60, 4, 48), bool)
    data[5, 1, 20] = data[9] = 0
    flats[:, 2, 30] = DARK_INTENSITY
    flats[:, 0, 0] = DARK_INTENSITY - 9
    flats[:, 3, 11] = np.nan
    invalid_mask[5, 1, 20] = invalid_mask[9] = True
    invalid_mask[:, 2, 30] = invalid_mask[:, 0, 0] = invalid_mask[:, 3, 11] = True
    scan = dr.load_scan(write_exchange(scan_path, data=data, data_white=flats))
    np.testing.assert_array_equal(scan.weights == 0, invalid_mask)
    np.testing.assert_allclose(scan.projections[~invalid_mask], compute_line_integrals()[~invalid_mask], atol=2e-4)
    reference_scan = dr.load_scan(write_exchange(scan_path))
    actual = dr.reconstruct(scan, dr.FBP(), progress=False).image([0])
    expected = dr.reconstruct(reference_scan, dr.FBP(), progress=False).image([0])
    assert compute_relative_error(actual, expected) < 0.1
    with pytest.raises(dr.InputError, match="swapped"):
        dr.load_scan(scan_path, flats=DARK_INTENSITY, darks=FLAT_INTENSITY)


def test_rings_are_suppressed(scan_path):
    stripes = np.zeros((4, 48))
    stripes[0, 3] = 0.2
    stripes[1, 23] = -0.2
    stripes[2, 43:45] = 0.15
    write_exchange(scan_path, data=(compute_counts() - DARK_INTENSITY) * np.exp(-stripes) + DARK_INTENSITY)
    uncorrected_error = compute_relative_error(dr.load_scan(scan_path).projections, compute_line_integrals())
    corrected_error = compute_relative_error(dr.load_scan(scan_path, rings=2).projections, compute_line_integrals())
    assert corrected_error < 0.2 * uncorrected_error


@pytest.mark.parametrize(
    ("options", "expected_cells"),
    [
        ({"columns": "3:44", "binning": 2}, (12, 20)),
        ({"rows": "2:8", "views": "::3"}, (6, 48)),
        ({"rows": "11:13", "columns": "5:", "binning": 2}, 21),
        ({"rows": "14:22", "columns": "6:", "binning": 2}, (4, 21)),
    ],
)
@pytest.mark.parametrize(
    "full_geometry", [dr.ConeBeam((24, 48), 0.08, 3, 2, 0.1), dr.ParallelBeam((24, 48), 0.05, 0.1)]
)
def test_cropping_and_binning_preserve_rays(scan_path, full_geometry, options, expected_cells):
    """The volume is centred on the selected rows, so the phantom is shifted along the rotation axis."""
    phantom = phantoms.blob((0.3, -0.1, 0.1), 0.3, 1)
    angles = np.arange(6.0)
    dr.simulate(phantom, full_geometry, angles, angles, noise=0, rays_per_cell=1).save(scan_path)

    scan = dr.load_scan(scan_path, **options)

    assert scan.geometry.cells == expected_cells
    start_row, stop_row = map(int, options.get("rows", "0:24").split(":"))
    height = (start_row + stop_row - 24) / 2 * full_geometry.cell_size / full_geometry.magnification
    geometry = scan.geometry
    if geometry.ndim == 2:
        geometry = geometry.from_dict(geometry.to_dict() | {"beam": full_geometry.beam, "cells": (1, expected_cells)})
    shifted_phantom = phantoms.blob((0.3, -0.1, 0.1 - height), 0.3, 1)
    binning = options.get("binning", 1)
    expected = dr.simulate(shifted_phantom, geometry, scan.angles, scan.times, noise=0, rays_per_cell=binning)
    np.testing.assert_allclose(scan.projections.ravel(), expected.projections.ravel(), atol=1e-9)


@pytest.mark.parametrize("method", [dr.FBP(), dr.SIRT(), dr.Grid(motion=False)])
def test_truncated_projections_give_no_bright_boundary(method):
    phantom = phantoms.ellipse((0, 0), 1.25, 0.4) + phantoms.ellipse((0.2, 0.1), 0.2, 0.3)
    scan = dr.simulate(phantom, dr.ParallelBeam(40, 0.05), np.radians(ANGLES_IN_DEGREES), np.zeros(60), noise=0.002)
    result = dr.reconstruct(scan, method, progress=False)
    image = result.image([0])[0]
    radii = np.hypot(*np.meshgrid(*result.volume.centres()))
    boundary_mean = image[(radii > 0.85) & (radii < 1)].mean()
    interior_mean = image[(radii > 0.5) & (radii < 0.7)].mean()
    assert boundary_mean < 1.15 * interior_mean
    assert interior_mean == pytest.approx(0.4, rel=0.2)
