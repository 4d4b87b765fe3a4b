"""Whole generate calls on random weights, beside transformers with a static cache and compile.

Each case has a process of its own, so that its first call really is one. The processes compile
side by side, and are timed one at a time. Together they need about 70 GB of GPU memory.
"""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from tests.package import qk

from .ceilings import read_bandwidth
from .models import QWEN3, SAMPLING_DEFAULTS, VOCABULARY
from .timer import OURS, Point, time_call, time_whole_calls

CASES = [("8B", 1, 128), ("0.6B", 1, 128), ("8B", 16, 128), ("8B", 1, 8192)]  # size, batch, prompt
NEW_TOKENS = 512
PEER = "transformers, compiled"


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


def _time_case(size: str, batch: int, prompt: int, together: Any, alone: Any) -> Point:
    model, ids = random_model(size), torch.randint(1, VOCABULARY, (batch, prompt), device="cuda")
    options = {
        "max_new_tokens": NEW_TOKENS,
        "do_sample": True,
        "eos_token_id": VOCABULARY,
        "pad_token_id": 0,
        **SAMPLING_DEFAULTS,
    }
    contenders = {
        OURS: lambda: qk.generate(model, ids, **options),
        PEER: lambda: model.generate(ids, cache_implementation="static", **options),
    }
    torch.cuda.synchronize()
    together.wait()
    with alone:
        first = time_call(contenders[OURS])
    together.wait()
    check(model)
    assert all(call().shape[1] == prompt + NEW_TOKENS for call in contenders.values())
    together.wait()
    with alone:
        times = time_whole_calls(contenders, rounds=3)
        bandwidth = read_bandwidth()
    read = sum(p.nbytes for p in [*model.model.layers.parameters(), model.lm_head.weight])
    notes = {
        "tokens/s": batch * NEW_TOKENS / times[OURS] * 1e6,
        "peer's tokens/s": batch * NEW_TOKENS / times[PEER] * 1e6,
        "weights, of read bandwidth": read * NEW_TOKENS / times[OURS] / bandwidth,
        "first call, s more": (first - times[OURS]) / 1e6,
    }
    return Point("generate", {"model": size, "batch": batch, "prompt": prompt}, times, notes)


def run() -> Iterator[Point]:
    torch.cuda.empty_cache()
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(CASES), context) as pool:
        together, alone = manager.Barrier(len(CASES)), manager.Lock()
        futures = [pool.submit(_time_case, *case, together, alone) for case in CASES]
        for future in futures:  # a case that fails must not leave the others waiting
            future.add_done_callback(lambda done: together.abort() if done.exception() else None)
        yield from (future.result() for future in futures)
