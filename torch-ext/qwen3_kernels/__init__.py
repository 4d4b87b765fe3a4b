"""RMSNorm, GEMM, sampling and decoding kernels for Qwen3, with the same bits at any batch size."""

from . import layers
from ._functional.attention import attention, decode_attention, qk_norm_rope
from ._functional.gemm import gemm, gemm_add, gemm_qkv, gemm_swiglu
from ._functional.native import ops
from ._functional.rmsnorm import add_rmsnorm, rmsnorm
from ._functional.sampling import sample, top_k_sampling_from_probs
from ._transformers.generate import generate
from ._transformers.patch import patch, unpatch

__all__ = [
    "add_rmsnorm",
    "attention",
    "decode_attention",
    "gemm",
    "gemm_add",
    "gemm_qkv",
    "gemm_swiglu",
    "generate",
    "layers",
    "ops",
    "patch",
    "qk_norm_rope",
    "rmsnorm",
    "sample",
    "top_k_sampling_from_probs",
    "unpatch",
]
