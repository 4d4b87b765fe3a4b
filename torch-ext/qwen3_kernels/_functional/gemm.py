"""Products with a weight matrix, as in F.linear, and their fused forms."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from .library import below_autograd, ops
from .native import check_out, distinct, is_direct, kernel_or_torch, needs_grad, operation
from .quantized import (
    QuantizedWeight,
    Weight,
    check_columns,
    save_operands,
    saved_operands,
    share_a_launch,
    unpacked,
)
from .tensors import FLOAT_DTYPES, as_matrix, clean


def gemm(
    a: Tensor,
    b: Weight,
    bias: Optional[Tensor] = None,
    *,
    out: Optional[Tensor] = None,
    out_dtype: Optional[torch.dtype] = None,
) -> Tensor:
    """Returns `a @ b.T + bias` for `a` of shape `[..., K]` and `b` of shape `[N, K]`.

    `out_dtype=torch.float32` returns the accumulator unrounded. Follows autocast as F.linear does.
    """
    if (
        out is out_dtype is None
        and type(b) is not QuantizedWeight
        and is_direct(a, b, bias)
        and not _is_any_autocast_enabled()
    ):
        with below_autograd():  # the common call, with the least work for the host
            if (out := _new_kernel(a, b, bias)) is not None:
                return out
    a, b, bias = follow_autocast(a, b, bias)
    dtype = out_dtype or a.dtype
    if dtype != a.dtype and dtype != torch.float32:
        raise RuntimeError(f"out_dtype must be None, {a.dtype} or torch.float32, got {out_dtype}")
    if out is None:
        return _product(a, b, bias, None, dtype)
    if out.dtype != dtype:
        raise RuntimeError(f"out must be {dtype} (see out_dtype), got {out.dtype}")
    check_out(out, a, b, bias)
    _product_into(out, a, b, bias, None)
    return out


def gemm_add(a: Tensor, b: Weight, residual: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    """Returns `residual + gemm(a, b, bias)`, rounded once."""
    a, b, bias, residual = follow_autocast(a, b, bias, residual)
    return _product(a, b, bias, residual, a.dtype)


def gemm_qkv(
    a: Tensor, q_weight: Weight, k_weight: Weight, v_weight: Weight, bias: Optional[Tensor] = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `gemm(a, w)` for each of three weights, from one launch, as views of one tensor.

    `bias` holds the three biases end to end.
    """
    a, bias, *weights = follow_autocast(a, bias, q_weight, k_weight, v_weight)
    sizes = [weight.shape[:1].numel() for weight in weights]
    is_packed = any(isinstance(weight, QuantizedWeight) for weight in weights)
    if is_packed and (needs_grad(a, bias, *weights) or not share_a_launch(weights)):
        biases = [None] * 3 if bias is None else bias.split(sizes)
        out = torch.cat([gemm(a, weight, part) for weight, part in zip(weights, biases)], -1)
    elif needs_grad(a, bias, *weights):
        out = gemm(a, torch.cat(weights), bias)
    else:
        out = a.new_empty((*a.shape[:-1], sum(sizes)))
        if is_packed:
            named = dict(zip(("q_weight", "k_weight", "v_weight"), weights))
            _checked_packed_into(out, a, named, False, bias, None)
        else:
            _qkv_into(out, a, weights[0], weights[1], weights[2], bias)
    q, k, v = out.split(sizes, -1)
    return q, k, v


def gemm_swiglu(a: Tensor, gate_weight: Weight, up_weight: Weight) -> Tensor:
    """Returns `silu(gemm(a, gate_weight)) * gemm(a, up_weight)` from one launch, rounded once."""
    a, gate_weight, up_weight = follow_autocast(a, gate_weight, up_weight)
    if not share_a_launch([gate_weight, up_weight]):
        gate, up = (gemm(a, weight, out_dtype=torch.float32) for weight in (gate_weight, up_weight))
        if gate.shape != up.shape:
            raise RuntimeError(f"up_weight must be like gate_weight, got {list(up_weight.shape)}")
        return (F.silu(gate) * up).to(a.dtype)
    if needs_grad(a, gate_weight, up_weight):
        return _SwiGLU.apply(*distinct(a, gate_weight, up_weight))
    return _swiglu(a, gate_weight, up_weight)


