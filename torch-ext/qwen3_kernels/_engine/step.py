"""The model's step, from packed tokens to logits. It serves a prefill and decoding alike."""

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .._functional.gemm import gemm_into, qkv_into, swiglu_into
from .._functional.library import ops
from .cache import Cache
from .weights import Layer, Weights

_embed, _rmsnorm = ops.embed.default, ops.rmsnorm.default
_append, _attend = ops.qk_norm_rope.default, ops.attention.default

_VECTOR_BYTES = 16


class Tokens(NamedTuple):
    """A step's input: each sequence's last tokens, end to end."""

    embeddings: Tensor
    ids: Tensor  # rows of `embeddings`
    positions: Tensor
    counts: Tensor  # of its sequence's tokens, up to and with each token
    sequences: Optional[Tensor]  # of each token. None, like `query_starts`, for one token each
    query_starts: Optional[Tensor]
    ends: Tensor
    page_table: Tensor
    reach: tuple[int, int]  # of the table's pages


class Step:
    """For a fixed number of tokens. It allocates nothing once it is made, so it can be recorded.

    Its methods are for use inside `below_autograd`.
    """

    def __init__(self, weights: Weights, cache: Cache, frequencies: Tensor, tokens: int) -> None:
        self._weights, self._cache, self._frequencies = weights, cache, frequencies
        self._biases = [_qkv_bias(layer) for layer in weights.layers]
        new, head_dim = weights.embedding.new_empty, weights.head_dim
        width = weights.embedding.shape[1]
        self._hidden, self._between, self._normed = (new(tokens, width) for _ in range(3))
        heads = weights.heads, weights.kv_heads, weights.kv_heads
        self._projected = new(tokens, sum(heads) * head_dim)
        self._qkv = self._projected.view(tokens, -1, head_dim).split(heads, 1)
        self._queries, self._attended = (new(tokens, weights.heads, head_dim) for _ in range(2))
        widths = {len(layer.gate) for layer in weights.layers}
        self._gated = {width: new(tokens, width) for width in widths}
        self._angles = new(2, tokens, head_dim, dtype=torch.float32).unbind()
        self._places = new(2, tokens, dtype=torch.int64).unbind()

    def run(self, tokens: Tokens) -> Tensor:
        """Extends the cache, and returns the last layer's output."""
        weights, hidden, between, normed = self._weights, self._hidden, self._between, self._normed
        (cos, sin), (pages, slots) = self._angles, self._places
        queries, attended, joined = self._queries, self._attended, self._attended.flatten(1)
        table, reach = tokens.page_table, tokens.reach
        looked_up = tokens.embeddings, tokens.ids, tokens.positions, tokens.counts, tokens.sequences
        rope = self._frequencies, weights.rope.scale
        _embed(hidden, cos, sin, pages, slots, *looked_up, table, self._cache.pages.size, *rope)
        sequences = tokens.ends, None, table, tokens.query_starts
        for layer, bias, cached in zip(weights.layers, self._biases, self._cache.layers):
            _rmsnorm(normed, hidden, *layer.attention_norm)
            qkv_into(self._projected, normed, layer.q.weight, layer.k.weight, layer.v.weight, bias)
            q_norm, eps = layer.q_norm or (None, 0.0)
            norms = q_norm, layer.k_norm and layer.k_norm.weight
            _append(queries, *self._qkv, *norms, cos, sin, *cached, slots, eps, pages, *reach)
            _attend(attended, queries, *cached, *sequences, layer.scale, *reach)
            gemm_into(between, joined, *layer.o, hidden)
            _rmsnorm(normed, between, *layer.mlp_norm)
            gated = self._gated[layer.gate.shape[0]]
            swiglu_into(gated, normed, layer.gate, layer.up)
            gemm_into(hidden, gated, *layer.down, between)
        return hidden

    def is_only_our_kernels(self) -> bool:
        """Whether no product is torch's, and no weight must be copied before a kernel reads it."""
        weights = self._weights
        tensors = [weights.embedding, weights.norm.weight, *weights.head]
        for layer in weights.layers:
            for part in layer:
                tensors.extend(part if isinstance(part, tuple) else [part])
        return all(_is_aligned(t) for t in tensors if isinstance(t, Tensor)) and all(
            ops.gemm(self._between, self._attended.flatten(1), layer.o.weight, None, None)
            for layer in weights.layers[:1]
        )


def write_logits(logits: Tensor, weights: Weights, hidden: Tensor) -> None:
    """From the last layer's output, which it overwrites."""
    _rmsnorm(hidden, hidden, *weights.norm)
    gemm_into(logits, hidden, *weights.head, None)


def _is_aligned(tensor: Tensor) -> bool:
    row_bytes = tensor.stride(0) * tensor.element_size() if tensor.dim() > 1 else 0
    return tensor.is_contiguous() and (tensor.data_ptr() | row_bytes) % _VECTOR_BYTES == 0


def _qkv_bias(layer: Layer) -> Optional[Tensor]:
    if layer.q.bias is None and layer.k.bias is None and layer.v.bias is None:
        return None
    parts = layer.q, layer.k, layer.v
    return torch.cat([w.new_zeros(len(w)) if bias is None else bias for w, bias in parts])
