"""Other packages' cone-beam projectors on the CPU. Lengths are in voxels, and the volume and detector are square."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import dynrecon as dr


class ProjectorPair(NamedTuple):
    """Operators on arrays in a package's own axis order. `image_axes` transposes a (z, y, x) image into that order."""

    project: Callable[[np.ndarray], np.ndarray]
    backproject: Callable[[np.ndarray], np.ndarray]
    image_axes: tuple[int, int, int] = (0, 1, 2)


def create_mbirtorch_pair(geometry: dr.ConeBeam, angles: np.ndarray, size: int) -> ProjectorPair:
    """Return mbirtorch's defaults: compiled kernels, which skip the voxels outside the inscribed cylinder."""
    with warnings.catch_warnings(action="ignore"):  # mbirtorch warns about thread counts and explicit parameters
        import mbirtorch

        source_detector = geometry.source_origin + geometry.origin_detector
        model = mbirtorch.ConeBeamModel((len(angles), size, size), angles, source_detector, geometry.source_origin)
        model.configure_devices(devices=["cpu"])
        model.set_params(delta_det_channel=geometry.cell_size, delta_det_row=geometry.cell_size)
        model.set_params(delta_voxel=1.0, recon_shape=(size,) * 3, verbose=0)
    return ProjectorPair(model.forward_project, model.back_project, (1, 2, 0))


def create_rtk_geometry(geometry: dr.ConeBeam, angles: np.ndarray, pixel_size: float = 1.0) -> Any:
    """Return RTK's geometry with lengths in units of `pixel_size`, and limit ITK to one thread."""
    import itk  # type: ignore[import-not-found, import-untyped, unused-ignore]
    from itk import RTK

    itk.MultiThreaderBase.SetGlobalMaximumNumberOfThreads(1)
    itk.MultiThreaderBase.SetGlobalDefaultNumberOfThreads(1)
    rtk_geometry = RTK.ThreeDCircularProjectionGeometry.New()
    source_detector = geometry.source_origin + geometry.origin_detector
    for angle in np.degrees(angles):
        rtk_geometry.AddProjection(geometry.source_origin / pixel_size, source_detector / pixel_size, angle)
    return rtk_geometry


def create_rtk_image(array: np.ndarray, spacing: float) -> Any:
    """Return an ITK view of `array`, centred on the origin if it is as long on every axis as on its last."""
    import itk

    image = itk.image_view_from_array(array)
    image.SetSpacing([spacing] * array.ndim)
    image.SetOrigin([-(array.shape[-1] - 1) / 2 * spacing] * array.ndim)
    return image


def create_rtk_pair(geometry: dr.ConeBeam, angles: np.ndarray, size: int, backprojector_name: str) -> ProjectorPair:
    """Return RTK's Joseph projector with the backprojection filter `backprojector_name`, on one thread."""
    import itk
    from itk import RTK

    rtk_geometry = create_rtk_geometry(geometry, angles)
    image_type = itk.Image[itk.F, 3]
    cell_size = float(geometry.pitch[0])

    def apply_filter(name: str, initial_output: Any, source: Any) -> np.ndarray:
        image_filter = getattr(RTK, name)[image_type, image_type].New()
        image_filter.SetGeometry(rtk_geometry)
        image_filter.SetInput(0, initial_output)
        image_filter.SetInput(1, source)
        image_filter.Update()
        return itk.array_from_image(image_filter.GetOutput())

    def project_image(image: np.ndarray) -> np.ndarray:
        projections = create_rtk_image(np.zeros((len(angles), size, size), np.float32), cell_size)
        return apply_filter("JosephForwardProjectionImageFilter", projections, create_rtk_image(image, 1.0))

    def backproject_views(projections: np.ndarray) -> np.ndarray:
        image = create_rtk_image(np.zeros((size,) * 3, np.float32), 1.0)
        return apply_filter(backprojector_name, image, create_rtk_image(projections, cell_size))

    return ProjectorPair(project_image, backproject_views, (1, 0, 2))
