"""The signals of TRIDENT's tasks: from a directory of the papers' files, or else from scikit-image's sample data."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from skimage import data, io, transform, util

_PAPER_CREDIT = (
    "Chest slice: The Cancer Imaging Archive. Parrot: DIV2K. Baby, butterfly: Set5 (Bevilacqua et al.). "
    "Zebra, monarch, pepper: Set14 (Zeyde et al.). Bach: Sitzmann et al."
)
_FALLBACK_CREDIT = "Images: scikit-image's sample data."
_FALLBACK_IMAGES = {
    "chest": data.shepp_logan_phantom,
    "parrot": data.astronaut,
    "butterfly": data.chelsea,
    "baby": data.astronaut,
    "zebra": data.rocket,
    "monarch": data.chelsea,
    "pepper": data.coffee,
}


@dataclass(frozen=True)
class Signals:
    """`directory` contains NAME.png for each image, and gt_bach.wav. `reduction_factor` reduces every signal's size."""

    directory: Path | None
    reduction_factor: int = 1

    @property
    def credit(self) -> str:
        return _PAPER_CREDIT if self.directory else _FALLBACK_CREDIT

    def load_image(self, name: str, downscale_factor: int = 1) -> np.ndarray:
        """Return (rows, columns, channels) values from 0 to 1. The row and column counts are multiples of 4."""
        raw_image = io.imread(self.directory / f"{name}.png") if self.directory else _FALLBACK_IMAGES[name]()
        image = np.atleast_3d(util.img_as_float(raw_image))
        image = (image - image.min()) / np.ptp(image)
        factor = downscale_factor * self.reduction_factor
        row_count, column_count = (size - size % (4 * factor) for size in image.shape[:2])
        return transform.downscale_local_mean(image[:row_count, :column_count], (factor, factor, 1))

    def load_audio(self) -> np.ndarray:
        """Return samples with a peak of 1. The fallback is a synthetic arpeggio of four decaying notes."""
        if self.directory:
            samples = wavfile.read(self.directory / "gt_bach.wav")[1].astype(float)
        else:
            times = np.arange(11025)[:, None] / 44100
            harmonics = np.arange(1, 7)
            envelopes = np.exp(-4 * harmonics * times)
            notes = [np.sin(2 * np.pi * pitch * harmonics * times) * envelopes for pitch in (98, 147, 247, 220)]
            samples = np.concatenate(notes) @ (1 / harmonics)
        return samples[: len(samples) // self.reduction_factor**2] / np.abs(samples).max()

    @functools.cache  # noqa: B019 (there is one instance)
    def sample_voxels(self, near_surface: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres of about a million random voxels of 512³, and whether each is inside the ornament."""
        rng = np.random.default_rng(int(near_surface))
        candidate_count = (12 if near_surface else 1) * 10**6 // self.reduction_factor**3
        centres = (rng.integers(512, size=(candidate_count, 3)) + 0.5) / 256 - 1
        distances = compute_ornament_distance(centres)
        acceptance_probability = 0.02 + np.exp(-np.abs(distances) / 0.02) if near_surface else 1
        is_accepted = rng.random(candidate_count) < acceptance_probability
        return centres[is_accepted], distances[is_accepted] < 0


def compute_ornament_distance(points: np.ndarray) -> np.ndarray:
    """Return an approximate signed distance, negative inside, to a bored, rippled ball in a tilted, fluted torus."""
    x, y, z = np.moveaxis(points, -1, 0)
    ball = np.linalg.norm(points, axis=-1) - 0.5 - 0.04 * np.sin(14 * x) * np.sin(14 * y) * np.sin(14 * z)
    bored_ball = np.maximum(ball, 0.15 - np.hypot(x, z))
    tilted_y = 0.8 * y + 0.6 * z
    tilted_z = 0.8 * z - 0.6 * y
    radial_offset = np.hypot(x, tilted_y) - 0.72
    flutes = 0.03 * np.cos(5 * np.arctan2(tilted_z, radial_offset) + 7 * np.arctan2(tilted_y, x))
    torus = np.hypot(radial_offset, tilted_z) - 0.2 - flutes
    return np.minimum(bored_ball, torus)
