"""A saved model opens in its framework, with that framework's own calls."""

import collections
import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import safetensors.numpy
from learning_support import federation, linear_keras_model, linear_model

import fedcontract as fc
from fedcontract.learning.models import ModelWeights, WeightNames
from fedcontract.learning.models.keras.naming import weight_names

layers, learning = keras.layers, fc.learning
SGD = learning.optimizers.build_sgdm(0.1)


def random_weights(model):
    draw = np.random.default_rng(0).uniform
    kinds = ModelWeights.from_model(model)
    return ModelWeights(*([draw(0.1, 1, x.shape).astype(x.dtype) for x in kind] for kind in kinds))


def sent(names):
    return WeightNames.from_json(names.to_json())


class Blocks(keras.Model):
    def __init__(self):
        super().__init__()
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.rows = [[layers.Dense(3), layers.Dropout(0.1)], {"b": layers.Dense(3)}]
        self.empty, self._last = [[layers.ReLU()]], layers.Dense(2, dtype="bfloat16")
        self.tracker = keras.metrics.Mean()

    def build(self, shape):
        for layer in [*keras.tree.flatten(self.rows), self._last]:
            layer.build(shape)


def subclassed():
    (model := Blocks()).build((None, 3))
    return model


def nested():
    shared = layers.Dense(4)
    inner = keras.Sequential([layers.BatchNormalization(), shared, layers.Dropout(0.5)])
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Bidirectional(layers.LSTM(2, dropout=0.1))(layers.Embedding(7, 3)(tokens))
    x = layers.Dense(1, trainable=False)(layers.Normalization()(shared(inner(x))))
    return keras.Model(tokens, x)


@pytest.mark.parametrize("build", [nested, subclassed])
def test_another_instance_of_a_keras_model_loads_each_weight(build, tmp_path):
    model, fresh = build(), build()  # Their layers have different names.
    model.compile("adam", "mse")
    weights = random_weights(model)
    sent(weight_names(model)).write(path := tmp_path / "m.weights.h5", weights)
    fresh.load_weights(path)
    loaded = fc.structure.flatten(ModelWeights.from_model(fresh))
    for variable, value in zip(loaded, fc.structure.flatten(weights), strict=True):
        assert variable.numpy().tobytes() == value.tobytes(), variable.path


def test_lora_is_merged_as_keras_merges_it(tmp_path):
    def build():
        parts = [layers.Embedding(7, 3), layers.Conv1D(4, 2), layers.Dense(2)]
        return keras.Sequential([keras.Input((5,), dtype="int32"), *parts])

    model, plain, tokens = build(), build(), np.arange(5)[None]
    for layer in model.layers:
        layer.enable_lora(2, lora_alpha=3)
    (weights := random_weights(model)).assign_weights_to(model)
    sent(weight_names(model)).write(path := tmp_path / "m.weights.h5", weights)
    plain.load_weights(path)
    assert all(layer.lora_enabled for layer in model.layers)
    np.testing.assert_allclose(plain(tokens), model(tokens), rtol=1e-5)


def test_a_layer_that_saves_more_than_weights_goes_by_paths_and_says_why():
    class Doubled(layers.Dense):
        def save_own_variables(self, store):
            store["0"] = 2 * self.kernel

    names = weight_names(keras.Sequential([keras.Input((3,)), Doubled(1, name="d")], name="m"))
    assert names.positions == {"m/d/kernel": 0, "m/d/bias": 1}
    with pytest.raises(ValueError, match="layers/doubled/vars/0 is not a weight"):
        names.path_for("m.weights.h5")


