"""A warning is given once."""

import keras

import fedcontract as fc
from fedcontract.learning.models.keras import defaults


def test_the_loss_of_an_uncompiled_model_is_announced_once(caplog):
    def model_fn():
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, "sigmoid")])
        return fc.learning.models.from_keras_model(model)

    defaults._announce.cache_clear()
    fc.learning.algorithms.build_fed_eval(model_fn)
    assert caplog.text.count("The model is not compiled") == 1
