"""The report in headless Chromium. Each page must have a clean console and make no network request."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from dynrecon.output.report import render_report
from dynrecon.scans.geometry import Volume
from tests.output.compressed_block import END_TIME, create_compressed_block

CHROMIUM_PATH = shutil.which("chromium")
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic"]  # Playwright itself disables background networking
MARKUP_TEXT = '</script><img src=x onerror="document.title=1">'
GREY_RANGE = 0, 0.15

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM_PATH is None, reason="chromium is not on PATH")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser, tmp_path):
    page = browser.new_page()
    messages = []
    urls = []
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(error.message))
    page.on("request", lambda request: urls.append(request.url))
    path = tmp_path / "report.html"

    def open_document(document):
        path.write_text(document, "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_document
    page.close()
    assert messages == []
    assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]


def capture_viewports(page):
    """Return the screenshot of each panel's picture."""
    page.evaluate("Promise.all([...document.images].map((image) => image.decode()))")
    return [Image.open(io.BytesIO(viewport.screenshot())) for viewport in page.locator(".viewport").all()]


def list_changes(pictures, other_pictures):
    return [picture.tobytes() != other.tobytes() for picture, other in zip(pictures, other_pictures, strict=True)]


def test_sliders_select_the_time_and_the_slice(open_page):
    result = create_compressed_block(3)
    page = open_page(render_report(result, grey_range=GREY_RANGE))
    page.get_by_label("Plane").select_option("x across, z down")
    first_pictures = capture_viewports(page)

    page.get_by_label("Time").press("End")
    assert page.locator("#time").inner_text() == "t = 30 s"
    last_pictures = capture_viewports(page)
    image, velocity, *strains, events = list_changes(first_pictures, last_pictures)
    assert image
    assert velocity
    assert strains == [True] * 3
    assert not events

    page.get_by_label("Slice").fill("12")
    position = (12 - 8) * 12 / 17  # 17 slices span 12 mm
    assert page.locator("#slice").inner_text() == f"y = {position:.4g} mm"
    pictures = capture_viewports(page)
    assert all(list_changes(last_pictures, pictures))
    expected = result.image(END_TIME, Volume((20, 1, 28), 0.5, (0, position, 0)))[0, :, 0] / GREY_RANGE[1]
    actual = np.asarray(pictures[0].convert("L").resize((28, 20), Image.Resampling.NEAREST)) / 255
    np.testing.assert_allclose(actual[:16], expected[:16], atol=0.01)  # the scale bar covers the last rows


def test_playback_advances_and_shows_units_as_text(open_page):
    page = open_page(render_report(create_compressed_block(2, time_unit=MARKUP_TEXT, length_unit=MARKUP_TEXT)))
    assert not page.get_by_label("Slice").is_visible()
    page.get_by_role("button", name="Play").click()
    page.locator("#time", has_text=f"t = 20 {MARKUP_TEXT}").wait_for()
    assert page.locator(".scale-bar").inner_text() == f"2 {MARKUP_TEXT}"
    assert page.title() == "Reconstruction: dynrecon report"


def test_notebook_view_of_result_without_motion_has_working_sliders(open_page, result_3d):
    frame = open_page(result_3d._repr_html_()).frame_locator("iframe")
    viewport = frame.locator(".viewport")
    first_picture = viewport.screenshot()
    frame.get_by_label("Time").press("End")
    assert viewport.screenshot() != first_picture
    assert frame.get_by_text("This result has no motion.").is_visible()
