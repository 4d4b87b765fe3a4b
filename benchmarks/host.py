"""What the host spends: eager calls on a GPU, and the CPU kernels."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
import transformers

from tests import reference
from tests.helpers import assert_rounded, randn
from tests.package import qk

from .models import SAMPLING_DEFAULTS, VOCABULARY
from .timer import OURS, Point, time_on_host


def _rmsnorm(table: str, rows: int, device: str, calls: int) -> Point:
    x, weight = randn(rows, 4096, device=device), randn(4096, device=device)
    assert_rounded(qk.rmsnorm(x, weight), *reference.rmsnorm(x, weight))
    contenders = {
        OURS: lambda _: qk.rmsnorm(x, weight, 1e-6),
        "peer": lambda _: F.rms_norm(x, (4096,), weight, 1e-6),
    }
    case = f"rmsnorm, bf16 {rows}x4096, beside F.rms_norm"
    return Point(table, {"call": case}, time_on_host(contenders, calls))


def _gemm(table: str) -> Point:
    a, b = randn(1, 2048, device="cuda"), randn(5120, 2048, device="cuda")
    assert_rounded(qk.gemm(a, b), *reference.gemm(a, b))
    times = time_on_host({OURS: lambda _: qk.gemm(a, b), "peer": lambda _: F.linear(a, b)}, 300)
    return Point(table, {"call": "gemm, 1x5120x2048, beside F.linear"}, times)


def _sample_on_cpu(table: str) -> Point:
    logits = 4 * torch.randn(1, VOCABULARY)
    processors = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(SAMPLING_DEFAULTS["temperature"]),
            transformers.TopKLogitsWarper(SAMPLING_DEFAULTS["top_k"]),
            transformers.TopPLogitsWarper(SAMPLING_DEFAULTS["top_p"]),
        ]
    )
    contenders = {
        OURS: lambda _: qk.sample(logits, **SAMPLING_DEFAULTS),
        "peer": lambda _: processors(None, logits).softmax(-1).multinomial(1),
    }
    probs = reference.distribution(logits[0], **SAMPLING_DEFAULTS)
    assert all(probs[draw(0)] > 0 for draw in contenders.values())
    case = "sample, Qwen3's defaults, beside transformers"
    return Point(table, {"call": case}, time_on_host(contenders, 10))


def run() -> Iterator[Point]:
    if torch.cuda.is_available():
        yield _rmsnorm("Eager calls, host time", 1, "cuda", 300)
        yield _gemm("Eager calls, host time")
    table = f"CPU, {torch.get_num_threads()} threads"
    yield _sample_on_cpu(table)
    for rows, calls in [(1, 300), (64, 30), (2048, 3)]:
        yield _rmsnorm(table, rows, "cpu", calls)
