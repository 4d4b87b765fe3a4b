"""Qwen3-30B-A3B's block of experts beside torch's grouped product, and the whole model."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tests import reference
from tests.helpers import assert_rounded
from tests.package import qk

from . import first_token
from .ceilings import read_bandwidth
from .generate import NEW_TOKENS, endless
from .models import EXPERT_WIDTH, EXPERTS, MOE, MOE_HIDDEN, TOP_K, check, random_model
from .timer import OURS, Point, time_call, time_on_gpu

EXPERT_BYTES = 3 * EXPERT_WIDTH * MOE_HIDDEN * 2
ROUTINGS = 8  # take turns, so that even one token's experts come from memory


def _block(tokens: int, gate_up: torch.Tensor, down: torch.Tensor) -> Point:
    x = torch.randn(tokens, MOE_HIDDEN, dtype=torch.bfloat16, device="cuda")
    ids, weights = qk.route(torch.randn(ROUTINGS, tokens, EXPERTS, device="cuda"), TOP_K)
    exact = reference.experts(x[-4:], gate_up, down, ids[0, -4:], weights[0, -4:])
    assert_rounded(qk.experts(x, gate_up, down, ids[0], weights[0])[-4:], *exact)
    counts = F.one_hot(ids.flatten(1), EXPERTS).sum(1)
    pairs, ends = x.repeat(TOP_K, 1), counts.cumsum(1).int()

    def grouped(i: int) -> torch.Tensor:
        gate, up = torch._grouped_mm(pairs, gate_up.mT, ends[i]).chunk(2, 1)
        return torch._grouped_mm(F.silu(gate) * up, down.mT, ends[i])

    contenders = {
        OURS: lambda i: qk.experts(x, gate_up, down, ids[i], weights[i]),
        "grouped_mm, sorted": grouped,
    }
    floor = int(counts.count_nonzero()) / ROUTINGS * EXPERT_BYTES / read_bandwidth()
    times = time_on_gpu(contenders, ROUTINGS, ROUTINGS)
    return Point("Experts", {"tokens": tokens}, times, {"read floor (us)": floor})


def _chosen_experts(model: Any, sequences: torch.Tensor) -> float:
    """How many a step reads in all layers, on average over the last steps."""
    qk.patch(model)
    with torch.no_grad():
        routers = model.model(sequences, output_router_logits=True, use_cache=False).router_logits
    qk.unpatch(model)
    count = 0
    for logits in routers:
        ids = qk.route(logits.unflatten(0, sequences.shape)[:, -NEW_TOKENS:], TOP_K)[0]
        count += int(F.one_hot(ids.transpose(0, 1).flatten(1), EXPERTS).any(1).sum())
    return count / NEW_TOKENS


def _generate(model: Any, batch: int) -> Point:
    call, texts = partial(endless(model, batch, 128), max_new_tokens=NEW_TOKENS), []
    time = time_call(lambda: texts.append(call()))
    others = [p for name, p in model.model.layers.named_parameters() if "experts" not in name]
    read = sum(p.nbytes for p in [*others, model.lm_head.weight])
    read += _chosen_experts(model, texts[0]) * EXPERT_BYTES
    notes = {
        "tokens/s": batch * NEW_TOKENS / time * 1e6,
        "chosen weights, of read bandwidth": read * NEW_TOKENS / time / read_bandwidth(),
    }
    return Point(f"generate, {MOE}", {"batch": batch, "prompt": 128}, {OURS: time}, notes)


def blocks() -> Iterator[Point]:
    gate_up, down = (
        torch.randn(EXPERTS, n, k, dtype=torch.bfloat16, device="cuda") / k**0.5
        for n, k in [(2 * EXPERT_WIDTH, MOE_HIDDEN), (MOE_HIDDEN, EXPERT_WIDTH)]
    )
    yield from (_block(tokens, gate_up, down) for tokens in (1, 16, 256, 4096))


def run() -> Iterator[Point]:
    yield from blocks()
    check(model := random_model(MOE))
    yield from (_generate(model, batch) for batch in (1, 64))
    yield Point(f"First token, {MOE}", {"prompt": 2048}, first_token.times(model, 2048))
