import copy
import re
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pytest
from matplotlib.patches import Rectangle
from matplotlib.quiver import Quiver

import dynrecon as dr
from dynrecon.models.template_model import TemplateModel
from dynrecon.output.encoding import encode_figure
from dynrecon.output.quantities import QUANTITIES
from dynrecon.output.slices import create_slice_stacks
from tests.output.compressed_block import CHANGE_TIME, END_TIME, START_TIME, create_compressed_block, get_stretch
from tests.test_released_files import RESULT_PATHS

MARKUP_TEXT = "$\\bad$<b>"


@pytest.fixture(scope="module")
def block_2d():
    return create_compressed_block(2)


@pytest.fixture(scope="module")
def block_3d():
    return create_compressed_block(3)


def list_panels(figure):
    return [axes for axes in figure.axes if axes.images]


def get_layer(axes, index):
    return axes.images[index].get_array().filled(np.nan)


def test_slices_pass_through_the_centre_of_the_volume(block_3d):
    volume = dr.Volume((5, 7, 9), 0.5, centre=(1.25, -0.75, 2.25))
    figure = block_3d.plot(times=[20], volume=volume, grey_range=(0.02, 0.2))
    (image,) = block_3d.image(20, volume)
    panels = list_panels(figure)
    for axes, expected in zip(panels, [image[2], image[:, 3], image[:, :, 4]], strict=True):
        np.testing.assert_allclose(get_layer(axes, 0), expected, atol=1e-5)
        assert axes.images[0].get_clim() == (0.02, 0.2)
    assert [axes.get_title().split("\n") for axes in panels] == [
        ["t = 20 s", position] for position in ("z = 1.25 mm", "y = -0.75 mm", "x = 2.25 mm")
    ]


def test_scale_bar_has_its_stated_length_in_every_panel(block_3d):
    figure = block_3d.plot("image")
    figure.draw_without_rendering()
    panels = list_panels(figure)
    (box,) = panels[0].artists
    assert [text.get_text() for text in box.findobj(matplotlib.text.Text)] == ["2 mm"]
    (bar,) = box.findobj(Rectangle)
    for axes, width in zip(panels, [14, 14, 12] * 3, strict=True):
        assert bar.get_window_extent().width / axes.images[0].get_window_extent().width == pytest.approx(
            2 / width, 0.01
        )


def test_strain_is_masked_and_drawn_over_the_reference_image(block_3d):
    figure = block_3d.plot("strain", times=END_TIME, gauge_length=1.5)
    axes = list_panels(figure)[1]
    plane = dr.Volume((20, 1, 28), 0.5)
    np.testing.assert_allclose(get_layer(axes, 0), block_3d.image(START_TIME, plane)[0, :, 0], atol=1e-6)
    strain = get_layer(axes, 1)
    is_valid = block_3d.compute_validity_mask(START_TIME, END_TIME, plane)[:, 0]
    np.testing.assert_array_equal(np.isfinite(strain), is_valid)
    assert is_valid[10, 10]
    assert not is_valid[0, 0]
    np.testing.assert_allclose(strain[is_valid], (get_stretch(END_TIME) ** 2 - 1) / 2, atol=0.002)
    assert axes.get_title().startswith("t = 10 to 30 s")
    assert "strain zz\n(gauge length 1.5 mm)" in [axes.get_ylabel() for axes in figure.axes]


@pytest.mark.parametrize("colour_range", [None, (-0.3, 0.1), (-0.2, 0), (0, 0.2)])
def test_signed_quantity_is_white_at_zero(block_2d, colour_range):
    overlay = list_panels(block_2d.plot("volumetric_strain", colour_range=colour_range))[-1].images[1]
    assert min(overlay.to_rgba(0.0)) > 0.95
    low, high = overlay.get_clim()
    assert (low, high) == (colour_range or (-high, high))


