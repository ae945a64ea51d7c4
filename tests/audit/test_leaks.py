"""Contracts that leak, each in another way. None has an epsilon, and the report says why."""

import math

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import F32, I32, clients, server

import fedcontract as fc
from fedcontract import arrays

READINGS = fc.SequenceType(F32)
DATA = clients(READINGS)
LEAKS = {}
OUTSIDE, UNCOUNTED = "used outside a record sum", "in a loop whose length"


def noisy(records, fn=lambda x: x, multiplier=1.0):
    return fc.sequence_record_sum(records, fn, clip=1.0, noise_multiplier=multiplier)


def count(records):
    return arrays.cast(fc.sequence_length(records), F32)


def leaks(reason, *types, only_sums=False):
    """Register a whole contract, with words from the reason that the report must give."""

    def register(function):
        def build():
            return fc.federated_computation(function, *(types or [DATA]))

        LEAKS[function.__name__] = build, reason, only_sums

    return register


def client_leaks(reason, *members, only_sums=False):
    """Register the function of a client, whose result is then summed."""

    def register(function):
        def contract(data):
            return fc.federated_sum(fc.federated_map(function, data))

        contract.__name__ = function.__name__
        member = members if members[1:] else members[0] if members else READINGS
        leaks(reason, clients(member), only_sums=only_sums)(contract)

    return register


@client_leaks(OUTSIDE)
def a_plain_sum(own):
    return fc.sequence_sum(own)


@client_leaks(OUTSIDE)
def the_number_of_records(own):
    return noisy(own) / count(own)


@client_leaks(OUTSIDE)
def the_rows_as_a_tensor(own):
    return arrays.max(fc.sequence_stack(own))


@client_leaks(OUTSIDE)
def raw_data_times_zero(own):
    return noisy(own) + 0.0 * fc.sequence_sum(own)  # An infinite reading shows as NaN.


@client_leaks(OUTSIDE)
def noise_of_the_contracts_own(own):
    return fc.sequence_sum(own) + arrays.random_uniform(fc.local_seed(), [])


@client_leaks(OUTSIDE)
def a_choice_between_noisy_sums(own):
    return arrays.where(count(own) > 5, noisy(own), noisy(own, multiplier=100.0))


@client_leaks(OUTSIDE)
def a_check_on_the_data(own):
    return arrays.require(count(own) > 5, noisy(own), "Too few.")


@client_leaks("whether that step fails")
def an_assertion_whose_result_is_dropped(own):
    @fc.tf_computation(F32)
    def positive(x):
        tf.debugging.assert_positive(x)
        return x

    fc.sequence_map(positive, own)
    return noisy(own)


@client_leaks(OUTSIDE)
def a_map_that_is_also_summed_plainly(own):
    doubled = fc.sequence_map(lambda x: 2 * x, own)
    return noisy(doubled) + fc.sequence_sum(doubled)


@client_leaks(OUTSIDE)
def a_function_that_captures_a_statistic(own):
    total = fc.sequence_sum(own)
    return noisy(own, lambda _: total)


@client_leaks(OUTSIDE)
def a_map_that_captures_a_statistic(own):
    total = fc.sequence_sum(own)
    return noisy(fc.sequence_map(lambda x: x - total, own))


@client_leaks("not just its one record")
def a_function_that_captures_the_sequence(own):
    return noisy(own, lambda _: fc.sequence_sum(own))


@client_leaks("not just its one record", READINGS, F32)
def a_function_that_returns_other_data(own, income):
    return noisy(own, lambda _: income)


@client_leaks("not just its one record")
def a_public_sequence_whose_function_reads_the_data(own):
    return noisy(fc.sequence_range(100), lambda _: fc.sequence_sum(own))


@client_leaks("holds another record sum")
def a_record_sum_inside_another(own):
    return noisy(own, lambda x: noisy(fc.sequence_range(3), lambda _: x))


@client_leaks(OUTSIDE)
def records_that_a_graph_repeats(own):
    return noisy(fc.tf_computation(lambda data: data.repeat(100), READINGS)(own))


@client_leaks(OUTSIDE)
def records_that_a_graph_cuts_short(own):
    return noisy(fc.tf_computation(lambda data: data.take(5), READINGS)(own))


