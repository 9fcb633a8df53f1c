"""The value of every term of an objective for any model, by one quadrature."""

import numpy as np
import torch

from dynrecon.models.rescaled import RescaledModel
from dynrecon.objective.terms import Objective
from dynrecon.problem.model_protocol import Model
from dynrecon.problem.model_samples import evaluate_model_terms
from dynrecon.problem.preparation import prepare_problem
from dynrecon.problem.units import Units
from dynrecon.scans.geometry import Volume
from dynrecon.scans.scan import Scan
from dynrecon.solvers.residual_sample import sample_residuals
from dynrecon.utils.distributed import Ranks

_TIME_COUNT = 32
_DATA_BUDGET_FACTOR = 8  # relative to the sample of `Result.residual`


@torch.no_grad()
def evaluate_terms(model: Model, units: Units, volume: Volume, scan: Scan, objective: Objective) -> dict[str, float]:
    """Return the unweighted terms of `model`, which is in `units`, in the scaled units of `scan` on `volume`."""
    device = model.image(Volume((1,) * volume.ndim), 0.0).device
    problem, scan_units, *_ = prepare_problem(scan, volume, device, Ranks(), user_objective=objective)
    model = RescaledModel(model, units, scan_units, device)
    terms = [*objective.get_builtin_terms(), *objective.terms]
    times = (np.arange(_TIME_COUNT) + 0.5) / _TIME_COUNT
    values = evaluate_model_terms(terms, model, problem.volume, times, problem.is_static, np.random.default_rng(0))
    residuals = sample_residuals(problem, model, _DATA_BUDGET_FACTOR, use_slabs=True)
    data_term = residuals.compute_data_term(problem.data_fidelity)
    return {"data": data_term} | {name: float(value) for name, value in values.items()}
