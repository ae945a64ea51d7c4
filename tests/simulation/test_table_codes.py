"""Codes follow names wherever two tables meet."""

import keras
import numpy as np
import pandas as pd
import pytest

import fedcontract as fc

from_table = fc.simulation.datasets.from_table
split = fc.simulation.ClientData.train_test_client_split


def table(**columns):
    return from_table(pd.DataFrame({"site": "a", **columns}), "site")


def pairs(examples, client="a"):
    return [array.tolist() for array in examples.arrays_for_client(client)]


KNOWN = table(age=[1, 2, 3], soil=["clay", "peat", "sand"], tree=["Ash", "Birch", "Cedar"])
REFERENCE = KNOWN.examples(["age", "soil"], "tree")


def test_classes_categories_and_columns_are_matched_by_name():
    other = table(SOIL=["SAND", None], Age=[7, 8], kind=["cedar ", "birch"])
    coded = other.examples(["SOIL", "Age"], "kind").coded_like(REFERENCE)
    assert pairs(coded) == [[[7, 0, 0, 1], [8, 0, 0, 0]], [2, 1]]
    assert coded.class_names == ("Ash", "Birch", "Cedar")
    assert coded.feature_names == ("age", "soil=clay", "soil=peat", "soil=sand")


def test_an_empty_column_is_coded_as_gaps():
    other = table(age=[7], soil=[np.nan], tree=["Birch"]).examples(["age", "soil"], "tree", fill=5)
    assert pairs(other.coded_like(REFERENCE)) == [[[7, 0, 0, 0]], [1]]


def test_several_labels_follow_their_names():
    both = table(x=[0], u=[1], v=[2])
    coded = both.examples(["x"], ["v", "u"]).coded_like(both.examples(["x"], ["u", "v"]))
    assert pairs(coded)[1] == [[1, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tree": ["Oak"]}, "class 'Oak' is not among"),
        ({"soil": ["loam"]}, "category 'loam' of 'soil' is not among"),
        ({"tree": [1]}, "'tree' is numbers in one table"),
        ({"soil": [1]}, "'soil' is numbers in one table"),
        ({"age": ["old"]}, "'age' is numbers in one table"),
        ({"height": [1]}, "features are .*'height'"),
    ],
)
def test_what_a_model_has_no_place_for_is_refused_by_name(change, message):
    columns = {"age": [1], "soil": ["clay"], "tree": ["Ash"]} | change
    other = table(**columns).examples([name for name in columns if name != "tree"], "tree")
    with pytest.raises(ValueError, match=message):
        other.coded_like(REFERENCE)


def test_a_subset_needs_a_place_only_for_its_own_classes():
    other = table(site=["a", "b"], age=1, soil=["peat", "loam"], tree=["Cedar", "Oak"])
    sides = split(other.examples(["age", "soil"], "tree"), 1, seed=0)
    (side,) = (side for side in sides if side.client_ids == ["a"])
    assert pairs(side.coded_like(REFERENCE)) == [[[1, 0, 1, 0]], [2]]


def in_batches(data):
    return data.preprocess(lambda dataset: dataset.batch(4))


FORMS = {
    "examples": (lambda data: data, 4),
    "preprocessed subsets": (lambda data: split(in_batches(data), 1, seed=0)[0], None),
    "dicts": (lambda data: {"a": data.batches_for_client("a", 4)}, None),
}


def model_fn():
    """A model that is right already: the soil decides the tree."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax", use_bias=False)])
    model.set_weights([9 * np.eye(4, 3, -1)])
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.fixture(scope="module")
def processes():
    algorithms, sgd = fc.learning.algorithms, fc.learning.optimizers.build_sgdm(0.01)
    return algorithms.build_weighted_fed_avg(model_fn, sgd), algorithms.build_fed_eval(model_fn)


@pytest.mark.parametrize("form", FORMS)
def test_train_evaluates_on_a_table_that_lacks_a_class(processes, form):
    def data(x, soils, trees):
        sites = np.repeat(["a", "b"], len(trees))
        return change(table(site=sites, age=0, soil=soils * 2, tree=trees * 2).examples(x, "tree"))

    (change, batch_size), (process, evaluation) = FORMS[form], processes
    history = fc.simulation.train(
        process,
        data(["age", "soil"], ["clay", "peat", "sand"], ["Ash", "Birch", "Cedar"]),
        rounds=1,
        batch_size=batch_size,
        evaluation=evaluation,
        evaluation_data=data(["soil", "age"], ["peat", "Sand"], ["birch", "Cedar"]),
        progress=False,
    )
    assert history[-1].metrics["eval/accuracy"] == 1


def test_train_gives_a_second_table_the_spellings_and_dtypes_of_the_first(processes):
    import tensorflow as tf

    def to_pair(row):
        soil = tf.cast(row["soil"] == tf.constant(["clay", "peat", "sand"]), tf.float32)
        return tf.concat([[tf.cast(row["age"], tf.float32)], soil], 0), row["tree"]

    def data(**columns):
        return table(**columns).preprocess(lambda rows: rows.map(to_pair).batch(4))

    history = fc.simulation.train(
        processes[0],
        data(age=[0.5, 0], soil=["peat", "sand"], tree=[1, 2]),
        rounds=1,
        evaluation=processes[1],
        evaluation_data=data(TREE=[1.0, 2.0], Soil=["PEAT", "Sand"], age=[0, 0]),
        progress=False,
    )
    assert history[-1].metrics["eval/accuracy"] == 1
