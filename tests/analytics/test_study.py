"""What a study finds out about the sites' columns, and a table's clients as an argument."""

import numpy as np
import pandas as pd
import pytest

import fedcontract as fc
from fedcontract.analytics import Study, crosstab, describe, queries

from_table = fc.simulation.datasets.from_table


def levels_of(values, sites="a", min_records=None):
    table = from_table(pd.DataFrame({"site": sites, "x": values}), "site")
    (factor,) = Study(table, min_records=min_records).factors(["x"])
    return factor.levels, factor.has_rare


@pytest.mark.parametrize("min_records", [1, 3])
def test_levels_are_those_of_the_pooled_table(min_records):
    long = "é" * 100
    columns = {
        "text": ["b", long, None, "a, b"],
        "genes": ["AA", "Aa", "AA", "Aa"],
        "whole": [2, 10, -1, 2],
        "floats": [2, None, -0.0, 0.1],
        "flags": [True, None, False, True],
    }
    frame = pd.concat([pd.DataFrame(columns | {"site": "a"})] * 3)
    study = Study(from_table(frame, "site", verbatim=["genes"]), min_records=min_records)
    factors = study.factors(list(columns))
    expected = [("a, b", "b", long), ("AA", "Aa"), (-1, 2, 10), (0.0, 0.1, 2.0), (False, True)]
    assert repr([factor.levels for factor in factors]) == repr(expected)
    assert not any(factor.has_rare for factor in factors)


def test_what_leaves_a_site_does_not_depend_on_its_rare_values(monkeypatch):
    call, answers = queries.Query.__call__, []

    def spy(query, *given):
        sums = call(query, *given)
        answers.append(fc.arrays.flatten([sums.disclosed, sums.withheld]))
        return sums

    monkeypatch.setattr(queries.Query, "__call__", spy)
    for rare in ["Smith", "Smith"], ["Huntington's disease", "x"]:
        assert levels_of(["flu"] * 5 + rare, min_records=3) == (("flu",), True)
    np.testing.assert_equal(answers[: len(answers) // 2], answers[len(answers) // 2 :])


def test_a_level_that_is_rare_at_one_site_is_named_by_another():
    assert levels_of(["u"] * 4, list("aaab"), min_records=3) == (("u",), False)


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.arange(1500.0), "more than 1,000 different"), ([1, np.inf], "an infinite number")],
)
def test_columns_that_cannot_be_used_are_named(values, message):
    with pytest.raises(ValueError, match=f"'x' .*{message}"):
        levels_of(values)


def test_secure_sums_keep_the_digits_of_small_and_large_numbers():
    x = np.random.default_rng(0).normal(size=50)
    frame = pd.DataFrame({"site": list("ab") * 25, "small": 1e-15 * x, "large": 1e20 * (5 + x)})
    found = describe(from_table(frame, "site"), ["small", "large"], percentiles=[], secure=True)
    np.testing.assert_allclose(found, frame.describe()[:3], rtol=1e-13)


def test_a_dataframe_is_not_taken_for_clients(pooled):
    with pytest.raises(TypeError, match="from_table"):
        crosstab(pooled, "sex", "pain")


def per_client(member):
    return fc.federated_computation(fc.FederatedType(member, fc.CLIENTS))


def test_a_computation_takes_a_tables_rows_batches_or_columns(table, pooled, executor):
    @per_client(fc.SequenceType({"Age": np.int32, "sex": np.str_}))
    def by_rows(rows):
        def term(row):
            return fc.arrays.where(row.sex == "Male", row.Age, 0)

        return fc.federated_sum(fc.sequence_record_sum(rows, term))

    @per_client(fc.SequenceType({"age": (np.float32, [None])}))
    def by_batches(batches):
        return fc.federated_map(lambda own: fc.sequence_length(own), batches)

    @per_client({"age": (np.int64, [None])})
    def whole(columns):
        return fc.federated_sum(fc.federated_map(lambda own: fc.arrays.sum(own.age), columns))

    assert by_rows(table) == pooled.age[pooled.sex == "Male"].sum()
    assert by_batches(table) == {"east": 5, "north": 9, "south": 6, "west": 4}
    assert whole(table) == pooled.age.sum()


def test_a_computation_takes_a_tables_examples(table, pooled):
    @per_client(fc.SequenceType(((np.float32, [1]), np.int64)))
    def labels(rows):
        return fc.federated_sum(fc.sequence_record_sum(rows, lambda pair: pair[1]))

    assert labels(table.examples(["age"], "ill")) == pooled.ill.sum()
    with pytest.raises(TypeError, match="does not name the table's columns"):
        labels(table)