@client_leaks(OUTSIDE)
def a_loop_that_hands_the_records_on(own):
    nothing = fc.sequence_map(lambda x: arrays.cast(x, F32), fc.sequence_range(0))
    return fc.sequence_sum(fc.sequence_reduce(fc.sequence_range(1), nothing, lambda *_: own))


@client_leaks("not a sequence of records", F32)
def a_loop_that_starts_from_the_data(income):
    return fc.sequence_reduce(fc.sequence_range(2), income, lambda total, _: total + 1)


@client_leaks(OUTSIDE)
def a_noisy_sum_for_each_record(own):
    return fc.sequence_reduce(own, 0.0, lambda total, _: total + noisy(own))


@leaks(UNCOUNTED, DATA, server((F32, [100])), only_sums=True)
def a_loop_as_long_as_a_noisy_sum_says(data, table):
    def on_client(own, turns):
        return fc.sequence_reduce(turns, 0.0, lambda total, _: total + noisy(own))

    keys = fc.federated_map(lambda own: arrays.arange(arrays.cast(noisy(own), I32)), data)
    turns = fc.federated_select(keys, fc.federated_value(I32(99), fc.SERVER), table, arrays.take)
    return fc.federated_sum(fc.federated_map(on_client, (data, turns)))


@leaks(UNCOUNTED, DATA, server(READINGS), only_sums=True)
def a_loop_as_long_as_the_server_likes(data, turns):
    def on_client(own, turns):
        return fc.sequence_reduce(turns, 0.0, lambda total, _: total + noisy(own))

    return fc.federated_sum(fc.federated_map(on_client, (data, fc.federated_broadcast(turns))))


@leaks(UNCOUNTED, only_sums=True)
def a_range_that_the_server_sends(data):
    turns = fc.sequence_range(2)

    def on_client(own):
        return fc.sequence_reduce(turns, 0.0, lambda total, _: total + noisy(own))

    return fc.federated_sum(fc.federated_map(on_client, data))


@leaks(UNCOUNTED, DATA, server(READINGS), only_sums=True)
def a_known_loop_inside_an_unknown_one(data, turns):
    def on_client(own, turns):
        def twice(start, _):
            return fc.sequence_reduce(fc.sequence_range(2), start, lambda x, _: x + noisy(own))

        return fc.sequence_reduce(turns, 0.0, twice)

    return fc.federated_sum(fc.federated_map(on_client, (data, fc.federated_broadcast(turns))))


@client_leaks("adds no noise", only_sums=True)
def a_record_sum_that_is_only_clipped_and_sampled(own):
    return fc.sequence_record_sum(own, lambda x: x, clip=1.0, sampling_rate=0.01)


@client_leaks("adds no noise", only_sums=True)
def a_function_that_captures_an_exact_record_sum(own):
    total = fc.sequence_record_sum(own, lambda x: x)
    return noisy(own, lambda x: x - total)


@client_leaks("may be batches", fc.SequenceType((F32, [None])))
def batches_in_place_of_records(own):
    return noisy(own, arrays.sum)


@client_leaks("may be batches", fc.SequenceType({"ward": I32, "ages": (F32, None)}))
def one_field_of_unknown_rank(own):
    return noisy(own, lambda ward: arrays.sum(ward.ages))


@client_leaks("not a sequence of records", (F32, [None]))
def the_shape_of_a_table(table):
    return arrays.length(table)


@client_leaks(OUTSIDE, READINGS, READINGS)
def the_second_of_two_tables(first, second):
    return noisy(first) + count(second)


@client_leaks("The Python leaf remember")
def a_python_leaf_on_each_record(own):
    return noisy(own, fc.python_computation(lambda x: x, F32, result=F32, name="remember"))


@client_leaks("The Python leaf peek")
def a_python_leaf_that_is_given_no_data(own):
    return fc.python_computation(lambda x: x, F32, result=F32, name="peek")(noisy(own))


@client_leaks("returns a sequence")
def a_dataset_that_counts_how_often_it_is_read(own):
    @fc.tf_computation
    def counter():
        reads = tf.Variable(0.0)
        return tf.data.Dataset.range(1).map(lambda _: reads.assign_add(1.0))

    shared = counter()
    return noisy(own, lambda x: x * fc.sequence_sum(shared))


@client_leaks("not known to be pure")
def a_graph_that_reads_a_file(own):
    size = fc.tf_computation(lambda: tf.strings.length(tf.io.read_file("readings.csv")))
    return noisy(own), size()


