"""Layers for kernels.kernelize, which puts their forward on a module that keeps its own state."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ._functional.gemm import gemm, gemm_swiglu
from ._functional.rmsnorm import rmsnorm
from ._transformers.modules import SILU_CLASSES, alteration, is_plain


@dataclass(frozen=True)
class Repository:
    """Names a layer of this copy of the package in a kernel mapping, however it was loaded."""

    layer_name: str

    def load(self) -> type[nn.Module]:
        return {"RMSNorm": RMSNorm, "Linear": Linear, "Qwen3MLP": Qwen3MLP}[self.layer_name]


def can_replace(module: nn.Module) -> bool:
    """The `condition` for kernels.replace_kernel_forward_from_hub.

    It leaves alone subclasses of nn.Linear, such as quantised ones, and modules whose forward is
    wrapped for tensor parallelism or offloading, because kernelize would discard the wrapper.
    """
    is_subclass = isinstance(module, nn.Linear) and type(module) is not nn.Linear
    return not is_subclass and alteration(module) != "a wrapped forward"


class RMSNorm(nn.Module):
    has_backward = True
    can_torch_compile = True

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype != hidden_states.dtype:
            dtype = torch.promote_types(weight.dtype, hidden_states.dtype)
            hidden_states, weight = hidden_states.to(dtype), weight.to(dtype)
        return rmsnorm(hidden_states, weight, self.variance_epsilon)


class Linear(nn.Module):
    has_backward = True
    can_torch_compile = True

    weight: Tensor
    bias: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if is_plain(self.weight):
            return gemm(input, self.weight, self.bias)
        if hasattr(self.weight, "device_mesh") and not hasattr(input, "device_mesh"):
            return _Sharded.apply(input, self.weight, self.bias)
        return nn.functional.linear(input, self.weight, self.bias)


class Qwen3MLP(nn.Module):
    has_backward = True
    can_torch_compile = True

    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear
    act_fn: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down, act = self.gate_proj, self.up_proj, self.down_proj, self.act_fn
        is_silu = type(act).__name__ in SILU_CLASSES and alteration(act) is None
        if is_silu and _is_bare(gate) and _is_bare(up):
            hidden = gemm_swiglu(x, gate.weight, up.weight)
        else:
            hidden = act(gate(x)) * up(x)
        return gemm(hidden, down.weight) if _is_bare(down) else down(hidden)


def _is_bare(linear: nn.Linear) -> bool:
    """Whether calling it is a product with its weight and no more: no adapter, shard or hook."""
    if type(linear) is not nn.Linear or linear.bias is not None:
        return False
    return is_plain(linear.weight) and alteration(linear) is None


class _Sharded(torch.autograd.Function):
    """A tensor-parallel linear layer that has lost its wrapper to kernelize.

    Only the wrapper knew whether the output should stay sharded. A whole output is always right.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any) -> Tensor:
        distributed, mesh = torch.distributed.tensor, weight.device_mesh
        # Where the weight is split along K, so is x, and each rank has a part of every sum.
        split = [p if p.is_shard(1) else distributed.Replicate() for p in weight.placements]
        rows = distributed.DTensor.from_local(x.reshape(-1, x.shape[-1]), mesh)
        part = gemm(
            rows.redistribute(mesh, split).to_local(), weight.to_local(), out_dtype=torch.float32
        )
        held = [
            distributed.Partial() if p.is_shard(1) else distributed.Shard(1) if p.is_shard(0) else p
            for p in weight.placements
        ]
        shape = torch.Size((len(rows), len(weight)))
        sums = distributed.DTensor.from_local(
            part, mesh, held, shape=shape, stride=(shape[1], 1)
        ).full_tensor()
        if bias is not None:
            sums = sums + bias.full_tensor()
        return sums.to(x.dtype).view(*x.shape[:-1], shape[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            "kernelize discarded this layer's tensor-parallel wrapper, which training needs: pass "
            "condition=layers.can_replace to replace_kernel_forward_from_hub"
        )
