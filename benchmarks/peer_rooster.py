"""RTK's 4D ROOSTER, which is given the true phase of the repeated motion."""

import numpy as np
from scipy.interpolate import make_interp_spline

import dynrecon as dr
from benchmarks.peer_projectors import create_rtk_geometry, create_rtk_image
from benchmarks.rock_case import RockCase

_PHASE_DECIMALS = 2  # as in RTK's reader of signal files; views of equal phase share one interpolated volume


def reconstruct_rooster(
    case: RockCase, frame_count: float, gamma_space: float, gamma_time: float, iterations: float, cg_iterations: float
) -> np.ndarray:
    """Return frames at `case.truth_times`, interpolated linearly in phase between `frame_count` volumes."""
    import itk  # type: ignore[import-not-found, import-untyped, unused-ignore]
    from itk import RTK

    scan = case.simulate_scan()
    assert isinstance(scan.geometry, dr.ConeBeam)
    pixel_size = case.volume.pixel_size  # RTK's unit of length
    phases = case.rock.compute_phase(scan.times).round(_PHASE_DECIMALS) % 1
    order = np.argsort(phases, kind="stable")
    geometry = create_rtk_geometry(scan.geometry, scan.angles[order], pixel_size)
    projections = (scan.projections[order] / pixel_size).astype(np.float32)
    initial_volumes = np.zeros((round(frame_count), *case.volume.shape), np.float32)

    weights = RTK.SignalToInterpolationWeights.New()
    weights.SetSignal(phases[order].tolist())
    weights.SetNumberOfReconstructedFrames(len(initial_volumes))
    weights.Update()

    rooster = RTK.FourDROOSTERConeBeamReconstructionFilter[itk.Image[itk.F, 4], itk.Image[itk.F, 3]].New()
    rooster.SetInputVolumeSeries(create_rtk_image(initial_volumes, 1.0))
    rooster.SetInputProjectionStack(create_rtk_image(projections, scan.geometry.pitch[0] / pixel_size))
    rooster.SetGeometry(geometry)
    rooster.SetWeights(weights.GetOutput())
    rooster.SetSignal(phases[order].tolist())
    rooster.SetForwardProjectionFilter(rooster.ForwardProjectionType_FP_JOSEPH)
    rooster.SetBackProjectionFilter(rooster.BackProjectionType_BP_VOXELBASED)
    rooster.SetDisableDisplacedDetectorFilter(True)
    rooster.SetMainLoop_iterations(round(iterations))
    rooster.SetCG_iterations(round(cg_iterations))
    rooster.SetTV_iterations(10)
    rooster.SetGammaTVSpace(gamma_space)
    rooster.SetGammaTVTime(gamma_time)
    rooster.SetPerformPositivity(True)
    rooster.SetPerformTVSpatialDenoising(True)
    rooster.SetPerformTVTemporalDenoising(True)
    rooster.SetPerformMotionMask(False)
    rooster.Update()

    volumes = itk.array_from_image(rooster.GetOutput()).transpose(0, 2, 1, 3)
    cycle = np.concatenate([volumes, volumes[:1]])
    return make_interp_spline(np.linspace(0, 1, len(cycle)), cycle, k=1)(case.rock.compute_phase(case.truth_times))
