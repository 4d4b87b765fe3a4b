"""A layer's operations for training: their values are our kernels', and their gradients torch's."""

from typing import Any, Callable, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._functional.experts import add_experts, route
from .._functional.library import below_autograd
from .._functional.quantized import Weight, save_operands, saved_operands
from .blocks import Experts
from .layer import Kernels
from .weights import Norm

Formula = Callable[..., Any]


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("a patched model has no second derivative: unpatch it for create_graph")


class _WithFormula(torch.autograd.Function):
    """It keeps only its inputs. The backward runs the formula on them, and differentiates that."""

    @staticmethod
    def forward(ctx: Any, ours: Formula, formula: Formula, *inputs: Optional[Weight]) -> Any:
        ctx.formula = formula
        save_operands(ctx, *inputs)
        ctx.set_materialize_grads(False)
        with below_autograd():
            return ours(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Optional[Tensor]) -> tuple[Optional[Tensor], ...]:
        _refuse_second_derivative()
        needs, saved = ctx.needs_input_grad[2:], saved_operands(ctx)
        inputs = [t.detach().requires_grad_() if need else t for t, need in zip(saved, needs)]
        with torch.enable_grad(), torch.autocast(saved[0].device.type, enabled=False):
            outputs = ctx.formula(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        used = [
            (y, grad) for y, grad in zip(outputs, grads) if grad is not None and y.requires_grad
        ]
        wanted = [t for t, need in zip(inputs, needs) if need]
        found = iter(
            torch.autograd.grad(
                [y for y, _ in used], wanted, [g for _, g in used], allow_unused=True
            )
        )
        return None, None, *(next(found) if need else None for need in needs)


def with_formula(ours: Formula, formula: Formula, *inputs: Optional[Weight]) -> Any:
    """`ours(*inputs)`, with the gradients of `formula(*inputs)`."""
    return _WithFormula.apply(ours, formula, *inputs)


class _Products(torch.autograd.Function):
    """Unlike a formula, it repeats no product."""

    @staticmethod
    def forward(
        ctx: Any,
        ours: Formula,
        x: Tensor,
        bias: Optional[Tensor],
        residual: Optional[Tensor],
        *weights: Weight,
    ) -> Tensor:
        save_operands(ctx, x if any(ctx.needs_input_grad[4:]) else None, *weights)
        with below_autograd():
            return ours(x, weights, bias, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        _refuse_second_derivative()
        x, *weights = saved_operands(ctx)
        _, needs_x, needs_bias, needs_residual, *needs = ctx.needs_input_grad
        parts, of_x = grad.split([len(weight) for weight in weights], 1), None
        with torch.autocast(grad.device.type, enabled=False):
            if needs_x:  # from one product, so that it is rounded once
                of_x = grad @ (torch.cat(weights) if len(weights) > 1 else weights[0])
            of_weights = [part.T @ x if need else None for part, need in zip(parts, needs)]
        of_bias = grad.sum(0) if needs_bias else None
        return None, of_x, of_bias, grad if needs_residual else None, *of_weights


class Differentiable(Kernels):
    """These need no `below_autograd`."""

    def __init__(self, like: Tensor, tokens: int) -> None:
        super().__init__(like.detach(), tokens, keeps_buffers=False)

    def norm(self, name: str, x: Tensor, norm: Norm) -> Tensor:
        eps = norm.eps
        return with_formula(
            lambda x, weight: Kernels.norm(self, name, x, Norm(weight, eps)),
            lambda x, weight: F.rms_norm(x, weight.shape, weight, eps),
            x,
            norm.weight,
        )

    def product(
        self,
        name: str,
        x: Tensor,
        weights: tuple[Weight, ...],
        bias: Optional[Tensor],
        residual: Optional[Tensor] = None,
    ) -> Tensor:
        return _Products.apply(
            lambda *args: Kernels.product(self, name, *args), x, bias, residual, *weights
        )

    def swiglu(self, name: str, x: Tensor, gate: Weight, up: Weight) -> Tensor:
        return with_formula(
            lambda *inputs: Kernels.swiglu(self, name, *inputs),
            lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
            x,
            gate,
            up,
        )

    def experts(
        self, name: str, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor
    ) -> Tensor:
        chosen = route(logits, experts.top_k, normalize=experts.normalizes)
        return add_experts(x, experts.gate_up, experts.down, *chosen, residual)

    def combine(self, name: str, first: Tensor, second: Tensor, gates: bool) -> Tensor:
        if not gates:  # torch's sum is rounded once too
            return first + second
        return with_formula(
            lambda first, second: Kernels.combine(self, name, first, second, gates),
            lambda first, second: F.silu(first) * second,
            first,
            second,
        )
