"""The conventions in which instruments' HDF5 and MAT files differ from the standards."""

import h5py
import numpy as np
import pytest
import scipy.io

import dynrecon as dr
from dynrecon.io.options import ScanOptions
from dynrecon.io.sources import list_sources
from tests.io.writers import (
    ANGLES_IN_DEGREES,
    CIL_DATA_PATH,
    DARK_INTENSITY,
    assert_scan_matches,
    compute_counts,
    compute_line_integrals,
    create_flats_and_darks,
    write_cil,
    write_exchange,
    write_hdf5,
    write_nxtomo,
)

DETECTOR_PATH = "instrument/detector"
ESRF_DATASETS = {
    f"{DETECTOR_PATH}/image_key": np.repeat([2, 1, 0, 1], [2, 3, 61, 3]),
    f"{DETECTOR_PATH}/image_key_control": np.repeat([2, 1, 0, -1, 1], [2, 3, 60, 1, 3]),
    f"{DETECTOR_PATH}/x_pixel_size": (6.5e-6, {"units": "m"}),
    f"{DETECTOR_PATH}/distance": (120, {"units": "mm"}),
    f"{DETECTOR_PATH}/x_rotation_axis_pixel_position": 15.0,
    "sample/x_pixel_size": (0.65, {"units": "\N{MICRO SIGN}m"}),
    "instrument/beam/incident_energy": (19500, {"units": "eV"}),
}


def read_raw_scan(path, **options):
    return list_sources([path], ScanOptions(**options))[0].read_steps()[0]


def test_esrf_entry_behind_external_link(scan_path, tmp_path):
    write_nxtomo(tmp_path / "part.nx", ESRF_DATASETS, entry_path="entry0000")
    write_hdf5(scan_path, {"sample_1": h5py.ExternalLink("part.nx", "entry0000")})
    raw = read_raw_scan(scan_path)
    assert len(raw.frames) == 60
    assert (raw.geometry["axis_column"], raw.energy, raw.propagation) == pytest.approx((38.5, 19.5, 120e3))
    scan = dr.load_scan(scan_path, length_unit="mm", detector_offset=0)
    assert_scan_matches(scan)
    assert scan.geometry.cell_size == pytest.approx(0.65e-3)
    (tmp_path / "part.nx").unlink()
    with pytest.raises(dr.InputError, match=r"dangling link to entry0000 in part\.nx"):
        dr.load_scan(scan_path)


def test_sample_pixel_size_is_magnified_in_cone(scan_path):
    write_nxtomo(scan_path, ESRF_DATASETS | {"instrument/source/distance": (-0.004, {"units": "m"})})
    geometry = read_raw_scan(scan_path, length_unit="mm").geometry
    assert (geometry["source_origin"], geometry["origin_detector"]) == pytest.approx((4, 120))
    np.testing.assert_allclose(geometry["cell_size"], 0.65e-3 * 31)


@pytest.mark.parametrize(
    ("version", "vector", "expected_axis"), [(1.4, (0, 0, 1), 2), (1.4, (0, 1, 0), 1), (2.0, (0, 1, 0), 2)]
)
def test_detector_transformation_flips_frames(scan_path, version, vector, expected_axis):
    attributes = {"transformation_type": "rotation", "vector": vector, "units": "deg"}
    with h5py.File(write_nxtomo(scan_path, {f"{DETECTOR_PATH}/transformations/r": (180, attributes)}), "r+") as file:
        file["entry"].attrs["version"] = version
    flats, darks = create_flats_and_darks()
    scan = dr.load_scan(scan_path, flats=flats, darks=darks)
    assert_scan_matches(scan, np.flip(compute_line_integrals(), expected_axis))


def test_helical_translation_is_rejected(scan_path):
    write_nxtomo(scan_path, ESRF_DATASETS | {"sample/z_translation": (np.arange(69) / 1000, {"units": "mm"})})
    with pytest.raises(dr.InputError, match=r"z_translation changes by 90\.8 cells"):
        dr.load_scan(scan_path)


def test_diamond_stamps_are_found_beside_linked_frames(scan_path):
    with h5py.File(write_nxtomo(scan_path, entry_path="entry1/tomo_entry"), "r+") as file:
        file["entry1/instrument/pco/data"] = file[f"entry1/tomo_entry/{DETECTOR_PATH}/data"]
        file["entry1/instrument/pco/start_time"] = 9 + np.arange(69) / 2
    np.testing.assert_array_equal(dr.load_scan(scan_path).times, 9 + np.arange(5, 65) / 2)


