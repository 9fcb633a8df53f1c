"""The behaviour of `reconstruct` that is common to all methods."""

import copy
import io
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import dynrecon as dr
from phantoms import ellipse
from tests.helpers import (
    TIMES,
    VOLUME,
    compute_disc_psnr,
    compute_psnr,
    compute_relative_error,
    make_drifting_disc,
    run_reconstruction,
)

ACCURATE_METHODS = {"field": dr.NeuralField(steps=400), "grid": dr.Grid(alternations=6)}
FAST_METHODS = {
    "field": dr.NeuralField(steps=20),
    "grid": dr.Grid(alternations=3, iterations=10, batches=2),
    "transport": dr.Transport(steps=16),
}
for_each_fast_method = pytest.mark.parametrize("method_name", FAST_METHODS)
for_each_accurate_method = pytest.mark.parametrize(
    "method_name", [pytest.param("field", marks=pytest.mark.slow), "grid"]
)


@contextmanager
def set_default_dtype(dtype):
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


@for_each_fast_method
def test_seed_determines_result(scan, method_name):
    first, repeated, reseeded = (
        run_reconstruction(scan, FAST_METHODS[method_name], seed=seed).image(TIMES) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, reseeded)


@pytest.mark.slow
@for_each_accurate_method
def test_result_is_invariant_to_units(scan, method_name):
    method = ACCURATE_METHODS[method_name]
    expected_psnr = compute_disc_psnr(run_reconstruction(scan, method))
    disc_mask = make_drifting_disc().image([0.5], VOLUME)[0] > 0.9
    for length_scale, time_scale, attenuation_scale in (1000, 1000, 1), (1e-3, 1e-3, 1000):
        times = TIMES * time_scale + (1.8e9 if time_scale > 1 else 0)
        projections = scan.projections * length_scale * attenuation_scale
        rescaled_scan = dr.Scan(projections, scan.angles, times, scan.geometry.scale_lengths(length_scale))
        result = run_reconstruction(rescaled_scan, method, volume=VOLUME.scale_lengths(length_scale))
        frames = result.image(times) / attenuation_scale
        assert compute_psnr(frames, make_drifting_disc().image(TIMES, VOLUME)) == pytest.approx(expected_psnr, abs=0.7)
        velocity = result.velocity([times.mean()])[0][:, disc_mask].mean(1) * time_scale / length_scale
        assert compute_relative_error(velocity, [-0.3, 0.5]) < 0.3
        assert compute_relative_error(result.project(scan.angles, times), rescaled_scan.projections) < 0.05


@for_each_accurate_method
def test_times_may_be_nonuniform_unsorted_and_repeated(scan, method_name):
    times = np.random.default_rng(0).permutation(np.repeat(np.linspace(0, 1, 20) ** 1.5, 3))
    irregular_scan = dr.simulate(make_drifting_disc(), scan.geometry, "golden", times)
    assert compute_disc_psnr(run_reconstruction(irregular_scan, ACCURATE_METHODS[method_name])) > 29


@for_each_accurate_method
def test_static_scan_gives_zero_velocity(scan, method_name):
    static_scan = dr.simulate(make_drifting_disc(), scan.geometry, "golden", np.zeros(40))
    result = run_reconstruction(static_scan, ACCURATE_METHODS[method_name])
    assert compute_psnr(result.image([0]), make_drifting_disc().image([0], VOLUME)) > 32
    assert not result.velocity([0]).any()
    assert "flow" not in result.history
    assert result.plot().axes


@for_each_accurate_method
def test_rays_of_weight_zero_are_ignored(scan, method_name):
    weights = np.ones(scan.projections.shape, bool)
    weights[:, 11] = False
    weights[5] = False

    def reconstruct_masked(fill_value):
        projections = np.where(weights, scan.projections, fill_value)
        return run_reconstruction(
            copy.replace(scan, projections=projections, weights=weights), ACCURATE_METHODS[method_name]
        )

    result = reconstruct_masked(0.0)
    np.testing.assert_array_equal(reconstruct_masked(1e4).image(TIMES), result.image(TIMES))
    assert compute_disc_psnr(result) > 28


