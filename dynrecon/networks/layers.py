"""Coordinate networks: each maps (..., input_count) coordinates to (..., output_count) values."""

import itertools
import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from dynrecon.networks.encodings import FourierFeatures

type OptionalGenerator = torch.Generator | None


def _sample_uniform(bound: float, *shape: int, generator: OptionalGenerator) -> Tensor:
    return bound * (2 * torch.rand(shape, generator=generator, dtype=torch.float32) - 1)


class Affine(nn.Module):
    """x W + b. The bias is the last row of `weight`, so that an optimiser preconditions both together."""

    def __init__(
        self, input_count: int, output_count: int, generator: OptionalGenerator = None, bound: float | None = None
    ) -> None:
        super().__init__()
        bound = input_count**-0.5 if bound is None else bound
        self.weight = nn.Parameter(_sample_uniform(bound, input_count + 1, output_count, generator=generator))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight[:-1].T, self.weight[-1])


class Network(nn.Module):
    """`depth` hidden layers of `width` units, and a linear `head`."""

    weight_decay: ClassVar[float] = 0.03  # without it, the weights drift until their units saturate

    def __init__(
        self, input_count: int, output_count: int, width: int, depth: int, generator: OptionalGenerator
    ) -> None:
        super().__init__()
        layer_shapes = itertools.pairwise([input_count] + [width] * depth)
        self.layers = nn.ModuleList(Affine(fan_in, fan_out, generator) for fan_in, fan_out in layer_shapes)
        self.head = Affine(width, output_count, generator)

    def get_parameter_gains(self) -> list[float]:
        """Return the factor by which each parameter's effect on the output is amplified, relative to the default."""
        return [1.0 for _ in self.parameters()]

    def encode_input(self, x: Tensor) -> Tensor:
        return x

    def apply_activation(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.encode_input(x)
        for layer in self.layers:
            hidden = self.apply_activation(layer(hidden))
        return self.head(hidden)


class FourierReLU(Network):
    """ReLU layers on Fourier features (Tancik et al., 2020)."""

    def __init__(
        self,
        encoding: FourierFeatures,
        output_count: int,
        width: int = 256,
        depth: int = 2,
        generator: OptionalGenerator = None,
    ) -> None:
        super().__init__(encoding.feature_count, output_count, width, depth, generator)
        self.encoding = encoding

    def encode_input(self, x: Tensor) -> Tensor:
        return self.encoding(x)

    def apply_activation(self, z: Tensor) -> Tensor:
        return torch.relu(z)


class Trident(Network):
    """Layers exp(-s0 |W x + b|^2) on the coordinates and their sinusoids (Shen et al., 2023)."""

    def __init__(
        self,
        encoding: FourierFeatures,
        output_count: int,
        width: int = 256,
        depth: int = 2,
        generator: OptionalGenerator = None,
        s0: float = 5.0,
    ) -> None:
        super().__init__(encoding.feature_count, output_count, width, depth, generator)
        self.encoding = encoding
        self.s0 = s0

    def encode_input(self, x: Tensor) -> Tensor:
        return self.encoding(x)

    def apply_activation(self, z: Tensor) -> Tensor:
        return torch.exp(-self.s0 * z * z)


class Siren(Network):
    """Layers sin(omega (W x + b)), initialised as in Sitzmann et al. (2020). The input is scaled by `gain`."""

    def __init__(
        self,
        input_count: int,
        output_count: int,
        width: int = 256,
        depth: int = 2,
        generator: OptionalGenerator = None,
        omega: float = 10.0,
        gain: float = 1.0,
    ) -> None:
        super().__init__(input_count, output_count, width, 0, generator)
        self.omega = omega
        self.gain = gain
        bound = math.sqrt(6 / width) / omega
        self.layers.append(Affine(input_count, width, generator, 1 / input_count))
        self.layers.extend(Affine(width, width, generator, bound) for _ in range(depth - 1))
        self.head = Affine(width, output_count, generator, bound)

    def get_parameter_gains(self) -> list[float]:
        return [self.gain, *super().get_parameter_gains()[1:]]

    def encode_input(self, x: Tensor) -> Tensor:
        return self.gain * x

    def apply_activation(self, z: Tensor) -> Tensor:
        return torch.sin(self.omega * z)


class Wire(Network):
    """Complex Gabor layers exp(i omega z - |s0 z|^2) (Saragadam et al., 2023).

    A complex vector is stored as its real part followed by its imaginary part, so there are `width` / 2 complex units.
    The first layer's omega is multiplied by `gain`.
    """

    def __init__(
        self,
        input_count: int,
        output_count: int,
        width: int = 256,
        depth: int = 2,
        generator: OptionalGenerator = None,
        omega: float = 10.0,
        s0: float = 10.0,
        gain: float = 1.0,
    ) -> None:
        unit_count = (width + 1) // 2
        super().__init__(input_count, output_count, 2 * unit_count, 0, generator)
        self.omega = omega
        self.s0 = s0
        self.gain = gain
        self.first = Affine(input_count, unit_count, generator)
        self.layers.extend(Affine(unit_count, 2 * unit_count, generator) for _ in range(depth - 1))

    def get_parameter_gains(self) -> list[float]:
        return [self.gain if parameter is self.first.weight else 1.0 for parameter in self.parameters()]

    def _apply_gabor_wavelet(self, real: Tensor, imaginary: Tensor, gain: float = 1.0) -> tuple[Tensor, Tensor]:
        omega = gain * self.omega
        magnitude = torch.exp(-omega * imaginary - self.s0**2 * (real**2 + imaginary**2))
        return magnitude * torch.cos(omega * real), magnitude * torch.sin(omega * real)

    def forward(self, x: Tensor) -> Tensor:
        z = self.first(x)
        real, imaginary = self._apply_gabor_wavelet(z, torch.zeros_like(z), self.gain)
        for layer in self.layers:
            # The complex product. Each name gives the part of the input, then the part of the weight.
            real_real, real_imaginary = layer(real).chunk(2, dim=-1)
            imaginary_real, imaginary_imaginary = (imaginary @ layer.get_parameter("weight")[:-1]).chunk(2, dim=-1)
            real_part = real_real - imaginary_imaginary
            imaginary_part = real_imaginary + imaginary_real
            real, imaginary = self._apply_gabor_wavelet(real_part, imaginary_part)
        return self.head(torch.cat([real, imaginary], dim=-1))


class GaborFilter(nn.Module):
    """exp(-gamma |x - mu|^2 / 2) sin(W x + b), where gamma, mu, W and b are parameters."""

    def __init__(
        self, input_count: int, width: int, scale: float, mean_gamma: float, generator: OptionalGenerator
    ) -> None:
        super().__init__()
        gamma = torch.empty(width, dtype=torch.float32).exponential_(1 / mean_gamma, generator=generator)
        self.centres = nn.Parameter(_sample_uniform(1, input_count, width, generator=generator))
        self.log_gamma = nn.Parameter(gamma.clamp_min(1e-3).log()[None])
        self.wave = Affine(input_count, width, generator)
        with torch.no_grad():
            self.wave.weight[:-1] *= scale * gamma.sqrt()
            self.wave.weight[-1] = _sample_uniform(math.pi, width, generator=generator)

    def forward(self, x: Tensor) -> Tensor:
        squared_distances = x.square().sum(-1, keepdim=True) - 2 * x @ self.centres + self.centres.square().sum(0)
        return torch.exp(-0.5 * self.log_gamma[0].exp() * squared_distances) * torch.sin(self.wave(x))


class MFN(Network):
    """A multiplicative filter network: each layer is multiplied by a Gabor filter of x (Fathony et al., 2021)."""

    weight_decay: ClassVar[float] = 0.0  # the frequencies are weights, which decay would reduce

    def __init__(
        self,
        input_count: int,
        output_count: int,
        width: int = 256,
        depth: int = 2,
        generator: OptionalGenerator = None,
        scale: float = 10.0,
    ) -> None:
        super().__init__(width, output_count, width, depth - 1, generator)
        self.filters = nn.ModuleList(
            GaborFilter(input_count, width, scale / math.sqrt(depth), 6 / depth, generator) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        first_filter, *other_filters = self.filters
        hidden = first_filter(x)
        for layer, gabor_filter in zip(self.layers, other_filters, strict=True):
            hidden = layer(hidden) * gabor_filter(x)
        return self.head(hidden)
