"""The definition of the objective. Each term has the same name and meaning in every representation."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dynrecon.objective.builtin_terms import get_builtin_residuals
from dynrecon.objective.data_terms import Huber, Poisson, deserialise_data_term
from dynrecon.objective.term import Term
from dynrecon.utils.errors import InputError
from dynrecon.utils.validation import validate_choice, validate_float

# Maps each regulariser's key in a history to the name of its weight in `Objective`.
WEIGHT_NAMES = {
    "tv_image": "alpha",
    "tv_velocity": "beta",
    "flow": "gamma",
    "edge_tv_velocity": "edge_beta",
    "unsteadiness": "inertia",
    "local_shear": "coherence",
    "jerk": "smoothness",
}
_EXTRA_WEIGHT_NAMES = "edge_beta", "inertia", "coherence", "smoothness"
_RESERVED_NAMES = *WEIGHT_NAMES, "data", "window_data", "outside", "step", "seconds"  # the other keys of a history
_SUPPORT_PENALTY_WEIGHT = 0.05  # of "outside", the image's mean outside the support; large enough to keep it at 0
_TV_EPSILON = 1e-30  # added to the squared norm, so that the derivative is finite where the gradient is 0


@dataclass(frozen=True)
class Objective:
    """The weights of  D + alpha TV(u) + beta TV(v) + gamma |du/dt + v.grad u|,  and of optional extra terms.

    Weights are dimensionless: each term is a mean over the scaled domain. A weight of None is estimated from the data.
    `edge_beta` weights TV(v) at the image's edges, which favours coherent motion of visible structures.
    `inertia` weights |dv/dt|, which favours a velocity that changes gradually.
    `coherence` is like `edge_beta`, but puts little penalty on a rotation, stretch or shear of the entire sample.
    `smoothness` weights the jerk at the edges, which extrapolates a trajectory where no view constrains it.
    With `motion="mass"`, gamma weights |du/dt + div(u v)|, so that compression increases the density.
    `terms` are further regularisers, and `data` replaces least squares. With `extra_terms=False`, a method adds no
    regulariser of its own to the four above.
    """

    alpha: float | None = None
    beta: float | None = None
    gamma: float | None = None
    edge_beta: float | None = None
    inertia: float | None = None
    coherence: float | None = None
    smoothness: float | None = None
    motion: str = "flow"
    terms: Sequence[Term] = ()
    data: Poisson | Huber | None = None
    extra_terms: bool = True

    def __post_init__(self) -> None:
        validate_choice("motion", self.motion, ("flow", "mass"))
        for name, value in self.get_explicit_weights().items():
            object.__setattr__(self, name, validate_float(name, value, min_value=0))
        validate_choice("extra_terms", self.extra_terms, (True, False))
        if not self.extra_terms and (names := [name for name in _EXTRA_WEIGHT_NAMES if getattr(self, name)]):
            raise InputError(f"{names[0]} weights an extra term, but extra_terms is False. Leave out one of the two.")
        if not isinstance(self.data, Poisson | Huber | None):
            raise InputError(f"data must be a Poisson, a Huber, or None for least squares, not {self.data!r}.")
        if not isinstance(self.terms, Sequence) or not all(isinstance(term, Term) for term in self.terms):
            raise InputError(f"terms must be a list of Term objects, not {self.terms!r}.")
        object.__setattr__(self, "terms", tuple(self.terms))
        used_names = set(_RESERVED_NAMES)
        for term in self.terms:
            if term.name in used_names:
                raise InputError(f"The name {term.name!r} is already used by another term. Choose another name.")
            used_names.add(term.name)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their stored keys. The terms' residual functions are omitted."""
        return {key: getattr(self, key) for key in (*WEIGHT_NAMES.values(), "motion", "extra_terms")} | {
            "terms": [{"name": term.name, "weight": term.weight, "norm": term.norm} for term in self.terms],
            "data": None if self.data is None else self.data.to_dict(),
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Objective:
        terms = [Term(term["name"], term["weight"], None, term["norm"]) for term in fields.get("terms", ())]
        data = deserialise_data_term(fields["data"]) if fields.get("data") else None
        arguments: dict[str, Any] = {**fields, "terms": terms, "data": data}
        return cls(**arguments)

    def get_explicit_weights(self) -> dict[str, float]:
        """Return the weights that are not None, by weight name."""
        return {name: value for name in WEIGHT_NAMES.values() if (value := getattr(self, name)) is not None}

    def fill_defaults(self, defaults: Objective) -> Objective:
        """Return a copy in which each weight of None takes its value from `defaults`, or 0 if that is None too."""
        zero_weights = dict.fromkeys(WEIGHT_NAMES.values(), 0.0)
        weights: dict[str, Any] = zero_weights | defaults.get_explicit_weights() | self.get_explicit_weights()
        if not self.extra_terms:
            weights |= dict.fromkeys(_EXTRA_WEIGHT_NAMES, 0.0)
        return copy.replace(self, **weights)

    def scale_weights(self, factor: float) -> Objective:
        """Return a copy with every explicit weight multiplied by `factor`."""
        weights: dict[str, Any] = {name: factor * value for name, value in self.get_explicit_weights().items()}
        return copy.replace(self, **weights)

    @property
    def conserves_mass(self) -> bool:
        return self.motion == "mass"

    def get_builtin_terms(self) -> list[Term]:
        """Return every built-in regulariser, with a weight of 0 where it is not set."""
        residuals = get_builtin_residuals(self.conserves_mass)
        return [Term(name, getattr(self, weight) or 0.0, residuals[name]) for name, weight in WEIGHT_NAMES.items()]

    def get_user_terms(self) -> list[Term]:
        """Return those of `terms` that have a nonzero weight."""
        return [term for term in self.terms if term.weight]

    def get_term_weights(self) -> dict[str, float]:
        """Return the nonzero weights of all regularisers, by term name."""
        weights = {term_name: weight for term_name, name in WEIGHT_NAMES.items() if (weight := getattr(self, name))}
        return weights | {term.name: term.weight for term in self.get_user_terms()}

    def compute_total(self, values: Mapping[str, Tensor]) -> Tensor:
        """Return the weighted sum of the terms' `values`, by name.

        A missing built-in regulariser, such as "flow" for a static scan, counts as 0. Any other mismatch is an error.
        """
        if unknown_names := values.keys() - {*_RESERVED_NAMES, *(term.name for term in self.terms)}:
            raise InputError(f"The objective has no term named {min(unknown_names)!r}. Add it with Objective(terms=).")
        if missing_names := [term.name for term in self.get_user_terms() if term.name not in values]:
            raise InputError(f"The method did not evaluate the term {missing_names[0]!r}.")
        weights = self.get_term_weights() | {"outside": _SUPPORT_PENALTY_WEIGHT}
        weighted_values = (weight * values[name] for name, weight in weights.items() if name in values)
        return sum(weighted_values, start=values["data"])


def compute_total_variation(gradient: Tensor, component_axis: int = -2, space_axis: int = -1) -> Tensor:
    """Return the TV density: the Euclidean norm of `gradient` along `space_axis`, summed along `component_axis`."""
    squared_norms = gradient.square().sum(space_axis, keepdim=True)
    norms = (squared_norms + _TV_EPSILON).sqrt()
    return norms.sum(component_axis, keepdim=True).squeeze((component_axis, space_axis))
