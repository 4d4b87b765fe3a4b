"""Products with a weight matrix, as in F.linear, and their fused forms."""

import math
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from .library import below_autograd, ops
from .native import check_out, distinct, is_direct, kernel_or_torch, needs_grad


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Optional[Tensor] = None,
    *,
    out: Optional[Tensor] = None,
    out_dtype: Optional[torch.dtype] = None,
) -> Tensor:
    """Returns `a @ b.T + bias` for `a` of shape `[..., K]` and `b` of shape `[N, K]`.

    `out_dtype=torch.float32` returns the accumulator unrounded. Follows autocast as F.linear does.
    """
    if out is out_dtype is None and is_direct(a, b, bias) and not _is_any_autocast_enabled():
        # The common call, with the least work for the host.
        out = a.new_empty(size=_shape(a, b))
        with below_autograd():
            gemm_into(out, a, b, bias, None)
        return out
    a, b, bias = _autocast(a, b, bias)
    dtype = out_dtype or a.dtype
    if dtype != a.dtype and dtype != torch.float32:
        raise RuntimeError(f"out_dtype must be None, {a.dtype} or torch.float32, got {out_dtype}")
    if out is None:
        return _product(a, b, bias, None, dtype)
    if out.dtype != dtype:
        raise RuntimeError(f"out must be {dtype} (see out_dtype), got {out.dtype}")
    check_out(out, a, b, bias)
    _gemm_into(out, a, b, bias, None)
    return out


