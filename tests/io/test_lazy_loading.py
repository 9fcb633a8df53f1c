import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr
from dynrecon.io import corrections, stack
from dynrecon.utils import lazy_array, storage
from tests.io.writers import (
    ANGLES_IN_DEGREES,
    compute_counts,
    compute_line_integrals,
    create_flats_and_darks,
    write_exchange,
)


@pytest.fixture(scope="module")
def lazy_and_eager_scans(tmp_path_factory):
    frames = compute_counts()
    frames[7, 1, 20] = 0
    scan_path = write_exchange(tmp_path_factory.mktemp("lazy") / "scan.h5", data=frames)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corrections, "_MAX_IN_MEMORY_VALUE_COUNT", 100)
        lazy_scan = dr.load_scan(scan_path, rings=1)
    return lazy_scan, dr.load_scan(scan_path, rings=1)


@given(st.one_of(st.slices(60), st.integers(-60, 59), st.lists(st.integers(0, 59), min_size=1)), st.slices(4))
def test_lazy_scan_slices_like_eager_scan(lazy_and_eager_scans, views, rows):
    lazy_scan, eager_scan = lazy_and_eager_scans
    assert not isinstance(lazy_scan.projections, np.ndarray)
    np.testing.assert_array_equal(lazy_scan.projections[views, rows], eager_scan.projections[views, rows])
    np.testing.assert_array_equal(lazy_scan.weights[views], eager_scan.weights[views])


@pytest.mark.slow
def test_peak_memory_of_lazy_scan_does_not_grow_with_view_count(scan_path, monkeypatch):
    size_limit_names = {
        corrections: "_MAX_IN_MEMORY_VALUE_COUNT",
        stack: "READ_CHUNK_SIZE",
        lazy_array: "READ_CHUNK_SIZE",
        storage: "_READ_CHUNK_SIZE",
    }
    for module, name in size_limit_names.items():
        monkeypatch.setattr(module, name, 1 << 16)
    flats, darks = (np.tile(frames, (1, 128, 1)) for frames in create_flats_and_darks())
    peak_bytes = []
    for repeat_count in 1, 3:  # the calibration's samples take the same memory at any size
        frames = np.tile(compute_counts(), (repeat_count, 128, 1))
        angles = np.tile(ANGLES_IN_DEGREES, repeat_count)
        write_exchange(scan_path, data=frames, data_white=flats, data_dark=darks, theta=angles)
        tracemalloc.start()
        scan = dr.load_scan(scan_path)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    added_projection_bytes = 4 * scan.projections.size * 2 / 3
    assert peak_bytes[1] - peak_bytes[0] < 0.2 * added_projection_bytes
    np.testing.assert_allclose(scan.projections[70, :4], compute_line_integrals()[10], atol=2e-4)


def test_lazy_scan_reports_changed_or_removed_file(scan_path, monkeypatch):
    monkeypatch.setattr(corrections, "_MAX_IN_MEMORY_VALUE_COUNT", 100)
    scan = dr.load_scan(write_exchange(scan_path))
    write_exchange(scan_path, data=compute_counts()[:10])
    with pytest.raises(dr.InputError, match="changed after loading"):
        scan.projections[30]
    scan_path.unlink()
    with pytest.raises(dr.InputError, match="no such file"):
        scan.projections[31]
