import copy
import gc

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from .helpers import HALVES, assert_same_bits
from .models import prompts, small_qwen3
from .package import qk
from .test_attention import QWEN3_HEADS

DETAILED = {"return_dict_in_generate": True, "output_logits": True}


def assert_generates_the_same(model, *args, **kwargs):
    expected = model.generate(*args, **kwargs)
    assert_same_bits(qk.generate(model, *args, **kwargs), expected)
    return expected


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


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_length": 20},
        {"max_new_tokens": 12, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 12, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"max_new_tokens": 12, "do_sample": True, "top_p": 1e-6, "typical_p": 0.9},
        {"max_new_tokens": 12, "use_cache": False},
        {"max_new_tokens": 12, "prefill_chunk_size": 4},
        {"generation_config": GenerationConfig(max_new_tokens=7, suppress_tokens=list(range(300)))},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_same_tokens_as_transformers(device, options):
    assert_generates_the_same(small_qwen3(device), **prompts([9, 3, 1], device), **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_bias": True, "tie_word_embeddings": True},
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 8,
                "rope_theta": 1e4,
            },
            "max_position_embeddings": 32,
        },
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}},
        {
            "rope_parameters": {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 1e4},
            "max_position_embeddings": 12,
        },
    ],
    ids=["bias", "yarn", "linear", "dynamic"],
)
def test_model_settings(device, settings):
    assert_generates_the_same(
        small_qwen3(device, **settings), **prompts([9, 4], device), max_new_tokens=16
    )


def test_ways_to_give_the_prompt(device):
    model, inputs = small_qwen3(device), prompts([6, 6], device)
    ids = inputs["input_ids"]
    model.generation_config.update(
        max_new_tokens=9, cache_implementation="static", disable_compile=True
    )
    assert assert_generates_the_same(model, ids).shape == (2, 15)
    assert_generates_the_same(
        model, ids.int(), position_ids=torch.arange(6, device=device)[None] * 2
    )
    assert_generates_the_same(model, inputs_embeds=model.model.embed_tokens(ids))
    with torch.inference_mode():
        assert_generates_the_same(model, **inputs)


def test_ends_and_streaming(device):
    model, inputs = small_qwen3(device), prompts([5, 8], device)
    free = model.generate(**inputs, max_new_tokens=30)
    options = {
        "max_new_tokens": 30,
        "eos_token_id": [int(free[0, 11]), int(free[1, 17])],
        "pad_token_id": 7,
    }
    ours, theirs = Recorder(), Recorder()
    expected = model.generate(**inputs, **options, streamer=theirs, return_dict_in_generate=True)
    actual = qk.generate(model, **inputs, **options, streamer=ours, return_dict_in_generate=True)
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    assert_same_bits(actual.sequences, expected.sequences)
    assert expected.sequences.shape[1] < 20 and (expected.sequences[:, -1] == 7).any()
    assert ours.events == theirs.events
    for got, wanted in zip(cache_of(actual).layers, cache_of(expected).layers, strict=True):
        torch.testing.assert_close(got.keys, wanted.keys, atol=1e-4, rtol=0)
        torch.testing.assert_close(got.values, wanted.values, atol=1e-4, rtol=0)
    assert_generates_the_same(model, **inputs, **options, min_new_tokens=12)


def test_stopping_criteria_and_stop_strings(device):
    model, inputs, lengths = small_qwen3(device), prompts([5, 8], device), []

    def criterion(input_ids, scores, **kwargs):
        lengths.append(input_ids.shape[1])
        return input_ids.shape[1] >= torch.tensor([11, 14], device=device)

    options = {"max_new_tokens": 30, "eos_token_id": 1, **inputs}
    text = qk.generate(model, **options, stopping_criteria=StoppingCriteriaList([criterion]))
    assert lengths == list(range(9, 15))
    assert_same_bits(
        text, model.generate(**options, stopping_criteria=StoppingCriteriaList([criterion]))
    )

    vocabulary = {letter: i for i, letter in enumerate("abcdef")} | {
        f"<{i}>": i for i in range(6, 512)
    }
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    stops = [tokenizer.decode(text[0, 9:11]), tokenizer.decode(text[1, 12:13])]
    assert (
        assert_generates_the_same(model, **options, stop_strings=stops, tokenizer=tokenizer).shape[
            1
        ]
        < 15
    )