def test_displacement_arrows_point_along_the_motion_on_the_page(block_2d):
    figure = block_2d.plot("displacement", times=[START_TIME, END_TIME])
    reference_axes, axes = list_panels(figure)
    assert len(reference_axes.images) == 1
    (arrows,) = axes.findobj(Quiver)
    is_drawn = ~arrows.Umask
    assert is_drawn.any()
    np.testing.assert_allclose(arrows.V[is_drawn], (get_stretch(END_TIME) - 1) * arrows.Y[is_drawn], atol=0.01)
    assert axes.yaxis_inverted()
    assert arrows.angles == "xy"


def test_change_times_are_drawn_where_the_material_changes(block_2d):
    (axes,) = list_panels(block_2d.plot("change_times"))
    change_times = get_layer(axes, 1)
    np.testing.assert_allclose(change_times[6:-6, 19:23], CHANGE_TIME, atol=0.1)
    assert np.isnan(change_times[:, :17]).all()
    assert axes.images[1].get_clim() == pytest.approx((CHANGE_TIME - 0.5, CHANGE_TIME + 0.5), abs=0.05)


@pytest.mark.parametrize("quantity", [None, *QUANTITIES])
def test_units_stay_text_and_no_global_state_changes(quantity):
    result = create_compressed_block(2, length_unit=MARKUP_TEXT, time_unit=MARKUP_TEXT)
    parameters = dict(matplotlib.rcParams)
    document = ET.fromstring(encode_figure(result.plot(quantity), ".svg"))
    assert f"attenuation (1/{MARKUP_TEXT})" in document.itertext()
    assert dict(matplotlib.rcParams) == parameters


def test_pdf_embeds_truetype_fonts(block_2d):
    content = encode_figure(block_2d.plot(times=[10]), ".pdf")
    assert content.startswith(b"%PDF")
    assert b"/FontFile2" in content


def test_summary_shows_the_plane_that_contains_the_motion(block_3d):
    figure = block_3d.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert {arrows.axes.get_ylabel() for arrows in figure.findobj(Quiver)} == {"← z"}


def test_only_slices_are_rendered(block_3d, monkeypatch):
    result = copy.replace(block_3d)
    result.compute_validity_mask(START_TIME, END_TIME)  # one error estimate serves all panels
    shapes = []
    render_image = TemplateModel.image

    def record_shape(model, volume, time):
        shapes.append(volume.shape)
        return render_image(model, volume, time)

    monkeypatch.setattr(TemplateModel, "image", record_shape)
    result.plot("equivalent_strain")
    assert set(shapes) == {(1, 24, 28), (20, 1, 28), (20, 24, 1)}


def test_slice_stack_equals_its_single_slices(block_3d):
    released = [result for result in map(dr.load_result, RESULT_PATHS) if result.volume.ndim == 3]
    for result in block_3d, *released:
        pixel_size = result.volume.pixel_size
        volume = dr.Volume((9, 9, 9), pixel_size, centre=(pixel_size, 0, -pixel_size))
        time = result.times[-1]
        for axis, stack in enumerate(create_slice_stacks(volume, 9, 3)):
            for render in result.image, result.velocity:
                expected = render(time, volume).take([1, 4, 7], axis - 3)
                np.testing.assert_allclose(render(time, stack), expected, atol=1e-3 * abs(expected).max())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantity": "stress"}, "quantity must be one of"),
        ({"quantity": "strain", "component": "zz"}, "component must be one of 'yy', 'xx', 'xy'"),
        ({"quantity": "equivalent_strain", "component": "x"}, "is a scalar"),
        ({"quantity": "strain", "times": [START_TIME]}, "between two times"),
        ({"quantity": "strain", "reference_time": 0}, "(reference_time=): the time 0 is outside"),
        ({"quantity": "strain", "opacity": 2}, "opacity must be at most 1"),
        ({"times": []}, "from 1 to 12 values"),
        ({"times": np.linspace(10, 30, 13)}, "from 1 to 12 values"),
        ({"grey_range": (1, 0)}, "grey_range must be (low, high)"),
        ({"colour_range": (0, 1)}, "Use grey_range"),
        ({"volume": dr.Volume((4, 4, 4))}, "The result is 2D"),
    ],
)
def test_invalid_argument_raises_input_error(block_2d, arguments, message):
    with pytest.raises(dr.InputError, match=re.escape(message)):
        block_2d.plot(**arguments)
