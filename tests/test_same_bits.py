"""A token's logits depend only on the weights and the tokens up to it."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache, LogitsProcessorList

from .helpers import HALVES, assert_same_bits
from .launches import HOPPER, kernels_run
from .models import DETAILED, Force, prompts, small_qwen3
from .package import qk

STEPS = 6


@pytest.fixture(params=HALVES, ids=str)
def model(request, device):
    wide = {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 8,
        "head_dim": 128,
    }
    return small_qwen3(device, request.param, **wide if device == "cuda" else {})


def logits_along(model, text, steps, mask=None, **options):
    """For the last `steps` tokens of `text`: the first from a prefill, and the others decoded."""
    prompt = text[:, :-steps]
    output = qk.generate(
        model,
        prompt,
        attention_mask=torch.ones_like(prompt) if mask is None else mask,
        max_new_tokens=steps,
        logits_processor=LogitsProcessorList([Force(text)]),
        **DETAILED,
        **options,
    )
    return torch.stack(output.logits, 1)


def random_text(length, device):
    return torch.randint(1, 512, (1, length), device=device)


@settings(max_examples=10)
@given(
    lengths=st.lists(st.integers(1, 150), min_size=2, max_size=6),
    padding=st.sampled_from(["left", "right", "anywhere"]),
    chunk=st.sampled_from([None, 1, 7, 64]),
)
def test_alone_and_in_a_batch_with_any_padding_and_chunks(model, lengths, padding, chunk):
    mask = prompts(lengths, model.device)["attention_mask"]
    if padding == "right":
        mask = mask.flip(1)
    elif padding == "anywhere":
        mask = mask.gather(1, torch.rand(mask.shape, device=model.device).argsort())
    text = torch.randint(1, 512, (len(mask), mask.shape[1] + STEPS), device=model.device)
    together = logits_along(model, text, STEPS, mask, prefill_chunk_size=chunk)
    for row, attended in enumerate(torch.nn.functional.pad(mask, (0, STEPS), value=1)):
        assert_same_bits(
            logits_along(model, text[row, attended != 0][None], STEPS)[0], together[row]
        )


def test_in_a_large_batch(model):
    rows = 300 if model.device.type == "cuda" else 70
    inputs = prompts([300, *torch.randint(1, 30, (rows,)).tolist()], model.device)
    together = qk.generate(model, **inputs, max_new_tokens=STEPS, **DETAILED)
    for row in (0, 1, rows):
        text = together.sequences[row, None, -STEPS - inputs["attention_mask"][row].sum() :]
        assert_same_bits(logits_along(model, text, STEPS)[0], torch.stack(together.logits, 1)[row])


@pytest.mark.parametrize("boundary", [8, 64, 128, 512, 1024, 8192, 39936])
def test_a_decode_step_and_a_prefill_across_pages_tiles_spans_and_chunks(model, boundary):
    if model.device.type == "cpu" and boundary > 1024:
        pytest.skip("too long for a CPU")
    steps = 70 if boundary > 8192 else STEPS
    text = random_text(boundary - 3 + steps, model.device)
    decoded = logits_along(model, text, steps)
    for step in (*range(1, STEPS), steps - 1):
        prefilled = logits_along(model, text[:, : boundary - 2 + step], 1)
        assert_same_bits(prefilled[0, 0], decoded[0, step])


def test_from_a_continued_cache(model):
    text, cache = random_text(700, model.device), DynamicCache(config=model.config)
    for length in (100, 101 + STEPS, 530, 700):
        so_far = text[:, :length]
        continued = logits_along(model, so_far, STEPS, past_key_values=cache)
        assert_same_bits(continued, logits_along(model, so_far, STEPS))


def test_from_embeddings_and_from_another_thread_count(model):
    inputs = prompts([40, 9], model.device)
    expected = qk.generate(model, **inputs, max_new_tokens=STEPS, **DETAILED).logits
    inputs["inputs_embeds"] = model.model.embed_tokens(inputs.pop("input_ids"))
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        actual = qk.generate(
            copy.deepcopy(model), **inputs, max_new_tokens=STEPS, **DETAILED
        ).logits
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(torch.stack(actual), torch.stack(expected))


@pytest.mark.parametrize("dtype", HALVES)
def test_only_our_kernels_multiply_and_attend(cuda, dtype):
    if torch.cuda.get_device_capability()[0] == 10:
        pytest.skip("large products are torch's on this GPU")
    model, inputs = small_qwen3(cuda, dtype, head_dim=128), prompts([300, 20], cuda)
    options = {"max_new_tokens": 5, "repetition_penalty": 1.1, "do_sample": True}
    names = kernels_run(lambda: qk.generate(model, **inputs, **options))

    def count(part):
        return sum(part in name and "qk::" in name for name in names)

    assert count("prefill_attention_sm90<" if HOPPER else "prefill_attention<") == 2
    assert count("decode_attention") == 2 * 4
    assert count("gemm") >= (2 * 4 + 1) * 5
