"""A model that stores its frames in material coordinates."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from dynrecon.models.advection import Flow
from dynrecon.models.frames import Frames, resample_array
from dynrecon.projection.rendering import render_field, sample_arrays
from dynrecon.scans.geometry import Volume
from dynrecon.utils.storage import add_key_prefix, select_by_prefix

_MAX_SAMPLES_PER_PIXEL = 8  # along one axis


def map_to_template(flow: Flow, points: Tensor) -> Tensor:
    """Return (n, d + 1) values for (n, d + 1) `points`: the position in the template, and the density ratio."""
    end_states = flow.advect_points(points)
    ndim = points.shape[1] - 1
    if end_states.shape[1] == ndim:
        return pad(end_states, (0, 1), value=1.0)
    return torch.cat([end_states[:, :-1], end_states[:, -1:].exp()], 1)


@dataclass(frozen=True, eq=False)
class WarpedFrames:
    """Each frame of `templates` is the sample at that frame's time, advected by `flow` to the scan's midpoint."""

    kind: ClassVar[str] = "carried frames"

    templates: Frames
    flow: Flow
    support: Tensor | None  # on `templates.volume`, and not advected

    def sample_image(self, points: Tensor) -> Tensor:
        """Return the (..., 1) image values at (..., d + 1) `points`."""
        flat_points = points.reshape(-1, points.shape[-1])
        volume = self.templates.volume
        template_positions, density_ratio = map_to_template(self.flow, flat_points).split([volume.ndim, 1], 1)
        values = self.templates.sample_image(torch.cat([template_positions, flat_points[:, -1:]], 1)) * density_ratio
        if self.support is not None:
            values *= sample_arrays(self.support[None], volume, flat_points[:, :-1], "nearest")
        return values.view(*points.shape[:-1], 1)

    def image(self, volume: Volume, time: float) -> Tensor:
        samples_per_pixel = round(volume.pixel_size / self.templates.volume.pixel_size)
        samples_per_pixel = min(max(samples_per_pixel, 1), _MAX_SAMPLES_PER_PIXEL)
        return render_field(self.sample_image, volume, time, samples_per_pixel, self.flow.rates.device)[0]

    def velocity(self, volume: Volume, time: float) -> Tensor:
        interval_count, *node_shape, _ = self.flow.rates.shape
        interval_index = min(int(time * interval_count), interval_count - 1)
        velocities = self.flow.rates[interval_index, ..., : volume.ndim].movedim(-1, 0)
        return resample_array(velocities, Volume(tuple(node_shape), self.flow.spacing), volume)

    def serialise(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the settings and named arrays that `deserialise` takes."""
        template_settings, template_arrays = self.templates.serialise()
        arrays = add_key_prefix("templates", template_arrays) | {"rates": self.flow.rates}
        if self.support is not None:
            arrays["support"] = self.support
        return {"templates": template_settings, "spacing": self.flow.spacing}, arrays

    @classmethod
    def deserialise(cls, settings: dict[str, Any], arrays: dict[str, Tensor]) -> WarpedFrames:
        templates = Frames.deserialise(settings["templates"], select_by_prefix("templates", arrays))
        return cls(templates, Flow(arrays["rates"], settings["spacing"], key_count=1), arrays.get("support"))
