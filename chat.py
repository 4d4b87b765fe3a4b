"""A chat in the terminal that streams from a Qwen3 model through qk.generate."""

import argparse
import sys

import qwen3_kernels as qk
import torch
from transformers import AutoTokenizer, TextStreamer


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run chat", description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="Qwen/Qwen3-0.6B", help="a Hub name or a local folder"
    )
    parser.add_argument("--max-new-tokens", type=int, default=2048)
    parser.add_argument(
        "--think", action="store_true", help="let the model reason before it answers"
    )
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = qk.from_pretrained(options.model).to(device)
    messages = []
    print("Ctrl-D ends the chat.\n> ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=options.think, return_tensors="pt"
        ).to(model.device)
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        text = qk.generate(
            model, **inputs, max_new_tokens=options.max_new_tokens, streamer=streamer
        )
        reply = tokenizer.decode(text[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        print("> ", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
