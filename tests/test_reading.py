"""Files as people save them are read correctly, or rejected with a message that names the cause."""

import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import DATA_DIRECTORY

import jaxvcm as vcm
from jaxvcm.cli.main import main
from jaxvcm.cli.reading import ReadOptions, read_table
from jaxvcm.cli.totals import find_total_row

INPUT_DIRECTORY = DATA_DIRECTORY / "inputs"
CLEAN = pd.read_csv(INPUT_DIRECTORY / "clean.csv")
TOTAL = CLEAN[["price", "visits"]].sum().round(2).to_frame().T
MODIFIER_FORMULA = "visits ~ vc(price, along=date)"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.csv"


@pytest.fixture
def get_error(capsys):
    def run(path, formula, *flags):
        assert main(["fit", str(path), formula, "--method", "mle", *flags]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def read_columns(path, *columns, **options):
    return read_table(path, ReadOptions(columns, **options))


def compute_slope(frame, outcome):
    return np.polyfit(frame.price, frame[outcome], 1)[0]


@pytest.mark.parametrize("separator", [";", "\t", ",", "|"])
def test_decimal_mark_applies_to_every_column(path, separator):
    pd.read_csv(INPUT_DIRECTORY / "european.tsv", sep="\t", dtype=str).to_csv(path, sep=separator, index=False)
    frame = read_columns(path, "price", "sales")
    assert compute_slope(frame, "sales") == pytest.approx(-406.4, abs=0.05)
    assert read_columns(path, "sales").sales.equals(frame.sales)  # the unused column has the decimal commas


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1.234,1\n2.500,2\n", [1.234, 2.5]),
        ("a\tb\n1.234\t0.5\n2.500\t2\n", [1.234, 2.5]),
        ('a,b\n"1,234",0.5\n"2,500",2\n', [1234, 2500]),
        ("a;b\n1 234,5;1\n−2;2\n", [1234.5, -2]),
        ("a;b\n1’234.5;1\n１２;2\n", [1234.5, 12]),
        ('a,b\n0.5,"1,2"\n1.234,"3,4"\n', [0.5, 1.234]),
        ("a,b\n+1e-3,1\n-Inf,2\n", [0.001, -np.inf]),
        ("a,b\n9007199254740993,1\n9007199254740992,2\n", [9007199254740993, 9007199254740992]),
    ],
)
def test_reads_numbers(path, text, expected):
    path.write_text(text, encoding="utf-8")
    assert read_columns(path, "a").a.tolist() == expected


@pytest.mark.parametrize("text", ["a\tb\n1.234\t1\n2.500\t2\n", 'a,b\n1.234,"1,234"\n2.500,2\n'])
def test_ambiguous_decimal_mark_needs_the_flag(path, text):
    path.write_text(text)
    with pytest.raises(vcm.DataError, match=r"'1.234' \(row 2\).*--decimal"):
        read_columns(path, "a", "b")
    assert read_columns(path, "a", decimal_mark=",").a.tolist() == [1234, 2500]
    assert read_columns(path, "a", decimal_mark=".").a.tolist() == [1.234, 2.5]


def test_number_that_contradicts_the_flag_is_rejected():
    with pytest.raises(vcm.DataError, match=r"'3.75' at row 2.*--decimal"):
        read_columns(INPUT_DIRECTORY / "clean.csv", "price", decimal_mark=",")


def test_decimal_mark_does_not_apply_to_stored_numbers(tmp_path):
    pd.DataFrame({"a": [3.521, "2,5", "NA"]}).to_excel(tmp_path / "data.xlsx", index=False)
    np.testing.assert_array_equal(read_columns(tmp_path / "data.xlsx", "a").a, [3.521, 2.5, np.nan])


@pytest.mark.parametrize("filename", ["sum_row.csv", "total_then_note.csv"])
def test_total_names_its_row(get_error, filename):
    message = get_error(INPUT_DIRECTORY / filename, "visits ~ price")
    assert "Row 62 " in message
    assert "sum of the other rows in 'visits', 'price'" in message


