"""The interface of a model, in the scaled units of `Problem`."""

from typing import Protocol

from torch import Tensor

from dynrecon.scans.geometry import Volume


class Model(Protocol):
    """An image and a velocity that can be rendered at any time in [0, 1], on any volume."""

    def image(self, volume: Volume, time: float) -> Tensor:
        """Return each pixel's mean value, shaped like the volume."""

    def velocity(self, volume: Volume, time: float) -> Tensor:
        """Return the velocity at the pixels' centres, shaped (d, *volume.shape)."""
