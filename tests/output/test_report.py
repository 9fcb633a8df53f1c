import base64
import html
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import dynrecon as dr
from dynrecon.output import curves
from dynrecon.output.colour_scale import create_colour_scale
from dynrecon.output.report import render_report
from dynrecon.output.report_viewer import encode_images, plan_layout
from tests.helpers import run_reconstruction
from tests.output.compressed_block import CHANGE_TIME, END_TIME, START_TIME, create_compressed_block, get_stretch
from tests.output.helpers import assert_image_matches_frame, replace_scan_metadata
from tests.test_released_files import RESULT_PATHS

# Text with HTML, Jinja and mathtext syntax, all of which must be displayed literally.
MARKUP_TEXT = '</script><img src=x onerror="document.title=1">{{7*7}} $\\bad$'


def parse_viewer_data(document):
    return json.loads(re.search(r"const report = (.*);", document)[1])


def decode_image(url):
    return Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))


def test_report_embeds_frames_and_escapes_metadata(result_2d, scan, tmp_path):
    scan_path = f"/secret/{MARKUP_TEXT.removeprefix('</script>')}"
    result = replace_scan_metadata(
        result_2d, path=scan_path, notes=[MARKUP_TEXT], time_unit=MARKUP_TEXT, length_unit=MARKUP_TEXT
    )
    dr.export(result, tmp_path / "report.html", scan=scan, times=[0, 1])
    document = (tmp_path / "report.html").read_text("utf-8")
    assert document.count("</script>") == 1
    assert "<img src=x" not in document
    assert MARKUP_TEXT in html.unescape(document)
    assert not re.search("https?:|/secret", document)

    viewer_data = parse_viewer_data(document)
    assert_image_matches_frame(decode_image(viewer_data["image"]["urls"][0][1]), result_2d.image(1)[0])
    down, across = np.frombuffer(base64.b64decode(viewer_data["arrows"][0]["vectors"]), np.int8).reshape(-1, 2).T
    assert 0 < np.count_nonzero(across) < len(across) / 2  # the velocity in air is masked
    np.testing.assert_allclose(down[across != 0] / across[across != 0], -0.6, atol=0.01)


def test_strain_colours_decode_to_the_true_strain_and_air_is_transparent():
    document = render_report(create_compressed_block(2), gauge_length=1.5)
    overlay = parse_viewer_data(document)["overlays"][0]
    assert overlay["label"] == "strain yy (gauge length 1.5 mm)"
    low, _, high = map(float, overlay["ticks"])
    for frame_index, time in (1, 15), (4, 30):
        picture = decode_image(overlay["urls"][0][overlay["indices"][frame_index]])
        strain = low + (high - low) * picture.getpixel((10, 10)) / 254
        assert strain == pytest.approx((get_stretch(time) ** 2 - 1) / 2, abs=0.002)
        assert picture.convert("RGBA").getpixel((0, 0))[-1] == 0


def test_curves_of_labels_are_plotted_beside_the_conditions():
    result = create_compressed_block(2, conditions={"times": [10, 30], "columns": {MARKUP_TEXT: [0, 40]}})
    labels = np.zeros(result.volume.shape, int)
    labels[6:-6, 6:12] = 3
    labels[6:-6, 19:23] = 7
    figure = curves.plot_curves(result, result.measure_regions(labels, result.times), has_motion=True)
    figure.draw_without_rendering()
    plots = {axes.get_ylabel(): np.array([line.get_ydata() for line in axes.lines]) for axes in figure.axes}
    np.testing.assert_allclose(plots["area ratio"], [get_stretch(result.times)] * 2, atol=0.005)
    np.testing.assert_allclose(np.ptp(plots["mean attenuation (1/mm)"], axis=1), [0, 0.03], atol=0.003)
    np.testing.assert_allclose(plots[MARKUP_TEXT], [[0, 10, 20, 30, 40]])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["3", "7"]
    assert "Each curve is of one labelled region." in render_report(result, labels=labels)


def test_histogram_holds_the_area_that_changes_at_its_time():
    result = create_compressed_block(2)
    change_times = np.full((4, 4), np.nan)
    change_times[0] = CHANGE_TIME + 0.1
    scale = create_colour_scale(START_TIME, END_TIME, is_signed=False)
    (axes,) = curves.plot_change_histogram(result, change_times, 0.5, scale).axes
    (bar,) = [bar for bar in axes.patches if bar.get_height()]
    assert (bar.get_x(), bar.get_height()) == pytest.approx((CHANGE_TIME, 1))
    assert axes.get_ylabel() == "area that changes (mm²)"


@pytest.mark.parametrize("shape", [(512,) * 3, (2048,) * 3, (4, 2000, 2000), (4000, 4000), (1, 1, 1)])
@pytest.mark.parametrize("time_count", [12, 1000])
def test_frames_fit_the_pixel_limit_and_include_the_central_slice(shape, time_count):
    layout = plan_layout(dr.Volume(shape), time_count, 1 << 25)
    assert time_count * sum(np.prod(stack.shape) for stack in layout.create_stacks()) <= 1 << 25
    assert layout.slice_count % 2 == 1


def test_large_series_is_compressed_and_keeps_its_grey_levels():
    result = create_compressed_block(2)
    volume = dr.Volume((640, 640), 0.02)
    times = np.linspace(START_TIME, END_TIME, 21)
    (urls,) = encode_images(result, plan_layout(volume, len(times), 1 << 25), times, (0, 0.2))["urls"]
    assert urls[-1].startswith("data:image/jpeg;")
    np.testing.assert_allclose(
        np.asarray(decode_image(urls[-1])) / 255, result.image(END_TIME, volume)[0] / 0.2, atol=0.03
    )


def test_static_report_has_no_motion_or_curves(scan):
    static_scan = dr.Scan(scan.projections, scan.angles, np.zeros_like(scan.times), scan.geometry)
    document = render_report(run_reconstruction(static_scan, dr.FBP()))
    viewer_data = parse_viewer_data(document)
    assert (viewer_data["arrows"], viewer_data["overlays"], len(viewer_data["frameLabels"])) == (None, [], 1)
    assert 'id="curves"' not in document


def test_report_of_method_without_motion_has_curves_but_no_strain(result_3d):
    document = render_report(result_3d, times=result_3d.times[[0, -1]])
    assert "gauge length" not in document
    assert "measured at fixed positions" in document


@pytest.mark.slow
@pytest.mark.parametrize("path", [path for path in RESULT_PATHS if path.stem in ("result_grid", "result_fbp")])
def test_released_result_has_a_report(path):
    result = dr.load_result(path)
    viewer_data = parse_viewer_data(render_report(result, times=result.times[[0, -1]]))
    assert decode_image(viewer_data["image"]["urls"][0][0]).size == result.volume.shape[::-1]
