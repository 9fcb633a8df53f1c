"""The stochastic solver that fits a `FieldModel` to a scan."""

import math
from typing import NamedTuple

import torch

from dynrecon.models.field_model import MOTION_NETWORK_NAMES, FieldModel
from dynrecon.objective.field_samples import evaluate_field_terms
from dynrecon.objective.sampled import Collocation, Spacing, Velocity, estimate_terms_by_differences
from dynrecon.objective.terms import Objective
from dynrecon.problem.problem import Problem
from dynrecon.projection.rendering import Field
from dynrecon.solvers.stochastic.batches import BatchSampler, FrameBatchSampler, RayBatchSampler
from dynrecon.solvers.stochastic.edges import EDGE_SAMPLE_FRACTION, EdgeMap
from dynrecon.solvers.stochastic.optimisers import Adam, Soap
from dynrecon.solvers.stochastic.solver import WEIGHT_MULTIPLIER_PREFIX, StochasticSolver, Tensors
from dynrecon.solvers.stochastic.warm_start import fit_initial_model
from dynrecon.utils.errors import InputError
from dynrecon.utils.memory import check_memory, get_free_memory

_MAX_POINTS_PER_BLOCK = 1 << 18
_MAX_STEPS_PER_BLOCK = 50
_SUPPORT_POINT_COUNT = 1024  # per step
_USER_TERM_SUBSAMPLING_FACTOR = 2  # with finite differences, users' terms use 1 in 2 collocation points

# The regression onto `Problem.initial`.
_WARM_START_STEP_RATIO = 0.125  # relative to the run's step count
_MIN_WARM_START_STEP_COUNT = 120
_WARM_START_SCHEDULE_OFFSET = 0.8  # the early schedule would blur the image again

_MAX_EDGE_MAP_UPDATE_INTERVAL = 150  # steps, before rounding up to a multiple of the block size
_SHORT_RUN_EDGE_MAP_UPDATE_COUNT = 12
_MAX_EDGE_MAP_CELL_COUNT = {2: 128, 3: 32}  # along the longest axis, by ndim
_EDGE_MAP_INTERVAL_COUNT = {2: 32, 3: 16}  # by ndim

_BYTES_PER_ACTIVATION = 16
_MIN_GPU_RAY_COUNT = 16
_MAX_GPU_RAY_COUNT_FACTOR = 32  # relative to the configured ray count
_GPU_EPOCH_COUNT = 4  # the number of passes over the scan above which a GPU's batch size is not increased

# The multipliers decay geometrically to 1 over the first half of the run.
_INITIAL_WEIGHT_MULTIPLIERS = {
    "tv_image": 9.0,
    "flow": 3.0,
    "tv_velocity": 3.0,
    "edge_tv_velocity": 3.0,
    "local_shear": 3.0,
    "jerk": 3.0,
}
_INITIAL_USER_TERM_MULTIPLIER = 3.0  # keeps the ratio to the flow term


class TrainingConfig(NamedTuple):
    """The hyperparameters of a `FieldSolver`."""

    step_count: int
    ray_count: int  # per step, over all ranks
    sample_count: int  # per ray
    frame_count: int | None  # per step; None selects batches of rays
    collocation_point_count: int  # collocation points per step, over all ranks
    spacing: Spacing
    use_autograd: bool  # False selects finite differences
    use_soap: bool  # False selects Adam
    learning_rate: float
    motion_learning_rate: float  # the learning rate of the networks in `MOTION_NETWORK_NAMES`
    use_schedule: bool  # varies the learning rate, term weights and sample count during the run
    use_fused_kernels: bool  # enables fused kernels on the CPU, and CUDA graphs on a GPU
    schedule_offset: float = 0.0  # the fraction of the schedule to skip, for pretrained networks
    projector_name: str | None = None  # a key of `PROJECTORS`, for batches of frames


def _create_edge_map(problem: Problem, initial_edge_map: EdgeMap | None) -> EdgeMap:
    ndim = problem.volume.ndim
    cell_count = min(math.ceil(problem.resolution), _MAX_EDGE_MAP_CELL_COUNT[ndim])
    interval_count = 1 if problem.is_static else _EDGE_MAP_INTERVAL_COUNT[ndim]
    edge_map = EdgeMap(problem.volume.resampled(cell_count), interval_count, problem.device)
    if initial_edge_map is not None:
        edge_map.edge_strength.copy_(initial_edge_map.edge_strength)
        edge_map.activity.copy_(initial_edge_map.activity)
    return edge_map


