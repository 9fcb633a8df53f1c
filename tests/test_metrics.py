"""PSNR, SSIM and the velocity error, against scikit-image and closed forms."""

import subprocess
import sys

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from dynrecon.metrics import compute_psnr, compute_ssim, compute_velocity_error


def create_image_pair(shape, peak):
    generator = np.random.default_rng(0)
    reference = generator.uniform(0, peak, shape)
    return 0.8 * reference + generator.normal(0, 0.2 * peak, shape), reference


@pytest.mark.parametrize("peak", [1e-4, 1.0, 300.0])
@pytest.mark.parametrize(("shape", "window_size"), [((32, 21), 7), ((7, 7), 7), ((9, 12, 10), 7), ((4, 16, 16), 3)])
def test_ssim_matches_scikit_image(shape, window_size, peak):
    image, reference = create_image_pair(shape, peak)
    expected = structural_similarity(image, reference, data_range=peak, win_size=window_size)
    assert compute_ssim(image, reference, peak, window_size) == pytest.approx(expected, rel=1e-12)


def test_psnr_matches_scikit_image():
    image, reference = create_image_pair((16, 16), peak=3.0)
    expected = peak_signal_noise_ratio(reference, image, data_range=3.0)
    assert compute_psnr(image, reference, 3.0) == pytest.approx(expected)


def test_equal_images_have_maximum_scores():
    _, reference = create_image_pair((16, 16), peak=1.0)
    assert compute_ssim(reference, reference, 1.0, 7) == pytest.approx(1)
    assert compute_psnr(reference, reference, 1.0) == np.inf


def test_velocity_error_measures_only_component_along_gradient():
    frames = np.broadcast_to(np.arange(8.0), (3, 8, 8))  # the gradient is along image axis 1
    true_velocity = np.ones((3, 2, 8, 8))
    velocity = true_velocity * np.reshape([5.0, 0.75], (2, 1, 1))
    assert compute_velocity_error(velocity, true_velocity, frames) == pytest.approx(0.25)
    assert compute_velocity_error(velocity, 0 * true_velocity, frames) is None


@pytest.mark.slow
def test_comparison_does_not_import_scikit_image():
    program = "import sys, dynrecon.comparison; assert 'skimage' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
