"""Validation of a user's detector response, by applying it to random views."""

from typing import Any

import torch
from torch import Tensor

from dynrecon.utils.errors import InputError

_MAX_RELATIVE_ERROR = 3e-3  # allows for a GPU's reduced-precision convolutions


@torch.inference_mode(False)
@torch.enable_grad()
def validate_detector_response(
    response: Any, detector_shape: tuple[int, ...], device: torch.device | str = "cpu"
) -> None:
    """Raise `InputError` unless `response` is linear, differentiable, and the same function of each single view."""
    if not callable(response):
        raise InputError(f"detector_response must be a function of a tensor of views, not {response!r}.")
    generator = torch.Generator().manual_seed(0)
    views = torch.randn(2, *detector_shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
    recorded = _apply_response(response, views)
    if not recorded.any():
        raise InputError("detector_response returned only zeros for random views, so the scan would have no signal.")
    mixing_matrix = views.new_tensor([[-2.0, 0.5], [3.0, 1.5]])
    mixed_views = torch.tensordot(mixing_matrix, views, 1)
    if not _are_close(_apply_response(response, -2 * views), -2 * recorded):
        raise InputError("detector_response must be linear, but it does not scale with its input.")
    if not _are_close(_apply_response(response, views[1:]), recorded[1:]):
        raise InputError(
            "detector_response must act on each view alone, and equally: methods pass any subset of views."
        )
    if not _are_close(_apply_response(response, mixed_views), torch.tensordot(mixing_matrix, recorded, 1)):
        raise InputError("detector_response must be linear, but a sum of views does not give the sum of responses.")


def _apply_response(response: Any, views: Tensor) -> Tensor:
    description = f"a float32 tensor of shape {tuple(views.shape)} on {views.device}"
    try:
        recorded = response(views.clone().requires_grad_())
    except Exception as error:
        raise InputError(
            f"detector_response raised {error!r} for {description}. It must use torch operations on its argument's "
            "device, accept any number of views, and not modify its argument."
        ) from error
    if not isinstance(recorded, Tensor):
        raise InputError(f"detector_response must return a tensor, not {type(recorded).__name__}.")
    if (recorded.shape, recorded.dtype, recorded.device) != (views.shape, views.dtype, views.device):
        raise InputError(
            f"detector_response must return {description}, like its argument, but it returned {recorded.dtype} of "
            f"shape {tuple(recorded.shape)} on {recorded.device}."
        )
    if not recorded.isfinite().all():
        raise InputError("detector_response must be linear, but it returned NaN or infinity for finite views.")
    if not recorded.requires_grad:
        raise InputError(
            "detector_response must be differentiable by torch, because its transpose comes from autograd."
        )
    return recorded.detach()


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _MAX_RELATIVE_ERROR * expected.norm())
