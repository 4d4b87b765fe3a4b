"""Left alone, autograd takes a native operation's results for constants. Here it raises instead."""

from typing import Any, Optional

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .library import IS_FIRST_COPY, below_autograd, define, name_of, ops, written_by


def needs_grad(*args: Any) -> bool:
    if torch.is_grad_enabled():
        for arg in args:
            if getattr(arg, "requires_grad", False):
                return True
    return False


def refuse_derivatives(op: Any) -> None:
    """A tangent raises at once, and a gradient when it is computed, which it may never be."""
    name, written = name_of(op), written_by(op)

    def guarded(*args: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)):
            raise RuntimeError(f"{name} has no forward-mode derivative, and got a tangent")
        with below_autograd():
            result = op(*args)
        changed = [args[i] for i in written]
        torch.autograd.graph.increment_version(changed)
        if needs_grad(*tensors):
            sources = [tensor for tensor in tensors if tensor.requires_grad]
            for tensor in (*changed, *(result if isinstance(result, tuple) else [result])):
                if isinstance(tensor, Tensor) and tensor.is_floating_point():
                    _NoGradient.apply(tensor, name, *(s for s in sources if s is not tensor))
        return result

    torch.library.impl(op.name(), "Autograd", guarded)


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


class _NoGradient(torch.autograd.Function):
    """Ties a result to its sources by a backward that raises."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, name: str, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        ctx.operation, ctx.inputs = name, [(t.shape, t.device) for t in (result, *sources)]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        # An operation does the raising, so that the compiler can trace this ahead of time.
        never = ops.no_gradient(grad, ctx.operation)
        first, *others = (never.to(device).expand(shape) for shape, device in ctx.inputs)
        return first, None, *others


def _no_gradient(grad: Tensor, name: str) -> Tensor:
    raise RuntimeError(
        f"{name} has no gradient here. The norms and products have one through their functions, "
        "eager or compiled, and none as raw operations, exported or under vmap"
    )


if IS_FIRST_COPY:
    torch.library.register_fake(
        define("no_gradient", "(Tensor grad, str name) -> Tensor", _no_gradient),
        lambda grad, name: grad.new_empty(()),
    )
