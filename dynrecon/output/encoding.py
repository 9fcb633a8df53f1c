"""The encoding of matplotlib figures and Pillow images, as file contents and as data URLs."""

import base64
import io

import matplotlib
from matplotlib.figure import Figure
from PIL import Image

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_JPEG_QUALITY = 88


def encode_figure(figure: Figure, suffix: str) -> bytes:
    """Return the content of a file with one of `FIGURE_SUFFIXES`. Text stays editable, and a PDF embeds TrueType."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        figure.savefig(buffer, format=suffix.removeprefix("."))
    return buffer.getvalue()


def encode_figure_url(figure: Figure) -> str:
    return _create_data_url(encode_figure(figure, ".png"), "png")


def encode_image_url(image: Image.Image, is_lossless: bool = True) -> str:
    image_format = "png" if is_lossless else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, format=image_format, quality=_JPEG_QUALITY)
    return _create_data_url(buffer.getvalue(), image_format)


def _create_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
