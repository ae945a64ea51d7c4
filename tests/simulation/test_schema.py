"""A schema's declaration, its files, and a simulation's clients under it."""

import json

import numpy as np
import pandas as pd
import pytest

import fedcontract as fc
from fedcontract.simulation.datasets import from_schema, from_table

TOML = """
label = "ill"

[columns]
age = { type = "integer", mean = 50, scale = 10 }
sex = ["Female", "Male"]
"blood pressure" = { fill = 120, mean = 100, scale = 20 }
smoker = { type = "flag", fill = false }
stage = { categories = [1, 2], fill = 2 }
ill = ["no", "yes"]
"""
CSV = """site,ill,Age,sex,blood_pressure,smoker,stage,note
b,yes,60,MALE,140,TRUE,1,x
a,no,45,Female,,FALSE,2.0,
b,No,50,,100,,,y
"""
ROWS = {"a": [[-0.5, 1, 0, 1, 0, 0, 1]], "b": [[1, 0, 1, 2, 1, 1, 0], [0, 0, 0, 0, 0, 0, 1]]}


@pytest.fixture
def written(tmp_path):
    def write(text, name="table.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def schema(written):
    return fc.Schema.from_toml(written(TOML, "schema.toml"))


def test_a_schema_names_what_a_model_gets(schema):
    assert schema.feature_names == (
        *("age", "sex=Female", "sex=Male", "blood pressure", "smoker", "stage=1", "stage=2"),
    )
    assert schema.class_names == ("no", "yes")
    assert schema.input_spec == fc.to_type(((np.float32, [None, 7]), (np.int64, [None])))
    numbers = dict.fromkeys("abc", "number")
    assert str(fc.Schema(numbers, label="c").input_spec) == "<float32[?,2],float32[?]>"
    assert str(fc.Schema(numbers, label=["b", "c"]).input_spec) == "<float32[?,1],float32[?,2]>"
    assert str(fc.Schema(numbers, features=["c"]).input_spec) == "float32[?,1]"


def test_a_schema_survives_its_json_and_its_toml(schema, written):
    odd = fc.Schema(
        {'a "b".c': ["é\\", "😀"], "d": "flag", "e": {"scale": 1e-7}, "f": "integer"},
        label=["e", "f"],
        features=["d"],
    )
    for each in (schema, odd):
        assert fc.Schema.from_json(each.to_json().encode()) == each
        assert fc.Schema.from_toml(written(each.to_toml(), "again.toml")) == each
    assert odd != schema


def test_the_json_of_version_1_keeps_its_meaning():
    text = (
        '{"format_version": 1, "label": "y", "features": ["s", "a"], "columns": '
        '{"a": {"fill": 2.0, "mean": 5.0}, "s": {"categories": ["F", "M"]}, "y": {"type": "flag"}}}'
    )
    schema = fc.Schema.from_json(text)
    assert schema.feature_names == ("s=F", "s=M", "a")
    assert schema.to_json() == text


def with_columns(**columns):
    return json.dumps({"format_version": 1, "columns": columns})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 200_000, "nested too deeply"),
        (" " * 1_000_001, "too large"),
        (b"\xff\xff\xff", "Cannot read the schema"),
        ("[]", "format_version is None"),
        ('{"format_version": 2}', "reads version 1"),
        ('{"format_version": 1, "columns": {"a": "flag", "a": "number"}}', "repeats a key"),
        ('{"format_version": 1, "columns": ["a"]}', "needs a table"),
        ('{"format_version": 1, "columns": {"a": "flag"}, "label": 1}', "names of columns"),
        (with_columns(a={"type": ["flag"]}), "no type"),
        (with_columns(a={"mean": float("nan")}), "mean must be a number"),
        (with_columns(a={"fill": 10**400}), "fill must be a number"),
        (with_columns(a={"scale": 0}), "above 0"),
        (with_columns(a=[["x"]]), "category must be a number"),
        (with_columns(a=["x", 1]), "line of text"),
        (with_columns(a=["\ud800"]), "line of text"),
        (with_columns(**{"a\x1b[2J": "flag"}), "line of text"),
        (with_columns(a=list(range(1001))), "limit is 1,000"),
        (with_columns(**dict.fromkeys("abc", tuple(range(700)))), "2,100 entries"),
    ],
    ids=lambda given: str(given)[-30:].strip(),
)
def test_a_strangers_json_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        fc.Schema.from_json(text)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("fill = 120", "fil = 120", "'blood pressure': There is no key 'fil'. Did you mean fill"),
        ('"integer"', '"int"', "Did you mean integer"),
        ('label = "ill"', 'label = "sick"', "no column 'sick'"),
        ('ill = ["no", "yes"]', 'ill = "flag"\nlabel = "ill"', r"goes above \[columns\]"),
        ('ill = ["no", "yes"]', 'ill = { type = "flag", fill = 0 }', "takes no fill"),
        ("fill = 2", "fill = 3", "none of its categories"),
        ('"Male"', '"Female"', "lists 'Female' twice"),
        ("smoker =", "AGE =", "two spellings of one column"),
    ],
)
def test_a_mistake_in_the_file_is_named(written, right, wrong, cause):
    with pytest.raises(ValueError, match=cause):
        fc.Schema.from_toml(written(TOML.replace(right, wrong), "schema.toml"))


