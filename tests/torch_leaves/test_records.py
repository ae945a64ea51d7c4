"""A record sum runs a PyTorch leaf for many records at once, and each gets what it would alone."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_leaves import test_architectures as architectures
from torch_leaves.plain_fed_avg import Apply, call, wrapped
from torch_leaves.test_architectures import CROSS_ENTROPY, classified, classified_text

import fedcontract as fc
from fedcontract.data.batching import rows_of
from fedcontract.ir.shares import Outer, dense
from fedcontract.torch import devices
from fedcontract.torch.lanes import convolutions
from fedcontract.types import containers

COUNT, LANES = 21, 16
NOISY = {"clip": 0.5, "noise_multiplier": 1e-6}
ROW, MATRIX = fc.TensorType(np.float32, [3]), fc.TensorType(np.float32, [3, 3])


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def cnn():
    module = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, stride=2, padding=2), nn.ReLU(inplace=True), nn.GroupNorm(2, 4)),
        nn.Conv2d(4, 6, (3, 1), padding="same", dilation=2, groups=2, bias=False),
        *(nn.MaxPool2d(2), nn.Conv2d(6, 2, 4, padding=1), nn.Flatten()),
        *(nn.Linear(8, 5), nn.ReLU(inplace=True), nn.Linear(5, 3)),
    )
    return module, CROSS_ENTROPY, classified(1, 9, 9)


def video():
    """Each record has several images, and one convolution is frozen but for its bias."""

    def forward(self, x):
        frames = self.each(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return self.all(self.frozen(frames)).flatten(1)

    module = Apply(
        forward,
        each=nn.Conv2d(2, 2, 2),
        frozen=nn.Conv3d(3, 2, 1),
        all=nn.Conv3d(2, 3, 2, 1, "valid"),
    )
    module.frozen.weight.requires_grad_(False)
    return module, CROSS_ENTROPY, classified(3, 2, 3, 3)


def layer_used_twice():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer), nn.CrossEntropyLoss(), classified(3)


def plain_recurrences():
    def forward(self, x):
        outputs, last = self.second(self.first(x.transpose(0, 1))[0])
        return outputs[0] + last[1] + self.projected(x)[1][1][0]

    module = Apply(
        forward,
        first=nn.RNN(2, 4, bias=False),
        second=nn.RNN(4, 3, 2, nonlinearity="relu"),
        projected=nn.LSTM(2, 3, proj_size=2, bias=False, batch_first=True),
    )
    return module, CROSS_ENTROPY, classified(3, 2)


def dropouts():
    module = Apply(
        lambda self, x: self.head(self.encoder(self.gru(self.words(x))[0])[:, -1]),
        words=nn.Embedding(architectures.WORDS, 4),
        gru=nn.GRU(4, 4, 2, dropout=0.3, batch_first=True),
        encoder=nn.TransformerEncoderLayer(4, 2, 8, 0.2, batch_first=True),
        head=nn.Sequential(nn.Dropout(), nn.Linear(4, 3)),
    )
    return module, CROSS_ENTROPY, classified_text


def dropout_cnn():
    layers = nn.Conv2d(2, 4, 2), nn.Dropout(0.2), nn.Dropout2d(0.2), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers), CROSS_ENTROPY, classified(2, 3, 3)


class Study:
    """A model's gradient for one example, its weights, and some examples."""

    def __init__(self, architecture):
        torch.manual_seed(0)
        self.module, self.loss, make_batch = architecture()
        self.batch = make_batch(COUNT)
        model = fc.learning.blocks.local_model(wrapped(self.module, self.loss, [[self.batch]]))
        self.gradient, self.weights = model.example_gradient(), model.initial_weights

    def examples(self):
        return containers.map_structure(lambda x: x.numpy().copy(), self.batch)

    def summing(self, **mechanism):
        weights, example = self.gradient.type_signature.parameter
        return fc.federated_computation(
            lambda w, data: fc.sequence_record_sum(
                data, lambda x: self.gradient(w, x), **mechanism
            ),
            weights,
            fc.SequenceType(example),
        )

    def clipped_by_pytorch(self, clip, without=()):
        parameters = [x for x in self.module.parameters() if x.requires_grad]
        total = [torch.zeros_like(x) for x in parameters]
        for at in sorted(set(range(COUNT)) - set(without)):
            x, y = containers.map_structure(lambda x, at=at: x[at : at + 1], self.batch)
            value = self.loss(call(self.module, x), y)
            slopes = torch.autograd.grad(value, parameters, materialize_grads=True)
            norm = torch.cat([x.flatten() for x in slopes]).norm()
            total = [
                x + y * clip / norm.clamp(min=clip) for x, y in zip(total, slopes, strict=True)
            ]
        return [x.numpy() for x in total]

    def shares(self, examples):
        """What the leaf gives for the first records, in one call."""
        shared, own = containers.flatten(self.weights), containers.flatten(examples)
        mapped = self.gradient.body.for_records((False,) * len(shared) + (True,) * len(own), LANES)
        return mapped([*shared, *(x[:LANES] for x in own)], *[np.arange(LANES)] * 2)


