"""A published model, beside transformers."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .checkpoints import compressed_tensors, write_checkpoints
from .helpers import assert_same_bits
from .models import DETAILED, forced_logits, passages
from .package import ROOT, qk

pytestmark = pytest.mark.download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name three fruits.", "Why is the sky blue by day?"]


@pytest.fixture(scope="module")
def chats():
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    messages = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    return tokenizer, model, inputs


def test_logits_and_greedy_chats_in_fp32(chats):
    tokenizer, model, inputs = chats
    ours = qk.generate(model, **inputs, max_new_tokens=24, **DETAILED)
    theirs = model.generate(**inputs, max_new_tokens=24, **DETAILED)
    assert_same_bits(ours.sequences, theirs.sequences)
    torch.testing.assert_close(
        torch.stack(ours.logits), torch.stack(theirs.logits), atol=1e-3, rtol=0
    )
    assert "Paris" in tokenizer.decode(ours.sequences[0])


def test_bf16_is_as_close_to_fp32_as_transformers_and_the_same_alone(chats):
    tokenizer, model, _ = chats
    ids = passages(tokenizer)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][1, :5] = 0
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.data = weight.bfloat16()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, **DETAILED}
    output = qk.generate(rounded, **inputs, **options)
    ours, theirs = torch.stack(output.logits, 1), forced_logits(rounded, output.sequences, inputs)
    exact = forced_logits(model, output.sequences, inputs)
    assert (ours - exact).abs().mean() <= (theirs - exact).abs().mean()
    ids = inputs["input_ids"][1, inputs["attention_mask"][1] != 0][None]
    alone = qk.generate(rounded, ids, attention_mask=torch.ones_like(ids), **options)
    assert_same_bits(torch.cat(alone.logits), ours[1])


def by_quantize(format):
    """Only the values are used."""
    return {}, lambda weight: ({}, qk.quantize(weight, format).dequantize())


@pytest.mark.parametrize(
    ("name", "format", "most_divergence"),
    [
        ("quantize, fp8", lambda: by_quantize("fp8"), 0.05),
        ("quantize, int4", lambda: by_quantize("int4"), 1),
        ("symmetric, 64", lambda: compressed_tensors(group_size=64), 1),
        ("asymmetric, 32", lambda: compressed_tensors(group_size=32, symmetric=False), 1),
    ],
)
def test_what_packing_costs_in_accuracy(chats, tmp_path, name, format, most_divergence):
    """With -s it prints the figures. A product with packed weights is that with their values."""
    tokenizer, model, _ = chats
    text = " ".join((ROOT / "LICENSE").read_text().split())
    ids = tokenizer(text, return_tensors="pt").input_ids[0, :1024].view(4, 256)
    plain = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    packed, values = write_checkpoints(plain, tmp_path, format())
    ours = qk.from_pretrained(values if name.startswith("quantize") else packed, fp32_logits=True)
    with torch.no_grad():
        exact, found = model(ids, labels=ids), ours(ids, labels=ids)
    p, q = exact.logits.log_softmax(-1), found.logits.log_softmax(-1)
    divergence = (p.exp() * (p - q)).sum(-1).mean()
    same = (p.argmax(-1) == q.argmax(-1)).float().mean()
    print(
        f"\n{name}: KL {divergence:.3f}, same best token {same:.1%}, "
        f"perplexity {found.loss.exp():.2f} from {exact.loss.exp():.2f}"
    )
    assert 0 < divergence < most_divergence
