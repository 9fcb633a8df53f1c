import subprocess
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import dynrecon as dr
from dynrecon.problem import frame_selection
from tests.helpers import TIMES
from tests.output.helpers import assert_image_matches_frame

MOVIE_TIMES = TIMES[::13]


def test_imagej_tiff_stores_frames_and_calibration(result_2d, result_3d, tmp_path):
    path = tmp_path / "frames.tif"
    dr.export(result_2d, path)
    with tifffile.TiffFile(path) as file:
        np.testing.assert_array_equal(file.asarray(), result_2d.image(TIMES))
        assert file.series[0].axes == "TYX"
        assert file.pages.first.resolution == pytest.approx((16, 16))
        assert file.imagej_metadata["unit"] == "um"
        assert file.imagej_metadata["finterval"] == pytest.approx(1e-3 / 39)
    dr.export(result_3d, path, times=[0.1, 0.2])
    np.testing.assert_array_equal(tifffile.imread(path), result_3d.image([0.1, 0.2]))


def test_ome_tiff_stores_velocity_pixel_size_and_times(result_2d, tmp_path):
    path = tmp_path / "velocity.ome.tif"
    times = [0, 0.2, 1]
    volume = dr.Volume((40, 40), 0.05)
    dr.export(result_2d, path, times=times, volume=volume, quantity="velocity")
    with tifffile.TiffFile(path) as file:
        np.testing.assert_array_equal(file.asarray(), result_2d.velocity(times, volume))
        pixels_element = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
    assert pixels_element.get("PhysicalSizeX") == "0.05"
    assert pixels_element.get("PhysicalSizeXUnit") == "\N{MICRO SIGN}m"
    plane_times = [float(plane.get("DeltaT")) for plane in pixels_element.findall("{*}Plane")]
    assert plane_times[::2] == pytest.approx([0, 2e-4, 1e-3])


def test_ome_zarr_stores_frames_and_replaces_existing_store(result_2d, result_3d, tmp_path):
    path = tmp_path / "frames.zarr"
    for result in result_3d, result_2d:
        dr.export(result, path, times=[0, 0.1])
        group = zarr.open_group(path, mode="r")
        np.testing.assert_array_equal(group["0"][:, 0], result.image([0, 0.1]))
    (multiscale,) = group.attrs["multiscales"]
    assert [axis.get("unit") for axis in multiscale["axes"]] == ["millisecond", None, "micrometer", "micrometer"]
    assert multiscale["datasets"][0]["coordinateTransformations"][0]["scale"] == [0.1, 1, 1 / 16, 1 / 16]
    assert list(tmp_path.iterdir()) == [path]


def test_ome_zarr_rejects_directory_that_is_not_a_store(result_2d, tmp_path):
    directory = tmp_path / "user_data.zarr"
    directory.mkdir()
    with pytest.raises(dr.InputError, match="not a Zarr store"):
        dr.export(result_2d, directory)


def test_gif_stores_frames_at_requested_fps(result_2d, tmp_path):
    path = tmp_path / "movie.gif"
    dr.export(result_2d, path, times=MOVIE_TIMES, fps=5)
    with Image.open(path) as movie:
        assert movie.n_frames == 4
        assert movie.info["duration"] == 200
        movie.seek(3)
        assert_image_matches_frame(movie, result_2d.image(1)[0])


def test_mp4_decodes_to_exported_frames(result_2d, tmp_path):
    ffmpeg_path = pytest.importorskip("imageio_ffmpeg").get_ffmpeg_exe()
    path = tmp_path / "movie.mp4"
    dr.export(result_2d, path, times=MOVIE_TIMES)
    subprocess.run([ffmpeg_path, "-i", path, tmp_path / "%d.png"], check=True, capture_output=True)
    assert len(list(tmp_path.glob("*.png"))) == 4
    with Image.open(tmp_path / "4.png") as last_frame:
        assert_image_matches_frame(last_frame, result_2d.image(1)[0])


def test_result_file_stores_units_and_limits_frame_count(result_2d, tmp_path, monkeypatch):
    frame_bytes = 3 * 4 * 32**2  # the image and two velocity components, as float32
    monkeypatch.setattr(frame_selection, "MAX_STORED_BYTES", 5 * frame_bytes)
    result_2d.save(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["image"].attrs["units"] == "1/um"
        assert file["velocity"].attrs["units"] == "um/ms"
        assert file["image"].shape == (5, 32, 32)


@pytest.mark.parametrize(("pixel_size", "expected_unit"), [(2e-10, "1e-10 um"), (2e12, "1e12 um")])
def test_imagej_tiff_stores_extreme_pixel_size(result_2d, tmp_path, pixel_size, expected_unit):
    dr.export(result_2d, tmp_path / "frames.tif", times=[0], volume=dr.Volume((4, 4), pixel_size))
    with tifffile.TiffFile(tmp_path / "frames.tif") as file:
        assert file.pages.first.resolution == pytest.approx((0.5, 0.5))
        assert file.imagej_metadata["unit"] == expected_unit


@pytest.mark.parametrize(("suffix", "max_count"), [(".gif", 2000), (".html", 1000), (".tif", 100_000)])
def test_frame_count_above_limit_is_rejected(result_2d, tmp_path, suffix, max_count):
    with pytest.raises(dr.InputError, match=f"above the limit of {max_count:,}"):
        dr.export(result_2d, tmp_path / f"frames{suffix}", times=np.linspace(0, 1, max_count + 1))


def test_failed_mp4_encoder_preserves_existing_file(result_2d, tmp_path, monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    monkeypatch.setattr("dynrecon.output.movie._MP4_OPTIONS", "-vcodec unknown")
    path = tmp_path / "movie.mp4"
    path.write_text("user data")
    with pytest.raises(OSError, match=r"Cannot write .*movie\.mp4: ffmpeg"):
        dr.export(result_2d, path, times=MOVIE_TIMES)
    assert path.read_text() == "user data"
