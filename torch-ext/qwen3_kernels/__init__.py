"""RMSNorm, GEMM, sampling and decoding kernels for Qwen3, with the same bits at any batch size."""

from . import layers
from ._functional.attention import attention, decode_attention, qk_norm_rope
from ._functional.experts import experts, route
from ._functional.gemm import gemm, gemm_add, gemm_qkv, gemm_swiglu
from ._functional.native import ops
from ._functional.quantized import QuantizedWeight, quantize
from ._functional.rmsnorm import add_rmsnorm, rmsnorm
from ._functional.sampling import sample, top_k_sampling_from_probs
from ._transformers.generate import generate
from ._transformers.loading import from_pretrained
from ._transformers.patch import patch, unpatch

__all__ = [
    "QuantizedWeight",
    "add_rmsnorm",
    "attention",
    "decode_attention",
    "experts",
    "from_pretrained",
    "gemm",
    "gemm_add",
    "gemm_qkv",
    "gemm_swiglu",
    "generate",
    "layers",
    "ops",
    "patch",
    "qk_norm_rope",
    "quantize",
    "rmsnorm",
    "route",
    "sample",
    "top_k_sampling_from_probs",
    "unpatch",
]
