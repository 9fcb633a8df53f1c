"""The simulated scans of `dynrecon demo`."""

from typing import NamedTuple

import numpy as np

import dynrecon as dr
import phantoms
from dynrecon.utils.validation import validate_integer
from phantoms.rock import DETECTOR_DISTANCE, SOURCE_DISTANCE, Rock

_SQUARES_VIEW_COUNT = 100
_ROCK_SCORE_TIMES = 0.1, 0.5, 0.9


class DemoSample(NamedTuple):
    description: str
    scan: dr.Scan
    volume: dr.Volume
    score_times: np.ndarray
    true_frames: np.ndarray  # at `score_times`, with a peak of about 1

    def compute_psnr(self, result: dr.Result) -> float:
        return -10 * np.log10(np.mean((result.image(self.score_times) - self.true_frames) ** 2))


def simulate_squares(size: int, seed: int) -> DemoSample:
    phantom = phantoms.two_squares()
    times = np.linspace(0, 1, _SQUARES_VIEW_COUNT)
    volume = dr.Volume((size, size), 2 / size)
    geometry = dr.FanBeam(cells=size, cell_size=3.5 / size, source_origin=3.0, origin_detector=2.0)
    scan = dr.simulate(phantom, geometry, "random", times, noise=0.01, seed=seed)
    return DemoSample("Two squares", scan, volume, times, phantom.image(times, volume))


def simulate_rock(size: int, seed: int) -> DemoSample:
    rock = Rock("squeeze", size, ndim=3, seed=validate_integer("seed", seed, min_value=0))
    geometry = dr.ConeBeam((size, size), rock.get_cell_size(is_divergent=True), SOURCE_DISTANCE, DETECTOR_DISTANCE)
    projections = rock.simulate_projections(is_divergent=True)
    scan = dr.Scan(projections, rock.angles, rock.times, geometry, about={"length_unit": "mm", "time_unit": "min"})
    true_frames = np.stack([rock.render_image(time) for time in _ROCK_SCORE_TIMES])
    return DemoSample("A rock", scan, dr.Volume(rock.shape, rock.pixel_size), np.array(_ROCK_SCORE_TIMES), true_frames)
