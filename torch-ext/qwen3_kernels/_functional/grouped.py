"""Experts by torch's grouped product: their gradients, and their values for fp32 on a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .derivatives import refuse_derivatives
from .library import IS_FIRST_COPY, define
from .tensors import clean

_ALIGNMENT = 8  # the grouped product takes rows of whole 16-byte vectors


class _Pairs:
    """Each token once for each of its ids, in the order of the experts."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        self._shape, ids = ids.shape, ids.long()
        self.is_valid = ((ids >= 0) & (ids < experts)).all(1, keepdim=True)
        ranked, self.order = ids.flatten().clamp(0, experts - 1).sort(stable=True)
        self._places = self.order.argsort()
        every = torch.arange(experts, device=ids.device)
        self._ends = torch.searchsorted(ranked, every, right=True, out_int32=True)

    def spread(self, rows: Tensor) -> Tensor:
        return _padded(rows, 1)[self.order // self._shape[1]]

    def multiply(self, first: Tensor, second: Tensor) -> Tensor:
        return torch._grouped_mm(first, second, self._ends)

    def by_token(self, values: Tensor) -> Tensor:
        return values[self._places].unflatten(0, self._shape)


def _padded(tensor: Tensor, dims: int) -> Tensor:
    """In its last `dims` dimensions."""
    padding = [n for size in tensor.shape[::-1][:dims] for n in (0, -size % _ALIGNMENT)]
    return clean(F.pad(tensor, padding) if any(padding) else tensor)


def _padded_weights(gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    return _padded(gate_up.unflatten(1, (2, -1)), 2).flatten(1, 2), _padded(down, 2)


def forward(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    pairs, (gate_up, down) = _Pairs(ids, len(down)), _padded_weights(gate_up, down)
    with torch.autocast(x.device.type, enabled=False):
        gate, up = pairs.multiply(pairs.spread(x), gate_up.mT).chunk(2, 1)
        outputs = pairs.by_token(pairs.multiply(F.silu(gate) * up, down.mT))
    return (outputs[..., : x.shape[1]] * weights[..., None]).sum(1).where(pairs.is_valid, torch.nan)


def _backward(
    grad: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    needs_gate_up: bool,
    needs_down: bool,
) -> tuple[Tensor, ...]:
    """Of x, gate_up, down and weights. A token with an id out of range has no part in them."""
    results = _backward_shapes(grad, x, gate_up, down, ids, weights, needs_gate_up, needs_down)
    if x.numel() == 0:
        return tuple(result.zero_() for result in results)
    of_x, of_gate_up, of_down, of_weights = results
    count, hidden, width = down.shape
    pairs, (gate_up, down) = _Pairs(ids, count), _padded_weights(gate_up, down)
    rows, grads = pairs.spread(x), pairs.spread(grad.where(pairs.is_valid, 0))
    shares = weights.flatten()[pairs.order, None].float()
    with torch.autocast(x.device.type, enabled=False):
        gate, up = pairs.multiply(rows, gate_up.mT).float().chunk(2, 1)
        sigmoid, of_gated = gate.sigmoid(), pairs.multiply(grads, down).float()
        gated = gate * sigmoid * up
        of_weights.copy_(pairs.by_token((of_gated * gated).sum(1)))
        of_gated *= shares * sigmoid
        of_both = torch.cat([of_gated * up * (1 + gate * (1 - sigmoid)), of_gated * gate], 1)
        of_both = of_both.to(x.dtype)
        of_x.copy_(pairs.by_token(pairs.multiply(of_both, gate_up)).sum(1)[:, :hidden])
        if needs_gate_up:
            whole = pairs.multiply(of_both.T, rows).unflatten(1, (2, -1))
            of_gate_up.unflatten(1, (2, -1)).copy_(whole[..., :width, :hidden])
        if needs_down:
            of_down.copy_(pairs.multiply(grads.T, (gated * shares).to(x.dtype))[:, :hidden, :width])
    return results


def _backward_shapes(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x, gate_up, down, _, weights, needs_gate_up, needs_down = arguments
    wanted = (x, True), (gate_up, needs_gate_up), (down, needs_down), (weights, True)
    return tuple(like.new_empty(like.shape if need else 0) for like, need in wanted)


# An operation, because the compiler can trace the grouped product only in bf16.
if IS_FIRST_COPY:
    _SIGNATURE = (
        "(Tensor grad, Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, "
        "bool needs_gate_up, bool needs_down) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    _operation = define("experts_backward", _SIGNATURE, _backward)
    torch.library.register_fake(_operation, _backward_shapes)
    refuse_derivatives(_operation)
