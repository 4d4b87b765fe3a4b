"""The sizes of the dense Qwen3 models, which all have 8 key-value heads of 128."""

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
