import numpy as np
import pytest
import tifffile
from PIL import Image

import dynrecon as dr
from dynrecon.io import file_names
from dynrecon.io.formats.tiff import create_frame_stack
from tests.io.writers import (
    ANGLES_IN_DEGREES,
    assert_scan_matches,
    compute_counts,
    compute_line_integrals,
    create_flats_and_darks,
    write_tiffs,
)


def test_missing_file_keeps_later_angles(tmp_path):
    directory = write_tiffs(tmp_path)
    (directory / "radios" / "frame_7.tif").unlink()
    for scan in dr.load_scan(directory), dr.load_scan(directory, angle_step=3):
        np.testing.assert_allclose(np.degrees(scan.angles), np.delete(ANGLES_IN_DEGREES, 7))
        np.testing.assert_array_equal(scan.times, np.delete(np.arange(60), 7))
        assert "after frame_6.tif" in " ".join(scan.about["notes"])
    for index in range(20, 40):
        (directory / "radios" / f"frame_{index}.tif").unlink()
    with pytest.raises(dr.InputError, match="gaps, the first at index 7"):
        dr.load_scan(directory, angle_step=3)


def test_flats_that_share_counter_are_not_missing_files(tmp_path):
    paths = [tmp_path / f"p_{index}.tif" for index in (2, 3, 4, 7, 8, 10)]
    flat_paths = [tmp_path / f"flat_{index}.tif" for index in (0, 1, 5, 6)]
    np.testing.assert_array_equal(file_names.find_acquisition_indices(paths, flat_paths), [0, 1, 2, 3, 4, 6])


@pytest.mark.parametrize(
    "names",
    [
        ["p_-10.5", "p_-2", "p_0", "p_0.25", "p_0.5", "p_1", "p_10.125"],
        ["p_0.0", "p_0.25", "p_0.5", "p_1.0"],
        ["t_0.05", "t_0.125", "t_0.5"],
        ["scan1.2", "scan1.9", "scan1.10"],
        ["2024-05-01_p-2", "2024-05-01_p-10"],
    ],
)
def test_numbers_in_names_sort_by_value(tmp_path, names):
    expected = [tmp_path / f"{name}.tif" for name in names]
    assert file_names.sort_paths(expected[::-1]) == expected


def test_brackets_in_directory_name_are_literal(tmp_path):
    for name in "run1/p_1.tif", "run[1]/p_1.tif", "run[1]/p_2.tif":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert len(file_names.expand_pattern(tmp_path / "run[1]" / "p_*.tif")) == 2
    assert file_names.expand_pattern(tmp_path / "run[1]" / "p_[2-5].tif") == [tmp_path / "run[1]" / "p_2.tif"]


@pytest.mark.parametrize("prefix", ["egg_white_", "egg_white/p_"])
def test_sample_name_is_not_taken_for_flats(tmp_path, prefix):
    (tmp_path / "egg_white").mkdir()
    for index, frame in enumerate(compute_counts()):
        tifffile.imwrite(tmp_path / f"{prefix}{index:04}.tif", frame)
    for name, frames in zip(("white", "dark"), create_flats_and_darks(), strict=True):
        tifffile.imwrite(tmp_path / f"egg_white_{name}_0000.tif", frames[0])
    assert_scan_matches(dr.load_scan(tmp_path, angle_step=3))


@pytest.mark.parametrize("axes", ["ImageJ TZYX", "OME TZYX", "OME ZTYX"])
def test_hyperstack_axes_and_pixel_size(tmp_path, axes):
    steps = np.float32([compute_line_integrals(), compute_line_integrals() / 2])
    expected_times = np.repeat([0, 1], 60)
    if axes.startswith("ImageJ"):
        options = {"imagej": True, "resolution": (2, 2), "metadata": {"axes": "TZYX", "unit": "micron"}}
    else:
        expected_times = np.arange(120.0) + 100 * expected_times
        page_times = expected_times.reshape(2, 60).T.ravel() if "ZT" in axes else expected_times
        metadata = {"axes": axes[4:], "PhysicalSizeX": 0.5, "Plane": {"DeltaT": page_times.tolist()}}
        options = {"ome": True, "metadata": metadata}
    tifffile.imwrite(tmp_path / "scan.tif", steps.swapaxes(0, 1) if "ZT" in axes else steps, **options)
    scan = dr.load_scan(tmp_path / "scan.tif", angle_step=3, align="off")
    np.testing.assert_array_equal(scan.projections, np.concatenate(steps))
    np.testing.assert_allclose(np.degrees(scan.angles), np.tile(ANGLES_IN_DEGREES, 2))
    np.testing.assert_array_equal(scan.times, expected_times)
    assert (scan.geometry.cell_size, scan.about["length_unit"]) == (0.5, "um")


def test_several_channels_are_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "scan.tif", np.ones((9, 2, 5, 8), np.float32), imagej=True, metadata={"axes": "ZCYX"})
    with pytest.raises(dr.InputError, match=r"axes ZC.*--axes"):
        dr.load_scan(tmp_path / "scan.tif", angle_step=20)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_tag_matches_pillow(tmp_path, orientation):
    path = tmp_path / "frame.tif"
    frame = np.arange(30, dtype=np.uint8).reshape(5, 6)
    tifffile.imwrite(path, frame, compression="zlib", extratags=[(274, "H", 1, orientation)])
    with Image.open(path) as image:
        expected = np.asarray(image)
    np.testing.assert_array_equal(create_frame_stack([path]).read_frames(np.arange(1), slice(1, 3))[0], expected[1:3])
