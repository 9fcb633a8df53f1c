"""Scans in the layouts of laboratory scanners. The rays follow the public readers' geometry, and not dynrecon's."""

from datetime import UTC, datetime, timedelta

import numpy as np
import tifffile
from scipy.spatial.transform import Rotation

from tests.io.ole_writer import write_ole

SOURCE_ORIGIN = 60.0  # mm
SOURCE_DETECTOR = 120.0
CELL_SIZE = 0.8
VOXEL_SIZE = CELL_SIZE * SOURCE_ORIGIN / SOURCE_DETECTOR
WHITE_LEVEL = 50000
START = datetime(2024, 3, 5, 14, 7, 28, tzinfo=UTC)
SECONDS_PER_VIEW = 2


def simulate_counts(phantom, shape, sample_degrees, origin="bottom-left", detector=(0, 0), axis_x=0, axis=(0, 0, 1)):
    """Return counts in CIL's frame: the beam is along +y, z is up, and the sample turns anticlockwise about `axis`.

    `origin` is the corner of cell (0, 0) seen from the source, and `detector` the (x, z) of its centre in each view.
    """
    rows, columns = (np.indices(shape) - (np.array(shape)[:, None, None] - 1) / 2) * CELL_SIZE
    x = columns if "left" in origin else -columns
    z = rows if "bottom" in origin else -rows
    to_upright, _ = Rotation.align_vectors([[0, 0, 1]], [axis])
    views = []
    for angle, centre in zip(sample_degrees, np.broadcast_to(detector, (len(sample_degrees), 2)), strict=True):
        to_sample = (Rotation.from_euler("z", -angle, degrees=True) * to_upright).as_matrix()
        directions = np.stack([x + centre[0], np.full(shape, SOURCE_DETECTOR), z + centre[1]], -1) @ to_sample.T
        views.append(phantom.compute_line_integrals(to_sample @ (-axis_x, -SOURCE_ORIGIN, 0), directions, 0))
    return WHITE_LEVEL * np.exp(-np.array(views))


def write_ini(path, sections):
    lines = []
    for name, values in sections.items():
        lines += [f"[{name}]", *(f"{key}={value}" for key, value in values.items())]
    path.write_text("\n".join(lines) + "\n", "cp1252", newline="\r\n")
    return path


def write_tiffs(directory, name_format, counts, first_number=0):
    for number, frame in enumerate(counts, first_number):
        tifffile.imwrite(directory / name_format.format(number), np.round(frame).astype(np.uint16))


def get_view_date(index):
    return START + timedelta(seconds=SECONDS_PER_VIEW * index)


def write_nikon(directory, counts, name="part", **settings):
    view_count, row_count, column_count = counts.shape
    write_tiffs(directory, name + "_{:04d}.tif", [*counts, counts[0]], first_number=1)  # the first view is repeated
    defaults = {
        "Name": name,
        "InputFolderName": "",
        "SrcToObject": SOURCE_ORIGIN,
        "SrcToDetector": SOURCE_DETECTOR,
        "DetectorPixelsX": column_count,
        "DetectorPixelsY": row_count,
        "DetectorPixelSizeX": CELL_SIZE,
        "DetectorPixelSizeY": CELL_SIZE,
        "DetectorOffsetX": 0,
        "DetectorOffsetY": 0,
        "CentreOfRotationTop": 0,
        "CentreOfRotationBottom": 0,
        "WhiteLevel": WHITE_LEVEL,
        "Projections": view_count,
        "InitialAngle": 0,
        "AngularStep": 360 / view_count,
        "Units": "mm",
    }
    return write_ini(directory / f"{name}.xtekct", {"XTekCT": defaults | settings, "Xrays": {"XraykV": 90}})


def write_nikon_ctdata(path, degrees):
    rows = [f"{index + 1}\t{angle % 360:07.3f}\t{SECONDS_PER_VIEW * index:.3f}" for index, angle in enumerate(degrees)]
    header = ["Projs\tFrames\tExposure(ms)", f"{len(rows)}\t1\t500", "Proj\tAngle(deg)\tTime(s)"]
    path.write_text("\n".join(header + rows), newline="\r\n")


