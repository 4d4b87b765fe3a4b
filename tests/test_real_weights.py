"""A published model, beside transformers."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .helpers import assert_same_bits
from .models import DETAILED, forced_logits, passages
from .package import qk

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
