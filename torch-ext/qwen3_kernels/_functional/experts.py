"""A mixture of experts: choosing each token's, and running them."""

from typing import Any, Optional

import torch
from torch import Tensor

from . import grouped
from .gemm import follow_autocast
from .library import ops
from .native import distinct, kernel_or_torch, needs_grad, operation
from .quantized import (
    QuantizedWeight,
    Weight,
    check_columns,
    save_operands,
    saved_operands,
    unpacked,
)
from .tensors import as_matrix


def route(logits: Tensor, top_k: int, *, normalize: bool = True) -> tuple[Tensor, Tensor]:
    """Returns the ids and fp32 weights of the `top_k` best of a softmax over the last dimension.

    The best comes first, and ties go to the lower id. With `normalize` the weights sum to 1.
    """
    if logits.dim() > 0 and not 1 <= top_k <= logits.shape[-1]:
        raise RuntimeError(f"top_k must be from 1 to {logits.shape[-1]}, got {top_k}")
    return (_Route.apply if needs_grad(logits) else _route)(logits, top_k, bool(normalize))


def experts(x: Tensor, gate_up: Weight, down: Weight, ids: Tensor, weights: Tensor) -> Tensor:
    """Returns, for each token, the sum of its experts' outputs times their `weights`.

    `x` is `[..., H]`, `gate_up` is `[E, 2 I, H]` with the gate first, and `down` is `[E, H, I]`.
    `ids` and `weights` are `[..., top_k]`. A token with an id out of range gets NaN.
    """
    x, gate_up, down = follow_autocast(x, gate_up, down)
    for name, given in ("ids", ids), ("weights", weights):
        if x.dim() == 0 or given.dim() != x.dim() or given.shape[:-1] != x.shape[:-1]:
            shapes = f"{list(given.shape)} for {list(x.shape)}"
            raise RuntimeError(f"{name} must have a row for each token of x, got {shapes}")
    check_columns("gate_up", gate_up, x.shape[-1:])
    check_columns("down", down, [rows // 2 for rows in gate_up.shape[1:2]])
    rows, ids, weights = map(as_matrix, (x, ids, weights))
    return add_experts(rows, gate_up, down, ids, weights, None).view(x.shape)


def add_experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    residual: Optional[Tensor],
) -> Tensor:
    """For a matrix of tokens. The residual is added before the sum is rounded."""
    operands = x, gate_up, down, ids, weights, residual
    return _Experts.apply(*distinct(*operands)) if needs_grad(*operands) else _experts(*operands)


def experts_into(out: Tensor, x: Tensor, gate_up: Weight, down: Weight, *others: Any) -> None:
    """With `add_experts`'s arguments, for eager calls inside `below_autograd`."""
    _kernel_or_torch(out, x, *_native_arguments(gate_up, down, *others))


def _route(logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    shape = *logits.shape[:-1], top_k
    ids, weights = (logits.new_empty(shape, dtype=t) for t in (torch.int64, torch.float32))
    _route_into(ids, weights, logits, normalize)
    return ids, weights


def _experts(x: Tensor, *operands: Any) -> Tensor:
    out = x.new_empty(x.shape)
    _experts_into(out, x, *_native_arguments(*operands))
    return out


def _native_arguments(gate_up: Weight, down: Weight, *others: Any) -> tuple[Any, ...]:
    first, second = (
        (w.codes, w.scales, w.block) if isinstance(w, QuantizedWeight) else (w, None, 0)
        for w in (gate_up, down)
    )
    return first[0], second[0], *others, *first[1:], *second[1:]


def _kernel_or_torch(out: Tensor, x: Tensor, *arguments: Any) -> None:
    if _experts_kernel(out, x, *arguments):
        return
    gate_up, down, ids, weights, residual = arguments[:5]
    gate_up_scales, gate_up_block, down_scales, down_block = arguments[5:]
    gate_up = unpacked(gate_up, gate_up_scales, gate_up_block, x.shape[1], x.dtype)
    down = unpacked(down, down_scales, down_block, gate_up.shape[1] // 2, x.dtype)
    sums = grouped.forward(x, gate_up, down, ids, weights)
    out.copy_(sums if residual is None else sums + residual)


_experts_kernel = ops.experts.default._op
_experts_into = kernel_or_torch("experts", _kernel_or_torch)
_route_into = operation("route")


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
        ids, weights = _route(logits, top_k, normalize)
        ctx.normalize = normalize
        ctx.save_for_backward(logits, ids, weights)
        ctx.mark_non_differentiable(ids)
        return ids, weights

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        logits, ids, weights = ctx.saved_tensors
        zeros, pulls = torch.zeros_like(logits, dtype=torch.float32), grad * weights
        shares = zeros.scatter(-1, ids, weights) if ctx.normalize else logits.float().softmax(-1)
        of_logits = zeros.scatter(-1, ids, pulls) - shares * pulls.sum(-1, keepdim=True)
        return of_logits.to(logits.dtype), None, None


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Weight,
        down: Weight,
        ids: Tensor,
        weights: Tensor,
        residual: Optional[Tensor],
    ) -> Tensor:
        save_operands(ctx, x, gate_up, down, ids, weights)
        return _experts(x, gate_up, down, ids, weights, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        _, needs_gate_up, needs_down, *_ = needs = ctx.needs_input_grad
        of_x, of_gate_up, of_down, of_weights = ops.experts_backward(
            grad, *saved_operands(ctx), needs_gate_up, needs_down
        )
        found = of_x, of_gate_up, of_down, None, of_weights, grad
        return tuple(gradient if need else None for gradient, need in zip(found, needs))
