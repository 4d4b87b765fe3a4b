"""generate beside model.generate."""

import copy
import functools
import gc

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from .helpers import FLOATS, HALVES, assert_same_bits
from .models import (
    DETAILED,
    Force,
    Recorder,
    cache_of,
    forced_logits,
    prompts,
    small_qwen3,
)
from .package import qk
from .test_attention import QWEN3_HEADS

# How far rounding moves these models' logits and keys, whose spread is about 1.
ROUNDING = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.16}


@pytest.fixture(params=FLOATS, ids=str)
def dtype(request):
    return request.param


def generate_in_fp32(model, ours, *args, **kwargs):
    """model.generate, where a tie to within the model's rounding goes to the token in `ours`."""

    def break_ties(ids, scores):
        token = ours[:, ids.shape[1] :][:, :1].clamp(0, scores.shape[1] - 1)
        return scores.scatter_add(1, token, scores.new_full(token.shape, ROUNDING[model.dtype]))

    if "inputs_embeds" in kwargs:
        kwargs["inputs_embeds"] = kwargs["inputs_embeds"].float()
    processors = LogitsProcessorList([*kwargs.pop("logits_processor", []), break_ties])
    exact = copy.deepcopy(model).float()
    return type(model).generate(exact, *args, **kwargs, logits_processor=processors)


def assert_generates_the_same(model, *args, **kwargs):
    ours = qk.generate(model, *args, **kwargs)
    assert_same_bits(ours, generate_in_fp32(model, ours, *args, **kwargs))
    return ours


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
def test_the_same_tokens_as_transformers(device, dtype, options):
    assert_generates_the_same(small_qwen3(device, dtype), **prompts([9, 3, 1], device), **options)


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
        {"model_type": "qwen2"},
        {"model_type": "llama", "num_attention_heads": 8, "head_dim": 16},
        {"head_dim": 160, "hidden_size": 100, "intermediate_size": 75},
    ],
    ids=["bias", "yarn", "linear", "dynamic", "qwen2", "llama", "odd sizes"],
)
def test_model_settings(device, dtype, settings):
    assert_generates_the_same(
        small_qwen3(device, dtype, **settings), **prompts([9, 4], device), max_new_tokens=16
    )


def test_ways_to_give_the_prompt(device, dtype):
    model, inputs = small_qwen3(device, dtype), prompts([6, 6], device)
    ids = inputs["input_ids"]
    model.generation_config.update(
        max_new_tokens=9, cache_implementation="static", disable_compile=True
    )
    assert assert_generates_the_same(model, ids).shape == (2, 15)
    assert_generates_the_same(
        model, ids.int(), position_ids=torch.arange(6, device=device)[None] * 2
    )
    assert_generates_the_same(model, inputs_embeds=model.model.embed_tokens(ids))
    assert_generates_the_same(model, ids.repeat_interleave(2, 1)[:, ::2])
    with torch.inference_mode():
        assert_generates_the_same(model, **inputs)


def test_a_mask_with_holes(device, dtype):
    model, inputs = small_qwen3(device, dtype), prompts([9, 9, 5], device)
    inputs["attention_mask"][0, 2:5] = inputs["attention_mask"][2, 7] = 0
    assert_generates_the_same(model, **inputs, max_new_tokens=9)


def test_as_the_models_own_generate(device):
    model, inputs = small_qwen3(device, torch.bfloat16), prompts([5, 3], device)
    expected = qk.generate(model, **inputs, max_new_tokens=5)
    with pytest.raises(NotImplementedError, match="custom_generate"):
        model.generate(**inputs, max_new_tokens=5, custom_generate=qk.generate)
    model.generate = functools.partial(qk.generate, model)
    assert_same_bits(model.generate(**inputs, max_new_tokens=5), expected)


@pytest.mark.parametrize("pad", [-1, 512])
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.001}])
def test_a_pad_token_outside_the_vocabulary(device, dtype, pad, options):
    model, inputs = small_qwen3(device, dtype), prompts([5, 5], device)
    free = qk.generate(model, **inputs, max_new_tokens=4, **options)
    ends = {"eos_token_id": [int(free[0, 6]), int(free[1, 7])], "pad_token_id": pad}
    text = assert_generates_the_same(model, **inputs, **ends, **options, max_new_tokens=9)
    assert text.shape == (2, 8) and text[0, 7] == pad


def assert_caches_agree(actual, expected, mask):
    """Outside the padding, which nothing attends to."""
    assert type(actual) is type(expected) and actual.get_seq_length() == expected.get_seq_length()
    for got, wanted in zip(actual.layers, expected.layers, strict=True):
        attended = torch.nn.functional.pad(mask, (0, got.keys.shape[2] - mask.shape[1]), value=1)
        for ours, theirs in ((got.keys, wanted.keys), (got.values, wanted.values)):
            theirs = theirs * attended[:, None, :, None]
            torch.testing.assert_close(ours.float(), theirs, atol=2 * ROUNDING[ours.dtype], rtol=0)


