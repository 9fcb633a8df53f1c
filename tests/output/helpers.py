import copy
import csv

import numpy as np
from PIL import Image

from tests.helpers import compute_relative_error


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def replace_scan_metadata(result, **scan_metadata):
    return copy.replace(result, settings=result.settings | {"scan": scan_metadata})


def assert_image_matches_frame(image, expected_frame):
    """Compare a Pillow image, without its caption, to a square frame whose white level is 1."""
    square_image = image.convert("L").crop((0, 0, image.width, image.width))
    actual_frame = np.asarray(square_image.resize(expected_frame.shape, Image.Resampling.BOX)) / 255
    assert compute_relative_error(actual_frame, expected_frame) < 0.05
