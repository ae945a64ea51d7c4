"""`sequence_record_sum`: its sums, its sampling and noise, and that executors agree on them."""

import logging

import numpy as np
import pytest
from scipy import stats

import fedcontract as fc
from fedcontract import arrays
from fedcontract.data.batching import rows_of
from fedcontract.ir import discrete_gaussian, leaves, records

EXECUTORS = {
    "compiled": fc.backends.native.LocalExecutor,
    "reference": fc.backends.reference.ReferenceExecutor,
}
VECTOR = fc.TensorType(np.float32, [3])
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


def summing(fn, element=np.float32, **mechanism):
    return fc.federated_computation(
        lambda data: fc.sequence_record_sum(data, fn, **mechanism),
        fc.FederatedType(fc.SequenceType(element), fc.CLIENTS),
    )


def call(computation, *arguments, executor="compiled", **options):
    context = fc.framework.ExecutionContext(EXECUTORS[executor](), **options)
    with fc.framework.use_context(context):
        return computation(*arguments)


@pytest.fixture(params=EXECUTORS)
def executor(request):
    return request.param


def column(x):
    return arrays.reshape(x, [-1, 1])


def marks(x):
    """Two one-hot vectors, whose 1 is often outside them, alone and combined."""
    places = (arrays.cast(2 * arrays.take(x, np.int32(at)), np.int32) for at in (0, 1))
    down, across = (
        arrays.equal(np.arange(size), arrays.cast(at, np.int64))
        for size, at in zip((2, 3), places, strict=True)
    )
    down, across = arrays.cast(down, np.float32), arrays.cast(across, np.float32)
    return down, column(down) * arrays.reshape(across, [1, -1]), column(down) * x, across + 1


