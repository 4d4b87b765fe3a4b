"""A patched model: its forward pass, gradients and adapters, and what it leaves to transformers."""

import copy
import inspect
import io
import warnings

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

from .helpers import HALVES, assert_same_bits
from .models import DETAILED, cache_of, prompts, small_qwen3, with_lora
from .package import qk

# A fall-back fails a test that does not expect it.
pytestmark = pytest.mark.filterwarnings("error:qwen3-kernels")

ADAPTERS = {
    "none": None,
    "all": {},
    "some": {"r": 16, "target_modules": ["v_proj", "up_proj", "down_proj"], "use_rslora": True},
}


def make(device, dtype=torch.bfloat16, adapters="none", **sizes):
    model = small_qwen3(device, dtype, **sizes)
    return model if ADAPTERS[adapters] is None else with_lora(model, **ADAPTERS[adapters])


def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def assert_forward_has_the_rollouts_bits(model, inputs, steps=7):
    rollout = model.generate(**inputs, max_new_tokens=steps, do_sample=True, **DETAILED)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
    logits = model(rollout.sequences[:, :-1], mask, logits_to_keep=steps).logits
    assert logits.requires_grad
    assert_same_bits(logits.detach(), torch.stack(rollout.logits, 1).to(logits.dtype))
    return logits


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("adapters", ADAPTERS)
@pytest.mark.parametrize("sizes", [{}, {"model_type": "qwen2", "head_dim": 128}], ids=["3", "2"])
def test_the_training_forward_has_the_rollouts_bits(device, dtype, adapters, sizes):
    model, inputs = make(device, dtype, adapters, **sizes).train(), prompts([510, 3, 40], device)
    assert assert_forward_has_the_rollouts_bits(qk.patch(model), inputs).dtype == dtype
    qk.patch(model, fp32_logits=True).gradient_checkpointing_enable()
    assert assert_forward_has_the_rollouts_bits(model, inputs).dtype == torch.float32


@pytest.mark.parametrize("adapters", ["none", "all"])
def test_fp32_weights_under_autocast_are_the_cast_weights(device, adapters):
    model, inputs = make(device, torch.float32, adapters), prompts([20, 3], device)
    cast = copy.deepcopy(model)
    for name, weight in cast.named_parameters():
        weight.data = weight if "lora" in name else weight.bfloat16()
    with torch.autocast(device, torch.bfloat16):
        logits = assert_forward_has_the_rollouts_bits(qk.patch(model, fp32_logits=True), inputs)
        actual = model(**inputs).logits
    assert_same_bits(actual.detach(), qk.patch(cast, fp32_logits=True)(**inputs).logits.detach())
    logits.sum().backward()
    assert {weight.grad.dtype for weight in model.parameters() if weight.requires_grad} == {
        torch.float32
    }


def gradients(model, **inputs):
    model.zero_grad()
    model(**inputs).loss.backward()
    return {name: w.grad.double() for name, w in model.named_parameters() if w.requires_grad}


def labelled(lengths, device, padding="left"):
    inputs = prompts(lengths, device)
    if padding == "right":
        inputs = {name: tensor.flip(1) for name, tensor in inputs.items()}
    positions = positions_of(inputs["attention_mask"])
    labels = inputs["input_ids"].where((inputs["attention_mask"] != 0) & (positions > 0), -100)
    return {**inputs, "position_ids": positions, "labels": labels}


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(2, 90), min_size=1, max_size=5),
    padding=st.sampled_from(["left", "right"]),
    adapters=st.sampled_from(list(ADAPTERS)),
    model_type=st.sampled_from(["qwen3", "qwen2", "llama"]),
    reentrant=st.sampled_from([None, False, True]),
)
def test_in_fp32_the_loss_and_gradients_are_transformers(
    device, lengths, padding, adapters, model_type, reentrant
):
    model = make(device, torch.float32, adapters, model_type=model_type).train()
    inputs = labelled(lengths, device, padding)
    loss, expected = model(**inputs).loss, gradients(model, **inputs)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    assert_near(qk.patch(model)(**inputs).loss, loss)
    assert_near(gradients(model, **inputs), expected)


