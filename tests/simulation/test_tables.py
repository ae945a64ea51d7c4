import datetime
import decimal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fedcontract as fc

from_table = fc.simulation.datasets.from_table
NAN = float("nan")
CLEAN = "user,age,score,city\n007,31,1.5,Zürich\n7,45,,NA\nNA,28,-2,\n007,52,0.1,Rome\n"
CLEAN_COLUMNS = {
    "user": [b"007", b"007", b"7", b"NA"],
    "age": [31, 52, 45, 28],
    "score": [1.5, 0.1, NAN, -2.0],
    "city": ["Zürich".encode(), b"Rome", b"NA", b""],
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return from_table(path, "user", **options)

    return read


def assert_holds(table, expected):
    """Compares reprs, so that 1, 1.0 and True differ, and NaN equals itself."""
    clients = [table.arrays_for_client(client) for client in table.client_ids]
    found = {name: [x for own in clients for x in own[name].tolist()] for name in clients[0]}
    assert repr(found) == repr(expected)


def column_of(*cells, sep=","):
    return "".join(f"{user}{sep}{x}\n" for user, x in [("user", "x"), *(("a", x) for x in cells)])


def test_a_client_yields_its_rows_one_at_a_time(read):
    table = read(CLEAN)
    assert table.client_ids == ["007", "7", "NA"]
    assert list(table.create_tf_dataset_for_client("007").as_numpy_iterator()) == [
        {"user": b"007", "age": 31, "score": 1.5, "city": "Zürich".encode()},
        {"user": b"007", "age": 52, "score": 0.1, "city": b"Rome"},
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n" + CLEAN.replace("\n", "\n\n"),
        ",,,\n" + CLEAN.replace("\n", "\n,,,\n"),
        "\ufeff,,,,,,,\r\n,\r\n" + CLEAN.replace("\n", "\r\n,,,,,,,,,\r\n,\r\n , , , \r\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n").replace("city,", "city"),
    ],
)
def test_an_untidy_file_gives_the_same_as_a_clean_one(read, content):
    assert_holds(read(content), CLEAN_COLUMNS)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.replace(",", ";"), {"sep": ";"}),
        (CLEAN.replace(",", "\t"), {"sep": "\t"}),
        (CLEAN.replace(",", ";").replace(".", ","), {"sep": ";", "decimal": ","}),
        (CLEAN.replace("1.5", '"1,5"').replace("0.1", '"0,1"'), {"decimal": ","}),
        ("Report\n\n" + CLEAN, {"skiprows": 2}),
        ("Report,,,\n,,,\n" + CLEAN, {"header": 2}),
        ("Report\n" + CLEAN.replace(",", ";"), {"header": 1, "sep": ";"}),
        (CLEAN + "Total,156,,\n", {"skipfooter": 1}),
        (CLEAN.replace(",", ", "), {"skipinitialspace": True}),
        (CLEAN.replace("007,52", "007 ,52"), {"converters": {"user": str.strip}}),
    ],
)
def test_an_option_that_says_what_the_file_shows_may_be_left_out(read, content, options):
    assert_holds(read(content), CLEAN_COLUMNS)
    assert_holds(read(content, **options), CLEAN_COLUMNS)


