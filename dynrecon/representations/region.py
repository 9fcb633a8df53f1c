"""The methods of the two fits that reconstruct a region."""

from dynrecon.representations.auto import Auto
from dynrecon.representations.direct import FBP, SIRT
from dynrecon.representations.protocol import Representation
from dynrecon.representations.template import Template
from dynrecon.solvers.region_solver import RegionMethods


def select_region_methods(representation: Representation) -> RegionMethods:
    """`Template` fits the surroundings, since they are rendered for every view. A baseline fits its own."""
    coarse_method = representation if isinstance(representation, Template | FBP | SIRT) else Template()
    return RegionMethods(
        coarse_method.start,
        representation.start,
        is_local=isinstance(representation, FBP),
        removes_rings=isinstance(representation, Auto | Template),
    )
