"""Maps from coordinates to features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_MIN_QUANTILE = 0.005
_MAX_QUANTILE = 0.995


class FourierFeatures(nn.Module):
    """x -> [x, cos(2 pi f.x), sin(2 pi f.x)] for each column f of `frequencies`, in cycles per unit."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, frequencies: Tensor) -> None:
        super().__init__()
        axis_count, frequency_count = frequencies.shape
        self.feature_count = axis_count + 2 * frequency_count
        phases = torch.tensor([0.25, 0.0], dtype=torch.float32)  # in turns: the cosines, then the sines
        self.register_buffer("frequencies", frequencies.float().repeat(1, 2))
        self.register_buffer("phases", phases.repeat_interleave(frequency_count))

    def forward(self, x: Tensor) -> Tensor:
        turns = x @ self.frequencies + self.phases
        return torch.cat([x, torch.sin(2 * math.pi * turns)], dim=-1)

    @classmethod
    def from_geometric_series(
        cls, sigmas: Sequence[float], count_per_axis: int, extents: Sequence[float]
    ) -> FourierFeatures:
        """TRIDENT's encoding: sigma**(j / count_per_axis) cycles across each axis's extent, for j < count_per_axis."""
        exponents = torch.arange(count_per_axis, dtype=torch.float32) / count_per_axis
        rows = [(sigma**exponents / extent)[None] for sigma, extent in zip(sigmas, extents, strict=True)]
        return cls(torch.block_diag(*rows))

    @classmethod
    def from_normal_distribution(
        cls, standard_deviations: Sequence[float], frequency_count: int, generator: torch.Generator | None = None
    ) -> FourierFeatures:
        """Normally distributed frequencies, from a Sobol sequence so that every seed covers the distribution evenly."""
        seed = int(torch.randint(2**31, (), generator=generator))
        engine = torch.quasirandom.SobolEngine(len(standard_deviations), scramble=True, seed=seed)
        quantiles = engine.draw(frequency_count, dtype=torch.float32)
        quantiles[:, 0] = 0.5 + quantiles[:, 0] / 2  # f and -f give the same features
        normal_samples = torch.special.ndtri(quantiles.clamp(_MIN_QUANTILE, _MAX_QUANTILE))
        return cls((normal_samples * quantiles.new_tensor(standard_deviations)).T)
