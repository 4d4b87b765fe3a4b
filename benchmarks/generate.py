"""Whole generate calls on random weights, beside the time to read those weights at each step."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from tests.package import qk

from .ceilings import read_bandwidth
from .models import QWEN3, SAMPLING_DEFAULTS, VOCABULARY
from .timer import OURS, Point, time_call

CASES = {"0.6B": [(1, 128), (16, 128)], "8B": [(1, 128), (16, 128), (1, 8192)]}  # batch and prompt
NEW_TOKENS = 512


def random_model(size: str) -> Any:
    shared = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
    config = Qwen3Config(
        vocab_size=VOCABULARY, tie_word_embeddings=size == "0.6B", **shared, **QWEN3[size]
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def check(model: Any) -> None:
    ids = torch.randint(1, VOCABULARY, (1, 128), device="cuda")
    output = qk.generate(
        model, ids, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
    )
    with torch.no_grad():
        expected = model(output.sequences[:, :-1], logits_to_keep=4).logits[0]
    # bf16's own error over this many random layers is about 5%; a wrong step is off by over 100%.
    assert (torch.cat(output.logits) - expected).norm() < 0.15 * expected.norm()


def _time_case(size: str, model: Any, batch: int, prompt: int) -> Point:
    ids = torch.randint(1, VOCABULARY, (batch, prompt), device="cuda")
    endless = {"eos_token_id": VOCABULARY, "pad_token_id": 0}
    call = partial(qk.generate, model, ids, do_sample=True, **endless, **SAMPLING_DEFAULTS)
    assert call(max_new_tokens=4).shape == (batch, prompt + 4)
    time = time_call(partial(call, max_new_tokens=NEW_TOKENS))
    read = sum(p.nbytes for p in [*model.model.layers.parameters(), model.lm_head.weight])
    notes = {
        "tokens/s": batch * NEW_TOKENS / time * 1e6,
        "weights, of read bandwidth": read * NEW_TOKENS / time / read_bandwidth(),
    }
    return Point("generate", {"model": size, "batch": batch, "prompt": prompt}, {OURS: time}, notes)


def run() -> Iterator[Point]:
    for size, cases in CASES.items():
        model = random_model(size)
        check(model)
        yield from (_time_case(size, model, *case) for case in cases)
