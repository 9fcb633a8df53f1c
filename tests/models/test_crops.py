"""Every model shows on an off-centre volume what it shows in that part of a larger one."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

import dynrecon as dr
from dynrecon.models import template_model
from dynrecon.models.advection import Flow
from dynrecon.models.change import Change
from dynrecon.models.ensemble import EnsembleModel
from dynrecon.models.feature_grid_model import FeatureGridModel
from dynrecon.models.findings import measure_changes
from dynrecon.models.keyframe_model import KeyframeModel
from dynrecon.models.region_model import RegionModel
from dynrecon.models.spline_motion import SplineMotion
from dynrecon.models.template_model import TemplateModel, add_border
from dynrecon.models.tracking import compute_displacement
from dynrecon.models.warped_frames import WarpedFrames
from dynrecon.networks.feature_grid import FeatureGridArchitecture, FeatureGridNetwork

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "v1"
DOMAIN = dr.Volume((64, 64), 2 / 64)
WINDOWS = [(slice(5, 17), slice(40, 49)), (slice(33, 34), slice(52, 64))]


def make_random(*shape):
    return torch.from_numpy(np.random.default_rng(shape).random(shape, np.float32))


def make_motion():
    return SplineMotion(DOMAIN, np.array([0.0, 1.0]), 0.2 * make_random(4, 2, 9, 9) - 0.1)


def make_template():
    voxels, amounts, start_times = make_random(3, 64, 64)
    change = Change(*map(add_border, (amounts, start_times, start_times + 0.1)))
    return TemplateModel(DOMAIN, add_border(voxels), make_motion(), True, (make_random(64, 64) > 0.1).float(), change)


def make_keyframes():
    displacements = make_motion().coefficients[:2]
    return KeyframeModel(DOMAIN, DOMAIN, np.array([0, 0.6, 1]), make_random(3, 64, 64), displacements, True, None)


def make_frames():
    return dr.Frames(DOMAIN, np.array([0, 0.6, 1]), make_random(3, 64, 64), 0.1 * make_random(2, 2, 16, 16))


def make_feature_grid():
    network = FeatureGridNetwork(
        FeatureGridArchitecture((1.0, 1.0), (0.2, 0.1), 256, 2, 16, 1), torch.Generator().manual_seed(0)
    )
    return FeatureGridModel(network.requires_grad_(False), DOMAIN, make_motion(), False, None)


def make_region():
    inner_domain = dr.Volume((16, 16), 2 / 64, (-0.5, 0.5))
    lower, upper = inner_domain.bounds
    ramps = np.array([lower, lower + 0.1, upper - 0.1, upper])
    return RegionModel((make_keyframes(), make_template()), DOMAIN, inner_domain, ramps)


MODEL_FACTORIES = {
    "template": make_template,
    "keyframes": make_keyframes,
    "frames": make_frames,
    "feature_grid": make_feature_grid,
    "warped_frames": lambda: WarpedFrames(make_frames(), Flow(0.1 * make_random(4, 9, 9, 2), 0.25, 1), None),
    "ensemble": lambda: EnsembleModel((make_template(), make_frames()), (0.6, 0.4), 0),
    "region": make_region,
    "field": lambda: dr.load_result(RELEASED_DIRECTORY / "result_field.h5").model,
    "transport": lambda: dr.load_result(RELEASED_DIRECTORY / "result_transport.h5").model,
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
@torch.no_grad()
def test_off_centre_volume_shows_crop(name):
    model = MODEL_FACTORIES[name]()
    coarse_domain = DOMAIN.resampled(16)  # it sets the lattice on which a velocity is integrated
    renderers = [
        lambda volume: model.image(volume, 0.3),
        lambda volume: model.velocity(volume, 0.3),
        lambda volume: compute_displacement(model, coarse_domain, volume, 0.3, 0.5),
    ]
    if name in ("template", "keyframes", "region"):
        renderers.append(lambda volume: torch.stack(measure_changes(model, DOMAIN, volume)))
    for render in renderers:
        expected = render(DOMAIN)
        for window in WINDOWS:
            np.testing.assert_allclose(render(DOMAIN.crop(*window)), expected[..., *window], atol=1e-4)


@pytest.mark.parametrize("make_model", [make_template, make_keyframes])
def test_crop_allocates_only_its_part_of_the_template(make_model, monkeypatch):
    model = make_model()
    shapes = []
    allocate_template = template_model.allocate_template

    def record_allocation(shape, device):
        shapes.append(shape)
        return allocate_template(shape, device)

    monkeypatch.setattr(template_model, "allocate_template", record_allocation)
    model.image(DOMAIN.crop(*WINDOWS[0]), 0.3)
    assert np.max(shapes) < 32


def test_off_centre_frames_are_sampled_at_their_position():
    frames = make_frames()
    moved = copy.replace(frames, volume=DOMAIN.translate([0.5, -3]))
    points = make_random(20, 3)
    np.testing.assert_allclose(
        moved.sample_image(points + torch.tensor([0.5, -3, 0])), frames.sample_image(points), atol=1e-4
    )
