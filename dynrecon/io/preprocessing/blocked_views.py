"""Detection of views that do not show the sample: the beam was lost, the shutter closed, or a post in the way."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_dilation, binary_propagation

from dynrecon.io.preprocessing.robust_statistics import estimate_deviation
from dynrecon.scans.geometry import Floats

_MAX_STARVED_FRACTION = 0.15  # of a view's rays, beyond that of a typical view
_FULL_BEAM_QUANTILE = 0.1  # the beam may be lost in most views
# Losses of flux, and shadows, are differences of line integrals.
_MAX_FLUX_LOSS = math.log(100)
_MIN_FLUX_LOSS = math.log(3)  # with a larger loss, a view without contrast has no beam
_MIN_RELATIVE_CONTRAST = 0.25
_MIN_SHADOW_DEPTH = 0.5
_MIN_EDGE_SHADOW_DEPTH = 1.0
_MIN_OPAQUE_SHADOW_DEPTH = 3.0
_MIN_MASS_EXCESS_TO_DEVIATION_RATIO = 4
_MIN_VIEW_COUNT = 8

type Mask = NDArray[np.bool_]


def find_lost_views(profiles: Floats, starved_fractions: Floats) -> Mask:
    """Return the views without a beam. `starved_fractions` are those of their rays at or below the dark."""
    typical_fraction = np.quantile(starved_fractions, _FULL_BEAM_QUANTILE, method="lower")
    is_lost = starved_fractions > typical_fraction + _MAX_STARVED_FRACTION
    is_lost |= np.isnan(profiles).any(1)
    if is_lost.all():
        return is_lost
    low_levels, high_levels = np.quantile(profiles[~is_lost], [0.05, 0.95], axis=1)
    flux_losses = low_levels - np.quantile(low_levels, _FULL_BEAM_QUANTILE, method="lower")
    contrasts = high_levels - low_levels
    min_contrast = _MIN_RELATIVE_CONTRAST * np.median(contrasts[flux_losses <= _MIN_FLUX_LOSS])
    is_lost[~is_lost] = (flux_losses > _MAX_FLUX_LOSS) | ((flux_losses > _MIN_FLUX_LOSS) & (contrasts < min_contrast))
    return is_lost


def find_shadowed_views(profiles: Floats, angles: Floats, is_lost: Mask) -> Mask:
    """Return the views in which an object outside the field of view, such as a rig's post, casts a shadow.

    Such a shadow adds to a view's total attenuation, which motion does not. Unlike material that enters the sample,
    it either crosses an edge of the detector, or is opaque and disappears again.
    """
    is_shadowed = np.zeros(len(profiles), bool)
    if np.count_nonzero(~is_lost) < _MIN_VIEW_COUNT:
        return is_shadowed
    differences = profiles - np.median(profiles[~is_lost], axis=0)
    flux_losses = np.minimum(differences[:, :1], differences[:, -1:]).clip(0)
    shadows = differences - flux_losses
    masses = shadows.mean(1)
    mass_excesses = masses - np.median(masses[~is_lost])
    shadow_masses = np.where(shadows > _MIN_SHADOW_DEPTH, shadows, 0).mean(1)
    min_excess = _MIN_MASS_EXCESS_TO_DEVIATION_RATIO * estimate_deviation(mass_excesses[~is_lost])
    has_excess = mass_excesses > np.maximum(min_excess, shadow_masses / 2)
    edge_depths = shadows[:, [0, -1]].max(1)
    is_shadowed = (shadow_masses > 0) & has_excess & ~is_lost

    # Each range of consecutive shadowed views, in time or in angle, is one object.
    crosses_edge = is_shadowed & (edge_depths > _MIN_EDGE_SHADOW_DEPTH)
    is_blocked = binary_propagation(crosses_edge, mask=is_shadowed | is_lost)
    order = np.argsort(angles % (2 * np.pi), kind="stable")
    is_blocked[order] |= binary_propagation(crosses_edge[order], mask=(is_shadowed | is_lost)[order])
    is_opaque = is_shadowed & (shadows.max(1) > _MIN_OPAQUE_SHADOW_DEPTH)
    is_end = np.isin(np.arange(len(profiles)), [0, len(profiles) - 1])
    is_lasting = binary_propagation(is_end & is_shadowed, mask=is_shadowed)
    is_blocked |= binary_propagation(is_opaque, mask=is_shadowed) & ~is_lasting
    # The first and last view of a shadow may be too narrow for an excess.
    return binary_dilation(is_blocked & ~is_lost, mask=edge_depths > _MIN_SHADOW_DEPTH) & ~is_lost
