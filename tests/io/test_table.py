from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynrecon as dr

ANGLES = np.arange(24) * 7.5
TIMES = 100 + np.arange(24) * 0.25
ROWS = list(zip(ANGLES.tolist(), TIMES.tolist(), strict=True))


@pytest.fixture(scope="module")
def load_with_table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    np.save(directory / "scan.npy", np.ones((24, 8)))

    def write_and_load(text, encoding="utf-8", **options):
        (directory / "table.csv").write_bytes(text.encode(encoding))
        return dr.load_scan(directory / "scan.npy", angles=directory / "table.csv", **options)

    return write_and_load


def format_rows(template, rows=ROWS):
    return "".join(template.format(*row) + "\n" for row in rows)


@given(
    separators=st.sampled_from(
        [(",", "."), (", ", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("  ", ",")]
    ),
    header=st.sampled_from([None, ("angle", "time"), ("Theta (deg)", "Time [s]"), ("# angle_deg", "t")]),
    title=st.sampled_from(["", "Scan 12 of 3 May; sample A, wet\n", "# notes\n\n"]),
    line_ending=st.sampled_from(["\n", "\n\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_delimiters_headers_and_line_endings_give_same_values(
    load_with_table, separators, header, title, line_ending, encoding
):
    delimiter, decimal = separators
    rows = [delimiter.join(f"{value:g}".replace(".", decimal) for value in row) for row in ROWS]
    if header:
        rows.insert(0, delimiter.join(header))
    scan = load_with_table(title + line_ending.join(rows) + line_ending, encoding)
    np.testing.assert_allclose(scan.angles, np.radians(ANGLES))
    np.testing.assert_array_equal(scan.times, TIMES)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("time,exposure time,angle\n" + format_rows("{1},0.1,{0}"), {}),
        ('"angle","time"\n' + format_rows('"{0}";"{1}"').replace(".", ",").replace(";", ","), {}),
        ("angle,time\n(deg),(s)\n" + format_rows("{0},{1}"), {}),
        ("angle;time\n;\n" + format_rows("{0};{1};") + ";;\n", {}),
        (format_rows("7 {1} {0}"), {"table_columns": "skip,time,angle"}),
        ("angle [rad],time\n" + format_rows("{0:e},{1}", zip(np.radians(ANGLES), TIMES, strict=True)), {}),
        ("Winkel (\N{DEGREE SIGN});Zeit\n" + format_rows("{0};{1}"), {}),
        ("angle (deg),exp_time,elapsed (s)\n" + format_rows("{0},0.01,{1}"), {}),
        ("T (K),angle,t (s),T (deg C)\n" + format_rows("{1}3,{0},{1},{0}"), {}),
        ("T,angle,Time\n" + format_rows("{0},{0},{1}"), {}),
        ("angle,time,\n" + format_rows("{0},{1},"), {}),
        ("angle,time,remark\n" + format_rows("{0},{1},").replace("100.0,", "100.0,first view"), {}),
        ("angle,time,load\n" + format_rows("{0},{1}", ROWS[:20]) + format_rows("{0},{1},5", ROWS[20:]), {}),
        ("Sample,foam\n180,0.5\n2024-05-01,10:00:00\nangle,time\n" + format_rows("{0},{1}"), {}),
        ("Pixel size (mm);0,05\n" * 40 + "angle\ttime\n" + format_rows("{0}\t{1}"), {}),
        (format_rows("0,0.0", ROWS[:3]) + format_rows("{0},{1}"), {"table_rows": "3:", "table_columns": "angle,time"}),
    ],
)
def test_extra_columns_quotes_and_units_are_parsed(load_with_table, text, options):
    scan = load_with_table(text, **options)
    np.testing.assert_allclose(scan.angles, np.radians(ANGLES), atol=1e-6)
    np.testing.assert_array_equal(scan.times, TIMES)


def test_single_angle_column_is_parsed(load_with_table):
    decimal_comma_text = format_rows("{0}").replace(".", ",")
    for scan in (
        load_with_table("Rotation angle (deg)\n" + decimal_comma_text),
        load_with_table("angle\n" + decimal_comma_text),
        load_with_table(decimal_comma_text, decimal="comma"),
        load_with_table(", ".join(map(str, ANGLES))),
    ):
        np.testing.assert_allclose(scan.angles, np.radians(ANGLES))


def test_timestamps_and_times_of_day_are_parsed(load_with_table):
    dated_scan = load_with_table(format_rows("{0} 2024-05-01 10:00:{1:02d}", zip(ANGLES, range(24), strict=True)))
    np.testing.assert_array_equal(np.diff(dated_scan.times), 1)
    overnight_scan = load_with_table(
        format_rows("{0};{1:02d}:00:00,5", zip(ANGLES, np.roll(range(24), 5), strict=True))
    )
    np.testing.assert_array_equal(np.diff(overnight_scan.times), 3600)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_rows("{0}").replace(".", ","), "one number or two.*--decimal"),
        (format_rows("{1},{0}"), "second column.*--table-columns"),
        (format_rows("{0} {1}", enumerate(ANGLES.tolist())), "second column"),
        (format_rows("{0},{1},{1}"), "3 columns.*--table-columns"),
        ("theta,phi\n" + format_rows("{0},{1}"), "'theta', 'phi'"),
        (format_rows("{0};1,000"), "thousands"),
        (format_rows("{0}\t{1:,}", zip(range(0, 360, 15), range(990, 1014), strict=True)), "line 11.*thousands"),
        ("angle;time\n" + format_rows("{0};1 {1}"), "Line 2.*'1 100.0' as its time"),
        (format_rows("{0},01/02/2024 10:00"), "Line 1.*day and the month are ambiguous"),
        ("angle,time\n" + format_rows("{0},{1}", zip(ANGLES, 45413 + TIMES / 1e3, strict=True)), "spreadsheet's date"),
        ("angle,time\n#REF!,99\n" + format_rows("{0},{1}"), "Line 2.*#REF!"),
        (format_rows("{0},{1}").replace("15.0,100.5", "15.0"), "Line 3.*1 values"),
        (format_rows("{0},{1}").replace("15.0,100.5", "nan,100.5"), "Line 3.*'nan'"),
        (format_rows("{0},{1}").replace("0.0,100.0", "n/a,100.0"), "Line 1.*'n/a'|23 angles but 24"),
        (format_rows("{0}", np.arange(24)[:, None] ** 1.5), "degrees or radians.*--angle-unit"),
        (format_rows("{0:.1f}", np.arange(24)[:, None] / 2), "degrees or radians.*--angle-unit"),
        ("angle [mrad]\n" + format_rows("{0}"), "'mrad' is unknown"),
        (format_rows("{0}") + "180\n", "25 angles but 24 images"),
        ("angle,time\n", "no rows of numbers"),
        pytest.param("1,2\n" * 3 + "x" * 200_000, "not a text table", id="oversized cell"),
        ("time,angle\n" + format_rows("{0},"), "Line 2.*'' as its angle"),
        ("", "no rows of numbers"),
    ],
)
def test_invalid_table_error_names_cause(load_with_table, text, cause):
    with pytest.raises(dr.InputError, match=cause):
        load_with_table(text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encoding_error_asks_for_utf8(load_with_table, encoding):
    with pytest.raises(dr.InputError, match="not UTF-8"):
        load_with_table("angle (\N{DEGREE SIGN})\n" + format_rows("{0}"), encoding)


@pytest.mark.parametrize("name", ["exp_time", "T (K)", "T [\N{DEGREE SIGN}C]", "ExposureTime (ms)"])
def test_exposure_and_temperature_columns_are_not_times(load_with_table, name):
    scan = load_with_table(f"angle,{name}\n" + format_rows("{0},{1}"))
    assert scan.about["time_unit"] == "view"


@pytest.mark.parametrize("start_hour", [11, 12, 23])
@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("angle,time", "{0},{1:%I:%M:%S %p}"),
        ("angle time", "{0} {1:%I:%M:%S %p}"),
        ("angle,time", "{0},{1:%I:%M:%S}"),
        ("angle,time", "{0},{1:%m/%d/%Y %I:%M:%S %p}"),
        ("angle;Zeit", "{0};{1:%d.%m.%Y %H:%M:%S}"),
        ("Date,Time,angle", "{1:%Y-%m-%d,%H:%M:%S},{0}"),
    ],
)
def test_clock_times_continue_past_noon_and_midnight(load_with_table, header, template, start_hour):
    clock_times = [datetime(2024, 5, 13, start_hour, 50) + timedelta(minutes=index) for index in range(24)]
    scan = load_with_table(f"{header}\n" + format_rows(template, zip(ANGLES, clock_times, strict=True)))
    np.testing.assert_array_equal(np.diff(scan.times), 60)


def test_table_above_row_limit_is_rejected(load_with_table):
    with pytest.raises(dr.InputError, match="limit of 1,048,576 rows"):
        load_with_table("1\n" * 1_100_000)


def test_header_unit_applies_if_last_column_is_empty(load_with_table):
    scan = load_with_table("angle (deg),comment\n" + format_rows("{0},", ANGLES[:, None] / 10))
    np.testing.assert_allclose(scan.angles, np.radians(ANGLES / 10))