@for_each_accurate_method
@pytest.mark.parametrize(("cell_count", "pixel_count"), [(40, 16), (24, 24)])
def test_truncated_sample_has_no_boundary_artefact(method_name, cell_count, pixel_count):
    phantom = ellipse((0, 0), 0.9, 0.5) + ellipse((0.1, 0.1), 0.2, 0.5)
    volume = dr.Volume((pixel_count, pixel_count), 1 / 16)
    scan = dr.simulate(phantom, dr.ParallelBeam(cell_count, 1 / 16), "golden", np.zeros(60))
    result = run_reconstruction(scan, ACCURATE_METHODS[method_name], volume=volume)
    field_of_view = np.hypot(*np.meshgrid(*volume.centres())) < pixel_count / 32
    actual = result.image([0])[0][field_of_view]
    expected = phantom.image([0], volume)[0][field_of_view]
    assert actual[expected == 0.5].max() < 0.6
    assert (
        compute_relative_error(actual, expected) < 0.15
    )  # truncated views leave an offset undetermined, mainly at the edge


@for_each_fast_method
def test_zero_projections_give_zero_image(scan, method_name):
    zero_scan = copy.replace(scan, projections=np.zeros_like(scan.projections))
    assert run_reconstruction(zero_scan, FAST_METHODS[method_name]).image([0.5]).max() < 1e-20


@for_each_fast_method
@pytest.mark.parametrize("geometry", [dr.ParallelBeam(1), dr.ParallelBeam((1, 6)), dr.FanBeam(3, 1, 9, 0)])
def test_minimal_scan_is_reconstructed(method_name, geometry):
    scan = dr.Scan(np.ones((2, *geometry.detector_shape)), [0, 1], [0, 1], geometry)
    assert run_reconstruction(scan, FAST_METHODS[method_name], volume=None).image([0.5]).mean() > 0.01


@pytest.mark.parametrize("geometry", [dr.ParallelBeam(1), dr.ParallelBeam((1, 6)), dr.FanBeam(3, 1, 9, 0)])
def test_minimal_scan_is_reconstructed_by_default_method(geometry):
    scan = dr.Scan(np.ones((2, *geometry.detector_shape)), [0, 1], [0, 1], geometry)
    assert run_reconstruction(scan, None, volume=None, effort=0.005).image([0.5]).mean() > 0.01


def test_untimed_single_rotation_keeps_its_times(tmp_path):
    angles = np.arange(60) * np.pi / 30
    simulated_scan = dr.simulate(ellipse((0.2, 0.1), 0.5, 0.5), dr.ParallelBeam(32, 2 / 32), angles, np.zeros(60))
    np.save(tmp_path / "projections.npy", simulated_scan.projections)
    scan = dr.load_scan(tmp_path / "projections.npy", angle_step=6, line_integrals=True)
    result = dr.reconstruct(scan, effort=0.01, progress=False, callbacks=[lambda _: True])
    np.testing.assert_array_equal(result.times, np.arange(60))


def test_unstorable_metadata_is_rejected_before_run(scan):
    modified_scan = copy.replace(scan, about={})
    modified_scan.about["operator"] = object()
    with pytest.raises(dr.InputError, match="operator"):
        run_reconstruction(modified_scan, dr.FBP())


@for_each_accurate_method
def test_callbacks_receive_snapshots_and_can_stop_run(scan, method_name):
    results = []
    images = []

    def record_result(result):
        results.append(result)
        images.append(result.image([0.5]))
        return len(results) == 3

    objective = dr.Objective(alpha=3e-4)
    result = run_reconstruction(scan, ACCURATE_METHODS[method_name], callbacks=[record_result], objective=objective)
    assert result.stop_reason == "callback"
    assert results[0].stop_reason == "running"
    assert len(result.history["step"]) == 3
    assert {"seconds", "data", "tv_image", "tv_velocity", "flow"} <= set(result.history)
    np.testing.assert_array_equal(results[0].image([0.5]), images[0])
    assert result.objective.alpha == 3e-4
    assert result.objective.gamma > 0


@pytest.mark.parametrize("value", [True, np.True_, np.array(True), torch.tensor(True), torch.tensor([True])], ids=repr)
def test_callback_returning_boolean_true_stops_run(scan, value):
    results = []
    result = run_reconstruction(scan, dr.FBP(window=30), callbacks=[lambda _: value, results.append])
    assert result.stop_reason == "callback"
    assert len(results) == 1


@pytest.mark.parametrize(
    "value",
    [None, False, np.False_, torch.tensor(False), 1, "stop", [True], np.int64(1), torch.tensor(1.0), np.ones(3, bool)],
    ids=repr,
)
def test_callback_returning_other_value_does_not_stop_run(scan, value):
    assert run_reconstruction(scan, dr.FBP(window=30), callbacks=[lambda _: value]).stop_reason == "completed"


def test_callback_that_writes_to_log_does_not_stop_run(scan):
    log = io.StringIO()
    result = run_reconstruction(scan, dr.FBP(window=30), callbacks=[lambda result: log.write(f"{result.residual}\n")])
    assert result.stop_reason == "completed"
    assert len(log.getvalue().splitlines()) == len(result.history["step"]) > 1


