"""Adam steps on a template's voxels, fused with the gradient of their prior."""

import math
from typing import Any

import torch
from torch import Tensor

from dynrecon.kernels import template_step as cpu_kernels
from dynrecon.models.template_model import TEMPLATE_BORDER, fill_border, split_blocks
from dynrecon.objective.voxel_prior import VoxelPrior
from dynrecon.projection.warp import allocate_template, to_kernel_order

ADAM_BETAS = (0.8, 0.97)
_CHUNK_SIZES = {"cpu": 1 << 20, "cuda": 1 << 25}  # voxels whose diffusivities are held at a time
_MIN_CHUNK_PLANE_COUNT = 8


class VoxelOptimiser:
    """Holds the gradient and Adam's moments for `template`, which it keeps at or above `min_value`.

    Above a value of 1, the step grows with the value, so that dense inclusions converge in as few steps.
    `template` may be `block_count` templates in a row along axis -2, each with its own border.
    """

    def __init__(self, template: Tensor, prior: VoxelPrior, min_value: float = 0.0, block_count: int = 1) -> None:
        device = template.device
        self.template = template
        self._blocks = split_blocks(template, block_count)
        self.gradient, self.means, self.squares = (allocate_template(template.shape, device) for _ in range(3))
        self._settings = torch.tensor([*prior, 0.0, *ADAM_BETAS, min_value], dtype=torch.float32, device=device)
        plane_count, *plane_shape = to_kernel_order(template, template.ndim).shape
        chunk_plane_count = max(_MIN_CHUNK_PLANE_COUNT, _CHUNK_SIZES[device.type] // math.prod(plane_shape))
        self._chunk_plane_count = min(chunk_plane_count, plane_count)
        chunk_shape = list(template.shape)
        chunk_shape[-2] = self._chunk_plane_count + 2
        self._diffusivities = [allocate_template(chunk_shape, device) for _ in range(2)]

    def update(self, step_size: Tensor) -> None:
        """Step along `gradient` plus the prior's gradient, and reset `gradient` to 0."""
        kernels: Any = cpu_kernels
        if self.template.is_cuda:
            from dynrecon.kernels.gpu import template_step as kernels
        self._settings[cpu_kernels.STEP_SIZE] = step_size
        self.apply_kernels(kernels)
        self.template.copy_(self.gradient)
        fill_border(self._blocks, self.template.ndim)
        self.gradient.zero_()

    def get_state(self) -> dict[str, Tensor]:
        return {"means": self.means, "squares": self.squares}

    def apply_kernels(self, kernels: Any) -> None:
        """Replace `gradient` with the new voxels, by the CPU's or the GPU's `kernels`."""
        ndim = self.template.ndim
        tensors = self.template, self.gradient, self.means, self.squares, *self._diffusivities
        arguments: list[Any] = [*(to_kernel_order(tensor, ndim).flatten(1) for tensor in tensors), self._settings]
        if kernels is cpu_kernels:
            arguments = [tensor.numpy() for tensor in arguments]
        *state, slopes, curvatures, settings = arguments
        plane_count, plane_size = state[0].shape
        row_stride = self.template.stride(-1) if ndim == 3 else 0
        strides = (self.template.stride(-2), row_stride, 1) if ndim == 3 else (self.template.stride(-2), 1)
        weighted_span = row_stride, plane_size - row_stride
        updated_span = TEMPLATE_BORDER * row_stride, plane_size - TEMPLATE_BORDER * row_stride
        for first in range(TEMPLATE_BORDER, plane_count - TEMPLATE_BORDER, self._chunk_plane_count):
            last = min(first + self._chunk_plane_count, plane_count - TEMPLATE_BORDER)
            planes = first - 1, last + 1
            kernels.compute_diffusivities(state[0], planes, strides, weighted_span, settings, (slopes, curvatures))
            kernels.update_planes(tuple(state), (first, last), strides, updated_span, settings, (slopes, curvatures))
