"""Small Qwen3 models whose mistakes would show."""

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM


def small_qwen3(device, dtype=torch.float32, **overrides):
    """Its norm weights are far from one, and its attention is far from uniform."""
    settings = {
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "initializer_range": 0.08,
        "pad_token_id": 0,
    }
    torch.manual_seed(0)
    model = Qwen3ForCausalLM(Qwen3Config(**settings | overrides)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5).mul_(3 if "q_norm" in name else 1)
            elif name.endswith("bias"):
                weight.normal_(std=0.3)
            weight.data = weight.to(dtype)  # as from_pretrained, leaving RoPE's frequencies in fp32
    return model.to(device)


def prompts(lengths, device):
    """A left-padded batch, as a tokenizer would give it."""
    longest = max(lengths)
    mask = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    ids = torch.randint(1, 512, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}
