"""All that the step reads of a model. The tensors are the model's own, on one device."""

from typing import Callable, NamedTuple, Optional

from torch import Tensor


class Linear(NamedTuple):
    weight: Tensor
    bias: Optional[Tensor]


class Norm(NamedTuple):
    weight: Tensor
    eps: float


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
    gate: Tensor
    up: Tensor
    down: Linear


class Rope(NamedTuple):
    """Position `p` turns a head by `p * frequencies`, and stretches it by `scale`."""

    frequencies: Tensor  # fp32, one for each pair of a head's values
    scale: float
    # If the frequencies depend on the text's length: gives them for the batch's highest position.
    frequencies_at: Optional[Callable[[int], Tensor]]


class Weights(NamedTuple):
    embedding: Tensor
    layers: list[Layer]
    norm: Norm
    head: Linear
    rope: Rope
    heads: int
    kv_heads: int
    head_dim: int
