"""The LoRA example, with a tiny GPT-2 and a text that are made here."""

import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/lora"
read_speeches = runpy.run_path(str(EXAMPLE / "speeches.py"))["read_speeches"]

WORDS = ["<end>", "the", "cat", "dog", "sat", "ran", "down", "away"]
SAID = {
    "ANN": ["the cat sat down"] * 9 + ["the cat sat down the cat sat down the cat sat"],
    "BO": ["the dog ran away"] * 4 + ["the dog"],
    "CY": ["the cat ran away"],
}
LENGTH = 6


def save_tiny_gpt2(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": len(WORDS)}
    config = GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder)


@torch.no_grad()
def held_out_loss(model):
    """The mean over the tokens of the last speeches, with each row alone and so with no padding."""
    losses = []
    for speech in (SAID["ANN"][-1], SAID["BO"][-1]):
        tokens = torch.tensor([0, *map(WORDS.index, speech.split()), 0])
        for x, y in zip(tokens[:-1].split(LENGTH - 1), tokens[1:].split(LENGTH - 1), strict=True):
            logits = model(input_ids=x[None]).logits[0]
            losses.append(torch.nn.functional.cross_entropy(logits, y, reduction="none"))
    return torch.cat(losses).mean().item()


def test_the_saved_adapter_gives_the_lower_loss_that_the_run_prints(tmp_path, monkeypatch, capsys):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    save_tiny_gpt2(tmp_path / "tiny")
    text = "".join(f"{name}:\n{speech}\n\n" for name, own in SAID.items() for speech in own)
    (tmp_path / "play.txt").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    main = runpy.run_path(str(EXAMPLE / "train.py"))["main"]
    main(["play.txt", "--model", "tiny", "--length", str(LENGTH)])
    printed = capsys.readouterr().out

    assert printed.startswith("3 speakers")
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", printed))
    assert after < before - 0.05
    base = AutoModelForCausalLM.from_pretrained("tiny")
    assert held_out_loss(base) == pytest.approx(before, abs=1e-4)
    assert held_out_loss(PeftModel.from_pretrained(base, "adapter")) == pytest.approx(
        after, abs=1e-4
    )

    adapter, first, _, *later = (
        int(x.replace(",", "")) for x in re.findall(r"([\d,]+) bytes", printed)
    )
    assert adapter == 4 * 8 * (16 + 48) and len(later) == 2 * 9
    assert first > adapter + sum(x.nbytes for x in base.parameters()) / 2
    assert all(adapter <= count <= 1.1 * adapter for count in later)


PLAY = "Ann Lee:\nCome, sir: away\nat 10:30.\n\nBO:\nNo.\n\nAnn Lee:\nYes.\n"
SPEECHES = {"ANN LEE": ["Come, sir: away\nat 10:30.", "Yes."], "BO": ["No."]}
INLINE = PLAY.replace(":\n", ": ")
AS_SAVED = {
    "plain": PLAY,
    "Windows line ends": PLAY.replace("\n", "\r\n"),
    "byte order mark": "\ufeff" + PLAY,
    "words beside the name": INLINE,
    "title": "A Play\nby Someone\n\n" + PLAY,
    "title with no blank line": "A Play\n" + INLINE,
    "other letter case": PLAY.replace("Ann Lee", "ann lee", 1),
    "spaces": PLAY.replace("\n", " \n\t").replace("Ann Lee:", "Ann\xa0 Lee :"),
    "aside": PLAY.replace("BO", "BO (aside)"),
    "two paragraphs": PLAY.replace("away\n", "away\n\n"),
    "empty speech": PLAY + "\nCY:\n",
}


@pytest.mark.parametrize("text", AS_SAVED.values(), ids=AS_SAVED)
def test_a_text_gives_the_same_speeches_however_it_is_saved(text, tmp_path):
    (tmp_path / "play.txt").write_bytes(text.encode())
    assert read_speeches(tmp_path / "play.txt") == SPEECHES


def test_a_transcript_has_a_speech_on_each_line(tmp_path):
    (tmp_path / "talk.txt").write_bytes("Zoë: Well: no.\nBo: Why?\n\nZOE\u0308: So.".encode())
    assert read_speeches(tmp_path / "talk.txt") == {"ZOË": ["Well: no.", "So."], "BO": ["Why?"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAY.encode("utf-16"), "is not text in UTF-8"),
        (b"Once upon a time.", "Expected several speakers .* but found none"),
        (b"Hamlet: A Tragedy\n\n" + PLAY.encode(), "Line 1, .* may be a title"),
        (PLAY.replace("\n\n", "\n").encode(), "Line 4, 'BO:', seems to start a speech"),
        (PLAY.replace("BO", "- BO").encode(), "Line 5, .* may start a speech or continue one"),
        (PLAY.encode() + b"\nBO.\nNo.", "Line 11, 'BO.', may start a speech or continue one"),
    ],
)
def test_a_text_that_could_be_misread_is_refused_with_the_cause(content, message, tmp_path):
    (tmp_path / "play.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_speeches(tmp_path / "play.txt")
