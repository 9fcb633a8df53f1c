"""A copy between the image's axis order and the kernels' (y, x, z) order, in which torch's copy misses the cache."""

from typing import Any

import numpy as np
from numba import prange

from dynrecon.kernels.compilation import compile_parallel

type Array = Any


@compile_parallel
def copy_frames(source: Array, destination: Array) -> None:
    """Copy (frames, z, y, x) `source` to `destination`, one cached (z, x) plane at a time. Both may be strided."""
    frame_count, size_z, size_y, size_x = destination.shape
    for task in prange(frame_count * size_y):
        frame, y = divmod(np.intp(task), size_y)
        for z in range(size_z):
            for x in range(size_x):
                destination[frame, z, y, x] = source[frame, z, y, x]
