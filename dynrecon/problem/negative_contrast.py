"""The warning for a method that clips the negative attenuation in a scan."""

import warnings

from dynrecon.problem.problem import Problem
from dynrecon.utils.errors import ScanWarning


def warn_about_negative_contrast(problem: Problem, representation: object) -> None:
    """Warn if `problem.is_signed`, unless `representation.supports_negative_values` is true."""
    if problem.is_signed and not getattr(representation, "supports_negative_values", False):
        warnings.warn(
            f"The projections show negative attenuation, as in a difference scan, but {type(representation).__name__} "
            "does not reconstruct negative values. Use Grid(), SIRT() or FBP(). If the attenuation is positive, "
            "check the flats.",
            ScanWarning,
            stacklevel=3,
        )
