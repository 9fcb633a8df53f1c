"""Voxel-driven backprojection: each pixel sums the views at its detector position, divided by its squared depth.

float32 on the CPU uses `kernels.voxel_backprojection`, and a GPU uses `kernels.gpu.voxel_backprojection`. The torch
implementation is their reference.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from dynrecon.kernels.voxel_backprojection import MIN_DEPTH, backproject_lines
from dynrecon.scans.geometry import Volume
from dynrecon.utils.device_check import DeviceCheck, make_test_values, passes_device_check

_SAMPLE_CHUNK_SIZE = 1 << 20  # pixels times views
_PIXEL_CHUNK_SIZE = _SAMPLE_CHUNK_SIZE // 8


def backproject_voxels(views: Tensor, matrices: Tensor, volume: Volume, output: Tensor | None = None) -> Tensor:
    """Backproject (views, rows, columns) `views`, and add them to the contiguous `output`, which defaults to zeros.

    Each matrix maps (pixel, 1) to (column, row, 1) times the depth. The column and row coordinates span [-1, 1] across
    the detector. Outside it, the border's values are used.
    """
    if output is None:
        output = views.new_zeros(volume.shape)
    if views.device.type == "cpu" and views.dtype == torch.float32:
        _backproject_with_numba(views, matrices, volume, output)
    elif passes_device_check(BACKPROJECTION_CHECK, views.device, volume.ndim, views.dtype):
        backproject_with_triton(views, matrices, volume, output)
    else:
        backproject_reference(views, matrices, volume, output)
    return output


def _get_axes(volume: Volume, like: Tensor) -> list[Tensor]:
    return [torch.from_numpy(axis).to(like) for axis in volume.centres()]


def _convert_to_index_matrices(matrices: Tensor, views: Tensor) -> Tensor:
    """Return matrices whose column and row coordinates are indices into `views`."""
    half_sizes = views.new_tensor(views.shape[:0:-1])[:, None] / 2
    depth_rows = matrices[:, 2:]
    index_rows = matrices[:, :2] * half_sizes + depth_rows * (half_sizes - 0.5)
    return torch.cat([index_rows, depth_rows], 1).contiguous()


def _backproject_with_numba(views: Tensor, matrices: Tensor, volume: Volume, output: Tensor) -> None:
    axes = _get_axes(volume, views)
    line_starts = pad(torch.cartesian_prod(*axes[:-1], axes[-1][:1]), (0, 1), value=1.0)
    index_matrices = _convert_to_index_matrices(matrices, views)
    padded_views = pad(views, (0, 1, 0, int(views.shape[1] > 1))).contiguous()
    lines = output.view(-1, volume.shape[-1])
    backproject_lines(
        padded_views.numpy(), index_matrices.numpy(), line_starts.numpy(), volume.pixel_size, lines.numpy()
    )


def backproject_with_triton(views: Tensor, matrices: Tensor, volume: Volume, output: Tensor) -> None:
    """The Triton implementation of `backproject_voxels`. On a CPU, it needs Triton's interpreter."""
    from dynrecon.kernels.gpu.voxel_backprojection import launch_backprojection

    index_matrices = _convert_to_index_matrices(matrices, views)
    launch_backprojection(views.contiguous(), index_matrices, _get_axes(volume, views), output)


def backproject_reference(views: Tensor, matrices: Tensor, volume: Volume, output: Tensor) -> None:
    """The torch implementation of `backproject_voxels`."""
    first_axis, *other_axes = _get_axes(volume, views)
    slab_thickness = max(1, _PIXEL_CHUNK_SIZE // math.prod(map(len, other_axes)))
    for coordinates, slab in zip(first_axis.split(slab_thickness), output.split(slab_thickness), strict=True):
        pixels = pad(torch.cartesian_prod(coordinates, *other_axes), (0, 1), value=1.0)
        chunk_size = max(1, _SAMPLE_CHUNK_SIZE // len(pixels))
        for view_chunk, matrix_chunk in zip(views[:, None].split(chunk_size), matrices.split(chunk_size), strict=True):
            homogeneous_positions = matrix_chunk @ pixels.T
            inverse_depths = homogeneous_positions[:, 2].clamp_min(MIN_DEPTH).reciprocal()
            grid = (homogeneous_positions[:, :2] * inverse_depths[:, None]).mT[:, None]
            values = grid_sample(view_chunk, grid, padding_mode="border", align_corners=False)
            slab += (values[:, 0, 0] * inverse_depths.square_()).sum(0).view(slab.shape)


def _run_backprojection_check(device: torch.device, ndim: int, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
    volume = Volume((3, 11, 37)[-ndim:], 0.1)
    views = make_test_values((4, 5 if ndim == 3 else 1, 9), dtype)
    matrices = make_test_values((4, 3, ndim + 1), dtype) - 0.5
    matrices[:, 2, -1] = 3  # keeps the depths positive
    matrices[:, :2] *= 6  # some positions are outside the detector
    expected = views.new_ones(volume.shape)
    actual = expected.to(device, copy=True)
    backproject_reference(views, matrices, volume, expected)
    backproject_with_triton(views.to(device), matrices.to(device), volume, actual)
    return [(actual, expected)]


BACKPROJECTION_CHECK = DeviceCheck(
    "The Triton kernel of FBP", "FBP uses torch operations instead, which are slower.", _run_backprojection_check
)
