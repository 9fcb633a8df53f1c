"""The change in place of a template: each voxel follows its own ramp in time, which may be as short as a jump."""

from typing import NamedTuple

import torch
from torch import Tensor

from dynrecon.kernels import change as cpu_kernels
from dynrecon.kernels.change import MIN_DURATION
from dynrecon.projection.warp import get_storage


class Change(NamedTuple):
    """Arrays from `allocate_template`. The template's own voxels are the mean of the values before and after."""

    amounts: Tensor
    start_times: Tensor
    end_times: Tensor

    def apply_reference(self, voxels: Tensor, time: Tensor) -> Tensor:
        """Return the template at `time` by plain, differentiable torch. This is the kernels' definition."""
        progress = (time - self.start_times) / (self.end_times - self.start_times).clamp_min(MIN_DURATION)
        return voxels + self.amounts * (progress.clamp(0, 1) - 0.5)

    def apply(self, voxels: Tensor, time: Tensor, output: Tensor) -> None:
        """Overwrite `output` with the template at `time`."""
        if voxels.is_cuda:
            output.copy_(self.apply_reference(voxels, time))
            return
        cpu_kernels.apply_change(_to_arrays(voxels, *self), float(time), get_storage(output).numpy())

    def backpropagate(self, time: Tensor, incoming: Tensor, voxel_gradient: Tensor, gradients: Change) -> None:
        """Take the gradient of the template at `time`, add those of the parameters, and reset `incoming` to 0."""
        if not incoming.is_cuda:
            arrays = _to_arrays(voxel_gradient, *gradients)
            cpu_kernels.add_change_gradients(_to_arrays(*self), float(time), get_storage(incoming).numpy(), arrays)
            return
        with torch.enable_grad():
            parameters = Change(*(array.detach().requires_grad_() for array in self))
            parts = torch.autograd.grad(parameters.apply_reference(incoming, time), parameters, incoming)
        for gradient, part in zip((voxel_gradient, *gradients), (incoming, *parts), strict=True):
            gradient += part
        incoming.zero_()


def _to_arrays(*templates: Tensor) -> tuple[cpu_kernels.Array, ...]:
    return tuple(get_storage(template).numpy() for template in templates)
