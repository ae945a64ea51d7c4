"""A print or an assertion happens once for each call, on every executor."""

import pytest
import tensorflow as tf
from engine.helpers import I32, clients, mapped, server

import fedcontract as fc
from fedcontract.framework import ClientError, ComputationError


@pytest.fixture
def printed(capfd):
    return lambda: sorted(
        int(word[1:]) for word in capfd.readouterr().err.split() if word[0] == "#"
    )


def show(x):
    tf.print(tf.strings.format("#{}", x))


def check(x):
    tf.debugging.assert_positive(x, "not positive")


def leaves(effect):
    """A leaf with a result and one without."""
    return {
        "unused": fc.tf_computation(lambda x: (effect(x), x)[1], I32),
        "empty": fc.tf_computation(lambda x: (effect(x), ())[1], I32),
    }


SHOWING, CHECKING = leaves(show), leaves(check)
double = fc.tf_computation(lambda x: 2 * x, I32)
PLACES = {
    "clients": (clients(I32), [3, 0], fc.federated_map),
    "server": (server(I32), 0, fc.federated_map),
    "elements": (
        clients(fc.SequenceType(I32)),
        [[3], [0]],
        lambda leaf, x: fc.federated_map(lambda own: fc.sequence_map(leaf, own), x),
    ),
    "loop": (
        clients(fc.SequenceType(I32)),
        [[3], [0]],
        lambda leaf, x: fc.federated_map(
            lambda own: fc.sequence_reduce(own, 0, lambda n, item: (leaf(item), n)[1]), x
        ),
    ),
}


def ignoring(leaf, place):
    """A call that drops the leaf's result."""
    parameter, argument, use = PLACES[place]
    return fc.federated_computation(lambda x: (use(leaf, x), 1)[1], parameter)(argument)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("result", SHOWING)
def test_a_leaf_prints_though_nothing_reads_its_result(executor, printed, result, place):
    ignoring(SHOWING[result], place)
    assert printed() == ([0] if place == "server" else [0, 3])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("result", CHECKING)
def test_a_leaf_asserts_though_nothing_reads_its_result(executor, result, place):
    with pytest.raises(ComputationError, match="not positive"):
        ignoring(CHECKING[result], place)


def test_a_failing_client_makes_nobody_print_twice(executor, printed):
    step = fc.federated_computation(lambda x: CHECKING["unused"](SHOWING["unused"](x)), I32)
    with pytest.raises(ClientError, match="Client '19' failed"):
        mapped(step)(range(19, -1, -1))
    assert printed() == list(range(20))


def test_a_mapped_sequence_that_is_read_twice_prints_once(executor, printed):
    @fc.federated_computation(fc.SequenceType(I32))
    def total_and_count(own):
        shown = fc.sequence_map(SHOWING["unused"], own)
        return fc.sequence_sum(shown), fc.sequence_length(shown)

    assert mapped(total_and_count)([[1, 2]]) == [(3, 2)]
    assert printed() == [1, 2]


def test_a_leaf_without_effects_is_still_dropped():
    program = fc.federated_computation(lambda x: (fc.federated_map(double, x), 1)[1], clients(I32))
    assert "client stage" not in str(fc.framework.compile(program))
