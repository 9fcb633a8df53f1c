"""A network's architecture as serialisable data, from which the network can be rebuilt."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from dynrecon.networks.encodings import FourierFeatures
from dynrecon.networks.layers import MFN, FourierReLU, Network, Siren, Trident, Wire

LAYERS = ("trident", "siren", "wire", "mfn", "relu")
ENCODINGS = ("scattered", "axes")

# Upper bounds on omega in the hidden layers. Higher frequencies come from the first layer's gain.
_MAX_SIREN_OMEGA = 10.0
_MAX_WIRE_OMEGA = 5.0
_INPUT_EXTENT = 2.0  # inputs lie in [-1, 1]
_FIELD_BY_STORED_KEY = {
    "layer": "layer",
    "bandwidths": "bandwidths",
    "outputs": "output_count",
    "width": "width",
    "depth": "depth",
    "features": "feature_count",
    "encoding": "encoding",
    "s0": "s0",
}


@dataclass(frozen=True)
class Architecture:
    """`bandwidths` holds the typical frequency along each input, in cycles per unit, for every type of `layer`."""

    layer: str
    bandwidths: tuple[float, ...]
    output_count: int
    width: int
    depth: int
    feature_count: int = 64
    encoding: str = "scattered"
    s0: float = 5.0

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return {key: getattr(self, name) for key, name in _FIELD_BY_STORED_KEY.items()}

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Architecture:
        return cls(**{name: settings[key] for key, name in _FIELD_BY_STORED_KEY.items()})

    def build_network(self, generator: torch.Generator) -> Network:
        """Return a network whose parameters are initialised from `generator`."""
        common_arguments = self.output_count, self.width, self.depth, generator
        input_count = len(self.bandwidths)
        omega = 2 * math.pi * max(self.bandwidths)
        match self.layer:
            case "siren":
                hidden_omega = min(2 * omega, _MAX_SIREN_OMEGA)
                return Siren(input_count, *common_arguments, omega=hidden_omega, gain=2 * omega / hidden_omega)
            case "wire":
                hidden_omega = min(omega / 2, _MAX_WIRE_OMEGA)
                gain = 2 * omega / hidden_omega - 3  # equals 1 while hidden_omega is below its bound
                return Wire(input_count, *common_arguments, omega=hidden_omega, s0=hidden_omega, gain=gain)
            case "mfn":
                return MFN(input_count, *common_arguments, scale=4 * omega)
            case "relu":
                return FourierReLU(self._build_encoding(generator), *common_arguments)
        return Trident(self._build_encoding(generator), *common_arguments, s0=self.s0)

    def _build_encoding(self, generator: torch.Generator) -> FourierFeatures:
        input_count = len(self.bandwidths)
        frequency_count = (self.feature_count - input_count) // 2
        if not frequency_count:
            return FourierFeatures(torch.empty(input_count, 0))
        if self.encoding == "axes":
            sigmas = [4 * bandwidth for bandwidth in self.bandwidths]
            extents = [_INPUT_EXTENT] * input_count
            return FourierFeatures.from_geometric_series(sigmas, frequency_count // input_count, extents)
        return FourierFeatures.from_normal_distribution(self.bandwidths, frequency_count, generator)