def test_aps_angles_stamps_flats_and_beam(scan_path):
    locations = np.repeat([b"/exchange/data_white", b"/exchange/data", b"/exchange/data_white"], [30, 60, 30])
    frame_ids = np.delete(np.arange(121), 50)
    datasets = {
        "defaults/HDF5FrameLocation": locations,
        "defaults/NDArrayUniqueId": frame_ids,
        "defaults/NDArrayTimeStamp": 1.1e9 + frame_ids,
        "process/acquisition/rotation/rotation_start": [10.0],
        "process/acquisition/rotation/rotation_step": ([3.0], {"units": "\N{DEGREE SIGN}"}),
        "process/acquisition/dark_fields/mode": np.array([b"None"]),
        "process/acquisition/dark_fields/value": [DARK_INTENSITY],
        "measurement/instrument/detector/pixel_size": ([3.45], {"units": "microns"}),
        "measurement/instrument/detection_system/objective/resolution": ([0.69], {"units": "microns"}),
        "measurement/instrument/monochromator/energy": ([30.0], {"units": "keV"}),
        "measurement/instrument/sample_motor_stack/detector_distance": ([50.0], {"units": "mm"}),
    }
    flats = np.tile(create_flats_and_darks()[0], (20, 1, 1))
    write_exchange(scan_path, datasets, theta=None, data_white=flats, data_dark=np.zeros((1, 4, 48)))
    raw = read_raw_scan(scan_path)
    assert [group.time for group in raw.flats] == [-0.5, 59.5]
    assert (raw.energy, raw.propagation) == pytest.approx((30, 50e3))
    scan = dr.load_scan(scan_path)
    np.testing.assert_allclose(scan.projections, compute_line_integrals(), atol=2e-4)
    np.testing.assert_allclose(np.degrees(scan.angles), 10 + 3 * (frame_ids[30:90] - 30))
    np.testing.assert_array_equal(scan.times, 1.1e9 + frame_ids[30:90])
    assert (scan.geometry.cell_size, scan.about["length_unit"]) == (0.69, "um")


def test_flats_before_and_after_replace_placeholder(scan_path):
    flats, _ = create_flats_and_darks()
    write_exchange(scan_path, data_white=np.zeros((1, 4, 48)), data_white_pre=flats, data_white_post=flats)
    scan = dr.load_scan(scan_path)
    assert_scan_matches(scan)
    assert scan.about["stored"]["flats"] == [3, 3]


def test_flats_and_darks_in_separate_hdf5_files(scan_path, tmp_path):
    flats, darks = create_flats_and_darks()
    write_hdf5(scan_path, {"entry/data/data": compute_counts()})
    options = {"data_path": "entry/data/data", "angle_step": 3, "darks": write_nxtomo(tmp_path / "other.nx")}
    for path in (
        write_hdf5(tmp_path / "same.h5", {"entry/data/data": flats, "entry/preview": darks}),
        write_exchange(tmp_path / "exchange.h5"),
    ):
        assert_scan_matches(dr.load_scan(scan_path, flats=path, **options))
    path = write_hdf5(tmp_path / "named.h5", {"a": flats, "b": darks})
    assert_scan_matches(dr.load_scan(scan_path, flats=path, flats_path="a", **options))


def test_length_unit_converts_file_lengths(scan_path):
    geometry = dr.ConeBeam((4, 48), 0.1, 4, 2, 0.05)
    angles = np.radians(ANGLES_IN_DEGREES)
    dr.Scan(compute_line_integrals(), angles, angles, geometry, about={"length_unit": "mm"}).save(scan_path)
    scan = dr.load_scan(scan_path, length_unit="cm", origin_detector=0.3)
    actual = (scan.geometry.cell_size, scan.geometry.source_origin, scan.geometry.origin_detector, scan.geometry.offset)
    assert actual == pytest.approx((0.01, 0.4, 0.3, 0.005))
    with pytest.raises(dr.InputError, match="cannot be converted to 'px'"):
        dr.load_scan(scan_path, length_unit="px")


