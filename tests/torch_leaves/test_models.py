"""What a module may hold and do, and still train as in a plain PyTorch loop."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_leaves.plain_fed_avg import (
    Apply,
    assert_as_plain,
    clients_of,
    fed_avg,
    largest_difference,
    plain_fed_avg,
    wrapped,
)
from torch_leaves.test_architectures import bert

import fedcontract as fc

LOSS = nn.CrossEntropyLoss()
SGD = fc.learning.optimizers.build_sgdm(0.1)
ADAMW = functools.partial(torch.optim.AdamW, eps=1e-3, weight_decay=0.5)
algorithms, local_model = fc.learning.algorithms, fc.learning.blocks.local_model


def batch(rows):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


@pytest.fixture
def clients():
    """Clients with no batch of one, which BatchNorm1d refuses. This also seeds the test."""
    return clients_of(batch, ((4, 3, 2), (5,)))


def normed():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))


def evaluated(model, clients):
    process = algorithms.build_fed_eval(model)
    metrics = process.next(process.initialize(), clients).metrics
    return metrics["client_work"]["eval"]["current_round_metrics"]


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(4, 3)
        self.register_buffer("scale", torch.full((1,), 2.0).expand(4))
        self.register_buffer("in_place", torch.zeros(4))
        self.register_buffer("through_data", torch.zeros(4), persistent=False)
        self.register_buffer("assigned", torch.zeros(4))
        self.register_buffer("steps", torch.tensor(0, dtype=torch.int32))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("absent", None)

    def forward(self, x):
        if self.training:
            self.in_place.lerp_(x.mean(0), 0.5)
            self.through_data.data.add_(x.amax(0))
            self.assigned = 0.5 * self.assigned + x[0]
            self.steps += 1
            self.flags.copy_(torch.tensor([False, True]))
        shift = self.in_place + 0.1 * self.through_data + self.assigned
        return self.line(x * self.scale - shift) / (1 + self.steps) + self.flags[0]


def test_buffers_follow_training_and_constant_ones_are_not_touched(clients):
    module = Buffered()
    trained = assert_as_plain(module, LOSS, clients)
    assert (trained.steps, trained.flags.tolist()) == (4, [False, True])
    written = local_model(wrapped(module, LOSS, clients)).statistics
    assert list(written.values()) == ["in_place", "through_data", "assigned", "steps", "flags"]


@pytest.mark.parametrize(
    "sgd", [{}, {"momentum": 0.5, "dampening": 0.25, "weight_decay": 0.5}, {"kind": ADAMW}]
)
def test_a_batch_that_skips_a_layer_leaves_it_and_its_moments_alone(sgd):
    clients = clients_of(batch, ((4, 1, 3), (1, 2, 1)))
    module = Apply(
        lambda self, x: self.line(self.norm(x) if x.shape[0] > 1 else self.single(x)),
        norm=nn.BatchNorm1d(4),
        single=nn.Linear(4, 4),
        line=nn.Linear(4, 3),
    )
    assert_as_plain(module, LOSS, clients, sgd=sgd, tolerance=1e-5 if "kind" in sgd else 2e-6)


def test_a_schedule_moves_on_while_a_layer_is_skipped():
    module = Apply(
        lambda self, x: self.always + (self.sometimes if len(x) > 1 else 0),
        always=nn.Parameter(torch.zeros(())),
        sometimes=nn.Parameter(torch.zeros(())),
    )
    data = clients_of(batch, ((2, 1, 2),))
    optimizer = fc.learning.optimizers.schedule_learning_rate(SGD, lambda step: 0.5**step)
    process = algorithms.build_weighted_fed_avg(wrapped(module, lambda x, _: x, data), optimizer)
    weights = process.get_model_weights(process.next(process.initialize(), data).state)
    assert weights.trainable == [-1.75, -1.25]


def test_a_buffer_may_change_only_for_a_batch_of_one():
    def forward(self, x):
        if len(x) == 1:
            self.singles += 1
        return self.line(x)

    module = Apply(forward, singles=nn.Buffer(torch.zeros(())), line=nn.Linear(4, 3))
    assert assert_as_plain(module, LOSS, clients_of(batch)).singles > 0


def test_a_batch_of_one_fails_where_it_does_in_pytorch():
    clients = clients_of(batch, ((1,),))
    with pytest.raises(Exception, match="more than 1 value per channel"):
        fed_avg(wrapped(normed(), LOSS, clients), clients)


def test_weight_decay_passes_over_frozen_and_unused_parameters(clients):
    module = Apply(
        lambda self, x: self.head(self.frozen(x) + self.detached(x).detach()).type_as(self.unused),
        frozen=nn.Linear(4, 4).requires_grad_(False),
        detached=nn.Linear(4, 4),
        unused=nn.Parameter(torch.ones(2)),
        head=nn.Linear(4, 3),
    )
    trained = assert_as_plain(module, LOSS, clients, sgd={"weight_decay": 0.5, "momentum": 0.5})
    assert torch.equal(trained.frozen.weight, module.frozen.weight)
    assert local_model(wrapped(module, LOSS, clients)).changing == ()


def test_a_frozen_copy_may_follow_the_trained_weights(clients):
    def forward(self, x):
        with torch.no_grad():
            self.teacher.weight.lerp_(self.student.weight, 0.5)
        return self.student(x) + self.teacher(x)

    teacher = nn.Linear(4, 3).requires_grad_(False)
    assert_as_plain(Apply(forward, student=nn.Linear(4, 3), teacher=teacher), LOSS, clients)


def test_a_part_in_eval_mode_stays_in_it(clients):
    module = normed()
    module[1].eval()
    trained = assert_as_plain(module, LOSS, clients, prepare=lambda _: None)
    assert trained[1].num_batches_tracked == 0
    assert [x.training for x in module] == [True, False, True, True]


def test_a_module_in_eval_mode_trains_in_train_mode(clients):
    class Pretrained(nn.Sequential):
        from_pretrained = None

    assert_as_plain(normed().eval(), LOSS, clients)
    assert_as_plain(nn.Sequential(Pretrained(*normed()).eval()), LOSS, clients)


def test_evaluation_is_in_eval_mode(clients):
    module = normed().append(nn.Dropout())
    metrics = evaluated(wrapped(module, LOSS, clients, metrics="accuracy"), clients)
    x, y = map(torch.cat, zip(*clients[0], *clients[1], strict=True))
    output = module.eval()(x)
    assert metrics["loss"] == pytest.approx(LOSS(output, y).item(), rel=1e-5)
    assert metrics["accuracy"] == pytest.approx((output.argmax(1) == y).float().mean().item())


def test_dropout_has_another_mask_for_each_client_and_batch_and_follows_the_seed():
    module = Apply(
        lambda self, x: F.dropout(x, 0.5, self.training) @ self.weight,
        weight=nn.Parameter(torch.zeros(64)),
    )
    data = [[(torch.ones(1, 64), torch.zeros(1))] * 2] * 2
    model = local_model(wrapped(module, lambda output, y: output.sum(), data))

    def masks(seed):
        process = algorithms.build_weighted_fed_avg(
            model, fc.learning.optimizers.build_sgdm(0.5), seed=seed, report_client_updates=True
        )
        reports = process.next(process.initialize(), data).client_reports
        return [np.abs(report["update"][0]).tolist() for report in reports]

    first, second = masks(0)
    assert set(first) == {0, 1, 2}  # An element is kept in neither batch, in one or in both.
    assert first != second
    assert masks(0) == [first, second] != masks(1)


@pytest.mark.parametrize("holds", ["module", "parameters"])
def test_a_loss_may_refer_to_the_weights(clients, holds):
    class Penalized(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.weight.square().sum()

    module = Penalized(4, 3)
    weights = [module.weight]

    def loss(output, y):
        weight = module.weight if holds == "module" else torch.stack(weights)
        return LOSS(output[0], y) + weight.square().sum()

    def plain(output, y):
        return LOSS(output[0], y) + output[1]

    assert_as_plain(module, plain, clients, model=wrapped(module, loss, clients))


def test_a_loss_with_class_weights_or_no_reduction(clients):
    assert_as_plain(nn.Linear(4, 3), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5])), clients)
    module = nn.Linear(4, 3)
    each = wrapped(module, nn.CrossEntropyLoss(reduction="none"), clients)
    assert_as_plain(module, LOSS, clients, model=each)


@pytest.mark.parametrize(
    "loss",
    [nn.CrossEntropyLoss(reduction="sum"), functools.partial(F.cross_entropy, reduction="sum")],
)
def test_a_sum_is_minimised_as_it_is_and_reported_for_each_example(clients, loss):
    module, one = nn.Linear(4, 3), [clients[1]]
    expected, summed = plain_fed_avg(module, loss, one)
    weights, metrics = fed_avg(wrapped(module, loss, one), one)
    weights.assign_weights_to(module)
    assert largest_difference(module, expected) < 1e-6
    assert metrics["loss"] == pytest.approx(summed / 5, rel=1e-5)


def test_the_parameters_of_a_loss_are_trained(clients):
    loss = Apply(lambda self, output, y: LOSS(output * self.heat, y))
    loss.heat = nn.Parameter(torch.tensor(2.0))
    module = nn.Linear(4, 3)
    both = Apply(lambda self, x: self.line(x) * self.heat, heat=loss.heat, line=module)
    expected, _ = plain_fed_avg(both, LOSS, clients)
    model = wrapped(module, loss, clients)
    weights, _ = fed_avg(model, clients)
    weights.assign_weights_to(module)
    assert largest_difference(module, expected.line) < 1e-6 and loss.heat == 2
    weights.assign_weights_to(model)
    assert largest_difference(both, expected) < 1e-6 and loss.heat != 2


def test_lazy_layers_are_initialized_in_a_copy(clients):
    module = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    model = wrapped(module, LOSS, clients)
    expected, _ = plain_fed_avg(model.module, LOSS, clients)
    weights, _ = fed_avg(model, clients)
    assert module[0].has_uninitialized_params()
    weights.assign_weights_to(module)
    assert largest_difference(module, expected) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-14), (torch.bfloat16, 4e-3)])
def test_a_module_keeps_its_dtype(clients, dtype, tolerance):
    data = [[(4 * x.to(dtype), y) for x, y in batches] for batches in clients]
    module = nn.Linear(4, 3).to(dtype)
    expected, _ = plain_fed_avg(module, LOSS, data)
    weights, _ = fed_avg(wrapped(module, LOSS, data), data)
    assert weights.trainable[0].dtype.name == str(dtype).removeprefix("torch.")
    weights.assign_weights_to(module)
    assert largest_difference(module, expected) < tolerance


def test_numpy_data_with_float64_inputs_and_int32_labels(clients):
    module = nn.Linear(4, 3)
    data = [[(x.double().numpy(), y.int().numpy()) for x, y in batches] for batches in clients]
    expected, _ = plain_fed_avg(module, LOSS, clients)
    fed_avg(wrapped(module, LOSS, data), data)[0].assign_weights_to(module)
    assert largest_difference(module, expected) < 1e-6


class Named(nn.Linear):
    def forward(self, a, b):
        return super().forward(a - b)


class Whole(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs["a"] - inputs["b"])


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (nn.Linear, lambda x, y: {"y": y, "x": x}),
        (nn.Linear, lambda x, y: {"image": x, "label": y}),
        (Named, lambda x, y: ({"b": x, "a": 2 * x}, y)),
        (Named, lambda x, y: {"b": x, "labels": y, "a": 2 * x}),
        (Whole, lambda x, y: ({"b": x, "a": 2 * x}, y)),
    ],
)
def test_forms_of_a_batch(clients, kind, form):
    module, (x, y) = kind(4, 3), clients[0][0]
    data = [[form(x, y)]]
    expected = LOSS(F.linear(x, module.weight, module.bias), y).item()
    assert evaluated(wrapped(module, LOSS, data), data)["loss"] == pytest.approx(expected)


def test_an_attribute_that_is_only_written_is_harmless_and_is_put_back(clients):
    def forward(self, x):
        self.rows, self.seen["last"] = x.shape[0], x
        return self.line(x).view(self.rows, 3)

    module = Apply(forward, seen={}, line=nn.Linear(4, 3))
    before, weight = copy.copy(vars(module)), module.line.weight
    assert_as_plain(module, LOSS, clients)
    assert vars(module) == before and module.seen == {} and module.line.weight is weight


def test_transformers_may_settle_its_configuration_in_the_first_batch():
    module, _, make_batch = bert()
    module.config.output_hidden_states = True
    clients = [[(x | {"labels": y}, y) for x, y in each] for each in clients_of(make_batch)]
    flat = [[x for x, _ in each] for each in clients]
    expected, _ = plain_fed_avg(module, lambda output, _: output.loss, clients)
    model = wrapped(module, lambda output, _: output.loss, flat, metrics="accuracy")
    fed_avg(model, flat)[0].assign_weights_to(module)
    assert largest_difference(module, expected) < 1e-6
    assert module.config.problem_type is None


def test_model_fn_is_called_once(clients):
    calls = []
    algorithms.build_fed_sgd(lambda: calls.append(1) or wrapped(nn.Linear(4, 3), LOSS, clients))
    assert calls == [1]


def test_local_layers_are_paths_or_classes(clients):
    module = nn.Sequential(normed(), nn.Linear(3, 3))
    model = local_model(wrapped(module, LOSS, clients))

    def positions(names):
        return tuple(fc.learning.blocks.LocalLayers.of(model, names).positions)

    assert positions("0.1") == positions(["BatchNorm1d"]) == ([2, 3], [0, 1, 2])
    assert positions("0") == ([0, 1, 2, 3, 4, 5], [0, 1, 2])
    assert positions(["1", "0.0.bias"]) == ([1, 6, 7], [])


def test_a_checkpoint_tells_modules_of_the_same_shapes_apart(clients, tmp_path):
    def train(rate, rounds, frozen=1):
        module = nn.Sequential(nn.Dropout(rate), nn.Linear(4, 4), nn.Linear(4, 4))
        module[frozen].requires_grad_(False)
        process = algorithms.build_weighted_fed_avg(wrapped(module, LOSS, clients), SGD)
        data = {"a": clients[0], "b": clients[1]}
        fc.simulation.train(process, data, rounds=rounds, checkpoint_dir=tmp_path, progress=False)

    train(0.1, 1)
    with pytest.raises(fc.simulation.CheckpointError, match=r"modules\.0\.p.*0\.1"):
        train(0.2, 2)
    with pytest.raises(fc.simulation.CheckpointError, match=r"modules\.\d\.frozen"):
        train(0.1, 2, frozen=2)


def shifted(output, y):
    return F.cross_entropy(output[:, :-1].flatten(0, 1), y[:, 1:].flatten())


SCORES = torch.eye(3)[torch.tensor([[0, 1, 2], [2, 2, 0]])]
LABELS = torch.tensor([[0, 0, 1], [2, 1, -100]])
BINARY = torch.tensor([0.2, 0.7, 0.4, 0.9]), torch.tensor([0.0, 1, 0, 0])


@pytest.mark.parametrize(
    ("loss", "output", "y", "expected"),
    [
        (LOSS, SCORES.mT, LABELS, 2 / 5),
        (lambda output, y: LOSS(output.mT, y), SCORES, LABELS, 2 / 5),
        (shifted, SCORES, LABELS, 2 / 3),
        (nn.NLLLoss(ignore_index=1), SCORES[0], LABELS[0], 1 / 2),
        (LOSS, SCORES[0], SCORES[0].flip(0) * 0.7 + 0.1, 1 / 3),
        (nn.BCELoss(), *BINARY, 3 / 4),
        (nn.BCEWithLogitsLoss(), *BINARY, 1 / 4),
        (lambda output, y: -output.gather(1, y[:, None]), SCORES[0], LABELS[0], 1 / 3),
    ],
)
def test_accuracy_scores_what_the_loss_compares(loss, output, y, expected):
    data = [[(output[:1], y[:1])], [(output[1:], y[1:])]]
    metrics = evaluated(wrapped(nn.Identity(), loss, data, metrics=["accuracy"]), data)
    assert metrics["accuracy"] == pytest.approx(expected)


def test_metrics_of_ones_own_are_means_or_ratios_over_all_clients(clients):
    own = {
        "each": lambda output, y: output[:, 0],
        "mean": lambda output, y: output[:, 0].mean(),
        "ratio": lambda output, y: (output[:, 0] * (y == 1), (y == 1).sum()),
        "per_row": lambda output, y: (output.sum(), len(y)),
        "empty": lambda output, y: (0, 0),
    }
    metrics = evaluated(wrapped(nn.Identity(), LOSS, clients, metrics=own), clients)
    x, y = map(torch.cat, zip(*clients[0], *clients[1], strict=True))
    expected = [x[:, 0].mean(), x[:, 0].mean(), x[y == 1, 0].mean(), x.sum(1).mean(), 0]
    np.testing.assert_allclose([metrics[name] for name in own], expected, atol=1e-6)