def build_subtotal(rows):
    return rows[["price", "visits"]].sum().to_frame().T


@pytest.mark.parametrize(
    ("parts", "row"),
    [
        pytest.param([TOTAL, CLEAN], 2, id="first"),
        pytest.param([CLEAN, TOTAL], 62, id="no label"),
        pytest.param([CLEAN[:20], TOTAL, CLEAN[20:]], 22, id="middle"),
        pytest.param([CLEAN, TOTAL.assign(price=3.08)], 62, id="average price"),
        pytest.param([CLEAN, TOTAL.round(-1)], 62, id="rounded"),
        pytest.param([CLEAN[2:], TOTAL], 60, id="deleted rows"),
        pytest.param([CLEAN, TOTAL / 60, TOTAL], 63, id="after an average"),
        pytest.param([CLEAN[:5], build_subtotal(CLEAN[:5])], 7, id="five rows"),
        pytest.param([CLEAN[:9], build_subtotal(CLEAN[:9]), CLEAN[9:], build_subtotal(CLEAN[9:])], 11, id="subtotals"),
        pytest.param(
            [build_subtotal(CLEAN[:9]), CLEAN[:9], build_subtotal(CLEAN[9:]), CLEAN[9:], TOTAL], 64, id="pivot table"
        ),
    ],
)
def test_total_is_found_by_its_values(path, parts, row):
    frame = pd.concat(parts).round(2)
    frame.to_csv(path, index=False)
    with pytest.raises(vcm.DataError, match=f"Row {row} .* is a total"):
        read_columns(path, "price", "visits")
    assert len(read_columns(path, "price", "visits", allow_totals=True)) == len(frame)


def build_pivot_table(rng, layout):
    """Return two columns of small counts in groups, and whether each row is a total."""

    def add_total(parts):
        total = [(sum(row for row, is_total in parts if not is_total), True)]
        return total + parts if layout.endswith("above") else parts + total

    def build_group():
        return add_total([(rng.poisson(3, 2), False) for _ in range(rng.integers(2, 6))])

    groups = [add_total(build_group() + build_group()) if "nested" in layout else build_group() for _ in range(5)]
    values, is_total = zip(*(row for group in groups for row in group))
    return pd.DataFrame(values, dtype=float), is_total


@pytest.mark.parametrize("layout", ["above", "below", "nested above", "nested below"])
def test_small_subtotals_are_found_together_but_not_when_shuffled(layout):
    rng = np.random.default_rng(0)
    for _ in range(10):
        frame, is_total = build_pivot_table(rng, layout)
        assert is_total[find_total_row([frame[0], frame[1]]).row]
        observations = frame[~np.array(is_total)].sample(frac=1, random_state=rng)
        assert find_total_row([observations[0], observations[1]]) is None


def test_equivalent_spellings_are_one_level(path):
    path.write_text("town\nNi\u0302mes\nN\u00eemes\nLyon\0\nLyon\nNULL\n", encoding="utf-8")
    assert read_columns(path, "town").town.tolist() == ["Ni\u0302mes"] * 2 + ["Lyon"] * 2 + [pd.NA]


def test_total_is_found_in_binary_files_and_unused_columns(tmp_path):
    frame = pd.concat([CLEAN, TOTAL.assign(price=3.08)])
    frame.to_excel(tmp_path / "data.xlsx", index=False)
    frame.to_parquet(tmp_path / "data.parquet", index=False)
    for filename in "data.xlsx", "data.parquet":
        with pytest.raises(vcm.DataError, match=r"is a total.*'visits'"):
            read_columns(tmp_path / filename, "price")


