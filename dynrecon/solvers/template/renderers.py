"""Renderers whose frames each have their own template."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from dynrecon.models.change import Change
from dynrecon.models.template_model import split_blocks
from dynrecon.projection.warp_renderer import WarpRenderer


@dataclass(frozen=True, eq=False)
class ChangeRenderer(WarpRenderer):
    """Applies `change` at each frame's time. `buffers` are two arrays like the template, and the second is 0."""

    times: Tensor
    change: Change
    change_gradients: Change
    buffers: Sequence[Tensor]

    def _iterate_templates(self, indices: slice) -> Iterator[tuple[slice, Tensor]]:
        for index, time in enumerate(self.times[indices]):
            self.change.apply(self.template, time, self.buffers[0])
            yield slice(index, index + 1), self.buffers[0]

    def _iterate_gradients(self, indices: slice) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for source, time in zip(self._iterate_templates(indices), self.times[indices], strict=True):
            yield *source, self.buffers[1]
            self.change.backpropagate(time, self.buffers[1], self.gradient, self.change_gradients)

    def render(self, indices: slice, frames: Tensor) -> None:
        self.warp.apply_each(self._iterate_templates(indices), self.coefficients[indices].detach(), frames)

    def backpropagate(self, indices: slice, frames: Tensor) -> Tensor:
        sources = self._iterate_gradients(indices)
        return self.warp.backpropagate_each(sources, self.coefficients[indices].detach(), frames)


@dataclass(frozen=True, eq=False)
class KeyframeRenderer(WarpRenderer):
    """`template` holds keyframes in a row, and the frames warp them in order, each at least once."""

    keyframe_indices: Sequence[int]

    def _iterate_gradients(self, indices: slice) -> Iterator[tuple[slice, Tensor, Tensor]]:
        keyframe_count = self.keyframe_indices[-1] + 1
        templates, gradients = (split_blocks(array, keyframe_count) for array in (self.template, self.gradient))
        stop = 0
        for keyframe_index, members in itertools.groupby(self.keyframe_indices[indices]):
            start = stop
            stop += len(list(members))
            yield slice(start, stop), templates[keyframe_index], gradients[keyframe_index]

    def render(self, indices: slice, frames: Tensor) -> None:
        sources = (source[:2] for source in self._iterate_gradients(indices))
        self.warp.apply_each(sources, self.coefficients[indices].detach(), frames)

    def backpropagate(self, indices: slice, frames: Tensor) -> Tensor:
        sources = self._iterate_gradients(indices)
        return self.warp.backpropagate_each(sources, self.coefficients[indices].detach(), frames)
