"""The fit of several keyframes, from level to level and from window to window."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dynrecon.models.keyframe_model import KeyframeModel, allocate_keyframes
from dynrecon.models.template_model import add_border, get_interior, resample_voxels
from dynrecon.problem.model_protocol import Model
from dynrecon.scans.geometry import Floats
from dynrecon.solvers.template.keyframe_level import KeyframeLevel
from dynrecon.solvers.template.keyframe_plan import plan_windows
from dynrecon.solvers.template.level_setup import LevelSetup
from dynrecon.solvers.template.motion_hierarchy import NestedLattices


class KeyframeFit:
    """A keyframe at each of `times`. Without `has_motion`, their links are 0."""

    def __init__(self, times: Floats, has_motion: bool) -> None:
        self._times = times
        self._has_motion = has_motion
        self._model: KeyframeModel | None = None
        self._running: tuple[KeyframeLevel, range] | None = None

    def get_model(self) -> KeyframeModel:
        """Return the model, whose arrays the later steps modify."""
        assert self._model is not None
        if self._running is not None:
            level, kept_indices = self._running
            level.store_keyframes(kept_indices)
        return self._model

    def get_state(self) -> dict[str, Tensor]:
        return {} if self._model is None else {"voxels": self._model.voxels, "motion": self._model.displacements}

    @torch.no_grad()
    def _start_model(self, setup: LevelSetup) -> KeyframeModel:
        problem = setup.problem
        plan = setup.plan
        volume = plan.volume.resampled(round(plan.oversampling * max(plan.volume.shape)))
        lattices = NestedLattices(problem.volume, problem.device)
        lattice_count = lattices.count_levels(plan.volume) if self._has_motion else 1
        parameters = lattices.allocate_parameters(len(self._times) - 1)[:lattice_count]
        voxels = allocate_keyframes(len(self._times), volume)
        if (previous := self._model) is not None:
            parameters[lattices.cell_counts.index(previous.lattice.cell_counts)].copy_(previous.displacements)
            for keyframe, source in zip(voxels, previous.voxels, strict=True):
                keyframe.copy_(get_interior(resample_voxels(add_border(source), previous.volume, volume)))
        displacements = lattices.sum_parameters(parameters).detach()
        conserves_mass = setup.objective.conserves_mass
        return KeyframeModel(
            volume, problem.volume, self._times, voxels, displacements, conserves_mass, problem.support
        )

    def iterate_levels(self, setup: LevelSetup, window_size: int) -> Iterator[KeyframeLevel]:
        """Yield a level for each window of keyframes. The caller runs each before it takes the next."""
        self._model = self._start_model(setup)
        for window, kept_indices in plan_windows(len(self._times), window_size):
            self._running = KeyframeLevel(setup, self._model, window, self._has_motion), kept_indices
            yield self._running[0]
            self.get_model()
            self._running = None

    @torch.no_grad()
    def initialise_from_model(self, initial: Model, setup: LevelSetup) -> None:
        """Replace the keyframes with the images of `initial`."""
        self._model = self._start_model(setup)
        for keyframe, time in zip(self._model.voxels, self._times.tolist(), strict=True):
            keyframe.copy_(initial.image(self._model.volume, time).clamp_min(setup.min_value))
