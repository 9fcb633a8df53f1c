"""A model whose image and velocity are coordinate networks."""

import copy
from collections.abc import Iterator
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from dynrecon.models.frames import clear_outside
from dynrecon.networks.architecture import Architecture
from dynrecon.networks.fused import accelerate_network
from dynrecon.networks.layers import Network
from dynrecon.objective.sampled import Velocity
from dynrecon.problem.problem import Problem
from dynrecon.projection.rendering import Field, render_field, sample_arrays
from dynrecon.scans.geometry import Volume

_SOFTPLUS_BETA = 10.0
_INITIAL_IMAGE_HEAD_SCALE = 0.1
_SAMPLES_PER_FEATURE = {2: 3, 3: 2}  # along one axis, by ndim
_MAX_SAMPLES_PER_PIXEL = {2: 8, 3: 4}  # along one axis, by ndim
MOTION_NETWORK_NAMES = ("velocity", "bulk")  # the networks that define v


def apply_softplus(values: Tensor) -> Tensor:
    return nn.functional.softplus(values, _SOFTPLUS_BETA)


class FieldModel(nn.Module):
    """u and v over `domain`, resolved down to `feature_size`. Without a "velocity" architecture, v is 0."""

    kind: ClassVar[str] = "fields"
    oversampling_factor: ClassVar[int] = 2  # images are rendered at this multiple of the resolution for projection
    support: Tensor | None

    def __init__(
        self, architectures: dict[str, Architecture], domain: Volume, feature_size: float, seed: int = 0, **layout: Any
    ) -> None:
        super().__init__()
        self.architectures = architectures
        self.domain = domain
        self.feature_size = feature_size
        self.layout = layout
        generator = torch.Generator().manual_seed(seed % 2**63)
        networks = {name: architecture.build_network(generator) for name, architecture in architectures.items()}
        self.networks = nn.ModuleDict(networks)
        self.register_buffer("support", None)

    @classmethod
    def create_initial(cls, architectures: dict[str, Architecture], problem: Problem, **layout: Any) -> Self:
        """Return an untrained model: a nearly uniform image, with the output of every other network at 0."""
        model = cls(architectures, problem.volume, 2 / problem.resolution, problem.seed, **layout)
        model.support = problem.support
        with torch.no_grad():
            for name, network in model.networks.items():
                head_weight = network.get_parameter("head.weight")
                head_weight[:, 0] *= _INITIAL_IMAGE_HEAD_SCALE if name == "image" else 0.0
                head_weight[:, 1:] = 0
        return model.to(problem.device)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def weight_decay(self) -> float:
        return self.get_weight_decay("image")

    def get_weight_decay(self, network_name: str) -> float:
        return cast(Network, self.networks[network_name]).weight_decay

    def _get_network_functions(self, use_fused_kernels: bool) -> tuple[dict[str, Field], Velocity | None]:
        """Return the forward function of each network by name, and the velocity that they define."""
        functions = {
            name: accelerate_network(network) if use_fused_kernels else network
            for name, network in self.networks.items()
        }
        velocity = Velocity(functions["velocity"], functions.get("bulk")) if "velocity" in functions else None
        return functions, velocity

    def get_fields(self, use_fused_kernels: bool = True) -> tuple[Field, Velocity | None]:
        """Return the non-negative image and the velocity. Both are valid until the next optimiser step."""
        functions, velocity = self._get_network_functions(use_fused_kernels)
        return lambda points: apply_softplus(functions["image"](points)), velocity

    @property
    def sample_image(self) -> Field:
        """The image, masked by `support` if there is one."""
        image, _ = self.get_fields()
        return image if self.support is None else lambda points: image(points) * self.sample_support(points)

    def sample_support(self, points: Tensor) -> Tensor:
        """Return the (..., 1) values of `support` at (..., d + 1) `points`."""
        assert self.support is not None
        return sample_arrays(self.support[None], self.domain, points[..., :-1], "nearest")

    def image(self, volume: Volume, time: float) -> Tensor:
        samples_per_pixel = round(_SAMPLES_PER_FEATURE[volume.ndim] * volume.pixel_size / self.feature_size)
        samples_per_pixel = min(max(samples_per_pixel, 1), _MAX_SAMPLES_PER_PIXEL[volume.ndim])
        image = render_field(self.sample_image, volume, time, samples_per_pixel, self.device)[0]
        return clear_outside(image, volume, self.domain)

    def velocity(self, volume: Volume, time: float) -> Tensor:
        _, velocity = self._get_network_functions(use_fused_kernels=True)
        if velocity is None:
            return torch.zeros(volume.ndim, *volume.shape, device=self.device)
        return clear_outside(render_field(velocity, volume, time, 1, self.device), volume, self.domain)

    def copy_frozen(self) -> Self:
        """Return a deep copy whose parameters do not require gradients."""
        return copy.deepcopy(self).requires_grad_(False)

    def iterate_named_matrices(self) -> Iterator[tuple[str, Tensor]]:
        """Yield (network name, parameter) for every parameter that requires a gradient."""
        for name, network in self.networks.items():
            yield from ((name, parameter) for parameter in network.parameters() if parameter.requires_grad)

    def serialise(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the settings and named arrays that `deserialise` takes."""
        settings = {
            "designs": {name: architecture.to_dict() for name, architecture in self.architectures.items()},
            "domain": self.domain.to_dict(),
            "detail": self.feature_size,
            "layout": self.layout,
        }
        return settings, self.state_dict()

    @classmethod
    def deserialise(cls, settings: dict[str, Any], arrays: dict[str, Tensor]) -> Self:
        architectures = {name: Architecture.from_dict(fields) for name, fields in settings["designs"].items()}
        model = cls(architectures, Volume.from_dict(settings["domain"]), settings["detail"], **settings["layout"])
        model.support = arrays.get("support")
        model.load_state_dict(arrays)
        return model.requires_grad_(False)
