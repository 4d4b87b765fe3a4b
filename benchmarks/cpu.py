"""GEMM and generate on the CPU, beside torch and transformers on the same threads."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from tests import reference
from tests.helpers import FLOATS, assert_rounded, randn
from tests.package import qk

from .models import VOCABULARY, check, pack, random_model
from .timer import OURS, Point, time_on_cpu

SHAPES = {
    "wide": (5120, 2048),
    "0.6B qkv": (4096, 1024),
    "0.6B o": (1024, 2048),
    "0.6B gate_up": (6144, 1024),
    "0.6B down": (1024, 3072),
    "0.6B lm_head": (VOCABULARY, 1024),
}
# Weights take turns in a pool of this size, which is more than one core's last cache.
POOL_BYTES = 640 << 20


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _gemm(table: str, shape: str, m: int, pool: torch.Tensor) -> Point:
    n, k = SHAPES[shape]
    a = randn(m, k, dtype=pool.dtype, device="cpu")
    weights = pool[: len(pool) // (n * k) * n * k].view(-1, n, k)
    rows, columns = torch.randint(m, (16,)), torch.randint(n, (500,))
    exact = reference.gemm(a[rows], weights[-1, columns])
    assert_rounded(qk.gemm(a, weights[-1])[rows][:, columns], *exact)
    turns = itertools.cycle(weights.unbind())
    times = time_on_cpu(
        {OURS: lambda: qk.gemm(a, next(turns)), "F.linear": lambda: F.linear(a, next(turns))}
    )
    work = {"GB/s": weights[0].nbytes, "GFLOP/s": 2 * m * n * k}
    notes = {unit: amount / times[OURS] / 1e3 for unit, amount in work.items()}
    case: dict[str, str | int] = {"dtype": _name(pool.dtype), "shape": f"{shape} {n}x{k}", "M": m}
    return Point(table, case, times, notes)


def _sweep(table: str, shapes: list[str], sizes: tuple[int, ...]) -> Iterator[Point]:
    for dtype in FLOATS:
        block = randn(1 << 20, dtype=dtype, device="cpu")
        pool = block.repeat(POOL_BYTES // block.nbytes)
        for shape, m in itertools.product(shapes, sizes):
            yield _gemm(table, shape, m, pool)


def _generate(table: str, dtype: torch.dtype, layers: int, prompt: int, new: int) -> Point:
    model = random_model("0.6B", "cpu", dtype, num_hidden_layers=layers)
    check(model, prompt=8)
    ids = torch.randint(VOCABULARY, (1, prompt))
    # The model has no token that ends a text.
    contenders = {
        OURS: lambda: qk.generate(model, ids, max_new_tokens=new),
        "model.generate": lambda: model.generate(ids, max_new_tokens=new),
    }
    case: dict[str, str | int] = {"dtype": _name(dtype), "layers": layers}
    return Point(table, case | {"prompt": prompt, "new tokens": new}, time_on_cpu(contenders))


def _packed(table: str) -> Iterator[Point]:
    plain, ids = random_model("0.6B", "cpu"), torch.randint(VOCABULARY, (1, 128))
    for format in ("fp8", "int4"):
        check(model := pack(copy.deepcopy(plain), format), prompt=8)
        models = {OURS: model, "ours in bf16": plain}
        calls = {n: partial(qk.generate, m, ids, max_new_tokens=64) for n, m in models.items()}
        yield Point(table, {"format": format, "prompt": 128, "new tokens": 64}, time_on_cpu(calls))


def run() -> Iterator[Point]:
    threads = f"threads: {torch.get_num_threads()}"
    yield from _sweep(f"CPU GEMM, 1 to 16 rows ({threads})", list(SHAPES), (1, 4, 16))
    # Only a prompt's last token reaches the head.
    in_layers = [shape for shape in SHAPES if not shape.endswith("lm_head")]
    yield from _sweep(f"CPU GEMM, 64 to 1,024 rows ({threads})", in_layers, (64, 256, 1024))
    # All layers cost the same, and torch's bf16 can take minutes over 28 with the long prompt.
    for dtype, case in itertools.product(FLOATS[1:], [(28, 128, 64), (4, 2048, 1)]):
        yield _generate(f"CPU generate, Qwen3-0.6B ({threads})", dtype, *case)
    yield from _packed(f"CPU generate, Qwen3-0.6B with packed weights ({threads})")
