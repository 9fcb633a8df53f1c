"""Regression of networks onto `Problem.initial`, which may be a model of any type and resolution."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss, pad

from dynrecon.models.field_model import MOTION_NETWORK_NAMES, FieldModel
from dynrecon.problem.problem import Problem
from dynrecon.projection.rays import make_centred_lattice
from dynrecon.solvers.stochastic.optimisers import Adam
from dynrecon.solvers.stochastic.solver import compute_learning_rate_factor

_FRAME_COUNT = {2: 48, 3: 16}  # by ndim
_MAX_RESOLUTION = {2: 256, 3: 64}  # by ndim
_MAX_POINTS_PER_FRAME = 1 << 16
_POINTS_PER_STEP = {2: 1024, 3: 4096}  # by ndim


class _Targets(NamedTuple):
    points: Tensor  # (n, d + 1)
    image: Tensor  # (n, 1)
    velocity: Tensor  # (n, d)


@torch.no_grad()
def _sample_targets(problem: Problem, generator: torch.Generator) -> _Targets:
    """Return the values of `problem.initial` at random pixel centres of uniformly spaced frames."""
    initial = problem.initial
    assert initial is not None
    ndim = problem.volume.ndim
    volume = problem.volume.resampled(
        math.ceil(min(problem.resolution, problem.compute_max_resolution(_MAX_RESOLUTION)))
    )
    positions = (make_centred_lattice(volume.shape) * volume.pixel_size).float().to(problem.device)
    frames = []
    for time in np.linspace(0, 1, 1 if problem.is_static else _FRAME_COUNT[ndim]).tolist():
        indices = torch.randperm(len(positions), generator=generator, device=problem.device)[:_MAX_POINTS_PER_FRAME]
        image = initial.image(volume, time).reshape(-1, 1)[indices]
        velocity = initial.velocity(volume, time).flatten(1).T[indices]
        frames.append((pad(positions[indices], (0, 1), value=time), image.clamp_min(0), velocity))
    return _Targets(*map(torch.cat, zip(*frames, strict=True)))


def fit_initial_model(
    problem: Problem, networks: FieldModel, optimiser: Adam, step_count: int, use_fused_kernels: bool, keep_motion: bool
) -> None:
    """Fit `networks` to the image of `problem.initial`, and to its velocity unless `keep_motion`.

    `optimiser` takes the steps, and its moments are then reset, because they belong to another loss.
    """
    generator = torch.Generator(problem.device).manual_seed(problem.seed % 2**63)
    targets = _sample_targets(problem, generator)
    network_names, parameters = zip(*networks.iterate_named_matrices(), strict=True)
    addresses = {parameter.data_ptr() for parameter in parameters}
    moments = [tensor for tensor in optimiser.get_state().values() if tensor.data_ptr() not in addresses]
    initial_moments = [(tensor, tensor.clone()) for tensor in moments]
    fixed_parameters = [
        (parameter.detach(), parameter.detach().clone())
        for name, parameter in zip(network_names, parameters, strict=True)
        if keep_motion and name in MOTION_NETWORK_NAMES
    ]

    batch_shape = (_POINTS_PER_STEP[problem.volume.ndim],)
    for step_index in range(step_count):
        indices = torch.randint(len(targets.points), batch_shape, generator=generator, device=problem.device)
        batch = _Targets(*(tensor[indices] for tensor in targets))
        image, velocity = networks.get_fields(use_fused_kernels)
        loss = mse_loss(image(batch.points), batch.image)
        if velocity is not None and not keep_motion:
            loss = loss + mse_loss(velocity(batch.points), batch.velocity)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        factor = compute_learning_rate_factor(step_index, step_count) * optimiser.compute_bias_correction(step_index)
        optimiser.apply_gradients(gradients, loss.new_tensor(factor))
        optimiser.finish_step(step_index)
        for parameter, value in fixed_parameters:
            parameter.copy_(value)
    for tensor, value in initial_moments:
        tensor.copy_(value)
