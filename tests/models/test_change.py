"""The kernels of a change in place, against its definition in torch."""

import pytest
import torch

from dynrecon.models.change import Change
from dynrecon.projection.warp import allocate_template


@pytest.mark.parametrize("shape", [(7, 9), (5, 6, 19)])
@pytest.mark.parametrize("time", [0.0, 0.45, 1.0])
def test_kernels_match_autograd(shape, time):
    voxels, amounts, starts, durations, incoming = torch.rand(5, *shape, generator=torch.Generator().manual_seed(0))
    parameters = [array.clone().requires_grad_() for array in (voxels, amounts - 0.5, starts, starts + 0.1 + durations)]
    expected = Change(*parameters[1:]).apply_reference(parameters[0], torch.tensor(time))
    expected_gradients = torch.autograd.grad(expected, parameters, incoming)

    cpu = torch.device("cpu")
    voxels, *arrays, incoming = (
        allocate_template(shape, cpu).copy_(array.detach()) for array in (*parameters, incoming)
    )
    actual, *gradients = (allocate_template(shape, cpu) for _ in range(5))
    Change(*arrays).apply(voxels, torch.tensor(time), actual)
    Change(*arrays).backpropagate(torch.tensor(time), incoming, gradients[0], Change(*gradients[1:]))

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(tuple(gradients), expected_gradients)
    assert not incoming.any()