@pytest.mark.parametrize(
    "values",
    [
        pytest.param([1, 2, 3, 4, 5, 6], id="sequence"),
        pytest.param([1000, 2000, 3000], id="doses"),
        pytest.param([0, 1, 0, 0, 1, 0, 2], id="sparse counts"),
        pytest.param([-2.5, -1.25, 0, 1.25, 2.5], id="centered"),
        pytest.param([1.1, 0.9] * 50 + [9999], id="outlier"),
    ],
)
def test_coincidental_sum_is_not_a_total(path, values):
    pd.DataFrame({"a": values, "b": values, "company": ["Shell"] * (len(values) - 1) + ["Total"]}).to_csv(path)
    assert read_columns(path, "a", "b", "company").a.tolist() == values


def test_detection_limit_shows_the_cell(get_error):
    assert "'<LOD' at row 2" in get_error(INPUT_DIRECTORY / "detection_limit.csv", "visits ~ price")


@pytest.mark.parametrize(("marker", "marker_count"), [("-", 24), ("ND", 24), ("ND", 54), ("<0.5", 40), ("12²", 1)])
@pytest.mark.parametrize("decimal_mark", [".", ","])
def test_text_among_numbers_shows_the_cell(path, get_error, marker, marker_count, decimal_mark):
    price = CLEAN.price.astype(str).str.replace(".", decimal_mark).mask(CLEAN.index < marker_count, marker)
    CLEAN.assign(price=price).to_csv(path, sep=";", index=False)
    assert f"{marker!r} at row 2" in get_error(path, "visits ~ price")
    with pytest.raises(vcm.DataError, match=f"{marker!r} at row 0"):
        vcm.Model("visits ~ price", CLEAN.assign(price=price))


def test_numbers_among_labels_are_a_factor(path):
    CLEAN.assign(size=["0", "1", "2", "3+", "3+"] * 12, engine=["4", "6", "8", "rotary"] * 15).to_csv(path)
    model = vcm.Model("visits ~ size + C(engine)", read_columns(path, "visits", "size", "engine"))
    levels = [factor.levels for factor in model.design.structure.spec.factors.values() if factor.levels]
    assert levels == [("0", "1", "2", "3+"), (4, 6, 8, "rotary")]


def test_dropping_a_note_leaves_numbers(path):
    path.write_text(CLEAN[["visits", "price"]].to_csv(index=False) + "Source: till data,\n")
    with pytest.warns(vcm.ModelWarning, match="Dropped 1 of 61"):
        estimate = vcm.Model("visits ~ price", read_columns(path, "visits", "price"), missing="drop").optimize()
    assert estimate.summary().estimate["price"] == pytest.approx(-202.4, abs=0.05)


@pytest.mark.parametrize("marker", ["NULL", "null", "N/A", "\\N", "#REF!", "NA", "None", "-"])
def test_missing_marker_is_not_a_level(path, get_error, marker):
    path.write_text((INPUT_DIRECTORY / "null_label.csv").read_text().replace("NULL", marker))
    first_row = 1 + path.read_text().partition(f",{marker},")[0].count("\n")
    assert f"first at row {first_row}." in get_error(path, "visits ~ store")


def test_none_is_a_level_among_other_labels(path):
    path.write_text("pain\nNone\nMild\nSevere\n")
    assert read_columns(path, "pain").pain.tolist() == ["None", "Mild", "Severe"]


@pytest.mark.parametrize(
    ("filename", "date_format", "last_date"),
    [
        ("month_names.csv", "%b %Y", "2024-10-01"),
        ("clock_times.csv", "%H:%M", "1900-01-01 19:00"),
        ("day_first.csv", "%d/%m/%Y", "2024-10-22"),
    ],
)
def test_dates_as_text_need_the_flag(get_error, filename, date_format, last_date):
    message = get_error(INPUT_DIRECTORY / filename, MODIFIER_FORMULA)
    assert "--date-format" in message
    assert "pandas" not in message
    dates = read_columns(INPUT_DIRECTORY / filename, "date", date_format=date_format).date
    assert dates.iloc[-1] == pd.Timestamp(last_date)


