"""The files of laboratory scanners: frames, times, directories and errors."""

import shutil
import tracemalloc

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import dynrecon as dr
from dynrecon.io.formats import lab_scanners
from dynrecon.io.options import ScanOptions
from tests.io import lab_writers as writers
from tests.io.lab_writers import SECONDS_PER_VIEW, START, WHITE_LEVEL

VIEW_COUNT = 12
SHAPE = (6, 16)
ROWS, COLUMNS = np.indices(SHAPE)
CENTRE_COLUMNS = 7.5 + 2 * np.cos(np.arange(VIEW_COUNT) * 2 * np.pi / VIEW_COUNT)[:, None, None]
LINE_INTEGRALS = (0.4 + 0.05 * ROWS) * np.exp(-((COLUMNS - CENTRE_COLUMNS) ** 2) / 5)
COUNTS = WHITE_LEVEL * np.exp(-LINE_INTEGRALS)
GAIN = 1 - 0.02 * ROWS - 0.01 * (COLUMNS % 3)
UNIX_TIMES = START.timestamp() + SECONDS_PER_VIEW * np.arange(VIEW_COUNT)
WRITERS = {
    "Nikon": writers.write_nikon,
    "Waygate": writers.write_waygate,
    "Bruker": writers.write_bruker,
    "Tescan": writers.write_tescan,
    "Zeiss": writers.write_zeiss,
    "EDF": writers.write_edf,
}


def read_raw_scan(path, **options):
    return lab_scanners.find_reader(path)(path, ScanOptions(**options))


def read_all_frames(frames, rows=slice(None)):
    return frames.read_frames(np.arange(len(frames)), rows)


def load_uncalibrated(path, **options):
    return dr.load_scan(path, detector_offset=0, axis_tilt=0, align="off", keep_drift=True, **options)


@pytest.mark.parametrize("name", WRITERS)
def test_directory_and_settings_file_give_the_line_integrals(name, tmp_path):
    path = WRITERS[name](tmp_path, COUNTS)
    (tmp_path / "build.log").write_text("compiling\n")
    expected = LINE_INTEGRALS[:, ::-1] if name in ("Waygate", "Tescan") else LINE_INTEGRALS
    for source in path, tmp_path:
        scan = load_uncalibrated(source)
        assert name in scan.about["format"]
        assert str(path) in scan.about["inputs"]
        assert scan.geometry.default_volume().pixel_size == pytest.approx(writers.VOXEL_SIZE)
        np.testing.assert_allclose(scan.projections, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["Waygate", "Bruker", "Zeiss", "EDF"])
def test_times_are_unix_times(name, tmp_path):
    raw = read_raw_scan(WRITERS[name](tmp_path, COUNTS))
    assert raw.time_unit == "s"
    np.testing.assert_array_equal(raw.times, UNIX_TIMES)


@pytest.mark.parametrize("name", ["Nikon", "Waygate", "Bruker", "Tescan", "EDF"])
def test_missing_projection_is_rejected_by_number(name, tmp_path):
    path = WRITERS[name](tmp_path, COUNTS)
    next(tmp_path.glob("*0005.*")).unlink()
    with pytest.raises(dr.InputError, match="has no image 5"):
        dr.load_scan(path)


@pytest.mark.parametrize("name", WRITERS)
def test_memory_for_one_view_is_far_below_the_size_of_the_scan(name, tmp_path):
    counts = np.full((40, 200, 256), 1000, np.uint16)
    path = WRITERS[name](tmp_path, counts)
    read_raw_scan(path)  # imports the decoder
    tracemalloc.start()
    read_raw_scan(path).frames.read_frames(np.array([17]), slice(None))
    _, peak_byte_count = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_byte_count < counts.nbytes / 4


@pytest.mark.parametrize("name", ["Nikon", "Tescan"])
def test_directory_of_scan_directories_is_a_series(name, tmp_path):
    for number in 2, 10:
        directory = tmp_path / f"step_{number}"
        directory.mkdir()
        WRITERS[name](directory, WHITE_LEVEL * np.exp(-LINE_INTEGRALS * number / 10))
    scan = load_uncalibrated(tmp_path)
    step = load_uncalibrated(tmp_path / "step_10")
    np.testing.assert_allclose(scan.projections, np.r_[step.projections / 5, step.projections], atol=1e-4)
    np.testing.assert_allclose(scan.angles, np.tile(step.angles, 2))


