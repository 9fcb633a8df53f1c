"""The field solver for users' modules, which may have any parameters, mutable buffers and random layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dynrecon.models.custom_field_model import CustomFieldModel
from dynrecon.models.field_model import MOTION_NETWORK_NAMES
from dynrecon.networks.custom import isolate_random_state
from dynrecon.problem.problem import Problem
from dynrecon.solvers.mixed_optimiser import MixedOptimiser
from dynrecon.solvers.stochastic.field_solver import FieldSolver, TrainingConfig
from dynrecon.solvers.stochastic.solver import Tensors
from dynrecon.utils.errors import InputError
from dynrecon.utils.storage import add_key_prefix

_INITIAL_OUTPUT_PREFIX = "initial_outputs"
_OUTPUT_TOLERANCE = 1e-5  # allows for the rounding of other hardware


class CustomFieldSolver(FieldSolver):
    networks: CustomFieldModel

    def __init__(self, problem: Problem, networks: CustomFieldModel, config: TrainingConfig) -> None:
        # A CUDA graph cannot replay a module that has control flow or copies to the host.
        use_fused_kernels = config.use_fused_kernels and problem.device.type == "cpu"
        base_config = config._replace(use_soap=False, use_fused_kernels=use_fused_kernels)
        super().__init__(problem, problem.objective, networks, base_config)
        names = [name for name, _ in networks.iterate_named_matrices()]
        learning_rates = [
            config.motion_learning_rate if name in MOTION_NETWORK_NAMES else config.learning_rate for name in names
        ]
        weight_decays = [0.0 if name in networks.initial_outputs else networks.get_weight_decay(name) for name in names]
        self.optimiser = MixedOptimiser(self.parameters, learning_rates, weight_decays, config.use_soap)

    def step(self, index: int) -> Tensors:
        seed = int(np.random.SeedSequence([self.problem.seed, index]).generate_state(1)[0])
        with isolate_random_state(seed, self.problem.device):
            return super().step(index)

    def state(self) -> Tensors:
        buffers = add_key_prefix("buffers", dict(self.networks.networks.named_buffers()))
        return super().state() | buffers | add_key_prefix(_INITIAL_OUTPUT_PREFIX, self.networks.initial_outputs)

    def restore_state(self, step_count: int, arrays: Mapping[str, Any]) -> None:
        """Refuse the state of other modules, which the same factory returns if a value that it reads has changed."""
        shapes = {name: tuple(tensor.shape) for name, tensor in self.state().items()}
        has_same_shapes = shapes == {name: np.shape(array) for name, array in arrays.items()}
        if not has_same_shapes or not all(
            np.allclose(arrays[f"{_INITIAL_OUTPUT_PREFIX}/{name}"], output.cpu().numpy(), atol=_OUTPUT_TOLERANCE)
            for name, output in self.networks.initial_outputs.items()
        ):
            option_names = " or ".join(f"{name}_network" for name in self.networks.initial_outputs)
            raise InputError(
                f"The checkpoint is of another module than {option_names} now returns. Use another checkpoint path, "
                "or delete the file to restart the run. A factory must take its random numbers from torch."
            )
        super().restore_state(step_count, arrays)
