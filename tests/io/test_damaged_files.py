"""A damaged file raises one `InputError`, and an internal error is never reported as a damaged file."""

import struct
import time

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
from PIL import Image

import dynrecon as dr
from dynrecon.io import hdf, stack, table
from dynrecon.io.formats import arrays, cil, exchange, heltomo, nexus, tiff_pages
from tests.io.writers import (
    ANGLES_IN_DEGREES,
    CIL_DATA_PATH,
    assert_scan_matches,
    compute_counts,
    compute_line_integrals,
    write_cil,
    write_exchange,
    write_hdf5,
    write_nxtomo,
)


def assert_rejected_promptly(path, cause):
    start_time = time.perf_counter()
    with pytest.raises(dr.InputError, match=cause) as error_info:
        dr.load_scan(path, angle_step=3)
    assert "\n" not in str(error_info.value)
    assert time.perf_counter() - start_time < 5


def write_valid_file(path):
    """Write a scan in the format that the name of `path` selects."""
    projections = compute_line_integrals().astype(np.float32)
    match path.name:
        case "exchange.h5":
            write_exchange(path)
        case "nxtomo.nxs":
            write_nxtomo(path)
        case "cil.nxs":
            write_cil(path, projections, ANGLES_IN_DEGREES)
        case "native.h5":
            dr.Scan(projections, np.radians(ANGLES_IN_DEGREES), ANGLES_IN_DEGREES, dr.ParallelBeam((4, 48))).save(path)
        case "pages.tif" | "imagej.tif":
            tifffile.imwrite(path, projections, imagej=path.stem == "imagej")
        case "compressed.tif":
            tifffile.imwrite(path, projections, compression="zlib")
        case "contiguous.tif":
            tifffile.imwrite(path, projections, imagej=True, truncate=True)
        case "scan.npy":
            np.save(path, projections)
        case "scan.npz":
            np.savez(path, projections=projections)
        case "v5.mat":
            scipy.io.savemat(path, {"CtData": {"sinogram": projections[:, 0]}})
        case "v73.mat":
            write_hdf5(path, {"CtData/sinogram": projections[:, 0].T})
        case "sinogram.png":
            Image.fromarray(compute_counts()[:, 0]).save(path)
    return path


@pytest.mark.parametrize("size_fraction", [0, 0.3, 0.9])
@pytest.mark.parametrize(
    "file_name",
    ["exchange.h5", "pages.tif", "imagej.tif", "contiguous.tif", "scan.npy", "scan.npz", "v5.mat", "sinogram.png"],
)
def test_truncated_file_is_rejected(tmp_path, file_name, size_fraction):
    path = write_valid_file(tmp_path / file_name)
    contents = path.read_bytes()
    path.write_bytes(contents[: int(size_fraction * len(contents))])
    assert_rejected_promptly(path, "damaged|truncated")


@pytest.mark.parametrize("error_type", [KeyError, ValueError, TypeError, RuntimeError, OSError])
@pytest.mark.parametrize(
    ("file_name", "owner", "function_name"),
    [
        ("exchange.h5", exchange, "_read_times"),
        ("nxtomo.nxs", hdf, "_decode_text"),
        ("exchange.h5", stack.FrameStack, "__post_init__"),
        ("nxtomo.nxs", nexus, "_find_entry"),
        ("cil.nxs", cil, "_read_initial_vectors"),
        ("native.h5", hdf.Dataset, "read_vector"),
        ("pages.tif", tiff_pages, "_validate_not_truncated"),
        ("contiguous.tif", stack, "parse_axes"),
        ("scan.npz", stack, "parse_axes"),
        ("scan.npz", arrays, "_read_geometry_fields"),
        ("v5.mat", heltomo, "_select_struct"),
        ("v73.mat", heltomo, "_select_struct"),
        ("sinogram.png", stack, "parse_axes"),
        ("scan.npy", table, "split_table"),
    ],
)
def test_internal_error_propagates_unchanged(tmp_path, monkeypatch, file_name, owner, function_name, error_type):
    path = write_valid_file(tmp_path / file_name)
    np.savetxt(tmp_path / "angles.txt", ANGLES_IN_DEGREES)
    expected_error = error_type("internal error")

    def raise_error(*_):
        raise expected_error

    monkeypatch.setattr(owner, function_name, raise_error)
    with pytest.raises(error_type) as error_info:
        dr.load_scan(path, angles=tmp_path / "angles.txt")
    assert error_info.value is expected_error


@pytest.mark.parametrize("file_name", ["exchange.h5", "scan.npy", "compressed.tif", "contiguous.tif"])
def test_internal_error_during_frame_read_propagates_unchanged(tmp_path, monkeypatch, file_name):
    def raise_error(*_):
        raise ValueError("internal error")

    path = write_valid_file(tmp_path / file_name)
    for module in stack, tiff_pages:  # both call `divmod` while the file is open
        monkeypatch.setattr(module, "divmod", raise_error, raising=False)
    with pytest.raises(ValueError, match=r"^internal error$"):
        dr.load_scan(path, angle_step=3)


