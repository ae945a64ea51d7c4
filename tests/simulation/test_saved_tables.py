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
    "short years": with_dates(r"\2/\3/24"),
    "a second header": CLEAN.replace("south", "\ufeffsite,dose_mg,sex,seen\nsouth", 1),
    "totals in German": GERMAN + "Summe;1198,875;;\n",
    "totals with a count": CLEAN + "Total (n=4),1198.875,,\n",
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


@pytest.fixture(params=["csv", "xlsx"])
def read_rows(request, read, workbook):
    def read_rows(rows):
        if request.param == "xlsx":
            return columns(from_table(workbook(Visits=rows), "site"))
        return read("".join(",".join(map(str, row)) + "\n" for row in rows))

    return read_rows


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#SPILL!", "#NV", "#VALEUR!", "#¡REF!"])
def test_the_error_of_a_formula_is_a_gap_in_any_column(read_rows, error):
    filled_down_too_far = ["", error, "", ""]
    table = read_rows([*ROWS, ["south", error, error, error], filled_down_too_far])
    gaps = {"site": b"south", "dose_mg": NAN, "sex": b"", "seen": b""}
    assert repr(table) == repr({name: [*EXPECTED[name], gap] for name, gap in gaps.items()})


def test_the_error_of_a_formula_is_no_client(read_rows):
    with pytest.raises(ValueError, match=r"names no client in (line|row) 3"):
        read_rows([*ROWS[:2], ["#N/A", *ROWS[2][1:]]])


def test_text_that_is_like_an_error_is_a_value(read_cells):
    assert read_cells("#WOW!", "#1", "see #N/A") == [b"#WOW!", b"#1", b"see #N/A"]


@pytest.mark.parametrize(
    "options",
    [
        {"verbatim": "X"},
        {"converters": {"x": str}},
        {"converters": {1: str}},
        {"keep_default_na": False},
    ],
)
def test_an_option_keeps_the_error_of_a_formula(read_cells, options):
    assert read_cells("#CA", "#NV", **options) == [b"#CA", b"#NV"]


def test_a_column_with_no_name_can_be_verbatim_too(read):
    assert read("site,x,\na,1,#NV\n", verbatim="Unnamed: 2")["Unnamed: 2"] == [b"#NV"]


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
    assert read_cells("10/20/30", "50/60/70") == [b"10/20/30", b"50/60/70"]
    assert read_cells("1.2.10", "10-12-14") == [b"1.2.10", b"10-12-14"]
    with pytest.raises(ValueError, match="'24-02-13' in line 3 may begin or end with its year"):
        read_cells("2024-02-13", "24-02-13")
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


def test_the_numbers_that_a_workbook_stores_are_never_guessed(workbook):
    rows = [["site", "x", "y"], ["a", 1.234, 1.234], ["a", 3.125, 3.125], ["a", "2,5", 7]]
    found = columns(from_table(workbook(Visits=rows), "site"))
    assert (found["x"], found["y"]) == ([1.234, 3.125, 2.5], [1.234, 3.125, 7])
    with pytest.raises(ValueError, match="'1,234' in row 3 can be read in two ways"):
        from_table(workbook(Visits=[["site", "x"], ["a", 2.5], ["a", "1,234"]]), "site")


def test_one_typed_comma_does_not_make_thousands_of_fractions(read_cells):
    with pytest.raises(ValueError, match=r"'1\.234' in line 2 can be read in two ways"):
        read_cells("1.234", "3.125", "2,5")
    assert read_cells("1.234", "3.125,5") == [1234, 3125.5]


def test_grades_and_lists_of_answers_are_no_numbers(read, read_cells):
    with pytest.raises(ValueError, match="'2-' in line 3"):
        read_cells("1", "2-", "2", "3-")
    assert read_cells("1.00", "2.50-") == [1, -2.5]
    answers = 'site,x,y\na,"1,2",1.5\na,"2,3",2.5\na,3,1\n'
    with pytest.raises(ValueError, match="'1,2' in line 2 may be a list"):
        read(answers)
    assert read(answers, dtype={"x": str})["x"] == [b"1,2", b"2,3", b"3"]


@pytest.mark.parametrize(
    ("head", "footer"),
    [
        ("site,x,y\nA,1,2\nB,3,4\n", "Total,4,6\nSource: WHO,,\n"),
        ("site,x,y\nA,1,2\nB,3,4\n", "Gesamt,4,6\nMittelwert,2,3\n"),
        ("site,x,y\nA,1,2\nB,3,4\n", "Source: WHO,,\n"),
        ("site,x,y\nA,1,2\nB,3,4\n", "Figures are provisional,,\n"),
        ("site,x,y\nA,1,2\nB,3,4\n", "Average,2,3\n"),
        ("site,x\nA,1\nB,3\n", "* provisional,\n"),
        ("site,x\nA,1\nB,3\n", "Source: WHO, 2020\n"),
        ("site,x\nA,1\nB,3\n\n", "WHO,\n"),
    ],
)
def test_a_footer_is_refused_at_its_first_line(read, workbook, head, footer):
    line, count = head.count("\n") + 1, footer.count("\n")
    path = workbook(Visits=[row.split(",") for row in (head + footer).splitlines()])
    with pytest.raises(ValueError, match=f"(?s)Line {line},.*skipfooter={count},"):
        read(head + footer)
    with pytest.raises(ValueError, match=f"(?s)Row {line},.*skipfooter={count},"):
        from_table(path, "site")
    assert read(head + footer, skipfooter=count) == read(head)


