import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from . import reference
from .helpers import (
    FLOATS,
    HALVES,
    assert_rounded,
    assert_same_bits,
    randn,
    require_gpu_memory,
    shifted,
    spaced,
)
from .launches import HOPPER, kernels_run
from .package import ROOT, qk

# Query heads and key-value heads of Qwen3 0.6B and 1.7B, 4B and 8B, 14B, and 32B.
QWEN3_HEADS = [(16, 8), (32, 8), (40, 8), (64, 8)]
LAYOUTS = st.sampled_from([*QWEN3_HEADS, (1, 1), (3, 3), (20, 2)])
HEAD_DIMS = st.sampled_from([128, 128, 64, 48, 16, 10, 256])


def rope_inputs(batch, heads, head_dim, dtype=torch.bfloat16, *, device):
    """All arguments of qk_norm_rope but the slots, with q, k and v as views of one projection."""
    q_heads, kv_heads = heads
    fused = randn(batch, q_heads + 2 * kv_heads, head_dim, dtype=dtype, device=device)
    shapes = [(head_dim,)] * 2 + [(batch, head_dim)] * 2 + [(batch, kv_heads, 6, head_dim)] * 2
    rest = [randn(*shape, dtype=dtype, device=device) for shape in shapes]
    return [*fused.split([q_heads, kv_heads, kv_heads], 1), *rest]


def attention_inputs(batch, heads, capacity, head_dim=128, dtype=torch.bfloat16, *, device):
    q = 3 * randn(batch, heads[0], head_dim, dtype=dtype, device=device)  # far from uniform
    return q, *randn(2, batch, heads[1], capacity, head_dim, dtype=dtype, device=device)


def assert_decodes(out, q, k_cache, v_cache, ends, starts, scale):
    for b, (start, end) in enumerate(zip(starts, ends, strict=True)):
        caches = k_cache[b, :, start:end], v_cache[b, :, start:end]
        assert_rounded(out[b, None], *reference.attention(q[b, None], *caches, scale))


