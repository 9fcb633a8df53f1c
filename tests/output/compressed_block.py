"""A result with a known model: a textured block that is compressed along the first axis, and partly brightens."""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

import dynrecon as dr
from dynrecon.models.change import Change
from dynrecon.models.spline_motion import SplineMotion
from dynrecon.models.template_model import TemplateModel, add_border
from dynrecon.problem.units import Units

PIXEL_SIZE = 0.5
START_TIME = 10.0
END_TIME = 30.0
CHANGE_TIME = 22.0
_UNITS = Units(length=7.0, attenuation=0.1, duration=END_TIME - START_TIME, start=START_TIME)
_SHAPE = 20, 24, 28
_COMPRESSION = 0.15
_AIR_WIDTH = 4  # pixels


def get_stretch(time):
    """Return the block's length along the first axis, relative to that at the start."""
    return 1 / (1 + _COMPRESSION * (time - START_TIME) / _UNITS.duration)


def create_compressed_block(ndim, **scan_metadata):
    """The part that brightens is where the last coordinate is above 2."""
    volume = dr.Volume(_SHAPE[-ndim:], PIXEL_SIZE)
    domain = volume.scale_lengths(1 / _UNITS.length)
    noise = np.random.default_rng(0).normal(size=np.subtract(volume.shape, 2 * _AIR_WIDTH))
    voxels = np.pad(np.where(gaussian_filter(noise, 1) > 0, 1.0, 0.5), _AIR_WIDTH)
    amounts = 0.3 * (voxels > 0) * (volume.centres()[-1] > 2)
    change_times = np.full(volume.shape, (CHANGE_TIME - START_TIME) / _UNITS.duration)
    arrays = [voxels, amounts, change_times - 0.01, change_times + 0.01]
    template, *change = (add_border(torch.from_numpy(array).float()) for array in arrays)
    motion = SplineMotion.create_at_rest(domain, torch.device("cpu"))
    for coefficients, node_time in zip(motion.coefficients, [-1, 0, 1, 2], strict=True):
        coefficients[0] = _COMPRESSION * node_time * motion.get_node_positions()[0]
    return dr.Result(
        model=TemplateModel(domain, template, motion, False, None, Change(*change)),
        units=_UNITS,
        volume=volume,
        domain=volume,
        geometry=dr.ParallelBeam(28 if ndim == 2 else (20, 28), PIXEL_SIZE),
        times=np.linspace(START_TIME, END_TIME, 5),
        objective=dr.Objective(),
        history={"step": np.zeros(1), "seconds": np.zeros(1)},
        stop_reason=next(iter(dr.StopReason)),
        noise=0.001,
        residual_source=0.001,
        held_out_error=None,
        choices={},
        settings={"view_count": 500, "scan": {"length_unit": "mm", "time_unit": "s"} | scan_metadata},
    )
