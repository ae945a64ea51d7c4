"""A table gives one result, however people and spreadsheets save it."""

import datetime
import gzip
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fedcontract as fc

from_table = fc.simulation.datasets.from_table
NAN = float("nan")
ROWS = [
    ["site", "dose_mg", "sex", "seen"],
    ["north", 0.25, "Male", datetime.date(2024, 1, 31)],
    ["north", 1200.5, "Female", datetime.date(2024, 2, 1)],
    ["south", -3, "Male", datetime.date(2024, 2, 1)],
    ["south", 1.125, "Male", datetime.date(2024, 3, 4)],
]
CLEAN = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = {
    "site": [b"north", b"north", b"south", b"south"],
    "dose_mg": [0.25, 1200.5, -3.0, 1.125],
    "sex": [b"Male", b"Female", b"Male", b"Male"],
    "seen": [b"2024-01-31", b"2024-02-01", b"2024-02-01", b"2024-03-04"],
}


def columns(table):
    clients = [table.arrays_for_client(client) for client in table.client_ids]
    return {name: [x for own in clients for x in own[name].tolist()] for name in clients[0]}


def with_dates(spelling):
    return re.sub(r"(\d{4})-(\d\d)-(\d\d)", spelling, CLEAN)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (path := tmp_path / "table.csv").write_bytes(text.encode())
        return columns(from_table(path, "site", **options))

    return read


@pytest.fixture
def read_cells(read):
    def read_cells(*cells, **options):
        return read("site,x\n" + "".join(f'a,"{cell}"\n' for cell in cells), **options)["x"]

    return read_cells


@pytest.fixture
def workbook(tmp_path):
    def workbook(change=None, **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        if change:
            change(sheet)
        book.save(path := tmp_path / "table.xlsx")
        return path

    return workbook


SAVED = {
    "semicolons": GERMAN,
    "thousands": GERMAN.replace("1200", "1.200"),
    "tabs": GERMAN.replace(";", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", ", ").replace("Female", '"Female"'),
    "single quotes": re.sub(r"[^,\n]+", r"'\g<0>'", CLEAN),
    "sep line": "\ufeffsep=;\r\n" + GERMAN,
    "titles": "Visits by site, March\n\n# Exported: today\n" + GERMAN,
    "a title that names a column": "Site,North,,\nYear,2024,,\n" + CLEAN,
    "a wide title": "By Ann, Bo, Cy, Di, Ed\n" + CLEAN,
    "padding": GERMAN.replace("Female", "Female\0\0"),
    "groups": "Who,,What,\n" + CLEAN,
    "code fence": f"```csv\n{CLEAN}```\n",
    "totals": GERMAN + ";;;\nTotal;1198,875;;\n",
    "upper case": CLEAN.replace("site,dose_mg,sex,seen", " SITE , DOSE_MG,SEX ,SEEN"),
    "units": re.sub(r"(h,[-\d.]+)", r"\1 mg", CLEAN),
    "brackets": CLEAN.replace(",-3", ",(3)"),
    "typography": CLEAN.replace(",-3", ",\u2212\uff13"),
    "spellings": CLEAN.replace("-3,Male", "-3,MALE").replace("5,Male", "5,Male ", 1),
    "ids with spaces": CLEAN.replace("south", "south\u00a0", 1),
    "day first": with_dates(r"\3/\2/\1"),
    "month first": with_dates(r"\2/\3/\1 12:00 AM"),
    "two spellings of a date": CLEAN.replace("2024-02-01", "1 Feb 2024", 1),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_table_gives_the_clean_result(read, form):
    assert repr(read(SAVED[form])) == repr(EXPECTED)


def test_a_workbook_gives_the_clean_result(workbook):
    notes = [["Read me"], ["Exported today"]]
    offset = [["Visits"], [], *([None, *row] for row in ROWS)]
    path = workbook(lambda sheet: sheet.merge_cells("B4:B5"), Notes=notes, Empty=[], Visits=offset)
    assert repr(columns(from_table(path, "site"))) == repr(EXPECTED)


def test_two_sheets_with_the_table_need_a_choice(workbook):
    path = workbook(March=ROWS[:2], April=ROWS)
    with pytest.raises(ValueError, match=r"(?s)'March' and 'April'.*sheet_name='March'"):
        from_table(path, "site")
    assert columns(from_table(path, "site", sheet_name="April")) == EXPECTED
    assert from_table(path, "site", sheet_name=0).client_ids == ["north"]


@pytest.mark.parametrize(
    ("cell", "value", "message"),
    [
        ("XFD1048576", 1, "1,048,576 rows and 16,384 columns"),
        ("B3", "=B2*2", "formula in cell B3"),
        ("B3", "about 5", "'about 5' in row 3"),
    ],
)
def test_a_workbook_that_cannot_be_read_faithfully_is_refused(workbook, cell, value, message):
    path = workbook(lambda sheet: sheet.__setitem__(cell, value), Visits=ROWS)
    with pytest.raises(ValueError, match=message):
        from_table(path, "site")


def test_a_long_text_in_many_cells_is_refused_before_it_is_copied(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "table.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sheet.xml", "<s><row>" + '<c t="s"><v>0</v></c>' * 2000 + "</row></s>")
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'a' * 10**6}</t></si></sst>")
    with pytest.raises(ValueError, match="too large to hold in memory"):
        from_table(path, "site")


def test_a_file_that_is_no_workbook_is_named(tmp_path):
    (path := tmp_path / "table.xlsx").write_text(CLEAN)
    with pytest.raises(ValueError, match=r"table\.xlsx cannot be read as a workbook"):
        from_table(path, "site")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN.replace(",", "::"), {"sep": "::"}),
        (CLEAN.replace(",", " \t "), {"sep": r"\s+"}),
        (CLEAN.replace("\n", "~"), {"lineterminator": "~"}),
        (CLEAN.replace("\n", "% a, remark\n% another\n"), {"comment": "%"}),
        ('A "title\n' + CLEAN + "west,?\n", {"skiprows": 1, "nrows": 4}),
        (CLEAN + "west,1,2,3,4\n", {"on_bad_lines": "skip"}),
        (with_dates(r"\3\2\1"), {"parse_dates": ["seen"], "date_format": "%d%m%Y"}),
        (CLEAN.replace("\n", ",more\n"), {"usecols": ["Dose mg", "sex", "seen", "site"]}),
    ],
)
def test_reader_options_say_what_a_file_does_not_show(read, text, options):
    assert repr(read(text, **options)) == repr(EXPECTED)


