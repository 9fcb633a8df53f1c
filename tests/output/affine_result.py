"""Results whose motion is a known affine map, in millimetres and seconds."""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

import dynrecon as dr
from dynrecon.models.spline_motion import SplineMotion
from dynrecon.models.template_model import TemplateModel, add_border
from dynrecon.problem.units import Units

START_TIME = 10.0
END_TIME = 14.0
PIXEL_SIZE = 0.25
SHAPES = {2: (36, 40), 3: (18, 20, 24)}
SAMPLE_RADIUS = 0.7  # relative to the volume's half extent


def create_affine_result(shift, gradient=None, shape=None):
    """Return a textured ellipsoid whose material at X has moved by `gradient` X + `shift` at `END_TIME`.

    Both are along the image's axes.
    """
    ndim = len(shift)
    volume = dr.Volume(shape or SHAPES[ndim], PIXEL_SIZE)
    units = Units(float(volume.half_extent.max()), 0.5, END_TIME - START_TIME, START_TIME)
    scaled_volume = volume.scale_lengths(1 / units.length)
    texture = gaussian_filter(np.random.default_rng(0).standard_normal(volume.shape, np.float32), 1)
    axes = np.ix_(*(centres / half for centres, half in zip(volume.centres(), volume.half_extent, strict=True)))
    is_sample = sum(axis**2 for axis in axes) < SAMPLE_RADIUS**2
    voxels = torch.from_numpy(is_sample * (0.6 + 0.1 * texture / texture.std()))

    # The spline stores the offset of the inverse map. The coefficients -1, 0, 1, 2 make it proportional to time.
    inverse = np.linalg.inv(np.eye(ndim) + (0 if gradient is None else gradient))
    nodes = SplineMotion.create_at_rest(scaled_volume, torch.device("cpu")).get_node_positions().movedim(0, -1).numpy()
    offsets = np.moveaxis((nodes - np.array(shift) / units.length) @ inverse.T - nodes, -1, 0)
    coefficients = torch.from_numpy(np.multiply.outer([-1, 0, 1, 2], offsets)).float()
    motion = SplineMotion(scaled_volume, np.array([0.0, 1.0]), coefficients)

    conditions = {"times": [START_TIME, END_TIME], "columns": {"load (N)": [0, 80]}}
    return dr.Result(
        model=TemplateModel(scaled_volume, add_border(voxels), motion, conserves_mass=False, support=None),
        units=units,
        volume=volume,
        domain=volume,
        geometry=dr.ParallelBeam(volume.shape[:-2] + volume.shape[-1:], PIXEL_SIZE),
        times=np.linspace(START_TIME, END_TIME, 5),
        objective=dr.Objective(),
        history={"seconds": np.ones(1)},
        stop_reason=dr.StopReason.COMPLETED,
        noise=1e-3,
        residual_source=1e-3,
        held_out_error=None,
        choices={},
        settings={"view_count": 1000, "scan": {"length_unit": "mm", "time_unit": "s", "conditions": conditions}},
    )
