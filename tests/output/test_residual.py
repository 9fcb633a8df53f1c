import numpy as np

from dynrecon.output.residual import compute_residual_sinogram


def test_residual_equals_measured_minus_projected(result_2d, scan):
    measured, actual = compute_residual_sinogram(result_2d, scan)
    expected = scan.projections - result_2d.project(scan.angles, scan.times)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert actual.std() < 0.1 * measured.std()


def test_3d_residual_has_one_detector_row_per_view(result_3d, scan_3d):
    _, residual = compute_residual_sinogram(result_3d, scan_3d)
    assert residual.shape == (12, 16)
