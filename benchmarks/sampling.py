"""Sampling over Qwen3's vocabulary, beside torch.argmax and FlashInfer's matching call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tests import reference
from tests.package import qk

from .models import SAMPLING_DEFAULTS, VOCABULARY
from .peers import flashinfer
from .timer import OURS, Point, count_sets, time_on_gpu

BATCHES = (1, 8, 32, 128)
ROWS: dict[str, Callable[[Tensor], Tensor]] = {
    "peaked": lambda noise: 4 * noise,
    "flat": lambda noise: noise,
    "sorted": lambda noise: noise.sort().values,
    "equal": torch.zeros_like,
}
_FIXED = {"seed": 1, "offset": 0}  # FlashInfer needs these inside a graph


@dataclass
class Case:
    name: str
    from_probs: bool
    filters: dict[str, Any]
    in_flashinfer: Callable[[Any, Tensor], Tensor]
    dtype: torch.dtype = torch.float32


def _top_k(k: int) -> Case:
    return Case(
        f"probs, k={k}",
        True,
        {"top_k": k},
        lambda f, x: f.top_k_sampling_from_probs(x, k, **_FIXED),
    )


def _defaults(f: Any, x: Tensor) -> Tensor:
    return f.top_k_top_p_sampling_from_logits(x.float() / 0.6, 20, 0.95, **_FIXED)


BESIDE_ARGMAX = [
    _top_k(50),
    Case("logits, Qwen3's defaults", False, SAMPLING_DEFAULTS, _defaults),
    Case("bf16 logits, Qwen3's defaults", False, SAMPLING_DEFAULTS, _defaults, torch.bfloat16),
]
BESIDE_FLASHINFER = [
    _top_k(50),
    _top_k(1000),
    Case(
        "logits, p=0.95",
        False,
        {"top_p": 0.95},
        lambda f, x: f.top_p_sampling_from_probs(f.softmax(x), 0.95, **_FIXED),
    ),
    Case("logits, no filter", False, {}, lambda f, x: f.sampling_from_logits(x, **_FIXED)),
    Case("probs, no filter", True, {"top_k": 0}, lambda f, x: f.sampling_from_probs(x, **_FIXED)),
]


def _scores(case: Case, kind: str, batch: int) -> list[Tensor]:
    sets = count_sets(batch * VOCABULARY * case.dtype.itemsize)
    logits = ROWS[kind](torch.randn(sets, batch, VOCABULARY, device="cuda"))
    return list((logits.softmax(-1) if case.from_probs else logits).to(case.dtype))


def _ours(case: Case, scores: list[Tensor], seeded: bool = True) -> Callable[[int], Tensor]:
    draw = qk.top_k_sampling_from_probs if case.from_probs else qk.sample
    seeds = torch.arange(len(scores[0]), device="cuda") if seeded else None
    return lambda i: draw(scores[i], seeds=seeds, **case.filters)


def _check(case: Case, scores: Tensor, contenders: dict[str, Callable[[int], Tensor]]) -> None:
    row = scores[0].double().log() if case.from_probs else scores[0]
    probs = reference.distribution(row, **case.filters)
    assert contenders[OURS](0)[0] == reference.draw(probs, seed=0)
    for name, contender in contenders.items():
        assert row[contender(0)[0]] >= row[probs > 0].min(), f"{name} drew a filtered token"


def _time(table: str, case: Case, kind: str, batch: int) -> Point:
    scores = _scores(case, kind, batch)
    contenders = {OURS: _ours(case, scores)}
    if case in BESIDE_ARGMAX:
        contenders[f"{OURS}, torch's generator"] = _ours(case, scores, seeded=False)
        contenders["torch.argmax"] = lambda i: scores[i].argmax(-1)
    if flashinfer:
        contenders["FlashInfer"] = lambda i: case.in_flashinfer(flashinfer.sampling, scores[i])
    _check(case, scores[0], contenders)
    times = time_on_gpu(contenders, len(scores), 8)
    return Point(table, {"call": case.name, "rows": kind, "batch": batch}, times)


def _time_hard_rows(kind: str, k: int, batch: int) -> Point:
    case, usual = _top_k(k), _top_k(50)
    scores = _scores(case, kind, batch)
    contenders = {OURS: _ours(case, scores)}
    _check(case, scores[0], contenders)
    contenders["flat rows, k=50"] = _ours(usual, _scores(usual, "flat", batch))
    times = time_on_gpu(contenders, len(scores), 8)
    return Point("Sampling, hard rows", {"call": case.name, "rows": kind, "batch": batch}, times)


def _time_beside_top_k(dtype: torch.dtype, kind: str, batch: int) -> Point:
    usual = Case("", False, SAMPLING_DEFAULTS, _defaults, dtype)
    scores, seeds = _scores(usual, kind, batch), torch.arange(batch, device="cuda")

    def call(**keywords: Any) -> Callable[[int], object]:
        return lambda i: qk.sample(scores[i], seeds=seeds, offsets=i, **keywords)

    contenders = {"Qwen3's defaults": call(**SAMPLING_DEFAULTS)}
    for name, filters in {"p=0.95": {"top_p": 0.95}, "no filter": {}}.items():
        probs = reference.distribution(scores[0][0], **filters)
        ids, logprobs = qk.sample(scores[0], seeds=seeds, return_logprob=True, **filters)
        assert torch.equal(qk.sample(scores[0], seeds=seeds, **filters), ids)
        assert ids[0] == reference.draw(probs, seed=0)
        assert abs(logprobs[0] - probs[ids[0]].log()) < 1e-4
        contenders[OURS if filters else f"{OURS}, {name}"] = call(**filters)
        contenders[f"{OURS}, {name}, log-probabilities"] = call(return_logprob=True, **filters)
    case: dict[str, str | int] = {
        "logits": str(dtype).removeprefix("torch."),
        "rows": kind,
        "batch": batch,
    }
    times = time_on_gpu(contenders, len(scores), 8)
    return Point("Sampling with top-p 0.95 alone, and with log-probabilities", case, times)


def run() -> Iterator[Point]:
    tables = {"Sampling beside argmax": BESIDE_ARGMAX}
    if flashinfer:
        tables["Sampling beside FlashInfer"] = BESIDE_FLASHINFER
    for table, cases in tables.items():
        for case in cases:
            for kind in ("peaked", "flat"):
                yield from (_time(table, case, kind, batch) for batch in BATCHES)
    for dtype in (torch.float32, torch.bfloat16):
        for kind in ("peaked", "flat"):
            yield from (_time_beside_top_k(dtype, kind, batch) for batch in (1, 64, 128, 256))
    for kind, k in [("sorted", 50), ("equal", 50), *((kind, 100_000) for kind in ROWS)]:
        yield from (_time_hard_rows(kind, k, batch) for batch in BATCHES)
