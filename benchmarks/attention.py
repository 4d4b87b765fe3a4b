"""Attention with Qwen3-8B's heads, beside each of scaled_dot_product_attention's back ends."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import reference
from tests.helpers import assert_rounded
from tests.package import qk

from .ceilings import read_bandwidth
from .timer import OURS, Point, count_sets, time_on_gpu

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16
# Sequences, and the tokens of each.
DECODE = [(1, 512), (1, 8192), (1, 32768), (16, 2048), (256, 1024), (64, 8192)]
PREFILL = [(16, 512), (1, 2048), (1, 8192), (1, 32768)]
# The memory-efficient back end has no grouped queries.
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}

Contender = Callable[[int], Tensor]


class Case:
    def __init__(self, batch: int, length: int, queries: int) -> None:
        shape = 2, batch, KV_HEADS, length, HEAD_DIM
        self.cache_bytes = 2 * torch.Size(shape).numel()
        self.sets = count_sets(self.cache_bytes)
        self.caches = torch.randn(self.sets, *shape, dtype=torch.bfloat16, device="cuda")
        self.q = self.caches.new_empty(batch, queries, HEADS, HEAD_DIM).normal_()
        self.ends = torch.full((batch,), length, device="cuda")
        self.starts = torch.arange(batch + 1, device="cuda") * queries if queries > 1 else None

    def dense(self) -> Contender:
        q = self.q.flatten(0, 1)
        return lambda i: qk.attention(q, *self.caches[i], self.ends, query_starts=self.starts)

    def paged(self) -> Contender:
        """The same tokens, in the shuffled pages of a token-major pool."""
        pool = self.caches.transpose(3, 4).reshape(self.sets, 2, -1, PAGE_SIZE, KV_HEADS, HEAD_DIM)
        order = torch.randperm(pool.shape[2], device="cuda")
        pool, table = pool[:, :, order].transpose(3, 4), order.argsort().view(len(self.q), -1)
        q, paging = self.q.flatten(0, 1), {"page_table": table, "query_starts": self.starts}
        return lambda i: qk.attention(q, *pool[i], self.ends, **paging)

    def peer(self, backend: SDPBackend) -> Contender:
        q, is_causal = self.q.transpose(1, 2), self.starts is not None

        def attend(i: int) -> Tensor:
            with sdpa_kernel(backend):
                keys, values = self.caches[i]
                return F.scaled_dot_product_attention(
                    q, keys, values, is_causal=is_causal, enable_gqa=True
                )

        return attend

    def times(self, least_calls: int) -> dict[str, float]:
        ours = {OURS: self.dense(), f"{OURS}, pages of {PAGE_SIZE}": self.paged()}
        q = self.q[-1, -4:]
        expected = reference.attention(q, *self.caches[0, :, -1], HEAD_DIM**-0.5)
        for attend in ours.values():
            assert_rounded(attend(0)[-len(q) :], *expected)
        peers = {name: self.peer(backend) for name, backend in BACKENDS.items()}
        return time_on_gpu(ours | peers, self.sets, least_calls)


def _in_a_roomy_cache() -> Point:
    case = Case(1, 131072, 1)
    case.ends.fill_(100)
    tight = case.caches[..., :100, :].contiguous()
    contenders = {
        OURS: case.dense(),
        "a tight cache": lambda i: qk.attention(case.q[0], *tight[i], case.ends),
    }
    times = time_on_gpu(contenders, case.sets)
    return Point("Attention, unused capacity", {"tokens": 100, "capacity": 131072}, times)


def run() -> Iterator[Point]:
    for batch, length in DECODE:
        case = Case(batch, length, 1)
        notes = {"read floor (us)": case.cache_bytes / read_bandwidth()}
        yield Point("Attention, decode", {"batch": batch, "context": length}, case.times(32), notes)
    for batch, length in PREFILL:
        times = Case(batch, length, length).times(max(1, 32768 // length))
        notes = {"TFLOP/s": 2e-6 * batch * length**2 * HEADS * HEAD_DIM / times[OURS]}
        yield Point("Attention, prefill", {"batch": batch, "tokens": length}, times, notes)
    yield _in_a_roomy_cache()
