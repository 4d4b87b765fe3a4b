"""Layers for kernels.kernelize, which puts their forward on a module that keeps its own state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._functional.gemm import gemm, gemm_swiglu
from ._functional.rmsnorm import rmsnorm
from ._transformers.modules import LINEAR, SILU, is_bare, is_plain, runs_its_own_forward


@dataclass(frozen=True)
class Repository:
    """Names a layer of this copy of the package in a kernel mapping, however it was loaded."""

    layer_name: str

    def load(self) -> type[nn.Module]:
        return {"RMSNorm": RMSNorm, "Linear": Linear, "Qwen3MLP": Qwen3MLP}[self.layer_name]


def can_replace(module: nn.Module) -> bool:
    """Whether kernelize can swap its forward without discarding anything.

    It cannot for subclasses of nn.Linear, such as quantised ones, nor where the forward was
    overridden, patched, or wrapped as for tensor parallelism and offloading.
    """
    is_subclass = isinstance(module, nn.Linear) and type(module) is not nn.Linear
    return not is_subclass and runs_its_own_forward(module)


class Replaceable(nn.Module):
    """Shows kernelize only those of a model's modules that pass `can_replace`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        modules = self.model.named_modules(*args, **kwargs)
        return ((name, module) for name, module in modules if can_replace(module))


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
            raise RuntimeError(
                "kernelize discarded this layer's tensor-parallel wrapper: give kernelize "
                "layers.Replaceable(model) in place of the model"
            )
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
        if is_bare(act, SILU) and _is_product(gate) and _is_product(up):
            hidden = gemm_swiglu(x, gate.weight, up.weight)
        else:
            hidden = act(gate(x)) * up(x)
        return gemm(hidden, down.weight) if _is_product(down) else down(hidden)


def _is_product(linear: nn.Linear) -> bool:
    """Whether calling it is a product with its weight and no more: no adapter, shard or hook."""
    if type(linear) is not nn.Linear or not is_bare(linear, LINEAR):
        return False
    return linear.bias is None and is_plain(linear.weight)
