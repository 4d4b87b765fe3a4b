"""The two steps of attention when each sequence has one new token. For inference only."""

from typing import Optional

import torch
from torch import Tensor

from .native import kernel_or_torch, ops, refuse_grad


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    eps: float = 1e-6,
) -> Tensor:
    """Applies RMSNorm and RoPE to each head of `q` and `k`, stores `k` and `v`, and returns `q`.

    `q`, `k` and `v` are `[batch, heads, head_dim]`, `cos` and `sin` `[batch, head_dim]`, and the
    caches `[batch, kv_heads, capacity, head_dim]`. Sequence `b` is stored at `slots[b]`; if that
    is outside the cache, nothing is stored and its `q` is NaN.
    """
    refuse_grad("qk_norm_rope", q, k, v, q_weight, k_weight, cos, sin, k_cache, v_cache)
    out = q.new_empty(q.shape)
    _rotate_into(out, q, k, v, q_weight, k_weight, cos, sin, k_cache, v_cache, slots, eps)
    return out


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    ends: Tensor,
    starts: Optional[Tensor] = None,
    scale: Optional[float] = None,
) -> Tensor:
    """Returns grouped-query attention of `q` over slots `starts[b]` to `ends[b] - 1` of the cache.

    Shapes are as in `qk_norm_rope`. `starts` defaults to 0 and `scale` to `head_dim ** -0.5`. A
    sequence whose range is empty or leaves the cache gets NaN.
    """
    refuse_grad("decode_attention", q, k_cache, v_cache)
    out = q.new_empty(q.shape)
    _attend_into(out, q, k_cache, v_cache, ends, starts, scale)
    return out


def _rotate(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    eps: float,
) -> None:
    weights, caches = (q_weight, k_weight), (k_cache, v_cache)
    if ops.qk_norm_rope(out, q, k, v, *weights, cos, sin, *caches, slots, eps):
        return

    def rotated(x: Tensor, weight: Tensor) -> Tensor:
        x = x.float().contiguous()
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
        first, second = x.chunk(2, -1)
        return (x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(q.dtype)

    slots = slots.long()
    clamped = slots.clamp(0, k_cache.shape[2] - 1)
    inside = (clamped == slots)[:, None, None]
    place = torch.arange(len(q), device=q.device), slice(None), clamped
    out.copy_(rotated(q, q_weight).where(inside, torch.nan))
    k_cache[place] = rotated(k, k_weight).where(inside, k_cache[place])
    v_cache[place] = v.where(inside, v_cache[place])


def _attend(
    out: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    ends: Tensor,
    starts: Optional[Tensor],
    scale: Optional[float],
) -> None:
    if ops.decode_attention(out, q, k_cache, v_cache, ends, starts, scale):
        return
    _, kv_heads, capacity, head_dim = k_cache.shape
    ends = ends.long()
    starts = torch.zeros_like(ends) if starts is None else starts.long()
    inside = (starts >= 0) & (starts < ends) & (ends <= capacity)
    grouped = q.float().unflatten(1, (kv_heads, -1)) * (head_dim**-0.5 if scale is None else scale)
    # A sequence at a time, so that its bits do not depend on the batch.
    for b, query in enumerate(grouped.contiguous()):
        if q.is_cuda:  # reading the bounds would wait for the GPU
            slots = torch.arange(capacity, device=q.device) + starts[b]
            used, slots = slots < ends[b], slots.clamp(0, capacity - 1)
        else:
            slots = torch.arange(int(starts[b]), int(ends[b])) if inside[b] else ends.new_zeros(1)
            used = torch.ones_like(slots, dtype=torch.bool)
        keys, values = (cache[b].index_select(1, slots).float() for cache in (k_cache, v_cache))
        with torch.autocast(q.device.type, enabled=False):
            weights = (query @ keys.mT).where(used, -torch.inf).softmax(-1)
            attended = weights @ values.where(used[:, None], 0)
        out[b] = attended.flatten(0, 1).where(inside[b], torch.nan)


_rotate_into = kernel_or_torch("qk_norm_rope", _rotate)
_attend_into = kernel_or_torch("decode_attention", _attend)