study_of = functools.cache(Study)


def run(computation, *arguments, note=None):
    """The result, once the profile has no note on vectorizing but the given one."""
    context = fc.framework.ExecutionContext(fc.framework.LocalExecutor(), seed=0, noise_key=1)
    with fc.framework.use_context(context), fc.framework.Profile() as profile:
        result = computation(*arguments)
    notes = [text for each in profile.notes.values() for text in each if "vectorized" in text]
    assert [note in text for text in notes] == [True] if note else not notes
    return result


def assert_as_one_by_one(computation, *arguments, note=None):
    executor = fc.backends.reference.ReferenceExecutor()
    with fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=0, noise_key=1)):
        expected = computation(*arguments)
    assert_close(run(computation, *arguments, note=note), expected)


def assert_close(found, expected):
    fc.testing.assert_values_close(found, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "architecture",
    [
        *(architectures.mlp, cnn, video, layer_used_twice, plain_recurrences, architectures.lstm),
        *(architectures.tied_gru_language_model, architectures.transformer_encoder),
        *(architectures.matrix_factorization, architectures.mixture_of_experts),
    ],
)
def test_a_clipped_sum_of_gradients_equals_plain_pytorchs(architecture):
    study = study_of(architecture)
    found = run(study.summing(**NOISY), study.weights, rows_of(study.examples()))
    assert_close(list(found), study.clipped_by_pytorch(NOISY["clip"]))


@pytest.mark.parametrize("on_accelerator", [False, True])
@pytest.mark.parametrize("architecture", [dropouts, dropout_cnn])
def test_each_record_drops_what_it_would_alone(architecture, on_accelerator, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda: on_accelerator)
    study = study_of(architecture)
    assert_as_one_by_one(study.summing(clip=0.5), study.weights, rows_of(study.examples()))


@pytest.mark.parametrize("limit", ["_SMALL", "_MOST_IN_PATCHES"])
def test_larger_convolutions_take_other_kernels_to_the_same_result(limit, monkeypatch):
    monkeypatch.setattr(convolutions, limit, 0)
    study = Study(cnn)
    found = run(study.summing(clip=0.5), study.weights, rows_of(study.examples()))
    assert_close(list(found), study.clipped_by_pytorch(0.5))


def test_a_loaded_contract_is_vectorized_too():
    study = study_of(cnn)
    stored = fc.framework.serialize_computation(study.summing(clip=0.5))
    found = run(
        fc.framework.deserialize_computation(stored), study.weights, rows_of(study.examples())
    )
    assert_close(containers.flatten(found), study.clipped_by_pytorch(0.5))


def test_the_gradient_of_a_dense_layer_for_one_row_stays_in_factors():
    study = study_of(architectures.mlp)
    is_outer = [isinstance(x, Outer) for x in study.shares(study.examples())]
    assert is_outer == [x.ndim == 2 for x in study.module.parameters()]


