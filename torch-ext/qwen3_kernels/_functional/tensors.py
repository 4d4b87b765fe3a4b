"""The dtypes that the kernels take, and layouts for the products that torch runs."""

import math

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def clean(tensor: Tensor) -> Tensor:
    """Contiguous and aligned. torch picks its order of summation by layout, so every layout
    becomes the same one."""
    tensor = tensor.contiguous()
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()
