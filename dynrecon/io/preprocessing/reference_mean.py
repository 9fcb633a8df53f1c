"""The mean of a group of flats or darks, without its zingers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynrecon.io.preprocessing.robust_statistics import subsample_finite_values
from dynrecon.io.scanner import DetectorWindow
from dynrecon.io.stack import FrameStack

_TYPICAL_EXCESS_QUANTILE = 0.9  # about 2.4 standard deviations of the noise
_ZINGER_EXCESS_FACTOR = 4
_MIN_RELATIVE_EXCESS = 0.05  # for frames without noise


def compute_reference_mean(frames: FrameStack, window: DetectorWindow) -> tuple[NDArray[np.float32], int]:
    """Return the mean of `frames` and the number of zingers that it omits, of which a cell may have two."""
    total: Any = 0
    largest: Any = -np.inf
    second_largest: Any = -np.inf
    for chunk_indices in frames.get_chunk_indices(window.rows):
        chunk = frames.read_frames(chunk_indices, window.rows)[..., window.columns].astype(np.float32)
        total = total + chunk.sum(0, dtype=np.float64)
        for frame in chunk:
            second_largest = np.maximum(second_largest, np.minimum(largest, frame))
            largest = np.maximum(largest, frame)
    candidates = [largest, second_largest][: len(frames) // 2]
    frame_counts = np.full(total.shape, len(frames), np.float32)
    if not candidates:
        return total.astype(np.float32), 0
    with np.errstate(invalid="ignore"):
        trimmed_mean = ((total - sum(candidates)) / (len(frames) - len(candidates))).astype(np.float32)
        typical_excess = np.quantile(subsample_finite_values(largest - trimmed_mean), _TYPICAL_EXCESS_QUANTILE)
        max_excess = np.maximum(float(_ZINGER_EXCESS_FACTOR * typical_excess), _MIN_RELATIVE_EXCESS * trimmed_mean)
        zinger_count = 0
        for candidate in candidates:
            is_zinger = candidate - trimmed_mean > max_excess
            total[is_zinger] -= candidate[is_zinger]
            frame_counts[is_zinger] -= 1
            zinger_count += int(np.count_nonzero(is_zinger))
    return (total / frame_counts).astype(np.float32), zinger_count