@pytest.mark.parametrize(
    "date_format", ["%Y-%m", "%m/%Y", "%b-%y", "%B %Y", "%Y年%m月", "%d-%b", "%G-W%V", "%I:%M %p", "%a %d %b %Y"]
)
def test_partial_dates_are_not_groups(path, get_error, date_format):
    dates = pd.date_range("2024-01-01", periods=len(CLEAN), freq="121h")
    CLEAN.assign(date=dates.strftime(date_format)).to_csv(path, index=False)
    assert "--date-format" in get_error(path, MODIFIER_FORMULA)


@pytest.mark.parametrize("date_format", ["%Y%m%d", "%d%m%Y", "%y%m%d"])
def test_date_format_applies_to_digits(tmp_path, date_format):
    dates = pd.to_datetime(CLEAN.date)
    frame = CLEAN.assign(date=dates.dt.strftime(date_format).astype(int), visits=100 * CLEAN.visits + 51)
    frame.to_csv(tmp_path / "data.csv", index=False)
    frame.to_excel(tmp_path / "data.xlsx", index=False)
    for filename in "data.csv", "data.xlsx":
        actual = read_columns(tmp_path / filename, "date", "visits", date_format=date_format)
        assert actual.date.tolist() == dates.tolist()
        assert actual.visits.tolist() == frame.visits.tolist()


def test_long_columns_keep_their_types(path):
    frame = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=5000), "x": np.arange(5000) % 7 / 4})
    frame.assign(marked=frame.x.astype(object).mask(frame.index % 2 == 0, "ND")).to_csv(path, index=False)
    actual = read_columns(path, "date", "x", "marked")
    assert actual[["date", "x"]].to_dict("list") == frame.to_dict("list")
    with pytest.raises(vcm.DataError, match="'ND' at row 2"):
        vcm.Model("x ~ marked", actual)  # every second row, the sample of the text check, is ND


def test_unused_or_absent_date_format_warns():
    with pytest.warns(vcm.ModelWarning, match="--date-format %Y%m%d"):
        read_columns(INPUT_DIRECTORY / "compact_dates.csv", "date")
    with pytest.warns(vcm.ModelWarning, match="matches none"):
        read_columns(INPUT_DIRECTORY / "clean.csv", "visits", date_format="%Y%m%d")


@pytest.mark.parametrize("zone", ["Z", "+09:00", "+0900", "+09"])
def test_times_need_a_zone_in_all_rows_or_none(path, zone):
    path.write_text(f"time\n2024-01-01 09:00{zone}\n2024-01-02 09:00\n")
    with pytest.raises(vcm.DataError, match=r"with a zone \(row 2\) and without one \(row 3\)"):
        read_columns(path, "time")
    path.write_text(f"time\n2024-01-01 09:00{zone}\n2024-01-02 09:00-05:00\n")
    assert read_columns(path, "time").time.dt.hour.tolist() == [9 if zone == "Z" else 0, 14]


def test_time_in_a_daylight_saving_gap_names_its_row(path):
    path.write_text("time\n2024-03-09 02:30 America/New_York\n2024-03-10 02:30 America/New_York\n")
    with pytest.raises(vcm.DataError, match="2024-03-10 02:30"):
        read_columns(path, "time", date_format="%Y-%m-%d %H:%M %Z")


def test_damaged_binary_files_give_one_line(tmp_path, get_error):
    assert "not a valid xlsx" in get_error(INPUT_DIRECTORY / "truncated_sheet.xlsx", "visits ~ price")
    with zipfile.ZipFile(tmp_path / "data.xlsx", "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    assert "not a valid xlsx" in get_error(tmp_path / "data.xlsx", "visits ~ price")
    (tmp_path / "data.parquet").write_bytes(b"PAR1" + CLEAN.to_parquet()[200:])
    assert "not a valid Parquet" in get_error(tmp_path / "data.parquet", "visits ~ price")
    assert "No such file" in get_error(tmp_path / "absent.xlsx", "visits ~ price")
