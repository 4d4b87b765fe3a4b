"""GEMM beside cuBLAS, with the weights read from memory."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from tests import reference
from tests.helpers import assert_rounded
from tests.package import qk

from .ceilings import read_bandwidth
from .models import QWEN3, projections
from .timer import OURS, Point, count_sets, time_on_gpu

DECODE = (1, 2, 4, 8, 16, 32, 64)
MIDDLE = (96, 128, 200, 256)
LARGE = (512, 1000, 2048, 4096, 16384)
FUSED = (1, 16, 128, 256, 2048, 8192)

# The form, the rows of each weight, K and the dtype.
Shape = tuple[str, tuple[int, ...], int, torch.dtype]
Shapes = dict[str, Shape]


def fused_shapes(size: str) -> Shapes:
    return {f"{size} {name}": (*shape, torch.bfloat16) for name, shape in projections(size).items()}


def plain_shapes(size: str) -> Shapes:
    return {name: ("plain", (sum(s[1]),), *s[2:]) for name, s in fused_shapes(size).items()}


MAIN: Shapes = {"fp16": ("plain", (5120,), 2048, torch.float16), **plain_shapes("8B")}
OTHERS: Shapes = {k: v for size in QWEN3 if size != "8B" for k, v in plain_shapes(size).items()}
LONG_K: Shapes = {name: OTHERS[name] for name in ("14B down", "32B o", "32B down")}
LAYERS: Shapes = {k: v for size in QWEN3 for k, v in fused_shapes(size).items() if "lm_" not in k}


def _ours(shape: Shape, a: torch.Tensor, weights: list[torch.Tensor]) -> Callable[[int], object]:
    """The call to time, checked on some of its rows."""
    form, rows, *_ = shape
    parts = [weight.split(rows) for weight in weights]
    residual = torch.randn(len(a), rows[0], dtype=a.dtype, device="cuda") if form == "add" else None
    function = {"plain": qk.gemm, "add": qk.gemm_add, "qkv": qk.gemm_qkv, "swiglu": qk.gemm_swiglu}
    addends = [] if residual is None else [residual]

    def call(i: int) -> Any:
        return function[form](a, *parts[i], *addends)

    some = torch.linspace(0, len(a) - 1, min(len(a), 64)).long()
    if form == "swiglu":
        exact = reference.swiglu(a[some], *parts[0])
    else:
        exact = reference.gemm(a[some], weights[0], *(addend[some] for addend in addends))
    assert_rounded((torch.cat(call(0), -1) if form == "qkv" else call(0))[some], *exact)
    return call


def _time(table: str, name: str, shape: Shape, m: int, weights: list[torch.Tensor]) -> Point:
    """Whatever our form, the peer computes the product alone, on weights that are one matrix."""
    n, k = weights[0].shape
    a = torch.randn(m, k, dtype=weights[0].dtype, device="cuda")
    contenders = {OURS: _ours(shape, a, weights), "cuBLAS": lambda i: F.linear(a, weights[i])}
    exact, slack = reference.gemm(a[-8:], weights[0][-1024:])
    # By default cuBLAS may add its partial sums in 16 bits.
    assert_rounded(F.linear(a, weights[0])[-8:, -1024:], exact, slack * 2**8)
    calls = max(2, min(32, int(2e12 / (2 * max(m, 200) * n * k))))  # a few milliseconds a round
    times = time_on_gpu(contenders, len(weights), calls)
    notes = (
        {"of read floor": weights[0].nbytes / read_bandwidth() / times[OURS]} if m in DECODE else {}
    )
    return Point(table, {"shape": f"{name} {n}x{k}", "M": m}, times, notes)


def _sweep(table: str, shapes: Shapes, sizes: tuple[int, ...]) -> Iterator[Point]:
    for name, shape in shapes.items():
        _, rows, k, dtype = shape
        n = sum(rows)
        weights = list(torch.randn(count_sets(n * k * 2), n, k, dtype=dtype, device="cuda"))
        for m in sizes:
            yield _time(table, name, shape, m, weights)


def _decode_points() -> list[Point]:
    return list(_sweep("GEMM, dependent launch off", MAIN, DECODE))


def run() -> Iterator[Point]:
    yield from _sweep("GEMM", MAIN, DECODE + MIDDLE + LARGE)
    yield from _sweep("GEMM, other Qwen3 sizes", OTHERS, (1, 16, 64, 128, 256, 1000, 4096))
    yield from _sweep("GEMM, long K at middling rows", LONG_K, (150, 200, 400, 800))
    yield from _sweep("GEMM, fused forms beside the product alone", LAYERS, FUSED)
    # The setting is read once, so it needs a process of its own.
    with (
        mock.patch.dict(os.environ, QWEN3_KERNELS_DEPENDENT_LAUNCH="0"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        yield from pool.submit(_decode_points).result()
