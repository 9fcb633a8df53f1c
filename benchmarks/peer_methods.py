"""Baselines for a moving sample. Each returns frames at the case's `truth_times`."""

import warnings

import astra
import numpy as np
from scipy.interpolate import make_interp_spline

import dynrecon as dr
from benchmarks.cases import Case
from benchmarks.rock_case import RockCase

_PROXIMAL_SIGMA = 0.05  # affects the convergence rate, but not the fixed point


def reconstruct_astra_sirt(case: Case, window: float, iterations: float) -> np.ndarray:
    """Run non-negative SIRT on the `window` views nearest to each frame's time."""
    scan = case.simulate_scan()
    volume_geometry = dr.to_astra(case.volume)
    projector_type = "line_fanflat" if case.is_fan_beam else "linear"
    frames = []
    for time in case.truth_times:
        view_indices = np.argsort(np.abs(scan.times - time), kind="stable")[: round(window)]
        projection_geometry = dr.to_astra(scan.geometry, scan.angles[view_indices])
        projector = astra.create_projector(projector_type, projection_geometry, volume_geometry)
        sinogram = scan.projections[view_indices].astype(np.float32)
        frames.append(astra.OpTomo(projector).reconstruct("SIRT", sinogram, round(iterations), {"MinConstraint": 0}))
        astra.projector.delete(projector)
    return np.array(frames)


def reconstruct_tv(case: Case, alpha: float, gamma: float, frame_count: float) -> np.ndarray:
    """Run dynrecon's own space-time TV, whose weights are `alpha` in space and `gamma` in time."""
    method = dr.Grid(motion=False, frames=round(frame_count))
    objective = dr.Objective(alpha=alpha, gamma=gamma)
    with warnings.catch_warnings(action="ignore", category=dr.FitWarning):  # a search includes weights that underfit
        result = dr.reconstruct(
            case.simulate_scan(), method, volume=case.volume, objective=objective, device="cpu", progress=False
        )
    return result.image(case.truth_times)


def reconstruct_mace4d(
    case: Case | RockCase,
    overlap: float,
    snr: float,
    time_weight: float,
    sigma_x: float,
    iterations: float,
    frame_count: float = 25,
) -> np.ndarray:
    """Run MACE4D for `iterations`, or until an iteration changes the result by less than mbirtorch's default of 0.2%.

    Its dejitter filter is off: that requires many turns at a constant rate, with several frames in each.
    """
    with warnings.catch_warnings(action="ignore"):  # mbirtorch warns about thread counts and explicit parameters
        import mbirtorch

        scan = case.simulate_scan()
        geometry = scan.geometry
        pixel_size = case.volume.pixel_size  # mbirtorch's unit of length
        sinogram = (scan.projections.reshape(len(scan), -1, case.pixel_count) / pixel_size).astype("f4")
        row_count = sinogram.shape[1]
        pitch = geometry.pitch[-1] / pixel_size
        if isinstance(geometry, dr.FanBeam | dr.ConeBeam):
            source_detector = (geometry.source_origin + geometry.origin_detector) / pixel_size
            source_origin = geometry.source_origin / pixel_size
            model = mbirtorch.ConeBeamModel(
                sinogram.shape, scan.angles, source_detector, source_origin, compile_mode="off"
            )
        else:
            model = mbirtorch.ParallelBeamModel(sinogram.shape, scan.angles, compile_mode="off")
        model.set_params(delta_det_channel=pitch, delta_det_row=pitch if row_count > 1 else 1.0)
        model.set_params(delta_voxel=1.0, recon_shape=(case.pixel_count, case.pixel_count, row_count))
        # The default of 128 pixel subsets suits a GPU. Four subsets solve the same problem, much faster on a CPU.
        model.set_params(snr_db=20 * np.log10(snr), positivity_flag=True, partition_sequence=[2] * 999, verbose=0)

        # mbirtorch assigns views to frames by angle.
        angle_per_frame = len(scan) // round(frame_count) * np.median(np.abs(np.diff(scan.angles)))
        mace = mbirtorch.MACE4DModel(
            model, frames_per_rotation=2 * np.pi / angle_per_frame, frame_overlap_factor=overlap
        )
        mace.set_params(sigma_noise=_PROXIMAL_SIGMA, sigma_prox=_PROXIMAL_SIGMA, sigma_x=sigma_x)
        mace.set_params(nbr_weight_time=time_weight, dejitter=False, verbose=0)
        mace.set_params(rho_mann=0.8, prox_num_iterations=1, denoiser_warm_start=True)
        frames, log = mace.recon(sinogram, max_iterations=round(iterations), seed=0)
    last_entry = log["timing"][-1]
    print(f"MACE4D: iteration {last_entry['iteration']} changed {last_entry['consensus_change_pct']:.2f}%", flush=True)
    frame_times = [scan.times[view_slice].mean() for view_slice in mace.view_slices]
    frames = np.moveaxis(frames, -1, 1).reshape(len(frames), *case.volume.shape)
    return make_interp_spline(frame_times, frames, k=1)(case.truth_times.clip(frame_times[0], frame_times[-1]))
