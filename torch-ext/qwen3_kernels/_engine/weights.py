"""All that the step reads of a model. The tensors are the model's own, on one device."""

from typing import Any, Callable, NamedTuple, Optional, Union

import torch
from torch import Tensor

from .._functional.quantized import Weight


class Adapter(NamedTuple):
    """Adds `scale * up @ down` to a weight."""

    down: Tensor
    up: Tensor
    scale: float


class Linear(NamedTuple):
    weight: Weight
    bias: Optional[Tensor]
    adapters: tuple[Adapter, ...] = ()


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Mlp(NamedTuple):
    gate: Linear  # with no bias, like `up`
    up: Linear
    down: Linear


class Mixture(NamedTuple):
    """None of its parts has a bias."""

    router: Linear
    top_k: int
    normalizes: bool
    gate_up: Linear  # of stacks, with a matrix for each expert, like `down`
    down: Linear


class Layer(NamedTuple):
    attention_norm: Norm
    q: Linear
    k: Linear
    v: Linear
    q_norm: Optional[Norm]  # both with one eps, or neither
    k_norm: Optional[Norm]
    scale: float  # of the attention scores
    o: Linear
    mlp_norm: Norm
    mlp: Union[Mlp, Mixture]
    # Called as checkpoint(function, hidden), if the layer's activations are not to be kept.
    checkpoint: Optional[Callable[..., Any]]


class Rope(NamedTuple):
    """Position `p` turns a head by `p * frequencies`, and stretches it by `scale`."""

    frequencies: Tensor  # fp32, one for each pair of a head's values
    scale: float
    # If the frequencies depend on the text's length: gives them for the batch's highest position.
    frequencies_at: Optional[Callable[[int], Tensor]]


class Body(NamedTuple):
    layers: list[Layer]
    norm: Norm
    rope: Rope
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype  # to compute in. Under autocast the weights are cast to it.


class Weights(NamedTuple):
    embedding: Tensor
    body: Body
    head: Linear
