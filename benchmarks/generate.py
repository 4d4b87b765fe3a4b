"""Whole generate calls on random weights, beside the time to read those weights at each step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tests.launches import HOPPER, kernel_events
from tests.package import qk

from .ceilings import read_bandwidth
from .models import SAMPLING_DEFAULTS, VOCABULARY, check, random_model
from .timer import OURS, Point, time_call, time_whole_calls

CASES = {  # batch and prompt
    "0.6B": [(1, 128), (16, 128)],
    "1.7B": [(1, 128)],
    "4B": [(1, 128)],
    "8B": [(1, 128), (16, 128), (1, 8192)],
    "32B": [(1, 128)],
}
LAUNCHES = "qkv", "attention", "o", "gate and up", "down"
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


def _launches(size: str, model: Any) -> Iterator[Point]:
    """Kernels overlap, so each is charged the time from the end of the one before to its own."""
    call, layers = endless(model, 1, 128 + NEW_TOKENS // 2), model.config.num_hidden_layers
    events = sorted(kernel_events(partial(call, max_new_tokens=8)), key=lambda e: e.time_range.end)
    *_, first, last = (index for index, event in enumerate(events) if "Embed" in event.name)
    times = torch.tensor(
        [e.time_range.end for e in events[first : last + 1]], dtype=torch.float64
    ).diff()
    in_layers = times[: layers * len(LAUNCHES)].view(layers, -1).mean(0).tolist()
    around = float(times[layers * len(LAUNCHES) :].sum())
    figures = dict(zip(LAUNCHES, in_layers, strict=True)) | {"rest of the step": around}
    yield Point(
        "A decoding step at batch 1 (us)", {"model": size}, {OURS: float(times.sum())}, figures
    )


def _short_call(model: Any) -> Point:
    times = time_whole_calls({OURS: partial(endless(model, 1, 128), max_new_tokens=16)}, rounds=9)
    return Point("A second short call", {"model": "0.6B", "tokens": "128 + 16"}, times)


def run() -> Iterator[Point]:
    others: list[Point] = []
    for size, cases in CASES.items():
        check(model := random_model(size))
        yield from (_time_case(size, model, *case) for case in cases)
        others += _launches(size, model) if HOPPER else ()
        del model
    yield from others
    yield _short_call(random_model("0.6B"))
