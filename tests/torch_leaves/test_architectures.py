"""Two rounds of FedAvg equal a plain PyTorch loop. Run with -s to see the differences."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch_leaves.plain_fed_avg import Apply, assert_as_plain, clients_of

CROSS_ENTROPY = nn.CrossEntropyLoss()
WORDS, LENGTH, WIDTH = 11, 6, 8


def classified(*shape):
    return lambda rows: (torch.randn(rows, *shape), torch.randint(3, (rows,)))


def text(rows):
    return torch.randint(WORDS, (rows, LENGTH))


def mask(rows):
    return torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (rows, 1))


def classified_text(rows):
    return text(rows), torch.randint(3, (rows,))


def mlp():
    layers = nn.Linear(5, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, 3)
    return nn.Sequential(*layers), CROSS_ENTROPY, classified(5)


def batch_norm_cnn():
    module = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, momentum=None)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)),
    )
    return module, CROSS_ENTROPY, classified(2, 8, 8)


def u_net():
    def forward(self, x):
        near = F.leaky_relu(self.down(x))
        far = self.up(F.silu(self.middle(F.avg_pool2d(near, 2))))
        return self.out(torch.cat([near, far], 1))

    module = Apply(
        forward,
        down=nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4)),
        middle=nn.Sequential(
            nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
        ),
        up=nn.ConvTranspose2d(4, 2, 2, 2),
        out=nn.Conv2d(6, 3, 1),
    )
    return module, CROSS_ENTROPY, lambda n: (torch.randn(n, 1, 6, 6), torch.randint(3, (n, 6, 6)))


def temporal_convolution():
    module = nn.Sequential(
        nn.ConstantPad1d((4, 0), 0.0),
        parametrizations.weight_norm(nn.Conv1d(2, 4, 3, dilation=2)),
        *(nn.PReLU(), nn.Flatten(), parametrizations.spectral_norm(nn.Linear(4 * LENGTH, 3))),
    )
    return module, CROSS_ENTROPY, classified(2, LENGTH)


def lstm():
    module = Apply(
        lambda self, x: self.head(self.lstm(self.words(x))[0][:, -1]),
        words=nn.Embedding(WORDS, 4, padding_idx=0),
        lstm=nn.LSTM(4, WIDTH, 2, batch_first=True, bidirectional=True),
        head=nn.Linear(2 * WIDTH, 3),
    )
    return module, CROSS_ENTROPY, classified_text


def tied_gru_language_model():
    module = Apply(
        lambda self, x: self.head(self.gru(self.words(x.T))[0]).permute(1, 2, 0),
        words=nn.Embedding(WORDS, WIDTH),
        gru=nn.GRU(WIDTH, WIDTH),
        head=nn.Linear(WIDTH, WORDS),
    )
    module.head.weight = module.words.weight
    return module, CROSS_ENTROPY, lambda rows: (text(rows), text(rows))


def recurrent_cell():
    def forward(self, x):
        state = x.new_zeros(x.shape[0], WIDTH)
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.head(state)

    module = Apply(forward, cell=nn.RNNCell(2, WIDTH), head=nn.Linear(WIDTH, 3))
    return module, CROSS_ENTROPY, classified(3, 2)


def transformer_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True)
    module = Apply(
        lambda self, x, real: self.head(
            self.encoder(self.words(x), src_key_padding_mask=~real)[:, 0]
        ),
        words=nn.Embedding(WORDS, WIDTH),
        encoder=nn.TransformerEncoder(layer, 1),
        head=nn.Linear(WIDTH, 3),
    )
    return module, CROSS_ENTROPY, lambda n: ((text(n), mask(n)), torch.randint(3, (n,)))


def transformer_decoder():
    def forward(self, target, memory):
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.layer(target, memory, tgt_mask=causal)

    def batch(rows):
        target, memory = torch.randn(rows, LENGTH, WIDTH), torch.randn(rows, 3, WIDTH)
        return (target, memory), target.flip(1)

    layer = nn.TransformerDecoderLayer(WIDTH, 2, 16, 0.0, batch_first=True, norm_first=True)
    return Apply(forward, layer=layer), nn.MSELoss(), batch


def matrix_factorization():
    module = Apply(
        lambda self, user, item: (self.users(user) * self.items(item)).sum(1) + self.bias,
        users=nn.Embedding(5, 4),
        items=nn.Embedding(7, 4),
        bias=nn.Parameter(torch.zeros(())),
    )

    def batch(rows):
        return (torch.randint(5, (rows,)), torch.randint(7, (rows,))), torch.rand(rows).round()

    return module, nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0)), batch


def mixture_of_experts():
    def forward(self, x):
        scores, chosen = self.gate(x).topk(2)
        gates = torch.zeros(x.shape[0], 3).scatter(1, chosen, scores.softmax(1))
        answers = torch.stack([expert(x) for expert in self.experts], 1)
        return {"logits": torch.einsum("be,bec->bc", gates, answers), "load": gates.mean(0)}

    def loss(output, y):
        return F.cross_entropy(output["logits"], y, label_smoothing=0.1) + output["load"].var()

    experts = nn.ModuleList(nn.Linear(5, 3) for _ in range(3))
    return Apply(forward, gate=nn.Linear(5, 3), experts=experts), loss, classified(5)


def autoencoder():
    def batch(rows):
        x = torch.rand(rows, 5)
        return x, x

    module = nn.Sequential(nn.Linear(5, 2), nn.Tanh(), nn.Linear(2, 5), nn.Sigmoid())
    return module, nn.BCELoss(), batch


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=WORDS,
        n_positions=LENGTH,
        n_embd=WIDTH,
        n_layer=1,
        n_head=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    )

    def batch(rows):
        words, real = text(rows), mask(rows)
        labels = words.where(real, -100)
        return {"input_ids": words, "attention_mask": real.long(), "labels": labels}, labels

    return transformers.GPT2LMHeadModel(config), lambda output, _: output.loss, batch


def bert():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=16,
        num_labels=3,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=LENGTH,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )

    def batch(rows):
        x = {"input_ids": text(rows), "attention_mask": mask(rows).long()}
        return x, torch.randint(3, (rows,))

    module = transformers.BertForSequenceClassification(config)
    return module, lambda output, y: F.cross_entropy(output.logits, y), batch


@pytest.mark.parametrize(
    "architecture",
    [
        *(mlp, batch_norm_cnn, u_net, temporal_convolution, lstm, tied_gru_language_model),
        *(recurrent_cell, transformer_encoder, transformer_decoder, matrix_factorization),
        *(mixture_of_experts, autoencoder, gpt2, bert),
    ],
)
def test_two_rounds_equal_plain_pytorch(architecture):
    torch.manual_seed(0)
    module, loss, make_batch = architecture()
    assert_as_plain(module, loss, clients_of(make_batch))