def test_cil_beam_type_in_capitals(scan_path):
    write_cil(scan_path, compute_line_integrals(), ANGLES_IN_DEGREES, {"ray/direction": [0, 1, 0]})
    with h5py.File(scan_path, "r+") as file:
        file[CIL_DATA_PATH].attrs["geometry"] = "PARALLEL"
    assert read_raw_scan(scan_path).geometry["beam"] == "parallel"


def write_virtual_frames(path, source_name, view_count=60):
    layout = h5py.VirtualLayout((60, 4, 48), "u2")
    layout[:view_count] = h5py.VirtualSource(source_name, "exchange/data", (60, 4, 48))[:view_count]
    with h5py.File(write_exchange(path, data=None), "r+") as file:
        file.create_virtual_dataset("exchange/data", layout)
    return path


def test_virtual_dataset_never_reads_as_zeros(scan_path, tmp_path):
    write_virtual_frames(scan_path, "middle.h5")
    write_virtual_frames(tmp_path / "middle.h5", "part.h5")
    with pytest.raises(dr.InputError, match=r"part\.h5, which is missing"):
        dr.load_scan(scan_path)
    write_exchange(tmp_path / "part.h5", data=compute_counts()[:50])
    with pytest.raises(dr.InputError, match="incomplete"):
        dr.load_scan(scan_path)
    write_exchange(tmp_path / "part.h5")
    with pytest.raises(dr.InputError, match="no source for index 55"):
        dr.load_scan(write_virtual_frames(tmp_path / "short.h5", "part.h5", 55))
    frames = read_raw_scan(scan_path).frames
    np.testing.assert_array_equal(frames.read_frames(np.arange(60), slice(None)), compute_counts())
    (tmp_path / "part.h5").unlink()
    with pytest.raises(dr.InputError, match=r"part\.h5 is missing"):
        frames.read_frames(np.arange(60), slice(None))


@pytest.mark.parametrize("version", [5, 7.3])
def test_heltomo_struct_array_is_series(tmp_path, version):
    path = tmp_path / "scan.mat"
    sinograms = compute_line_integrals().swapaxes(0, 1)
    parameters = {"distanceSourceOrigin": 400, "distanceSourceDetector": 550, "pixelSizePost": 0.2}
    parameters["angles"] = ANGLES_IN_DEGREES
    if version == 5:
        structs = np.array([(item, parameters) for item in sinograms], [("sinogram", "O"), ("parameters", "O")])
        scipy.io.savemat(path, {"CtData": structs})
    else:
        with h5py.File(path, "w") as file:
            file.update({f"#refs#/p/{name}": np.atleast_2d(value) for name, value in parameters.items()})
            references = [[file.create_dataset(f"#refs#/{i}", data=item.T).ref] for i, item in enumerate(sinograms)]
            file.create_dataset("CtData/sinogram", data=references, dtype=h5py.ref_dtype)
            file.create_dataset("CtData/parameters", data=[[file["#refs#/p"].ref]] * 4, dtype=h5py.ref_dtype)
    scan = dr.load_scan(path, detector_offset=0, align="off")
    np.testing.assert_allclose(scan.projections, np.concatenate(sinograms))
    np.testing.assert_array_equal(scan.times, np.repeat(range(4), 60))
    assert scan.geometry == dr.FanBeam(48, 0.2, 400, 150)


@pytest.mark.parametrize("version", [5, 7.3])
def test_plain_mat_arrays(tmp_path, version):
    flats, darks = create_flats_and_darks()
    variables = {"Projections": compute_counts(), "flats": flats, "dark": darks[0], "theta": ANGLES_IN_DEGREES}
    variables["cell_size"] = 0.05
    if version == 5:
        scipy.io.savemat(tmp_path / "scan.mat", variables)
    else:
        write_hdf5(tmp_path / "scan.mat", {name: np.atleast_2d(value).T for name, value in variables.items()})
    scan = dr.load_scan(tmp_path / "scan.mat")
    assert_scan_matches(scan)
    assert scan.geometry.cell_size == 0.05


def test_unsupported_format_error_lists_formats(tmp_path):
    (tmp_path / "scan.dcm").write_bytes(bytes(128) + b"DICM")
    for path in tmp_path / "scan.dcm", tmp_path:
        with pytest.raises(dr.InputError, match=r"supported formats are.*NXtomo.*Zeiss") as error_info:
            dr.load_scan(path)
        assert "damaged" not in str(error_info.value)