def test_scores_and_sampling(device):
    model = small_qwen3(device)
    ids = prompts([4], device)["input_ids"]
    options = {
        "do_sample": True,
        "temperature": 0.7,
        "top_k": 8,
        "top_p": 0.9,
        "min_p": 0.02,
        "max_new_tokens": 3,
    }
    detailed = {**options, **DETAILED, "output_scores": True}
    torch.manual_seed(1)
    ours = qk.generate(model, ids.expand(3000, -1), **detailed)
    torch.manual_seed(1)  # with the filters inside the kernel, the same tokens
    fused = qk.generate(model, ids.expand(3000, -1), **options)
    assert (fused != ours.sequences).any(1).sum() <= 1
    assert not torch.equal(qk.generate(model, ids.expand(3000, -1), **options), fused)

    theirs = model.generate(ids, **detailed)
    assert len(ours.scores) == len(ours.logits) == 3
    torch.testing.assert_close(ours.scores[0][:1], theirs.scores[0], atol=1e-4, rtol=0)
    frequencies = fused[:, 4].bincount(minlength=512) / 3000
    torch.testing.assert_close(frequencies, theirs.scores[0][0].softmax(0), atol=0.03, rtol=0)


def test_a_conversation_continues_from_its_cache(device):
    model, ids = small_qwen3(device), prompts([6], device)["input_ids"]
    cache = DynamicCache(config=model.config)
    for generate in (qk.generate, type(model).generate, qk.generate):
        expected = model.generate(ids, max_new_tokens=8)
        assert_same_bits(
            generate(
                model,
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=8,
                past_key_values=cache,
            ),
            expected,
        )
        assert cache.get_seq_length() == expected.shape[1] - 1
        ids = torch.cat([expected, ids[:, :3]], 1)


def test_the_cache_grows_only_as_needed(device):
    model, inputs = small_qwen3(device), prompts([5, 2], device)
    stop = StoppingCriteriaList(
        [lambda ids, scores: torch.full((2,), ids.shape[1] == 560, device=device)]
    )
    output = qk.generate(model, **inputs, max_new_tokens=10**9, stopping_criteria=stop, **DETAILED)
    expected = forced_logits(model, output.sequences, inputs)
    torch.testing.assert_close(torch.stack(output.logits, 1), expected, atol=1e-3, rtol=0)
    assert cache_of(output).layers[0].keys.stride(1) < 1100 * model.config.head_dim


def forced_logits(model, sequences, inputs):
    """Each step's logits, from one forward pass over the whole text."""
    steps = sequences.shape[1] - inputs["input_ids"].shape[1]
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
    with torch.no_grad():
        return model(
            sequences[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=steps
        ).logits


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("heads", QWEN3_HEADS)
@pytest.mark.parametrize("context", ["short", "long"])
def test_logits_are_as_close_to_fp32_as_transformers_own(device, dtype, heads, context):
    length = 20 if context == "short" else 4200 if device == "cuda" else 200
    model = small_qwen3(
        device, dtype, num_attention_heads=heads[0], num_key_value_heads=heads[1], head_dim=128
    )
    inputs = prompts([length, length - 7], device)
    text = torch.cat([inputs["input_ids"], torch.randint(1, 512, (2, 25), device=device)], 1)
    options = {
        **inputs,
        **DETAILED,
        "max_new_tokens": 25,
        "logits_processor": LogitsProcessorList([Force(text)]),
    }
    outputs = qk.generate(model, **options), model.generate(**options)
    exact = forced_logits(model.float(), text, inputs)
    ours, theirs = ((torch.stack(output.logits, 1) - exact)[:, 1:].abs() for output in outputs)
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= 1.5 * theirs.max()  # a maximum varies that much between equally good runs


def test_a_step_has_the_same_bits_alone_and_in_a_batch(cuda):
    model = small_qwen3(
        cuda, torch.bfloat16, hidden_size=1024, num_attention_heads=16, head_dim=128
    )
    inputs = prompts([300, 170, *[20] * 38], cuda)
    batch = qk.generate(model, **inputs, max_new_tokens=20, **DETAILED)

    # The second sequence alone and unpadded, from the batch's own cache.
    cache = DynamicCache(config=model.config)
    for index, layer in enumerate(cache_of(batch).layers):
        cache.update(layer.keys[1:2, :, 130:299], layer.values[1:2, :, 130:299], index)

    class CopyPrefill(Force):
        def __call__(self, input_ids, scores):
            if input_ids.shape[1] == 170:
                for layer, source in zip(cache.layers, cache_of(batch).layers, strict=True):
                    layer.keys[:, :, 169] = source.keys[1:2, :, 299]
                    layer.values[:, :, 169] = source.values[1:2, :, 299]
            return super().__call__(input_ids, scores)

    text = batch.sequences[1:2, 130:]
    processors = LogitsProcessorList([CopyPrefill(text)])
    mask = torch.ones_like(text[:, :170])
    alone = qk.generate(
        model,
        text[:, :170],
        attention_mask=mask,
        past_key_values=cache,
        logits_processor=processors,
        max_new_tokens=20,
        **DETAILED,
    )
    assert_same_bits(torch.stack(alone.logits[1:])[:, 0], torch.stack(batch.logits[1:])[:, 1])


def test_weights_are_read_in_place_at_each_call(device):
    model, inputs = small_qwen3(device), prompts([5], device)
    before = assert_generates_the_same(model, **inputs, max_new_tokens=8)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.neg_()
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight = torch.nn.Parameter(torch.randn_like(mlp.up_proj.weight))
    assert not torch.equal(assert_generates_the_same(model, **inputs, max_new_tokens=8), before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("where", ["streamer", "step"])
def test_the_model_works_after_an_interruption(device, error, where, monkeypatch):
    model, inputs = small_qwen3(device, torch.bfloat16), prompts([5], device)
    expected = [
        generate(model, **inputs, max_new_tokens=8)
        for generate in (qk.generate, type(model).generate)
    ]
    attributes = {name: set(vars(module)) for name, module in model.named_modules()}

    def fail(*args):
        raise error

    streamer = Recorder()
    with monkeypatch.context() as patch, pytest.raises(error):
        if where == "step":
            patch.setattr(qk._engine.decoder, "gemm_swiglu", fail)
        else:
            streamer.put = lambda tokens: tokens.dim() == 1 and fail()
        qk.generate(model, **inputs, max_new_tokens=8, streamer=streamer)
    assert attributes == {name: set(vars(module)) for name, module in model.named_modules()}
    assert_same_bits(qk.generate(model, **inputs, max_new_tokens=8), expected[0])
    assert_same_bits(model.generate(**inputs, max_new_tokens=8), expected[1])


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "repetition_penalty": 1.1}])
def test_a_row_with_nothing_to_draw_raises(device, options):
    model, inputs = small_qwen3(device, torch.bfloat16), prompts([5, 5], device)
    torch.manual_seed(0)
    first = qk.generate(model, **inputs, max_new_tokens=1, **options)[1, -1]
    with torch.no_grad():
        model.model.embed_tokens.weight[first] = torch.nan
    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match="sequence 1 has no token to draw at step 1"):
        qk.generate(model, **inputs, max_new_tokens=9, **options)


