"""Whole generate calls for one new token, beside transformers' own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from tests.package import qk

from .models import VOCABULARY, check, random_model
from .timer import OURS, Point, time_whole_calls

PROMPTS = {"0.6B": (128, 2048, 8192, 32768), "8B": (128, 2048, 8192, 32768)}


def times(model: Any, length: int) -> dict[str, float]:
    ids = torch.randint(1, VOCABULARY, (1, length), device="cuda")
    options = {"input_ids": ids, "max_new_tokens": 1, "pad_token_id": 0}
    contenders = {
        OURS: partial(qk.generate, model, **options),
        "transformers": partial(model.generate, **options),
    }
    return time_whole_calls(contenders, rounds=3 if length > 2048 else 9)


def run() -> Iterator[Point]:
    for size, lengths in PROMPTS.items():
        model = random_model(size)
        check(model)
        for length in lengths:
            yield Point("First token", {"model": size, "prompt": length}, times(model, length))