def test_corrupt_compressed_frames_are_rejected(scan_path, tmp_path):
    def zero_bytes(path, byte_offset):
        with path.open("r+b") as file:
            file.seek(byte_offset)
            file.write(bytes(16))

    with h5py.File(write_exchange(scan_path, dataset_options={"compression": "gzip"})) as file:
        chunk_offset = file["exchange/data"].id.get_chunk_info(1).byte_offset
    zero_bytes(scan_path, chunk_offset)
    assert_rejected_promptly(scan_path, "damaged")
    tiff_path = tmp_path / "scan.tif"
    tifffile.imwrite(tiff_path, compute_counts(), compression="zlib")
    with tifffile.TiffFile(tiff_path) as file:
        strip_offset = file.pages[30].dataoffsets[0]
    zero_bytes(tiff_path, strip_offset)
    assert_rejected_promptly(tiff_path, "damaged")


def test_corrupt_hdf5_object_header_is_rejected(scan_path):
    with h5py.File(write_exchange(scan_path)) as file:
        header_offset = h5py.h5o.get_info(file["exchange/data"].id).addr
    contents = bytearray(scan_path.read_bytes())
    contents[header_offset] = 0xFF
    scan_path.write_bytes(contents)
    assert_rejected_promptly(scan_path, "damaged")


@pytest.mark.parametrize("name", ["dim1", "geometry", "pixel_size_h"])
def test_missing_cil_attribute_is_named(tmp_path, name):
    path = write_valid_file(tmp_path / "cil.nxs")
    with h5py.File(path, "r+") as file:
        del file[CIL_DATA_PATH].attrs[name]
    assert_rejected_promptly(path, f"damaged.*{name}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("source/position", None),
        ("source/position", [0, 1]),
        ("detector/direction_x", "left"),
        ("rotation_axis/direction", [0, 0, 0]),
    ],
)
def test_invalid_cil_vector_is_named(scan_path, name, value):
    assert_rejected_promptly(write_cil(scan_path, compute_line_integrals(), ANGLES_IN_DEGREES, {name: value}), name)


@pytest.mark.parametrize(
    ("extra_arrays", "cause"),
    [({"geometry": "{"}, "JSON"), ({"geometry": "[1]"}, "JSON"), ({"weights": np.ones((9, 4, 48))}, "weights have")],
)
def test_invalid_npz_array_is_named(tmp_path, extra_arrays, cause):
    np.savez(tmp_path / "scan.npz", projections=compute_line_integrals(), **extra_arrays)
    assert_rejected_promptly(tmp_path / "scan.npz", cause)


@pytest.mark.parametrize(("parameters", "cause"), [(3, "not a struct"), ({"pixelSize": "small"}, "pixelSize")])
def test_invalid_heltomo_parameters_are_named(tmp_path, parameters, cause):
    scipy.io.savemat(
        tmp_path / "scan.mat", {"CtData": {"sinogram": compute_line_integrals()[:, 0], "parameters": parameters}}
    )
    assert_rejected_promptly(tmp_path / "scan.mat", cause)


@pytest.mark.parametrize("settings", ["{", "{}"])
def test_invalid_native_settings_are_rejected(tmp_path, settings):
    path = write_valid_file(tmp_path / "native.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["settings"] = settings
    assert_rejected_promptly(path, "damaged")


def test_corrupt_hdf5_heap_is_rejected(scan_path):
    scan_path.write_bytes(write_nxtomo(scan_path).read_bytes().replace(b"HEAP", b"XXXX"))
    assert_rejected_promptly(scan_path, "damaged")


def test_dangling_links_and_missing_virtual_sources_are_rejected(scan_path, tmp_path):
    assert_rejected_promptly(
        write_exchange(scan_path, data=h5py.ExternalLink("missing.h5", "x")), "dangling link to x in missing.h5"
    )
    assert_rejected_promptly(
        write_exchange(scan_path, data_white=h5py.SoftLink("/missing")), "dangling link to /missing"
    )
    layout = h5py.VirtualLayout((60, 4, 48), "u2")
    layout[:] = h5py.VirtualSource("part.h5", "data", (60, 4, 48))
    with h5py.File(write_exchange(scan_path, data=None), "r+") as file:
        file.create_virtual_dataset("exchange/data", layout)
    assert_rejected_promptly(scan_path, r"part\.h5, which is missing")
    write_hdf5(tmp_path / "part.h5", {"other": compute_counts()})
    assert_rejected_promptly(scan_path, r"part\.h5, which is missing")
    write_hdf5(tmp_path / "part.h5", {"data": compute_counts()})
    assert_scan_matches(dr.load_scan(scan_path))


def test_headers_with_oversized_shapes_are_rejected(scan_path, tmp_path):
    for chunks in None, (1, 64, 64):
        with h5py.File(write_exchange(scan_path, data=None), "r+") as file:
            file.create_dataset("exchange/data", (100_000, 4000, 4000), "u2", chunks=chunks)
        assert_rejected_promptly(scan_path, "claims a shape")
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**4,) * 3})
    assert_rejected_promptly(tmp_path / "a.npy", "damaged")
    tifffile.imwrite(tmp_path / "a.tif", compute_counts()[0], metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        tags = file.pages.first.tags
        byte_offsets = [tags[name].valueoffset for name in ("ImageWidth", "ImageLength", "RowsPerStrip")]
    with (tmp_path / "a.tif").open("r+b") as file:
        for byte_offset in byte_offsets:
            file.seek(byte_offset)
            file.write(struct.pack("<I", 10**6))
    assert_rejected_promptly(tmp_path / "a.tif", "claims")


def test_public_scan_with_dangling_link_is_rejected(public_data):
    assert_rejected_promptly(public_data / "nxtomo_24888_no_frames.nxs", "dangling link.*pco1-24888.hdf")