def test_a_compressed_file_is_unpacked(tmp_path):
    (path := tmp_path / "table.csv.gz").write_bytes(gzip.compress(GERMAN.encode()))
    assert columns(from_table(path, "site")) == EXPECTED


def test_an_option_wins_over_the_file(read):
    assert read("site,x;y\na,1;2\n", sep=",")["x;y"] == [b"1;2"]
    assert read("site,x\na,1.250\n", decimal=",")["x"] == [1250]
    assert repr(read("site,x\na,0.0\na,2\n", na_values={"X": [0]})["x"]) == repr([NAN, 2.0])
    with pytest.raises(TypeError, match="no option seperator"):
        read(CLEAN, seperator=";")


def test_other_columns_tell_a_decimal_mark_from_a_thousands_mark(read):
    assert read("site;x;y\na;1.250;0,5\n")["x"] == [1250]
    assert read("site;x;y\na;1.250;0.5\n")["x"] == [1.25]


@pytest.mark.parametrize("end", ["", "\n,\n"], ids=["even rows", "uneven rows"])
@pytest.mark.parametrize(
    ("cell", "advice", "options", "expected"),
    [
        ("01/02/2024", "dayfirst=True", {"dayfirst": True}, b"2024-02-01"),
        ("01/02/2024", "dayfirst=False", {"dayfirst": False}, b"2024-01-02"),
        ("1,234", 'decimal=","', {"decimal": ","}, 1.234),
        ("1,234", 'decimal="."', {"decimal": "."}, 1234),
        ("5 %", "dtype", {"dtype": {"x": str}}, b"5 %"),
    ],
)
def test_an_ambiguity_names_the_line_the_value_and_the_fix(
    read, end, cell, advice, options, expected
):
    text = f'Title\nsite,note,x\na,"two\nlines",\n\na,,"{cell}"{end}'
    with pytest.raises(ValueError, match=f"(?s)'{cell}' in line 6.*{advice}"):
        read(text)
    assert read(text, **options)["x"][-1] == expected


def test_integers_stay_integers_beside_a_sign_or_a_space(read_cells):
    assert repr(read_cells("1", "+2", " 3")) == "[1, 2, 3]"


def test_a_word_in_the_last_row_is_no_footer_beside_other_text(read):
    assert read("site,knee,n\na,partial,1\nb,total,1\n")["knee"] == [b"partial", b"total"]


def test_a_value_is_not_taken_for_the_header(read):
    with pytest.raises(ValueError, match="no column 'site'"):
        read("place,kind,n\nnorth,site,1\nsouth,ward,2\n")


