"""GEMM beside cuBLAS, with the weights read from memory."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torch.nn.functional as F

from tests import reference
from tests.helpers import assert_rounded
from tests.package import qk

from .ceilings import read_bandwidth
from .models import QWEN3, VOCABULARY
from .timer import OURS, Point, count_sets, time_on_gpu

DECODE = (1, 2, 4, 8, 16, 32, 64)
MIDDLE = (96, 128, 200, 256)
LARGE = (512, 1000, 2048, 4096, 16384)

Shapes = dict[str, tuple[int, int, torch.dtype]]


def shapes_of(size: str) -> Shapes:
    model = QWEN3[size]
    hidden, attended = model["hidden_size"], 128 * model["num_attention_heads"]
    shapes = {
        "qkv": (attended + 2 * 8 * 128, hidden),
        "o": (hidden, attended),
        "gate_up": (2 * model["intermediate_size"], hidden),
        "down": (hidden, model["intermediate_size"]),
        "lm_head": (VOCABULARY, hidden),
    }
    return {f"{size} {name}": (n, k, torch.bfloat16) for name, (n, k) in shapes.items()}


MAIN: Shapes = {"fp16": (5120, 2048, torch.float16), **shapes_of("8B")}
OTHERS: Shapes = shapes_of("0.6B") | shapes_of("4B") | shapes_of("32B")


def _time(table: str, shape: str, a: torch.Tensor, weights: list[torch.Tensor]) -> Point:
    (m, k), n = a.shape, len(weights[0])
    contenders = {
        OURS: lambda i: qk.gemm(a, weights[i]),
        "cuBLAS": lambda i: F.linear(a, weights[i]),
    }
    rows = torch.linspace(0, m - 1, min(m, 64)).long()
    exact, slack = reference.gemm(a[rows], weights[0])
    for name, contender in contenders.items():
        # By default cuBLAS may add its partial sums in 16 bits.
        assert_rounded(contender(0)[rows], exact, slack * (1 if name == OURS else 2**8))
    calls = max(2, min(32, int(2e12 / (2 * max(m, 200) * n * k))))  # a few milliseconds a round
    times = time_on_gpu(contenders, len(weights), calls)
    notes = (
        {"of read floor": weights[0].nbytes / read_bandwidth() / times[OURS]} if m in DECODE else {}
    )
    return Point(table, {"shape": f"{shape} {n}x{k}", "M": m}, times, notes)


def _sweep(table: str, shapes: Shapes, sizes: tuple[int, ...]) -> Iterator[Point]:
    for shape, (n, k, dtype) in shapes.items():
        weights = list(torch.randn(count_sets(n * k * 2), n, k, dtype=dtype, device="cuda"))
        for m in sizes:
            yield _time(table, shape, torch.randn(m, k, dtype=dtype, device="cuda"), weights)


def _decode_points() -> list[Point]:
    return list(_sweep("GEMM, dependent launch off", MAIN, DECODE))


def run() -> Iterator[Point]:
    yield from _sweep("GEMM", MAIN, DECODE + MIDDLE + LARGE)
    yield from _sweep("GEMM, other Qwen3 sizes", OTHERS, (1, 16, 64, 128, 256, 1000, 4096))
    # The setting is read once, so it needs a process of its own.
    with (
        mock.patch.dict(os.environ, QWEN3_KERNELS_DEPENDENT_LAUNCH="0"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        yield from pool.submit(_decode_points).result()
