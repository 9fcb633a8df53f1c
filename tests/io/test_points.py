import pytest

import dynrecon as dr
from dynrecon.io.points import read_points


def read_text(directory, text):
    path = directory / "points.csv"
    path.write_text(text, "utf-8")
    return read_points(path, 3, "mm")


@pytest.mark.parametrize(
    "text",
    [
        "name,x,y,z\ntip,0.5,-1.25,2\n",
        "\ufeffMarkers of sample 4\r\n\r\nZ [MM];Y [MM];X [MM];Name\r\n2;-1,25;0,5;tip\r\n;;;\r\n",
        "# marker  x_um  y_um  z_um\ntip  500  -1250  2000\n",
        "id\tx\ty\tz\tradius\n\tcm\tcm\tcm\tcm\ntip\t0.05\t-0.125\t0.2\t1\n",
    ],
)
def test_columns_are_ordered_by_name_and_converted(tmp_path, text):
    points, names = read_text(tmp_path, text)
    assert points.tolist() == [pytest.approx([2, -1.25, 0.5])]
    assert names == ["tip"]


def test_numeric_names_stay_text(tmp_path):
    assert read_text(tmp_path, "x,y,z,name\n0,0,0,007\n1,1,1,=A1\n").names == ["007", "=A1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n3,4,5\n", "it has no header"),
        ("x,y\n0,1\n", "each axis of the 3D result"),
        ("x,-y,z\n0,1,2\n", "its columns are 'x', '-y', 'z'"),
        ("x (px),y (px),z (px)\n0,1,2\n", "Cannot convert the column 'z \\(px\\)'"),
        ("x,y,z\nn/a,1,2\n3,4,5\n6,7,8\n9,9,9\n", "Line 2 .* 'n/a' as its x coordinate"),
    ],
)
def test_ambiguous_or_invalid_table_is_rejected(tmp_path, text, message):
    with pytest.raises(dr.InputError, match=message):
        read_text(tmp_path, text)
