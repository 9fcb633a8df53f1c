"""The neural methods minimise users' terms and data terms, and start from an earlier result."""

import copy

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.problem.preparation import prepare_problem
from dynrecon.utils.distributed import Ranks
from tests.helpers import VOLUME, compute_disc_psnr, run_reconstruction

METHODS = {
    "field": dr.NeuralField(steps=60),
    "autograd": dr.NeuralField(steps=60, derivatives="autograd", width=16, depth=2),
    "transport": dr.Transport(steps=40),
}


@pytest.mark.parametrize("method_name", METHODS)
def test_user_term_sets_velocity(scan, method_name):
    term = dr.Term("drift", 10, lambda u, v: v.value - torch.tensor([0.2, -0.1]), norm="l2")
    result = run_reconstruction(scan, METHODS[method_name], objective=dr.Objective(terms=[term]))
    mean_velocity = result.model.velocity(VOLUME.resampled(4).scale_lengths(0.5), 0.5).mean((1, 2))
    np.testing.assert_allclose(mean_velocity, [0.2, -0.1], atol=0.03)


def test_user_term_without_collocation_points_is_refused(scan):
    objective = dr.Objective(terms=[dr.Term("divergence", 1e-3, lambda u, v: v.divergence)])
    with pytest.raises(dr.InputError, match="sampling_rate is 0, so the term 'divergence'"):
        run_reconstruction(scan, dr.NeuralField(steps=2, sampling_rate=0), objective=objective)


@pytest.mark.parametrize("method", [dr.NeuralField(steps=2), dr.Transport(steps=2), dr.Auto()])
def test_extra_terms_false_leaves_published_weights(scan, method):
    result = run_reconstruction(scan, method, objective=dr.Objective(extra_terms=False), effort=0.001)
    assert result.objective.get_term_weights().keys() == {"tv_image", "tv_velocity", "flow"}


@pytest.mark.slow
@pytest.mark.parametrize("method", [dr.NeuralField(steps=10), dr.Transport(steps=10)])
def test_warm_start_from_other_resolution_keeps_accuracy(scan, method):
    initial = run_reconstruction(scan, dr.Grid(), volume=VOLUME.resampled(24), effort=0.2)
    warm_psnr = compute_disc_psnr(run_reconstruction(scan, method, initial=initial))
    assert warm_psnr > compute_disc_psnr(run_reconstruction(scan, method)) + 5


@pytest.mark.slow
def test_huber_beats_least_squares_with_outliers(scan):
    projections = np.array(scan.projections)
    projections[np.random.default_rng(0).random(projections.shape) < 0.02] = 5
    corrupted_scan = copy.replace(scan, projections=projections)
    method = dr.NeuralField(steps=120)
    result = run_reconstruction(corrupted_scan, method, objective=dr.Objective(data=dr.Huber(0.05)))
    assert compute_disc_psnr(result) > compute_disc_psnr(run_reconstruction(corrupted_scan, method)) + 5


def test_ranks_use_smallest_ray_count(scan, monkeypatch):
    problem, *_ = prepare_problem(scan, VOLUME, torch.device("cpu"), Ranks())
    monkeypatch.setattr(Ranks, "all_gather", lambda self, value: [value, 20 if isinstance(value, int) else value])
    assert dr.NeuralField(steps=2).create_field_solver(problem).batch_sampler.ray_count == 20
