"""Seeds, log-probabilities, penalties, and the memory that many uneven answers take."""

import gc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LogitsProcessorList, StoppingCriteriaList

from . import reference
from .helpers import HALVES, assert_same_bits, peak_bytes
from .models import DETAILED, Recorder, prompts, small_qwen3
from .package import qk

ENDS = list(range(1, 26))  # so that an answer has about 20 tokens
SAMPLED = {"do_sample": True, "top_k": 0, "max_new_tokens": 60, "eos_token_id": ENDS}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.4}
# 8 KB of cache for each token in each layer, so that the cache is most of the memory.
WIDE_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}


def answers(model, inputs, **options):
    """Each row's tokens up to its end, with their log-probabilities' bits."""
    output = qk.generate(model, **inputs, **SAMPLED | options, output_logprobs=True)
    tokens = output.sequences[:, inputs["input_ids"].shape[1] :]
    assert output.logprobs.shape == tokens.shape and output.logprobs.dtype == torch.float32
    found = []
    for row, bits in zip(tokens.tolist(), output.logprobs.view(torch.int32).tolist(), strict=True):
        end = next((i + 1 for i, token in enumerate(row) if token in ENDS), len(row))
        assert not any(row[end:]) and not any(bits[end:])
        found.append((row[:end], bits[:end]))
    return found


def rows_of(inputs, rows):
    first = int(inputs["attention_mask"][rows].argmax(1).min())
    return {name: tensor[rows, first:] for name, tensor in inputs.items()}


