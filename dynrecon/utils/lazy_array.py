"""An array that is evaluated on demand, for data that does not fit in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.utils.chunks import get_chunk_slices

type Indices = NDArray[np.intp]

READ_CHUNK_SIZE = 1 << 22  # elements


@dataclass(frozen=True)
class LazyArray:
    """An array that calls `read` with indices into its first axis when it is indexed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Indices], NDArray[Any]]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> NDArray[Any]:
        axis_keys = key if isinstance(key, tuple) else (key,)
        view_key, *detector_keys = axis_keys or (...,)
        view_indices = np.arange(len(self))[view_key]
        views = self._read_views(view_indices.ravel())
        if view_key is ...:
            return views[..., *detector_keys]
        if view_indices.ndim == 0:
            return views[0, *detector_keys]
        return views[:, *detector_keys]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def _read_views(self, view_indices: Indices) -> NDArray[Any]:
        view_shape = self.shape[1:]
        views = np.empty((len(view_indices), *view_shape), self.dtype)
        for chunk in get_chunk_slices(views.shape, READ_CHUNK_SIZE):
            views[chunk] = self.read(view_indices[chunk]).reshape(-1, *view_shape)
        return views