def test_a_table_a_frame_and_a_file_for_each_client_give_the_same_arrays(schema, written):
    frame = pd.read_csv(path := written(CSV))
    files = {x: written(own.to_csv(index=False), f"{x}.csv") for x, own in frame.groupby("site")}
    for source in ([path, "site"], [frame, "site"], [files]):
        clients = from_schema(schema, *source)
        arrays = {client: clients.arrays_for_client(client) for client in clients.client_ids}
        assert {client: x.tolist() for client, (x, _) in arrays.items()} == ROWS
        assert [y.tolist() for _, y in arrays.values()] == [[0], [1, 0]]
        assert clients.batches_for_client("b", 2).element_type == schema.input_spec


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("MALE", "M", r"'sex' has 'M' in 1 of its 3 rows, first in line 2(.|\n)*'sex=M'"),
        (",45,", ",45.5,", "'Age' has '45.5'"),
        (",45,", ",,", "'Age' has a gap"),
        (",45,", ",old,", "'old' in line 3 is no plain number"),
        (",140,", ",inf,", "'inf'"),
        (",140,", ",1e300,", "too large"),
        (",2.0,", ",3,", "'stage' has '3'"),
        ("b,No", "b,", "'ill' has a gap"),
        ("smoker", "smokes", "no column 'smoker'"),
    ],
)
def test_a_value_outside_the_schema_is_refused(schema, written, right, wrong, cause):
    clients = from_schema(schema, written(CSV.replace(right, wrong)), "site")
    with pytest.raises(ValueError, match=cause):
        clients.arrays_for_client("a")


def test_categories_may_differ_in_case_and_flags_may_be_words():
    frame = pd.DataFrame({"site": "a", "gene": ["Aa", "AA", "B "], "sure": ["yes", "No", ""]})
    schema = fc.Schema({"gene": ["AA", "Aa", "b"], "sure": {"type": "flag", "fill": 0.5}})
    x = from_schema(schema, frame, "site").arrays_for_client("a")
    assert x.tolist() == [[0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 1, 0.5]]
    with pytest.raises(ValueError, match="'aa'"):
        from_schema(schema, frame.assign(gene="aa"), "site").arrays_for_client("a")


def test_a_draft_codes_a_table_as_its_examples_do(written):
    path, names = written(CSV), ["Age", "sex", "smoker", "ill"]
    draft = fc.Schema.draft(path, names, label="ill")
    assert 'Age = "integer"\nsex = ["Female", "MALE"]\nsmoker = "flag"' in draft.to_toml()
    schema = fc.Schema(draft.columns, label="ill", features=names[:2])
    examples = from_table(path, "site").examples(names[:2], "ill")
    assert schema.feature_names == examples.feature_names
    np.testing.assert_equal(
        from_schema(schema, path, "site").arrays_for_client("b"), examples.arrays_for_client("b")
    )


def test_a_model_trains_on_its_schema_and_is_evaluated_on_no_other(schema, written):
    import keras

    def model():
        network = keras.Sequential([keras.Input([7]), keras.layers.Dense(2)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return fc.learning.models.from_keras_model(network, loss, schema.input_spec)

    process = fc.learning.algorithms.build_weighted_fed_avg(
        model, fc.learning.optimizers.build_sgdm(0.1)
    )
    clients = from_schema(schema, path := written(CSV), "site")
    history = fc.simulation.train(process, clients, rounds=2, batch_size=2)
    first, last = history.series("train/loss").values()
    assert last < first
    unscaled = from_table(path, "site").examples(["Age"], "ill")
    held_out = {"evaluation": process, "evaluation_data": unscaled}
    with pytest.raises(ValueError, match="another schema"):
        fc.simulation.train(process, clients, rounds=1, batch_size=2, **held_out)
