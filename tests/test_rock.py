import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

import dynrecon as dr
from benchmarks.rock import build_geometry
from phantoms import rock as rock_module
from phantoms import rock_numba
from phantoms.rock import PHOTON_COUNT, Rock
from phantoms.rock_deformation import Deformation, map_to_reference
from tests.helpers import compute_relative_error

SIZES = [(64, 2), (31, 3)]  # pixel_count and ndim

INTERPRETER_SCRIPT = """
import numpy as np
from phantoms import rock_numba, rock_triton
from phantoms.rock import _BOUNDARIES, Rock

for scene, ndim in ("squeeze", 2), ("squeeze", 3), ("breathe", 3):
    rock = Rock(scene, 9, ndim)
    views = slice(20, None, 15)
    rays = rock._build_rays(rock.angles[views], rock.times[views], is_divergent=True)
    arguments = rock.texture, _BOUNDARIES[ndim], [rock._get_deformation(time) for time in rock.times[views]], rays
    np.testing.assert_allclose(rock_triton.march_rays(*arguments), rock_numba.march_rays(*arguments), atol=1e-4)
"""


@pytest.mark.parametrize("is_divergent", [False, True])
@pytest.mark.parametrize(("pixel_count", "ndim"), SIZES)
def test_line_integrals_match_projector_applied_to_frames(pixel_count, ndim, is_divergent):
    rock = Rock("squeeze", pixel_count, ndim)
    geometry = build_geometry(rock, is_divergent)
    volume = dr.Volume(rock.shape, rock.pixel_size)
    projections = rock.compute_line_integrals(is_divergent)
    assert projections.shape == (4 * pixel_count, *geometry.detector_shape)
    for view in 0, pixel_count, 3 * pixel_count, -1:
        projector = dr.Projector(geometry, rock.angles[[view]], volume)
        expected = projector(rock.render_image(rock.times[view]))[0]
        error = compute_relative_error(projections[view], expected)
        # The projector interpolates pixels, which blurs the edges.
        assert error < (0.02 if ndim == 2 else 0.06)
        assert compute_relative_error(projections[view, ..., ::-1], expected) > 2 * error


def test_first_parallel_view_equals_column_sums():
    rock = Rock("squeeze", 32)
    expected = rock.render_image(0).sum(0) * rock.pixel_size
    np.testing.assert_allclose(rock.compute_line_integrals()[0], expected, atol=1e-5)


@pytest.mark.parametrize("scene", ["squeeze", "creep", "breathe"])
@pytest.mark.parametrize(("pixel_count", "ndim"), SIZES)
def test_bounding_box_skips_no_material(scene, pixel_count, ndim, monkeypatch):
    rock = Rock(scene, pixel_count, ndim)
    actual = rock.compute_line_integrals(is_divergent=True)
    monkeypatch.setattr(Rock, "_get_bounding_box", lambda self, time: [(-2.0, 2.0)] * 3)
    # Rounding may move isolated samples across the boundary.
    assert np.mean(np.abs(actual - rock.compute_line_integrals(is_divergent=True)) > 1e-4) < 1e-3


@pytest.mark.parametrize("scene", ["squeeze", "breathe"])
@pytest.mark.parametrize(("pixel_count", "ndim"), SIZES)
def test_displacement_maps_one_frame_to_another(scene, pixel_count, ndim):
    rock = Rock(scene, pixel_count, ndim)
    mask = rock.compute_interior_mask(0.9)
    end_indices = np.indices(rock.shape) + rock.compute_displacement(0.9, 0.1) / rock.pixel_size
    expected = rock.render_image(0.9)[mask]
    end_frame = rock.render_image(0.1)
    error = compute_relative_error(ndimage.map_coordinates(end_frame, end_indices)[mask], expected)
    assert error < 0.4 * compute_relative_error(end_frame[mask], expected)


def test_creep_displacement_matches_closed_form():
    rock = Rock("creep", 16, 3)
    axial, middle, lateral = np.meshgrid(*dr.Volume(rock.shape, rock.pixel_size).centres(), indexing="ij")
    expected = [-0.013 * (axial - 0.6), 0.004 * middle, 0.004 * lateral]
    np.testing.assert_allclose(rock.compute_displacement(0, 1), expected, atol=1e-8)


def test_still_scene_is_static():
    rock = Rock("still", 16)
    np.testing.assert_array_equal(rock.render_image(0), rock.render_image(1))
    assert not rock.compute_displacement(0.9, 0.1).any()


def test_breathe_has_14_cycles_in_one_turn_and_is_undeformed_at_phase_zero():
    rock = Rock("breathe", 32)
    times = np.linspace(0, 1, 4001)
    cycle_start_times = times[1:][np.diff(rock.compute_phase(times)) < 0]
    assert len(cycle_start_times) == 13
    assert np.ptp(np.diff(cycle_start_times)) > 0.01
    assert rock.angles[-1] == pytest.approx(2 * np.pi, rel=0.04)
    assert np.abs(rock.compute_displacement(0, cycle_start_times[5])).max() < 1e-6
    assert 0.07 < rock.compute_displacement(0, cycle_start_times[5:7].mean())[0].max() < 0.11


def test_crack_opens_seven_voids_without_motion():
    rock = Rock("crack", 64)
    changes = np.diff([rock.render_image(time) for time in np.linspace(0.05, 0.95, 10)], axis=0)
    assert changes.max() < 1e-6
    assert [change.min() < -0.4 for change in changes] == [False] + 7 * [True] + [False]
    assert np.count_nonzero(changes < -0.2, axis=(1, 2)).max() < 1.3 * np.pi * 5 * 2  # an ellipse of 10 by 4 pixels
    assert not rock.compute_displacement(0.9, 0.1).any()


