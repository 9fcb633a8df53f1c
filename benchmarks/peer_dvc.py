"""FDK for each turn, followed by spam's local digital volume correlation (DVC)."""

import contextlib
import io
import math
import multiprocessing

import numpy as np
from scipy import ndimage
from scipy.interpolate import RBFInterpolator

import dynrecon as dr
from benchmarks.errors import Estimate
from benchmarks.rock_case import RockCase

_CONVERGED_STATUS = 2
_MASK_MARGIN = 4  # pixels; the mask includes the sample's surface, but not the streaks in the air
_SPLINE_SAMPLE_SPACING = 2  # pixels


def reconstruct_turns(case: RockCase) -> np.ndarray:
    """Return the FDK reconstruction of the full turn around each of `case.truth_times`."""
    scan = case.simulate_scan()
    views_per_turn = round(2 * math.pi / (scan.angles[1] - scan.angles[0]))
    frames = []
    for time in case.truth_times:
        views = np.sort(np.argsort(np.abs(scan.times - time))[:views_per_turn])
        turn = dr.Scan(scan.projections[views], scan.angles[views], scan.times[views], scan.geometry)
        frames.append(dr.reconstruct(turn, dr.FDK(), volume=case.volume, progress=False).image([time])[0])
    return np.array(frames)


def correlate_frames(frames: np.ndarray, mask: np.ndarray, half_window: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the converged nodes in `mask` and their displacements in pixels, from the first frame to each later one.

    Windows overlap by half. Each starts from an affine registration of the whole frame, which starts from the last one.
    """
    import spam.DIC  # type: ignore[import-not-found, import-untyped, unused-ignore]

    multiprocessing.set_start_method("fork", force=True)  # spam's workers call closures
    nodes, _ = spam.DIC.makeGrid(mask.shape, half_window)
    nodes = nodes[mask[*nodes.T.astype(int)]]
    window_mask = ndimage.binary_dilation(mask, iterations=_MASK_MARGIN)
    centre = (np.array(mask.shape) - 1) / 2
    transform = np.eye(4)
    fields = []
    for frame in frames[1:]:
        with contextlib.redirect_stdout(io.StringIO()):  # spam prints progress bars and tables
            transform = spam.DIC.register(
                frames[0], frame, window_mask, PhiInit=transform, margin=2, deltaPhiMin=0.001
            )["Phi"]
            initial_field = spam.DIC.applyRegistrationToPoints(transform, centre, nodes, nProcesses=1)
            field, statuses, *_ = spam.DIC.ldic(
                frames[0],
                frame,
                nodes,
                np.full(3, half_window),
                processes=1,
                PhiField=initial_field,
                im1mask=window_mask,
                maskCoverage=0,
            )
        has_converged = statuses == _CONVERGED_STATUS
        fields.append((nodes[has_converged], field[has_converged, :3, 3]))
    return fields


def interpolate_nodes(nodes: np.ndarray, values: np.ndarray, size: int, smoothing: float) -> np.ndarray:
    """Return the (3, size, size, size) smoothing spline of the (n, 3) `values`. It reproduces any affine field."""
    axis = np.linspace(0, size - 1, size // _SPLINE_SAMPLE_SPACING)
    points = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), axis=-1)
    spline = RBFInterpolator(nodes, values, smoothing=smoothing, kernel="thin_plate_spline")
    samples = spline(points.reshape(-1, 3)).T.reshape(3, *points.shape[:-1])
    return np.array([ndimage.zoom(component, size / len(axis), order=1) for component in samples])


def measure_displacements(case: RockCase, blur: float, half_window: float, smoothing: float) -> Estimate:
    """Correlate the turns' frames after a Gaussian blur, whose sigma is `blur` pixels."""
    frames = ndimage.gaussian_filter(reconstruct_turns(case), blur, axes=(1, 2, 3))
    fields = correlate_frames(frames, case.interior_mask, round(half_window))
    displacements = [interpolate_nodes(nodes, values, case.pixel_count, smoothing) for nodes, values in fields]
    return Estimate(frames, np.array(displacements) * case.volume.pixel_size)
