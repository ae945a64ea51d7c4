"""Processes are checked when they are made, also if their computations come from files."""

import pickle

import pytest
from engine.helpers import F32, I32, clients, reloaded, server

import fedcontract as fc
from fedcontract.templates import AggregationProcess, IterativeProcess, MeasuredProcessOutput

start = fc.federated_computation(lambda: fc.federated_value(0, fc.SERVER))


def counting_mean(state, value):
    rounds = fc.federated_map(lambda n: n + 1, state)
    return MeasuredProcessOutput(rounds, fc.federated_mean(value), ())


def as_next(function):
    return fc.federated_computation(function, server(I32), clients(F32))


def test_a_process_runs_after_pickling_and_from_files(executor):
    step = as_next(counting_mean)
    pickled = pickle.loads(pickle.dumps(AggregationProcess(start, step)))
    for process in (pickled, AggregationProcess(reloaded(start), reloaded(step))):
        output = process.next(process.initialize(), [1, 3])
        assert (output.state, output.result, process.is_weighted) == (1, 2, False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, x: (s, fc.federated_mean(x), ()), "Return MeasuredProcessOutput"),
        (lambda s, x: MeasuredProcessOutput(x, x, ()), "as the state that it takes"),
        (lambda s, x: MeasuredProcessOutput(s, x, ()), "the result of an AggregationProcess"),
        (lambda s, x: MeasuredProcessOutput(s, s, ()), "the type of the values"),
        (lambda s, x: MeasuredProcessOutput(s, fc.federated_sum(x), x), "the measurements of"),
    ],
)
def test_a_next_that_does_not_fit_is_refused(function, message):
    with pytest.raises(TypeError, match=message):
        AggregationProcess(start, as_next(function))


def test_a_template_wants_computations():
    with pytest.raises(TypeError, match="Decorate the function"):
        IterativeProcess(start, lambda state: state)
