import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from . import reference
from .helpers import FLOATS, assert_rounded, assert_same_bits, randn, shifted, spaced
from .package import qk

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
    assert_rounded(out, *reference.attention(q, k_cache, v_cache, ends, starts, head_dim**-0.5))
    assert_same_bits(
        qk.decode_attention(spaced(q), shifted(k_cache), v_cache, ends.int(), starts), out
    )


@pytest.mark.kernels_ci
@pytest.mark.parametrize("heads", QWEN3_HEADS)
def test_a_long_context_has_the_same_bits_alone_and_unpadded(device, heads):
    q, k_cache, v_cache = attention_inputs(2, heads, 9000, device=device)
    starts, ends = torch.tensor([[0, 77], [9000, 8500]], device=device)
    out = qk.decode_attention(q, k_cache, v_cache, ends, starts, scale=0.07)
    assert_rounded(out, *reference.attention(q, k_cache, v_cache, ends, starts, 0.07))
    caches = [cache[1:, :, 77:8600] for cache in (k_cache, v_cache)]
    assert_same_bits(qk.decode_attention(q[1:], *caches, ends[1:] - 77, scale=0.07), out[1:])


def test_a_range_that_is_empty_or_leaves_the_cache(device):
    starts, ends = torch.tensor([[3, -1, 0, 5, 0], [3, 4, 11, 2, 10]], device=device)
    out = qk.decode_attention(*attention_inputs(5, (4, 2), 10, device=device), ends, starts)
    assert out[:4].isnan().all() and out[4].isfinite().all()


REFUSED = {
    r"q must have shape \[batch, heads, head_dim\]": lambda q, k, v, n: (q[:, :, None], k, v, n),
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