@pytest.mark.parametrize("adapters", ["none", "all"])
@pytest.mark.parametrize("lengths", [[200, 200], [200, 31, 90]], ids=["even", "uneven"])
def test_gradients_are_as_close_to_fp32_as_transformers_own(device, adapters, lengths):
    model, inputs = make(device, torch.bfloat16, adapters), labelled(lengths, device)
    exact, theirs = gradients(copy.deepcopy(model).float(), **inputs), gradients(model, **inputs)
    ours = gradients(qk.patch(model), **inputs)

    def errors(found):
        return torch.stack(
            [(found[name] - exact[name]).norm() / exact[name].norm() for name in exact]
        )

    assert errors(ours).mean() <= errors(theirs).mean()
    assert (
        errors(ours).max() <= 1.5 * errors(theirs).max()
    )  # as it varies between equally good runs


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_rows_are_their_sequences_alone(device, use_cache):
    model, lengths = qk.patch(make(device)), [30, 1, 70, 9]
    ids = torch.randint(1, 512, (1, sum(lengths)), device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    with torch.no_grad():
        alone = torch.cat([model(part).logits for part in ids.split(lengths, 1)], 1)
        assert_same_bits(model(ids, position_ids=positions, use_cache=use_cache).logits, alone)
    model, inputs = (
        make(device, torch.float32),
        {"input_ids": ids, "position_ids": positions, "labels": ids},
    )
    expected = gradients(model, **inputs, use_cache=False)
    assert_near(gradients(qk.patch(model), **inputs, use_cache=use_cache), expected)


def test_a_cache_continues_with_the_same_bits_and_passes_gradients_back(device):
    inputs = prompts([40, 25], device)
    ids, mask = inputs.values()

    def in_two_calls(model):
        positions = positions_of(mask)
        cache = cache_of(model(ids[:, :30], mask[:, :30], positions[:, :30]))
        assert type(cache) is DynamicCache
        return model(ids[:, 30:], mask, positions[:, 30:], cache).logits

    model = qk.patch(make(device))
    assert_same_bits(in_two_calls(model).detach(), model(**inputs).logits[:, 30:].detach())
    model = make(device, torch.float32)
    expected = torch.autograd.grad(in_two_calls(model).square().mean(), [*model.parameters()])
    actual = torch.autograd.grad(
        in_two_calls(qk.patch(model)).square().mean(), [*model.parameters()]
    )
    assert_near(actual, expected)


def test_embeddings_hidden_states_and_tuples(device):
    model, ids = make(device, torch.float32), prompts([9, 9], device)["input_ids"]
    embeddings = model.model.embed_tokens(ids).detach().requires_grad_()
    options = {"inputs_embeds": embeddings, "output_hidden_states": True, "use_cache": False}
    results = []
    for prepare in (qk.unpatch, qk.patch):
        logits, states = prepare(model)(**options, return_dict=False)
        results.append((logits, states, torch.autograd.grad(logits.square().mean(), embeddings)))
    assert_near(*results)


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification"])
def test_the_base_model_and_the_classifier(device, kind):
    model = getattr(transformers, kind).from_config(make("cpu").config).to(device, torch.float32)
    inputs = prompts([30, 7, 12], device)

    def last(**inputs):
        output = model(**inputs)[0].detach()
        return output[:, -1] if output.dim() == 3 else output

    expected = last(**inputs)
    qk.patch(model)
    assert_near(last(**inputs), expected)
    model.bfloat16()
    assert_same_bits(last(input_ids=inputs["input_ids"][1:2, -7:]), last(**inputs)[1:2])


def test_adapters_that_are_disabled_updated_added_and_merged(device):
    theirs, inputs = make(device, torch.float32, "all"), prompts([9, 9], device)
    ours, seen = qk.patch(copy.deepcopy(theirs)), []

    def check():
        rollout = ours.generate(**inputs, max_new_tokens=3, **DETAILED)
        expected = theirs(rollout.sequences[:, :-1]).logits
        assert_near(torch.stack(rollout.logits, 1), expected[:, -3:])
        assert_near(ours(rollout.sequences[:, :-1]).logits, expected)
        seen.append(round(float(expected[0, 0, 0].detach()), 3))

    def both(change):
        for model in (ours, theirs):
            torch.manual_seed(1)
            change(model)
        check()

    def add_another(model):
        config = type(model.peft_config["default"])(
            r=3, target_modules=["k_proj", "o_proj"], init_lora_weights=False
        )
        model.add_adapter("second", config)
        model.base_model.set_adapter(["default", "second"])

    check()
    with ours.disable_adapter(), theirs.disable_adapter():
        check()
    both(lambda model: [w.data.neg_() for n, w in model.named_parameters() if "lora_A" in n])
    both(add_another)
    assert len(set(seen)) == 4
    both(lambda model: model.merge_adapter())
    with ours.disable_adapter(), theirs.disable_adapter():
        check()
    ours, theirs = ours.merge_and_unload(), theirs.merge_and_unload()
    check()


def test_adapters_may_come_after_the_patch_or_without_it(device):
    inputs = prompts([9, 4], device)
    model = with_lora(qk.patch(small_qwen3(device, torch.bfloat16)))
    assert_forward_has_the_rollouts_bits(model, inputs)
    expected = model.generate(**inputs, max_new_tokens=5)
    assert_same_bits(qk.generate(qk.unpatch(model), **inputs, max_new_tokens=5), expected)


def with_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


LEFT_TO_TRANSFORMERS = {
    "a hook on": with_hook,
    "DoraLinearVariant": lambda model: with_lora(model, use_dora=True),
    "lora_dropout": lambda model: with_lora(model, lora_dropout=0.5).train(),
}


@pytest.mark.parametrize("cause", LEFT_TO_TRANSFORMERS)
def test_what_we_cannot_do_runs_in_transformers_with_one_warning(cause):
    model, inputs = LEFT_TO_TRANSFORMERS[cause](make("cpu", torch.float32)), prompts([6, 6], "cpu")

    def run():
        torch.manual_seed(0)
        return model.generate(**inputs, max_new_tokens=4), model(**inputs).logits

    expected = run()
    qk.patch(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_near(run(), expected)
        run()
    assert [cause in str(w.message) for w in caught if "qwen3-kernels" in str(w.message)] == [True]
    with pytest.raises(NotImplementedError, match=cause):
        model.generate(**inputs, max_new_tokens=4, seeds=[1, 2])


def test_calls_that_are_left_to_transformers():
    model, ids = make("cpu", torch.float32), prompts([6], "cpu")["input_ids"]
    sees_all = torch.ones(1, 1, 6, 6, dtype=torch.bool)
    calls = {
        "beam search": lambda: model.generate(ids, max_new_tokens=4, num_beams=2),
        "assist": lambda: model.generate(ids, max_new_tokens=4, assistant_model=model),
        "attention_mask": lambda: model(ids, sees_all).logits,
        "is_causal": lambda: model(ids, is_causal=False).logits,
    }
    expected = {cause: call() for cause, call in calls.items()}
    qk.patch(model)
    for cause, call in calls.items():
        with pytest.warns(UserWarning, match=cause):
            assert_near(call(), expected[cause])
    seen = []
    model.model.norm.register_full_backward_hook(lambda *args: seen.append(1))
    with pytest.warns(UserWarning, match="backward hook"):
        model(ids).logits.sum().backward()
    assert seen


def moved(model):
    device = model.device
    return model.cpu().to(device)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        pickled,
        qk.patch,
        moved,
        lambda model: torch.compile(model, backend="aot_eager"),
    ],
    ids=["copied", "pickled", "patched twice", "moved", "compiled"],
)
def test_a_patched_model_stays_patched(device, change):
    model, inputs = qk.patch(make(device)), prompts([9, 4], device)
    expected = model(**inputs).logits.detach()
    changed = change(model)
    if not {*changed.parameters()} & {*model.parameters()}:
        model.model.norm.weight.data.zero_()
    assert_same_bits(changed(**inputs).logits.detach(), expected)
    assert changed.generate(**inputs, max_new_tokens=2, output_logprobs=True).logprobs.shape == (
        2,
        2,
    )
    changed(**inputs).logits.sum().backward()