@pytest.mark.parametrize("on_accelerator", [False, True])
@pytest.mark.parametrize("architecture", [cnn, architectures.lstm])
def test_a_bad_record_adds_nothing_to_a_noisy_sum(
    architecture, on_accelerator, monkeypatch, caplog
):
    monkeypatch.setattr(devices, "is_accelerator", lambda: on_accelerator)
    study = study_of(architecture)
    x, y = study.examples()
    y[2], y[7], x[11] = 3, -1, np.nan if x.dtype == np.float32 else architectures.WORDS
    with caplog.at_level(logging.WARNING, "fedcontract"):
        found = run(study.summing(**NOISY), study.weights, rows_of((x, y)))
    assert_close(list(found), study.clipped_by_pytorch(NOISY["clip"], without=(2, 7, 11)))
    assert "3 of the records added nothing" in caplog.text


def test_without_noise_a_bad_label_is_raised_as_for_one_record():
    study = study_of(cnn)
    x, y = study.examples()
    y[5] = 7
    with pytest.raises(
        fc.framework.ComputationError, match="cross_entropy_loss: Target 7 is out of bounds"
    ):
        run(study.summing(clip=1.0), study.weights, rows_of((x, y)))


@pytest.mark.parametrize("architecture", [architectures.mlp, cnn, video, dropout_cnn])
@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e30])
def test_no_record_changes_a_bit_of_anothers_share(architecture, value):
    study = study_of(architecture)
    before, (x, y) = study.shares(study.examples()), study.examples()
    x[::2] = value
    for old, new in zip(before, study.shares((x, y)), strict=True):
        assert dense(old)[1::2].tobytes() == dense(new)[1::2].tobytes()


def slope_of(loss):
    return lambda w, x: fc.torch.gradients(loss(w, x), [w])


def curvature(w, x):
    (slope,) = fc.torch.gradients(F.conv1d(x[None, None], w[:, None]).sin().sum(), [w])
    return fc.torch.gradients(slope.square().sum(), [w])


def reseeded(w, x):
    fc.torch.manual_seed((1000 * x[0]).long())
    return F.dropout(w * x)


def written_gradient(w, x):
    (slope,) = fc.torch.gradients(F.linear(x, w).sin().sum(), [w])
    return slope.add_(1), w


FUNCTIONS = {
    "weights on the right": (slope_of(lambda w, x: (x @ w).sin().sum()), None),
    "a layer that the loss ignores": (slope_of(lambda w, x: F.linear(x, w).detach().sum()), None),
    "a gradient that is written to": (written_gradient, None),
    "a gradient of a gradient": (curvature, None),
    "a record's own filters": (
        slope_of(lambda w, x: F.conv1d(w[None], (w * x)[None]).sin().sum()),
        None,
    ),
    "ties for the greatest": (
        slope_of(lambda w, x: (w - w.detach() + x[0]).max()),
        None,
    ),
    "a seed of its own": (reseeded, None),
    "a product": (slope_of(lambda w, x: (w * x).prod(0).sum()), "prod, in which one record"),
    "a mask": (lambda w, x: (w * x)[w > 0].sum(), "with a mask"),
    "a draw": (lambda w, x: x + torch.randn_like(w), "a random op other than dropout"),
    "an op that vmap lacks": (
        lambda w, x: torch.rnn_tanh_cell(x[None], x[None], w, w),
        "rnn_tanh_cell",
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_function_gives_what_it_does_record_by_record(name):
    function, note = FUNCTIONS[name]
    leaf = fc.torch.computation(function, MATRIX, ROW)
    total = fc.federated_computation(
        lambda w, data: fc.sequence_record_sum(data, lambda x: leaf(w, x), clip=2.0),
        *(MATRIX, fc.SequenceType(ROW)),
    )
    rows = np.random.default_rng(0).normal(size=(COUNT, 3)).astype(np.float32)
    assert_as_one_by_one(total, rows[:3], rows_of(rows), note=note)


def test_records_that_would_not_fit_together_run_one_by_one(monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda: 4 * LANES * 100)
    study = Study(architectures.mlp)
    total, examples = study.summing(clip=0.5), rows_of(study.examples())
    assert_as_one_by_one(total, study.weights, examples, note="too large for")


def test_threads_leave_vmaps_fallback_as_it_was():
    study = study_of(architectures.mixture_of_experts)
    examples = study.examples()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: dense(study.shares(examples)[0]), range(24)))
    assert all((x == results[0]).all() for x in results)
    assert torch._C._functorch._is_vmap_fallback_enabled()
