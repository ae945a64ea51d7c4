"""Recurrent layers over packed sequences of different lengths."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch_leaves.plain_fed_avg import Apply, assert_as_plain, clients_of, wrapped

import fedcontract as fc

LOSS = nn.CrossEntropyLoss()
WORDS, NUMBERS = fc.TensorType(torch.int64, [None, None]), fc.TensorType(torch.int64, [None])


def texts(rows, width=None):
    lengths = torch.randint(1, 6, (rows,))
    words = torch.randint(1, 9, (rows, width or int(lengths.max())))
    return (words * (torch.arange(words.shape[1]) < lengths[:, None]), lengths), lengths % 3


def classify(self, words, lengths):
    """It reads every result: the padded outputs, their number of steps, and the last states."""
    embedded = self.embed(words)
    packed = pack_padded_sequence(embedded, lengths.cpu(), batch_first=True, enforce_sorted=False)
    output, last = self.layer(packed, self.first(self, embedded[:, 0]))
    padded, found = pad_packed_sequence(output, batch_first=True, padding_value=0.5)
    states = [x.transpose(0, 1).flatten(1) for x in (last if self.pair else [last])]
    return self.head(torch.cat([padded.mean(1), *states, found[:, None] / 5], 1))


def no_state(self, x):
    return None


def own_state(self, x):
    state = torch.stack([x, -x])
    return (state.tanh(), state) if self.pair else state


@pytest.mark.parametrize(
    ("layer", "first", "features", "width"),
    [
        (lambda: nn.LSTM(3, 3, 2, batch_first=True, bidirectional=True), no_state, 30, None),
        (lambda: nn.LSTM(3, 3, bidirectional=True), own_state, 18, 7),
        (lambda: nn.LSTM(3, 3, bias=False, proj_size=2), no_state, 7, 7),
        (lambda: nn.GRU(3, 3, 2), own_state, 9, None),
        (lambda: nn.RNN(3, 3, nonlinearity="relu", bidirectional=True), no_state, 12, 7),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_stops_at_each_length(layer, first, features, width):
    clients = clients_of(lambda rows: texts(rows, width))
    parts = {"embed": nn.Embedding(9, 3), "layer": layer(), "head": nn.Linear(features + 1, 3)}
    module = Apply(classify, first=first, pair=isinstance(parts["layer"], nn.LSTM), **parts)
    spec = (fc.TensorType(torch.int64, [None, width]), NUMBERS), NUMBERS
    assert_as_plain(module, LOSS, clients, model=wrapped(module, LOSS, clients, input_spec=spec))


@pytest.fixture(scope="module")
def doubled():
    @fc.torch.computation(WORDS, NUMBERS)
    def function(words, lengths):
        packed = pack_padded_sequence(words, lengths, batch_first=True)
        twice = PackedSequence(2 * packed.data, packed.batch_sizes)
        whole, _ = pad_packed_sequence(twice, total_length=words.shape[1])
        return packed.data, packed.batch_sizes, pad_packed_sequence(twice)[0], whole

    return fc.framework.deserialize_computation(fc.framework.serialize_computation(function))


def test_the_rows_are_in_the_order_of_pytorch(doubled):
    found = [x.tolist() for x in doubled([[1, 2, 3], [4, 5, 6]], [2, 1])]
    assert found == [[1, 4, 2], [2, 1], [[2, 8], [4, 0]], [[2, 8], [4, 0], [0, 0]]]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([1, 2], "enforce_sorted"), ([2, 0], "below 1"), ([4, 1], "longer than"), ([1], "size")],
)
def test_lengths_that_do_not_fit(doubled, lengths, message):
    with pytest.raises(Exception, match=message):
        doubled([[1, 2, 3], [4, 5, 6]], lengths)


def test_dropout_acts_between_the_layers_in_training():
    layer = nn.GRU(1, 2, 2, dropout=1.0)

    def last(x, lengths):
        return layer(pack_padded_sequence(x, lengths))[1]

    x, lengths = torch.ones(3, 2, 1), torch.tensor([3, 1])
    for training in (True, False):
        layer.train(training)
        traced = fc.torch.computation(last, (torch.float32, [3, None, 1]), NUMBERS)
        torch.testing.assert_close(torch.tensor(traced(x, lengths)), last(x, lengths))


def test_batch_sizes_from_outside_are_refused():
    with pytest.raises(TypeError, match="pack them in the function"):
        fc.torch.computation(lambda x, n: pad_packed_sequence(PackedSequence(x, n)), WORDS, NUMBERS)