@pytest.mark.parametrize("dtype", HALVES)
@settings(max_examples=6)
@given(
    lengths=st.lists(st.integers(1, 140), min_size=1, max_size=4),
    copies=st.integers(1, 8),
    options=st.sampled_from(
        [{}, {"top_p": 0.9, "temperature": 0.8}, {"top_k": 20, "min_new_tokens": 9, **PENALTIES}]
    ),
)
def test_a_row_depends_only_on_its_prompt_and_its_seed(device, dtype, lengths, copies, options):
    model, inputs = small_qwen3(device, dtype), prompts(lengths, device)
    seeds = torch.randint(2**62, (len(lengths) * copies,))
    shared = answers(model, inputs, seeds=seeds, num_return_sequences=copies, **options)
    order = torch.randperm(len(seeds))
    for rows in (order, order[:3], order[-1:]):
        actual = answers(model, rows_of(inputs, rows // copies), seeds=seeds[rows], **options)
        assert actual == [shared[row] for row in rows]


def test_hundreds_of_rows_in_a_cache_of_many_allocations(cuda):
    model = small_qwen3(cuda, torch.bfloat16, num_hidden_layers=8, **WIDE_HEADS)
    inputs = prompts(torch.randint(100, 1000, (32,)).tolist(), cuda)
    shared = answers(model, inputs, seeds=range(256), num_return_sequences=8)
    assert len({tuple(tokens) for tokens, _ in shared}) > 200
    for row in range(0, 256, 17):
        assert answers(model, rows_of(inputs, [row // 8]), seeds=[row]) == [shared[row]]


def test_tokens_and_logprobs_follow_from_the_logits_and_the_seed(device):
    model, inputs = small_qwen3(device, torch.bfloat16), prompts([7, 3], device)
    filters, seeds = {"temperature": 0.7, "top_k": 30, "top_p": 0.9}, [5, 2**64 - 1]
    options = {"do_sample": True, "max_new_tokens": 8, "output_logprobs": True, **filters}
    output = qk.generate(model, **inputs, **options, seeds=seeds, **DETAILED)
    for step, logits in enumerate(output.logits):
        for row, seed in enumerate(seeds):
            probs, token = (
                reference.distribution(logits[row], **filters),
                output.sequences[row, 7 + step],
            )
            assert token == reference.draw(probs, seed, step)
            assert abs(output.logprobs[row, step] - probs[token].log()) < 1e-5
    plain = qk.generate(model, **inputs, **options, seeds=np.array(seeds, dtype=np.uint64))
    assert list(plain.keys()) == ["sequences", "logprobs"]
    assert_same_bits(plain.logprobs, output.logprobs)


def plain_penalties(inputs, least_tokens):
    def process(ids, scores):
        mask, scores = inputs["attention_mask"], scores.double()
        for row, text in enumerate(ids):
            answer = text[mask.shape[1] :]
            seen = torch.cat([text[: mask.shape[1]][mask[row] != 0], answer]).unique()
            old, factor = scores[row, seen], PENALTIES["repetition_penalty"]
            scores[row, seen] = torch.where(old < 0, old * factor, old / factor)
            counts = answer.bincount(minlength=scores.shape[1])
            scores[row] -= counts * PENALTIES["frequency_penalty"]
            scores[row] -= (counts > 0) * PENALTIES["presence_penalty"]
            if len(answer) < least_tokens:
                scores[row, ENDS] = -torch.inf
        return scores.float()

    return LogitsProcessorList([process])


@pytest.mark.parametrize("source", ["arguments", "config", "beside a processor"])
def test_penalties_match_a_plain_processor(device, source):
    model, inputs = small_qwen3(device, torch.bfloat16, vocab_size=64), prompts([30, 4, 9], device)
    inputs["input_ids"] %= 64
    options = {**inputs, **SAMPLED, "seeds": [1, 2, 3], "temperature": 0.5, "output_logprobs": True}
    expected = qk.generate(model, **options, logits_processor=plain_penalties(inputs, 50))
    if source == "config":
        vars(model.generation_config).update(PENALTIES)
    else:
        options.update(PENALTIES)
    if source == "beside a processor":
        options["logits_processor"] = LogitsProcessorList([lambda ids, scores: scores])
    actual = qk.generate(model, **options, min_new_tokens=50)
    assert_same_bits(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logprobs, expected.logprobs, atol=2e-5, rtol=0)


def test_callbacks_see_the_whole_batch_after_rows_have_ended(device):
    model, inputs = small_qwen3(device, torch.bfloat16), prompts([6] * 12, device)
    options, seen, streamer = {**inputs, **SAMPLED, "seeds": range(12)}, [], Recorder()
    expected = qk.generate(model, **options)
    expected[0, 8:] = 0

    def process(ids, scores):
        assert scores.shape == (12, 512)
        seen.append(ids)
        return scores

    def stop_the_first(ids, scores):
        seen.append(ids)
        return (torch.arange(12, device=device) == 0) & (ids.shape[1] == 8)

    text = qk.generate(
        model,
        **options,
        streamer=streamer,
        logits_processor=LogitsProcessorList([process]),
        stopping_criteria=StoppingCriteriaList([stop_the_first]),
    )
    assert_same_bits(text, expected[:, : text.shape[1]])
    assert len(seen) == 2 * (text.shape[1] - 6) and (text[:, -1] == 0).sum() > 8
    for ids in seen:
        assert_same_bits(ids, text[:, : ids.shape[1]])
    assert [tokens for _, tokens in streamer.events[1:-1]] == text[:, 6:].T.tolist()


def test_each_token_is_computed_once_and_none_after_a_rows_end(monkeypatch):
    model, inputs = small_qwen3("cpu", torch.bfloat16), prompts([50, 20], "cpu")
    inputs, counts, step = rows_of(inputs, [0, 1, 0]), [], qk._engine.layer.Kernels
    product = step.swiglu
    monkeypatch.setattr(step, "swiglu", lambda *args: counts.append(len(args[2])) or product(*args))
    found = answers(model, inputs, seeds=range(12), num_return_sequences=4)
    assert sum(counts) == 2 * (50 + 20 + sum(len(tokens) - 1 for tokens, _ in found))


@pytest.mark.parametrize(
    "wrong",
    [
        *({"seeds": s} for s in (7, [1], [1, 2, 3], [1, 2.0], [1, 2**64], [True, False], "ab")),
        {"seeds": torch.zeros(2)},
        {"seeds": torch.zeros(2, 1).long()},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": "1"},
    ],
    ids=str,
)
def test_wrong_seeds_and_penalties_are_refused_before_any_work(wrong):
    streamer, options = Recorder(), {**prompts([3], "cpu"), **SAMPLED, "num_return_sequences": 2}
    with pytest.raises(ValueError, match=next(iter(wrong))):
        qk.generate(small_qwen3("cpu"), **options, **wrong, streamer=streamer)
    assert not streamer.events


def test_memory_follows_the_tokens_that_are_still_needed(cuda):
    model = small_qwen3(cuda, torch.bfloat16, num_hidden_layers=16, **WIDE_HEADS)
    inputs, lengths = prompts([1000] * 4, cuda), torch.tensor([400] + [20] * 63, device=cuda)
    stop = StoppingCriteriaList([lambda ids, scores: ids.shape[1] - 1000 >= lengths])
    options = {**SAMPLED, "max_new_tokens": 1000, "min_new_tokens": 1000, "stopping_criteria": stop}
    peak = peak_bytes(lambda: qk.generate(model, **inputs, **options, num_return_sequences=16))
    # Prompts for every row would take 8.4 GB, and answers as long as the longest 3.4 GB.
    assert peak < 1.2e9


def test_short_answers_under_a_high_limit(cuda):
    """The cache, the vocabulary and the activations are Qwen3-0.6B's."""
    sizes = {"num_hidden_layers": 28, "vocab_size": 151936, "intermediate_size": 3072}
    model = small_qwen3(cuda, torch.bfloat16, **WIDE_HEADS | sizes | {"num_key_value_heads": 8})
    stop = StoppingCriteriaList([lambda ids, scores: torch.full((512,), ids.shape[1] == 20)])
    options = {**prompts([16] * 512, cuda), "max_new_tokens": 1000, "stopping_criteria": stop}
    assert peak_bytes(lambda: qk.generate(model, **options)) < 2e9


@pytest.fixture
def cap_memory(cuda):
    def cap(spare_bytes):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + spare_bytes
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_running_out_of_memory(cuda, cap_memory):
    model = small_qwen3(cuda, torch.bfloat16, num_hidden_layers=16, **WIDE_HEADS)
    inputs = prompts([10] * 64, cuda)
    expected = qk.generate(model, **inputs, max_new_tokens=5)
    cap_memory(500 << 20)
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError, match=r"when [1-9]\d\d\d tokens had fitted") as kept:
        qk.generate(model, **inputs, max_new_tokens=1000)
    assert kept.traceback and torch.cuda.memory_allocated() - before < 20 << 20
    assert_same_bits(qk.generate(model, **inputs, max_new_tokens=5), expected)


@pytest.mark.parametrize("returns_cache", [False, True])
def test_a_memory_cap_under_which_transformers_works(cuda, cap_memory, returns_cache):
    model = small_qwen3(cuda, torch.bfloat16, num_hidden_layers=16, **WIDE_HEADS)
    options = {
        **prompts([400] * 16, cuda),
        "max_new_tokens": 9,
        "return_dict_in_generate": returns_cache,
    }
    cap_memory(8 << 30)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    model.generate(**options)
    cap_memory(torch.cuda.max_memory_reserved() - before)
    model.generate(**options)
    output = qk.generate(model, **options)
    assert (output.sequences if returns_cache else output).shape == (16, 409)
