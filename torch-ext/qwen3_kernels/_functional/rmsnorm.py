"""RMSNorm, alone and after a residual addition."""

from typing import Any, Optional

import torch
from torch import Tensor

from .library import below_autograd, ops
from .native import check_out, distinct, is_direct, needs_grad, operation

_into = operation("rmsnorm")
_new = operation("rmsnorm_new", lambda x, *rest: x.new_empty(x.shape))
_added = operation("add_rmsnorm", lambda x, *rest: (x.new_empty(x.shape), x.new_empty(x.shape)))
_kernel = ops.rmsnorm_new.default._op


def rmsnorm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, out: Optional[Tensor] = None
) -> Tensor:
    """Returns `x * rsqrt(mean(x²) + eps) * weight` over the last dimension, in `x`'s dtype.

    `weight` has `x`'s dtype or fp32. `out` may be `x`, and must not overlap the inputs otherwise.
    """
    if out is not None:
        check_out(out, x, weight)
        _into(out, x, weight, eps)
        return out
    if is_direct(x, weight):  # the common call, with the least work for the host
        with below_autograd():
            return _kernel(x, weight, eps)
    if needs_grad(x, weight):
        return _RMSNorm.apply(*distinct(x, weight), eps)
    return _new(x, weight, eps)


def add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns `(rmsnorm(summed, weight, eps), summed)` for `summed = x + residual`, in one pass."""
    if needs_grad(x, residual, weight):
        return _AddRMSNorm.apply(*distinct(x, residual, weight), eps)
    return _added(x, residual, weight, eps)


def _gradients(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Of `x`, in fp32, and of `weight`."""
    grad, x = grad.float(), x.float()
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    unit, weighted = x * scale, grad * weight
    grad_x = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
    return grad_x, (grad * unit).sum_to_size(weight.shape).to(weight.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _new(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = _gradients(grad, x, weight, ctx.eps)
        return grad_x.to(x.dtype), grad_weight, None


class _AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, summed = _added(x, residual, weight, eps)
        ctx.save_for_backward(summed, weight)
        ctx.eps = eps
        return normed, summed

    @staticmethod
    def backward(
        ctx: Any, grad_normed: Tensor, grad_summed: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, None]:
        summed, weight = ctx.saved_tensors
        through_norm, grad_weight = _gradients(grad_normed, summed, weight, ctx.eps)
        grad = (through_norm + grad_summed).to(summed.dtype)
        return grad, grad, grad_weight, None