def test_user_flats_are_flipped_with_the_frames(tmp_path):
    path = writers.write_waygate(tmp_path, COUNTS * GAIN)
    tifffile.imwrite(tmp_path / "bright.tif", (WHITE_LEVEL * GAIN).astype(np.float32))
    scan = load_uncalibrated(path, flats=tmp_path / "bright.tif")
    np.testing.assert_allclose(scan.projections, LINE_INTEGRALS[:, ::-1], atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"SrcToObject": ""}, "no value for SrcToObject"),
        ({"SrcToObject": "60 mm"}, "SrcToObject .* must be a number, not '60 mm'"),
        ({"SrcToObject": "nan"}, "must be a number"),
        ({"SrcToObject": -1}, "must be positive"),
        ({"SrcToObject": 500}, r"less than SrcToObject \(500\)"),
        ({"Projections": "1,200"}, "must be an integer"),
        ({"Projections": 10**12}, "has no image 14"),
        ({"Units": "furlong"}, "Units in"),
        ({"DetectorPixelsX": 32}, "cropped or binned"),
        ({"InputFolderName": "elsewhere"}, "has no projections"),
    ],
)
def test_invalid_setting_is_rejected_by_name(overrides, message, tmp_path):
    with pytest.raises(dr.InputError, match=message):
        dr.load_scan(writers.write_nikon(tmp_path, COUNTS, **overrides))


def test_decimal_comma_and_non_ascii_name_are_read(tmp_path):
    path = writers.write_nikon(tmp_path, COUNTS, "Pr\N{LATIN SMALL LETTER U WITH DIAERESIS}fung", SrcToObject="60,5")
    assert read_raw_scan(path).geometry["source_origin"] == 60.5


def test_nikon_ctdata_and_ang_give_the_same_irregular_angles(tmp_path):
    degrees = 30 * np.arange(VIEW_COUNT) + np.random.default_rng(0).integers(10, size=VIEW_COUNT)
    expected = -(200 + degrees - degrees[0])
    path = writers.write_nikon(tmp_path, COUNTS, InitialAngle=200)
    rows = [f"{number}:\t{-angle % 360:07.3f}" for number, angle in enumerate(degrees, 1)]
    (tmp_path / "part.ang").write_text("\n".join(["Proj\tAngle(deg)", *rows]))
    np.testing.assert_allclose(read_raw_scan(path).angles, expected)

    writers.write_nikon_ctdata(tmp_path / "_ctdata.txt", degrees + 200)
    raw = read_raw_scan(path)
    np.testing.assert_allclose(raw.angles, expected)
    np.testing.assert_allclose(raw.times, SECONDS_PER_VIEW * np.arange(VIEW_COUNT))


def test_nikon_table_with_missing_row_is_rejected(tmp_path):
    path = writers.write_nikon(tmp_path, COUNTS)
    writers.write_nikon_ctdata(tmp_path / "part_ctdata.txt", np.arange(VIEW_COUNT - 1) * 30)
    with pytest.raises(dr.InputError, match="for image 12 of 12"):
        dr.load_scan(path)


def test_nikon_times_are_not_taken_for_missing_angles(tmp_path):
    rows = [f"{index + 1}\t\t{index * 2.5}" for index in range(VIEW_COUNT)]
    (tmp_path / "_ctdata.txt").write_text("\n".join(["Proj\tAngle(deg)\tTime(s)", *rows]))
    with pytest.raises(dr.InputError, match="has 2 columns"):
        dr.load_scan(writers.write_nikon(tmp_path, COUNTS))


def test_nikon_reconstruction_file_gives_the_axis_and_is_not_a_scan(tmp_path):
    writers.write_nikon(tmp_path, COUNTS, ObjectOffsetX=0.4).rename(tmp_path / "part_recon.xtekct")
    path = writers.write_nikon(tmp_path, COUNTS)
    assert lab_scanners.list_scans(tmp_path) == [path]
    assert read_raw_scan(tmp_path).geometry["axis_column"] == pytest.approx(7.5 + 0.4 / writers.VOXEL_SIZE)