def test_a_static_cache_is_returned_as_one(device, dtype):
    model, inputs = small_qwen3(device, dtype), prompts([5, 8], device)
    model.generation_config.update(
        max_new_tokens=6, cache_implementation="static", disable_compile=True
    )
    ours = qk.generate(model, **inputs, return_dict_in_generate=True)
    theirs = generate_in_fp32(model, ours.sequences, **inputs, return_dict_in_generate=True)
    assert_caches_agree(cache_of(ours), cache_of(theirs), inputs["attention_mask"])
    model.generation_config.update(cache_implementation=None, use_cache=False)
    assert cache_of(qk.generate(model, **inputs, return_dict_in_generate=True)) is None


def test_ends_and_streaming(device, dtype):
    model, inputs = small_qwen3(device, dtype), prompts([5, 8], device)
    free = qk.generate(model, **inputs, max_new_tokens=30)
    options = {
        "max_new_tokens": 30,
        "eos_token_id": [int(free[0, 11]), int(free[1, 17])],
        "pad_token_id": 7,
    }
    ours, theirs = Recorder(), Recorder()
    detailed = {**inputs, **options, "return_dict_in_generate": True}
    actual = qk.generate(model, **detailed, streamer=ours)
    expected = generate_in_fp32(model, actual.sequences, **detailed, streamer=theirs)
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    assert_same_bits(actual.sequences, expected.sequences)
    assert expected.sequences.shape[1] < 20 and (expected.sequences[:, -1] == 7).any()
    assert ours.events == theirs.events
    assert_same_bits(qk.generate(model, **inputs, **options), actual.sequences)
    assert_caches_agree(cache_of(actual), cache_of(expected), inputs["attention_mask"])
    assert_generates_the_same(model, **inputs, **options, min_new_tokens=12)


def test_stopping_criteria_and_stop_strings(device, dtype):
    model, inputs, lengths = small_qwen3(device, dtype), prompts([5, 8], device), []

    def criterion(input_ids, scores, **kwargs):
        lengths.append(input_ids.shape[1])
        return input_ids.shape[1] >= torch.tensor([11, 14], device=device)

    options = {"max_new_tokens": 30, "eos_token_id": 1, **inputs}
    text = qk.generate(model, **options, stopping_criteria=StoppingCriteriaList([criterion]))
    assert lengths == list(range(9, 15))
    assert_generates_the_same(model, **options, stopping_criteria=StoppingCriteriaList([criterion]))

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


def test_a_conversation_continues_from_its_cache(device, dtype):
    model, ids = small_qwen3(device, dtype), prompts([6], device)["input_ids"]
    cache = DynamicCache(config=model.config)
    for generate in (qk.generate, type(model).generate, qk.generate):
        mask = torch.ones_like(ids)
        text = generate(model, ids, attention_mask=mask, max_new_tokens=8, past_key_values=cache)
        assert_same_bits(text, generate_in_fp32(model, text, ids, max_new_tokens=8))
        assert cache.get_seq_length() == text.shape[1] - 1
        ids = torch.cat([text, ids[:, :3]], 1)


def test_one_cached_prefix_and_questions_of_unequal_length(device, dtype):
    model, prefix = small_qwen3(device, dtype), prompts([20], device)["input_ids"]
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(prefix, past_key_values=cache)
    cache.batch_repeat_interleave(3)
    questions = prompts([7, 2, 4], device)
    inputs = {
        "input_ids": torch.cat([prefix.expand(3, -1), questions["input_ids"]], 1),
        "attention_mask": torch.nn.functional.pad(questions["attention_mask"], (20, 0), value=1),
        "max_new_tokens": 8,
    }
    text = qk.generate(model, **inputs, past_key_values=cache)
    assert_same_bits(text, generate_in_fp32(model, text, **inputs))


def test_the_cache_grows_only_as_needed(device, dtype):
    model, inputs = small_qwen3(device, dtype), prompts([5, 2], device)
    stop = StoppingCriteriaList(
        [lambda ids, scores: torch.full((2,), ids.shape[1] == 560, device=device)]
    )
    output = qk.generate(model, **inputs, max_new_tokens=10**9, stopping_criteria=stop, **DETAILED)
    expected = forced_logits(model.float(), output.sequences, inputs)
    torch.testing.assert_close(
        torch.stack(output.logits, 1), expected, atol=2 * ROUNDING[dtype], rtol=0
    )
    assert cache_of(output).layers[0].keys.stride(1) < 1100 * model.config.head_dim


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
    ours, theirs = ((torch.stack(output.logits, 1) - exact).abs() for output in outputs)
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= 1.5 * theirs.max()  # a maximum varies that much between equally good runs


