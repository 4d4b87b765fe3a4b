"""Many sampled answers from one call, beside the least time and memory that they could take."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tests.package import qk

from .ceilings import product_rate, read_bandwidth
from .models import VOCABULARY, check, random_model
from .timer import OURS, Point, time_call, time_whole_calls

SAMPLED = {"do_sample": True, "top_k": 0, "pad_token_id": 0}
EXTRAS = {"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": 0.1}


def _token_bytes(model: Any) -> int:
    return 2 * sum(layer.self_attn.k_proj.weight[:, 0].nbytes for layer in model.model.layers)


def _floor(model: Any, prompts: Tensor, answers: Tensor) -> float:
    """The prompts' arithmetic once; then for each step the weights, read or multiplied, whichever
    takes longer, and a read of each live row's cache. `answers` has a row for each prompt."""
    config, bandwidth, rate = model.config, read_bandwidth(), product_rate()
    body, head = (
        sum(p.numel() for p in model.model.layers.parameters()),
        model.lm_head.weight.numel(),
    )
    per_pair = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    prefill = (2 * body * prompts + per_pair * prompts**2).double().sum() / rate
    steps = torch.arange(1, int(answers.max()))
    live = answers[..., None] > steps
    weights = 2 * (body + head) * (live.sum((0, 1)) / rate).clamp(min=1 / bandwidth)
    contexts = (live * (prompts[:, None, None] + steps)).sum()
    return float(prefill + weights.sum() + contexts * _token_bytes(model) / bandwidth)


def _rollouts(size: str, model: Any, prompts: Tensor, copies: int, most: int, ends: int) -> Point:
    """The first `ends` ids end a row."""
    mask = torch.arange(int(prompts.max())).flip(0) < prompts[:, None]
    call = partial(
        qk.generate,
        model,
        torch.randint(ends, VOCABULARY, mask.shape).cuda(),
        attention_mask=mask.long().cuda(),
        num_return_sequences=copies,
        seeds=range(len(prompts) * copies),
        eos_token_id=list(range(ends)) or VOCABULARY,
        **SAMPLED,
    )
    texts: list[Tensor] = []
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    time = time_call(lambda: texts.append(call(max_new_tokens=most)))
    peak = torch.cuda.max_memory_allocated() - held
    goes_on = (texts[0][:, mask.shape[1] : -1].cpu() >= ends).cumprod(1)
    answers = (1 + goes_on.sum(1)).view(-1, copies)
    floor = _floor(model, prompts, answers)
    case: dict[str, str | int] = {
        "model": size,
        "prompts": f"{len(prompts)} of {prompts.double().mean():,.0f}",
        "answers": f"{answers.numel()} of {answers.double().mean():,.0f}",
    }
    notes = {
        "floor (us)": floor,
        "times the floor": time / floor,
        "new tokens/s": int(answers.sum()) / time * 1e6,
        "peak GB": peak / 1e9,
        "tokens' GB": int(prompts.sum() + answers.sum()) * _token_bytes(model) / 1e9,
    }
    return Point("Rollouts", case, {OURS: time}, notes)


def _extras(size: str, model: Any, batch: int) -> Point:
    ids = torch.randint(1, VOCABULARY, (batch, 128), device="cuda")
    steps = 256 if size == "0.6B" else 64
    call = partial(
        qk.generate, model, ids, max_new_tokens=steps, eos_token_id=VOCABULARY, **SAMPLED
    )
    contenders = {
        OURS: partial(call, **EXTRAS, min_new_tokens=steps, output_logprobs=True),
        "without them": call,
    }
    times = time_whole_calls(contenders, rounds=7)
    return Point("Penalties and log-probabilities", {"model": size, "batch": batch}, times)


def run() -> Iterator[Point]:
    lengths = torch.randint(100, 1001, (32,))
    models = {size: random_model(size) for size in ("0.6B", "8B")}
    for size, model in models.items():
        check(model)
        yield from (_extras(size, model, batch) for batch in (1, 64))
    for size, model in models.items():
        yield _rollouts(size, model, lengths, 8, 1500, 500)
    # A tenth of the rows, and then of the answers' tokens.
    yield _rollouts("0.6B", models["0.6B"], lengths[:3], 8, 1500, 500)
    yield _rollouts("0.6B", models["0.6B"], lengths, 8, 150, 5000)
    if torch.cuda.get_device_properties().total_memory > 110e9:
        yield _rollouts("8B", models["8B"], torch.full((256,), 1024), 1, 1024, 0)
