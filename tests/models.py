"""Small models whose mistakes would show, and what the tests of generate share."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

DETAILED = {"return_dict_in_generate": True, "output_logits": True}


def small_qwen3(device, dtype=torch.float32, model_type="qwen3", **overrides):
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
    ends = {"bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(model_type, **ends | settings | overrides)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5).mul_(3 if "q_norm" in name else 1)
            elif name.endswith("bias"):
                weight.normal_(std=0.3)
            weight.data = weight.to(dtype)  # as from_pretrained, leaving RoPE's frequencies in fp32
    return model.to(device)


def small_moe(device, dtype=torch.float32, **overrides):
    """Its middle layer is dense."""
    settings = {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    }
    return small_qwen3(device, dtype, "qwen3_moe", **settings | overrides)


def prompts(lengths, device):
    """A left-padded batch, as a tokenizer would give it."""
    longest = max(lengths)
    mask = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    ids = torch.randint(1, 512, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def cache_of(output):
    return output.get("cache") or output.get("past_key_values")


class Force:
    """A logits processor that dictates the text."""

    def __init__(self, sequences):
        self.sequences = sequences

    def __call__(self, input_ids, scores):
        wanted = self.sequences[:, input_ids.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0)


class Recorder:
    """A streamer."""

    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append((tokens.device.type, tokens.tolist()))

    def end(self):
        self.events.append("end")


def forced_logits(model, sequences, inputs):
    """Each step's logits, from one forward pass of transformers over the whole text."""
    steps = sequences.shape[1] - inputs["input_ids"].shape[1]
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        return model(sequences[:, :-1], mask, positions, logits_to_keep=steps).logits


def word_tokenizer(**special_tokens):
    """Token i is the word wi."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} w2 {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special_tokens)


def with_lora(model, **settings):
    """Its adapters are far from zero."""
    import peft

    settings = {"r": 5, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.15)
    return model


def passages(tokenizer):
    """48 rows of English. On real weights, one text's rounding error varies by a quarter between
    equally good runs, so a comparison of errors needs many."""
    words = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
    return tokenizer(words, return_tensors="pt").input_ids[0, : 48 * 16].view(48, 16)
