"""The user's mask of where there may be material."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynrecon.scans.geometry import Volume
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_real_array

_OVERLAP_TOLERANCE = 1e-3  # pixels


def validate_support(support: Any, volume: Volume) -> Tensor:
    """Return a float tensor that is 1 where `support` is nonzero."""
    values = validate_real_array("support", support)
    if values.shape != volume.shape:
        raise InputError(f"support has shape {values.shape}, but volume has {volume.shape}. Pass one value per pixel.")
    if not values.any() or not np.isfinite(values).all():
        raise InputError("support must be finite, and nonzero wherever there may be material at any time.")
    return torch.from_numpy(np.ascontiguousarray(values != 0)).float()


class Support(NamedTuple):
    mask: Tensor  # on `volume`
    volume: Volume
    is_contained: bool  # whether there is no material outside `volume`

    def render_mask(self, target: Volume) -> Tensor:
        """Return 1 in each pixel of `target` that overlaps a place where there may be material, and 0 elsewhere."""
        mask = torch.nn.functional.pad(self.mask, [1, 1] * target.ndim, value=float(not self.is_contained))
        max_distance = (self.volume.pixel_size * (1 - _OVERLAP_TOLERANCE) + target.pixel_size) / 2
        for source_centres, target_centres in zip(self.volume.pad(1).centres(), target.centres(), strict=True):
            distances = np.abs(target_centres.clip(source_centres[0], source_centres[-1]) - source_centres[:, None])
            mask = mask.movedim(0, -1) @ torch.from_numpy(distances < max_distance).to(mask)
        return mask.clamp_max_(1)
