"""One forward pass over a padded batch, with gradients, and with the bits of generation."""

from collections.abc import Iterator
from functools import partial
from typing import Callable, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._functional.library import below_autograd
from .blocks import Scoring, cast_norm, prepare_block
from .cache import Dense
from .gradients import Differentiable, with_formula
from .layer import run_layer
from .packing import Packing
from .step import Attention
from .weights import Body


class Forward:
    def __init__(
        self,
        body: Body,
        embeddings: Tensor,
        packing: Packing,
        past: Optional[list[Dense]],
        extend_cache: Optional[Callable[[Tensor, Tensor, int], object]],
    ) -> None:
        """`extend_cache` gets each layer's new keys and values, and its index."""
        self._body, self._packing = body, packing
        self._past, self._extend_cache = past, extend_cache
        self.router_logits: list[Tensor] = []  # packed, of the layers that `states` has run
        rope = body.rope
        frequencies = (
            rope.frequencies_at(packing.highest_position)
            if rope.frequencies_at
            else rope.frequencies
        )
        flat = embeddings.detach().flatten(0, 1)[:, :1].to(body.dtype)  # only the angles are needed
        self._kernels = Differentiable(flat, len(packing))
        self._attention = Attention(self._kernels, body, packing.tokens(flat))
        with below_autograd():
            self._attention.embed(frequencies.contiguous(), packing.page_size)

    def states(self, embeddings: Tensor) -> Iterator[Tensor]:
        """Each layer's input, and then the last one's output after the norm. All are packed."""
        hidden = self._packing.pack(embeddings).to(self._body.dtype)
        for index, layer in enumerate(self._body.layers):
            yield hidden
            run = partial(self._run_layer, index)
            hidden, logits = layer.checkpoint(run, hidden) if layer.checkpoint else run(hidden)
            self.router_logits += [] if logits is None else [logits]
        yield self._kernels.norm("normed", hidden, cast_norm(self._body.norm, hidden.dtype))

    def _run_layer(self, index: int, hidden: Tensor) -> tuple[Tensor, Optional[Tensor]]:
        with torch.autocast(hidden.device.type, enabled=False):
            block = prepare_block(self._body.layers[index], hidden.dtype)
            return run_layer(
                self._kernels, block, hidden, partial(self._attend, index, block.scoring)
            )

    def _attend(self, index: int, scoring: Scoring, projected: Tensor) -> Tensor:
        dense = self._past[index] if self._past else ()
        past = [self._packing.pack_past(side).to(projected) for side in dense]
        ours, formula = partial(self._by_kernels, scoring), partial(self._by_torch, scoring)
        attended, *new = with_formula(ours, formula, projected, *scoring[:2], *past)
        if self._extend_cache:
            keys, values = (self._packing.pad(side).transpose(1, 2) for side in new)
            self._extend_cache(keys, values, index)
        return attended

    def _by_kernels(
        self, scoring: Scoring, projected: Tensor, q_weight: object, k_weight: object, *past: Tensor
    ) -> tuple[Tensor, ...]:
        packing, heads = self._packing, (self._body.kv_heads, self._body.head_dim)
        pool = projected.new_empty(2, packing.pages * packing.page_size, *heads)
        for side, tokens in zip(pool, past):
            side.index_copy_(0, packing.past_places, tokens)
        keys, values = pool.unflatten(1, (packing.pages, -1)).transpose(2, 3)
        attended = self._attention(scoring, (keys, values), projected)
        new = [side.index_select(0, packing.new_places) for side in pool if self._extend_cache]
        return attended, *new

    def _by_torch(
        self,
        scoring: Scoring,
        projected: Tensor,
        q_weight: Optional[Tensor],
        k_weight: Optional[Tensor],
        *past: Tensor,
    ) -> tuple[Tensor, ...]:
        q, k, v = self._attention.split(projected)
        cos, sin = (angle[:, None].to(q.dtype) for angle in self._attention.angles)
        half = q.shape[2] // 2
        signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], 2)

        def rotate(x: Tensor, weight: Optional[Tensor]) -> Tensor:
            x = x if weight is None else F.rms_norm(x, weight.shape, weight, scoring.eps)
            return torch.addcmul(x * cos, x.roll(half, 2), signed_sin)

        q, k = rotate(q, q_weight), rotate(k, k_weight)
        keys, values = map(torch.cat, zip(past, (k, v))) if past else (k, v)
        return self._packing.attend(q, keys, values, scoring.scale).flatten(1), k, v