def write_waygate(directory, counts, **geometry):
    view_count, row_count, column_count = counts.shape
    write_tiffs(directory, "plug 7{:05d}.tif", [*counts, counts[0]], first_number=1)
    rows = [
        f"{index + 1}\t{360 * index / view_count:.3f}\t200\t{get_view_date(index):%Y-%m-%d %H:%M:%S}"
        for index in range(view_count + 1)
    ]
    table = "\n".join(["datos|x 2 acquisition 2.8.2", "ImgNr\tRotPos\tU\tTime", *rows])
    (directory / "plug 7.pcp").write_text(table, newline="\r\n")
    defaults = {"FDD": SOURCE_DETECTOR, "FOD": SOURCE_ORIGIN, "VoxelSizeX": VOXEL_SIZE, "VoxelSizeY": VOXEL_SIZE}
    defaults |= {"CalibValue": 0, "cx": (column_count - 1) / 2, "cy": (row_count - 1) / 2}
    sections = {
        "Geometry": defaults | geometry,
        "CT": {"NumberImages": view_count, "StartImg": view_count + 1, "RotationSector": 360, "Level": WHITE_LEVEL},
        "CalibValue": {"NumberImages": 18},
        "Image": {"DimX": column_count, "DimY": row_count, "FreeRay": WHITE_LEVEL},
        "Detector": {"PixelsizeX": CELL_SIZE},
        "Axis": {"XSample": 0},
    }
    return write_ini(directory / "plug 7.pca", sections)


def write_bruker(directory, counts, prefix="grain_", settings=()):
    view_count, row_count, column_count = counts.shape
    write_tiffs(directory, prefix + "{:08d}.tif", counts)
    write_tiffs(directory, prefix + "arc.tif", counts[:1])
    acquisition = {
        "Data Directory": "D:\\N\N{LATIN SMALL LETTER U WITH ACUTE}ria\\100%",
        "Filename Prefix": prefix,
        "Number Of Files": f"  {view_count}",
        "Number Of Rows": row_count,
        "Number Of Columns": column_count,
        "Camera binning": "2x2",
        "Optical Axis (line)": row_count // 2,
        "Object to Source (mm)": SOURCE_ORIGIN,
        "Camera to Source (mm)": SOURCE_DETECTOR,
        "Image Pixel Size (um)": 1000 * VOXEL_SIZE,
        "Depth (bits)": 16,
        "Reference Intensity": WHITE_LEVEL,
        "Rotation Step (deg)": 360 / view_count,
        "Rotation Direction": "CC",
        "Study Date and Time": f"{START:%d %b %Y  %Hh:%Mm:%Ss}",
        "Scan duration": "0h:{}m:{}s".format(*divmod(SECONDS_PER_VIEW * view_count, 60)),
    }
    sections = {
        "System": {"Camera Pixel Size (um)": 500 * CELL_SIZE, "Camera X/Y Ratio": 1},
        "Acquisition": acquisition | dict(settings),
        "File name convention": {"Filename Prefix": f"{prefix}_rec"},
    }
    return write_ini(directory / f"{prefix}.log", sections)


def write_tescan(directory, counts, gain=1.0, parameters=()):
    """The views cover 0 to 360 degrees, both included."""
    view_count, row_count, column_count = counts.shape
    dark = np.full(counts.shape[1:], 900)
    write_tiffs(directory, "scan_{:06d}.tif", counts * gain + dark)
    write_tiffs(directory, "io{:06d}.tif", [WHITE_LEVEL * gain + dark])
    write_tiffs(directory, "di{:06d}.tif", [dark])
    geometry = {"SOD": SOURCE_ORIGIN, "SDD": SOURCE_DETECTOR, "VC": row_count / 2, "COR": column_count / 2, "Tilt": 0}
    sections = {
        "Acquisition settings": {"basename": "scan_", "total projections": view_count}
        | {"CT start angle": 0, "CT stop angle": 360},
        "Camera settings": {"Rows": row_count, "Columns": column_count, "Binned pixelsize (mm)": CELL_SIZE},
        "CT-parameters IN": geometry | dict(parameters),
    }
    quoted = {name: {f"{key} ": f' "{value}"' for key, value in values.items()} for name, values in sections.items()}
    return write_ini(directory / "Acquisition settings XRE.txt", quoted)


