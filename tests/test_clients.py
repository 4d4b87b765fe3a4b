"""A patched model in the programs that people run."""

import json
import threading

import pytest
import torch
import transformers

from .checkpoints import awq, fp8, write_checkpoints
from .clients import counting_our_steps, tokenizer, train_with_grpo
from .helpers import run_on_two_ranks
from .models import small_moe, small_qwen3
from .package import qk


@pytest.mark.parametrize("kind", ["fp32", "bf16", "lora", "lora with a reference"])
def test_grpo(kind, tmp_path):
    import peft

    model = qk.patch(small_qwen3("cpu", torch.float32 if kind == "fp32" else torch.bfloat16))
    lora = (
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        if "lora" in kind
        else None
    )
    settings = {"beta": 0.1} if "reference" in kind else {}
    with counting_our_steps() as counts:
        _, moved = train_with_grpo(model, tmp_path, lora, **settings)
    assert moved and counts == {"generate": 2, "states": 4 if settings else 2}


@pytest.mark.parametrize(
    ("make", "format", "has_lora"),
    [
        (small_moe, None, False),
        (small_moe, None, True),
        (small_moe, fp8, True),
        (small_qwen3, awq, True),
    ],
    ids=["experts", "experts with lora", "fp8 experts with lora", "awq with lora"],
)
def test_grpo_on_experts_and_packed_weights(make, format, has_lora, tmp_path):
    import peft

    model = qk.patch(make("cpu", torch.bfloat16, head_dim=64))
    if format:
        model = qk.from_pretrained(write_checkpoints(model, tmp_path, format())[0])
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if has_lora else None
    with counting_our_steps() as counts:
        _, moved = train_with_grpo(model, tmp_path / "run", lora)
    assert moved and counts == {"generate": 2, "states": 2}


@pytest.mark.parametrize(
    "settings", [{}, {"packing": True, "max_length": 16}], ids=["padded", "packed"]
)
def test_supervised_training_has_the_same_loss(settings, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    def loss(model):
        config = SFTConfig(
            tmp_path, use_cpu=True, bf16=False, max_steps=2, report_to=[], **settings
        )
        texts = Dataset.from_dict({"text": ["w5 w6 w7 w9", "w8 w20", "w9 w10 w11"] * 4})
        return (
            SFTTrainer(model, config, train_dataset=texts, processing_class=tokenizer())
            .train()
            .training_loss
        )

    with counting_our_steps() as counts:
        assert loss(qk.patch(small_qwen3("cpu"))) == pytest.approx(
            loss(small_qwen3("cpu")), abs=1e-4
        )
    assert counts == {"states": 2}


def test_lm_eval_gives_the_same_at_any_batch_size(tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    def words(most):
        return " ".join(f"w{i}" for i in torch.randint(4, 512, (int(torch.randint(1, most, ())),)))

    lines = [
        {"question": words(40), "choices": [words(4), words(4)], "answer": 0} for _ in range(16)
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "data.jsonl")},
            "cache_dir": str(tmp_path),
        },
        "test_split": "test",
        "doc_to_text": "question",
    }
    scoring = {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    generating = {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["w7 "], "max_gen_toks": 12, "do_sample": False},
    }
    model, results = qk.patch(small_qwen3("cpu", torch.bfloat16)), []
    for size in (1, 16):
        with counting_our_steps() as counts:
            samples = lm_eval.evaluate(
                HFLM(model, tokenizer=tokenizer(), batch_size=size),
                lm_eval.tasks.get_task_dict(
                    [
                        {"task": "scoring", **shared, **scoring},
                        {"task": "generating", **shared, **generating},
                    ],
                    lm_eval.tasks.TaskManager(include_defaults=False),
                ),
                bootstrap_iters=0,
            )["samples"]
        assert counts["generate"] == 16 // size and counts["states"] >= 16 // size
        results.append(
            {task: [sample["resps"] for sample in found] for task, found in samples.items()}
        )
    assert results[0] == results[1]
    assert all(len(set(map(str, found))) > 8 for found in results[0].values())


def test_a_pipeline_and_a_streamer_in_a_thread(device):
    model, words = small_qwen3(device, torch.bfloat16), tokenizer()
    inputs = words("w5 w6 w7", return_tensors="pt").to(device)
    expected = words.decode(qk.generate(model, **inputs, max_new_tokens=9)[0, 3:])
    streamer = transformers.TextIteratorStreamer(words, skip_prompt=True, timeout=60)
    options = {"max_new_tokens": 9, "do_sample": False}
    with counting_our_steps() as counts:
        pipeline = transformers.pipeline(
            "text-generation", qk.patch(model), tokenizer=words, device=device
        )
        answers = pipeline(["w5 w6 w7", "w8"], batch_size=2, return_full_text=False, **options)
        thread = threading.Thread(
            target=model.generate, kwargs={**inputs, **options, "streamer": streamer}
        )
        thread.start()
        assert "".join(streamer) == answers[0][0]["generated_text"].strip() == expected
        thread.join()
    assert counts == {"generate": 2}


def test_ddp_fsdp_and_tensor_parallelism(tmp_path):
    run_on_two_ranks("tests.clients", tmp_path)