@pytest.mark.parametrize("last", ["C,,", "Isle of Man,,", "All Saints,9,", "Average,7,1"])
def test_an_ordinary_last_row_is_kept(read, last):
    assert last.split(",")[0].encode() in read(f"site,x,y\nA,1,2\nB,3,4\n{last}\n")["site"]


def test_totals_above_a_skipped_note_are_left_out(read):
    assert read("site,x,y\nA,1,2\nB,3,4\nTotal,4,6\nWHO\n", skipfooter=1)["site"] == [b"A", b"B"]


def test_two_rows_that_may_be_the_header_need_a_choice(read):
    text = "site,North\nsex,site\nm,A\n"
    with pytest.raises(ValueError, match="header=0 with skiprows=0 or 1"):
        read(text)
    assert read(text, header=0, skiprows=1) == {"sex": [b"m"], "site": [b"A"]}


def test_sums_that_may_match_by_chance_drop_no_row(read):
    text = "op,site,y\npartial,1,0\nnone,2,1\ntotal,3,1\n"
    with pytest.raises(ValueError, match=r"(?s)Line 4.*skipfooter=0"):
        read(text)
    assert read(text, skipfooter=0)["site"] == [b"1", b"2", b"3"]
    assert read("site,x,y\nA,1,2\nB,3,4\nTotal,4,6\n")["site"] == [b"A", b"B"]


@pytest.mark.parametrize("title", ["", "site,North\n", "Site,North\nWard,East\n\n"])
def test_a_table_of_text_has_one_header(read, title):
    found = read(title + "site,sex\nA,m\nsite,sex\nB,f\n")
    assert found == {"site": [b"A", b"B"], "sex": [b"m", b"f"]}


@pytest.mark.parametrize(
    "options", [{}, {"parse_dates": ["x"]}, {"parse_dates": ["x"], "date_format": "mixed"}]
)
def test_short_years_follow_the_order_of_their_column(read_cells, options):
    found = read_cells("25/04/2024", "03/04/24", "03/04/2024", "3-Apr-85", **options)
    assert found == [b"2024-04-25", b"2024-04-03", b"2024-04-03", b"1985-04-03"]
    assert set(read_cells("2024-04-03", "3/4/24", dayfirst=True, **options)) == {b"2024-04-03"}
    with pytest.raises(ValueError, match=r"(?s)'1/5/24' in line 2.*dayfirst"):
        read_cells("1/5/24", "01/05/24", **options)
    assert set(read_cells("1/5/24", "01/05/24", dayfirst=False, **options)) == {b"2024-01-05"}


def test_dayfirst_leaves_a_date_that_begins_with_its_year(read_cells):
    assert read_cells("20240403", parse_dates=["x"], dayfirst=True) == [b"2024-04-03"]


def test_a_column_of_one_word_for_a_gap_is_not_lost_in_a_second_table(tmp_path):
    def examples(*words, **options):
        (path := tmp_path / "t.csv").write_text("\n".join(["site,x,y", *words]))
        return from_table(path, "site", **options).examples(["x"], "y", fill=9)

    training = examples("a,None,None", "a,Mild,Mild", "a,NA,Mild")
    x, y = examples("a,None,None").coded_like(training).arrays_for_client("a")
    assert (x.tolist(), y.tolist()) == ([[0, 0, 1]], [1])
    with pytest.raises(ValueError, match="dtype"):
        examples("a,NA,Mild").coded_like(training)
    x, _ = examples("a,NA,Mild", dtype={"x": str}).coded_like(training).arrays_for_client("a")
    assert x.tolist() == [[0, 1, 0]]
    for gap in ("NA", "None"):
        x, _ = examples(f"a,{gap},Mild").coded_like(examples("a,5,Mild")).arrays_for_client("a")
        assert x.tolist() == [[9]]


def test_a_category_with_a_digit_has_one_spelling(read_cells):
    assert set(read_cells(*["Type1", "type1", "TYPE1"] * 3)) == {b"Type1"}


def test_text_that_an_option_asks_for_is_not_respelled(read, read_cells):
    assert read("site,x\n1.0,1\n1,2\n", dtype={"site": str})["site"] == [b"1", b"1.0"]
    assert read_cells("01/02/2024", converters={"x": str}) == [b"01/02/2024"]
