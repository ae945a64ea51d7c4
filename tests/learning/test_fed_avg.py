import logging
import pickle

import numpy as np
import pytest
import tensorflow as tf
from learning_support import (
    BATCH,
    BIAS,
    KERNEL,
    assert_close,
    assert_identical,
    examples,
    federation,
    linear_keras_model,
    linear_model,
    local_sgd,
    run,
    size_of,
    weighted_mean,
)

import fedcontract as fc
from fedcontract.learning import algorithms, optimizers


@pytest.fixture(scope="module")
def process():
    return algorithms.build_weighted_fed_avg(linear_model, optimizers.build_sgdm(0.1))


def test_five_rounds_equal_the_paper(process, executor):
    data, weights = federation(), [KERNEL, BIAS]
    for _ in range(5):
        trained = [local_sgd(weights, batches, 0.1) for batches in data.values()]
        weights = weighted_mean(trained, [size_of(batches) for batches in data.values()])
    assert_close(process.get_model_weights(run(process, data, 5)[0]).trainable, weights)


def test_arrays_datasets_and_lists_give_the_same_round(process):
    arrays = list(federation().values())
    datasets = [
        tf.data.Dataset.from_tensor_slices(examples(size, seed)).batch(BATCH)
        for seed, size in enumerate((7, 2, 5))
    ]
    wanted = run(process, arrays, 1)[0]
    for data in (datasets, [list(batches) for batches in arrays], [arrays[0], *datasets[1:]]):
        assert_close(run(process, data, 1)[0], wanted)


def test_a_round_is_one_fused_stage_with_one_graph_for_all_cohorts(caplog):
    process = algorithms.build_weighted_fed_avg(linear_model, optimizers.build_sgdm(0.1))
    with caplog.at_level(logging.DEBUG, "fedcontract"):
        for sizes in ((4,), (3, 9, 0), range(40)):
            run(process, federation(sizes), 1)
    fusing = [line for line in caplog.messages if line.startswith("fuse:")]
    assert len(fusing) == 1 and "built" in fusing[0]
    assert len(fc.framework.compile(process.next).plan.stages) == 1


def test_weights_are_bit_identical_for_any_number_of_workers(process):
    data, states = federation(range(1, 70)), []
    for workers in (1, 4):
        context = fc.framework.ExecutionContext(fc.framework.LocalExecutor(workers=workers))
        with fc.framework.use_context(context):
            states.append(run(process, data, 2)[0])
    assert_identical(*states)


def test_a_saved_round_and_a_pickled_process_give_the_same_state(process):
    data, state = federation(), process.initialize()
    saved = fc.framework.serialize_computation(process.next).SerializeToString()
    wanted = process.next(state, data).state
    assert_identical(fc.framework.deserialize_computation(saved)(state, data).state, wanted)
    restored = pickle.loads(pickle.dumps(process))
    again = restored.next(state, data).state
    assert_identical(again, wanted)
    assert isinstance(restored.get_model_weights(again), fc.learning.ModelWeights)


def test_evaluation_equals_keras_on_the_pooled_data(process):
    weights = process.get_model_weights(run(process, federation(), 1)[0])
    evaluation = algorithms.build_fed_eval(linear_model)
    state = evaluation.set_model_weights(evaluation.initialize(), weights)
    metrics = evaluation.next(state, federation((4, 0, 6))).metrics["client_work"]["eval"]
    model = linear_keras_model()
    weights.assign_weights_to(model)
    x, y = (np.concatenate([examples(4, 0)[key], examples(6, 2)[key]]) for key in "xy")
    assert metrics["current_round_metrics"]["num_examples"] == 10
    assert_close(metrics["current_round_metrics"]["loss"], np.mean((model(x) - y) ** 2))


def test_weights_of_another_model_are_refused(process):
    wrong = fc.learning.ModelWeights([np.zeros((4, 1), np.float32), BIAS], [])
    with pytest.raises(TypeError, match=r"Expected type float32\[3,1\] but got float32\[4,1\]"):
        process.set_model_weights(process.initialize(), wrong)
    model = linear_keras_model()
    with pytest.raises(ValueError, match=r"trainable weight 0 has shape \(3, 1\), not \(4, 1\)"):
        wrong.assign_weights_to(model)
    assert_identical(model.get_weights(), [KERNEL, BIAS])


def test_subclass_of_a_learning_process_can_override_its_accessors(process):
    class TrainableOnly(fc.learning.templates.LearningProcess):
        def get_model_weights(self, state):
            return super().get_model_weights(state).trainable

        @property
        def set_model_weights(self):
            return super().set_model_weights

    parts = [process.initialize, process.next, process.get_model_weights, process.set_model_weights]
    own = TrainableOnly(*parts)
    assert_identical(own.get_model_weights(own.initialize()), [KERNEL, BIAS])
    assert own.set_model_weights is process.set_model_weights


def test_a_learning_process_is_checked_at_construction(process):
    parts = [process.initialize, process.next, process.get_model_weights, process.set_model_weights]
    fc.learning.templates.LearningProcess(*parts)
    parameters = process.next.type_signature.parameter
    as_tuple = fc.federated_computation(lambda s, d: tuple(process.next(s, d)), parameters)
    no_data = fc.federated_computation(
        lambda s: fc.learning.templates.LearningProcessOutput(s, ()), process.state_type
    )
    for position, wrong in [(1, as_tuple), (1, no_data), (2, parts[3]), (3, parts[2]), (2, len)]:
        with pytest.raises(TypeError):
            fc.learning.templates.LearningProcess(*parts[:position], wrong, *parts[position + 1 :])