def gemm_add(a: Tensor, b: Tensor, residual: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    """Returns `residual + gemm(a, b, bias)`, rounded once."""
    a, b, bias, residual = _autocast(a, b, bias, residual)
    return _product(a, b, bias, residual, a.dtype)


def gemm_qkv(
    a: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor, bias: Optional[Tensor] = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `gemm(a, w)` for each of three weights, from one launch, as views of one tensor.

    `bias` holds the three biases end to end.
    """
    a, bias, *weights = _autocast(a, bias, q_weight, k_weight, v_weight)
    sizes = [weight.shape[:1].numel() for weight in weights]
    if needs_grad(a, bias, *weights):
        out = gemm(a, torch.cat(weights), bias)
    else:
        out = a.new_empty((*a.shape[:-1], sum(sizes)))
        _qkv_into(out, a, weights[0], weights[1], weights[2], bias)
    q, k, v = out.split(sizes, -1)
    return q, k, v


def gemm_swiglu(a: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    """Returns `silu(gemm(a, gate_weight)) * gemm(a, up_weight)` from one launch, rounded once."""
    a, gate_weight, up_weight = _autocast(a, gate_weight, up_weight)
    if needs_grad(a, gate_weight, up_weight):
        return _SwiGLU.apply(*distinct(a, gate_weight, up_weight))
    return _swiglu(a, gate_weight, up_weight)


def _autocast(a: Tensor, *others: Optional[Tensor]) -> tuple[Any, ...]:
    device = "cuda" if a.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return a, *others
    dtype = torch.get_autocast_dtype(device)
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    return tuple(t.to(dtype) if t is not None and t.dtype in eligible else t for t in (a, *others))


def _shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    """The result's. Slicing a tuple, and giving it to new_empty by name, each save host time."""
    return (*a.shape,)[:-1] + (*b.shape,)[:1]


def _product(
    a: Tensor, b: Tensor, bias: Optional[Tensor], residual: Optional[Tensor], dtype: torch.dtype
) -> Tensor:
    if needs_grad(a, b, bias, residual):
        return _Product.apply(*distinct(a, b, bias, residual), dtype)
    out = a.new_empty(size=_shape(a, b), dtype=dtype)
    _gemm_into(out, a, b, bias, residual)
    return out


def _swiglu(a: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    out = a.new_empty(size=_shape(a, gate_weight))
    _swiglu_into(out, a, gate_weight, up_weight)
    return out


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _as_clean_matrix(tensor: Tensor) -> Tensor:
    """torch picks its order of summation by layout, so every layout becomes the same one."""
    matrix = _as_matrix(tensor).contiguous()
    return matrix if matrix.data_ptr() % 16 == 0 else matrix.clone()


def _sums(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` in fp32, by torch on a GPU."""
    rows, b = _as_clean_matrix(a), _as_clean_matrix(b)
    with torch.autocast("cuda", enabled=False):
        if a.dtype == torch.float32 or rows.shape[1] == 0:
            sums = torch.mm(rows, b.T).float()
        else:
            sums = torch.mm(rows, b.T, out_dtype=torch.float32)
    return sums.view(*a.shape[:-1], len(b))


def gemm_into(
    out: Tensor, a: Tensor, b: Tensor, bias: Optional[Tensor], residual: Optional[Tensor]
) -> None:
    """Runs our kernel, or else torch's product. Like the next two, it is for eager calls inside
    `below_autograd` or torch.inference_mode, and does nothing for autograd."""
    if not _gemm_kernel(out, a, b, bias, residual):
        sums = _sums(a, b)
        for term in (bias, residual):
            if term is not None:
                sums += term
        out.copy_(sums)


def qkv_into(
    out: Tensor,
    a: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    bias: Optional[Tensor],
) -> None:
    if not _qkv_kernel(out, a, q_weight, k_weight, v_weight, bias):
        sums = torch.cat([_sums(a, weight) for weight in (q_weight, k_weight, v_weight)], -1)
        out.copy_(sums if bias is None else sums + bias)


def swiglu_into(out: Tensor, a: Tensor, gate_weight: Tensor, up_weight: Tensor) -> None:
    if not _swiglu_kernel(out, a, gate_weight, up_weight):
        out.copy_(F.silu(_sums(a, gate_weight), inplace=True).mul_(_sums(a, up_weight)))


_gemm_kernel, _qkv_kernel, _swiglu_kernel = (
    op.default._op for op in (ops.gemm, ops.gemm_qkv, ops.gemm_swiglu)
)
_gemm_into = kernel_or_torch("gemm", gemm_into)
_qkv_into = kernel_or_torch("gemm_qkv", qkv_into)
_swiglu_into = kernel_or_torch("gemm_swiglu", swiglu_into)


def _weight_gradient(grad: Tensor, a: Tensor) -> Tensor:
    return _as_matrix(grad).T @ _as_matrix(a)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Optional[Tensor],
        residual: Optional[Tensor],
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(a, b)
        return _product(a, b, bias, residual, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        a, b = ctx.saved_tensors
        needs_a, needs_b, needs_bias, needs_residual, _ = ctx.needs_input_grad
        rounded = grad.to(a.dtype)
        return (
            rounded @ b if needs_a else None,
            _weight_gradient(rounded, a) if needs_b else None,
            _as_matrix(grad).sum(0, dtype=torch.float32) if needs_bias else None,
            rounded if needs_residual else None,
            None,
        )


class _SwiGLU(torch.autograd.Function):
    """The fused launch never stores the two projections, so the backward computes them again."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
        ctx.save_for_backward(a, gate_weight, up_weight)
        return _swiglu(a, gate_weight, up_weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        a, gate_weight, up_weight = ctx.saved_tensors
        needs_a, needs_gate, needs_up = ctx.needs_input_grad
        gate, up = F.linear(a, gate_weight).float(), F.linear(a, up_weight).float()
        sigmoid = gate.sigmoid()
        grad_gate = (grad * up * sigmoid * (1 + gate * (1 - sigmoid))).to(a.dtype)
        grad_up = (grad * gate * sigmoid).to(a.dtype)
        return (
            grad_gate @ gate_weight + grad_up @ up_weight if needs_a else None,
            _weight_gradient(grad_gate, a) if needs_gate else None,
            _weight_gradient(grad_up, a) if needs_up else None,
        )
