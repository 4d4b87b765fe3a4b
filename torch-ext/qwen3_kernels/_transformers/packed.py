"""The modules that hold packed weights in a model from `from_pretrained`."""

from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._functional.experts import experts
from .._functional.gemm import gemm
from .._functional.quantized import QuantizedWeight


def hold(module: Any, name: str, weight: QuantizedWeight) -> None:
    """As integers, which no change of the model's dtype touches. The codes lie flat, so that code
    which takes them for a matrix, as to merge an adapter, raises."""
    codes, scales = weight.codes, weight.scales
    module.layouts[name] = codes.dtype, codes.shape, scales.dtype, weight.columns, weight.block
    parts = {name: codes.flatten().view(torch.uint8), f"{name}_scales": scales.view(torch.int32)}
    for part, tensor in parts.items():
        module.register_parameter(part, nn.Parameter(tensor, requires_grad=False))


def held(module: Any, name: str, dtype: torch.dtype) -> QuantizedWeight:
    codes_dtype, shape, scales_dtype, columns, block = module.layouts[name]
    codes = getattr(module, name).view(codes_dtype).view(shape)
    scales = getattr(module, f"{name}_scales").view(scales_dtype)
    return QuantizedWeight(codes, scales, columns, block, dtype)


class PackedLinear(nn.Linear):
    """An nn.Linear, so that PEFT can wrap it. It is empty until it holds "weight"."""

    def __init__(self, columns: int, rows: int, bias: Optional[nn.Parameter]) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = columns, rows
        self.layouts: dict[str, Any] = {}
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        return gemm(input, held(self, "weight", input.dtype), self.bias)


class PackedExperts(nn.Module):
    """It is empty until it holds "gate_up" and "down"."""

    def __init__(self, count: int, hidden: int, width: int) -> None:
        super().__init__()
        self.sizes = count, hidden, width
        self.layouts: dict[str, Any] = {}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = (held(self, name, hidden_states.dtype) for name in ("gate_up", "down"))
        return experts(hidden_states, gate_up, down, top_k_index, top_k_weights)