@client_leaks("not known to be pure")
def a_graph_that_reads_the_clock(own):
    clock = fc.tf_computation(lambda x: tf.timestamp() + tf.cast(x, tf.float64), F32)
    return fc.sequence_reduce(
        fc.sequence_range(2), np.float64(0), lambda last, _: clock(noisy(own)) - last
    )


@leaks(OUTSIDE)
def the_records_as_a_result(data):
    return data


@leaks("not a sequence of records", clients(F32))
def a_record_sum_at_the_server(incomes):
    return noisy(fc.federated_collect(incomes))


@leaks("not placed at the clients", READINGS)
def records_that_are_not_placed(records):
    return fc.sequence_sum(records)


@leaks(OUTSIDE)
def noise_that_the_server_adds(data):
    total = fc.federated_sum(fc.sequence_sum(data))
    return fc.federated_map(lambda x, y: x + y, (total, fc.federated_noise(total)))


@leaks(OUTSIDE)
def the_weight_of_a_mean(data):
    return fc.federated_mean(noisy(data), fc.sequence_length(data))


@leaks(OUTSIDE)
def a_secure_sum(data):
    return fc.federated_secure_sum(fc.sequence_length(data), 1000)


@leaks(OUTSIDE)
def one_bit(data):
    return fc.federated_which(fc.federated_map(lambda own: count(own) > 5, data))


@leaks(OUTSIDE)
def a_custom_aggregate_over_the_records(data):
    def take_in(total, own):
        return total + fc.sequence_sum(own)

    return fc.federated_aggregate(data, 0.0, take_in, lambda x, y: x + y, lambda x: x)


@leaks("not a sequence of records", clients((I32, [2])), server((F32, [4])))
def the_keys_of_a_selection(keys, table):
    most = fc.federated_value(np.int32(3), fc.SERVER)
    return fc.federated_sum(noisy(fc.federated_select(keys, most, table, arrays.take)))


@leaks(OUTSIDE)
def a_first_stage_that_only_the_second_uses(data):
    centre = fc.federated_broadcast(fc.federated_mean(fc.sequence_sum(data)))
    spread = fc.federated_map(lambda own, at: noisy(own, lambda x: x - at), (data, centre))
    return fc.federated_sum(spread)


@leaks("state client_states is read", DATA, clients(F32))
def state_that_leaves_a_round_later(data, client_states):
    return {"last": fc.federated_sum(client_states), "client_states": noisy(data)}


@leaks("state client_states is read", DATA, DATA)
def state_in_place_of_records(data, client_states):
    return {"total": fc.federated_sum(noisy(client_states)), "client_states": client_states}


@leaks("whether that step fails", DATA, clients(I32))
def a_division_whose_result_stays(data, client_states):
    kept = fc.federated_map(lambda own: 1 // (fc.sequence_length(own) - 5), data)
    return {"total": fc.federated_sum(noisy(data)), "client_states": kept}


@leaks("fail for its size", DATA, DATA)
def records_that_are_kept_as_state(data, client_states):
    return {"total": fc.federated_sum(noisy(data)), "client_states": data}


@client_leaks("more than 32 kinds", only_sums=True)
def more_kinds_of_sums_than_can_be_counted_quickly(own):
    return [noisy(own, multiplier=1.0 + at) for at in range(33)]


@pytest.mark.parametrize(("build", "reason", "only_sums"), LEAKS.values(), ids=LEAKS)
def test_a_contract_that_leaks_has_no_epsilon(build, reason, only_sums):
    report = fc.audit.report(build())
    assert report.epsilon(1e-5) == math.inf and not report.proof.noisy_sums
    assert (report.proof.beyond_record_sums is None) == only_sums
    assert "Privacy of each record: not proved" in str(report)
    assert reason in str(report.proof.leak)


def test_the_report_names_the_value_that_leaves_and_its_way():
    @fc.federated_computation(DATA, server(F32))
    def study(readings, unused):
        def summary(own):
            return {"total": noisy(own), "mean": noisy(own) / count(own)}

        return fc.federated_sum(fc.federated_map(summary, readings))

    leak = (report := fc.audit.report(study)).proof.leak
    assert leak.value == "mean" and leak.place.endswith("summary > sequence_length")
    assert leak.way == ("readings", "sequence_length", "cast", "divide", "the server")
    assert all(sentence in str(report) for sentence in leak.sentences)
