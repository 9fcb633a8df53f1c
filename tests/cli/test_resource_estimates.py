import numpy as np
import pytest

import dynrecon as dr
from dynrecon.cli import resource_estimates
from dynrecon.solvers.template.layout import make_layout
from dynrecon.solvers.template.level_plan import plan_levels
from dynrecon.solvers.template.slabs import estimate_level_bytes
from tests.helpers import VOLUME, make_drifting_disc, make_problem, run_reconstruction


@pytest.mark.parametrize("window", [None, 2, 30, 1000])
def test_output_estimate_matches_file_size_for_any_window(window, tmp_path, monkeypatch):
    monkeypatch.setattr(resource_estimates, "_SIDECAR_BYTES", 0)
    geometry = dr.FanBeam(32, 3.5 / 32, 3.0, 2.0)
    scan = dr.simulate(make_drifting_disc(), geometry, "golden", np.linspace(0, 1, 120), rays_per_cell=1)
    times = np.array([0.5])
    run_reconstruction(scan, dr.FBP(window)).save(tmp_path / "out.h5", times)
    actual = resource_estimates.estimate_output_bytes(scan, VOLUME, times, dr.FBP(window))
    hdf5_overhead_bytes = 25_000
    assert 0 < (tmp_path / "out.h5").stat().st_size - actual < hdf5_overhead_bytes


@pytest.mark.parametrize(("requested_count", "expected_count"), [("", 6), ("0", 6), ("2", 2), ("64", 6)])
def test_thread_count_respects_affinity_and_environment(monkeypatch, requested_count, expected_count):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr("os.process_cpu_count", lambda: 6)
    monkeypatch.setenv("OMP_NUM_THREADS", requested_count)
    assert resource_estimates.get_thread_count() == expected_count


@pytest.mark.parametrize("size", [64, 4096, 16384])
def test_default_estimates_match_template_layout(scan, size):
    volume = dr.Volume((size, size), 2 / size)
    layout = make_layout(plan_levels(make_problem(scan, volume, scan.projections, None))[-1], 1)
    level_bytes = estimate_level_bytes(layout, has_change=size**2 <= 2**23)
    assert level_bytes < resource_estimates.estimate_memory(scan, volume).template_bytes < 1.2 * level_bytes + 2**30
    actual = resource_estimates._estimate_model_bytes(scan, volume, None)
    assert actual == pytest.approx(4 * 4 * np.prod(layout.template_volume.shape), rel=0.01)
