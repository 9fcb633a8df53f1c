"""The steps on a window of keyframes and their links, at one resolution."""

import math

import numpy as np
import torch
from torch import Tensor

from dynrecon.models.keyframe_model import KeyframeModel
from dynrecon.models.template_model import TEMPLATE_BORDER, CoordinateMap, fill_border, split_blocks
from dynrecon.objective.array_samples import SampleLattice
from dynrecon.projection.warp import Warp, allocate_template, apply_matrices
from dynrecon.solvers.base import Solver
from dynrecon.solvers.cuda_graph import Tensors
from dynrecon.solvers.stochastic.optimisers import Adam
from dynrecon.solvers.template.data_gradient import DataGradient
from dynrecon.solvers.template.keyframe_plan import plan_keyframe_batches
from dynrecon.solvers.template.lattice_terms import estimate_total_variation, evaluate_terms, select_lattice_terms
from dynrecon.solvers.template.layout import make_layout
from dynrecon.solvers.template.level_setup import LevelSetup
from dynrecon.solvers.template.motion_hierarchy import NestedLattices
from dynrecon.solvers.template.renderers import KeyframeRenderer
from dynrecon.solvers.template.schedule import plan_rate_factors
from dynrecon.solvers.template.voxel_optimiser import ADAM_BETAS, VoxelOptimiser
from dynrecon.utils.storage import add_key_prefix

_KEYFRAME_RATE = 0.03
_LINK_RATE = 0.1  # voxels
_FULL_RATE_CELL_COUNT = 4  # finer lattices take smaller steps
# Each keyframe also steps along the mean of all gradients, so that a static part converges as if it had all the views.
_SHARED_GAIN = 1.0
_STRENGTHS = {2: 1.0, 3: 0.45}  # of all penalties, by ndim: a voxel has more neighbours to inform it
# Relative to the prior of a single template.
_TV_RATIO = 1.3
_HESSIAN_RATIO = 1.5
_EDGE_RATIO = 0.25
_FLOW_RATIO = 1.5
_FLOW_SMOOTHING = 0.01
_FLOW_SCALE = 1.0  # the change above which the flow term grows logarithmically
_SHEAR_WEIGHT = 0.25  # in units of a voxel's noise
_SHEAR_SMOOTHING = 0.01
_SHEAR_SCALE = 0.4  # the gradient of a link above which its penalty grows logarithmically
_UNSTEADINESS_WEIGHT = 0.006
_UNSTEADINESS_SMOOTHING = 0.1  # voxels
_CHUNK_SIZES = {"cpu": 1 << 22, "cuda": 1 << 28}  # voxels of the links' frames that are held at a time


