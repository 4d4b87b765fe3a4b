"""The model's step, from packed tokens to logits, over a paged cache."""

from functools import partial
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .._functional.gemm import multiply_into
from .._functional.library import ops
from .blocks import Model, Scoring
from .cache import Cache, Dense
from .layer import Kernels, run_layer
from .weights import Body

_embed = ops.embed.default._op
_append, _attend = ops.qk_norm_rope.default._op, ops.attention.default._op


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


class Attention:
    """What the layers' attention shares in one step. It is for use inside `below_autograd`."""

    def __init__(self, kernels: Kernels, body: Body, tokens: Tokens) -> None:
        self._kernels, self._body, self._tokens = kernels, body, tokens
        self.angles = [
            kernels.buffer(n, body.head_dim, dtype=torch.float32) for n in ("cos", "sin")
        ]
        self._places = [kernels.buffer(name, dtype=torch.int64) for name in ("pages", "slots")]

    def embed(self, frequencies: Tensor, page_size: int) -> Tensor:
        """Returns the embeddings, and finds the tokens' angles and places. It comes first."""
        t, rope = self._tokens, (frequencies, self._body.rope.scale)
        hidden = self._kernels.buffer("hidden", t.embeddings.shape[1])
        looked_up = t.embeddings, t.ids, t.positions, t.counts, t.sequences, t.page_table
        _embed(hidden, *self.angles, *self._places, *looked_up, page_size, *rope)
        return hidden

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        body = self._body
        heads = projected.view(projected.shape[0], -1, body.head_dim)
        return heads.split_with_sizes((body.heads, body.kv_heads, body.kv_heads), 1)

    def __call__(self, scoring: Scoring, cached: Dense, projected: Tensor) -> Tensor:
        """Extends a layer's cache, and attends to it."""
        t, (pages, slots), shape = (
            self._tokens,
            self._places,
            (self._body.heads, self._body.head_dim),
        )
        queries, out = self._kernels.buffer("queries", *shape), self._kernels.buffer("out", *shape)
        *norms, eps, scale = scoring
        inputs = *self.split(projected), *norms, *self.angles
        _append(queries, *inputs, *cached, slots, eps, pages, *t.reach)
        _attend(out, queries, *cached, t.ends, None, t.page_table, t.query_starts, scale, *t.reach)
        return out.flatten(1)


class Step:
    """For a fixed number of tokens. It keeps what it allocates, so it can be recorded.

    Its methods are for use inside `below_autograd`.
    """

    def __init__(self, model: Model, cache: Cache, frequencies: Tensor, tokens: int) -> None:
        self._model, self._cache, self._frequencies = model, cache, frequencies
        self._kernels = Kernels(model.embedding, tokens, keeps_buffers=True)

    def run(self, tokens: Tokens) -> Tensor:
        """Extends the cache, and returns the last layer's output."""
        attention = Attention(self._kernels, self._model.body, tokens)
        hidden = attention.embed(self._frequencies, self._cache.pages.size)
        for block, cached in zip(self._model.blocks, self._cache.layers):
            hidden, _ = run_layer(
                self._kernels, block, hidden, partial(attention, block.scoring, cached)
            )
        return hidden

    def has_only_our_products(self) -> bool:
        """Tries one, since which are torch's depends on the GPU, the dtype and the tokens."""
        weight = self._model.embedding[:1]
        x, out = self._kernels.buffer("hidden", weight.shape[1]), self._kernels.buffer("trial", 1)
        return ops.gemm(out, x, weight, None, None)


def write_logits(logits: Tensor, model: Model, hidden: Tensor) -> None:
    """From the last layer's output, which it overwrites."""
    ops.rmsnorm.default(hidden, hidden, *model.norm)
    multiply_into(logits, hidden, model.head.weights, False, model.head.bias, None)
