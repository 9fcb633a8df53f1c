import numpy as np
import pytest

import dynrecon as dr
from tests.io.writers import write_exchange


def test_options_override_file_metadata(scan_path):
    write_exchange(scan_path)
    options = {"cell_size": 0.2, "source_origin": 50, "origin_detector": 25, "axis_column": 20.5, "length_unit": "mm"}
    scan = dr.load_scan(scan_path, angle_step=2, reverse=True, views_per_step=20, time_step=0.5, **options)
    assert scan.geometry == dr.ConeBeam((4, 48), 0.2, 50, 25, 3 * 0.2)
    np.testing.assert_allclose(scan.angles, -np.radians(np.arange(60) * 2))
    np.testing.assert_array_equal(scan.times, np.repeat([0, 0.5, 1], 20))
    assert dr.load_scan(scan_path, dr.ParallelBeam((4, 48), 3, 1)).geometry == dr.ParallelBeam((4, 48), 3, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"beam": "fan", "cell_size": 1}, "--source-origin.*--origin-detector"),
        ({"source_origin": 3, "origin_detector": 2}, "--cell-size"),
        ({"origin_detector": 2}, "--source-origin"),
        ({"cellsize": 1}, "Did you mean 'cell_size'"),
        ({"rows": "2:9"}, "there are 4"),
        ({"rows": "two"}, "start:stop"),
        ({"views": "::0"}, "start:stop"),
        ({"data_path": 5}, "--data-path.*must be a string"),
        ({"binning": 0}, "--binning"),
        ({"static": True, "time_step": 1}, "contradict"),
        ({"detector_offset": "left"}, "length or auto"),
        ({"angle_unit": "turns"}, "degrees or radians"),
        ({"flats": "missing.tif"}, "--flats"),
        ({"flats": np.ones((3, 5))}, r"shape \(3, 5\)"),
        ({"angles": np.arange(70) / 30}, "70 angles but 60 images"),
    ],
)
def test_error_names_missing_or_invalid_option(scan_path, options, cause):
    with pytest.raises(dr.InputError, match=cause):
        dr.load_scan(write_exchange(scan_path), **options)
