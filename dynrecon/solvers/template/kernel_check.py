"""The check of the template's GPU kernels against their torch definitions, on first use of a device."""

import copy

import torch
from torch import Tensor

from dynrecon.models.template_model import get_interior
from dynrecon.objective.voxel_prior import VoxelPrior
from dynrecon.problem.problem import Problem
from dynrecon.projection.frame_projector import PROJECTOR_CHECK
from dynrecon.projection.warp import SplineAxis, Warp, allocate_template
from dynrecon.solvers.template.voxel_optimiser import ADAM_BETAS, VoxelOptimiser
from dynrecon.utils.device_check import DeviceCheck, make_test_values, passes_device_check

_CPU = torch.device("cpu")
_SHAPE = (35, 6, 7)
_CELL_COUNT = 2
_PRIOR = VoxelPrior(tv_weight=0.3, edge_scale=0.7, hessian_weight=0.2, smoothing=0.01)


def _create_warp(shape: tuple[int, ...], device: torch.device) -> Warp:
    positions = [torch.linspace(0, _CELL_COUNT, size, dtype=torch.float64, device=device) for size in shape]
    return Warp([SplineAxis.from_positions(axis, _CELL_COUNT) for axis in positions])


@torch.enable_grad()
def _run_template_check(device: torch.device, ndim: int, has_gain: bool) -> list[tuple[Tensor, Tensor]]:
    shape = _SHAPE[:ndim]
    voxels = make_test_values(shape, torch.float32).requires_grad_()
    coefficients = (
        5 * make_test_values((1, ndim + has_gain, *[_CELL_COUNT + 3] * ndim), torch.float32)
    ).requires_grad_()
    expected_frames = _create_warp(shape, _CPU).apply_reference(voxels, coefficients)
    loss = expected_frames.square().sum() / 2 + _PRIOR.evaluate(voxels)
    expected_voxel_gradient, expected_coefficient_gradient = torch.autograd.grad(loss, (voxels, coefficients))

    warp = _create_warp(shape, device)
    optimiser = VoxelOptimiser(allocate_template(shape, device).copy_(voxels.detach()), _PRIOR)
    arguments = optimiser.template, coefficients.detach().to(device), warp.allocate_frames(1)
    warp.apply(*arguments)
    coefficient_gradient = warp.backpropagate(*arguments, optimiser.gradient)
    optimiser.update(optimiser.template.new_zeros(()))
    return [
        (arguments[2], expected_frames),
        (coefficient_gradient, expected_coefficient_gradient),
        (get_interior(optimiser.means) / (1 - ADAM_BETAS[0]), get_interior(expected_voxel_gradient)),
    ]


TEMPLATE_CHECK = DeviceCheck("The Triton kernels of Template", "Template runs on the CPU instead.", _run_template_check)


def move_to_working_device(problem: Problem) -> Problem:
    """Return `problem` on its own device if the kernels work there on every rank, and otherwise on the CPU."""
    device = problem.device
    ndim = problem.volume.ndim
    is_cone = not problem.geometry.get_view_vectors(problem.angles[:1]).parallel
    is_working = passes_device_check(TEMPLATE_CHECK, device, ndim, problem.user_objective.conserves_mass)
    is_working = is_working and passes_device_check(PROJECTOR_CHECK, device, ndim, is_cone, torch.float32)
    if all(problem.ranks.all_gather(is_working)) or device == _CPU:
        return problem
    support = None if problem.support is None else problem.support.cpu()
    return copy.replace(problem, measurements=copy.replace(problem.measurements, device=_CPU), support=support)
