"""Products with packed weights beside cuBLAS's FP8 and Humming, and whole packed models."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tests import reference
from tests.helpers import assert_rounded
from tests.package import qk

from .ceilings import read_bandwidth
from .generate import NEW_TOKENS, endless
from .models import MOE, check, pack, projections, random_model
from .peers import humming
from .timer import OURS, Point, count_sets, time_call, time_on_gpu

Contender = Callable[[int], object]

HUMMING = {
    "fp8": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "int4": {"dtype": "uint4", "group_size": 128, "has_zero_point": True},
}


def _humming(format: str, weight: torch.Tensor) -> Callable[[torch.Tensor], object]:
    layer = humming.HummingLayer(*weight.shape, dict(HUMMING[format]), torch_dtype=weight.dtype)
    layer.cuda().load_from_unquantized(weight)
    layer.transform()
    return layer


def _cublas(a: torch.Tensor, weights: list[Any]) -> Contender:
    """It is given activations that are already in FP8, in the multiple of 4 rows that it needs."""
    rows = torch.nn.functional.pad(a, (0, 0, 0, -len(a) % 4)).to(torch.float8_e4m3fn)
    scales = torch.ones(a.shape[1] // 128, len(rows), device="cuda").T
    return lambda i: torch._scaled_mm(
        rows, weights[i].codes.T, scales, weights[i].scales.T, out_dtype=a.dtype
    )


def _products(format: str, name: str, n: int, k: int) -> Iterator[Point]:
    weight = torch.randn(n, k, dtype=torch.bfloat16, device="cuda") / k**0.5
    first = qk.quantize(weight, format)
    sets = count_sets(first.nbytes)
    packed = [copy.deepcopy(first) for _ in range(sets)]
    layers = [_humming(format, weight) for _ in range(sets)] if humming else []

    def measure(m: int) -> Point:
        a = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
        assert_rounded(qk.gemm(a, packed[0])[-4:], *reference.gemm(a[-4:], packed[0].dequantize()))
        contenders: dict[str, Contender] = {OURS: lambda i: qk.gemm(a, packed[i])}
        if layers:
            contenders["Humming"] = lambda i: layers[i](a)
        if format == "fp8":
            contenders["cuBLAS, FP8 activations"] = _cublas(a, packed)
        notes = {"read floor (us)": packed[0].nbytes / read_bandwidth()}
        case: dict[str, str | int] = {"shape": f"8B {name} {n}x{k}", "M": m}
        return Point(f"Packed GEMM, {format}", case, time_on_gpu(contenders, sets), notes)

    yield from map(measure, (1, 16, 128, 4096))


def _time_generate(size: str, format: str | None) -> float:
    model = random_model(size)
    check(pack(model, format) if format else model)
    return time_call(partial(endless(model, 1, 128), max_new_tokens=NEW_TOKENS))


def products() -> Iterator[Point]:
    for format, (name, (_, rows, k)) in itertools.product(HUMMING, projections("8B").items()):
        if name != "lm_head":
            yield from _products(format, name, sum(rows), k)


def run() -> Iterator[Point]:
    yield from products()
    for size in ("8B", MOE):
        plain = _time_generate(size, None)
        for format in HUMMING:
            times = {OURS: _time_generate(size, format), "ours in bf16": plain}
            notes = {"tokens/s": NEW_TOKENS / times[OURS] * 1e6}
            yield Point("generate, packed", {"model": size, "format": format}, times, notes)
