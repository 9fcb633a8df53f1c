"""The base class of solvers that estimate their terms from random batches."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dynrecon.objective.terms import Objective
from dynrecon.problem.problem import Problem
from dynrecon.solvers.base import Solver
from dynrecon.solvers.cuda_graph import GraphedFunction, Tensors
from dynrecon.solvers.stochastic.optimisers import Adam
from dynrecon.utils.storage import add_key_prefix, select_by_prefix

WEIGHT_MULTIPLIER_PREFIX = "weight_multiplier/"  # followed by a term's name, in the keys of a batch
_MAX_WARM_UP_STEP_COUNT = 50
_FINAL_LEARNING_RATE_FACTOR = 0.003


def compute_learning_rate_factor(step_index: int, step_count: int) -> float:
    """Return the schedule's value: a linear warm-up, then 1, then a linear decay over the last 2/3 of `step_count`."""
    warm_up_step_count = min(_MAX_WARM_UP_STEP_COUNT, 8 + step_count / 10)
    warm_up_factor = (step_index + 1) / warm_up_step_count
    decay_factor = (1 - step_index / step_count) * 1.5 + _FINAL_LEARNING_RATE_FACTOR
    return min(warm_up_factor, 1, decay_factor)


class StochasticSolver(Solver):
    """Samples the batches of `block_size` steps at once. Each block has its own seed, so resuming is reproducible.

    A subclass implements `sample_block` and `estimate_terms`, and may override `prepare_block` and
    `get_learning_rate_factor`.
    """

    objective: Objective

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        parameters: Sequence[Tensor],
        optimiser: Adam,
        step_count: int,
        block_size: int,
        use_cuda_graphs: bool,
    ) -> None:
        self.problem = problem
        self.objective = objective
        self.parameters = parameters
        self.optimiser = optimiser
        self.steps = step_count
        self.block_size = block_size
        self.completed_step_count = 0
        self._phases: list[Callable[[Tensors], Tensors]] = [self._compute_gradients, self._apply_gradients]
        if use_cuda_graphs and problem.device.type == "cuda":
            self._phases = [GraphedFunction(phase, problem.device) for phase in self._phases]
        self._block_start_index: int | None = None
        self._block: dict[str, tuple[Tensor, ...]] = {}

    def prepare_block(self, start_index: int) -> None:
        """Update the state that `sample_block` reads, before the block that starts at step `start_index`."""

    def sample_block(self, progress: float, generator: torch.Generator) -> Tensors:
        """Return `block_size` stacked batches. A key with `WEIGHT_MULTIPLIER_PREFIX` multiplies that term's weight."""
        raise NotImplementedError

    def estimate_terms(self, batch: Tensors) -> Tensors:
        """Estimate the objective's terms on `batch`. This may run in a CUDA graph, so it must not copy to the host."""
        raise NotImplementedError

    def get_learning_rate_factor(self, step_index: int) -> float:
        return compute_learning_rate_factor(step_index, self.steps)

    def step(self, index: int) -> Tensors:
        start_index = index - index % self.block_size
        if index == start_index:
            self.prepare_block(start_index)
        if start_index != self._block_start_index:
            self._load_block(start_index)
        batch = {name: tensors[index - start_index] for name, tensors in self._block.items()}

        compute_gradients, apply_gradients = self._phases
        outputs = compute_gradients(batch)
        self.problem.ranks.all_average(list(outputs.values()))
        apply_gradients(outputs | {"learning_rate_factor": batch["learning_rate_factor"]})
        self.optimiser.finish_step(index)

        self.completed_step_count = index + 1
        if self.completed_step_count == self.steps:  # release the block's memory
            self._block_start_index = None
            self._block = {}
        return select_by_prefix("terms", outputs)

    @torch.no_grad()
    def _load_block(self, start_index: int) -> None:
        device = self.problem.device
        seed_sequence = np.random.SeedSequence([self.problem.seed, start_index, self.problem.ranks.index])
        seed = int(seed_sequence.generate_state(1, np.uint64)[0])
        batches = self.sample_block(start_index / self.steps, torch.Generator(device).manual_seed(seed))
        learning_rate_factors = [
            self.get_learning_rate_factor(index) * self.optimiser.compute_bias_correction(index)
            for index in range(start_index, start_index + self.block_size)
        ]
        batches["learning_rate_factor"] = torch.tensor(learning_rate_factors, dtype=torch.float32, device=device)
        self._block_start_index = start_index
        self._block = {name: tensor.unbind() for name, tensor in batches.items()}

    def _compute_gradients(self, batch: Tensors) -> Tensors:
        """Return the gradients under "gradients/INDEX", and the unweighted terms under "terms/NAME"."""
        terms = self.estimate_terms(batch)
        scaled_terms = {}
        for name, term in terms.items():
            multiplier = batch.get(WEIGHT_MULTIPLIER_PREFIX + name)
            scaled_terms[name] = term if multiplier is None else term * multiplier
        loss = self.objective.compute_total(scaled_terms)
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        outputs = {f"gradients/{index}": gradient for index, gradient in enumerate(gradients)}
        return outputs | {f"terms/{name}": term.detach() for name, term in terms.items()}

    def _apply_gradients(self, inputs: Tensors) -> Tensors:
        gradients = list(select_by_prefix("gradients", inputs).values())
        self.optimiser.apply_gradients(gradients, inputs["learning_rate_factor"])
        return {}

    def state(self) -> Tensors:
        return add_key_prefix("optimiser", self.optimiser.get_state())
