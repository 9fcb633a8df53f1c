"""The image of a prior that is given as a scan or as an earlier result."""

import copy
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dynrecon.problem.region_plan import MIN_MARGIN, get_max_motion_margin, plan_coarse_volume
from dynrecon.projection.rendering import sample_arrays
from dynrecon.scans.calibration.axis import calibrate_scan
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.scans.scan import Scan
from dynrecon.utils.errors import InputError

type PlacedImage = tuple[NDArray[np.float32], Volume]

_MAX_EXTENT_RATIO = 8  # a larger ratio between two fields of view indicates different units of length


@runtime_checkable
class EarlierResult(Protocol):
    """The members of `Result` that a prior needs."""

    @property
    def domain(self) -> Volume: ...

    @property
    def times(self) -> Floats: ...

    @property
    def settings(self) -> dict[str, Any]: ...

    def image(self, times: ArrayLike, volume: Volume | None = None) -> NDArray[np.float32]: ...


def validate_same_sample(
    name: str, other_volume: Volume, other_about: dict[str, Any], volume: Volume, about: dict[str, Any]
) -> None:
    """Check that the argument `name`, with `other_volume` and `other_about`, can show the sample in `volume`."""
    if other_volume.ndim != volume.ndim:
        raise InputError(f"{name} is {other_volume.ndim}D, but the scan is {volume.ndim}D.")
    validate_same_unit(name, "length_unit", other_about, about)
    other_extent = 2 * other_volume.half_extent.max()
    extent = 2 * volume.half_extent.max()
    if max(other_extent / extent, extent / other_extent) > _MAX_EXTENT_RATIO:
        raise InputError(
            f"{name} is {other_extent:g} wide, but the volume is {extent:g} wide. Use the same unit of length."
        )


def validate_same_unit(name: str, key: str, other_about: dict[str, Any], about: dict[str, Any]) -> None:
    """Check that the metadata of the argument `name` and that of the scan do not name different units for `key`."""
    if other_about.get(key) and about.get(key) and other_about[key] != about[key]:
        raise InputError(f"{name} has the {key} {other_about[key]!r}, but the scan has {about[key]!r}.")


def render_prior_source(
    source: Scan | EarlierResult,
    prior_volume: Volume | None,
    scan: Scan,
    volume: Volume,
    reconstruct_static: Callable[[Scan, Volume], EarlierResult],
) -> list[PlacedImage]:
    """Return the image of `source` for a reconstruction of `scan` on `volume`, and for a region a correction to it.

    A result gives its last frame. Unless `prior_volume` is given, the image is no finer than `volume`.
    """
    if isinstance(source, Scan) and source.geometry.detector_offset == "auto":
        source = calibrate_scan(source)
    source_volume = source.geometry.default_volume() if isinstance(source, Scan) else source.domain
    source_about = source.about if isinstance(source, Scan) else source.settings.get("scan", {})
    validate_same_sample("prior", source_volume, source_about, scan.geometry.default_volume(), scan.about)
    fine_volume = volume.pad(MIN_MARGIN + get_max_motion_margin(volume))
    coarse_volume = plan_coarse_volume(fine_volume, source_volume.match_pixel_size(volume), scan.geometry)
    if prior_volume is not None or coarse_volume is None:
        if isinstance(source, Scan):
            source = reconstruct_static(_remove_times(source), prior_volume or _limit_resolution(source_volume, volume))
        return [_render_last_frame(source, prior_volume or _limit_resolution(source.domain, volume))]

    if isinstance(source, Scan):
        source = reconstruct_static(_remove_times(source), fine_volume)
    image, image_volume = _render_last_frame(source, _limit_resolution(source.domain, coarse_volume))
    fine_image, _ = _render_last_frame(source, fine_volume)
    points = torch.from_numpy(fine_volume.get_points()).float()
    interpolated = sample_arrays(torch.from_numpy(image)[None], image_volume, points)[..., 0].numpy()
    return [(image, image_volume), (fine_image - interpolated, fine_volume)]


def _render_last_frame(result: EarlierResult, volume: Volume) -> PlacedImage:
    return result.image(result.times[-1], volume)[0], volume


def _limit_resolution(volume: Volume, reference_volume: Volume) -> Volume:
    return volume if volume.pixel_size >= reference_volume.pixel_size else volume.match_pixel_size(reference_volume)


def _remove_times(scan: Scan) -> Scan:
    exposure = scan.get_exposure()
    sweeps = None if exposure is None else exposure.sweeps
    return copy.replace(
        scan, times=np.zeros(len(scan)), exposure=None, sweep=sweeps, angle_unit="radians", line_integrals=True
    )
