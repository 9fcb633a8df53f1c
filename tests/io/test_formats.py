import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.io
import tifffile
from PIL import Image

import dynrecon as dr
import phantoms
from tests.helpers import compute_relative_error
from tests.io.writers import (
    ANGLES_IN_DEGREES,
    assert_scan_matches,
    compute_counts,
    compute_line_integrals,
    create_flats_and_darks,
    write_cil,
    write_exchange,
    write_hdf5,
    write_nxtomo,
    write_tiffs,
)

DETECTOR_PATH = "instrument/detector"


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"dataset_options": hdf5plugin.Bitshuffle()},
        {"dataset_options": hdf5plugin.Zstd()},
        {"data": (compute_counts().swapaxes(0, 1), {"axes": "y:theta:x"})},
        {"data": compute_counts().astype(">u2"), "data_white": create_flats_and_darks()[0][0]},
        {"theta": ANGLES_IN_DEGREES},
        {"theta": np.radians(ANGLES_IN_DEGREES)},
        {"theta": (np.radians(ANGLES_IN_DEGREES), {"units": "rad"})},
    ],
)
def test_data_exchange_variants_give_same_scan(scan_path, overrides):
    scan = dr.load_scan(write_exchange(scan_path, **overrides))
    assert_scan_matches(scan)
    assert scan.geometry == dr.ParallelBeam((4, 48))
    np.testing.assert_array_equal(scan.times, np.arange(60))
    assert "order of acquisition" in " ".join(scan.about["notes"])


def test_data_exchange_reads_timestamps_and_cell_size(scan_path):
    extra_datasets = {
        "process/acquisition/time_stamp": 1.8e9 + np.arange(65) / 8,
        "process/acquisition/image_type": np.repeat([0, 2, 1], [2, 3, 60]),
        "measurement/instrument/detector/pixel_size_x": 6.5e-6,
        "measurement/instrument/detector/actual_pixel_size_x": (1.3, {"units": "microns"}),
    }
    scan = dr.load_scan(write_exchange(scan_path, extra_datasets))
    np.testing.assert_array_equal(scan.times, 1.8e9 + np.arange(5, 65) / 8)
    assert (scan.geometry.cell_size, scan.about["length_unit"], scan.about["time_unit"]) == (1.3, "um", "s")
    assert not dr.load_scan(scan_path, static=True).times.any()
    assert dr.load_scan(write_exchange(scan_path, theta=None)).angles[-1] == pytest.approx(np.pi)


def test_nxtomo_reads_frames_times_and_geometry(scan_path):
    overrides = {
        f"{DETECTOR_PATH}/start_time": (np.arange(69) * 20.0, {"units": "ms"}),
        f"{DETECTOR_PATH}/x_pixel_size": (0.05, {"units": "mm"}),
        f"{DETECTOR_PATH}/y_pixel_size": np.array([b"b2017b74"]),
        f"{DETECTOR_PATH}/distance": (0.1, {"units": "m"}),
        f"{DETECTOR_PATH}/x_rotation_axis_pixel_position": 21.5,
        "missing": h5py.ExternalLink("elsewhere.h5", "data"),
    }
    scan = dr.load_scan(write_nxtomo(scan_path, overrides, entry_path="entry1/tomo_entry"))
    assert_scan_matches(scan)
    assert scan.geometry == dr.ParallelBeam((4, 48), 0.05, 0.1)
    np.testing.assert_array_equal(scan.times, np.arange(5, 65) * 20)
    assert scan.about["time_unit"] == "ms"
    assert dr.load_scan(scan_path, source_origin=300).geometry == dr.ConeBeam((4, 48), 0.05, 300, 100, 0.1)
    timestamps = np.array([f"2024-05-01T23:59:{index / 2:04.1f}+02:00" for index in range(69)], "S")
    dated_scan = dr.load_scan(write_nxtomo(scan_path, {f"{DETECTOR_PATH}/start_time": timestamps}))
    np.testing.assert_array_equal(np.diff(dated_scan.times), 0.5)


def test_generic_nexus_finds_image_key_of_data_path(scan_path, tmp_path):
    flats, darks = create_flats_and_darks()
    write_hdf5(tmp_path / "frames.h5", {"all": np.concatenate([flats, compute_counts(), darks])})
    link = h5py.ExternalLink("frames.h5", "all")
    keys = np.repeat([1, 0, 2], [3, 60, 2])
    angles = np.pad(ANGLES_IN_DEGREES, (3, 2))
    write_hdf5(scan_path, {"e/pco/data": link, "e/pco/turn": angles, "e/i/pco/data": link, "e/i/pco/image_key": keys})
    with pytest.raises(dr.InputError, match=r"--data-path.*/e/pco/data"):
        dr.load_scan(scan_path)
    with pytest.raises(dr.InputError, match="--angles-path"):
        dr.load_scan(scan_path, data_path="e/pco/data")
    assert_scan_matches(dr.load_scan(scan_path, data_path="e/pco/data", angles_path="e/pco/turn"))


