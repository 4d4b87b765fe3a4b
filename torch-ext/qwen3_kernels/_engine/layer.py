"""A layer of the model, on packed tokens. It serves a prefill, decoding and training alike."""

from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .._functional.experts import experts_into
from .._functional.gemm import multiply_into, multiply_normed_into
from .._functional.library import ops
from .._functional.quantized import Weight, share_a_launch
from .blocks import Block, Experts, Gated, Product
from .weights import Norm

_rmsnorm, _combine, _route = (op.default._op for op in (ops.rmsnorm, ops.combine, ops.route))

_WEIGHTS_IN_A_LAUNCH = 3
_MOST_FUSED_TOKENS = 8  # beyond these no kernel takes a norm in, so asking would only cost time


class Kernels:
    """A layer's operations, for use inside `below_autograd`. Each takes its result's name first."""

    def __init__(self, like: Tensor, tokens: int, keeps_buffers: bool) -> None:
        """With `keeps_buffers`, a result overwrites the last of its name, and is kept alive."""
        self._like, self._tokens, self._keeps_buffers = like.new_empty(0), tokens, keeps_buffers
        self._fuses = keeps_buffers and like.is_cuda and tokens <= _MOST_FUSED_TOKENS
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def buffer(self, name: str, *sizes: int, dtype: Optional[torch.dtype] = None) -> Tensor:
        if (buffer := self._buffers.get((name, sizes))) is None:
            buffer = self._like.new_empty(self._tokens, *sizes, dtype=dtype)
            if self._keeps_buffers:
                self._buffers[name, sizes] = buffer
        return buffer

    def norm(self, name: str, x: Tensor, norm: Norm) -> Tensor:
        _rmsnorm(out := self.buffer(name, x.shape[1]), x, *norm)
        return out

    def product(
        self,
        name: str,
        x: Tensor,
        weights: tuple[Weight, ...],
        bias: Optional[Tensor],
        residual: Optional[Tensor] = None,
    ) -> Tensor:
        """With each weight, side by side. A residual needs a single weight."""
        if len(weights) == 1:
            multiply_into(
                out := self.buffer(name, weights[0].shape[0]), x, weights, False, bias, residual
            )
        else:
            _multiply(out := self.buffer(name, _count_rows(weights)), x, weights, bias)
        return out

    def norm_and_project(
        self,
        name: str,
        x: Tensor,
        norm: Norm,
        product: Product,
        gated: bool = False,
        keeps_normed: bool = False,
    ) -> tuple[Tensor, Any]:
        """Returns the product, and if it `keeps_normed` the norm's result."""
        weights, bias, up = product
        if self._fuses and up is None and share_a_launch(weights):
            out = self.buffer(name, _count_rows(weights[:1] if gated else weights))
            normed = self.buffer("normed", x.shape[1]) if keeps_normed else None
            if multiply_normed_into(out, normed, x, norm, weights, gated, bias):
                return out, normed
        normed = self.norm("normed", x, norm)
        out = _gate(self, name, normed, product) if gated else _project(self, name, normed, product)
        return out, normed

    def swiglu(self, name: str, x: Tensor, gate: Weight, up: Weight) -> Tensor:
        multiply_into(out := self.buffer(name, gate.shape[0]), x, (gate, up), True, None, None)
        return out

    def experts(
        self, name: str, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor
    ) -> Tensor:
        """`logits` are the router's."""
        ids = self.buffer("ids", experts.top_k, dtype=torch.int64)
        shares = self.buffer("shares", experts.top_k, dtype=torch.float32)
        _route(ids, shares, logits, experts.normalizes)
        out = self.buffer(name, x.shape[1])
        experts_into(out, x, experts.gate_up, experts.down, ids, shares, residual)
        return out

    def combine(self, name: str, first: Tensor, second: Tensor, gates: bool) -> Tensor:
        """`silu(first) * second`, or else their sum."""
        _combine(out := self.buffer(name, first.shape[1]), first, second, gates)
        return out


def _count_rows(weights: tuple[Weight, ...]) -> int:
    return sum([weight.shape[0] for weight in weights])


def _multiply(out: Tensor, x: Tensor, weights: tuple[Weight, ...], bias: Optional[Tensor]) -> None:
    if len(weights) <= _WEIGHTS_IN_A_LAUNCH and share_a_launch(weights):
        multiply_into(out, x, weights, False, bias, None)
    else:
        cut = -len(weights[-1])
        _multiply(out[:, :cut], x, weights[:-1], None if bias is None else bias[:cut])
        _multiply(out[:, cut:], x, weights[-1:], None if bias is None else bias[cut:])


def run_layer(
    kernels: Kernels, block: Block, hidden: Tensor, attend: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Optional[Tensor]]:
    """Returns its output, and its router's logits. `attend` takes q, k and v side by side."""
    projected, _ = kernels.norm_and_project("qkv", hidden, block.attention_norm, block.qkv)
    between = _add_projection(kernels, "between", hidden, attend(projected), block.o)
    norm, mlp = block.mlp_norm, block.mlp
    if isinstance(mlp, Gated):
        gated, _ = kernels.norm_and_project("gated", between, norm, mlp.gate_up, gated=True)
        return _add_projection(kernels, "hidden", between, gated, mlp.down), None
    logits, normed = kernels.norm_and_project(
        "router", between, norm, mlp.router, keeps_normed=True
    )
    return kernels.experts("hidden", normed, logits, mlp, between), logits


def _gate(kernels: Kernels, name: str, x: Tensor, product: Product) -> Tensor:
    if product.up is None and share_a_launch(product.weights):
        return kernels.swiglu(name, x, *product.weights)
    gate, up = _project(kernels, "gate_up", x, product).chunk(2, 1)
    return kernels.combine(name, gate, up, gates=True)


def _project(kernels: Kernels, name: str, x: Tensor, product: Product) -> Tensor:
    weights, bias, up = product
    if up is None:
        return kernels.product(name, x, weights, bias)
    plain, reduced = kernels.product("unadapted", x, weights, bias).split_with_sizes(up.shape, 1)
    return kernels.product(name, reduced, (up,), None, plain)


def _add_projection(
    kernels: Kernels, name: str, residual: Tensor, x: Tensor, product: Product
) -> Tensor:
    if product.up is None:
        return kernels.product(name, x, product.weights, product.bias, residual)
    # The residual comes last. Rounded to its size, a small adapter's share would vanish.
    return kernels.combine(name, residual, _project(kernels, "update", x, product), gates=False)