FUNCTIONS = {
    "one-hot": marks,
    "nearly one-hot": lambda x: arrays.equal(np.int32([0, 0, 2]), arrays.argmin(x)),
    "elementwise": lambda x: arrays.where(x > 0, arrays.exp(x), x * TABLE),
    "constant": lambda x: 1.0,
    "bool": lambda x: x > 0,
    "outer": lambda x: column(x) * arrays.concatenate(x, x),
    "outer, reversed": lambda x: arrays.concatenate(x, x) * column(x),
    "outer, used": lambda x: column(x) * x + 1,
    "products": lambda x: (
        column(x) @ arrays.transpose(column(x)),
        TABLE @ column(x),
        arrays.transpose(column(x)) @ TABLE.T,
        (x * TABLE) @ TABLE.T,
    ),
    "reductions": lambda x: (
        arrays.sum(x * TABLE, 0),
        arrays.sum(arrays.sum(x)),
        arrays.min(x * TABLE, 1),
        arrays.max(x),
        arrays.all(x > -1),
        arrays.length(x),
    ),
    "positions": lambda x: (
        arrays.sort(x * TABLE),
        arrays.take(TABLE, arrays.argmin(x * TABLE)),
        arrays.take(x, np.int32([[2, 0]])),
        arrays.take(x, arrays.argmin(x)),
    ),
    "draws": lambda x: x * arrays.random_uniform(arrays.mix_seed(fc.local_seed(), 1), [2, 3]),
    "sizes of its own": lambda x: arrays.sum(arrays.arange(arrays.argmin(x) + 2)),
    "a loop": lambda x: fc.sequence_reduce(
        fc.sequence_range(2), x, lambda y, _: y * arrays.require(arrays.max(y) < 1e9, y, "large")
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "mechanism", [{}, {"clip": 2.0}, {"clip": 2.0, "noise_multiplier": 0.5, "sampling_rate": 0.6}]
)
def test_groups_of_records_give_what_single_records_give(name, mechanism):
    total = summing(FUNCTIONS[name], VECTOR, **mechanism)
    rows = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    expected = call(total, [list(rows), []], executor="reference", seed=0, noise_key=1)
    for data in list(rows), rows_of(rows):
        result = call(total, [data, []], seed=0, noise_key=1)
        fc.testing.assert_values_close(result, expected, rtol=1e-5, atol=1e-5)


def test_a_long_float32_sum_does_not_stall_and_integers_give_float64():
    ones = np.ones(50_000, np.float32)
    ones[0] = 2**24
    assert call(summing(lambda x: x), [rows_of(ones)]) == [np.float32(2**24 + 49_999)]
    assert str(summing(lambda x: x, np.int32).type_signature.result) == "{float64}@CLIENTS"


def test_each_record_is_taken_by_a_coin_of_its_own():
    count, one_hot = 9000, lambda x: arrays.equal(x % 300, np.arange(300, dtype=np.int32))
    total = summing(one_hot, np.int32, sampling_rate=0.2)
    numbers = np.arange(count, dtype=np.int32)
    first, second = call(total, [rows_of(numbers)] * 2, noise_key=0, seed=0)
    assert abs(first.mean() - 6) < 0.5 and abs(first.var() - 4.8) < 1.2
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.2
    assert (call(total, [numbers.tolist()], noise_key=0, seed=0)[0] == first).all()


def test_a_seed_repeats_neither_the_noise_nor_the_sampling(executor):
    data = [np.arange(200.0).tolist()]
    for mechanism in {"clip": 1.0, "noise_multiplier": 1.0}, {"sampling_rate": 0.5}:
        total = summing(lambda x: (x, x * x), np.float64, **mechanism)
        assert call(total, data, executor=executor, seed=0) != call(total, data, seed=0)


def test_the_noise_is_gaussian_on_whole_numbers():
    noise = discrete_gaussian.sample(b"key", 400_000)
    scaled = noise / discrete_gaussian.DEVIATION
    assert (noise == np.rint(noise)).all()
    assert stats.kstest(scaled, "norm").pvalue > 0.01
    assert abs(scaled.std() - 1) < 0.004 and abs((abs(scaled) > 3).mean() - 0.0027) < 0.0003
    assert stats.chisquare(np.bincount(noise.astype(np.int64) % 64)).pvalue > 0.01


def test_the_samplers_shortcut_chooses_the_blocks_of_its_table():
    table = discrete_gaussian._table()
    words = np.concatenate([table - 1, table, np.arange(2**16, dtype=np.uint64) * (2**48 + 2**31)])
    assert (discrete_gaussian._blocks(words) == np.searchsorted(table, words, side="right")).all()


def test_a_difference_below_the_grid_leaves_no_trace_in_the_bits(executor):
    total = summing(lambda x: x, np.float64, clip=1.0, noise_multiplier=1.0)
    one, same, other = (
        call(total, [[x]], executor=executor, noise_key=0) for x in (0.25, 0.25 + 1e-13, 0.26)
    )
    assert one == same
    assert other[0] - one[0] == pytest.approx(0.01, abs=1e-9)


def checked(x):
    return arrays.log(arrays.require(x < 100, x, "too large"))


def test_with_noise_a_record_that_fails_or_is_not_finite_adds_nothing(executor, caplog):
    total = summing(checked, clip=5.0, noise_multiplier=1e-6)
    with caplog.at_level(logging.WARNING):
        (result,) = call(total, [[2.0, 500.0, -1.0, 0.0, 3.0, np.nan]], executor=executor)
    assert result == pytest.approx(np.log(6), abs=1e-4)
    assert "4 of the records added nothing" in caplog.text


@pytest.mark.parametrize(("bad", "cause"), [(500.0, "too large"), (-1.0, "not finite")])
def test_a_simulation_fails_if_no_record_can_add_to_a_noisy_sum(executor, bad, cause):
    total = summing(checked, clip=5.0, noise_multiplier=1e-6, sampling_rate=0.2)
    with pytest.raises(fc.framework.ClientError, match=f"(?s)only noise.*{cause}"):
        call(total, [[bad] * 30], executor=executor, noise_key=0)
    sums = call(total, [[bad] * 30 + [2.0]] * 3 + [[]], executor=executor, noise_key=0)
    assert sorted(np.round(sums, 3))[:2] == [0, 0]  # Some sample lacks the one good record.


def test_a_map_before_the_sum_fails_as_its_function_does(executor):
    @fc.federated_computation(fc.FederatedType(fc.SequenceType(np.float32), fc.CLIENTS))
    def total(data):
        logs = fc.sequence_map(checked, fc.sequence_map(lambda x: 2 * x, data))
        return fc.sequence_record_sum(logs, lambda x: -x, clip=5.0, noise_multiplier=1e-6)

    assert call(total, [[1.0, 70.0]], executor=executor) == pytest.approx([-np.log(2)], abs=1e-4)


def test_without_noise_a_failure_is_raised_and_a_nan_spreads(executor):
    with pytest.raises(fc.framework.ClientError, match="too large"):
        call(summing(checked), [[2.0, 500.0]], executor=executor)
    for clip in None, 1.0:
        assert np.isnan(call(summing(checked, clip=clip), [[2.0, -1.0]], executor=executor))


def test_no_factor_is_small_enough_to_slip_past_the_clip():
    def product(x):
        return column(x * 1e-165) * arrays.reshape(x * 1e150, [1])

    (result,) = call(summing(product, np.float64, clip=1e-20), [[1.0]])
    assert abs(result.item()) <= 1e-20


@pytest.mark.parametrize("as_outer", [False, True])
def test_small_cells_are_withheld_and_empty_ones_are_zero(executor, as_outer):
    def cells(x):
        one_hot = arrays.cast(arrays.equal(x, np.arange(4, dtype=np.int32)), np.float64)
        return (
            column(one_hot) * np.ones(1) * arrays.reshape(x * 0 + 1, [1]) if as_outer else one_hot
        )

    total, data = summing(cells, np.int32), [[0, 0, 0, 1, 1, 3]]
    (result,) = call(total, data, executor=executor, min_records=3)
    np.testing.assert_array_equal(result.ravel(), [3, np.nan, 0, np.nan])
    np.testing.assert_array_equal(call(total, data, executor=executor)[0].ravel(), [3, 2, 0, 1])


def test_a_python_leaf_sees_each_record_once(executor):
    seen = []

    @fc.python_computation(np.float32, result=np.float32)
    def noted(x):
        seen.append(float(x))
        return x

    total = fc.federated_computation(
        lambda data: fc.sequence_record_sum(data, noted, clip=9.0, noise_multiplier=1e-6),
        fc.SequenceType(np.float32),
    )
    assert call(total, [1.0, 2.0], executor=executor) == pytest.approx(3, abs=1e-3)
    assert seen == [1, 2]


def test_a_record_may_be_a_batch_of_any_size(executor):
    total = summing(arrays.sum, fc.TensorType(np.float32, [None]), clip=4.0)
    assert call(total, [[[1.0, 2.0], [], [9.0]]], executor=executor) == [7]


def test_a_stored_sum_keeps_its_constants():
    total = summing(lambda x: x, clip=2.0, noise_multiplier=0.5, sampling_rate=0.25)
    loaded = fc.framework.deserialize_computation(fc.framework.serialize_computation(total))
    data = [np.arange(50.0).tolist()]
    assert call(loaded, data, noise_key=0, seed=0) == call(total, data, noise_key=0, seed=0)


@pytest.mark.parametrize(
    ("mechanism", "message"),
    [
        ({"noise_multiplier": 1.0}, "Noise needs a clip"),
        ({"clip": 0}, "clip must be"),
        ({"clip": np.nan}, "clip must be"),
        ({"clip": 1, "noise_multiplier": -1}, "noise_multiplier must be"),
        ({"clip": 1, "noise_multiplier": np.nan}, "noise_multiplier must be"),
        ({"sampling_rate": 0}, "sampling_rate must be"),
        ({"sampling_rate": 1.5}, "sampling_rate must be"),
        ({"clip": "1"}, "Python number"),
    ],
)
def test_bad_constants_are_refused(mechanism, message):
    with pytest.raises((ValueError, TypeError), match=message):
        summing(lambda x: x, **mechanism)


def test_an_aggregate_cannot_take_a_record_sum(executor):
    @fc.federated_computation(fc.FederatedType(fc.SequenceType(np.float32), fc.CLIENTS))
    def total(data):
        def take_in(so_far, records):
            return so_far + fc.sequence_record_sum(records, lambda x: x)

        return fc.federated_aggregate(data, 0.0, take_in, lambda a, b: a + b, lambda x: x)

    with pytest.raises(TypeError, match="cannot use sequence_record_sum"):
        call(total, [[1.0]], executor=executor)


def test_a_record_that_is_added_or_fails_moves_no_other_to_another_row(monkeypatch):
    class RowNumbers(fc.framework.Leaf):
        """The worst rounding that a kernel could have: its result is the row that it computes."""

        kind = "rows"

        def verify(self):
            pass

        def run(self, parts, seed):
            raise AssertionError("The records were to run in groups.")

        def for_records(self, varying, count):
            def run(parts, seeds, rows):
                if (parts[0] < 0).any() or (parts[0][::2] == 7).any():
                    raise ValueError("negative, or 7 in an even row")
                return [(parts[0] * np.arange(1, count + 1)).astype(np.float32)[rows]]

            return run

    class Rows(fc.framework.Backend):
        kind = "rows"

        def load(self, name, type_signature, payload):
            return RowNumbers(name, type_signature, payload)

    monkeypatch.setitem(leaves.KINDS, "rows", Rows())
    leaf = fc.Computation(RowNumbers("rows", fc.FunctionType(np.float32, np.float32), b""))
    total = summing(leaf, clip=1000.0, noise_multiplier=1e-9)
    with_zero, with_failure = (
        call(total, [[1.0] * 20 + [odd] + [1.0] * 50], noise_key=0) for odd in (0.0, -1.0)
    )
    assert with_zero == with_failure
    # In the order of the sequence, the one record that counts would always have the same row.
    rows = {round(call(total, [[0.0, 0.0, 1.0]], noise_key=key)[0]) for key in range(8)}
    assert len(rows) > 3
    # A record that filled the empty rows would fail there, but only if it were first in its group.
    monkeypatch.setattr(records, "_any_is_sound", lambda *_: True)  # A site answers regardless.
    alone, in_company = (
        [call(total, [[7.0] + [0.0] * others], noise_key=key)[0] for key in range(8)]
        for others in (0, 200)
    )
    assert alone == in_company and min(alone) < 1 < max(alone)


@pytest.mark.parametrize("count", [-1, 0.5, 10**6 + 1, np.nan])
def test_a_range_needs_a_whole_count_within_its_limit(count):
    with pytest.raises(ValueError, match="whole number from 0 to 1,000,000"):
        fc.federated_computation(lambda _: fc.sequence_range(count), np.int32)