class Ragged:
    """Sequences of (queries, length) in a shuffled token-major pool, whose other slots hold NaN."""

    def __init__(self, sizes, heads, head_dim=128, dtype=torch.bfloat16, page_size=16, *, device):
        counts, lengths = zip(*sizes, strict=True)
        self.q = 3 * randn(sum(counts), heads[0], head_dim, dtype=dtype, device=device)
        self.dense = [randn(2, heads[1], n, head_dim, dtype=dtype, device=device) for n in lengths]
        width = -(-max(lengths) // page_size) + 1
        self.table = torch.randperm(len(sizes) * width, device=device).view(-1, width).int()
        pool = self.q.new_full((2, self.table.numel(), page_size, heads[1], head_dim), torch.nan)
        for pages, dense in zip(self.table, self.dense, strict=True):
            tokens = torch.arange(dense.shape[2], device=device)
            pool[:, pages[tokens // page_size], tokens % page_size] = dense.transpose(1, 2)
            pages[-(-len(tokens) // page_size) :] = -1
        self.caches = pool.transpose(2, 3).unbind()
        self.ends = torch.tensor(lengths, device=device)
        self.starts = torch.tensor([0, *itertools.accumulate(counts)], device=device)
        self.rows = [slice(*bounds) for bounds in itertools.pairwise(self.starts.tolist())]

    def attend(self, **options):
        paging = {"page_table": self.table, "query_starts": self.starts}
        return qk.attention(self.q, *self.caches, self.ends, **paging | options)

    def decode(self, b, rows):
        """Some of a sequence's rows, each as the one query of a sequence of its own."""
        ends = self.ends[b] - (self.rows[b].stop - 1 - rows)
        table = self.table[b].expand(len(rows), -1)
        return qk.attention(self.q[rows], *self.caches, ends, page_table=table)


@given(batch=st.integers(0, 5), heads=LAYOUTS, head_dim=HEAD_DIMS, dtype=st.sampled_from(FLOATS))
def test_qk_norm_rope(device, batch, heads, head_dim, dtype):
    inputs = rope_inputs(batch, heads, head_dim, dtype, device=device)
    q, k, v, q_weight, k_weight, cos, sin, k_cache, v_cache = inputs
    awkward = [shifted(t) if i % 2 else spaced(t) for i, t in enumerate(inputs)]
    before, slots = [k_cache.clone(), v_cache.clone()], torch.randint(6, (batch,), device=device)
    out = qk.qk_norm_rope(*inputs, slots, 1e-5)

    place = torch.arange(batch), slice(None), slots
    assert_rounded(out, *reference.norm_rope(q, q_weight, cos, sin, 1e-5))
    assert_rounded(k_cache[place], *reference.norm_rope(k, k_weight, cos, sin, 1e-5))
    before[0][place], before[1][place] = k_cache[place], v
    assert_same_bits(qk.qk_norm_rope(*awkward, slots.int(), 1e-5), out)
    for cache, expected in zip([k_cache, v_cache, *awkward[-2:]], before * 2, strict=True):
        assert_same_bits(cache, expected)


@given(has_norm=st.booleans(), head_dim=HEAD_DIMS, dtype=st.sampled_from(FLOATS))
def test_qk_norm_rope_into_pages(device, has_norm, head_dim, dtype):
    q, k, v, *weights = rope_inputs(40, (6, 2), head_dim, dtype, device=device)[:5]
    weights = weights if has_norm else [None, None]
    cos, sin = torch.randn(2, 40, head_dim, device=device)
    pool = randn(2, 5, 16, 2, head_dim, dtype=dtype, device=device)
    places, expected = torch.randperm(80, device=device)[:40], pool.clone()
    pages, slots = places // 16, places % 16
    pages[:2] = torch.tensor([-1, 5])
    out = qk.qk_norm_rope(q, k, v, *weights, cos, sin, *pool.transpose(2, 3), slots, pages=pages)
    assert out[:2].isnan().all()
    stored, turns = pool[0, pages[2:], slots[2:]], (cos[2:], sin[2:])
    assert_rounded(out[2:], *reference.norm_rope(q[2:], weights[0], *turns))
    assert_rounded(stored, *reference.norm_rope(k[2:], weights[1], *turns))
    expected[:, pages[2:], slots[2:]] = torch.stack([stored, v[2:]])
    assert_same_bits(pool, expected)


def test_a_slot_outside_the_cache(device):
    inputs = rope_inputs(3, (4, 2), 128, device=device)
    before = [cache.clone() for cache in inputs[-2:]]
    out = qk.qk_norm_rope(*inputs, torch.tensor([-1, 6, 5], device=device))
    assert out[:2].isnan().all() and out[2].isfinite().all()
    for cache, expected in zip(inputs[-2:], before, strict=True):
        assert_same_bits(cache[:2], expected[:2])


@given(
    ranges=st.lists(st.tuples(st.integers(0, 150), st.integers(1, 400)), min_size=1, max_size=3),
    heads=LAYOUTS,
    head_dim=HEAD_DIMS,
    dtype=st.sampled_from(FLOATS),
)
def test_decode_attention(device, ranges, heads, head_dim, dtype):
    starts, lengths = torch.tensor(ranges, device=device).T
    ends = starts + lengths
    q, k_cache, v_cache = attention_inputs(
        len(ranges), heads, int(ends.max()), head_dim, dtype, device=device
    )
    for b, (start, length) in enumerate(ranges):
        for cache in (k_cache, v_cache):
            cache[b, :, :start] = cache[b, :, start + length :] = torch.nan
    out = qk.decode_attention(q, k_cache, v_cache, ends, starts)
    assert_decodes(out, q, k_cache, v_cache, ends, starts, head_dim**-0.5)
    assert_same_bits(
        qk.decode_attention(spaced(q), shifted(k_cache), v_cache, ends.int(), starts), out
    )


@pytest.mark.kernels_ci
@pytest.mark.parametrize("heads", QWEN3_HEADS)
def test_a_long_context_has_the_same_bits_alone_and_unpadded(device, heads):
    q, k_cache, v_cache = attention_inputs(2, heads, 9000, device=device)
    starts, ends = torch.tensor([[0, 77], [9000, 8500]], device=device)
    out = qk.decode_attention(q, k_cache, v_cache, ends, starts, scale=0.07)
    assert_decodes(out, q, k_cache, v_cache, ends, starts, 0.07)
    caches = [cache[1:, :, 77:8600] for cache in (k_cache, v_cache)]
    assert_same_bits(qk.decode_attention(q[1:], *caches, ends[1:] - 77, scale=0.07), out[1:])


def test_a_range_that_is_empty_or_leaves_the_cache(device):
    starts, ends = torch.tensor([[3, -1, 0, 5, 0], [3, 4, 11, 2, 10]], device=device)
    out = qk.decode_attention(*attention_inputs(5, (4, 2), 10, device=device), ends, starts)
    assert out[:4].isnan().all() and out[4].isfinite().all()


@given(
    sizes=st.lists(st.tuples(st.integers(0, 70), st.integers(1, 700)), min_size=1, max_size=4),
    heads=st.sampled_from([(1, 1), (2, 1), (8, 2), (5, 1), (9, 3), (20, 1)]),
    head_dim=HEAD_DIMS,
    dtype=st.sampled_from(FLOATS),
    page_size=st.sampled_from([16, 48, 64, 256]),
)
def test_ragged_queries_over_pages(device, sizes, heads, head_dim, dtype, page_size):
    sizes = [(queries, queries + past - (queries > 0)) for queries, past in sizes]
    batch = Ragged(sizes, heads, head_dim, dtype, page_size, device=device)
    out = batch.attend()
    for b, (rows, dense) in enumerate(zip(batch.rows, batch.dense, strict=True)):
        q, bounds = batch.q[rows], batch.starts[b : b + 2] - rows.start
        if len(q):
            assert_rounded(out[rows], *reference.attention(q, *dense, head_dim**-0.5))
        unpaged = qk.attention(q, *dense[:, None], batch.ends[b, None], query_starts=bounds.int())
        assert_same_bits(unpaged, out[rows])
        every_row = torch.arange(rows.start, rows.stop, device=device)
        assert_same_bits(batch.decode(b, every_row), out[rows])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("heads", QWEN3_HEADS)
def test_a_long_prefill_has_the_bits_of_decoding(cuda, heads, dtype):
    batch = Ragged([(2100, 2100), (1, 5000), (700, 40000)], heads, 128, dtype, 64, device=cuda)
    out = batch.attend()
    for b, (rows, dense) in enumerate(zip(batch.rows, batch.dense, strict=True)):
        every_row = torch.arange(rows.start, rows.stop, device=cuda)
        assert_same_bits(batch.decode(b, every_row), out[rows])
        assert_same_bits(batch.decode(b, every_row[-1:]), out[rows][-1:])
        last = slice(-40 if b else 0, None)
        assert_rounded(
            out[rows][last], *reference.attention(batch.q[rows][last], *dense, 128**-0.5)
        )


@pytest.mark.parametrize("rows", [3, 13, 40, 900])
def test_uneven_rows_have_their_own_bits_in_any_number(cuda, rows):
    lengths = [20000, *(torch.rand(rows - 1) ** 6 * 6000 + 1).int().tolist()]
    q = 3 * randn(rows, 16, 128, device=cuda)
    k_cache, v_cache = randn(2, 313, 8, 64, 128, device=cuda)
    ends, table = torch.tensor(lengths, device=cuda), torch.randint(313, (rows, 313), device=cuda)
    out = qk.attention(q, k_cache, v_cache, ends, page_table=table)
    for b in range(0, rows, 1 + rows // 40):
        dense = [
            cache[table[b]].transpose(0, 1).flatten(1, 2)[:, : lengths[b]]
            for cache in (k_cache, v_cache)
        ]
        assert_rounded(out[b, None], *reference.attention(q[b, None], *dense, 128**-0.5))
        alone = qk.attention(q[b, None], *(cache[None] for cache in dense), ends[b, None])
        assert_same_bits(alone, out[b, None])


@pytest.mark.parametrize("scale", [0.0, -0.1, 3.0])
@pytest.mark.parametrize("queries", [1, 40])
def test_any_scale(device, scale, queries):
    batch = Ragged([(queries, 600)], (4, 2), device=device)
    exact, slack = reference.attention(batch.q, *batch.dense[0], scale)
    assert_rounded(batch.attend(scale=scale), exact, slack * max(1, abs(scale) * 128**0.5))


def counting(values, length, device):
    """Keys of zero, and values that are the same throughout a token's head."""
    cache = torch.full((1, 1, length, 128), torch.nan, dtype=torch.bfloat16, device=device)
    cache[0, 0, : len(values)] = torch.tensor(values)[:, None]
    return cache * 0, cache


def test_zero_queries_average_what_they_see(device):
    def integers(*values):
        return torch.tensor(values, device=device)

    q = torch.zeros(2, 1, 128, dtype=torch.bfloat16, device=device)
    caches = counting([1, 2, 3, 4], 4, device)
    out = qk.attention(q, *caches, integers(4), query_starts=integers(0, 2))
    assert (out[0] == 2).all() and (out[1] == 2.5).all()
    caches = counting([1, 2, 3], 16, device)
    assert (qk.attention(q[:1], *caches, integers(3), page_table=integers([0])) == 2).all()


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("leading", [128, 600])
def test_leading_keys_that_score_minus_infinity(device, queries, leading):
    keys, values = counting([100] * leading + [3] * 40, leading + 40, device)
    keys[:, :, :leading, 0] = -torch.inf
    bounds = torch.tensor([0, queries, leading + 40], device=device)
    out = qk.attention(
        keys.new_ones(queries, 2, 128), keys, values, bounds[2:], query_starts=bounds[:2]
    )
    assert (out == 3).all()


@pytest.mark.parametrize("queries", [1, 20])
def test_a_page_past_two_billion_elements(cuda, queries):
    require_gpu_memory(5)
    pool = torch.empty(131073, 16, 8, 128, dtype=torch.bfloat16, device=cuda).transpose(1, 2)
    pool[-1].normal_()
    ends, table = (torch.tensor(v, device=cuda) for v in ([1, 1], [[131072]] * 2))
    starts = torch.tensor([0, 1, 2], device=cuda)  # the other rows belong to no sequence
    q = randn(1 + queries, 8, 128, device=cuda)
    out = qk.attention(q, pool, pool, ends, page_table=table, query_starts=starts)
    assert_same_bits(out[:2], pool[-1, :, 0].expand(2, -1, -1))
    assert out[2:].isnan().all()


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fault", ["page", "negative page", "too long", "too short"])
def test_a_sequence_out_of_range_spoils_only_itself(device, queries, dtype, fault):
    batch = Ragged([(queries, 700)] * 3, (4, 2), dtype=dtype, device=device)
    expected = batch.attend()
    if "page" in fault:
        batch.table[1, 40] = -1 if "negative" in fault else len(batch.caches[0])
    else:
        batch.ends[1] = 2**40 if fault == "too long" else queries - 1
    out = batch.attend()
    assert out[batch.rows[1]].isnan().all()
    for rows in batch.rows[::2]:
        assert_same_bits(out[rows], expected[rows])


def test_which_kernels_run(cuda):
    def names(sizes, **options):
        return " ".join(kernels_run(Ragged(sizes, (8, 2), **options, device=cuda).attend))

    assert "decode_attention" in names([(1, 100), (1, 3000)])
    prefill = "prefill_attention_sm90<" if HOPPER else "prefill_attention<"
    assert prefill in names([(100, 100)]) and prefill in names([(99, 99)], head_dim=64)


def test_scratch_does_not_grow_with_the_context_or_the_capacity(cuda):
    q, k_cache, v_cache = attention_inputs(1, (32, 8), 131072, device=cuda)
    for rows, length in [(1, 100), (16, 131072), (4096, 131072)]:
        bounds = torch.tensor([0, rows, length], device=cuda)
        queries = q.expand(rows, -1, -1)
        torch.cuda.reset_peak_memory_stats()
        out = qk.attention(queries, k_cache, v_cache, bounds[2:], query_starts=bounds[:2])
        assert out.isfinite().all()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 128 << 20


BAD_PAGING = {
    "pages of a multiple of 16 tokens, got 8": lambda b: setattr(
        b, "caches", [c[:, :, :8] for c in b.caches]
    ),
    r"page_table must have shape \[2, 3\]": lambda b: setattr(b, "table", b.table[:1]),
    "page_table must have an integer dtype": lambda b: setattr(b, "table", b.table.float()),
    r"query_starts must have shape \[3\]": lambda b: setattr(b, "starts", b.starts[1:]),
}


@pytest.mark.parametrize("message", BAD_PAGING)
def test_bad_paging_is_refused(device, message):
    batch = Ragged([(2, 20), (1, 5)], (4, 2), device=device)
    BAD_PAGING[message](batch)
    with pytest.raises(RuntimeError, match=message):
        batch.attend()


REFUSED = {
    r"q must have shape \[tokens, heads, head_dim\]": lambda q, k, v, n: (q[:, :, None], k, v, n),
    "q must have a multiple of k_cache's 2 heads, got 3": lambda q, k, v, n: (q[:, :3], k, v, n),
    r"v_cache must have shape \[2, 2, 5, 128\]": lambda q, k, v, n: (q, k, v[:, :, 1:], n),
    "k_cache must be bfloat16 like q": lambda q, k, v, n: (q, k.half(), v, n),
    "ends must have an integer dtype": lambda q, k, v, n: (q, k, v, n.float()),
    r"starts must have shape \[2\]": lambda q, k, v, n: (q, k, v, n, n[:1]),
    "has no gradient": lambda q, k, v, n: (q.requires_grad_(), k, v, n),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused(device, message):
    inputs = *attention_inputs(2, (4, 2), 5, device=device), torch.tensor([1, 2], device=device)
    with pytest.raises(RuntimeError, match=message):
        qk.decode_attention(*REFUSED[message](*inputs))


def test_the_caches_must_be_two(device):
    inputs = rope_inputs(1, (4, 2), 128, device=device)
    with pytest.raises(RuntimeError, match="k_cache must not overlap v_cache"):
        qk.qk_norm_rope(*inputs[:-1], inputs[-2], torch.tensor([0], device=device))


def test_the_docs_example_with_a_token_major_pool(device):
    text = (ROOT / "docs" / "attention.md").read_text().partition("## With a vLLM-style pool")[2]
    q, k, v, q_weight, k_weight, cos, sin = rope_inputs(21, (4, 2), 128, device=device)[:7]
    kv_pool = q.new_full((2, 4, 16, 2, 128), torch.nan)
    indices = {
        "slot_mapping": [*range(48, 64), *range(16, 20), -1],
        "seq_lens": [20],
        "block_table": [[3, 1]],
        "query_start_loc": [0, 20],
    }
    names = {name: torch.tensor(values, device=device).int() for name, values in indices.items()}
    names.update(locals(), qk=qk, block_size=16)
    exec(text.split("```")[1].removeprefix("python"), names)
    keys, values = kv_pool[:, [3, 1]].flatten(1, 2)[:, :20].transpose(1, 2)
    assert_same_bits(values, v[:20].transpose(0, 1))
    assert_rounded(
        names["out"][:20], *reference.attention(names["q"][:20], keys, values, 128**-0.5)
    )
