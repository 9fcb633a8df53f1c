"""Arrays that are kept in a temporary file if they are large."""

import math
import shutil
import tempfile

import numpy as np
from numpy.typing import NDArray

from dynrecon.utils.disk_space import format_byte_count
from dynrecon.utils.errors import InputError

_MAX_RESIDENT_BYTES = 1 << 28


def allocate_scratch_array(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return float32 zeros."""
    byte_count = 4 * math.prod(shape)
    if byte_count <= _MAX_RESIDENT_BYTES:
        return np.zeros(shape, np.float32)
    directory = tempfile.gettempdir()
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):  # a write to the mapping would crash
        raise InputError(
            f"The run needs a temporary file of {format_byte_count(byte_count)}, but {directory} has "
            f"{format_byte_count(free_bytes)} free. Set TMPDIR to a directory on a larger disk."
        )
    with tempfile.TemporaryFile() as file:  # the mapping keeps it until the array is freed
        return np.memmap(file, np.float32, "w+", shape=shape)
