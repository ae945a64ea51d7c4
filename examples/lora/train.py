"""Fine-tune a language model with LoRA, with a client for each speaker of a play or transcript.

A client gets the frozen model once. From then on, only the adapter travels.
"""

import argparse
import math
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from speeches import read_speeches
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedcontract as fc

IGNORED = -100  # The label that `transformers` leaves out of the loss.
ROWS = fc.TensorType(torch.int64, [None, None])
BATCH = {"input_ids": ROWS, "attention_mask": ROWS, "labels": ROWS}
BATCH_SIZE = 4


def load(name):
    """The pretrained model with a new adapter, and its tokenizer."""
    config = LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05, fan_in_fan_out=True
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    return model, AutoTokenizer.from_pretrained(name)


def encode(speeches, tokenizer, length):
    """Join the speeches by the end token, cut them into rows, and pad the last row."""
    end = tokenizer.eos_token_id
    tokens = [end]
    for ids in tokenizer(speeches, add_special_tokens=False, verbose=False)["input_ids"]:
        tokens += [*ids, end]
    # Nothing predicts a row's first token, so each row starts with the last of the row before.
    rows = [torch.tensor(tokens[i : i + length]) for i in range(0, len(tokens) - 1, length - 1)]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    is_real = labels != IGNORED
    return {
        "input_ids": labels.where(is_real, end),
        "attention_mask": is_real.long(),
        "labels": labels,
    }


def split(speeches):
    """Each speaker's speeches to train on, and the last tenth of them, which is held out."""
    training, held_out = {}, {}
    for speaker, own in speeches.items():
        kept = max(math.floor(0.9 * len(own)), 1)
        training[speaker] = own[:kept]
        if own[kept:]:
            held_out[speaker] = own[kept:]
    if not held_out:
        raise ValueError("No speaker has a second speech, so there is nothing to hold out.")
    return training, held_out


def token_loss(output, labels):
    """A sum and a count, so that each token weighs the same however much padding is beside it."""
    count = (labels[:, 1:] != IGNORED).sum()
    return output.loss * count, count


def build(model):
    """The processes that train and evaluate the model."""
    federated = fc.learning.models.from_torch_model(
        model, loss=lambda output, labels: output.loss, input_spec=BATCH, metrics=[token_loss]
    )
    fed_avg = fc.learning.algorithms.build_weighted_fed_avg(
        federated, lambda parameters: torch.optim.AdamW(parameters, lr=2e-3)
    )
    return fed_avg, fc.learning.algorithms.build_fed_eval(federated)


def loss_on(clients, evaluation, weights):
    state = evaluation.set_model_weights(evaluation.initialize(), weights)
    data = [fc.simulation.batches(rows, BATCH_SIZE) for rows in clients.values()]
    metrics = evaluation.next(state, data).metrics["client_work"]["eval"]
    return metrics["current_round_metrics"]["token_loss"]


def print_round(history):
    *earlier, last = history
    new = set(last.clients).difference(*(each.clients for each in earlier))
    down, up = (last.metrics[name] / len(last.clients) for name in ("bytes_down", "bytes_up"))
    print(
        f"round {last.number}: loss {last.metrics['train/token_loss']:.3f}, "
        f"{down:,.0f} bytes down and {up:,.0f} bytes up per client"
        + (f" (the frozen model went to {len(new)} of {len(last.clients)})" if new else ""),
        flush=True,
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in which each speech starts with NAME:")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, default="adapter", help="a folder (%(default)s)")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--clients-per-round", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="the tokens in a row (%(default)s)")
    options = parser.parse_args(arguments)
    try:
        speeches = split(read_speeches(options.text))
        options.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    torch.manual_seed(0)
    model, tokenizer = load(options.model)
    if not 2 <= options.length <= (longest := model.config.max_position_embeddings):
        parser.error(f"--length must be from 2 to {longest} for this model")
    training, held_out = (
        {speaker: encode(own, tokenizer, options.length) for speaker, own in part.items()}
        for part in speeches
    )
    size = sum(x.nbytes for x in model.parameters() if x.requires_grad)
    print(f"{len(training)} speakers, and an adapter of {size:,} bytes")

    fed_avg, evaluation = build(model)
    first = fed_avg.get_model_weights(fed_avg.initialize())
    print(f"held-out loss before: {loss_on(held_out, evaluation, first):.4f}", flush=True)
    history = fc.simulation.train(
        fed_avg,
        training,
        rounds=options.rounds,
        clients_per_round=min(options.clients_per_round, len(training)),
        batch_size=BATCH_SIZE,
        callbacks=[print_round],
        progress=False,
    )
    history.weights.assign_weights_to(model)
    model.save_pretrained(options.output)
    print(f"held-out loss after: {loss_on(held_out, evaluation, history.weights):.4f}")
    print(f"The adapter is in {options.output}")


if __name__ == "__main__":
    main()