@pytest.mark.parametrize(
    ("method", "options"),
    [
        pytest.param(dr.FBP(window=20), {}, id="fbp"),
        pytest.param(dr.SIRT(window=20, iterations=2), {}, id="sirt"),
        pytest.param(dr.Grid(motion=False, iterations=5), {}, id="tv"),
        pytest.param(FAST_METHODS["grid"], {}, id="grid"),
        pytest.param(FAST_METHODS["grid"], {"objective": dr.Objective(motion="mass")}, id="grid-mass"),
        pytest.param(dr.Grid.published(alternations=2, iterations=3), {}, id="grid-published"),
        pytest.param(dr.NeuralField(steps=4), {}, id="field"),
        pytest.param(dr.NeuralField(steps=4, tuned=False), {}, id="field-reference"),
        pytest.param(dr.NeuralField(steps=4, layer="siren"), {}, id="field-siren"),
        pytest.param(dr.NeuralField(steps=4, layer="wire"), {}, id="field-wire"),
        pytest.param(dr.NeuralField(steps=4, layer="mfn"), {}, id="field-mfn"),
        pytest.param(dr.NeuralField(steps=4, layer="relu"), {}, id="field-relu"),
        pytest.param(dr.NeuralField.published(steps=3, width=16), {}, id="field-published"),
        pytest.param(dr.Transport(steps=4), {}, id="transport"),
        pytest.param(dr.Transport(steps=4, motion=False), {}, id="transport-without-motion"),
        pytest.param(dr.Transport(steps=4, tuned=False), {}, id="transport-reference"),
        pytest.param(
            dr.Transport(steps=4, keys=2, tuned=False),
            {"objective": dr.Objective(motion="mass"), "support": np.ones(VOLUME.shape)},
            id="transport-reference-mass",
        ),
        pytest.param(dr.Auto(), {"effort": 0.001}, id="default"),
        pytest.param(dr.Auto(), {"effort": 0.15}, id="default-with-selection", marks=pytest.mark.slow),
    ],
)
def test_result_is_independent_of_global_state_and_preserves_it(scan, method, options):
    def compute_outputs():
        result = run_reconstruction(scan, method, **options)
        return result.image([0.5]), result.velocity([0.5]), result.displacement(0, 0.1)

    rng_state = torch.get_rng_state()
    expected_outputs = compute_outputs()
    with set_default_dtype(torch.float64), torch.inference_mode():
        actual_outputs = compute_outputs()
        assert torch.get_default_dtype() == torch.float64
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.slow
def test_run_needs_no_compiler_and_preserves_thread_count(scan, tmp_path):
    scan.save(tmp_path / "scan.h5")
    program = (
        "import sys, torch, dynrecon as dr; torch.set_num_threads(1);"
        "dr.reconstruct(dr.load_scan('scan.h5'), effort=0.002, progress=False).plot();"
        "assert torch.get_num_threads() == 1 and 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env={"PATH": "", "HOME": str(tmp_path)}, check=True)


def test_result_renders_at_other_volumes_and_times(result):
    assert result.stop_reason == "completed"
    for volume in dr.Volume((64, 48), 1 / 32), dr.Volume((12, 12), 0.25):
        assert compute_psnr(result.image([0.37], volume), make_drifting_disc().image([0.37], volume)) > 27
    np.testing.assert_array_equal(result.image([-1e-9, 1 + 1e-9]), result.image([0, 1]))
    with pytest.raises(dr.InputError, match="NaN"):
        result.image([np.nan])


IMAGE_HASH_PROGRAM = """
import hashlib, sys, dynrecon as dr
scan = dr.load_scan(sys.argv[1])
for method in dr.FBP(), dr.Grid(alternations=2, iterations=5), dr.Transport(steps=800), None:
    result = dr.reconstruct(scan, method, effort=1 if isinstance(method, dr.Grid) else 0.01, progress=False)
    print(list(result.choices), hashlib.sha256(result.image([0.3])).hexdigest())
"""


@pytest.mark.slow
def test_cold_and_warm_kernel_caches_give_equal_results(scan, tmp_path):
    scan.save(tmp_path / "scan.h5")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    command = [sys.executable, "-c", IMAGE_HASH_PROGRAM, tmp_path / "scan.h5"]
    cold_output = subprocess.check_output(command, env=environment, text=True)
    warm_output = subprocess.check_output(command, env=environment, text=True)
    assert len(cold_output.splitlines()) == 4
    assert list((tmp_path / "kernels").rglob("*.nbc"))
    assert cold_output == warm_output