class KeyframeLevel(Solver):
    """Steps on a copy of the keyframes `window` of `model`. Each one's gradient is about as large as its error."""

    def __init__(self, setup: LevelSetup, model: KeyframeModel, window: range, has_motion: bool) -> None:
        problem = setup.problem
        plan = setup.plan
        self.steps = plan.step_count
        self._setup = setup
        self._model = model
        self._window = window
        self._strength = _STRENGTHS[plan.volume.ndim]
        self._has_motion = has_motion
        shape = [size + 2 * TEMPLATE_BORDER for size in model.volume.shape]
        shape[-2] *= len(window)
        self._voxels = allocate_template(shape, problem.device)
        self._blocks = split_blocks(self._voxels, len(window))
        self._keyframes = self._blocks[:, *[slice(TEMPLATE_BORDER, -TEMPLATE_BORDER)] * len(shape)]
        self._keyframes.copy_(model.voxels[window.start : window.stop])
        fill_border(self._blocks, len(shape))
        prior = setup.create_voxel_prior(model.volume.pixel_size)
        prior = prior._replace(
            tv_weight=prior.tv_weight * _TV_RATIO * self._strength,
            hessian_weight=prior.hessian_weight * _HESSIAN_RATIO * self._strength,
            edge_scale=prior.edge_scale * _EDGE_RATIO,
        )
        self._voxel_optimiser = VoxelOptimiser(self._voxels, prior, setup.min_value, len(window))

        self._times = model.times[window]
        durations = torch.from_numpy(np.diff(self._times) / np.diff(model.times).mean()).to(self._voxels)
        self._durations = durations.view(-1, *[1] * (len(shape) + 1))
        self._initial_velocities = model.displacements[window.start : window.stop - 1] / self._durations
        lattices = NestedLattices(model.domain, problem.device)
        lattice_count = lattices.cell_counts.index(model.lattice.cell_counts) + 1
        self._lattices = lattices
        self._parameters = lattices.allocate_parameters(len(window))[:lattice_count]  # row 0 is added to every link
        rates = [
            _LINK_RATE * plan.volume.pixel_size * min(1, _FULL_RATE_CELL_COUNT / max(counts)) ** 0.5
            for counts in lattices.cell_counts[:lattice_count]
        ]
        self._adam = Adam(self._parameters, rates, ADAM_BETAS)

        self._warp = Warp(model.lattice.get_axes(plan.volume.centres()))
        self._map_coordinates = CoordinateMap(model.lattice, model.volume, model.conserves_mass)
        self._voxel_count = float(np.prod(2 * plan.volume.half_extent / model.volume.pixel_size))
        self._data_scale = self._voxel_count / plan.data_curvature
        batches = plan_keyframe_batches(problem, model.times, window, setup.get_used_views(), setup.create_generator())
        self._batches = batches
        self._views = torch.from_numpy(batches.views).to(problem.device)
        self._view_weights = torch.from_numpy(batches.weights * self._data_scale).to(self._voxels)
        self._fractions = torch.from_numpy(batches.fractions).to(self._voxels).view(-1, *self._durations.shape[1:])
        self._rate_factors = torch.from_numpy(plan_rate_factors(self.steps)).to(self._voxels)
        self._data_gradient = DataGradient(
            problem, plan, make_layout(plan, 1), setup.source, len(batches.links), 1, setup.residual_sums
        )
        self._terms = select_lattice_terms(setup.objective)

    def _compose_velocities(self) -> Tensor:
        """Return each link's displacement in the mean time between keyframes."""
        total = self._lattices.sum_parameters(self._parameters)
        return self._initial_velocities + total[:1] + total[1:]

    def _create_renderer(self, offsets: Tensor, keyframe_indices: list[int]) -> KeyframeRenderer:
        gradient = self._voxel_optimiser.gradient
        return KeyframeRenderer(self._warp, self._map_coordinates(offsets), self._voxels, gradient, keyframe_indices)

    def step(self, index: int) -> Tensors:
        velocities = self._compose_velocities()
        displacements = velocities * self._durations
        renderer = self._create_renderer(
            self._fractions * displacements[self._batches.links], self._batches.keyframe_indices
        )
        gradient, data_term = self._data_gradient.accumulate(renderer, self._views[index], self._view_weights[index])
        flow_loss, flow_term = self._differentiate_flow_term(displacements)
        loss = (renderer.coefficients * gradient).sum() + flow_loss
        terms = {
            "data": data_term / self._data_scale / len(self._window),
            "tv_image": estimate_total_variation(
                self._blocks[index % len(self._window)], self._model.volume.pixel_size
            ),
            "flow": flow_term,
        }
        if self._setup.objective.extra_terms:
            loss = loss + self._voxel_count * self._evaluate_motion_prior(velocities)
        if self._terms:
            values = self._evaluate_lattice_terms(displacements)
            loss = loss + self._data_scale * len(self._window) * sum(t.weight * values[t.name] for t in self._terms)
            terms |= {name: value.detach() for name, value in values.items()}
        gradients = torch.autograd.grad(loss, self._parameters)
        self._setup.problem.ranks.all_average([self._voxel_optimiser.gradient, *gradients, *terms.values()])
        blocks = split_blocks(self._voxel_optimiser.gradient, len(self._window))
        blocks += _SHARED_GAIN * blocks.mean(0)
        self._voxel_optimiser.update(_KEYFRAME_RATE * self._rate_factors[index])
        self._setup.update_rings(self._rate_factors[index])
        if self._has_motion:
            self._adam.apply_gradients(gradients, self._rate_factors[index])
        return terms

    def _differentiate_flow_term(self, displacements: Tensor) -> tuple[Tensor, Tensor]:
        """Add to the keyframes' gradient. Return a loss that has the term's gradient for the links, and the term."""
        setup = self._setup
        offsets = torch.stack([-displacements, displacements], 1).flatten(0, 1) / 2
        renderer = self._create_renderer(offsets, [(index + 1) // 2 for index in range(len(offsets))])
        frame_size = math.prod(self._warp.shape)
        weight = (
            self._strength
            * _FLOW_RATIO
            * setup.get_flow_weight(len(self._model.times))
            * self._voxel_count
            / frame_size
        )
        chunk_size = 2 * max(1, _CHUNK_SIZES[offsets.device.type] // (2 * frame_size))
        gradients = []
        flow_term = offsets.new_zeros(())
        for start in range(0, len(offsets), chunk_size):
            indices = slice(start, start + chunk_size)
            frames = self._warp.allocate_frames(len(offsets[indices]))
            renderer.render(indices, frames)
            changes = frames[1::2].sub_(frames[::2])
            magnitudes = torch.abs(changes, out=frames[::2])
            flow_term += magnitudes.sum() / frame_size
            magnitudes.addcmul_(changes, changes, value=1 / _FLOW_SCALE).add_(_FLOW_SMOOTHING)
            torch.neg(changes.div_(magnitudes).mul_(weight), out=frames[::2])
            gradients.append(renderer.backpropagate(indices, frames))
        return (renderer.coefficients * torch.cat(gradients)).sum(), flow_term

    def _evaluate_motion_prior(self, velocities: Tensor) -> Tensor:
        """Return the penalty per voxel on the velocity's gradient, which lets parts slide, and on its change."""
        plan = self._setup.plan
        spacings = 2 * self._model.domain.half_extent / self._model.lattice.cell_counts
        corner_slices: list[slice] = [slice(-1)] * len(spacings)
        corner = velocities[:, :, *corner_slices]
        squares = velocities.new_tensor(_SHEAR_SMOOTHING**2)
        for axis, spacing in enumerate(spacings):
            slices: list[slice] = [slice(1, None) if other == axis else slice(-1) for other in range(len(spacings))]
            shifted = velocities[:, :, *slices]
            squares = squares + (shifted - corner).square().sum(1) / spacing**2
        shear = _SHEAR_SCALE * (squares.sqrt() / _SHEAR_SCALE).log1p().flatten(1).mean(1).sum()
        accelerations = velocities.diff(dim=0) / plan.volume.pixel_size
        unsteadiness = (accelerations.square().sum(1) + _UNSTEADINESS_SMOOTHING**2).sqrt().flatten(1).mean(1).sum()
        return self._strength * plan.voxel_noise * (_SHEAR_WEIGHT * shear + _UNSTEADINESS_WEIGHT * unsteadiness)

    def _evaluate_lattice_terms(self, displacements: Tensor) -> Tensors:
        """Return the terms that have no fused form. Their backward pass also adds to the keyframes' gradient."""
        offsets = 0 * torch.cat([displacements[:1], displacements])
        images = self._create_renderer(offsets, list(range(len(offsets)))).render_differentiably()
        velocities = displacements / torch.from_numpy(np.diff(self._times)).to(offsets).view_as(self._durations)
        velocities = apply_matrices(velocities, [axis.basis for axis in self._warp.axes])
        lattice = SampleLattice(self._times, self._setup.plan.volume.pixel_size)
        return evaluate_terms(self._terms, lattice, images, velocities)

    @torch.no_grad()
    def store_keyframes(self, indices: range) -> None:
        """Write the keyframes at `indices` in the model, which extend to the window's end, and their links to it."""
        offset = indices.start - self._window.start
        self._model.voxels[indices.start : indices.stop] = self._keyframes[offset:]
        displacements = self._compose_velocities() * self._durations
        self._model.displacements[indices.start : indices.stop - 1] = displacements[offset:]

    def state(self) -> Tensors:
        state = self._voxel_optimiser.get_state() | add_key_prefix("motion", self._adam.get_state())
        return state | {"voxels": self._voxels, "initial_velocities": self._initial_velocities}
