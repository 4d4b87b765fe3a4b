"""The model's step, from packed tokens to logits, over a paged cache."""

from functools import partial
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .._functional.gemm import multiply_into, multiply_normed_into
from .._functional.library import ops
from .blocks import Model, Scoring
from .cache import Cache, Dense
from .layer import Kernels, run_layer
from .weights import Body

_embed, _attend = ops.embed.default._op, ops.append_and_attend.default._op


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
        t, heads, head_dim = self._tokens, self._body.heads, self._body.head_dim
        out, queries = (self._kernels.buffer(name, heads, head_dim) for name in ("out", "queries"))
        new = (
            projected.view(projected.shape[0], -1, head_dim),
            *scoring,
            *self.angles,
            *self._places,
        )
        batch = t.ends, t.page_table, t.query_starts, *t.reach
        _attend(out, queries, *new, *cached, *batch, t.embeddings.shape[1])
        return out.flatten(1)


class Step:
    """For a fixed number of tokens. It keeps what it allocates, so it can be recorded.

    Its methods are for use inside `below_autograd`.
    """

    def __init__(self, model: Model, cache: Cache, frequencies: Tensor, tokens: int) -> None:
        self._model, self._cache, self._frequencies = model, cache, frequencies
        self.kernels = Kernels(model.embedding, tokens, keeps_buffers=True)

    def run(self, tokens: Tokens) -> Tensor:
        """Extends the cache, and returns the last layer's output."""
        attention = Attention(self.kernels, self._model.body, tokens)
        hidden = attention.embed(self._frequencies, self._cache.pages.size)
        for block, cached in zip(self._model.blocks, self._cache.layers):
            attend = partial(attention, block.scoring, cached)
            hidden, _ = run_layer(self.kernels, block, hidden, attend)
        return hidden

    def inputs(self) -> tuple[object, ...]:
        """All that `run` and `write_logits` depend on, besides the tokens."""
        embedding, blocks, norm, head, body = self._model
        settings = body.heads, body.kv_heads, body.head_dim, body.rope.scale
        return embedding, blocks, norm, head, settings, self._frequencies, self._cache.layers

    def has_only_our_products(self) -> bool:
        """Tries one, since which are torch's depends on the GPU, the dtype and the tokens."""
        weight = self._model.embedding[:1]
        x, out = self.kernels.buffer("hidden", weight.shape[1]), self.kernels.buffer("trial", 1)
        return ops.gemm(out, x, weight, None, None)


def write_logits(logits: Tensor, model: Model, hidden: Tensor) -> None:
    """From the last layer's output, which it may overwrite."""
    weights, bias, _ = model.head
    if not multiply_normed_into(logits, None, hidden, model.norm, weights, False, bias):
        ops.rmsnorm.default(hidden, hidden, *model.norm)
        multiply_into(logits, hidden, weights, False, bias, None)
