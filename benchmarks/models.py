"""Qwen3's sizes, and models of those with random weights. The dense ones have 8 KV heads of 128."""

import importlib
from typing import Any

import torch

from tests.package import qk

VOCABULARY = 151936

_FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
QWEN3 = {
    size: dict(zip(_FIELDS, values, strict=True))
    for size, values in {
        "0.6B": (1024, 3072, 16, 28),
        "1.7B": (2048, 6144, 16, 28),
        "4B": (2560, 9728, 32, 36),
        "8B": (4096, 12288, 32, 36),
        "14B": (5120, 17408, 40, 40),
        "32B": (5120, 25600, 64, 64),
    }.items()
}

MOE = "30B-A3B"
EXPERTS, TOP_K, MOE_HIDDEN, EXPERT_WIDTH = 128, 8, 2048, 768
_MOE_SIZES = dict(zip(_FIELDS, (MOE_HIDDEN, 6144, 32, 48), strict=True)) | {
    "num_key_value_heads": 4,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": EXPERT_WIDTH,
    "norm_topk_prob": True,
}

# From the models' generation_config.json.
SAMPLING_DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


def projections(size: str) -> dict[str, tuple[str, tuple[int, ...], int]]:
    """The fused form of each of a model's products, the rows of its weights, and K."""
    hidden, intermediate, heads, _ = QWEN3[size].values()
    return {
        "qkv": ("qkv", (128 * heads, 8 * 128, 8 * 128), hidden),
        "o": ("add", (hidden,), 128 * heads),
        "gate_up": ("swiglu", (intermediate, intermediate), hidden),
        "down": ("add", (hidden,), intermediate),
        "lm_head": ("fp32", (VOCABULARY,), hidden),
    }


def random_model(
    size: str, device: str = "cuda", dtype: torch.dtype = torch.bfloat16, **changes: Any
) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    shared = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
    config = AutoConfig.for_model(
        "qwen3_moe" if size == MOE else "qwen3",
        vocab_size=VOCABULARY,
        tie_word_embeddings=size == "0.6B",
        **shared | (_MOE_SIZES if size == MOE else QWEN3[size]) | changes,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def pack(model: Any, format: str) -> Any:
    """Gives it the modules that `from_pretrained` would, without writing a checkpoint."""
    packed = importlib.import_module(f"{qk.__name__}._transformers.packed")
    layers = model.model.layers
    for name in [name for name, _ in layers.named_modules() if name.endswith(("_proj", "experts"))]:
        old = layers.get_submodule(name)
        if name.endswith("experts"):
            new = packed.PackedExperts(*old.down_proj.shape)
            weights = {"gate_up": old.gate_up_proj, "down": old.down_proj}
        else:
            new = packed.PackedLinear(old.in_features, old.out_features, old.bias)
            weights = {"weight": old.weight}
        for part, weight in weights.items():
            packed.hold(new, part, qk.quantize(weight, format))
        layers.set_submodule(name, new)
    return model


def check(model: Any, prompt: int = 128) -> None:
    ids = torch.randint(1, VOCABULARY, (1, prompt), device=model.device)
    output = qk.generate(
        model, ids, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
    )
    with torch.no_grad():
        expected = model(output.sequences[:, :-1], logits_to_keep=4).logits[0]
    # bf16's own error over this many random layers is about 5%, and more where it changes a token's
    # experts. A wrong step is off by over 100%.
    allowed = 0.5 if model.config.model_type == "qwen3_moe" else 0.15
    assert (torch.cat(output.logits) - expected).norm() < allowed * expected.norm()