@pytest.mark.parametrize("row_count", [1, 4])
@pytest.mark.parametrize("version", [5, 7.3])
def test_heltomo_reads_sinogram_and_geometry(tmp_path, version, row_count):
    expected = compute_line_integrals()[:, 0] if row_count == 1 else compute_line_integrals()
    scan_path = tmp_path / "scan.mat"
    sinogram = expected if row_count == 1 else expected.transpose(2, 0, 1)
    lengths = {"distanceSourceOrigin": 400, "distanceSourceDetector": 550, "pixelSize": 0.05, "pixelSizePost": 0.2}
    parameters = lengths | {"angles": ANGLES_IN_DEGREES}
    if version == 5:
        scipy.io.savemat(scan_path, {"CtData": {"type": "2D", "sinogram": sinogram, "parameters": parameters}})
    else:
        with h5py.File(scan_path, "w", userblock_size=512) as file:
            file["CtData/sinogram"] = sinogram.T
            for name, value in parameters.items():
                file[f"CtData/parameters/{name}"] = np.atleast_2d(value).T.astype(float)
    scan = dr.load_scan(scan_path)
    assert_scan_matches(scan, expected)
    expected_geometry = dr.FanBeam(48, 0.2, 400, 150) if row_count == 1 else dr.ConeBeam((4, 48), 0.2, 400, 150)
    assert scan.geometry == expected_geometry


@pytest.mark.parametrize("axis_position", [(0, 0, 0), (0.2, 0, 0)])
def test_cil_3d_geometry_reproduces_sphere_projections(scan_path, axis_position):
    """The projections are chord lengths of a sphere, computed in CIL's coordinates, in which the sample rotates."""
    centre = np.array([0.3, -0.2, 0.15])
    radius = 0.25
    angles = np.radians(np.arange(40) * 9.0)
    source = np.array([0, -4.0, 0])
    cell_offsets = (np.arange(32) - 15.5) * 0.1
    cell_positions = np.stack(np.broadcast_arrays(cell_offsets, 2.0, -cell_offsets[:, None]), -1)  # row 0 is the top
    directions = (cell_positions - source) / np.linalg.norm(cell_positions - source, axis=-1, keepdims=True)
    rotated_xy = (centre[0] + 1j * centre[1]) * np.exp(1j * angles)
    rotated_centres = np.stack([rotated_xy.real, rotated_xy.imag, np.full(40, centre[2])], -1)
    source_to_centres = rotated_centres + axis_position - source
    ray_distances = np.linalg.norm(np.cross(source_to_centres[:, None, None], directions), axis=-1)
    chord_lengths = 2 * np.sqrt((radius**2 - ray_distances**2).clip(0))
    write_cil(scan_path, chord_lengths, np.degrees(angles), {"rotation_axis/position": list(axis_position)})

    scan = dr.load_scan(scan_path)

    assert isinstance(scan.geometry, dr.VectorBeam if axis_position[0] else dr.ConeBeam)
    phantom = phantoms.ellipse(centre * [1, -1, 1], radius, 1)
    expected = dr.simulate(phantom, scan.geometry, scan.angles, scan.times, noise=0, rays_per_cell=1)
    np.testing.assert_allclose(scan.projections, expected.projections, atol=1e-6)


def test_tiff_directory_is_read_in_natural_order(tmp_path):
    directory = write_tiffs(tmp_path / "scan")
    (directory / "radios" / "._frame_1.tif").write_text("macOS resource fork")
    assert_scan_matches(dr.load_scan(directory))
    options = {
        "flats": directory / "flat_0001.tif",
        "darks": str(directory / "dark*"),
        "angles": directory / "angles.txt",
    }
    assert_scan_matches(dr.load_scan(directory / "radios" / "frame_*.tif", **options))
    with pytest.raises(dr.InputError, match="--angles"):
        dr.load_scan(directory / "radios")
    with pytest.raises(dr.InputError, match=r"raw counts.*--flats"):
        dr.load_scan(directory / "radios", angle_step=3)
    (directory / "radios" / "frame_7.tif").rename(directory / "radios" / "test_7.tif")
    with pytest.raises(dr.InputError, match="several series"):
        dr.load_scan(directory)


