"""A patched model in training, beside the same model unpatched."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
import torch
import trl
from datasets import Dataset
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TrainerCallback

from tests.models import word_tokenizer
from tests.package import qk

from .models import VOCABULARY, random_model
from .timer import OURS, Point, time_whole_calls

PEER = "transformers"


def _peak_gigabytes(call: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() / 1e9


def _forward_and_backward(size: str, model: Any) -> Point:
    ids = torch.randint(1, VOCABULARY, (4, 2048), device="cuda")

    def step(prepare: Callable[[Any], Any]) -> None:
        prepare(model)(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    calls = {OURS: partial(step, qk.patch), PEER: partial(step, qk.unpatch)}
    times = time_whole_calls(calls, rounds=3)
    notes = {"peak GB": _peak_gigabytes(calls[OURS]), "peer's GB": _peak_gigabytes(calls[PEER])}
    return Point("Forward and backward", {"model": size, "tokens": "4 x 2,048"}, times, notes)


def _rollouts_with_lora(size: str, model: Any) -> Point:
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=16, target_modules="all-linear", init_lora_weights=False
    )
    adapted = qk.patch(peft.get_peft_model(model, config))
    ids = torch.randint(1, VOCABULARY, (64, 256), device="cuda")
    sampled = {"do_sample": True, "top_k": 0, "eos_token_id": VOCABULARY, "pad_token_id": 0}
    rollouts = partial(adapted.generate, input_ids=ids, max_new_tokens=256, **sampled)
    calls = {OURS: rollouts, "without LoRA": adapted.disable_adapter()(rollouts)}
    times = time_whole_calls(calls, rounds=1)
    case: dict[str, str | int] = {"model": size, "batch": 64, "tokens": "256 + 256"}
    return Point("Rollouts with rank-16 LoRA", case, times)


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def _grpo_step(prepare: Callable[[Any], Any]) -> float:
    """The second step, on 8 prompts of 128 tokens."""
    texts = [" ".join(f"w{i}" for i in row) for row in torch.randint(4, 512, (16, 128)).tolist()]
    sizes = {"per_device_train_batch_size": 64, "num_generations": 8, "max_completion_length": 256}
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    # cuDNN would compile for each length of the peer's rollouts.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with tempfile.TemporaryDirectory() as folder, sdpa_kernel(backends):
        trl.GRPOTrainer(
            prepare(random_model("0.6B")),
            lambda completion_ids, **rest: [sum(ids) % 7 / 7 for ids in completion_ids],
            trl.GRPOConfig(folder, max_steps=2, **sizes, **quiet),
            Dataset.from_dict({"prompt": texts}),
            processing_class=word_tokenizer(pad_token="w0", eos_token="w3", padding_side="left"),
            callbacks=[clock := _Clock()],
        ).train()
    return (clock.ends[1] - clock.ends[0]) * 1e6


def run() -> Iterator[Point]:
    # Unpatched, the larger model needs this much.
    sizes = ["0.6B", "8B"] if torch.cuda.get_device_properties().total_memory > 110e9 else ["0.6B"]
    for measure in (_forward_and_backward, _rollouts_with_lora):
        yield from (measure(size, random_model(size)) for size in sizes)
    times = {OURS: _grpo_step(qk.patch), PEER: _grpo_step(qk.unpatch)}
    yield Point("A GRPO step in TRL", {"model": "0.6B", "answers": "64 of 256"}, times)
