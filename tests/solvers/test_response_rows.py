"""Single rays with a detector response equal the response applied to exact whole views."""

import math

import numpy as np
import pytest
import torch

import dynrecon as dr
import phantoms
from dynrecon.solvers.residual_evaluation import ResidualEvaluator
from dynrecon.solvers.stochastic import response_rows
from dynrecon.solvers.template.holdout_evaluator import compute_rms
from tests.helpers import make_problem


def apply_skewed_sharpening(views):
    padded = torch.nn.functional.pad(views, (3, 0))
    return 1.3 * views - 0.4 * padded[..., :-3]


def apply_crosstalk(views):
    return 0.7 * views + 0.3 * views.flip(1)


def apply_scatter(views):
    return views + 0.05 * views.mean(tuple(range(1, views.ndim)), keepdim=True)


@pytest.mark.parametrize("response", [apply_skewed_sharpening, apply_crosstalk, apply_scatter])
@pytest.mark.parametrize("detector_shape", [(70,), (7, 20)])
def test_sampled_sources_reproduce_response(response, detector_shape):
    view = torch.rand(1, *detector_shape, generator=torch.Generator().manual_seed(1))
    cell_indices = torch.arange(0, math.prod(detector_shape), 3)
    rows = response_rows.ResponseRows(response, detector_shape, cell_indices)
    quantiles = ((torch.arange(4000) + 0.5) / 4000).expand(len(cell_indices), -1)

    source_indices, weights = rows.sample_sources(cell_indices, quantiles)

    actual = (view.flatten()[source_indices] * weights).mean(1)
    torch.testing.assert_close(actual, response(view).flatten()[cell_indices], atol=4e-3, rtol=0)


def test_response_wider_than_entry_limit_warns(monkeypatch):
    monkeypatch.setattr(response_rows, "_MAX_ENTRY_COUNT", 640)
    with pytest.warns(dr.FitWarning, match="detector_response couples cells beyond a window"):
        response_rows.ResponseRows(apply_crosstalk, (64,), torch.arange(64))


@pytest.mark.parametrize("geometry", [dr.FanBeam(40, 0.09, 3, 2), dr.ConeBeam((12, 16), 0.2, 3, 2)])
@pytest.mark.parametrize("response", [apply_skewed_sharpening, apply_crosstalk])
def test_ray_residuals_of_true_image_are_small(geometry, response):
    ndim = geometry.ndim
    phantom = phantoms.blob([0.2, -0.2, 0.2][:ndim], 0.2)
    scan = dr.simulate(phantom, geometry, "golden", np.linspace(0, 1, 4), noise=0, detector_response=response)
    volume = dr.Volume((32,) * ndim, 2 / 32)
    problem = make_problem(scan, volume, scan.projections, None, detector_response=response)

    def evaluate_image(points):
        return torch.exp(-(points[..., :-1] - 0.2).square().sum(-1, keepdim=True) / 0.08)

    assert compute_rms(ResidualEvaluator(problem).compute_residuals(evaluate_image)) < 0.05 * compute_rms(
        scan.projections
    )
