"""Habits of everyday PyTorch code, each of which trains as in a plain loop."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_leaves.plain_fed_avg import (
    Apply,
    assert_as_plain,
    clients_of,
    fed_avg,
    largest_difference,
    optimizer_of,
    plain_fed_avg,
    wrapped,
)

import fedcontract as fc

LOSS = nn.CrossEntropyLoss()
DECAY = {"momentum": 0.5, "weight_decay": 0.5}
WORDS, LABELS = fc.TensorType(torch.int64, [None, None]), fc.TensorType(torch.int64, [None])


def vectors(rows):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


def texts(rows):
    return torch.randint(9, (rows, 7 - rows)), torch.randint(3, (rows,))


def assert_trains(module, make_batch, input_spec):
    clients = clients_of(make_batch)
    model = wrapped(module, LOSS, clients, input_spec=input_spec)
    assert_as_plain(module, LOSS, clients, model=model)


def two_layers(forward):
    torch.manual_seed(0)
    return Apply(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 3))


def test_examples_are_counted_by_their_labels_if_the_steps_come_first():
    torch.manual_seed(0)
    module = Apply(
        lambda self, x: self.layer(self.embed(x))[0][-1],
        embed=nn.Embedding(9, 2),
        layer=nn.GRU(2, 3),
    )
    assert_trains(module, lambda rows: (texts(rows)[0].T, texts(rows)[1]), (WORDS, LABELS))


def test_of_several_labels_the_fewest_count():
    data = [[(torch.ones(7), (torch.ones(5), torch.ones(2), torch.ones(())))]]
    model = wrapped(nn.PReLU(), lambda output, y: output.sum(), data)
    assert fed_avg(model, data)[1]["num_examples"] == 2


def test_a_batch_whose_labels_are_all_ignored_keeps_its_client_in_the_round():
    clients = clients_of(vectors)
    clients[0][1][1].fill_(-100)
    module = nn.Linear(4, 3)
    expected, plain_loss = plain_fed_avg(module, LOSS, clients, **DECAY)
    _, loss = plain_fed_avg(module, lambda *pair: LOSS(*pair).nan_to_num(), clients, **DECAY)
    weights, metrics = fed_avg(wrapped(module, LOSS, clients), clients, **DECAY)
    weights.assign_weights_to(module)
    assert largest_difference(module, expected) < 1e-6
    assert plain_loss != plain_loss and metrics["loss"] == pytest.approx(loss, rel=1e-5)


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        for parameter in self[1].eval().parameters():
            parameter.requires_grad = False
        return self


def frozen_for_a_while(self, x):
    self.body.requires_grad_(False)
    x = x @ self.body.weight.T
    self.body.requires_grad_(True)
    return self.head(self.body(x))


def frozen_afterwards(self, x):
    x = self.body(x)
    self.body.requires_grad_(False)
    return self.head(x)


@pytest.mark.parametrize(
    "build",
    [
        lambda: FrozenNorm(nn.Linear(4, 3), nn.BatchNorm1d(3)),
        lambda: two_layers(frozen_for_a_while),
        lambda: two_layers(frozen_afterwards),
    ],
)
def test_a_module_may_freeze_its_own_parameters(build):
    clients, module = clients_of(vectors), build()
    assert_as_plain(module, LOSS, clients, sgd=DECAY)
    assert all(x.requires_grad for x in module.parameters())


def test_an_eager_run_skips_the_same_layers():
    module = two_layers(lambda self, x: self.head(self.body(x) if len(x) > 1 else x))
    module.unused = nn.Linear(1, 1)
    executor = fc.framework.ReferenceExecutor(eager=True)
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        assert_as_plain(module, LOSS, clients_of(vectors), sgd=DECAY)


class Clipping(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.5)
        super().step()


def test_clipped_gradients_of_a_module_that_skips_a_layer():
    def clip(gradient, w):
        norm = fc.arrays.sqrt(fc.learning.trees.squared_norm(gradient))
        return gradient * fc.arrays.minimum(0.5 / (norm + 1e-6), 1.0)

    def client_step(client):
        sgd = functools.partial(optimizer_of, **DECAY)
        trained = blocks.train(model, sgd, client, adjust_gradient=clip)
        update = blocks.Update.between(before=client.weights, after=trained.weights)
        return blocks.ClientOutput(update, trained)

    blocks, clients = fc.learning.blocks, clients_of(vectors)
    module = two_layers(lambda self, x: self.head(self.body(x) if len(x) > 1 else x))
    model = blocks.local_model(wrapped(module, LOSS, clients))
    expected, _ = plain_fed_avg(module, LOSS, clients, kind=Clipping, **DECAY)
    process = blocks.build_process(blocks.Algorithm("clipped", model, client_step))
    state = process.next(process.next(process.initialize(), clients).state, clients).state
    process.get_model_weights(state).assign_weights_to(module)
    assert largest_difference(module, expected) < 1e-6


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_gradient_checkpointing(reentrant):
    def forward(self, x):
        x = checkpoint(self.body, x, use_reentrant=reentrant)
        return checkpoint(self.head, self.body(x).tanh(), use_reentrant=reentrant)

    assert_as_plain(two_layers(forward), LOSS, clients_of(vectors))


def test_a_transformer_takes_a_causal_mask_of_any_length():
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(1))
        return self.encoder(self.embed(x), mask).mean(1)

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True)
    module = Apply(forward, embed=nn.Embedding(9, 4), encoder=nn.TransformerEncoder(layer, 1))
    assert_trains(module, texts, (WORDS, LABELS))


def test_a_pool_over_a_whole_text_of_any_length():
    def forward(self, x):
        x = self.embed(x).transpose(1, 2)
        image = F.avg_pool2d(x[..., None], x[..., None].shape[2:])
        return F.max_pool1d(x, x.shape[2]).squeeze(2) + image.flatten(1)

    torch.manual_seed(0)
    assert_trains(Apply(forward, embed=nn.Embedding(9, 3)), texts, (WORDS, LABELS))


@pytest.mark.parametrize("corners", [False, True])
def test_a_spatial_transformer_and_unpooling(corners):
    def forward(self, x):
        grid = F.affine_grid(self.locate(x.flatten(1)).view(-1, 2, 3), x.size(), corners)
        x = F.grid_sample(x, grid, align_corners=corners)
        return self.head(F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2).flatten(1))

    clients = clients_of(lambda rows: (torch.randn(rows, 1, 2, 4), torch.randint(3, (rows,))))
    assert_as_plain(Apply(forward, locate=nn.Linear(8, 6), head=nn.Linear(8, 3)), LOSS, clients)
