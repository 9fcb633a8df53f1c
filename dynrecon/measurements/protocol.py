"""What a measurement reads from a result."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dynrecon.scans.geometry import Floats, Volume


class MovingImage(Protocol):
    """The members of `Result` with these names."""

    @property
    def volume(self) -> Volume: ...

    @property
    def times(self) -> Floats: ...

    def image(self, times: ArrayLike, volume: Volume | None = None) -> NDArray[np.float32]: ...

    def track(self, points: ArrayLike, times: ArrayLike) -> Floats: ...