def write_zeiss(directory, counts, gain=1.0, name="sample", streams=(), generator=None):
    """`streams` replaces or, with None, removes streams. Integers are stored as uint32, and floats as float32."""
    view_count, row_count, column_count = counts.shape
    dates = [f"{get_view_date(index):%m/%d/%Y %H:%M:%S}.000".encode() for index in range(view_count)]
    image_info = {
        "NoOfImages": view_count,
        "ImagesTaken": view_count,
        "ImageHeight": row_count,
        "ImageWidth": column_count,
        "DataType": 5,
        "AcquisitionMode": 0,
        "XrayGeometry": 1,
        "PixelSize": 1000 * VOXEL_SIZE,
        "Angles": np.linspace(-180, 180, view_count, endpoint=False),
        "StoRADistance": np.full(view_count, -SOURCE_ORIGIN),
        "DtoRADistance": np.full(view_count, SOURCE_DETECTOR - SOURCE_ORIGIN),
        "Date": b"".join((date + b"\0").ljust(40, b"\xee") for date in dates),
    }
    values = {f"ImageInfo/{key}": value for key, value in image_info.items()}
    values |= {f"ImageInfo/{axis}Position": np.zeros(view_count) for axis in "XYZ"}
    values |= {f"Alignment/{axis}-Shifts": np.zeros(view_count) for axis in "XY"}
    values |= {"ReferenceData/DataType": 10, "ReferenceData/Image": np.full(counts.shape[1:], 1.0 * WHITE_LEVEL) * gain}
    for index, frame in enumerate(counts):
        values[f"ImageData{index // 100 + 1}/Image{index + 1}"] = np.round(frame * gain).astype("<u2").tobytes()
    values = {key: value for key, value in (values | dict(streams)).items() if value is not None}
    path = directory / f"{name}.txrm"
    write_ole(path, {key: encode_stream(value) for key, value in values.items()}, generator)
    return path


def encode_stream(value):
    if isinstance(value, bytes):
        return value
    return np.asarray(value, "<u4" if isinstance(value, int) else "<f4").tobytes()


def write_edf_frames(path, frames, times=None, dtype="<u2"):
    blocks = []
    for index, frame in enumerate(frames):
        data = np.round(frame).astype(dtype).tobytes()
        header = {
            "ByteOrder": "LowByteFirst" if dtype[0] == "<" else "HighByteFirst",
            "DataType": {"u2": "UnsignedShort", "f4": "FloatValue"}[dtype[1:]],
            "Size": len(data),
            "Dim_1": frame.shape[1],
            "Dim_2": frame.shape[0],
        } | ({} if times is None else {"time_of_day": f"{times[index]:.6f}"})
        text = "{\n" + "".join(f"{key} = {value} ;\n" for key, value in header.items())
        blocks += [f"{text:1022}}}\n".encode(), data]
    path.write_bytes(b"".join(blocks))
    return path


def write_edf(directory, counts):
    """The beam decays linearly by 10%, and the scan ends with two alignment views."""
    view_count, row_count, column_count = counts.shape
    dark = np.full(counts.shape[1:], 100)
    for index, frame in enumerate([*counts, counts[-1], counts[0]]):
        flux = 1 - 0.1 * (index + 0.5) / view_count
        path = directory / f"{directory.name}{index:04d}.edf"
        write_edf_frames(path, [frame * flux + dark], [get_view_date(index).timestamp()])
    for flat_index in range(2):
        write_edf_frames(directory / f"ref{flat_index:04d}_0000.edf", [dark + WHITE_LEVEL])
        write_edf_frames(directory / f"ref{flat_index:04d}_{view_count:04d}.edf", [dark + 0.9 * WHITE_LEVEL])
    write_edf_frames(directory / "darkend0000.edf", [20 * dark], dtype="<f4")
    values = {"Energy": 19, "Distance": 55, "TOMO_N": view_count, "REF_ON": view_count, "REF_N": 2, "DARK_N": 20}
    values |= {"Dim_1": column_count, "Dim_2": row_count, "PixelSize": 1000 * VOXEL_SIZE, "ScanRange": 360}
    path = directory / f"{directory.name}.info"
    path.write_text("".join(f"{key + '=':24}{value}\n" for key, value in values.items()))
    return path
