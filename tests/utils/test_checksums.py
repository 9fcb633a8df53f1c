"""Altered bytes in a scan, a result or a checkpoint are found on reading."""

import h5py
import numpy as np
import pytest
from hypothesis import given, strategies

import dynrecon as dr
from dynrecon.utils import hdf_writer, storage
from tests.helpers import TIMES, run_reconstruction

METHOD = dr.FBP(window=20)


@pytest.fixture(scope="module")
def directory(scan, tmp_path_factory):
    directory = tmp_path_factory.mktemp("checksums")
    scan.save(directory / "scan")
    run_reconstruction(scan, METHOD, checkpoint=directory / "checkpoint").save(directory / "result", times=[0])
    return directory


def read_contents(kind, path, scan):
    if kind == "scan":
        loaded_scan = dr.load_scan(path)
        return loaded_scan.projections[:], loaded_scan.angles, loaded_scan.times, loaded_scan.geometry.to_dict()
    result = dr.load_result(path) if kind == "result" else run_reconstruction(scan, METHOD, checkpoint=path)
    return result.image(TIMES[::13]), result.times, result.history["step"], result.noise


@pytest.mark.parametrize(
    ("kind", "block_size"), [("scan", 1), ("scan", 512), ("result", 1), ("result", 512), ("checkpoint", 512)]
)
def test_altered_bytes_raise_input_error_or_have_no_effect(scan, directory, tmp_path, kind, block_size):
    contents = (directory / kind).read_bytes()
    path = tmp_path / "file.h5"
    path.write_bytes(contents)
    expected = read_contents(kind, path, scan)
    error_count = 0
    for offset in np.random.default_rng(0).integers(len(contents) - block_size, size=12):
        block = bytes([contents[offset] ^ 1]) if block_size == 1 else bytes(block_size)
        path.write_bytes(contents[:offset] + block + contents[offset + block_size :])
        try:
            actual = read_contents(kind, path, scan)
        except dr.InputError:
            error_count += 1
        else:
            np.testing.assert_equal(actual, expected)
    assert error_count > 0


def test_chunk_of_zeros_fails_in_any_reader(tmp_path):
    path = tmp_path / "file.h5"
    storage.write_file(path, "scan", {}, {"values": np.ones(100)})
    with h5py.File(path) as file:
        chunk = file["values"].id.get_chunk_info(0)
    with path.open("rb+") as stream:
        stream.seek(chunk.byte_offset)
        stream.write(bytes(chunk.size))
    with h5py.File(path) as file, pytest.raises(OSError, match="filter"):
        file["values"][()]


def test_result_is_read_without_unprotected_string_heap(scan, directory, tmp_path):
    contents = (directory / "result").read_bytes()
    path = tmp_path / "file.h5"
    path.write_bytes(contents.replace(b"GCOL", bytes(4)))
    np.testing.assert_equal(read_contents("result", path, scan), read_contents("result", directory / "result", scan))


def test_deleted_optional_dataset_is_named(scan, tmp_path):
    path = tmp_path / "scan.h5"
    dr.Scan(scan.projections, scan.angles, scan.times, scan.geometry, np.ones((40, 32))).save(path)
    with h5py.File(path, "r+") as file:
        del file["weights"]
    with pytest.raises(dr.InputError, match="'weights' is missing"):
        dr.load_scan(path)


@given(strategies.lists(strategies.integers(1, 5000), min_size=1, max_size=5), strategies.integers(1, 1 << 16))
def test_chunk_shape_respects_limit_and_shape(shape, max_value_count):
    chunk_shape = np.array(hdf_writer._get_chunk_shape(shape, max_value_count))
    assert 1 <= chunk_shape.prod() <= max_value_count
    assert (chunk_shape <= shape).all()
