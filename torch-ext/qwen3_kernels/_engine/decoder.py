"""One decode step of a dense Qwen3 model in our kernels, and the cache that it extends."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._functional.attention import decode_attention, qk_norm_rope
from .._functional.gemm import gemm, gemm_add, gemm_qkv, gemm_swiglu
from .._functional.rmsnorm import rmsnorm

# The cache grows by an eighth, or by this many tokens if that is more. Each growth costs a new CUDA
# graph, while room for a whole generous max_new_tokens could cost gigabytes.
_LEAST_GROWTH = 512


class Decoder:
    """Continues from transformers' DynamicCache, whose tensors it moves into roomier ones.

    `forward` changes only tensors and can be captured in a CUDA graph; `prepare` goes before it.
    """

    def __init__(
        self, model: Any, cache: Any, positions: Tensor, starts: Optional[Tensor], most_steps: float
    ) -> None:
        self._body, self._head, self._cache = model.model, model.lm_head, cache
        self._layers = self._body.layers[: model.config.num_hidden_layers]
        self._starts, self._first_positions = starts, positions
        self._first_slot = self._length = self._capacity = cache.get_seq_length()
        self._most_slots = self._first_slot + most_steps
        self._keys = [layer.keys for layer in cache.layers]
        self._values = [layer.values for layer in cache.layers]
        self._biases = [_qkv_bias(layer.self_attn) for layer in self._layers]
        # Each sequence's steps so far, next slot, and the end of the context with that slot.
        self._counters = torch.zeros_like(positions).repeat(3, 1)
        self._counters[1:] += self._first_slot
        self._counters[2] += 1
        self._rope = torch.empty(0)
        rope_type = self._body.rotary_emb.rope_type
        self.rope_follows_length = "dynamic" in rope_type or rope_type == "longrope"

    @property
    def steps(self) -> Tensor:
        return self._counters[0]

    def prepare(self) -> bool:
        """Readies one more step. Returns whether tensors moved, so that a graph is out of date."""
        moved = self._length == self._capacity
        if moved:
            self._grow()
        step = self._length - self._first_slot
        if self.rope_follows_length:
            self._rope[:, step] = self._rotations(step, step + 1)[:, 0]
        self._length += 1
        return moved

    def forward(self, tokens: Tensor, logits: Tensor) -> None:
        steps, slots, ends = self._counters
        cos, sin = self._rope.index_select(1, steps[:1])[:, 0]
        hidden = self._body.embed_tokens.weight[tokens]
        for layer, keys, values, bias in zip(self._layers, self._keys, self._values, self._biases):
            attention, mlp = layer.self_attn, layer.mlp
            weights = attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight
            projected = gemm_qkv(_norm(layer.input_layernorm, hidden), *weights, bias)
            q, k, v = (part.view(len(tokens), -1, attention.head_dim) for part in projected)
            norms = attention.q_norm.weight, attention.k_norm.weight
            eps = attention.q_norm.variance_epsilon
            q = qk_norm_rope(q, k, v, *norms, cos, sin, keys, values, slots, eps)
            attended = decode_attention(q, keys, values, ends, self._starts, attention.scaling)
            output = attention.o_proj
            hidden = gemm_add(attended.flatten(1), output.weight, hidden, output.bias)
            normed = _norm(layer.post_attention_layernorm, hidden)
            gated = gemm_swiglu(normed, mlp.gate_proj.weight, mlp.up_proj.weight)
            hidden = gemm_add(gated, mlp.down_proj.weight, hidden)
        normed = _norm(self._body.norm, hidden)
        gemm(normed, self._head.weight, self._head.bias, out=logits, out_dtype=logits.dtype)
        self._counters += 1

    def publish(self, steps: int) -> None:
        """Makes transformers' cache hold the prompt and the first `steps` steps."""
        length = self._first_slot + steps
        for layer, keys, values in zip(self._cache.layers, self._keys, self._values):
            layer.keys, layer.values = keys[:, :, :length], values[:, :, :length]

    def _grow(self) -> None:
        capacity = int(min(self._most_slots, self._length + max(_LEAST_GROWTH, self._length // 8)))
        # A tensor at a time, so that the old cache and the new never both exist whole.
        for name, tensors in (("keys", self._keys), ("values", self._values)):
            for index, old in enumerate(tensors):
                new = old.new_empty((*old.shape[:2], capacity, old.shape[3]))
                setattr(self._cache.layers[index], name, new[:, :, : self._length].copy_(old))
                tensors[index] = new
        self._capacity = capacity
        steps = capacity - self._first_slot
        if self.rope_follows_length:
            batch, _, _, head_dim = self._keys[0].shape
            self._rope = self._keys[0].new_empty((2, steps, batch, head_dim))
        else:
            self._rope = self._rotations(0, steps)

    def _rotations(self, first_step: int, end_step: int) -> Tensor:
        """The model's own cosines and sines, as `[2, steps, batch, head_dim]`."""
        steps = torch.arange(first_step, end_step, device=self._first_positions.device)
        return torch.stack(
            self._body.rotary_emb(self._keys[0], steps[:, None] + self._first_positions)
        )


def _norm(module: Any, x: Tensor) -> Tensor:
    return rmsnorm(x, module.weight, module.variance_epsilon)


def _qkv_bias(attention: Any) -> Optional[Tensor]:
    if attention.q_proj.bias is None:
        return None
    return torch.cat([attention.q_proj.bias, attention.k_proj.bias, attention.v_proj.bias])
