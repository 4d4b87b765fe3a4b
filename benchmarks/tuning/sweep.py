"""Times many tilings of many products, and writes them to a file for the fitter."""

import argparse
import gzip
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tests.every_gemm import Product, Tiling, forced
from tests.package import qk

from ..models import QWEN3, projections

# Rough rates, which only share out the time.
FLOPS, BYTES_PER_SECOND, LAUNCH_SECONDS, CAPTURE_SECONDS = 650e12, 3e12, 2e-6, 6e-4
GRAPH_SECONDS, LONGEST_SECONDS = 600e-6, 2e-3
# Only a graph's first call finds the GPU empty, and has its blocks dealt out in order.
LEAST_CALLS, MOST_CALLS = 3, 24
LEAST_TILINGS = 16
ROUNDS = 3  # the first only warms up
POOL_ELEMENTS = 1 << 31

Call = Callable[[], object]


def plain_products(seed: int) -> Iterator[tuple[str, Product]]:
    """Each with the name of its model, or of its random shape."""
    rng = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    for size in QWEN3:
        for form, rows, k in projections(size).values():
            ranges = [(2, 16), (17, 63), (65, 127), (129, 255), (257, 512), (513, 1500)]
            sizes = [1, 64, 128, 256, 2048, rng.choice([4096, 8192])]
            for m in sizes + [between(*limits) for limits in ranges]:
                yield size, Product(form, m, rows, k)
    for index in range(24):
        form = ["plain", "plain", "add", "swiglu", "plain", "fp32"][index % 6]
        rows, k = (64 * between(12, 500),) * (1 + (form == "swiglu")), 128 * between(4, 128)
        for limits in itertools.pairwise([1, 16, 64, 150, 400, 1200, 6000]):
            yield f"random {index}", Product(form, between(*limits), rows, k)


def packed_products(seed: int) -> Iterator[tuple[str, Product]]:
    """Those of the plain ones that Hopper's kernel serves packed, in each format by turns."""
    formats = itertools.cycle(["fp8", "int4", "int4", "fp8", "int4", "fp8", "fp8"])
    for name, product in plain_products(seed):
        if product.k % 256 == 0 and product.form != "fp32":
            yield name, product._replace(format=next(formats))


def seconds(product: Product) -> float:
    weights = sum(product.rows) * product.k
    return LAUNCH_SECONDS + max(
        2 * product.m * weights / FLOPS, weights * product.bits / 8 / BYTES_PER_SECOND
    )


def shortlist(tilings: Sequence[Tiling], count: int, rng: random.Random) -> list[int]:
    """The model's favourites, its favourite of each kind, and some that it thinks less of."""
    ranked = sorted(range(len(tilings)), key=lambda index: tilings[index].cycles)

    def best_of_each(kind: Callable[[Tiling], object]) -> list[int]:
        best: dict[object, int] = {}
        for index in ranked:
            best.setdefault(kind(tilings[index]), index)
        return list(best.values())

    others = ranked[: 4 * count]
    rng.shuffle(others)
    lists = ranked, best_of_each(lambda t: t[:3]), best_of_each(lambda t: (t[0], *t[4:6])), others
    mixed = itertools.chain.from_iterable(itertools.zip_longest(*lists))
    return list(dict.fromkeys(index for index in mixed if index is not None))[:count]


class Bench:
    """One product's operands. Each call takes the next weights, so that they come from memory."""

    def __init__(self, product: Product, pool: torch.Tensor) -> None:
        self.product, (form, m, rows, k, *_) = product, product
        n = rows[0] if form == "swiglu" else sum(rows)
        self.a, self.residual = pool[-m * k :].view(m, k), pool[: m * n].view(m, n).clone()
        self.out = pool.new_empty(m, n, dtype=torch.float32 if form == "fp32" else None)
        size = sum(rows) * k * product.bits // 16
        sets = min(len(pool) // size, max(2, (256 << 20) // size), 128)
        whole = pool[: sets * size].view(sets, sum(rows), -1)
        if product.format:
            packed = [qk.quantize(pool[: r * k].view(r, k), product.format) for r in rows]
            whole = torch.cat([weight.codes for weight in packed]).repeat(sets, 1, 1)
            self.scales = [weight.scales for weight in packed]
        self.weights = itertools.cycle([w.split(rows) for w in whole])
        self.calls = max(LEAST_CALLS, min(MOST_CALLS, round(GRAPH_SECONDS / seconds(product))))

    def ours(self) -> None:
        ops, form, weights = qk.ops, self.product.form, next(self.weights)
        residual = self.residual if form == "add" else None
        if self.product.format:
            ops.gemm_packed(
                self.out, self.a, weights, self.scales, 128, form == "swiglu", None, residual
            )
        elif form == "swiglu":
            ops.gemm_swiglu(self.out, self.a, *weights)
        elif form == "qkv":
            ops.gemm_qkv(self.out, self.a, *weights, None)
        else:
            ops.gemm(self.out, self.a, *weights, None, residual)

    def capture(self, call: Call) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would synchronize and empty the cache each time.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for _ in range(self.calls):
            call()
        graph.capture_end()
        return graph

    def capture_tiling(self, index: int) -> torch.cuda.CUDAGraph:
        with forced(index):
            return self.capture(self.ours)

    def time(self, graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
        """Microseconds a call. The graphs take turns, in one order and then in the reverse."""
        totals = [0.0] * len(graphs)
        order = random.sample(range(len(graphs)), len(graphs))
        rounds = []
        for _ in range(ROUNDS):
            events = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
            events[0].record()
            for index, event in zip(order, events[1:], strict=True):
                graphs[index].replay()
                event.record()
            rounds.append((order, events))
            order = order[::-1]
        torch.cuda.synchronize()
        for order, events in rounds[1:]:
            for index, (start, end) in zip(order, itertools.pairwise(events), strict=True):
                totals[index] += start.elapsed_time(end)
        return [total * 1e3 / self.calls / (ROUNDS - 1) for total in totals]


def sweep(budget: float, seed: int, packed: bool, pool: torch.Tensor) -> Iterator[dict[str, Any]]:
    products = packed_products if packed else plain_products
    chosen = [(name, p) for name, p in products(seed) if seconds(p) < LONGEST_SECONDS]
    rng = random.Random(seed)
    rng.shuffle(chosen)
    deadline = time.monotonic() + budget
    for done, (name, product) in enumerate(chosen):
        bench, tilings = Bench(product, pool), product.tilings()
        share = (deadline - time.monotonic()) / (len(chosen) - done)
        each = CAPTURE_SECONDS + ROUNDS * bench.calls * seconds(product)
        indices = shortlist(tilings, max(LEAST_TILINGS, int(share / each)), rng)
        times = bench.time([bench.capture_tiling(index) for index in indices])
        rows = [[*tilings[i][:-1], round(us, 2)] for i, us in zip(indices, times, strict=True)]
        yield {"name": name, "product": [*product[:4], product.bits], "tilings": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="to write, such as h100.json.gz")
    parser.add_argument("--seconds", type=float, default=120, help="roughly how long to take")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes and sizes")
    parser.add_argument("--packed", action="store_true", help="FP8 and 4-bit weights, not 16-bit")
    options = parser.parse_args()
    pool = torch.randn(POOL_ELEMENTS, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
        record = {
            "card": torch.cuda.get_device_name(),
            "facts": qk.ops.gemm_gpu_facts(pool),
            "products": list(sweep(options.seconds, options.seed, options.packed, pool)),
        }
    options.file.write_bytes(gzip.compress(json.dumps(record).encode()))


if __name__ == "__main__":
    main()
