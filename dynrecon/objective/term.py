"""A regulariser, as a norm of a function of the image's and the velocity's samples."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_choice, validate_float


class ImageSamples(Protocol):
    """The image at points whose leading axes are `shape`, in scaled units. Members are computed on first use."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def value(self) -> Tensor:
        """(...)"""

    @property
    def gradient(self) -> Tensor:
        """(..., d)"""

    @property
    def time_derivative(self) -> Tensor:
        """(...)"""

    @property
    def edge_strength(self) -> Tensor:
        """(...): the smoothed length of the gradient over its mean. It is held constant in each step."""


class VelocitySamples(Protocol):
    """The velocity at the same points. Components follow the image's axes."""

    @property
    def value(self) -> Tensor:
        """(..., d)"""

    @property
    def gradient(self) -> Tensor:
        """(..., d, d): entry [i, j] is the derivative of component i along axis j."""

    @property
    def time_derivative(self) -> Tensor:
        """(..., d)"""

    @property
    def divergence(self) -> Tensor:
        """(...)"""

    @property
    def affine_part(self) -> Tensor:
        """(..., d, d + 1): the affine motion of the entire sample at each point's time, with the translation last."""

    @property
    def jerk(self) -> Tensor:
        """(..., d): the second derivative along the motion of the velocity less its affine part."""


type Residual = Callable[[ImageSamples, VelocitySamples], Tensor]


@dataclass(frozen=True)
class Term:
    """`weight` times the mean, over space and time, of a norm of `residual(u, v)`.

    The residual has one value for each sample, or a last axis of components that form one vector. With `norm="l1"` the
    term is the mean length, and with `"l2"` the mean squared length. Lengths are summed over any further axes.
    In a loaded result `residual` is None, since a function is not stored.
    """

    name: str
    weight: float
    residual: Residual | None = field(repr=False)
    norm: str = "l1"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w .|+-]*", self.name):
            raise InputError(f"A term's name must be a string of letters, digits, spaces and _.|+-, not {self.name!r}.")
        object.__setattr__(self, "weight", validate_float(f"The weight of {self.name!r}", self.weight, min_value=0))
        validate_choice(f"The norm of {self.name!r}", self.norm, ("l1", "l2"))
        if self.residual is not None and not callable(self.residual):
            raise InputError(f"The residual of {self.name!r} must be a function of (u, v), not {self.residual!r}.")

    def get_residual_function(self) -> Residual:
        """Return `residual`, or raise `InputError` if the term was loaded from a file."""
        if self.residual is None:
            raise InputError(
                f"The term {self.name!r} has no residual function, because functions are not stored in files. "
                "Pass an objective with the original Term."
            )
        return self.residual

    def compute_residual(self, image: ImageSamples, velocity: VelocitySamples) -> Tensor:
        """Return the residual as (*image.shape, vectors, components)."""
        residual = self.get_residual_function()(image, velocity)
        shape = tuple(image.shape)
        if not isinstance(residual, Tensor) or residual.shape[: len(shape)] != shape:
            actual = f"shape {tuple(residual.shape)}" if isinstance(residual, Tensor) else type(residual).__name__
            raise InputError(
                f"The residual of the term {self.name!r} must be a tensor whose leading axes are those of u.value, "
                f"{shape}, but it returned {actual}."
            )
        return residual.reshape(*shape, -1, residual.shape[-1] if residual.ndim > len(shape) else 1)

    def compute_density(self, image: ImageSamples, velocity: VelocitySamples) -> Tensor:
        """Return the norm at each sample, without the weight."""
        residual = self.compute_residual(image, velocity)
        if self.norm == "l2":
            return residual.square().sum((-2, -1))
        return torch.linalg.vector_norm(residual, dim=-1).sum(-1)