@pytest.mark.parametrize(
    ("content", "advice", "options"),
    [
        (CLEAN.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
        (CLEAN.replace("ü", "\u0131").encode("utf-16-le"), "encoding=", None),
        (CLEAN.encode("latin-1"), "encoding=", {"encoding": "latin-1"}),
        (CLEAN.partition("\n")[2], "names=", {"names": list(CLEAN_COLUMNS)}),
        (CLEAN.replace("city", "age"), "named 'age'", {"header": 0, "names": list(CLEAN_COLUMNS)}),
        (CLEAN.replace("-2,", "-2"), "Line 4 has fewer.*\n.*\n.*on_bad", {"on_bad_lines": "error"}),
        (CLEAN + "4 rows\n", "skipfooter", {"skipfooter": 1}),
        (CLEAN + "Total,150,,\n", "Line 6.*\n.*\n.*skipfooter=1", {"skipfooter": 1}),
        (CLEAN + ",,,\nSource: us,,,\n", "Line 7.*\n.*\n.*skipfooter=1", {"skipfooter": 1}),
        (CLEAN.replace("y\n", "y\n,a,b,\n"), "no client in line 2", {"skiprows": [1]}),
        (CLEAN.replace("1.5", "1,5"), "Line 2 has more cells", None),
        (CLEAN.replace("0.1", "0,1"), "Line 5 has more cells", None),
        (CLEAN.replace("Rome", '"Rome'), "quote", None),
        (CLEAN.replace("\n7,", "\n,"), "no client in line 3", None),
        ("", "no header", None),
        ("user,x\n,\n", "no rows", None),
    ],
)
def test_a_refusal_names_the_cause_and_an_option_that_works(read, content, advice, options):
    with pytest.raises(ValueError, match=advice):
        read(content)
    if options:
        assert_holds(read(content, **options), CLEAN_COLUMNS)


@pytest.mark.parametrize(
    ("cells", "advice", "options", "expected"),
    [
        (["1", "?", "2"], r"na_values=\['\?'\]", {"na_values": ["?"]}, [1.0, NAN, 2.0]),
        (["-", "-", "-", "2"], "'-' in line 2", {"na_values": "-"}, [NAN, NAN, NAN, 2.0]),
        (["TRUE", "?"], "na_values", {"na_values": "?"}, [1.0, NAN]),
        (['"1,234"', "5"], 'decimal="." if', {"thousands": ","}, [1234, 5]),
        (["5 k", "6 k"], "converters", {"converters": {"x": lambda x: int(x[:-1])}}, [5, 6]),
        (["5%", "(6)", "7 €"], "dtype", {"dtype": {"x": str}}, [b"5%", b"(6)", "7 €".encode()]),
        ([2**53 + 1, ""], "round", {"dtype": {"x": str}}, [b"9007199254740993", b""]),
        ([10**20, 1], "dtype", {"dtype": {"x": float}}, [1e20, 1.0]),
    ],
)
def test_numbers_never_turn_into_text_unnoticed(read, cells, advice, options, expected):
    with pytest.raises(ValueError, match=advice):
        read(column_of(*cells))
    assert_holds(read(column_of(*cells), **options), {"user": [b"a"] * len(cells), "x": expected})


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (['"1,234.5"'], {"thousands": ","}, [1234.5]),
        (['"1.234,5"'], {"thousands": ".", "decimal": ","}, [1234.5]),
        (["1 234"], {"thousands": " "}, [1234]),
        (["$5", "$6"], {"converters": {"x": lambda x: int(x[1:])}}, [5, 6]),
    ],
)
def test_numbers_that_have_one_reading_need_no_option(read, cells, options, expected):
    for given in ({}, options):
        assert_holds(read(column_of(*cells), **given), {"user": [b"a"] * len(cells), "x": expected})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, "", "NA", " "], [1.0, NAN, NAN, NAN]),
        (["", ""], [NAN, NAN]),
        (["TRUE", "false"], [1.0, 0.0]),
        (["TRUE", "", "FALSE"], [1.0, NAN, 0.0]),
        ([2**53 + 1, 2**63 - 1], [2**53 + 1, 2**63 - 1]),
        ([" padded ", "word"], [b"padded", b"word"]),
        (["Emma", "Kim", "1984", "None"], [b"Emma", b"Kim", b"1984", b"None"]),
        (["01.02.2024", "2024-02-01"], [b"2024-02-01", b"2024-02-01"]),
        (['"one\n,\ntwo"'], [b"one\n,\ntwo"]),
    ],
)
def test_cells_keep_their_values(read, cells, expected):
    assert_holds(read(column_of(*cells) + ",\n"), {"user": [b"a"] * len(cells), "x": expected})


def test_empty_rows_of_tabs_make_no_difference(read):
    content = CLEAN.replace("\n", "\n,,,\n , , , \n \n,\n").replace(",", "\t")
    assert_holds(read(content, sep="\t"), CLEAN_COLUMNS)


def test_a_space_does_not_hide_a_quote(read):
    assert_holds(read('user,x\na, "one\nb,two"\n'), {"user": [b"a"], "x": [b"one\nb,two"]})


def test_marks_that_may_mean_something_else_are_refused(read):
    with pytest.raises(ValueError, match="'1,5' in line 3 is no plain number"):
        read(column_of('"1,234"', '"1,5"'), thousands=",")
    with pytest.raises(ValueError, match="two ways"):
        read(column_of("1.234", "7", sep=";"), sep=";")


@pytest.mark.parametrize(
    "options",
    [
        {"usecols": ["user", "age"]},
        {"usecols": ["age"]},
        {"usecols": [0, 1], "index_col": 0},
        {"usecols": [0, 1], "dtype": {"user": str}, "na_values": ["7"]},
        {"usecols": [0, 1], "sep": None},
    ],
)
def test_no_reader_option_changes_the_ids(read, options):
    table = read(CLEAN, **options)
    assert table.client_ids == ["007", "7", "NA"]
    assert table.arrays_for_client("007")["age"].tolist() == [31, 52]