def test_a_history_a_state_and_weights_give_one_file(tmp_path):
    process = learning.algorithms.build_weighted_fed_avg(linear_model, SGD)
    history = fc.simulation.train(process, federation(), rounds=1, progress=False)
    sources = history, history.state, history.weights
    paths = [process.save_model(x, tmp_path / f"run.{at}") for at, x in enumerate(sources)]
    assert paths[0].name == "run.0.weights.h5" and len({x.read_bytes() for x in paths}) == 1
    (model := linear_keras_model()).load_weights(paths[0])
    np.testing.assert_equal(model.get_weights(), history.weights.trainable)
    with np.load(process.save_model(history, tmp_path / "m.npz")) as archive:
        np.testing.assert_equal(list(archive.values()), history.weights.trainable)

    with pytest.raises(ValueError, match=r"ends in \.weights\.h5"):
        process.save_model(history, tmp_path / "m.pt")
    with pytest.raises(TypeError, match="weights of this process's model"):
        process.save_model(ModelWeights([np.ones(3, np.float32)], []), tmp_path / "m")
    parts = process.initialize, process.next, process.get_model_weights, process.set_model_weights
    by_hand = learning.templates.LearningProcess(*parts).save_model(history, tmp_path / "m")
    assert sorted(safetensors.numpy.load_file(by_hand)) == ["trainable/0", "trainable/1"]


def test_a_torch_module_loads_its_file_strictly(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    def build():
        nn = torch.nn
        module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 1))
        module[2].weight = module[0].weight
        module[0].bias.requires_grad_(False)
        module.register_buffer("narrow", torch.rand(2, 3).bfloat16().T)
        module.register_buffer("cache", torch.rand(2), persistent=False)
        return module

    spec = collections.OrderedDict(x=torch.ones(2, 3), y=torch.ones(2, 1))
    model = learning.models.from_torch_model(build(), loss=torch.nn.MSELoss(), input_spec=spec)
    process = learning.algorithms.build_fed_eval(model)
    module, fresh = build(), build()
    module(torch.rand(4, 3))
    path = process.save_model(ModelWeights.from_model(module), tmp_path / "m")
    fresh.load_state_dict(load_file(path), strict=True)
    torch.testing.assert_close(fresh.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_jax_weights_go_by_their_paths(tmp_path):
    pytest.importorskip("jax")
    params = {"out": [np.float32(2)], "a": {"b": np.ones(3, np.float32)}, "a/b": np.float32(3)}
    model = learning.models.JaxModel(
        lambda params, batch: batch @ params["a"]["b"],
        params,
        fc.TensorType(np.float32, [None, 3]),
        state={"count": np.int32(4)},
    )
    process = learning.algorithms.build_fed_eval(model)
    saved = safetensors.numpy.load_file(process.save_model(process.initialize(), tmp_path / "m"))
    expected = {"params/a/b": [1, 1, 1], "params/a/b#1": 3, "params/out/0": 2, "state/count": 4}
    assert {name: x.tolist() for name, x in saved.items()} == expected


def description(positions, format="keras", version=1):
    return json.dumps({"format_version": version, "format": format, "positions": positions})


def test_writing_imports_no_framework(tmp_path):
    program = (
        "import sys, numpy; from fedcontract.learning.models import WeightNames\n"
        "for names in map(WeightNames.from_json, sys.argv[1:]):\n"
        "    names.write(names.path_for('m'), [numpy.ones(2)])\n"
        "assert not {'keras', 'tensorflow', 'torch', 'jax'} & set(sys.modules)"
    )
    texts = [description({"vars/0": 0}, kind) for kind in ("keras", "torch")]
    subprocess.run([sys.executable, "-c", program, *texts], cwd=tmp_path, check=True)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["m.safetensors", "m.weights.h5"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"\xff", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "need format_version"),
        (description({}, version=2), "newer release"),
        (description({}, "pickle"), "no format"),
        (description({"a": True}), "not a whole number"),
        (description({"a": [0, 0, 0, float("nan")]}), "not a whole number"),
        (description({"a": -1}), "not among"),
        (description({"a": 1}), "not among"),
        (description({"a": [0, 0, 0, 1.0]}), "LoRA factors"),
        (description({"/a": 0}), "cannot have the name"),
        (description({"a\0": 0}), "cannot have the name"),
        (description({"\ud800": 0}, "torch"), "cannot have the name"),
        (description({"__metadata__": 0}, "torch"), "cannot have the name"),
        (description({"a": 0, "a.b": 0, "a/b": 0}), "both an array and a group"),
        (description(dict.fromkeys(map(str, range(300)), 0)), "would take 1,200,000,000 bytes"),
    ],
    ids=lambda x: x[-20:],
)
def test_a_bad_description_is_refused(text, reason):
    with pytest.raises(ValueError, match=reason):
        WeightNames.from_json(text).check(fc.TensorType(np.float32, [1_000_000]))
