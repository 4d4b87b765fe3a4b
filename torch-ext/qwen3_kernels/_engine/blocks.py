"""Weights as the kernels take them: cast, and with the projections of one input side by side."""

from typing import Any, NamedTuple, Optional, Union

import torch
from torch import Tensor

from .._functional.quantized import QuantizedWeight, Weight
from .weights import Body, Layer, Linear, Mixture, Mlp, Norm, Weights

_VECTOR_BYTES = 16
_RANK_MULTIPLE = _VECTOR_BYTES // 2


class Product(NamedTuple):
    """With adapters, the last weight is their `down`. The launch of the others computes it too."""

    weights: tuple[Weight, ...]
    bias: Optional[Tensor]  # of all weights, end to end
    up: Optional[Tensor]  # scaled, from all adapters to all outputs


class Scoring(NamedTuple):
    """How queries and keys become scores, besides RoPE."""

    q_weight: Optional[Tensor]
    k_weight: Optional[Tensor]
    eps: float
    scale: float


class Gated(NamedTuple):
    gate_up: Product
    down: Product


class Experts(NamedTuple):
    router: Product
    top_k: int
    normalizes: bool
    gate_up: Weight  # with its adapters added, like `down`
    down: Weight


class Block(NamedTuple):
    attention_norm: Norm
    qkv: Product
    scoring: Scoring
    o: Product
    mlp_norm: Norm
    mlp: Union[Gated, Experts]


class Model(NamedTuple):
    embedding: Tensor
    blocks: list[Block]
    norm: Norm
    head: Product
    body: Body

    def is_read_in_place(self) -> bool:
        """Whether no tensor must be copied before a kernel reads it."""
        return _is_aligned((self.embedding, *self.blocks, self.norm, self.head))


def prepare_model(weights: Weights) -> Model:
    body, dtype = weights.body, weights.body.dtype
    head = _join(dtype, weights.head)
    is_tied = weights.embedding is weights.head.weight
    embedding: Any = head.weights[0] if is_tied else weights.embedding.to(dtype)
    blocks = [prepare_block(layer, dtype) for layer in body.layers]
    return Model(embedding, blocks, cast_norm(body.norm, dtype), head, body)


def prepare_block(layer: Layer, dtype: torch.dtype) -> Block:
    """Gradients flow back through this."""
    q_weight, eps = cast_norm(layer.q_norm, dtype) if layer.q_norm else (None, 0.0)
    k_weight = cast_norm(layer.k_norm, dtype).weight if layer.k_norm else None
    return Block(
        cast_norm(layer.attention_norm, dtype),
        _join(dtype, layer.q, layer.k, layer.v),
        Scoring(q_weight, k_weight, eps, layer.scale),
        _join(dtype, layer.o),
        cast_norm(layer.mlp_norm, dtype),
        _prepare_mlp(layer.mlp, dtype),
    )


def _prepare_mlp(mlp: Union[Mlp, Mixture], dtype: torch.dtype) -> Union[Gated, Experts]:
    if isinstance(mlp, Mlp):
        return Gated(_join(dtype, mlp.gate, mlp.up), _join(dtype, mlp.down))
    stacks = _merge(dtype, mlp.gate_up), _merge(dtype, mlp.down)
    return Experts(_join(dtype, mlp.router), mlp.top_k, mlp.normalizes, *stacks)


def _merge(dtype: torch.dtype, stack: Linear) -> Weight:
    weight: Any = stack.weight.to(dtype)
    for down, up, scale in stack.adapters:
        weight = torch.baddbmm(weight, up.to(dtype), down.to(dtype), alpha=scale)
    return weight


def cast_norm(norm: Norm, dtype: torch.dtype) -> Norm:
    return norm if norm.weight.dtype is dtype else Norm(norm.weight.to(dtype), norm.eps)


def _join(dtype: torch.dtype, *linears: Linear) -> Product:
    weights, biases, adapters = zip(*linears)
    if weights[0].dtype is not dtype:
        weights = tuple(weight.to(dtype) for weight in weights)
    up = None
    if any(adapters):
        down, up = _join_adapters(dtype, linears)
        weights, biases = (*weights, down), (*biases, None)
    if not [bias for bias in biases if bias is not None]:
        return Product(weights, None, up)
    parts = [
        torch.zeros(len(weight), dtype=dtype, device=weight.device) if b is None else b.to(dtype)
        for weight, b in zip(weights, biases)
    ]
    return Product(weights, torch.cat(parts), up)


def _join_adapters(dtype: torch.dtype, linears: tuple[Linear, ...]) -> tuple[Tensor, Tensor]:
    """One adapter for all, with a rank that keeps rows on whole vectors."""
    downs = [adapter.down for linear in linears for adapter in linear.adapters]
    rank = sum(map(len, downs))
    if spare := -rank % _RANK_MULTIPLE:
        downs.append(downs[0].new_zeros(spare, downs[0].shape[1]))
    up = downs[0].new_zeros(
        sum(len(linear.weight) for linear in linears), rank + spare, dtype=dtype
    )
    row = column = 0
    for weight, _, adapters in linears:
        for adapter in adapters:
            end = column + len(adapter.down)
            up[row : row + len(weight), column:end] = adapter.up * adapter.scale
            column = end
        row += len(weight)
    return (torch.cat(downs) if len(downs) > 1 else downs[0]).to(dtype), up


def _is_aligned(parts: tuple[Any, ...]) -> bool:
    for part in parts:
        if isinstance(part, tuple):
            if not _is_aligned(part):
                return False
        elif isinstance(part, QuantizedWeight):
            is_whole = part.columns % _VECTOR_BYTES == 0 and part.scales.is_contiguous()
            if not is_whole or not _is_aligned((part.codes,)):
                return False
        elif isinstance(part, Tensor):
            row_bytes = part.shape[-1] * part.itemsize if part.ndim > 1 else 0
            if not part.is_contiguous() or (part.data_ptr() | row_bytes) % _VECTOR_BYTES:
                return False
    return True