@pytest.mark.parametrize("stored", [False, True], ids=["frame", "parquet"])
def test_typed_columns_become_numbers_or_text(tmp_path, stored):
    frame = pd.DataFrame(
        {
            "user": pd.Categorical([7, 10], categories=[7, 8, 10]),
            "count": pd.array([1, None], "Int64"),
            "flag": [True, None],
            "grade": pd.Categorical(["a", None]),
            "size": pd.Categorical([3, 4]),
            "price": [decimal.Decimal("1.5"), None],
            "when": pd.to_datetime(["2024-02-01 03:04", None]),
            "day": [datetime.date(2024, 2, 1), None],
            "wait": pd.to_timedelta(["1min", None]),
        }
    ).set_index("user")
    frame.to_parquet(tmp_path / "table.parquet")
    expected = {
        "user": [b"10", b"7"],
        "count": [NAN, 1.0],
        "flag": [NAN, 1.0],
        "grade": [b"", b"a"],
        "size": [4, 3],
        "price": [NAN, 1.5],
        "when": [b"", b"2024-02-01T03:04:00"],
        "day": [b"", b"2024-02-01"],
        "wait": [NAN, 60.0],
    }
    assert_holds(from_table(tmp_path / "table.parquet" if stored else frame, "user"), expected)


def test_a_frame_is_copied_without_its_empty_rows():
    frame = pd.DataFrame({"user": [7, None, 8], "x": [1.0, None, 2.0]}, index=[5, 5, 5])
    table = from_table(frame, "user")
    frame.iloc[0, 1] = 9
    assert_holds(table, {"user": [b"7", b"8"], "x": [1.0, 2.0]})


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"user": ["a", "b"], "x": [1, "n/a"]}), "'x' holds .* int and str"),
        (pd.DataFrame({"user": ["a"], "x": [[1, 2]]}), "'x' holds .* list"),
        (pd.DataFrame({"user": ["a", None], "x": [1, 2]}), "no client in row 2"),
        (pd.DataFrame({"user": [1e18], "x": [1]}), "too large"),
        (pd.DataFrame({"user": ["a", "b"], "x": pd.array([2**60, None])}), "would round"),
        (pd.DataFrame([["a", 1, 2]], columns=["user", "x", "x"]), "2 columns are named 'x'"),
        (pd.DataFrame({"users": ["a"]}), r"no column 'user' among \['users'\]"),
    ],
)
def test_a_frame_that_cannot_be_held_faithfully_is_refused(frame, message):
    with pytest.raises(ValueError, match=message):
        from_table(frame, "user")


def test_examples_stack_numbers_and_one_hot_text(read):
    examples = read(CLEAN).examples(["score", "city"], "age", fill={"score": 9})
    assert examples.feature_names == ("score", "city=NA", "city=Rome", "city=Zürich")
    (x, y), *_ = examples.batches_for_client("7", batch_size=8)
    assert (x.dtype, x.tolist(), y.tolist()) == (np.float32, [[9, 1, 0, 0]], [45])
    assert examples.arrays_for_client("NA")[0].tolist() == [[-2, 0, 0, 0]]


def test_a_list_of_targets_trains_a_bare_keras_regression(read):
    import keras

    def model_fn():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(loss="mse")
        return model

    data = read("user,x,y\na,1,3\nb,-1,-1\na,0,1\n").examples(["x"], ["y"])
    sgd = fc.learning.optimizers.build_sgdm(0.3)
    process = fc.learning.algorithms.build_weighted_fed_avg(model_fn, sgd)
    history = fc.simulation.train(process, data, rounds=30, batch_size=2, progress=False)
    assert [x.item() for x in history.weights.trainable] == pytest.approx([2, 1], abs=1e-3)


def test_both_sides_of_a_split_code_their_labels_alike(read):
    table = read("user,x,y\na,1,yes\nb,2,no\n")
    for side in fc.simulation.ClientData.train_test_client_split(table, 1, seed=0):
        examples, (client,) = side.examples(["x"], "y"), side.client_ids
        assert examples.class_names == ("no", "yes")
        assert examples.arrays_for_client(client)[1].tolist() == [{"a": 1, "b": 0}[client]]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (["score"], "age", "'score' has a gap in 1 of its 4 rows"),
        (["age"], "score", "no label in 1"),
        (["age"], "city", "no label in 1"),
        (["age"], "age", "cannot hold y"),
        (["height"], "age", "no column 'height'"),
    ],
)
def test_examples_that_would_spoil_training_are_refused(read, x, y, message):
    with pytest.raises(ValueError, match=message):
        read(CLEAN).examples(x, y)


def test_a_table_needs_no_tensorflow(tmp_path):
    (tmp_path / "table.csv").write_text(CLEAN, encoding="utf-8")
    program = (
        "import sys, fedcontract as fc\n"
        "table = fc.simulation.datasets.from_table('table.csv', 'user')\n"
        "table.examples(['city'], 'age').batches_for_client('7', 2)\n"
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_table_prints_its_number_of_clients():
    table = fc.simulation.datasets.from_table(pd.DataFrame({"site": ["a", "b", "a"]}), "site")
    assert repr(table) == "<Table of 2 clients>"