def test_bruker_file_count_may_include_one_more_file(tmp_path):
    overrides = {"Number Of Files": VIEW_COUNT + 1, "Rotation Direction": "CW"}
    raw = read_raw_scan(writers.write_bruker(tmp_path, COUNTS, settings=overrides))
    np.testing.assert_allclose(raw.angles, -30 * np.arange(VIEW_COUNT))


def test_bruker_log_without_reference_intensity_has_counts(tmp_path):
    path = writers.write_bruker(tmp_path, COUNTS, settings={"Reference Intensity": ""})
    np.testing.assert_allclose(load_uncalibrated(path).projections, LINE_INTEGRALS, atol=1e-3)


def test_bruker_connected_scans_are_not_time_steps(tmp_path):
    for prefix in "bone_~00", "bone_~01":
        writers.write_bruker(tmp_path, COUNTS, prefix, {"Number of connected scans": 2})
    with pytest.raises(dr.InputError, match="different heights"):
        dr.load_scan(tmp_path)
    assert len(read_raw_scan(tmp_path / "bone_~01.log").frames) == VIEW_COUNT


def test_helical_and_stitched_scans_are_rejected(tmp_path):
    with pytest.raises(dr.InputError, match="Horizontal Offset Positions"):
        dr.load_scan(writers.write_bruker(tmp_path, COUNTS, settings={"Number Of Horizontal Offset Positions": 2}))
    with pytest.raises(dr.InputError, match="SPIRAL"):
        dr.load_scan(writers.write_bruker(tmp_path, COUNTS, settings={"Scanning Trajectory": "SPIRAL"}))
    path = writers.write_waygate(tmp_path, COUNTS)
    path.write_text(path.read_text() + "[Helixscan]\nActive=1\n")
    with pytest.raises(dr.InputError, match="helical"):
        dr.load_scan(path)


def test_zeiss_scans_are_listed_in_natural_order_without_drift_files(tmp_path):
    paths = [writers.write_zeiss(tmp_path, COUNTS, name=f"step_{number}") for number in (2, 10)]
    shutil.copy(paths[0], tmp_path / "step_2_Drift.txrm")
    assert lab_scanners.list_scans(tmp_path) == paths


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 40), st.integers(0, 39), st.booleans())
def test_zeiss_rows_are_read_from_fragmented_streams(tmp_path_factory, seed, row_count, start_row, is_fragmented):
    generator = np.random.default_rng(seed)
    counts = generator.integers(1 << 16, size=(3, row_count, 333))
    path = writers.write_zeiss(tmp_path_factory.mktemp("zeiss"), counts, generator=is_fragmented and generator)
    rows = slice(start_row % row_count, start_row % row_count + 9)
    np.testing.assert_array_equal(read_all_frames(read_raw_scan(path).frames, rows), counts[:, rows])


@pytest.mark.parametrize("has_user_flats", [False, True])
def test_zeiss_shifts_move_the_sample_and_not_the_flat(has_user_flats, tmp_path):
    shifts = np.random.default_rng(0).uniform(-1.5, 1.5, (VIEW_COUNT, 2))
    shifts[0] = 1, -2
    streams = {"Alignment/Y-Shifts": shifts[:, 0], "Alignment/X-Shifts": shifts[:, 1]}
    streams |= {"ReferenceData/Image": None} if has_user_flats else {}
    options = {"flats": WHITE_LEVEL * GAIN} if has_user_flats else {}
    frames = read_raw_scan(writers.write_zeiss(tmp_path, COUNTS, GAIN, streams=streams), **options).frames

    expected = GAIN * [ndimage.shift(*view, order=1, cval=np.nan) for view in zip(COUNTS, shifts, strict=True)]
    np.testing.assert_allclose(read_all_frames(frames), expected, atol=1)
    np.testing.assert_allclose(read_all_frames(frames, slice(3, 4)), expected[:, 3:4], atol=1)


