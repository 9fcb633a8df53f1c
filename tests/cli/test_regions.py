import numpy as np
import pytest

import dynrecon as dr
from dynrecon.cli import resource_estimates
from dynrecon.cli.option_parsing import resolve_volume
from dynrecon.utils.lazy_array import LazyArray

DEFAULT_VOLUME = dr.Volume((20, 100, 100), 0.5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((32, None, "1,-2.5, 3", None), dr.Volume((20, 32, 32), 0.5, (1, -2.5, 3))),
        ((None, 0.25, "1,2,3,", "4,5,6"), dr.Volume((4, 5, 6), 0.25, (1, 2, 3))),
        ((None, None, None, "4,5,6"), dr.Volume((4, 5, 6), 0.5)),
    ],
)
def test_region_options_select_volume(options, expected):
    assert resolve_volume(DEFAULT_VOLUME, *options) == expected


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ((8, None, "1,2", None), "--centre is 3 comma-separated numbers"),
        ((8, None, "1;2;3", None), "--centre is 3 comma-separated numbers"),
        ((None, None, "1,2,3", None), "either --size or --shape"),
        ((None, None, None, "4,0,6"), "--shape must be at least 1"),
    ],
)
def test_invalid_region_options_are_rejected(options, expected_message):
    with pytest.raises(dr.InputError, match=expected_message):
        resolve_volume(DEFAULT_VOLUME, *options)


def test_estimates_follow_the_region_and_not_the_scan():
    def estimate_needs(size):
        views = LazyArray((64, size, size), np.dtype("f4"), lambda indices: np.zeros((len(indices), size, size), "f4"))
        geometry = dr.VectorBeam(
            (size, size), 1.0, dr.ParallelBeam((1, 1)).get_view_vectors(np.arange(64) * 0.1).to_poses(), True
        )
        scan = dr.Scan(views, geometry.angles, np.arange(64), geometry, line_integrals=True)
        region = dr.Volume((128,) * 3, 1.0, (20, -100, 50))
        seconds = resource_estimates.estimate_template_seconds(scan, region, 1)
        return seconds, *resource_estimates.estimate_memory(scan, region)

    np.testing.assert_allclose(estimate_needs(2048), estimate_needs(512), rtol=0.1)


def test_region_from_config_is_reconstructed_and_recorded(run_command, tmp_path, scan):
    (tmp_path / "run.toml").write_text('method = "fbp"\ncentre = [-0.25, 0.3]\nshape = [6, 8]\n', "utf-8")
    assert run_command("reconstruct scan.h5 --config run.toml -o first.h5 -q --no-report") == 0
    assert run_command("export first.h5 -o recorded.toml") == 0
    assert run_command("reconstruct --config recorded.toml -o second.h5 -q") == 0
    expected = dr.Volume((6, 8), scan.geometry.default_volume().pixel_size, (-0.25, 0.3))
    assert dr.load_result("second.h5").volume == expected
