"""The base class of solvers, and the adapter for a user's solver that does not inherit from it."""

import copy
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dynrecon.objective.terms import Objective
from dynrecon.problem.model_protocol import Model
from dynrecon.utils.errors import InputError

_OPTIONAL_ATTRIBUTE_NAMES = "converged", "objective", "choices", "held_out_error"


class Solver:
    """An iterative method that the solve loop runs. All values are in the scaled units of `Problem`.

    A subclass sets `steps`, and implements `step` and `model`. To support checkpoints it also implements `state`.
    One that always sets `objective` narrows its type with the class annotation `objective: Objective`.
    """

    steps: int  # the maximum step count
    converged: bool = False  # True ends the run before `steps`
    objective: Objective | None = None  # the weights to report; None means those of the problem
    choices: Mapping[str, float] = MappingProxyType({})  # the ensemble weight of each candidate model
    held_out_error: float | None = None
    resolution: float | None = None  # the pixels across the volume that the fit resolves, if the solver limits them
    checks_residual_structure: bool = False  # True warns if the result misses a part of the sample at some times

    @property
    def name(self) -> str:
        """The class name to use in error messages."""
        return type(self).__name__

    @property
    def supports_checkpoints(self) -> bool:
        return type(self).state is not Solver.state

    def step(self, index: int) -> Mapping[str, Any]:
        """Run step `index`, and return the objective's terms by name, as numbers or 0-d tensors."""
        raise NotImplementedError

    def model(self) -> Model:
        """Return the current solution, which later steps must not modify."""
        raise NotImplementedError

    def get_progress(self, step_count: int) -> float:
        """Return the fraction of the work that the first `step_count` steps do."""
        return step_count / max(self.steps, 1)

    def state(self) -> dict[str, Tensor]:
        """Return every tensor that `step` modifies, by name and without copying."""
        raise NotImplementedError

    def seek(self, steps: int) -> None:
        """Give the tensors of `state` the shapes that they have after `steps` steps."""

    def restore_state(self, step_count: int, arrays: Mapping[str, Any]) -> None:
        """Load `arrays`, the `state` of an equal solver after `step_count` steps."""
        self.seek(step_count)
        with torch.no_grad():
            for name, tensor in self.state().items():
                tensor.copy_(torch.from_numpy(np.asarray(arrays[name])))


class SolverAdapter(Solver):
    """Wraps an object with `steps`, `step` and `model`, whose other `Solver` members are optional."""

    def __init__(self, solver: Any, user_objective: Objective) -> None:
        self._solver = solver
        self._user_objective = user_objective
        self._copy_attributes()

    def _copy_attributes(self) -> None:
        self.steps = self._solver.steps
        for name in _OPTIONAL_ATTRIBUTE_NAMES:
            setattr(self, name, getattr(self._solver, name, getattr(Solver, name)))
        if self.objective is not None:  # the solver chooses the built-in weights, and cannot remove a user's term
            terms = {term.name: term for term in (*self._user_objective.terms, *self.objective.terms)}
            self.objective = copy.replace(
                self.objective, terms=list(terms.values()), data=self.objective.data or self._user_objective.data
            )

    @property
    def name(self) -> str:
        return type(self._solver).__name__

    @property
    def supports_checkpoints(self) -> bool:
        return hasattr(self._solver, "state")

    def step(self, index: int) -> Mapping[str, Any]:
        terms: Mapping[str, Any] = self._solver.step(index)
        validate_term_names(self, self._user_objective, terms)
        self._copy_attributes()
        return terms

    def model(self) -> Model:
        model: Model = self._solver.model()
        return model

    def state(self) -> dict[str, Tensor]:
        return dict(self._solver.state())

    def seek(self, steps: int) -> None:
        if hasattr(self._solver, "seek"):
            self._solver.seek(steps)

    def restore_state(self, step_count: int, arrays: Mapping[str, Any]) -> None:
        super().restore_state(step_count, arrays)
        self._copy_attributes()


def adapt_solver(solver: object, user_objective: Objective) -> Solver:
    """Return `solver` itself if it is a `Solver`, and otherwise an adapter for it.

    Raise `InputError` if the objective that it declares omits a part of `user_objective`.
    """
    adapted = solver if isinstance(solver, Solver) else SolverAdapter(solver, user_objective)
    if adapted.objective is not None:
        validate_term_names(adapted, user_objective, adapted.objective.get_term_weights())
        if user_objective.data is not None and adapted.objective.data is None:
            raise InputError(f"{adapted.name} does not use the data term {user_objective.data}. Use another method.")
    return adapted


def validate_term_names(solver: Solver, user_objective: Objective, names: Collection[str]) -> None:
    """Raise `InputError` if a user's term is not among the `names` that `solver` reports."""
    for term in user_objective.get_user_terms():
        if term.name not in names:
            raise InputError(
                f"{solver.name} reports no value for the term {term.name!r}, so it does not minimise it. Remove the "
                "term or use another method. A custom solver gets it from problem.estimate_regularisers."
            )