def follow_autocast(a: Tensor, *others: Optional[Weight]) -> tuple[Any, ...]:
    """Packed weights also follow `a`, since they have any dtype that they are unpacked to."""
    device = "cuda" if a.is_cuda else "cpu"
    operands: tuple[Any, ...] = a, *others
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        operands = tuple(
            t.to(dtype) if t is not None and t.dtype in FLOAT_DTYPES else t for t in operands
        )
    dtype = operands[0].dtype
    return tuple([t.to(dtype) if isinstance(t, QuantizedWeight) else t for t in operands])


def _shape(a: Tensor, b: Weight) -> tuple[int, ...]:
    """The result's. Slicing a tuple, and giving it to new_empty by name, each save host time."""
    return (*a.shape,)[:-1] + (*b.shape,)[:1]


def _product(
    a: Tensor, b: Weight, bias: Optional[Tensor], residual: Optional[Tensor], dtype: torch.dtype
) -> Tensor:
    if needs_grad(a, b, bias, residual):
        return _Product.apply(*distinct(a, b, bias, residual), dtype)
    out = a.new_empty(size=_shape(a, b), dtype=dtype)
    _product_into(out, a, b, bias, residual)
    return out


def _product_into(
    out: Tensor, a: Tensor, b: Weight, bias: Optional[Tensor], residual: Optional[Tensor]
) -> None:
    if isinstance(b, QuantizedWeight):
        _checked_packed_into(out, a, {"b": b}, False, bias, residual)
    else:
        _gemm_into(out, a, b, bias, residual)


def _swiglu(a: Tensor, gate_weight: Weight, up_weight: Weight) -> Tensor:
    out = a.new_empty(size=_shape(a, gate_weight))
    if isinstance(gate_weight, QuantizedWeight):
        named = {"gate_weight": gate_weight, "up_weight": up_weight}
        _checked_packed_into(out, a, named, True, None, None)
    else:
        _swiglu_into(out, a, gate_weight, up_weight)
    return out


def _checked_packed_into(out: Tensor, a: Tensor, weights: dict[str, Any], *others: Any) -> None:
    for name, weight in weights.items():
        check_columns(name, weight, a.shape[-1:])
    _packed_into(out, a, *_taken_apart(list(weights.values())), *others)


def _taken_apart(weights: Sequence[Any]) -> tuple[list[Tensor], list[Tensor], int]:
    return [w.codes for w in weights], [w.scales for w in weights], weights[0].block