def test_memory(cuda):
    model = small_qwen3(
        cuda,
        torch.bfloat16,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=16,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
    )
    inputs = prompts([64] * 4, cuda)

    def peak(generate, tokens):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        generate(model, **inputs, max_new_tokens=tokens)
        return torch.cuda.max_memory_allocated()

    prefill = peak(type(model).generate, 1)
    cache = 2 * 16 * 4 * 8 * 600 * 128 * 2
    assert peak(qk.generate, 600) <= 1.05 * (prefill + cache)
    held = []
    for _ in range(12):
        qk.generate(model, **inputs, max_new_tokens=3)
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[-1] == held[2], "each call leaves memory behind"


def with_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda *args: None)


def with_adapter(model):
    attention = model.model.layers[0].self_attn
    attention.q_proj = torch.nn.Sequential(attention.q_proj)


def other_model(name, **settings):
    sizes = {
        "vocab_size": 512,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **sizes, **settings)
    )


REFUSED_MODELS = {
    "architecture LlamaForCausalLM": lambda model: other_model("llama"),
    "MoE": lambda model: other_model("qwen3_moe", num_experts=2, num_experts_per_tok=1),
    "sliding-window": lambda model: other_model(
        "qwen3", use_sliding_window=True, max_window_layers=0
    ),
    "quantised weights": lambda model: setattr(
        model.config, "quantization_config", {"quant_method": "fp8"}
    ),
    "offloaded .*lm_head.weight is on meta": lambda model: model.lm_head.to("meta") and None,
    "several dtypes": lambda model: model.model.norm.half() and None,
    "adapters.*q_proj is a": with_adapter,
    "a hook on model.layers.0.mlp": with_hook,
}
REFUSED_OPTIONS = {
    r"beam search \(num_beams=2\)": {"num_beams": 2},
    "assisted generation": {"prompt_lookup_num_tokens": 2},
    "output_hidden_states": {"output_hidden_states": True},
    "cache_implementation='quantized'": {"cache_implementation": "quantized"},
    "the argument labels": {"labels": torch.zeros(1)},
    "synced_gpus": {"synced_gpus": True},
    "right padding": {"attention_mask": torch.tensor([[1, 1, 0]])},
}


@pytest.mark.parametrize("message", [*REFUSED_MODELS, *REFUSED_OPTIONS])
def test_refused_by_name_before_any_work(message):
    model, streamer = small_qwen3("cpu"), Recorder()
    model = REFUSED_MODELS.get(message, copy.copy)(model) or model
    with pytest.raises(NotImplementedError, match=message):
        qk.generate(
            model, torch.ones(1, 3).long(), streamer=streamer, **REFUSED_OPTIONS.get(message, {})
        )
    assert not streamer.events


def test_transformers_own_idle_hooks_are_no_obstacle():
    model, inputs = small_qwen3("cpu"), prompts([3], "cpu")
    model(**inputs, output_hidden_states=True)
    assert_generates_the_same(model, **inputs, max_new_tokens=3)
