"""A multi-resolution feature grid in front of small TRIDENT layers, after Instant-NGP (Müller et al., 2022)."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from dynrecon.kernels import feature_grid as kernels
from dynrecon.kernels.feature_grid import FEATURE_COUNT, HASH_FACTORS
from dynrecon.networks.encodings import FourierFeatures
from dynrecon.networks.fused import accelerate_network
from dynrecon.networks.layers import Trident

_S0 = 4.0


@dataclass(frozen=True)
class FeatureGridArchitecture:
    """The levels cover a box of `half_extent` about the origin, and are constant along each axis beyond it."""

    half_extent: tuple[float, ...]
    cell_sizes: tuple[float, ...]  # of each level, from the coarsest
    max_row_count: int  # a power of two; a level with more nodes is hashed into this many rows
    output_count: int
    width: int
    depth: int

    def plan_levels(self) -> np.ndarray:
        """Return each level's first row in the table, its row count, and its node count along each axis."""
        cell_counts = 2 * np.array(self.half_extent) / np.array(self.cell_sizes)[:, None]
        shapes = np.ceil(cell_counts - 1e-6).astype(np.int64).clip(min=1) + 1
        row_counts = shapes.prod(1).clip(max=self.max_row_count)
        return np.column_stack([row_counts.cumsum() - row_counts, row_counts, shapes])


class FeatureGrid(nn.Module):
    """Maps (n, d) points to the interpolated features of every level. A level's features are 0 until it is added."""

    def __init__(self, architecture: FeatureGridArchitecture) -> None:
        super().__init__()
        self.levels = architecture.plan_levels()
        self.densities = (1 / np.array(architecture.cell_sizes)).astype(np.float32)
        self.feature_count = FEATURE_COUNT * len(self.levels)
        self.level_count = 0
        self.table = nn.Parameter(torch.zeros(0, FEATURE_COUNT, dtype=torch.float32))

    def extend_levels(self, level_count: int) -> None:
        """Replace `table` with one that holds the coarsest `level_count` levels. The function is unchanged."""
        added_row_count = int(self.levels[self.level_count : level_count, 1].sum())
        self.table = nn.Parameter(nn.functional.pad(self.table.detach(), (0, 0, 0, added_row_count)))
        self.level_count = max(self.level_count, level_count)

    def forward(self, points: Tensor, use_fused_kernels: bool = False) -> Tensor:
        """The kernels apply on the CPU, unless the gradient of `points` is needed."""
        levels = self.levels[: self.level_count]
        if use_fused_kernels and points.device.type == "cpu" and not points.requires_grad:
            return _FusedLookup.apply(self.table, points, levels, self.densities, self.feature_count)
        corners = [self._locate_corners(points, *level) for level in zip(levels, self.densities, strict=False)]
        rows, weights = (torch.stack(tensors, 1) for tensors in zip(*corners, strict=True))
        corner_features = self.table.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        features = (corner_features * weights[..., None]).sum(2).flatten(1)
        return nn.functional.pad(features, (0, self.feature_count - features.shape[1]))

    @staticmethod
    def _locate_corners(points: Tensor, level: np.ndarray, density: float) -> tuple[Tensor, Tensor]:
        """Return the (n, 2**d) rows and interpolation weights of the corners of each point's cell."""
        first_row, row_count, *shape = level.tolist()
        is_hashed = row_count < math.prod(shape)
        sides = torch.tensor(list(itertools.product((0, 1), repeat=len(shape))), device=points.device)
        rows = torch.zeros_like(sides[:, 0])
        weights = points.new_ones(())
        for axis, node_count in enumerate(shape):
            positions = (points[:, axis, None] * float(density) + (node_count - 1) / 2).clamp(0, node_count - 1)
            cells = positions.detach().nan_to_num().long().clamp_max(node_count - 2)
            nodes = cells + sides[:, axis]
            rows = rows ^ (nodes * HASH_FACTORS[axis - len(shape)]) if is_hashed else rows * node_count + nodes
            weights = weights * torch.where(sides[:, axis] == 1, positions - cells, 1 - (positions - cells))
        return first_row + rows % row_count, weights


class _FusedLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, points: Tensor, levels: np.ndarray, densities: np.ndarray, feature_count: int
    ) -> Tensor:
        ctx.points = np.ascontiguousarray(points.numpy(), np.float32)
        ctx.layout = levels, densities
        ctx.table_shape = table.shape
        features = np.zeros((len(points), feature_count), np.float32)
        kernels.look_up_features(ctx.points, table.detach().numpy(), *ctx.layout, features)
        return torch.from_numpy(features)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_features: Tensor) -> tuple[Tensor | None, ...]:
        d_table = np.zeros(ctx.table_shape, np.float32)
        kernels.add_table_gradient(ctx.points, d_table, *ctx.layout, d_features.contiguous().numpy())
        return torch.from_numpy(d_table), None, None, None, None


class FeatureGridNetwork(nn.Module):
    """Maps (n, d) points to (n, output_count) values."""

    def __init__(self, architecture: FeatureGridArchitecture, generator: torch.Generator) -> None:
        super().__init__()
        self.architecture = architecture
        self.grid = FeatureGrid(architecture)
        identity_encoding = FourierFeatures(torch.empty(self.grid.feature_count, 0))
        self.decoder = Trident(
            identity_encoding, architecture.output_count, architecture.width, architecture.depth, generator, _S0
        )

    def forward(self, points: Tensor, use_fused_kernels: bool = False) -> Tensor:
        decode_features = accelerate_network(self.decoder) if use_fused_kernels else self.decoder
        return decode_features(self.grid(points, use_fused_kernels))