def test_zeiss_views_are_scaled_to_the_exposure_of_the_reference(tmp_path):
    exposures = np.linspace(1, 2, VIEW_COUNT)
    streams = {"ImageInfo/ExpTimes": exposures, "ReferenceData/ExpTime": 2.0}
    path = writers.write_zeiss(tmp_path, COUNTS * exposures[:, None, None] / 2, streams=streams)
    np.testing.assert_allclose(load_uncalibrated(path).projections, LINE_INTEGRALS, atol=1e-4)


def test_zeiss_multiple_references_are_averaged(tmp_path):
    streams = {"ReferenceData/Image": None, "MultiReferenceData/DataType": 10}
    streams |= {f"MultiReferenceData/Image{number}": WHITE_LEVEL * GAIN * (0.97 + 0.02 * number) for number in (1, 2)}
    path = writers.write_zeiss(tmp_path, COUNTS, GAIN, streams=streams)
    np.testing.assert_allclose(load_uncalibrated(path).projections, LINE_INTEGRALS, atol=1e-4)


def test_interrupted_zeiss_microscope_scan_is_parallel_and_has_an_energy(tmp_path):
    streams = {"ImageInfo/NoOfImages": 99, "ImageInfo/XrayGeometry": 2, "ImageInfo/Energy": 5400.0}
    raw = read_raw_scan(writers.write_zeiss(tmp_path, COUNTS, streams=streams))
    assert (len(raw.frames), raw.geometry["beam"], raw.energy) == (VIEW_COUNT, "parallel", pytest.approx(5.4))


@pytest.mark.parametrize(
    ("streams", "message"),
    [
        ({"ImageData1/Image7": None}, "Image7 is missing"),
        ({"ImageInfo/ImageWidth": 1 << 30}, "Image1 is missing, or has fewer"),
        ({"ImageInfo/Angles": np.zeros(3)}, "too few for 12 values"),
        ({"ImageInfo/DataType": 12}, "DataType .* is 12"),
        ({"ImageInfo/AcquisitionMode": 2}, "no tomography projections"),
        ({"ImageInfo/ImagesTaken": 0}, "has 0 images"),
    ],
)
def test_invalid_zeiss_stream_is_rejected_by_name(streams, message, tmp_path):
    with pytest.raises(dr.InputError, match=message):
        dr.load_scan(writers.write_zeiss(tmp_path, COUNTS, streams=streams))


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.9])
def test_truncated_zeiss_and_edf_files_are_rejected(fraction, tmp_path):
    counts = np.tile(COUNTS, (1, 8, 4))
    for path in writers.write_zeiss(tmp_path, counts), writers.write_edf_frames(tmp_path / "stack.edf", counts):
        path.write_bytes(path.read_bytes()[: int(fraction * (path.stat().st_size - 1))])
        with pytest.raises(dr.InputError, match="damaged"):
            dr.load_scan(path)


def test_edf_info_gives_angles_energy_and_distance(tmp_path):
    raw = read_raw_scan(writers.write_edf(tmp_path, COUNTS))
    np.testing.assert_allclose(raw.angles, 30 * np.arange(VIEW_COUNT))
    assert (raw.energy, raw.propagation, raw.length_unit) == (19, 55, "mm")


def test_edf_without_info_is_a_stack_or_a_numbered_series(tmp_path):
    stack_path = writers.write_edf_frames(tmp_path / "stack.edf", COUNTS, dtype=">u2")
    directory = tmp_path / "series"
    directory.mkdir()
    for index, frame in enumerate(COUNTS):
        writers.write_edf_frames(directory / f"view_{index}.edf", [frame])
    for name, value in ("refHST0000", WHITE_LEVEL), ("dark", 0), ("mask", 1):
        writers.write_edf_frames(directory / f"{name}.edf", [np.full(SHAPE, value)], dtype="<f4")
    for path, options in (stack_path, {"flats": WHITE_LEVEL}), (directory, {}):
        scan = load_uncalibrated(path, angle_step=30, **options)
        np.testing.assert_allclose(scan.projections, LINE_INTEGRALS, atol=1e-4)
