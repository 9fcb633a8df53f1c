"""The prior that makes each lattice of a motion vanish where the data do not support it.

Its penalty is the logarithm of a node's amplitude, in units of that node's uncertainty, which follows from the noise
and from the template's slopes around the node. The amplitude includes the coarser lattices'. So it holds a static
region at 0, and barely acts on a region that moves.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, avg_pool3d

from dynrecon.models.template_model import TEMPLATE_BORDER, get_interior
from dynrecon.projection.warp import SplineAxis, apply_matrices
from dynrecon.scans.geometry import Volume
from dynrecon.solvers.template.level_setup import LevelSetup
from dynrecon.solvers.template.motion_hierarchy import MotionHierarchy

_SPARSITY_WEIGHT = 3.0  # in units of the negative log-likelihood
_RELAXATION_ONSETS = {False: 0.05, True: 0.5}  # of the last level; a change needs time to displace a false motion
_RELAXED_EXPONENT = 4
_AMPLITUDE_UNIT = 2.0  # uncertainties
_MIN_AMPLITUDE = 0.02
_SIGNIFICANT_AMPLITUDE = 0.5
_MAX_SLOPE_SAMPLE_COUNT = 1 << 20


class MotionSparsity:
    """Acts on the coarsest `lattice_count` lattices. The template `voxels` cover `volume`, and may change in place."""

    def __init__(
        self, hierarchy: MotionHierarchy, lattice_count: int, setup: LevelSetup, voxels: Tensor, volume: Volume
    ) -> None:
        plan = setup.plan
        noise = plan.voxel_noise
        onset = _RELAXATION_ONSETS[setup.expects_change] if setup.is_final else 1
        self._first_relaxed_step = onset * plan.step_count
        self._hierarchy = hierarchy
        self._parameters = [parameters.detach() for parameters in hierarchy.parameters[:lattice_count]]
        self._voxels = voxels
        self._stride = math.ceil((math.prod(volume.shape) / _MAX_SLOPE_SAMPLE_COUNT) ** (1 / volume.ndim))
        detail_size = 2 / plan.resolution
        # From a squared difference of voxels to the Fisher information on the displacement of one sample.
        self._information_scale = (self._stride * volume.pixel_size / detail_size) ** volume.ndim / (
            volume.ndim * (noise * volume.pixel_size) ** 2
        )
        self._weight = _SPARSITY_WEIGHT * noise**2 / float((2 * plan.volume.half_extent / detail_size).prod())
        self._evidence_ratios = voxels.new_full(
            (len(hierarchy.parameters[0]), *[1] * (voxels.ndim + 1)), setup.evidence_ratio
        )
        if hierarchy.signal is not None:
            self._evidence_ratios[-1] = 1  # a repeated motion cannot pass for shape
        self._squared_bases = []
        for cell_counts in hierarchy.cell_counts[:lattice_count]:
            axes = zip(volume.centres(), hierarchy.domain.half_extent, cell_counts, strict=True)
            positions = [
                (torch.from_numpy(x[:: self._stride] / half + 1) * count / 2, count) for x, half, count in axes
            ]
            self._squared_bases.append([SplineAxis.from_positions(*axis).basis.T.to(voxels) ** 2 for axis in positions])
        self.stiffnesses = [torch.zeros_like(parameters[:, :1]) for parameters in self._parameters]

    def _measure_nodes(self) -> list[tuple[Tensor, Tensor]]:
        """Return each lattice's inverse uncertainties, and its (rows, 1, *nodes) amplitudes in those units."""
        ndim = self._voxels.ndim
        centre = get_interior(self._voxels)[(slice(None, None, self._stride),) * ndim]
        squares = torch.zeros_like(centre)
        for axis in range(ndim):
            starts = [TEMPLATE_BORDER + (other == axis) for other in range(ndim)]
            shifted = self._voxels[tuple(slice(start, start - 2 * TEMPLATE_BORDER, self._stride) for start in starts)]
            squares += (shifted - centre).square()
        pool = avg_pool2d if ndim == 2 else avg_pool3d
        measurements = []
        for index, bases in enumerate(self._squared_bases):
            parameters = self._hierarchy.sum_parameters(self._parameters[: index + 1])
            precisions = (apply_matrices(squares, bases) * self._information_scale).sqrt()
            powers = self._hierarchy.compute_mean_squares(parameters)
            amplitudes = powers.sqrt() * precisions / (_AMPLITUDE_UNIT * self._evidence_ratios)
            if index:
                amplitudes = pool(amplitudes.square(), 3, 1, 1, count_include_pad=False).sqrt()
            else:  # the coarsest nodes are held or freed together, or else a shift would sag towards the outer ones
                amplitudes = amplitudes.amax(tuple(range(-ndim, 0)), keepdim=True)
            measurements.append((precisions, amplitudes))
        return measurements

    def update_stiffnesses(self, step_index: int) -> None:
        """Replace the penalty by the quadratic that has the same gradient.

        Late in the last level, it still holds what it has brought to 0, and no longer shrinks a slight motion.
        """
        is_relaxed = step_index >= self._first_relaxed_step
        for stiffness, (precisions, amplitudes) in zip(self.stiffnesses, self._measure_nodes(), strict=True):
            falloff = (amplitudes / _SIGNIFICANT_AMPLITUDE) ** _RELAXED_EXPONENT if is_relaxed else amplitudes
            stiffness.copy_(self._weight * precisions**2 / ((amplitudes + _MIN_AMPLITUDE) * (1 + falloff)))

    def add_gradients(self, gradients: list[Tensor], scale: float) -> None:
        """Add the gradient of `scale` times the penalty per voxel."""
        for gradient, parameters, stiffness in zip(gradients, self._parameters, self.stiffnesses, strict=False):
            gradient.addcmul_(parameters, stiffness, value=scale)

    def clear_insignificant(self) -> None:
        """Set each lattice to 0 that has no significant node. Adam's steps leave it near 0, and not at it."""
        for parameters, (_, amplitudes) in zip(self._parameters, self._measure_nodes(), strict=True):
            parameters *= amplitudes.flatten(1).amax(1).view(-1, *[1] * (parameters.ndim - 1)) > _SIGNIFICANT_AMPLITUDE