def test_one_moment_has_one_spelling(read_cells):
    local = ["2024-02-01 15:04", "2024/2/1 15:04:00.000", "Feb 1, 2024 3:04 pm", "1.2.2024 15:04"]
    assert set(read_cells(*local)) == {b"2024-02-01T15:04:00"}
    assert read_cells("2024-02-01 15:04", "2024-02-01T00:00", "2024-02-01 00:00Z") == [
        b"2024-02-01T15:04:00",
        b"2024-02-01",
        b"2024-02-01T00:00:00+00:00",
    ]
    zoned = ["2024-02-01T00:04:05.5Z", "2024-01-31 19:04:05.50-05:00", "2024-02-01 05:34:05.5+0530"]
    assert set(read_cells(*zoned)) == {b"2024-02-01T00:04:05.5+00:00"}
    frame = pd.DataFrame({"site": "a", "x": pd.to_datetime(["2024-02-01"]), "y": "1 Feb 2024"})
    found = columns(from_table(frame, "site"))
    assert found["x"] == found["y"] == [b"2024-02-01"]


def test_ids_and_free_text_keep_their_case(read_cells):
    assert read_cells("aB3", "Ab3", "x7", "y8") == [b"aB3", b"Ab3", b"x7", b"y8"]
    assert read_cells("aB3", "Ab3", "aB3", "aB3") == [b"aB3", b"Ab3", b"aB3", b"aB3"]
    assert read_cells("Go on.", "go on", "No.") == [b"Go on.", b"go on", b"No."]


def test_what_only_looks_like_a_date_is_left_or_refused(read_cells):
    assert read_cells("7732-18-5", "1310-1-2") == [b"7732-18-5", b"1310-1-2"]
    assert read_cells("2024/2/30", "2024/2/3", "soon") == [b"2024/2/30", b"2024-02-03", b"soon"]
    with pytest.raises(ValueError, match="'13/2/24' in line 3 lacks its century"):
        read_cells("2024-02-13", "13/2/24")
    mixed = read_cells("2024-02-13", "13/2/24", parse_dates=["x"], date_format="mixed")
    assert mixed == [b"2024-02-13"] * 2


def test_a_verbatim_column_is_kept_as_it_is(tmp_path):
    (path := tmp_path / "table.csv").write_text("site,x,gene\na,1,AA\na,2,Aa\na,3,aa\n")
    table = from_table(path, "site", verbatim=["gene"])
    assert table.examples(["x"], "gene").class_names == ("AA", "Aa", "aa")


@pytest.mark.parametrize("twin", ["St Ann.", "St  Ann", "\uff33t Ann"])
def test_clients_that_only_typography_tells_apart_need_a_choice(read, twin):
    with pytest.raises(ValueError, match="in line 4 may be the client 'St Ann'"):
        read(f"site,x\nSt Ann,1\nSt Ann,2\n{twin},3\n")


def test_clients_that_only_case_tells_apart_need_a_choice(read):
    text = "site,x\nnorth,1\nnorth,2\nNorth,3\n"
    with pytest.raises(ValueError, match=r"(?s)'North' in line 4 may be the client 'north'"):
        read(text)
    assert set(read(text, converters={"site": str.lower})["site"]) == {b"north"}
    assert set(read(text, verbatim=["site"])["site"]) == {b"north", b"North"}


@pytest.mark.parametrize("kind", [object, "category", "string"])
def test_spellings_of_a_class_get_the_same_code_in_every_table(kind):
    for spellings in (["Male", "male ", "MALE", "female"], ["male", "male", "male", "Female."]):
        frame = pd.DataFrame({"site": "a", "x": 1, "sex": pd.Series(spellings, dtype=kind)})
        examples = from_table(frame, "site").examples(["x"], "sex")
        assert examples.arrays_for_client("a")[1].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("last", [False, None])
def test_truth_values_have_one_dtype_with_or_without_a_gap(read_cells, last):
    frame = pd.DataFrame({"site": "a", "x": [True, last]})
    assert from_table(frame, "site").arrays_for_client("a")["x"].dtype == np.float64
    assert {type(x) for x in read_cells("TRUE", "" if last is None else "false")} == {float}


def test_truth_values_are_still_integer_labels():
    frame = pd.DataFrame({"site": "a", "x": 1, "ill": [True, False]})
    _, labels = from_table(frame, "site").examples(["x"], "ill").arrays_for_client("a")
    assert (labels.dtype, labels.tolist()) == (np.int64, [1, 0])