def _sums(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` in fp32, by torch on a GPU."""
    rows, b = clean(as_matrix(a)), clean(b)
    with torch.autocast("cuda", enabled=False):
        if a.dtype == torch.float32 or rows.shape[1] == 0:
            sums = torch.mm(rows, b.T).float()
        else:
            sums = torch.mm(rows, b.T, out_dtype=torch.float32)
    return sums.view(*a.shape[:-1], len(b))


def _by_torch(
    out: Tensor, a: Tensor, weights: Sequence[Tensor], gated: bool, *terms: Optional[Tensor]
) -> None:
    parts = [_sums(a, weight) for weight in weights]
    if gated:
        sums = F.silu(parts[0], inplace=True).mul_(parts[1])
    else:
        sums = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    for term in terms:
        if term is not None:
            sums += term
    out.copy_(sums)


def multiply_into(
    out: Tensor,
    a: Tensor,
    weights: Sequence[Any],
    gated: bool,
    bias: Optional[Tensor],
    residual: Optional[Tensor],
) -> None:
    """Any of the products, on up to three weights that share a launch. It is for eager calls
    inside `below_autograd` or torch.inference_mode, and does nothing for autograd."""
    first, *others = weights
    if type(first) is QuantizedWeight:
        _packed_or_torch(out, a, *_taken_apart(weights), gated, bias, residual)
    elif not others:
        _gemm_or_torch(out, a, first, bias, residual)
    elif gated:
        _swiglu_or_torch(out, a, first, others[0])
    else:
        _qkv_or_torch(out, a, first, others[0], others[1] if others[1:] else first[:0], bias)


def multiply_normed_into(
    out: Tensor,
    normed: Optional[Tensor],
    a: Tensor,
    norm: tuple[Tensor, float],
    weights: Sequence[Any],
    gated: bool,
    bias: Optional[Tensor],
) -> bool:
    """The same after `rmsnorm`, whose result goes to any `normed`. Unless one launch can do both,
    it does nothing and returns False."""
    parts = _taken_apart(weights) if type(weights[0]) is QuantizedWeight else (weights, (), 0)
    return _normed_kernel(out, normed, a, *norm, *parts, gated, bias)


def _gemm_or_torch(out: Tensor, a: Tensor, b: Any, *terms: Optional[Tensor]) -> None:
    if not _gemm_kernel(out, a, b, *terms):
        _by_torch(out, a, [b], False, *terms)


def _qkv_or_torch(out: Tensor, a: Tensor, *weights_and_bias: Any) -> None:
    if not _qkv_kernel(out, a, *weights_and_bias):
        _by_torch(out, a, weights_and_bias[:3], False, weights_and_bias[3])


def _swiglu_or_torch(out: Tensor, a: Tensor, *weights: Tensor) -> None:
    if not _swiglu_kernel(out, a, *weights):
        _by_torch(out, a, weights, True)


def _packed_or_torch(
    out: Tensor, a: Tensor, codes: list[Tensor], scales: list[Tensor], block: int, *others: Any
) -> None:
    if not _packed_kernel(out, a, codes, scales, block, *others):
        weights = [unpacked(c, s, block, a.shape[-1], a.dtype) for c, s in zip(codes, scales)]
        _by_torch(out, a, weights, *others)


_gemm_kernel, _qkv_kernel, _swiglu_kernel, _packed_kernel, _normed_kernel = (
    op.default._op
    for op in (ops.gemm, ops.gemm_qkv, ops.gemm_swiglu, ops.gemm_packed, ops.gemm_normed)
)
operation("gemm_new", lambda a, b, bias: a.new_empty(_shape(a, b)))  # registers it
_new_kernel = ops.gemm_new.default._op
_gemm_into = kernel_or_torch("gemm", _gemm_or_torch)
_qkv_into = kernel_or_torch("gemm_qkv", _qkv_or_torch)
_swiglu_into = kernel_or_torch("gemm_swiglu", _swiglu_or_torch)
_packed_into = kernel_or_torch("gemm_packed", _packed_or_torch)


def _weight_gradient(grad: Tensor, a: Tensor) -> Tensor:
    return as_matrix(grad).T @ as_matrix(a)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Weight,
        bias: Optional[Tensor],
        residual: Optional[Tensor],
        dtype: torch.dtype,
    ) -> Tensor:
        save_operands(ctx, a, b)
        return _product(a, b, bias, residual, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        a, b = saved_operands(ctx)
        needs_a, needs_b, needs_bias, needs_residual, _ = ctx.needs_input_grad
        rounded = grad.to(a.dtype)
        return (
            rounded @ b if needs_a else None,
            _weight_gradient(rounded, a) if needs_b else None,
            as_matrix(grad).sum(0, dtype=torch.float32) if needs_bias else None,
            rounded if needs_residual else None,
            None,
        )


class _SwiGLU(torch.autograd.Function):
    """The fused launch never stores the two projections, so the backward computes them again."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, gate_weight: Weight, up_weight: Weight) -> Tensor:
        save_operands(ctx, a, gate_weight, up_weight)
        return _swiglu(a, gate_weight, up_weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        a, gate_weight, up_weight = saved_operands(ctx)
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
