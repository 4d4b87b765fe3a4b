"""A few steps of GRPO in TRL on a patched model, which is rewarded for short, right sums."""

import argparse
import tempfile
from typing import Any

import qwen3_kernels as qk
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer


def reward(completions: list[Any], answer: list[str], **rest: Any) -> list[float]:
    texts = [messages[0]["content"] for messages in completions]
    return [(right in text) - len(text) / 500 for text, right in zip(texts, answer, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run rl", description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="Qwen/Qwen3-0.6B", help="a Hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save", help="a folder for the trained model")
    options = parser.parse_args()

    sums = [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
        for a, b in torch.randint(100, (256, 2)).tolist()
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=options.steps,
            max_completion_length=32,
            chat_template_kwargs={"enable_thinking": False},
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = GRPOTrainer(
            qk.patch(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)),
            reward,
            config,
            Dataset.from_list(sums),
            processing_class=AutoTokenizer.from_pretrained(options.model, padding_side="left"),
        )
        trainer.train()
    if options.save:
        trainer.save_model(options.save)


if __name__ == "__main__":
    main()
