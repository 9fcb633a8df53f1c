"""GIF and MP4 movies of a result's central slice, with a fixed white level and a time caption."""

import itertools
import math
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dynrecon.output import frames
from dynrecon.result import Result
from dynrecon.scans.geometry import Floats, Volume
from dynrecon.utils import storage
from dynrecon.utils.errors import InputError

# Sizes are in pixels.
_MIN_IMAGE_SIZE = 384
_MAX_IMAGE_SIZE = 1024
_CAPTION_HEIGHT = 24
_CAPTION_FONT_SIZE = 14
_CAPTION_LEFT_MARGIN = 6
_CAPTION_TOP_MARGIN = 4
_WHITE_LEVEL_TIME_QUANTILES = (0, 0.25, 0.5, 0.75, 1)
_MP4_OPTIONS = "-xerror -vcodec libx264 -pix_fmt yuv420p -crf 10"


def _render_movie_frames(result: Result, times: Floats, volume: Volume) -> Iterator[Image.Image]:
    slice_volume = frames.get_central_slice_volume(volume, _MAX_IMAGE_SIZE)
    sample_times = np.quantile(times, _WHITE_LEVEL_TIME_QUANTILES)
    white_level = frames.compute_white_level(frames.render_slices(result, sample_times, slice_volume))
    zoom_factor = math.ceil(_MIN_IMAGE_SIZE / max(slice_volume.shape))
    height, width = (zoom_factor * size for size in slice_volume.shape[-2:])
    canvas_size = (width + width % 2, height + height % 2 + _CAPTION_HEIGHT)  # H.264 requires even dimensions
    caption_position = (_CAPTION_LEFT_MARGIN, height + _CAPTION_TOP_MARGIN)
    font = ImageFont.load_default(_CAPTION_FONT_SIZE)
    for time in times:
        (frame,) = frames.render_slices(result, time[None], slice_volume)
        image = frames.convert_to_greyscale(frame, white_level)
        canvas = Image.new("L", canvas_size)
        canvas.paste(image.resize((width, height), Image.Resampling.NEAREST))
        ImageDraw.Draw(canvas).text(caption_position, frames.format_time_label(result, time), fill="white", font=font)
        yield canvas


def write_gif(path: Path, result: Result, times: Floats, volume: Volume, fps: float) -> None:
    movie_frames = _render_movie_frames(result, times, volume)
    first_frame = next(movie_frames)
    with storage.replace_atomically(path) as temporary_path:
        first_frame.save(temporary_path, "GIF", save_all=True, append_images=movie_frames, duration=1000 / fps, loop=0)


def import_ffmpeg() -> ModuleType:
    """Return the optional module `imageio_ffmpeg`. Raise `InputError` if it is not installed."""
    try:
        import imageio_ffmpeg
    except ImportError as error:
        raise InputError("MP4 needs imageio-ffmpeg. Run: pip install imageio-ffmpeg, or write a GIF.") from error
    return imageio_ffmpeg


def write_mp4(path: Path, result: Result, times: Floats, volume: Volume, fps: float) -> None:
    movie_frames = _render_movie_frames(result, times, volume)
    first_frame = next(movie_frames)
    input_options = f"-f rawvideo -pix_fmt gray -s {first_frame.width}x{first_frame.height} -r {fps} -i -"
    command = [import_ffmpeg().get_ffmpeg_exe(), *input_options.split(), *_MP4_OPTIONS.split()]
    # `imageio_ffmpeg.write_frames` ignores the exit status, and so accepts a file that a full disk has truncated.
    with storage.replace_atomically(path) as temporary_path:
        process = subprocess.Popen([*command, temporary_path], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
        with suppress(BrokenPipeError), process:
            assert process.stdin is not None
            for frame in itertools.chain([first_frame], movie_frames):
                process.stdin.write(frame.tobytes())
        if process.returncode != 0:
            raise OSError(f"ffmpeg ended with status {process.returncode}. Check the free disk space, or write a GIF")