def test_table_rows_are_matched_by_file_name(tmp_path):
    directory = write_tiffs(tmp_path / "scan")
    lines = sorted(f"frame_{index}.tif,{angle}\n" for index, angle in enumerate(ANGLES_IN_DEGREES))
    (directory / "angles.txt").write_text("file,angle\n" + "".join(lines))
    assert_scan_matches(dr.load_scan(directory))


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "lzw"}, {"byteorder": ">"}, {"imagej": True, "truncate": True}, {"tile": (16, 16)}],
)
def test_multipage_tiff_variants_give_same_scan(tmp_path, options):
    tifffile.imwrite(tmp_path / "scan.tif", compute_counts(), **options)
    flats, darks = create_flats_and_darks()
    tifffile.imwrite(tmp_path / "flats.tif", flats, photometric="rgb", planarconfig="separate")
    assert_scan_matches(dr.load_scan(tmp_path / "scan.tif", angle_step=3, flats=tmp_path / "flats.tif", darks=darks[0]))


def test_tiff_and_png_sinograms_are_read(tmp_path):
    tifffile.imwrite(tmp_path / "rows.tif", compute_line_integrals().swapaxes(0, 1), photometric="minisblack")
    assert_scan_matches(dr.load_scan(tmp_path / "rows.tif", angle_step=3, axes="y:theta:x"))
    sinogram = (compute_line_integrals()[:, 0] * 50000).astype(np.uint16)
    tifffile.imwrite(tmp_path / "one.tif", sinogram)
    Image.fromarray(sinogram.T).save(tmp_path / "one.png")
    assert_scan_matches(dr.load_scan(tmp_path / "one.tif", angle_step=3), sinogram)
    assert_scan_matches(dr.load_scan(tmp_path / "one.png", angle_step=3, axes="x:theta"), sinogram)


def test_npy_and_npz_are_read(tmp_path):
    np.save(tmp_path / "scan.npy", np.asfortranarray(compute_line_integrals()))
    assert_scan_matches(dr.load_scan(tmp_path / "scan.npy", angles=ANGLES_IN_DEGREES, angle_unit="degrees"))
    np.save(tmp_path / "steps.npy", np.stack([compute_line_integrals()[:, 0]] * 2))
    stepped_scan = dr.load_scan(
        tmp_path / "steps.npy", axes="time:theta:x", angles=np.radians(ANGLES_IN_DEGREES), times=[3, 8]
    )
    np.testing.assert_array_equal(stepped_scan.times, np.repeat([3, 8], 60))
    np.savez(
        tmp_path / "scan.npz",
        projections=compute_line_integrals(),
        angles=np.radians(ANGLES_IN_DEGREES),
        times=ANGLES_IN_DEGREES,
        cell_size=0.05,
    )
    scan = dr.load_scan(tmp_path / "scan.npz")
    assert_scan_matches(scan)
    assert (scan.geometry.cell_size, scan.times[1]) == (0.05, 3)
    np.savez(tmp_path / "scan.npz", projections=compute_line_integrals(), angles=ANGLES_IN_DEGREES)
    with pytest.raises(dr.InputError, match="look like degrees"):
        dr.load_scan(tmp_path / "scan.npz")
    np.savez(tmp_path / "scan.npz", projections=np.array([print], object))
    with pytest.raises(dr.InputError, match="pickle"):
        dr.load_scan(tmp_path / "scan.npz")


@pytest.mark.parametrize(
    ("name", "options", "expected_column"),
    [
        ("tooth.h5", {}, 296.2),
        ("savu_tiff_stack", {"table_rows": "10:101"}, 86),
        (
            "walnut_sinogram.png",
            {"axes": "x:theta", "angle_step": 3, "cell_size": 0.35, "source_origin": 110, "origin_detector": 190},
            162.7,
        ),
        ("htc2022_ta_sparse_example.mat", {}, 279.5),
        ("htc2022_ta_subsample73.mat", {}, 279.5),
    ],
)
def test_axis_column_of_public_scan(public_data, name, options, expected_column):
    scan = dr.load_scan(public_data / name, **options)
    assert scan.about["axis_column"] == pytest.approx(expected_column, abs=0.5)


def test_public_tiff_stack_error_suggests_table_rows(public_data):
    with pytest.raises(dr.InputError, match=r"111 angles but 91 images.*10:101"):
        dr.load_scan(public_data / "savu_tiff_stack")


def test_public_nexus_scan_loads_with_dataset_paths(public_data):
    paths = {"data_path": "entry/imaging/data", "angles_path": "entry/imaging/gts_theta_value"}
    scan = dr.load_scan(public_data / "nexus_diad" / "k11-18014.nxs", **paths)
    assert scan.projections.shape == (3001, 22, 26)
    assert compute_relative_error(np.ptp(scan.angles), np.pi) < 1e-3