class FieldSolver(StochasticSolver):
    has_pretrained_motion = False  # True keeps the motion in a warm start

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        networks: FieldModel,
        config: TrainingConfig,
        initial_edge_map: EdgeMap | None = None,
    ) -> None:
        self.networks = networks
        if problem.initial is not None:
            config = config._replace(schedule_offset=max(config.schedule_offset, _WARM_START_SCHEDULE_OFFSET))
        self.config = config
        user_terms = objective.get_user_terms()
        if user_terms and not config.collocation_point_count:
            raise InputError(f"sampling_rate is 0, so the term {user_terms[0].name!r} would not be evaluated.")
        self.edge_map = _create_edge_map(problem, initial_edge_map)
        self.collocation_point_count = math.ceil(config.collocation_point_count / problem.ranks.size)
        ray_count = self._select_ray_count(problem)
        problem.ranks.run_on_each(lambda: self._check_step_memory(problem, ray_count))
        self.batch_sampler: BatchSampler = (
            FrameBatchSampler(problem, config.frame_count, config.projector_name)
            if config.frame_count
            else RayBatchSampler(
                problem, self.edge_map, config.step_count, ray_count, config.sample_count, config.use_schedule
            )
        )

        network_names, matrices = zip(*networks.iterate_named_matrices(), strict=True)
        learning_rates = [
            config.motion_learning_rate if name in MOTION_NETWORK_NAMES else config.learning_rate
            for name in network_names
        ]
        optimiser = (
            Soap(matrices, learning_rates, networks.weight_decay) if config.use_soap else Adam(matrices, learning_rates)
        )
        points_per_step = ray_count * config.sample_count + self.collocation_point_count
        block_size = max(1, min(_MAX_STEPS_PER_BLOCK, config.step_count, _MAX_POINTS_PER_BLOCK // points_per_step))
        super().__init__(
            problem,
            objective,
            matrices,
            optimiser,
            config.step_count,
            block_size=block_size,
            # A user's term may have control flow or copies to the host, which a graph cannot replay.
            use_cuda_graphs=config.use_fused_kernels and not config.frame_count and not user_terms,
        )
        update_interval = min(_MAX_EDGE_MAP_UPDATE_INTERVAL, self.steps / _SHORT_RUN_EDGE_MAP_UPDATE_COUNT)
        self.edge_map_update_interval = block_size * math.ceil(update_interval / block_size)

    def _estimate_bytes_per_point(self) -> int:
        architecture = self.networks.architectures["image"]
        return _BYTES_PER_ACTIVATION * (architecture.width * architecture.depth + architecture.feature_count)

    def _select_ray_count(self, problem: Problem) -> int:
        """Return the rays per step and rank. Ranks must agree on it, because it sets when they communicate."""
        return min(problem.ranks.all_gather(self._compute_max_ray_count(problem)))

    def _compute_max_ray_count(self, problem: Problem) -> int:
        """Return this rank's limit. On a GPU a larger batch takes no longer, so only memory limits it."""
        config = self.config
        ray_count = math.ceil(config.ray_count / problem.ranks.size)
        if problem.device.type != "cuda" or not config.use_schedule:
            return ray_count
        memory_limit = get_free_memory(problem.device) / 2 / (self._estimate_bytes_per_point() * config.sample_count)
        epoch_limit = _GPU_EPOCH_COUNT * problem.ray_count / config.step_count / problem.ranks.size
        target_ray_count = min(max(ray_count, epoch_limit), _MAX_GPU_RAY_COUNT_FACTOR * ray_count)
        return max(_MIN_GPU_RAY_COUNT, int(min(target_ray_count, memory_limit)))

    def _check_step_memory(self, problem: Problem, ray_count: int) -> None:
        config = self.config
        if config.frame_count:
            data_point_count = config.frame_count * math.prod(problem.volume.shape)
            projection_bytes = torch.float32.itemsize * problem.size
        else:
            data_point_count = ray_count * config.sample_count
            projection_bytes = 0
        point_count = data_point_count + 4 * self.collocation_point_count  # about 4 evaluations per collocation point
        required_bytes = self._estimate_bytes_per_point() * point_count + projection_bytes
        check_memory(problem.device, required_bytes, "A step", "Use smaller batches, or a lower sampling rate.")

    def prepare_block(self, start_index: int) -> None:
        config = self.config
        is_warm_start = start_index == 0 and self.problem.initial is not None
        if is_warm_start:
            step_count = max(_MIN_WARM_START_STEP_COUNT, round(_WARM_START_STEP_RATIO * self.steps))
            fit_initial_model(
                self.problem,
                self.networks,
                self.optimiser,
                step_count,
                config.use_fused_kernels,
                keep_motion=self.has_pretrained_motion,
            )
        has_edge_terms = bool(self.objective.edge_beta or self.objective.coherence or self.objective.get_user_terms())
        uses_edge_map = has_edge_terms or not config.frame_count
        if uses_edge_map and (start_index > 0 or is_warm_start) and start_index % self.edge_map_update_interval == 0:
            with torch.no_grad():
                image, _ = self.networks.get_fields(config.use_fused_kernels)
                self.edge_map.update_from_image(image)
            # Ranks on different hardware round differently, so their parameters diverge.
            self.problem.ranks.all_average(self.optimiser.parameters)

    def sample_block(self, progress: float, generator: torch.Generator) -> Tensors:
        config = self.config
        progress = config.schedule_offset + (1 - config.schedule_offset) * progress
        batches = self.batch_sampler.sample_batches(self.block_size, progress, generator)
        if self.collocation_point_count:
            edge_fraction = 0 if config.frame_count else EDGE_SAMPLE_FRACTION
            collocation = self.edge_map.sample_collocation(
                self.block_size, self.collocation_point_count, generator, edge_fraction
            )
            batches |= collocation._asdict()
        if self.networks.support is not None:
            uniform_collocation = self.edge_map.sample_collocation(self.block_size, _SUPPORT_POINT_COUNT, generator, 0)
            batches["support_points"] = uniform_collocation.points
        if config.use_schedule:
            ones = torch.ones(self.block_size, dtype=torch.float32, device=self.problem.device)
            exponent = max(0, 1 - 2 * progress)
            user_multipliers = {term.name: _INITIAL_USER_TERM_MULTIPLIER for term in self.objective.get_user_terms()}
            for term_name, multiplier in (_INITIAL_WEIGHT_MULTIPLIERS | user_multipliers).items():
                batches[WEIGHT_MULTIPLIER_PREFIX + term_name] = ones * multiplier**exponent
        return batches

    def estimate_data_terms(self, image: Field, batch: Tensors) -> Tensors:
        """Return the "data" term and, if there is a support, the "outside" penalty.

        The support is not applied as a mask: its boundary would replace the sample's, which would then not be learnt.
        """
        terms = {"data": self.batch_sampler.estimate_data_term(image, batch)}
        if self.networks.support is not None:
            points = batch["support_points"]
            terms["outside"] = (image(points) * (1 - self.networks.sample_support(points))).mean()
        return terms

    def estimate_terms(self, batch: Tensors) -> Tensors:
        config = self.config
        image, velocity = self.networks.get_fields(config.use_fused_kernels)
        terms = self.estimate_data_terms(image, batch)
        if not self.collocation_point_count:
            return terms
        collocation = Collocation.from_batch(batch)
        if config.use_autograd:
            return terms | self._estimate_terms_by_autograd(collocation)
        enabled_terms = self.objective.get_term_weights()
        terms |= estimate_terms_by_differences(
            image, velocity, collocation, config.spacing, enabled_terms, self.objective.conserves_mass
        )
        return terms | self.estimate_user_terms(image, velocity, collocation)

    def _estimate_terms_by_autograd(self, collocation: Collocation) -> Tensors:
        image, velocity = self.networks.get_fields(use_fused_kernels=False)  # those have no second derivatives
        terms = [term for term in self.objective.get_builtin_terms() if velocity is not None or term.name == "tv_image"]
        return evaluate_field_terms([*terms, *self.objective.get_user_terms()], image, velocity, collocation, None)

    def estimate_user_terms(self, image: Field, velocity: Velocity | None, collocation: Collocation) -> Tensors:
        """Estimate the user's terms by finite differences."""
        terms = self.objective.get_user_terms()
        if not terms:
            return {}
        subset = collocation.subsample_points(_USER_TERM_SUBSAMPLING_FACTOR)
        return evaluate_field_terms(terms, image, velocity, subset, self.config.spacing)

    def get_learning_rate_factor(self, step_index: int) -> float:
        return super().get_learning_rate_factor(step_index) if self.config.use_schedule else 1.0

    def state(self) -> Tensors:
        return super().state() | {"edges": self.edge_map.edge_strength, "activity": self.edge_map.activity}

    def model(self) -> FieldModel:
        return self.networks.copy_frozen()
