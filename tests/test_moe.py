"""Mixture-of-experts models in `generate` and `patch`."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .helpers import HALVES, assert_same_bits
from .models import DETAILED, forced_logits, prompts, small_moe, with_lora
from .package import qk
from .test_patch import assert_forward_has_the_rollouts_bits, assert_near, gradients, labelled
from .test_same_bits import logits_along

pytestmark = pytest.mark.filterwarnings("error:qwen3-kernels")

ADAPTERS = {
    "none": None,
    "attention": {"target_modules": ["q_proj", "o_proj"]},
    "experts": {
        "target_modules": ["v_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
    },
}


def make(device, dtype, adapters="none", **sizes):
    model = small_moe(device, dtype, **sizes)
    return model if ADAPTERS[adapters] is None else with_lora(model, **ADAPTERS[adapters])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"norm_topk_prob": False, "moe_intermediate_size": 44},
        {"mlp_only_layers": [], "decoder_sparse_step": 2, "num_experts_per_tok": 8},
    ],
    ids=["normalised", "unnormalised", "every second"],
)
def test_in_fp32_generate_gives_transformers_text(device, settings):
    model, inputs = small_moe(device, **settings), prompts([17, 1, 40], device)
    ours = qk.generate(model, **inputs, max_new_tokens=8, **DETAILED)
    assert torch.equal(ours.sequences, model.generate(**inputs, max_new_tokens=8))
    assert_near(torch.stack(ours.logits, 1), forced_logits(model, ours.sequences, inputs))


@pytest.mark.parametrize("dtype", HALVES)
def test_the_same_bits_alone_in_a_batch_and_in_any_chunks(device, dtype):
    model, text = small_moe(device, dtype), torch.randint(1, 512, (9, 70), device=device)
    expected = logits_along(model, text, 6)
    assert_same_bits(logits_along(model, text[4:5], 6), expected[4:5])
    assert_same_bits(logits_along(model, text[:2], 6, prefill_chunk_size=5), expected[:2])
    assert_same_bits(logits_along(model, text[:3], 1), expected[:3, -1:])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("adapters", ADAPTERS)
def test_the_training_forward_has_the_rollouts_bits(device, dtype, adapters):
    model, inputs = make(device, dtype, adapters).train(), prompts([130, 3, 40], device)
    assert_forward_has_the_rollouts_bits(qk.patch(model, fp32_logits=True), inputs)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("adapters", ADAPTERS)
def test_in_fp32_the_auxiliary_loss_and_gradients_are_transformers(device, adapters, reentrant):
    model = make(device, torch.float32, adapters, router_aux_loss_coef=0.5).train()
    inputs = labelled([30, 9, 2], device) | {"output_router_logits": True}
    theirs, expected = model(**inputs), gradients(model, **inputs)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    ours, attended = qk.patch(model)(**inputs), inputs["attention_mask"].flatten() != 0
    assert len(ours.router_logits) == 2
    assert_near(*(torch.stack(output.router_logits)[:, attended] for output in (ours, theirs)))
    assert_near((ours.loss, ours.aux_loss), (theirs.loss, theirs.aux_loss))
    assert_near(gradients(model, **inputs), expected)


def test_the_config_can_ask_for_the_auxiliary_loss(device):
    model, inputs = small_moe(device, output_router_logits=True), labelled([12, 5], device)
    expected = model(**inputs).aux_loss
    assert_near(qk.patch(model)(**inputs).aux_loss, expected)
    assert model(**inputs, output_router_logits=False).aux_loss is None
    assert model.generate(**prompts([4], device), max_new_tokens=2).shape == (1, 6)


def test_a_classifier(device):
    model = AutoModelForSequenceClassification.from_config(small_moe("cpu").config).to(device)
    ids = prompts([9, 9], device)["input_ids"]
    expected = model(ids).logits
    assert_near(qk.patch(model)(ids).logits, expected)


def test_a_changed_router_is_followed(device):
    model, inputs = small_moe(device), prompts([12], device)
    router = model.model.layers[2].mlp.gate
    router.top_k, router.norm_topk_prob = 1, False
    ours = qk.generate(model, **inputs, max_new_tokens=3, **DETAILED)
    assert_near(torch.stack(ours.logits, 1), forced_logits(model, ours.sequences, inputs))


def register_experts(block, monkeypatch):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "mine", lambda self, x, *_: x)
    block.experts.config._experts_implementation = "mine"


ALTERED = {
    "a hook on .*mlp.gate": lambda m, _: m.gate.register_forward_hook(lambda *args: None),
    "a hook on .*mlp.experts": lambda m, _: m.experts.register_forward_pre_hook(lambda *_: None),
    "a wrapped forward on .*mlp": lambda m, _: setattr(m, "forward", lambda x: x),
    "Qwen3MoeExperts": lambda m, patch: patch.setattr(type(m.experts), "forward", lambda *_: 0),
    "_apply_gate": lambda m, _: setattr(m.experts, "_apply_gate", torch.relu),
    "act_fn": lambda m, _: setattr(m.experts, "act_fn", torch.nn.GELU()),
    "is_transposed=True": lambda m, _: setattr(m.experts, "is_transposed", True),
    "registered as 'mine'": register_experts,
    "another number of experts": lambda m, _: setattr(m.gate.weight, "data", m.gate.weight[:4]),
}


@pytest.mark.parametrize("message", ALTERED)
def test_an_altered_block_is_refused_by_name(message, monkeypatch):
    model = small_moe("cpu")
    ALTERED[message](model.model.layers[0].mlp, monkeypatch)
    with pytest.raises(NotImplementedError, match=message):
        qk.generate(model, **prompts([3], "cpu"), max_new_tokens=1)