def test_weights_are_read_in_place_at_each_call(device, dtype):
    model, inputs = small_qwen3(device, dtype), prompts([5], device)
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
            patch.setattr(qk._engine.layer.Kernels, "product", fail)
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
    "architecture GemmaForCausalLM": lambda model: other_model("gemma"),
    "architecture MixtralForCausalLM": lambda model: other_model("mixtral"),
    "sliding-window": lambda model: other_model(
        "qwen3", use_sliding_window=True, max_window_layers=0
    ),
    r"quantised weights \(awq\)": lambda model: setattr(
        model.config, "quantization_config", {"quant_method": "awq"}
    ),
    "offloaded .*lm_head.weight is on meta": lambda model: model.lm_head.to("meta") and None,
    "several dtypes": lambda model: model.model.norm.half() and None,
    "adapters.*q_proj is a": with_adapter,
    "a hook on model.layers.0.mlp": with_hook,
}
REFUSED_OPTIONS = {
    r"beam search \(num_beams=2\)": {"num_beams": 2, "streamer": None},
    "assisted generation": {"prompt_lookup_num_tokens": 2},
    "output_hidden_states": {"output_hidden_states": True},
    "cache_implementation='quantized'": {"cache_implementation": "quantized"},
    "the argument labels": {"labels": torch.zeros(1)},
    "synced_gpus": {"synced_gpus": True},
}


@pytest.mark.parametrize("message", [*REFUSED_MODELS, *REFUSED_OPTIONS])
def test_refused_by_name_before_any_work(message):
    model, streamer = small_qwen3("cpu"), Recorder()
    model = REFUSED_MODELS.get(message, copy.copy)(model) or model
    options = {"streamer": streamer, **REFUSED_OPTIONS.get(message, {})}
    with pytest.raises(NotImplementedError, match=message):
        qk.generate(model, torch.ones(1, 3).long(), **options)
    assert not streamer.events


REJECTED_BY_BOTH = {
    "max_tokens": {"max_tokens": 3},
    "token_type_ids": {"token_type_ids": torch.zeros(1, 3)},
    "cache_implementation": {"cache_implementation": "statik"},
    "[Cc]ache": {"past_key_values": ((torch.zeros(1),) * 2,)},
    "streamer": {"num_beams": 2, "streamer": Recorder()},
    "tokenizer": {"token_healing": True},
    "num_return_sequences": {"num_return_sequences": 2},
}


@pytest.mark.parametrize("message", REJECTED_BY_BOTH)
def test_what_transformers_rejects_is_not_sent_to_it(message):
    model = small_qwen3("cpu")
    for generate in (type(model).generate, qk.generate):
        with pytest.raises(ValueError, match=message) as raised:
            generate(model, torch.ones(1, 3).long(), max_new_tokens=2, **REJECTED_BY_BOTH[message])
        assert "use model.generate" not in str(raised.value)


def test_settings_come_from_where_transformers_takes_them():
    model, inputs = small_qwen3("cpu"), prompts([3], "cpu")
    model.generation_config.update(
        max_new_tokens=9, repetition_penalty=0.2, do_sample=True, top_k=1
    )
    for options in ({}, {"repetition_penalty": None}, {"num_return_sequences": 2, "max_length": 5}):
        assert_generates_the_same(model, **inputs, **options)
    model.config.top_p = 0.5
    with pytest.raises(ValueError, match="model configuration"):
        qk.generate(model, **inputs)


BAD_PROMPTS = {
    "from 0 to 511, got 512": {"input_ids": torch.tensor([[1, 512]])},
    "prefill_chunk_size must be at least 1": {"prefill_chunk_size": -1},
    "must be integers": {"input_ids": torch.ones(1, 2)},
    "got 0 rows": {"input_ids": torch.ones(0, 2).long()},
    "leaves row 1 no new token": {"attention_mask": torch.tensor([[1, 1], [0, 0]])},
    "attention_mask must cover": {"attention_mask": torch.tensor([[0, 1, 1]] * 2)},
    "position_ids must cover": {"position_ids": torch.zeros(3, 2).long()},
    "the cache must have 2 layers": {"past_key_values": DynamicCache([torch.ones(2, 1, 2, 1, 32)])},
}


@pytest.mark.parametrize("message", BAD_PROMPTS)
def test_a_bad_prompt_is_named(message):
    inputs = {"input_ids": torch.ones(2, 2).long(), **BAD_PROMPTS[message]}
    with pytest.raises((ValueError, IndexError), match=message):
        qk.generate(small_qwen3("cpu"), **inputs, max_new_tokens=2)


def test_transformers_own_idle_hooks_are_no_obstacle():
    model, inputs = small_qwen3("cpu"), prompts([3], "cpu")
    model(**inputs, output_hidden_states=True)
    assert_generates_the_same(model, **inputs, max_new_tokens=3)
