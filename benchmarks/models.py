"""The sizes of the dense Qwen3 models, which all have 8 key-value heads of 128."""

VOCABULARY = 151936

_FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
QWEN3 = {
    size: dict(zip(_FIELDS, values, strict=True))
    for size, values in {
        "0.6B": (1024, 3072, 16, 28),
        "4B": (2560, 9728, 32, 36),
        "8B": (4096, 12288, 32, 36),
        "32B": (5120, 25600, 64, 64),
    }.items()
}

# From the models' generation_config.json.
SAMPLING_DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
