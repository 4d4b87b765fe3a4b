"""Writing tokens into a KV cache, and attending to it. For inference only."""

from typing import Optional

from torch import Tensor

from .native import operation, refuse_grad

_append, _attend = operation("qk_norm_rope"), operation("attention")


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Optional[Tensor],
    k_weight: Optional[Tensor],
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    eps: float = 1e-6,
    *,
    pages: Optional[Tensor] = None,
) -> Tensor:
    """Applies RMSNorm and RoPE to each head of `q` and `k`, stores `k` and `v`, and returns `q`.

    `q`, `k` and `v` are `[tokens, heads, head_dim]`, `cos` and `sin` `[tokens, head_dim]`, and the
    caches `[pages, kv_heads, page_size, head_dim]`. Row `t` is stored at `slots[t]` of page
    `pages[t]`, or of page `t` by default. If that is outside the cache, nothing is stored and its
    `q` is NaN. Without the two weights there is no norm.
    """
    inputs = q, k, v, q_weight, k_weight, cos, sin, k_cache, v_cache
    refuse_grad("qk_norm_rope", *inputs)
    out = q.new_empty(q.shape)
    _append(out, *inputs, slots, eps, pages)
    return out


def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    ends: Tensor,
    *,
    page_table: Optional[Tensor] = None,
    query_starts: Optional[Tensor] = None,
    scale: Optional[float] = None,
) -> Tensor:
    """Returns causal grouped-query attention of `q`, `[tokens, heads, head_dim]`, over the cache.

    Sequence `b` owns rows `query_starts[b]` to `query_starts[b + 1] - 1`, or row `b` by default,
    which are the last of its `ends[b]` cached tokens. Those lie in the pages `page_table[b]`, or in
    page `b` by default. A sequence whose pages or lengths are out of range gets NaN.
    """
    refuse_grad("attention", q, k_cache, v_cache)
    out = q.new_empty(q.shape)
    _attend(out, q, k_cache, v_cache, ends, None, page_table, query_starts, scale)
    return out


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    ends: Tensor,
    starts: Optional[Tensor] = None,
    scale: Optional[float] = None,
) -> Tensor:
    """As `attention` for one query each, over slots `starts[b]` to `ends[b] - 1` of page `b`."""
    refuse_grad("decode_attention", q, k_cache, v_cache)
    out = q.new_empty(q.shape)
    _attend(out, q, k_cache, v_cache, ends, starts, None, None, scale)
    return out