def test_drain_fills_pores_in_jumps_from_last_row_to_first():
    rock = Rock("drain", 64)
    frames = np.array([rock.render_image(time) for time in rock.times[::4]])
    changes = np.diff(frames, axis=0)
    is_filled = frames[-1] - frames[0] > 0.35
    assert changes.min() > -1e-6
    assert frames[0][is_filled].max() < 0.1
    assert np.median(changes.max(0)[is_filled]) == pytest.approx(0.4, abs=0.01)
    assert np.corrcoef(np.nonzero(is_filled)[0], changes.argmax(0)[is_filled])[0, 1] < -0.5


@pytest.mark.parametrize("scene", ["breathe", "crack", "drain"])
@pytest.mark.parametrize(("pixel_count", "ndim"), [(48, 2), (20, 3)])
def test_each_view_has_total_attenuation_of_frame_at_its_time(scene, pixel_count, ndim):
    rock = Rock(scene, pixel_count, ndim)
    expected = np.array([rock.render_image(time).mean() for time in rock.times])
    actual = rock.compute_line_integrals().reshape(len(expected), -1).mean(1) / 2
    assert np.corrcoef(actual, expected)[0, 1] > 0.8
    np.testing.assert_allclose(actual, expected, rtol=0.03)


@pytest.mark.parametrize("scene", ["crack", "drain"])
def test_events_take_effect_in_same_view_as_with_one_view_per_chunk(scene, monkeypatch):
    actual = Rock(scene, 24).compute_line_integrals()
    monkeypatch.setattr(rock_module, "_RAY_CHUNK_SIZE", 1)
    np.testing.assert_array_equal(actual, Rock(scene, 24).compute_line_integrals())


def test_shear_band_profile_is_tanh():
    distances = np.linspace(-30, 30, 6001)
    _, _, slip = map_to_reference(distances, 0.0, 0.0, Deformation(1, 0, 0, 0, 1, 0, 0, 1))
    np.testing.assert_allclose(slip, np.tanh(distances), atol=1e-6)


def test_texture_has_expected_phase_fractions():
    textures = torch.stack([Rock("still", 64, seed=seed).texture[16:-16, 16:-16] for seed in range(30)]).numpy()
    assert np.mean(textures < 0.3) == pytest.approx(0.28, abs=0.03)
    assert np.mean(textures > 0.8) == pytest.approx(0.04, abs=0.015)
    assert 0 <= textures.min() < textures.max() < 1.2


def test_noise_has_poisson_variance():
    rock = Rock("creep", 64)
    integrals = rock.compute_line_integrals()
    standardised_noise = (rock.simulate_projections() - integrals) * np.sqrt(PHOTON_COUNT * np.exp(-integrals))
    assert standardised_noise.std() == pytest.approx(1, abs=0.03)
    assert abs(np.mean(standardised_noise[1:] * standardised_noise[:-1])) < 0.03


def test_results_depend_on_seed_and_not_on_chunk_sizes_or_thread_count(monkeypatch):
    def compute_outputs(seed):
        rock = Rock("squeeze", 9, 3, seed)
        return rock.simulate_projections(True), rock.render_image(0.7), rock.compute_displacement(0.9, 0.1)

    expected_outputs = compute_outputs(seed=1)
    monkeypatch.setattr(rock_module, "_POINT_CHUNK_SIZE", 200)
    monkeypatch.setattr(rock_module, "_RAY_CHUNK_SIZE", 1000)
    monkeypatch.setattr(rock_numba, "_RAY_CHUNK_SIZE", 50)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for actual, other_seed, expected in zip(compute_outputs(1), compute_outputs(2), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        assert compute_relative_error(other_seed, expected) > 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("melt", 8), "scene must be"),
        (("still", 0), "pixel_count must be"),
        (("still", 8.5), "pixel_count must be"),
        (("still", 8, 4), "ndim must be"),
        (("still", 8, 2, -1), "seed must be"),
        (("still", 8, 2, 0, "meta"), "device must be"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        Rock(*arguments)


def test_time_outside_scan_is_rejected():
    with pytest.raises(ValueError, match="time must be between 0 and 1"):
        Rock("squeeze", 8).render_image(1.5)


@pytest.mark.slow
def test_triton_kernel_matches_numba_kernel_in_interpreter():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(
        [sys.executable, "-c", INTERPRETER_SCRIPT], check=True, env=environment, cwd=Path(__file__).parents[1]
    )


@pytest.mark.cuda
@pytest.mark.parametrize("scene", ["squeeze", "breathe", "drain"])
@pytest.mark.parametrize(("pixel_count", "ndim"), SIZES)
def test_cuda_matches_cpu(scene, pixel_count, ndim):
    cpu_rock = Rock(scene, pixel_count, ndim)
    cuda_rock = Rock(scene, pixel_count, ndim, device="cuda")
    assert compute_relative_error(cuda_rock.compute_line_integrals(True), cpu_rock.compute_line_integrals(True)) < 1e-3
    assert compute_relative_error(cuda_rock.render_image(0.7), cpu_rock.render_image(0.7)) < 5e-3
    np.testing.assert_allclose(
        cuda_rock.compute_displacement(0.9, 0.1), cpu_rock.compute_displacement(0.9, 0.1), atol=1e-6
    )