def test_a_resized_head_and_a_body_that_was_patched_first(device):
    model = make(device)
    qk.patch(model.model)
    qk.patch(model, fp32_logits=True).resize_token_embeddings(520, mean_resizing=False)
    logits = assert_forward_has_the_rollouts_bits(model, prompts([9, 4], device))
    assert logits.dtype == torch.float32 and logits.shape[2] == 520
    assert not any("forward" in vars(module) for module in qk.unpatch(model).modules())


def test_a_second_derivative_raises():
    model = qk.patch(make("cpu"))
    total = model.model(**prompts([5], "cpu")).last_hidden_state.sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(total, model.model.embed_tokens.weight, create_graph=True)


def test_patch_changes_one_object_and_unpatch_undoes_it(tmp_path):
    model, other, inputs = make("cpu"), make("cpu"), prompts([9, 4], "cpu")
    states = [set(vars(module)) for module in model.modules()]
    expected, signature = model(**inputs).logits.detach(), inspect.signature(model.model.forward)
    assert (
        qk.patch(qk.patch(model)) is model and inspect.signature(model.model.forward) == signature
    )
    assert not torch.equal(model(**inputs).logits, expected)
    assert_same_bits(other(**inputs).logits.detach(), expected)
    for name, saved in {"patched": model, "plain": other}.items():
        saved.save_pretrained(tmp_path / name)
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    assert_same_bits(qk.unpatch(model)(**inputs).logits.detach(), expected)
    assert [set(vars(module)) for module in model.modules()] == states


def test_another_architecture_is_refused_and_unchanged():
    model = small_qwen3("cpu", model_type="gemma")
    states = [set(vars(module)) for module in model.modules()]
    with pytest.raises(NotImplementedError, match="patch does not support the architecture Gemma"):
        qk.patch(model)
    assert [set(vars(module)) for module in model.modules()] == states
