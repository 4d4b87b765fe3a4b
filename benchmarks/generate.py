"""Whole generate calls on random weights, beside the time to read those weights at each step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tests.package import qk

from .ceilings import read_bandwidth
from .models import SAMPLING_DEFAULTS, VOCABULARY, check, random_model
from .timer import OURS, Point, time_call

CASES = {"0.6B": [(1, 128), (16, 128)], "8B": [(1, 128), (16, 128), (1, 8192)]}  # batch and prompt
NEW_TOKENS = 512


def endless(model: Any, batch: int, prompt: int) -> Callable[..., Any]:
    """A sampled call that only `max_new_tokens` ends, warmed up."""
    ids = torch.randint(1, VOCABULARY, (batch, prompt), device="cuda")
    ends = {"eos_token_id": VOCABULARY, "pad_token_id": 0}
    call = partial(qk.generate, model, ids, do_sample=True, **ends, **SAMPLING_DEFAULTS)
    assert call(max_new_tokens=4).shape == (batch, prompt + 4)
    return call


def _time_case(size: str, model: Any, batch: int, prompt: int) -> Point:
    time = time_call(partial(endless(model, batch, prompt), max_new_tokens=NEW_TOKENS))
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
